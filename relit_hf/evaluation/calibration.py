"""Calibration of the halting threshold and the label temperature on validation rows."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from ..data.dataset import PackedDataset
from ..modeling_relit import ReLITForCausalLM
from ..pretrained.postprocessor import create_postprocessor
from ..rows import to_rows
from .scores import compute_validation_scores
from .step_scores import StepScores, score_steps

THRESHOLDS = (0.999, 0.995, 0.99, 0.98, 0.97, 0.95, 0.93, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6, 0.5)
TOLERANCE = 0.001  # the fraction of answers that halting may make incorrect
TEMPERATURES = tuple(round(2 ** (exponent / 8), 3) for exponent in range(-24, 33))
MIN_ROW_COUNT = 200  # fewer rows cannot measure so small a fraction


def choose_threshold(scores: StepScores, tolerance: float = TOLERANCE) -> float | None:
    """Try thresholds from high to low, and keep the last one before the regressions exceed `tolerance`.

    None means that no token should halt early.
    """
    last_step, best_threshold = scores.answer_steps[-1], None
    for threshold in THRESHOLDS if len(scores.answers) >= MIN_ROW_COUNT else ():
        if threshold > (scores.threshold or 1):  # the pass halted at its own threshold, so later steps are missing
            continue
        steps = scores.get_halting_steps(threshold)
        # An answer that halting corrects does not offset a regression. Tokens are counted as well as rows, because
        # long answers often have some incorrect token at every step.
        getters = scores.get_correct_rows, scores.get_correct_tokens
        regressions = [get_correct(last_step) & ~get_correct(steps) for get_correct in getters]
        if any(mask.sum() > tolerance * len(mask) for mask in regressions):
            break
        best_threshold = threshold if (steps < last_step).any() else best_threshold
    return best_threshold


def choose_temperature(scores: StepScores, threshold: float | None) -> float:
    """The temperature with the least loss at the steps that give the answers.

    As in Platt scaling, the targets are smoothed by one row, so a few rows without an error cannot claim certainty.
    """
    assert scores.logits is not None and scores.targets is not None
    steps = scores.get_halting_steps(scores.threshold if threshold is None else threshold)
    logits, targets = scores.logits[steps - 1, torch.arange(len(steps))], scores.targets
    smoothing = 2 / (len(steps) + 2)
    losses = [F.cross_entropy(logits / value, targets, label_smoothing=smoothing) for value in TEMPERATURES]
    return TEMPERATURES[int(torch.stack(losses).argmin())]


def calibrate_halting(
    model: ReLITForCausalLM, data: Any, columns: Mapping[str, str] | None = None, tolerance: float = TOLERANCE
) -> float | None:
    """Calibrate `config.halt_threshold` and the label temperature, and record the scores in `config.evaluation`.

    Further training resets all three.

    Args:
        model: an adapter with `halting=True`.
        data: rows that the model was not trained on, or a `PackedDataset`. Under 200 rows leave halting off.
        columns: maps `context`, `question` and `answer` to the column names of `data`.
        tolerance: the fraction of rows, and of tokens, that halting may make incorrect.

    Returns:
        The new threshold, or None if no token should halt early.
    """
    if not model.config.halting:
        raise ValueError("calibrate_halting needs halting=True, and this adapter was built with halting=False.")
    dataset = data if isinstance(data, PackedDataset) else PackedDataset(model, to_rows(data, columns))
    record_validation(model, dataset, calibrate=True, tolerance=tolerance)
    return model.config.halt_threshold


def record_validation(
    model: ReLITForCausalLM, dataset: PackedDataset, calibrate: bool, tolerance: float = TOLERANCE
) -> dict[str, float]:
    """Score `dataset`, fit the label temperature and, with `calibrate`, the threshold, and store them in the config."""
    config = model.config
    if calibrate:
        config.halt_threshold = None
    # The abstention postprocessor depends on the saved temperature, so that stays fixed.
    fits_temperature = bool(config.answer_labels) and create_postprocessor(config) is None
    if fits_temperature:
        config.label_temperature = None
    scores = score_steps(model, dataset, keep_logits=fits_temperature)
    if calibrate:
        config.halt_threshold = config.calibrated_threshold = choose_threshold(scores, tolerance)
    if scores.logits is not None and scores.targets is not None:
        config.label_temperature = choose_temperature(scores, config.halt_threshold)
        scores.losses[-1] = F.cross_entropy(
            scores.logits[-1] / config.label_temperature, scores.targets, reduction="none"
        )
    config.evaluation = compute_validation_scores(model, dataset, scores)
    return config.evaluation
