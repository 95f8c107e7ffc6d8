"""`relit train`: train an adapter on a data set and save it."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ..options import PRETRAINED_NAME
from ..presets import PRESETS
from ..reading import read_training_splits
from ..rows import Row, to_rows
from .arguments import add_data_arguments, add_model_arguments, parse_positive_int, select_options
from .loading import set_up_pytorch

if TYPE_CHECKING:
    from ..training.trainer import ReLITTrainer


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--split", metavar="NAME", help="the split to train on (default: train)")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="where to save the adapter")
    add_model_arguments(parser)
    parser.add_argument("--preset", choices=list(PRESETS), help="default: selected from the data")
    parser.add_argument(
        "--start-from", metavar="DIR", help=f"fine-tune this adapter; {PRETRAINED_NAME} is the pretrained one"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML recipe; flags override it")
    parser.add_argument("--epochs", type=float, dest="num_train_epochs", metavar="N", help="default: set from the data")
    parser.add_argument("--max-steps", type=parse_positive_int, metavar="N", help="train for this many updates")
    parser.add_argument(
        "--max-minutes", type=float, metavar="N", help="the time limit (default: 10, unless a length is given)"
    )
    parser.add_argument("--learning-rate", type=float, metavar="RATE")
    parser.add_argument("--seed", type=int, metavar="N")
    parser.add_argument("--controls", action="store_true", help="also score baselines, such as LoRA, on the same rows")
    restart_group = parser.add_mutually_exclusive_group()
    restart_group.add_argument("--resume", action="store_true", help="continue a run that was interrupted or killed")
    restart_group.add_argument("--overwrite", action="store_true", help="replace an adapter in the output directory")


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    from ..autotrain.output_directory import BASELINES_FILE, is_baselines_file, lock_output_directory
    from ..autotrain.recipes import Recipe, read_settings
    from ..autotrain.run import run_recipe, split_rows
    from ..backbone.loading import pin_backbone_commits
    from ..hub.saving import allow_overwrite

    settings = read_settings(args.config) if args.config else {}
    settings |= select_options(args, "backbone", "preset", "start_from", "thinking_steps", "columns", "max_minutes")
    settings |= select_options(args, "seed", "num_train_epochs", "max_steps", "learning_rate")
    recipe = Recipe.from_settings(settings)
    resume = args.resume or settings.get("resume_from_checkpoint") is True
    training_args = recipe.create_arguments(args.output)
    is_main_process = training_args.process_index == 0
    baselines_path = args.output / BASELINES_FILE

    def prepare_trial(trainer: "ReLITTrainer") -> None:
        if args.controls and (trainer.eval_dataset is None or trainer.args.world_size > 1):
            raise ValueError("--controls needs validation rows, and runs in one process.")
        if args.overwrite and is_main_process:  # only now, after the rows and settings are validated
            allow_overwrite(args.output)

    with lock_output_directory(args.output, args.overwrite, resume, is_main_process), pin_backbone_commits():
        if args.controls and baselines_path.exists() and not is_baselines_file(baselines_path):
            raise FileExistsError(f"--controls would replace {baselines_path}, which relit train did not write.")
        train_rows, validation_rows = _read_rows(args.data, args.split, recipe.columns)
        recipe, trainer = run_recipe(recipe, train_rows, validation_rows, args.output, resume, prepare_trial)
        if not is_main_process:
            return
        if is_baselines_file(baselines_path):
            baselines_path.unlink()  # its scores belong to the adapter that was replaced
        train_rows, _ = split_rows(train_rows[: recipe.max_rows], validation_rows, training_args.validation_share)
        _print_summary(trainer, train_rows)
        if args.controls:
            from ..autotrain.baselines import compare_with_baselines

            print(compare_with_baselines(recipe, trainer))


def _read_rows(data: str, split: str | None, columns: dict[str, str] | None) -> tuple[list[Row], list[Row] | None]:
    """Return the rows of the train split, and those of the validation split if there is one."""
    rows = {}
    for name, dataset in read_training_splits(data, split).items():
        try:
            rows[name] = to_rows(dataset, columns)
        except ValueError as error:
            raise ValueError(f"{data}, {name} split: {error}") from None
    return rows["train"], rows.get("validation")


def _print_summary(trainer: "ReLITTrainer", train_rows: list[Row]) -> None:
    """Print the adapter's validation accuracy and, for labels, that of TF-IDF on the same rows."""
    from ..autotrain.lexical_baseline import score_lexical_baseline

    config = trainer.model.config
    description = "classifier" if config.readout_spec.has_class_head else f"{config.preset} adapter"
    message = f"Saved the {description} to {trainer.args.output_dir}."
    if config.evaluation:
        message += f" It scores {config.evaluation['accuracy']:.1%} on validation."
    print(message, file=sys.stderr)
    if config.evaluation and config.answer_labels:
        scores = score_lexical_baseline(train_rows, trainer.eval_dataset.all_rows)
        print(
            f"A TF-IDF baseline, fitted on {scores['rows']:,} rows, scores {scores['accuracy']:.1%} on the same "
            "validation rows.",
            file=sys.stderr,
        )
