"""Arguments that several commands share, and the options that they set."""

from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from ..onnx.runtime.files import is_exported
from ..options import PRETRAINED_NAME, resolve_adapter_path

BINARY_SUFFIXES = (".arrow", ".parquet", ".xls", ".xlsx", ".zip")


class StoreOnce(Action):
    """Stores a value and rejects a second one, where argparse's default action would keep the last."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None) -> None:
        if option is not None and getattr(namespace, self.dest) is not self.default:
            raise ArgumentError(self, "is given twice, and takes one value")
        setattr(namespace, self.dest, value)


class StoreMapping(Action):
    """Collects KEY=VALUE arguments in a dictionary and rejects a repeated key."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, pairs: Any, option: str | None = None) -> None:
        mapping = dict(getattr(namespace, self.dest) or {})
        for pair in pairs:
            key, separator, value = pair.partition("=")
            if not separator:
                raise ArgumentError(self, f"expected {self.metavar}, got {pair!r}")
            if key.strip() in mapping:
                raise ArgumentError(self, f"maps {key.strip()!r} twice")
            mapping[key.strip()] = value
        setattr(namespace, self.dest, mapping)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def add_adapter_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "adapter",
        nargs="?",
        metavar="DIR",
        help=f"an adapter's directory or Hub name (default: {PRETRAINED_NAME}, the pretrained adapter)",
    )


def add_data_arguments(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--data",
        required=required,
        metavar="PATH",
        help="a file, a directory of splits, a Hub data set, or - for standard input",
    )
    parser.add_argument(
        "--columns", nargs="+", action=StoreMapping, metavar="ROLE=NAME", help="map columns, such as question=claim"
    )


def add_split_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--split", metavar="NAME", help="the split to read (default: test, or the only one)")


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--backbone", metavar="ID", help="the frozen model: a Hub name or a directory")
    parser.add_argument("--thinking-steps", type=parse_positive_int, metavar="N", help="run exactly N thinking steps")


def add_inference_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--halt-threshold", type=float, metavar="P", help="halt at this probability; 1 never halts")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="the backbone's precision")


def add_answer_arguments(parser: ArgumentParser) -> None:
    add_inference_arguments(parser)
    parser.add_argument("--choices", nargs="+", action="extend", metavar="TEXT", help="answer with one of these")
    parser.add_argument(
        "--max-new-tokens", type=parse_positive_int, metavar="N", help="the maximum length of a free-text answer"
    )


def add_explain_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--explain", action="store_true", help="also give the sentences that the answer depends on")


def add_question_arguments(parser: ArgumentParser) -> None:
    add_adapter_argument(parser)
    parser.add_argument("question", metavar="QUESTION")
    context_group = parser.add_mutually_exclusive_group()
    context_group.add_argument("--context", metavar="TEXT", help="the facts and rules that the question is about")
    context_group.add_argument("--context-file", type=Path, metavar="FILE", help="read the context from a UTF-8 file")


def select_options(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the options among `names` that were given on the command line."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}


def get_thinking_options(args: Namespace) -> dict[str, Any]:
    return select_options(args, "thinking_steps", "halt_threshold")


def get_answer_options(args: Namespace) -> dict[str, Any]:
    return select_options(args, "choices", "max_new_tokens", "explain") | get_thinking_options(args)


def read_context(args: Namespace) -> str:
    """Return the context from the arguments of `add_question_arguments`."""
    name = args.question[:60]  # a longer name could exceed the file system's limit
    if args.adapter is None and (is_exported(name) or Path(resolve_adapter_path(name), "config.json").is_file()):
        raise ValueError(f"{args.question} names an adapter. Give a question after it.")
    try:
        return args.context_file.read_text(encoding="utf-8-sig") if args.context_file else args.context or ""
    except UnicodeDecodeError:
        raise ValueError(
            f"--context-file {args.context_file} is not text in UTF-8. Save it in that encoding."
        ) from None


def validate_records_file(path: Path, data_path: str) -> None:
    """Like `validate_output_file`, and reject a suffix of a binary format, which would misname JSON Lines."""
    validate_output_file(path, data_path)
    if path.suffix.lower() in BINARY_SUFFIXES:
        raise ValueError(f"Cannot write {path.suffix} files. Expected a name that ends in .jsonl, .csv or .tsv.")


def validate_output_file(path: Path, data_path: str | None = None) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: it must name a file in a directory that exists.")
    output_locations = (path.resolve(), *path.resolve().parents)
    if data_path and path.exists() and Path(data_path).expanduser().resolve() in output_locations:
        raise ValueError(f"The output {path} would overwrite the data, {data_path}.")
