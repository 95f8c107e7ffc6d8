"""The halting rules. They accept NumPy arrays and tensors, so PyTorch and the ONNX runtime share them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .schedule import StepSchedule


def should_halt(scores: Any, threshold: float | None) -> Any:
    """Whether each halting probability or convergence score reaches `threshold`. None and 1 never halt."""
    return scores >= (threshold if threshold is not None and threshold < 1 else math.inf)


def find_halting_steps(scores: np.ndarray, answer_steps: Sequence[int], threshold: float | None) -> np.ndarray:
    """For `scores` (steps, tokens): the first of `answer_steps` at which each token halts, or else the last."""
    steps = np.array(answer_steps)
    halts = should_halt(scores[steps - 1], threshold)
    halts[-1] = True
    return steps[halts.argmax(0)]


def find_stopping_rows(schedule: StepSchedule, step: int, convergence_scores: Any, max_steps: Any) -> tuple[Any, Any]:
    """Whether each row stops at `step`, and whether it then counts as converged."""
    converged = should_halt(convergence_scores, schedule.halt_threshold)
    stops = (max_steps <= step) | (converged & (step >= schedule.answer_steps[0]))
    return stops, converged | (schedule.halt_threshold is None)


def describe_unconverged(converged: Any, steps: Any, threshold: float | None) -> str:
    """The warning for the rows that reached their maximum number of steps."""
    return (
        f"{int((~converged).sum())} of {len(converged)} examples did not converge within "
        f"max_steps={int(steps[~converged].max())} (halt_threshold={threshold}), so their answers may be wrong."
    )
