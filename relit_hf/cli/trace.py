"""`relit trace`: show the answer after each thinking step."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import (
    add_answer_arguments,
    add_question_arguments,
    get_answer_options,
    read_context,
    validate_output_file,
)
from .loading import load_pytorch_model, set_up_pytorch
from .terminal import supports_color


def add_arguments(parser: ArgumentParser) -> None:
    add_question_arguments(parser)
    parser.add_argument("--output", type=Path, metavar="FILE", help="also save a figure, as .png, .pdf or .svg")
    add_answer_arguments(parser)


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    from ..inference.trace import trace

    if args.output is not None:
        validate_output_file(args.output)
        if args.output.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--output must end in .png, .pdf or .svg, got {args.output.name!r}.")
    context = read_context(args)
    thinking_trace = trace(load_pytorch_model(args, args.adapter), args.question, context, **get_answer_options(args))
    print(thinking_trace.text(supports_color()))
    if args.output is not None:
        thinking_trace.figure().savefig(args.output)
