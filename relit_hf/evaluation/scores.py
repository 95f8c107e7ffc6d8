"""`evaluate_model`: scoring a model's answers on rows that have references."""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from ..data.dataset import PackedDataset
from ..inference.predict import Prediction, predict
from ..modeling_relit import ReLITForCausalLM
from ..options import DEFAULT_THINKING, ThinkingOptions
from ..rows import Row, to_rows
from ..text.labels import SMALL_LABEL_COUNT, normalize_label
from .errors import build_label_report
from .external_metrics import ExternalMetric
from .metrics import compute_confidence_interval, compute_exact_match, compute_majority_rate, compute_token_f1
from .step_scores import StepScores, score_steps


def evaluate_model(
    model: ReLITForCausalLM,
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    by: str | None = None,
    thinking_steps: int | None = None,
    halt_threshold: float | None = None,
    label_map: Mapping[str, str] | None = None,
    metrics: Any = None,
    metric_options: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Answer every row of `data`, and score the predictions against the rows' answers.

    Args:
        model: The model to evaluate.
        data: Rows with answers, such as a list of dictionaries, a `Dataset` or a `DataFrame`.
        columns: Maps a role to a column name, as in `{"question": "claim"}`.
        by: A column name. The report then also has scores for each of that column's values.
        thinking_steps: Run exactly this many thinking steps, without halting.
        halt_threshold: The halting probability at which thinking stops. Defaults to the config's.
        label_map: Maps answers in `data` to the model's labels, as in `{"yes": "True"}`.
        metrics: One or a list of `evaluate` metrics, each a Hub name, a script's path or a loaded module.
        metric_options: Keyword arguments for each metric's `compute`, as in `{"average": "macro"}`.
        progress: Whether to show a progress bar.

    Returns:
        The report that `relit eval --json` prints. It has `accuracy` with its 95% `interval`, scores by label or
            `exact_match` and `token_f1` for free text, and the result of each metric under `metrics`.

    Raises:
        ValueError: If a metric cannot be loaded or does not accept the answers. No row is answered then.

    Example:
        ```python
        report = evaluate_model(model, rows, metrics=["rouge"])
        print(report["token_f1"], report["metrics"]["rouge"]["rougeL"])
        ```
    """
    rows = to_rows(data, columns, group_by=by)
    external_metrics = [
        ExternalMetric(metric, metric_options)
        for metric in (metrics if isinstance(metrics, list | tuple) else [metrics])
        if metric is not None
    ]
    thinking = ThinkingOptions(thinking_steps, halt_threshold)
    return predict_and_report(model, rows, thinking, by, label_map, external_metrics, progress)[0]


def predict_and_report(
    model: ReLITForCausalLM,
    rows: Sequence[Row],
    thinking: ThinkingOptions,
    by: str | None,
    label_map: Mapping[str, str] | None,
    metrics: Sequence[ExternalMetric],
    progress: bool,
) -> tuple[dict[str, Any], list[Row], list[Prediction]]:
    """Return the report of `evaluate_model`, the rows after label mapping, and their predictions."""
    dataset = PackedDataset(model, _apply_label_map(model, rows, label_map or {}))
    references = [row.answer or "" for row in dataset.all_rows]
    for metric in metrics:
        metric.validate([*(model.config.answer_labels or ()), *references])
    predictions, scores = predict_and_score(model, dataset, thinking, progress)
    report = summarize_predictions(dataset.all_rows, predictions)
    if model.config.answer_labels:
        report |= build_label_report(dataset.all_rows, predictions)
    report["loss"] = scores.loss
    report["accuracy_by_steps"] = {} if dataset.has_choices else scores.compute_accuracy_by_steps()
    report["answers_outside_labels"] = len(dataset.skipped)
    report["unfinished"] = sum(not prediction.finished for prediction in predictions)
    report["unsettled"] = sum(not prediction.settled for prediction in predictions)
    if metrics:
        texts = [prediction.text for prediction in predictions]
        report["metrics"] = {metric.name: metric.compute(texts, references) for metric in metrics}
    if by is not None:
        groups = defaultdict(list)
        for row, prediction in zip(dataset.all_rows, predictions, strict=True):
            groups[row.group or ""].append((row, prediction))
        group_names = sorted(groups, key=lambda name: (not name.isdigit(), name.zfill(20) if name.isdigit() else name))
        report["by"] = {name: summarize_predictions(*zip(*groups[name], strict=True)) for name in group_names}
    return report, dataset.all_rows, predictions


def _apply_label_map(model: ReLITForCausalLM, rows: Sequence[Row], label_map: Mapping[str, str]) -> list[Row]:
    labels = model.config.answer_labels
    for label in label_map.values():
        if labels and normalize_label(label) not in map(normalize_label, labels):
            raise ValueError(f"label_map has the value {label!r}, which is none of the adapter's labels {labels}.")
    label_by_answer = {normalize_label(answer): label for answer, label in label_map.items()}
    if unused_keys := label_by_answer.keys() - {normalize_label(row.answer or "") for row in rows}:
        warnings.warn(f"label_map has the key {min(unused_keys)!r}, and no row has that answer.", stacklevel=2)

    def map_answer(answer: str) -> str:
        return label_by_answer.get(normalize_label(answer), answer)

    return [
        replace(row, answer=map_answer(row.answer or ""), choices=tuple(map(map_answer, row.choices)), hints=())
        for row in rows
    ]


def predict_and_score(
    model: ReLITForCausalLM,
    dataset: PackedDataset,
    thinking: ThinkingOptions = DEFAULT_THINKING,
    progress: bool = False,
) -> tuple[list[Prediction], StepScores]:
    """Return the predictions for `dataset.all_rows`, and the scores by step."""
    choices = model.get_choices()
    # Where one token decides between the labels, the pass that scores the steps also gives the predictions. It keeps
    # the logits of every step, which are too many for many labels and the link block's hundreds of steps.
    max_label_count = SMALL_LABEL_COUNT if model.config.block_spec.encodes_words else math.inf
    is_single_pass = choices is not None and len(choices.forks) == 1 and len(choices.texts) <= max_label_count
    is_single_pass = is_single_pass and not (dataset.skipped or dataset.has_choices) and model.adapter_enabled
    scores = score_steps(model, dataset, thinking, progress, keep_logits=is_single_pass)
    if choices is None or scores.logits is None:
        options: dict[str, Any] = {"thinking_steps": thinking.thinking_steps, "halt_threshold": thinking.halt_threshold}
        return predict(model, dataset.all_rows, progress=progress, **options), scores
    row_order = scores.row_of_token.argsort()
    halting_steps = scores.get_halting_steps(scores.threshold)[row_order]
    probabilities = choices.compute_probabilities(scores.logits[halting_steps - 1, row_order][:, None].numpy())
    predictions = [
        Prediction(
            text=choices.texts[row_probabilities.argmax()],
            steps=float(step_count),
            probabilities=dict(zip(choices.texts, row_probabilities.tolist(), strict=True)),
            settled=converged,
        )
        for row_probabilities, step_count, converged in zip(
            probabilities, halting_steps.tolist(), scores.settled[row_order].tolist(), strict=True
        )
    ]
    return predictions, scores


def compute_validation_scores(model: ReLITForCausalLM, dataset: PackedDataset, scores: StepScores) -> dict[str, float]:
    """Return the value of `config.evaluation`. `scores` ignores per-row choices, so such rows are predicted again."""
    summary = scores.summarize(model.config.halt_threshold)
    if dataset.has_choices:
        summary["accuracy"] = summarize_predictions(dataset.all_rows, predict(model, dataset.all_rows))["accuracy"]
    return summary


def summarize_predictions(rows: Sequence[Row], predictions: Sequence[Prediction]) -> dict[str, Any]:
    references = [row.answer or "" for row in rows]
    texts = [prediction.text for prediction in predictions]
    accuracy = compute_exact_match(texts, references)
    summary = {
        "accuracy": accuracy,
        "interval": compute_confidence_interval(accuracy, len(rows)),
        "majority": compute_majority_rate(references),
        "examples": len(rows),
        "mean_steps": fmean(prediction.steps for prediction in predictions),
    }
    if any(prediction.probabilities is None for prediction in predictions):  # free text
        summary |= {"exact_match": accuracy, "token_f1": compute_token_f1(texts, references)}
    return summary
