"""The verifier without the network: whichever answer is proposed, only the correct one may pass."""

from random import Random

import pytest

from relit_hf.pretrained.abstention import find_proved_answer, verify_answer
from relit_hf.pretrained.verification import Verification

from .cases import ANSWERED, ANSWERED_OR_UNSURE, GUEST, GYM, VERIFIED
from .helpers import get_accepted_answers, verify_row
from .metamorphic import generate_variants


@pytest.mark.parametrize(("context", "question", "expected"), ANSWERED + VERIFIED)
def test_verifier_accepts_only_correct_answer(context, question, expected):
    assert get_accepted_answers(context, question) == {expected}
    assert verify_answer(verify_row(context, question), "Unknown") is not None


@pytest.mark.parametrize(("context", "question", "expected"), ANSWERED_OR_UNSURE)
def test_verifier_rejects_wrong_answers(context, question, expected):
    assert get_accepted_answers(context, question) <= {expected}


@pytest.mark.parametrize("seed", range(25))
def test_verifier_follows_mutations(seed):
    for mutation, (context, question, expected) in generate_variants(seed).items():
        assert get_accepted_answers(context, question) == {expected} & {"True", "False"}, (mutation, context)


@pytest.mark.parametrize(
    ("sentence", "cause"),
    [
        ("Most guests avoid the gym.", "unread"),
        ("This does not hold in winter.", "unread"),
        ("Tom cannot use the gym on Sundays.", "conflict"),
        ("Tom's pass was revoked.", "exception"),
    ],
)
def test_abstention_names_sentence_at_fault(sentence, cause):
    abstention = verify_answer(verify_row(f"{GUEST} {sentence}", GYM), "True")
    assert abstention.cause == cause and 2 in abstention.sentences


@pytest.mark.parametrize(
    "rule",
    [
        "Guests can use the gym, except children.",
        "All guests (except for children) can use the gym.",
        "Except for children, guests can use the gym.",
        "Guests can use the gym, but not if they are children.",
    ],
)
def test_verifier_applies_exception_clause(rule):
    for fact, expected in {"Tom is a child.": {"False"}, "Tom is not a child.": {"True"}, "": set()}.items():
        assert get_accepted_answers(f"{rule} Tom is a guest. {fact}", GYM) == expected


def test_verifier_gives_priority_only_to_marked_exception():
    context = "Guests can use the gym. However, children cannot use the gym. Tom is a guest. Tom is a child."
    assert get_accepted_answers(context, GYM) == {"False"}
    assert get_accepted_answers(context.replace("However, c", "C"), GYM) == set()


def test_proof_stands_unless_opposed_or_defeated():
    verification = verify_row(GUEST, GYM)
    assert [find_proved_answer(verification, answer) for answer in ("Unknown", "False")] == ["True", None]
    assert find_proved_answer(verify_row(f"{GUEST} Tom's pass was revoked.", GYM), "Unknown") is None


def test_verifier_ignores_unrelated_unread_sentence():
    assert get_accepted_answers(f"{GUEST} Most birds probably sing.", GYM) == {"True"}


def test_unknown_is_rejected_only_if_unread_sentence_may_supply_predicate():
    context = f"{GUEST} Most guests probably book a massage."
    assert verify_answer(verify_row(context, "Does Tom book a massage?"), "Unknown").sentences == (2,)
    assert verify_answer(verify_row(context, "Can Tom use the pool?"), "Unknown") is None


def test_verifier_handles_corrupted_text():
    rng = Random(0)
    vocabulary = [word for case in (*ANSWERED, *ANSWERED_OR_UNSURE) for word in f"{case[0]} {case[1]}".split(" ")]
    vocabulary += (
        "either neither nor both only except unless , ; : ( ) - # #= 's it they who which of be to".split() * 8
    )
    for _ in range(300):
        texts = [text.split(" ") for text in rng.choice(ANSWERED + VERIFIED + ANSWERED_OR_UNSURE)[:2]]
        for words in texts:
            for _ in range(rng.randint(0, 3)):
                start = rng.randrange(len(words) + 1)
                words[start : start + rng.randint(0, 3)] = rng.choices(vocabulary, k=rng.randint(0, 2))
        verification = verify_row(*map(" ".join, texts))
        assert sum(verify_answer(verification, answer) is None for answer in ("True", "False", "Unknown")) <= 1


def test_proof_of_long_chain_lists_each_premise_before_its_rule():
    sentences = ["Rex is k0.", *(f"If something is k{index} then it is k{index + 1}." for index in range(1200))]
    verification = Verification(sentences[::-1], "Is Rex k1200?")
    assert verification.proof_indices == tuple(reversed(range(len(sentences))))
