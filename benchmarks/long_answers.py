"""Exact match of a generated sentence that depends on a whole chain, after training on chains of up to 4 links.

python -m benchmarks.long_answers [--seed N]

It appends one run to the results, and prints the table of docs/results.md. Without --seed it only prints.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean

import torch

from relit_hf import predict
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.problems import generate_routes
from relit_hf.rows import to_rows

from .evidence import configure_benchmark_process
from .tables import Record, table

RESULTS_PATH = Path(__file__).parent / "results" / "long_answers.jsonl"
SETTINGS = {"preset": "links", "max_steps": 500, "disable_tqdm": True}
TRAIN_CONTEXTS, TEST_CONTEXTS, TEST_DEPTHS, TEST_SEED = 4000, 50, (4, 16, 64), 10_000


def measure_run(seed: int) -> Record:
    """Train as `relit train` does with `SETTINGS` on one thread, and decode greedily with the key-value cache."""
    torch.set_num_threads(1)
    configure_benchmark_process()
    recipe, start_time = Recipe.from_settings(SETTINGS | {"seed": seed}), time.process_time()
    with tempfile.TemporaryDirectory() as output_directory:
        train_rows = to_rows(generate_routes(TRAIN_CONTEXTS, seed))
        model = run_recipe(recipe, train_rows, None, Path(output_directory))[1].model
    record: Record = {"seed": seed, "updates": model.adapter.updates}
    record |= {"cpu_seconds": round(time.process_time() - start_time), "accuracy": {}}
    for depth in TEST_DEPTHS:
        rows = generate_routes(TEST_CONTEXTS, TEST_SEED + depth, [depth])
        pairs = zip(predict(model, rows), rows, strict=True)
        record["accuracy"][depth] = fmean(prediction.text == row["answer"] for prediction, row in pairs)
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int)
    if (seed := parser.parse_args().seed) is not None:
        record = measure_run(seed)
        with RESULTS_PATH.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)
    rows = [
        [run["seed"], *(f"{100 * value:.0f}" for value in run["accuracy"].values()), run["updates"], run["cpu_seconds"]]
        for run in map(json.loads, RESULTS_PATH.read_text(encoding="utf-8").splitlines())
    ]
    print(table(["Seed", *(f"{depth} links" for depth in TEST_DEPTHS), "Updates", "CPU seconds"], rows))


if __name__ == "__main__":
    main()
