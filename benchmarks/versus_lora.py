"""The default adapter against a tuned LoRA, on the same rows.

python -m benchmarks.versus_lora --data DATA/top --method lora     (one run, which is appended to the results)
python -m benchmarks.versus_lora                                   (the table of the recorded runs)

Each run uses one thread, so two can run side by side.
"""

import multiprocessing
import resource
import tempfile
import time
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from relit_hf import ReLITTrainer
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.data.dataset import PackedDataset
from relit_hf.evaluation.step_scores import score_steps
from relit_hf.nn.hardware import configure_allocator
from relit_hf.options import DEFAULT_BACKBONE
from relit_hf.reading import read_splits
from relit_hf.rows import Row, to_rows

from .lora_peer import TUNING_UPDATES, create_lora_trainer
from .records import append_record, read_records

RESULTS = Path(__file__).parent / "results" / "versus_lora.jsonl"
TRAIN_ROWS, LONG_TASK_TRAIN_ROWS, LONG_TASKS = 1200, 500, ("squad", "or_sharc", "gsm8k")
LORA_RATES, TUNING_ROWS = (5e-4, 1.5e-3), 100
# The settings of `relit train`, besides the number of epochs.
RECIPES: dict[str, dict[str, Any]] = {
    "relit": {},
    "injection_only": {"preset": "general", "lora_rank": 0},
    "upper_lora_only": {"preset": "general"},
    "no_carried_state": {"preset": "general", "carry_state": False},
}
METHODS = ("lora", *RECIPES)


def train_lora(args: Namespace, train_rows: list[Row], directory: Path, training: dict[str, Any]) -> ReLITTrainer:
    trainer = create_lora_trainer(args.backbone, train_rows, directory, training)
    trainer.train()
    return trainer


def train_adapter(args: Namespace, train_rows: list[Row], directory: Path, training: dict[str, Any]) -> ReLITTrainer:
    """Run `relit train`, with its preset search and its held-out rows."""

    def freeze_block(trainer: ReLITTrainer) -> None:
        if args.method == "upper_lora_only":
            trainer.model.adapter.requires_grad_(False).low_rank.requires_grad_(True)

    recipe = Recipe.from_settings({"backbone": args.backbone, **RECIPES[args.method], **training})
    return run_recipe(recipe, train_rows, None, args.output or directory, validate_trainer=freeze_block)[1]


def train_and_score(args: Namespace, train_rows: list[Row], test_rows: list[Row], **training: Any) -> dict[str, Any]:
    """Train from an empty feature cache. The time includes loading, tokenizing and caching, but not the test rows."""
    torch.set_num_threads(1)
    configure_allocator()
    train = train_lora if args.method == "lora" else train_adapter
    training |= {"seed": args.seed, "bf16": False, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as directory, patch("huggingface_hub.constants.HF_ASSETS_CACHE", directory):
        start_time = time.process_time()
        trainer = train(args, train_rows, Path(directory, "output"), training)
        cost = {"updates": trainer.state.global_step, "cpu_seconds": round(time.process_time() - start_time, 1)}
    cost["peak_gigabytes"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 2)
    model = trainer.model
    scores = score_steps(model, PackedDataset(model, test_rows)).summarize()
    adapter = {} if args.method == "lora" else {"preset": model.config.preset, "layers": model.config.injection_layers}
    return {"accuracy": round(100 * scores["accuracy"], 1), "loss": round(scores["loss"], 4), **cost, **adapter}


def measure_tuning_losses(args: Namespace, train_rows: list[Row], validation_rows: list[Row]) -> dict[float, float]:
    """The validation loss after a short run at each rate. A child process keeps them out of the peak memory."""
    run_trial = partial(train_and_score, args, train_rows, validation_rows, max_steps=TUNING_UPDATES)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return {rate: worker.submit(run_trial, learning_rate=rate).result()["loss"] for rate in LORA_RATES}


def run_benchmark(args: Namespace) -> dict[str, Any]:
    task, splits = args.data.name, read_splits(args.data)
    train_rows = to_rows(splits["train"])[: args.rows or (LONG_TASK_TRAIN_ROWS if task in LONG_TASKS else TRAIN_ROWS)]
    test_rows, training = to_rows(splits[args.split])[: args.test_rows], {"num_train_epochs": args.epochs}
    record = {"task": task, "method": args.method, "backbone": args.backbone, "split": args.split, "seed": args.seed}
    record |= {"train_rows": len(train_rows), "test_rows": len(test_rows), "epochs": args.epochs}
    if args.rate:
        training["learning_rate"] = args.rate
    elif args.method == "lora":
        losses = measure_tuning_losses(args, train_rows, to_rows(splits["validation"])[:TUNING_ROWS])
        record["tuning_losses"], training["learning_rate"] = losses, min(losses, key=losses.__getitem__)
    record |= {"rate": training.get("learning_rate"), "device": "cuda" if torch.cuda.is_available() else "cpu"}
    return record | train_and_score(args, train_rows, test_rows, **training)


def format_table(records: list[dict[str, Any]]) -> str:
    """A Markdown table. Time and memory are also given as fractions of LoRA's on the same task and rows."""
    peers = {(record["task"], record["train_rows"]): record for record in records if record["method"] == "lora"}
    lines = ["| Task | Method | Epochs | Exact match | Loss | CPU seconds | Peak GB |", "|---" * 7 + "|"]
    for record in sorted(records, key=lambda record: (record["task"], METHODS.index(record["method"]))):
        peer = peers.get((record["task"], record["train_rows"]), record)
        costs = [
            f"{record[name]:g}" + (f" ({record[name] / peer[name]:.2f})" if peer is not record else "")
            for name in ("cpu_seconds", "peak_gigabytes")
        ]
        cells = [record[name] for name in ("task", "method", "epochs", "accuracy", "loss")]
        lines.append(f"| {' | '.join(map(str, [*cells, *costs]))} |")
    return "\n".join(lines)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="one task's directory; without it, print the table")
    parser.add_argument("--method", choices=METHODS, default="relit")
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--rows", type=int, help=f"training rows; {TRAIN_ROWS}, or fewer for a task with long rows")
    parser.add_argument("--test-rows", type=int, default=500)
    parser.add_argument("--rate", type=float, help="the learning rate; by default LoRA's is the better of two")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--output", type=Path, metavar="DIR", help="keep the adapter here")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    if args.data is not None:
        append_record(args.results, run_benchmark(args))
    print(format_table(read_records(args.results)))


if __name__ == "__main__":
    main()
