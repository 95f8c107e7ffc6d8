"""Error analysis: by label, by row, and between two adapters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..inference.prediction import Prediction
from ..rows import Row
from ..text.labels import normalize_label

CALIBRATION_BIN_COUNT = 10
SIGNIFICANCE_LEVEL = 0.05
MAX_REPORTED_LABELS = 1100  # above this, most answers are outside the adapter's labels, and the matrix is huge


def get_confidence(prediction: Prediction) -> float | None:
    return prediction.probabilities[prediction.text] if prediction.probabilities else None


def build_label_report(rows: Sequence[Row], predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Return precision, recall and F1 by label, the confusion matrix, and the expected calibration error."""
    from sklearn.metrics import precision_recall_fscore_support

    references = [row.answer or "" for row in rows]
    predicted_labels = [prediction.text for prediction in predictions]
    labels = sorted({*references, *predicted_labels})
    if len(labels) > MAX_REPORTED_LABELS:
        return {}
    precisions, recalls, f1_scores, supports = precision_recall_fscore_support(
        references, predicted_labels, labels=labels, zero_division=0
    )
    pair_counts = Counter(zip(references, predicted_labels, strict=True))
    return {
        "macro_f1": float(f1_scores.mean()),
        "labels": {
            label: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "examples": int(support)}
            for label, precision, recall, f1, support in zip(
                labels, precisions, recalls, f1_scores, supports, strict=True
            )
        },
        "confusion": {reference: {label: pair_counts[reference, label] for label in labels} for reference in labels},
        "calibration_error": _compute_calibration_error(references, predictions),
    }


def _compute_calibration_error(references: Sequence[str], predictions: Sequence[Prediction]) -> float:
    confidences = np.array([get_confidence(prediction) for prediction in predictions])
    is_correct = [prediction.text == reference for prediction, reference in zip(predictions, references, strict=True)]
    bin_indices = np.minimum(confidences * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(references))


def _build_record(row: Row, **fields: Any) -> dict[str, Any]:
    return {"row": row.number, "question": row.question, "answer": row.answer, **fields, "context": row.context}


def list_errors(rows: Sequence[Row], predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """Return a record for each wrong prediction, by descending confidence."""
    records = [
        _build_record(row, prediction=prediction.text, confidence=get_confidence(prediction))
        for row, prediction in zip(rows, predictions, strict=True)
        if prediction.text != row.answer
    ]
    return sorted(records, key=lambda record: -(record["confidence"] or 0))


def compare_answers(
    first_rows: Sequence[Row],
    first_predictions: Sequence[Prediction],
    second_rows: Sequence[Row],
    second_predictions: Sequence[Prediction],
) -> dict[str, Any]:
    """Return the changed rows and McNemar's exact test. Each adapter's rows use that adapter's label spellings."""
    from scipy.stats import binomtest

    changed_records, deltas = [], []
    for first_row, first, second_row, second in zip(
        first_rows, first_predictions, second_rows, second_predictions, strict=True
    ):
        deltas.append((second.text == second_row.answer) - (first.text == first_row.answer))
        if deltas[-1] or normalize_label(first.text) != normalize_label(second.text):
            changed_records.append(_build_record(first_row, first=first.text, second=second.text))
    fixed_count, broken_count = deltas.count(1), deltas.count(-1)
    p_value = float(binomtest(fixed_count, fixed_count + broken_count).pvalue) if any(deltas) else 1.0
    return {
        "fixed": fixed_count,
        "broken": broken_count,
        "p_value": p_value,
        "significant": p_value < SIGNIFICANCE_LEVEL,
        "changed": changed_records,
    }
