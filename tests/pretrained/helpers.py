"""Run the verifier without the network."""

from relit_hf.pretrained.abstention import verify_answer
from relit_hf.pretrained.verification import Verification
from relit_hf.text.normalization import normalize_context, normalize_question


def verify_row(context, question):
    return Verification(normalize_context(context).split("\n\n"), normalize_question(question))


def get_accepted_answers(context, question):
    verification = verify_row(context, question)
    return {answer for answer in ("True", "False") if verify_answer(verification, answer) is None}
