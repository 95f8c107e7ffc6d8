"""The link block against a tuned LoRA on tasks with a depth column: accuracy by depth, training time and latency.

python -m benchmarks.depth_lora --data DATA/depends --method lora     (one run, which is appended to the results)
python -m benchmarks.depth_lora                                       (the table of the recorded runs)

Each run uses one thread, so two can run side by side.
"""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch

from relit_hf import predict
from relit_hf.autotrain.recipes import Recipe, read_settings
from relit_hf.options import DEFAULT_BACKBONE
from relit_hf.rows import Row, hold_out

from .chain_targets import prepend_chains
from .depth_tasks import group_by_depth, read_task
from .evidence import configure_benchmark_process
from .experiments import RECIPE_DIRECTORY
from .lora_tuning import train_until_converged
from .records import Record, append_record, read_records
from .tables import table
from .timing import time_call

RESULTS_PATH = Path(__file__).parent / "results" / "depth_lora.jsonl"
METHODS = {
    "lora": "LoRA",
    "lora_chain": "LoRA that generates the chain",
    "one_step": "link block, one step",
    "block": "link block",
}
DEFAULT_SETTINGS = {"preset": "links", "max_steps": 500}  # for a task without a recipe: the first trial of a search
TIMED_ROWS = 3


def train_block(args: Namespace, train_rows: list[Row]) -> tuple[Any, Record]:
    """Train the task's recipe from an empty feature cache."""
    recipe_path = RECIPE_DIRECTORY / f"{args.data.name}.yaml"
    settings = (read_settings(recipe_path) if recipe_path.exists() else DEFAULT_SETTINGS) | {"seed": 0}
    settings |= {"thinking_steps": 1} if args.method == "one_step" else {}
    settings |= {} if "start_from" in settings else {"backbone": args.backbone}
    recipe = Recipe.from_settings(settings | {"bf16": False, "disable_tqdm": True})
    with tempfile.TemporaryDirectory() as directory, patch("huggingface_hub.constants.HF_ASSETS_CACHE", directory):
        start_time = time.process_time()
        trainer = recipe.create_trainer(train_rows, None, Path(directory, "output"))
        trainer.train()
    cost = {"updates": trainer.state.global_step, "training_seconds": round(time.process_time() - start_time, 1)}
    return trainer.model, cost


def compute_accuracy(model: Any, rows: Sequence[Row]) -> float:
    """Score the last word of each answer. A chain may be twice as long as the longest reference."""
    max_new_tokens = 2 * max(len(model.tokenizer.encode(row.answer)) for row in rows) + 2
    pairs = zip(predict(model, rows, max_new_tokens=max_new_tokens), rows, strict=True)
    return fmean(prediction.text.split()[-1:] == (row.answer or "").split()[-1:] for prediction, row in pairs)


def create_answer_function(model: Any) -> Callable[[Row], object]:
    """The call to time. A LoRA is merged, which changes `model`, and generates as many tokens as the reference has."""
    if not model.config.joint_lora:
        return lambda row: predict(model, [row])
    merged_model = model.backbone.merge_and_unload()

    def generate_answer(row: Row) -> object:
        inputs = model.tokenizer(model.format_prompt(row.question, row.context), return_tensors="pt").to(model.device)
        length = len(model.tokenizer.encode(f" {row.answer}", add_special_tokens=False))
        options = {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "pad_token_id": 0}
        return merged_model.generate(**inputs, **options)

    return generate_answer


def score_by_depth(model: Any, rows: Sequence[Row], rows_per_depth: int | None) -> Record:
    groups = {depth: group[:rows_per_depth] for depth, group in group_by_depth(rows).items()}
    accuracies = {depth: compute_accuracy(model, group) for depth, group in groups.items()}
    answer_row = create_answer_function(model)
    latencies = {
        depth: median(time_call(partial(answer_row, row)) for row in groups[depth][:TIMED_ROWS])
        for depth in (min(groups, key=int), max(groups, key=int))
    }
    row_counts = {depth: len(group) for depth, group in groups.items()}
    return {"test_rows": row_counts, "accuracy": accuracies, "answer_seconds": latencies}


def run_benchmark(args: Namespace) -> Record:
    train_rows, validation_rows, test_rows = read_task(args.data)
    if args.method == "lora_chain":
        train_rows, test_rows = prepend_chains(train_rows), prepend_chains(test_rows)
    if args.method.startswith("lora"):
        splits = hold_out(train_rows, 0.05) if validation_rows is None else (train_rows, validation_rows)
        model, record = train_until_converged(args.backbone, *splits, args.minutes)
    else:
        model, record = train_block(args, train_rows)
    scores = score_by_depth(model, test_rows, args.rows_per_depth)
    return {"task": args.data.name, "method": METHODS[args.method], **record, **scores}


def format_table(records: Sequence[Record]) -> str:
    """A line with each task's depths precedes its runs. A dagger marks a run that was still improving."""
    column_count, lines = max(len(record["accuracy"]) for record in records), []
    for task in dict.fromkeys(record["task"] for record in records):
        runs = [run for name in METHODS.values() for run in records if (run["task"], run["method"]) == (task, name)]
        padding = [""] * (column_count - len(runs[0]["accuracy"]))
        lines.append([f"**`{task}`**", *(f"**{depth}**" for depth in runs[0]["accuracy"]), *padding, "", "", ""])
        lines += [
            [
                run["method"] + " †" * run.get("is_lower_bound", False),
                *(f"{100 * accuracy:.0f}" for accuracy in run["accuracy"].values()),
                *padding,
                f"{100 * fmean(run['accuracy'].values(), run['test_rows'].values()):.1f}",
                f"{run['training_seconds'] / 60:.1f}",
                " to ".join(f"{1000 * seconds:,.0f}" for seconds in run["answer_seconds"].values()),
            ]
            for run in runs
        ]
    return table(["Accuracy by depth", *[""] * column_count, "All", "Training, CPU minutes", "One answer, ms"], lines)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="one task's directory; without it, print the table")
    parser.add_argument("--method", choices=METHODS, default="block")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--minutes", type=float, default=90, help="LoRA's budget, without the search for its rate")
    parser.add_argument("--rows-per-depth", type=int, help="a limit on the test rows")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH)
    args = parser.parse_args()
    if args.data is not None:
        torch.set_num_threads(1)
        configure_benchmark_process()
        append_record(args.results, run_benchmark(args))
    print(format_table(read_records(args.results)))


if __name__ == "__main__":
    main()
