"""Retrain the pretrained adapter: python -m scripts.train_logic_adapter --output DIR"""

from argparse import ArgumentParser
from pathlib import Path

from relit_hf.autotrain.output_directory import validate_output_directory
from relit_hf.nn.hardware import configure_allocator
from relit_hf.options import DEFAULT_BACKBONE

from .train import ROUNDS, train_logic_adapter

if __name__ == "__main__":
    parser = ArgumentParser(prog="python -m scripts.train_logic_adapter", description="Retrain the pretrained adapter.")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="the adapter is saved here")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE, metavar="ID")
    parser.add_argument("--rounds", type=int, default=ROUNDS, metavar="N", help="each has fresh rows")
    args = parser.parse_args()
    try:
        validate_output_directory(args.output, overwrite=False)
    except OSError:
        parser.error(f"--output {args.output} is not empty. Expected a new or empty directory.")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {args.rounds}")
    configure_allocator()
    train_logic_adapter(args.backbone, args.output, args.rounds)
