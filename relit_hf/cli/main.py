"""The `relit` entry point: dispatches to a command's module and reports errors."""

import os
import sys
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module

from ..version import __version__
from .arguments import StoreOnce

# command: (module, summary). A module defines `add_arguments(parser)` and `run_command(args)`. It imports PyTorch only
# inside `run_command`, so that `--help` is fast and works in the light install.
COMMANDS = {
    "demo": ("demo", "train on short chains and solve long ones, with no data"),
    "train": ("train", "train an adapter"),
    "eval": ("evaluate", "score an adapter, or compare two"),
    "predict": ("predict", "answer every row"),
    "ask": ("ask", "answer one question"),
    "trace": ("trace", "show each thinking step"),
    "export": ("export", "write an adapter as ONNX files, which run without PyTorch"),
    "serve": ("serve", "answer over HTTP"),
    "cache": ("cache", "show or clear the feature cache"),
}


def parse_arguments(argv: Sequence[str]) -> Namespace:
    """Parse the command's name, then its arguments: subparsers cannot take positionals on both sides of an option."""
    parser = ArgumentParser(
        prog="relit",
        description="Train and use a recursive adapter on a frozen language model.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in COMMANDS.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="relit COMMAND --help lists its options")
    command = parser.parse_args(argv[:1]).command

    module_name, summary = COMMANDS[command]
    module = import_module(f"{__package__}.{module_name}")
    command_parser = ArgumentParser(prog=f"relit {command}", description=summary, allow_abbrev=False)
    command_parser.register("action", None, StoreOnce)
    command_parser.set_defaults(run_command=module.run_command)
    module.add_arguments(command_parser)
    # The intermixed parser accepts `DIR --context TEXT QUESTION`, but in Python 3.11 it drops a leading `--`.
    args, remaining_arguments = command_parser.parse_known_args(argv[1:])
    return command_parser.parse_intermixed_args(argv[1:]) if remaining_arguments else args


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` and return its exit status."""
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        args.run_command(args)
    except KeyboardInterrupt:
        print("relit: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would raise again
        return 141
    except Exception as error:
        if os.environ.get("RELIT_DEBUG"):
            raise
        is_user_error = isinstance(error, ValueError | OSError)
        message = error if is_user_error else f"{type(error).__name__}: {error} (RELIT_DEBUG=1 shows the traceback)"
        print(f"relit: error: {message}", file=sys.stderr)
        return 1
    return 0
