"""Timing of calls and of child processes."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

import psutil
import torch


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function()` takes, including the GPU work that it queues."""
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def measure_interleaved(
    measurements: Sequence[Callable[[], float]], repeat_count: int, aggregate: Callable[..., float] = median
) -> list[float]:
    """Aggregate `repeat_count` results of each measurement. They run round-robin, so load affects them equally."""
    rounds = [[measure() for measure in measurements] for _ in range(repeat_count)]
    return [aggregate(results) for results in zip(*rounds, strict=True)]


@dataclass
class ProcessResult:
    seconds: float
    peak_gigabytes: float  # resident memory
    stdout: str


def run_python(*arguments: object, **environment: str) -> ProcessResult:
    """Run `python *arguments`, with `environment` added to this process's variables."""
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time, peak_bytes = time.perf_counter(), 0
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, stdout=stdout, stderr=stderr, env={**os.environ, **environment})
        # Polled, because a child's ru_maxrss starts from that of its parent, which holds models too.
        while process.poll() is None:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
        elapsed_seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} exited with status {process.returncode}:\n{stderr.read()[-2000:]}")
        return ProcessResult(elapsed_seconds, peak_bytes / 1e9, stdout.read())
