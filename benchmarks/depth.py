"""Accuracy and time by chain depth for the link block and its ablations: the table and figure of docs/results.md.

python -m benchmarks.depth [--data DATA/depends] [--seeds 5]

Each finished run is a line of the results file and is not run again. `benchmarks.depth_lora` measures LoRA.
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from relit_hf import predict
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.blocks.links.word_graph import build_graph
from relit_hf.inference.figures import COLORS, GRAY, STYLE
from relit_hf.rows import Row

from . import depth_lora
from .depth_tasks import group_by_depth, read_depth_rows
from .evidence import configure_benchmark_process
from .experiments import REPOSITORY_ROOT
from .records import Record, append_record, read_records
from .tables import table
from .timing import time_call

RESULTS_PATH = Path(__file__).parent / "results" / "depth.jsonl"
FIGURE_PATH = REPOSITORY_ROOT / "docs" / "depth.png"
ADAPTIVE_STEPS = "link block, until converged"
FIXED_STEPS = "link block, 8 steps"
WITHOUT_LINKS = "without links"
UNSHARED_STACK = "unshared stack of 8"
REPEATED_STACK = "unshared stack, repeated to 128 steps"
ABLATION_SETTINGS = {"preset": "links", "max_steps": 1000}
# For each training run: its settings, and the methods that are scored with its adapter, with their thinking options.
RUNS: list[tuple[dict[str, Any], dict[str, dict[str, int]]]] = [
    ({}, {ADAPTIVE_STEPS: {}, FIXED_STEPS: {"thinking_steps": 8}}),
    (ABLATION_SETTINGS, {WITHOUT_LINKS: {}}),
    (
        ABLATION_SETTINGS | {"layers": 8, "min_thinking_steps": 8},
        {UNSHARED_STACK: {"thinking_steps": 8}, REPEATED_STACK: {"thinking_steps": 128}},
    ),
]


def disable_links() -> Any:
    """Return a context manager in which every word has a unique key, so that no two words are linked."""

    def build_unlinked_graph(prompts: Sequence[np.ndarray], *args: Any) -> Any:
        unlinked_prompts = [prompt.copy() for prompt in prompts]
        for prompt in unlinked_prompts:
            prompt["key"] = prompt["form"] = np.arange(len(prompt))
        return build_graph(unlinked_prompts, *args)

    return patch("relit_hf.blocks.links.loop.build_graph", build_unlinked_graph)


def score_model(model: Any, rows: Sequence[Row], options: dict[str, int]) -> Record:
    """Return, for each depth, the accuracy, the mean step count and the median latency of one question."""
    accuracies, step_counts, latencies = {}, {}, {}
    for depth, group in group_by_depth(rows).items():
        predictions = predict(model, group, **options)
        accuracies[depth] = fmean(
            prediction.text == row.answer for prediction, row in zip(predictions, group, strict=True)
        )
        step_counts[depth] = fmean(prediction.steps for prediction in predictions)
        latencies[depth] = median(time_call(partial(predict, model, [row], **options)) for row in group[:9])
    return {"accuracy": accuracies, "steps": step_counts, "answer_seconds": latencies}


def run_experiments(data_path: str, seed_count: int) -> None:
    train_rows, test_rows = read_depth_rows(data_path, "train"), read_depth_rows(data_path, "test")
    for settings, methods in RUNS:
        for seed in range(seed_count if ADAPTIVE_STEPS in methods else 1):
            if any(record["method"] in methods and record["seed"] == seed for record in read_records(RESULTS_PATH)):
                continue
            recipe = Recipe.from_settings(settings | {"seed": seed, "disable_tqdm": True})
            ablation = disable_links() if WITHOUT_LINKS in methods else nullcontext()
            with tempfile.TemporaryDirectory() as output_directory, ablation:
                start_time = time.perf_counter()
                model = run_recipe(recipe, train_rows, None, Path(output_directory))[1].model
                cost = {
                    "updates": model.adapter.updates,
                    "training_seconds": round(time.perf_counter() - start_time, 1),
                }
                for method, options in methods.items():
                    append_record(
                        RESULTS_PATH, {"method": method, "seed": seed, **cost, **score_model(model, test_rows, options)}
                    )


def group_by_method(records: Sequence[Record]) -> dict[str, list[Record]]:
    runs_by_method = defaultdict(list)
    for record in records:
        runs_by_method[record["method"]].append(record)
    return runs_by_method


def format_accuracy(percentages: list[float]) -> str:
    """Format the mean over seeds, with the minimum in parentheses if the seeds differ."""
    if min(percentages) == max(percentages):
        return f"{percentages[0]:.0f}"
    return f"{fmean(percentages):.1f} ({min(percentages):.0f})"


def format_depth_table(records: Sequence[Record]) -> str:
    depths = list(records[0]["accuracy"])
    timed_depths = depths[0], depths[-1]
    rows = [
        [
            method,
            len(runs),
            *(format_accuracy([100 * run["accuracy"][depth] for run in runs]) for depth in depths),
            f"{fmean(run['training_seconds'] for run in runs):,.0f}",
            *(f"{1000 * fmean(run['answer_seconds'][depth] for run in runs):,.0f}" for depth in timed_depths),
        ]
        for method, runs in group_by_method(records).items()
    ]
    latency_titles = [f"Answer at {depth}, ms" for depth in timed_depths]
    return table(["Method", "Seeds", *depths, "Training, s", *latency_titles], rows)


@matplotlib.rc_context(STYLE)
def plot_accuracy(records: Sequence[Record], peer_records: Sequence[Record], trained_depth: int = 4) -> Figure:
    figure = Figure(figsize=(7.2, 2.7), dpi=150, layout="constrained")
    axes, depths = figure.subplots(), [int(depth) for depth in records[0]["accuracy"]]
    runs_by_method = group_by_method(records)
    lines = [(ADAPTIVE_STEPS, COLORS[0], "o"), (UNSHARED_STACK, GRAY, "x")]
    for run, color, marker in zip(peer_records, COLORS[1:], "s^", strict=False):
        minutes = f"{'stopped at' if run['is_lower_bound'] else 'converged in'} {run['training_seconds'] / 60:.0f} min"
        runs_by_method[label := f"{run['method']},\n{minutes}"] = [run]
        lines.append((label, color, marker))
    for method, color, marker in lines:
        percentages = [100 * fmean(run["accuracy"][str(depth)] for run in runs_by_method[method]) for depth in depths]
        line_style = {"linewidth": 2.4, "zorder": 3} if method == ADAPTIVE_STEPS else {"linewidth": 1.2}
        axes.plot(depths, percentages, marker=marker, markersize=4, color=color, label=method, **line_style)
    axes.axvspan(0.9 * depths[0], trained_depth, color="#eeeeee", zorder=0)
    axes.text(depths[0], 106, "trained", color=GRAY)
    axes.set_xscale("log", base=2)
    axes.set_xticks(depths, list(map(str, depths)))
    axes.set(xlabel="links in the chain", ylabel="accuracy, % (chance is 50)", xlim=(0.9 * depths[0], None))
    axes.set(ylim=(None, 113), yticks=[tick for tick in range(0, 101, 25) if tick >= axes.get_ylim()[0]])
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a directory with train and test splits that have a depth column")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    configure_benchmark_process()
    warnings.filterwarnings("ignore", ".*did not converge")  # expected of the ablations
    if args.data:
        run_experiments(args.data, args.seeds)
    print(format_depth_table(read_records(RESULTS_PATH)))
    peer_records = [
        run for run in read_records(depth_lora.RESULTS_PATH) if run["task"] == "depends" and "learning_rate" in run
    ]
    plot_accuracy(read_records(RESULTS_PATH), peer_records).savefig(FIGURE_PATH)


if __name__ == "__main__":
    main()
