"""Metrics of the `evaluate` library, applied to answer texts."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

VALIDATION_SAMPLE_SIZE = 16


class ExternalMetric:
    """An `evaluate` module, given by Hub name, by path or already loaded, with the keyword arguments of `compute`."""

    def __init__(self, metric: Any, options: Mapping[str, Any] | None = None) -> None:
        self.options = options or {}
        if isinstance(metric, str | os.PathLike):
            self.name = os.fspath(metric)
            self.module = _load_module(self.name)
        else:
            self.name, self.module = metric.name, metric

    def validate(self, answers: Sequence[str]) -> None:
        """Score some of `answers` against themselves, so that a wrong input type or option fails before inference."""
        sample = list(dict.fromkeys(answers))[:VALIDATION_SAMPLE_SIZE]
        self.compute(sample, sample)

    def compute(self, predictions: Sequence[str], references: Sequence[str]) -> Any:
        try:
            features = self.module.features[0] if isinstance(self.module.features, list) else self.module.features
            labels = [*sorted(set(references)), *sorted(set(predictions) - set(references))]
            label_ids = {label: index for index, label in enumerate(labels)}
            return self.module.compute(
                predictions=[_encode_answer(text, features["predictions"], label_ids) for text in predictions],
                references=[_encode_answer(text, features["references"], label_ids) for text in references],
                **self.options,
            )
        except Exception as error:  # a metric is third-party code, and may raise any type
            raise ValueError(
                f"Cannot compute the metric {self.name!r} with the options {dict(self.options)}: "
                f"{type(error).__name__}: {error}"
            ) from error


def _load_module(name_or_path: str) -> Any:
    import evaluate  # slow to import

    try:
        return evaluate.load(name_or_path, keep_in_memory=True)
    except Exception as error:
        raise ValueError(
            f"Cannot load the metric {name_or_path!r}. Expected the path of an `evaluate` script, or the name of one "
            f"on the Hub, which must be reachable on first use. {type(error).__name__}: {error}"
        ) from error


def _encode_answer(text: str, feature: Any, label_ids: Mapping[str, int]) -> Any:
    """Convert `text` to the `datasets` feature type that a metric declares: text, a class id, a number, or a list."""
    if hasattr(feature, "feature"):
        return [_encode_answer(text, feature.feature, label_ids)]
    dtype = getattr(feature, "dtype", "")
    if "string" in dtype:
        return text
    if "int" in dtype:
        return label_ids[text]
    if dtype.startswith(("float", "double")):
        return float(text)
    raise TypeError(f"expected a metric that takes texts, class ids or numbers, but it takes {feature}")
