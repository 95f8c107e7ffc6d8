"""`relit eval`: score an adapter, or compare two."""

import json
from argparse import ArgumentParser, Namespace
from ast import literal_eval
from functools import partial
from pathlib import Path
from typing import Any

from ..data.writers import write_records
from ..options import ThinkingOptions
from ..reading import read_split
from ..rows import to_rows
from .arguments import (
    StoreMapping,
    add_adapter_argument,
    add_data_arguments,
    add_inference_arguments,
    add_split_argument,
    get_thinking_options,
    validate_records_file,
)
from .evaluation_report import format_comparison, format_report
from .loading import load_pytorch_model, set_up_pytorch
from .terminal import escape_control_characters


def add_arguments(parser: ArgumentParser) -> None:
    add_adapter_argument(parser)
    parser.add_argument("other", nargs="?", metavar="OTHER", help="a second adapter, to compare with the first")
    add_data_arguments(parser)
    add_split_argument(parser)
    parser.add_argument("--by", metavar="COLUMN", help="break the scores down by this column")
    parser.add_argument(
        "--label-map",
        nargs="+",
        action=StoreMapping,
        metavar="ANSWER=LABEL",
        help="score the data's answers as these labels, such as yes=True",
    )
    parser.add_argument(
        "--errors", type=Path, metavar="FILE", help="write the wrong rows or, with two adapters, the changed ones"
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help="also compute this `evaluate` metric, given by Hub name or path; may be repeated",
    )
    parser.add_argument(
        "--metric-options",
        nargs="+",
        action=StoreMapping,
        default={},
        metavar="NAME=VALUE",
        help="keyword arguments for each metric, such as average=macro",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_inference_arguments(parser)


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    from ..evaluation.errors import compare_answers, list_errors
    from ..evaluation.external_metrics import ExternalMetric
    from ..evaluation.scores import predict_and_report

    if args.errors is not None:
        validate_records_file(args.errors, args.data)
    if args.metric_options and not args.metric:
        raise ValueError("--metric-options needs --metric.")
    metric_options = {name: _parse_option_value(value) for name, value in args.metric_options.items()}
    evaluate_adapter = partial(
        predict_and_report,
        metrics=[ExternalMetric(name, metric_options) for name in args.metric],
        rows=to_rows(read_split(args.data, args.split), args.columns, group_by=args.by),
        thinking=ThinkingOptions(**get_thinking_options(args)),
        by=args.by,
        label_map=args.label_map,
        progress=True,
    )
    report, rows, predictions = evaluate_adapter(load_pytorch_model(args, args.adapter))
    if args.other is None:
        lines, records = format_report(report, args.by), list_errors(rows, predictions)
    else:
        other_report, other_rows, other_predictions = evaluate_adapter(load_pytorch_model(args, args.other))
        comparison = compare_answers(rows, predictions, other_rows, other_predictions)
        report = {"first": report, "second": other_report, **comparison}
        lines, records = format_comparison(report), report["changed"]
    if args.errors is not None:
        write_records(records, args.errors)
    if args.json:
        print(json.dumps(report, default=lambda array: array.tolist()))  # a metric may return NumPy values
    else:
        print(*map(escape_control_characters, lines), sep="\n")


def _parse_option_value(text: str) -> Any:
    """Parse `text` as a Python literal, such as `2` or `True`. Any other text is a string."""
    try:
        return literal_eval(text)
    except (ValueError, SyntaxError):
        return text
