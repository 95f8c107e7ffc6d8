"""`relit export`: write an adapter and its backbone as ONNX graphs."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..reading import read_split
from ..rows import to_rows
from .arguments import add_adapter_argument, add_data_arguments, add_model_arguments, add_split_argument, select_options
from .loading import load_pytorch_model, require_extra, set_up_pytorch


def add_arguments(parser: ArgumentParser) -> None:
    add_adapter_argument(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="OUT", help="a new or empty directory")
    parser.add_argument("--int8", action="store_true", help="quantize the backbone's weights to 8 bits")
    add_data_arguments(parser, required=False)
    add_split_argument(parser)
    add_model_arguments(parser)


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    with require_extra("export"):
        from ..onnx.export import export_adapter

    rows = None if args.data is None else to_rows(read_split(args.data, args.split), args.columns, need_answers=False)
    model = load_pytorch_model(args, args.adapter, "cpu", dtype="float32", **select_options(args, "thinking_steps"))
    report = export_adapter(model, args.output, args.int8, rows)
    print(
        f"Exported {report['bytes'] / 1e6:,.1f} MB to {args.output}. It gives the adapter's answer on "
        f"{report['same_answers']} of {report['rows']} rows, and its probabilities differ by "
        f"{report['mean_difference']:.1g} on average.",
        file=sys.stderr,
    )
