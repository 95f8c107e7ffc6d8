"""Run every task's recipe and baselines, and print the tables of docs/results.md.

python -m benchmarks.evidence --data DATA [--only PATTERN ...]

Each finished run is a line of the results file and is not run again, unless its recipe has changed. After a change
to the package, delete the lines that the change invalidates.
"""

import argparse
import logging
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
import transformers
from filelock import FileLock

from relit_hf.nn.hardware import configure_allocator

from .experiments import REPOSITORY_ROOT, TASKS, Task
from .records import Record, append_record, read_records
from .tables import format_result_tables

RESULTS_PATH = Path(__file__).parent / "results" / "evidence.jsonl"
MAX_REPEATED_SECONDS = 300  # a longer run is not repeated with other seeds
DETERMINISTIC_METHODS = ("majority answer", "question alone", "backbone prompted", "linear probe")


def read_current_records(results_path: Path) -> list[Record]:
    """Return the records whose recipe is unchanged."""
    tasks = {name: Task(name) for name in TASKS}
    return [
        record
        for record in read_records(results_path)
        if record["recipe"] == tasks[record["task"]].get_method_settings(record["method"])
    ]


def configure_benchmark_process() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    logging.getLogger("relit_hf").setLevel(logging.ERROR)
    configure_allocator()


def run_job(args: argparse.Namespace, job: tuple[str, str]) -> bool:
    """Run the missing seeds of one (task, method), and return whether all succeeded."""
    task_name, method = job
    records_by_seed = {
        record["seed"]: record
        for record in read_current_records(args.results)
        if (record["task"], record["method"]) == job
    }
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, threads: {torch.get_num_threads()}"
    for seed in range(1 if method in DETERMINISTIC_METHODS else args.seeds):
        if seed in records_by_seed or (seed and not is_repeatable(records_by_seed[0], device)):
            continue
        task = Task(task_name, args.data, seed, None if seed else args.cards, args.minutes)
        start_time = time.perf_counter()
        try:
            scores = task.get_methods()[method]()
        except Exception:
            print(f"{task_name}, {method}: {traceback.format_exc()}", file=sys.stderr)
            return False
        record = {"task": task_name, "method": method, "seed": seed, "scores": scores, "device": device}
        record |= {"seconds": round(time.perf_counter() - start_time), "recipe": task.get_method_settings(method)}
        records_by_seed[seed] = record
        with FileLock(f"{args.results}.lock"):
            append_record(args.results, record)
        print(f"{task_name}, {method}, seed {seed}: done in {record['seconds']} s", file=sys.stderr, flush=True)
    return True


def is_repeatable(record: Record, device: str) -> bool:
    """Whether to add seeds on `device`. Only CPU runs have time limits, so they are not averaged with GPU runs."""
    return record["seconds"] <= MAX_REPEATED_SECONDS and record["device"].startswith("CPU") == device.startswith("CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="has a directory for each data set; without it nothing is run")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'help/*' or '*/LoRA'")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--minutes", type=float, help="the time limit of slow baselines (default: 20, on a CPU only)")
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel runs")
    parser.add_argument("--results", type=Path, default=RESULTS_PATH)
    parser.add_argument(
        "--cards", type=Path, default=REPOSITORY_ROOT / "model_cards", help="where to write model cards"
    )
    args = parser.parse_args()

    all_jobs = [(name, method) for name in TASKS for method in Task(name).get_methods()]
    selected_jobs = []
    for pattern in args.only:
        if not (matching_jobs := [job for job in all_jobs if fnmatch("/".join(job), pattern)]):
            parser.error(f"--only {pattern!r} matches no TASK/METHOD")
        selected_jobs += matching_jobs
    successes = []
    if args.data:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), configure_benchmark_process) as pool:
            successes = list(pool.map(partial(run_job, args), dict.fromkeys(selected_jobs)))
    print(format_result_tables(read_current_records(args.results)))
    sys.exit(not all(successes))


if __name__ == "__main__":
    main()
