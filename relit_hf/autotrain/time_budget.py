"""Measuring what a row costs on this machine, and deriving how many rows fit in a time limit."""

import logging
import math
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ..data.dataset import PackedDataset
from ..data.feature_cache import compute_features
from ..data.prepare import fit_text_format
from ..modeling_relit import ReLITForCausalLM
from ..rows import Row
from ..text.labels import normalize_label
from ..text.trees import batch_by_length
from .recipes import LOCAL_RUN_SETTINGS, Recipe
from .sampling import group_rows

TIMED_CHARACTERS = 8000
ACCELERATOR_BATCH_FACTOR = 8  # a small batch would measure an accelerator's latency, not its throughput
TIMED_BATCH_TOKENS = 512
TIMED_SECONDS = 1.5  # of caching; on a slow machine, this limits the timed rows further
MAX_ELAPSED_TO_CPU_RATIO = 3
MIN_EPOCHS, TARGET_EPOCHS = 1, 3
TRAINING_TO_CACHING_RATIO = 6
MAX_CACHING_FRACTION = 0.5
CLASSIFIER_CACHING_FRACTION = 0.75  # a closed-form fit gains more from rows than from updates
NEGLIGIBLE_FRACTION = 0.02  # if caching all rows takes less of the time limit, updates are not timed
MIN_VALIDATION_FRACTION, MAX_VALIDATION_FRACTION = 0.1, 0.4
MIN_VALIDATION_ROWS = 100
# Two updates on one batch, of which the second is timed.
TIMING_SETTINGS = {
    **LOCAL_RUN_SETTINGS,
    "max_steps": 2,
    "gradient_accumulation_steps": 1,
    "validation_share": 0,
    "primer": "rules",
    "primer_contexts": 0,
    "eval_strategy": "no",
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "disable_tqdm": True,
}


@dataclass(frozen=True)
class RowCost:
    """The mean seconds for one row."""

    caching: float = 0.0  # tokenizing it and computing its cached features
    update: float = 0.0  # its forward and backward pass, in each epoch
    max_caching_fraction: float = MAX_CACHING_FRACTION

    @property
    def training(self) -> float:
        """The seconds to budget: caching, and enough epochs to amortize it.

        Where caching is cheap, new rows are worth more than repeated ones, so fewer epochs are budgeted.
        """
        epoch_seconds = min(TRAINING_TO_CACHING_RATIO * self.caching, TARGET_EPOCHS * self.update)
        epoch_seconds = max(epoch_seconds, MIN_EPOCHS * self.update)
        return max(self.caching + epoch_seconds, self.caching / self.max_caching_fraction)

    @property
    def validation(self) -> float:
        return self.caching + self.update / 2  # there is no backward pass


@dataclass(frozen=True)
class Budget:
    """How a trial spends its time."""

    train_row_count: int
    validation_row_count: int
    validation_seconds: float  # reserved at the end


def allocate_budget(
    cost: RowCost, seconds: float, train_row_count: int, validation_row_count: int, may_sample_validation: bool
) -> Budget:
    """Divide `seconds` between training and validation, and reduce the row counts to what fits."""
    if seconds == math.inf:
        return Budget(train_row_count, validation_row_count, 0.0)
    validation_seconds = MIN_VALIDATION_FRACTION * seconds
    if may_sample_validation and validation_row_count * cost.validation > validation_seconds:
        affordable_count = max(MIN_VALIDATION_ROWS, int(validation_seconds / cost.validation))
        validation_row_count = min(validation_row_count, affordable_count)
    validation_seconds = max(validation_seconds, validation_row_count * cost.validation)
    validation_seconds = min(validation_seconds, MAX_VALIDATION_FRACTION * seconds)
    if train_row_count * cost.training > seconds - validation_seconds:
        train_row_count = max(1, int((seconds - validation_seconds) / cost.training))
    return Budget(train_row_count, validation_row_count, validation_seconds)


def should_time_updates(model: ReLITForCausalLM, caching_seconds: float, seconds: float) -> bool:
    """Whether caching is costly enough that a cached row which is never trained on would be a loss."""
    return not model.model.backbone.embeddings_only and caching_seconds > NEGLIGIBLE_FRACTION * seconds


def measure_caching_seconds(model: ReLITForCausalLM, rows: Sequence[Row], bfloat16: bool) -> float:
    """Return the mean seconds to tokenize one of `rows` and compute its features; 0 if `rows` are too few to matter."""
    timed_rows, row_equivalents = _select_timed_rows(rows, model.device.type)
    if len(timed_rows) == len(rows):
        return 0.0
    with _suppress_warnings():
        answers = "labels" if model.config.readout_spec.has_class_head else "text"
        text_format = fit_text_format(model, timed_rows, answers)
    for _ in range(2):  # the first pass fills the tokenizer's caches
        stopwatch = _Stopwatch()
        trees = PackedDataset(model, timed_rows, text_format).trees
    seconds = stopwatch.get_seconds()
    if not model.model.backbone.embeddings_only:
        lengths, token_count, stopwatch = [len(tree) for tree in trees], 0, _Stopwatch()
        for indices in batch_by_length(lengths, TIMED_BATCH_TOKENS):
            compute_features(model.model.backbone, [trees[index] for index in indices], bfloat16)
            token_count += sum(lengths[index] for index in indices)
            if stopwatch.get_seconds() > TIMED_SECONDS:
                break
        seconds += stopwatch.get_seconds() * sum(lengths) / token_count
    return seconds / row_equivalents


def measure_update_seconds(
    recipe: Recipe, model: ReLITForCausalLM, rows: Sequence[Row], caching_seconds: float
) -> float:
    """Return the mean seconds that one of `rows` adds to an update. This trains `model`, so discard it afterwards."""
    timed_rows, row_equivalents = _select_timed_rows(rows, model.device.type, TIMED_SECONDS / caching_seconds)
    with _suppress_warnings():
        answers = "labels" if fit_text_format(model, rows, recipe.training.get("answers", "auto")).labels else "text"
    recipe = recipe.with_training(**TIMING_SETTINGS, answers=answers, per_device_train_batch_size=len(timed_rows))
    timer = _UpdateTimer()
    with tempfile.TemporaryDirectory() as output_directory, _suppress_warnings():
        trainer = recipe.create_trainer(timed_rows, None, Path(output_directory), model)
        trainer.add_callback(timer)
        trainer.train()
    return timer.seconds / row_equivalents


def _select_timed_rows(rows: Sequence[Row], device_type: str, max_rows: float = math.inf) -> tuple[list[Row], float]:
    """Return some rows of median length, which need little padding, and how many mean-length rows they amount to."""
    groups = group_rows(rows)
    lengths = [len(rows[group[0]].context) + sum(_count_characters(rows[index]) for index in group) for group in groups]
    order = sorted(range(len(groups)), key=lengths.__getitem__)
    middle = len(order) // 2
    max_length = TIMED_CHARACTERS * (1 if device_type == "cpu" else ACCELERATOR_BATCH_FACTOR)
    timed_rows: list[Row] = []
    timed_length = 0
    for group_index in order[middle:] + order[:middle]:
        timed_rows += [rows[index] for index in groups[group_index]]
        timed_length += lengths[group_index]
        if timed_length >= max_length or len(timed_rows) >= max_rows:
            break
    timed_answers = {normalize_label(row.answer or "") for row in timed_rows}
    other_rows = (row for row in rows if normalize_label(row.answer or "") not in timed_answers)
    if len(timed_answers) == 1 and (other_row := next(other_rows, None)):  # the trainer needs two distinct answers
        timed_rows.append(other_row)
        timed_length += len(other_row.context) + _count_characters(other_row)
    return timed_rows, len(rows) * timed_length / sum(lengths)


def _count_characters(row: Row) -> int:
    return len(str(row.messages or row.question)) + len(row.answer or "")


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Warnings about the timed rows would mislead, or repeat those of the real run."""
    logger = logging.getLogger("relit_hf")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


class _Stopwatch:
    """Elapsed time, less long stalls. A measurement of a second sizes the whole run, so a stall would discard rows."""

    def __init__(self) -> None:
        self.start_time, self.start_cpu_time = time.perf_counter(), time.process_time()

    def get_seconds(self) -> float:
        elapsed_seconds = time.perf_counter() - self.start_time
        if torch.accelerator.is_available():  # a process that waits for it may be idle
            return elapsed_seconds
        return min(elapsed_seconds, MAX_ELAPSED_TO_CPU_RATIO * (time.process_time() - self.start_cpu_time))


class _UpdateTimer(TrainerCallback):
    """Records the duration of the latest update in `seconds`."""

    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.stopwatch = _Stopwatch()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = self.stopwatch.get_seconds()
