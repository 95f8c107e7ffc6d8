"""`relit ask`: answer one question."""

from argparse import ArgumentParser, Namespace

from .arguments import (
    add_answer_arguments,
    add_explain_argument,
    add_question_arguments,
    get_answer_options,
    read_context,
)
from .loading import load_model
from .terminal import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    add_question_arguments(parser)
    add_explain_argument(parser)
    add_answer_arguments(parser)


def run_command(args: Namespace) -> None:
    from ..inference.predict import predict

    if not args.question.strip():
        raise ValueError("The question is empty.")
    row = {"context": read_context(args), "question": args.question}
    (prediction,) = predict(load_model(args, args.adapter), [row], **get_answer_options(args))
    lines = [f"reason: {prediction.reason}"] if prediction.reason else []
    if prediction.evidence is not None:
        lines.append("evidence:" if prediction.evidence else "evidence: none")
        lines += [f"  {sentence}" for sentence in prediction.evidence]
    print(prediction.text, *map(escape_control_characters, lines), sep="\n")
