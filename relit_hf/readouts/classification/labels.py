"""The config fields that describe a classifier's labels."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...text.labels import MAX_LABEL_COUNT, normalize_label


def create_placeholder_labels(label_count: int) -> list[str]:
    """Return the names that Transformers gives to unnamed labels."""
    return [f"LABEL_{index}" for index in range(label_count)]


DEFAULT_ID2LABEL = dict(enumerate(create_placeholder_labels(2)))


def build_class_fields(labels: Sequence[str] | Mapping[Any, str] | None) -> dict[str, Any]:
    """Return the config fields for a list of labels or an `id2label`.

    A label's only token id is its class index, so packing, scoring and calibration treat it as a single-token label.
    """
    if isinstance(labels, Mapping):
        id2label = {int(index): label for index, label in labels.items()}
        if sorted(id2label) != list(range(len(labels))):
            raise ValueError(f"The keys of id2label must be 0 to {len(labels) - 1}, not {sorted(id2label)}.")
        labels = [id2label[index] for index in range(len(labels))]
    names = [str(label) for label in labels or ()]
    if labels is not None and not 2 <= len(names) <= MAX_LABEL_COUNT:
        raise ValueError(f"A classifier needs 2 to {MAX_LABEL_COUNT:,} labels, not {len(names):,}.")
    if len(set(map(normalize_label, names))) < len(names):
        raise ValueError(f"A classifier's labels must differ in more than case and whitespace, unlike {names}.")
    id2label = dict(enumerate(names)) or dict(DEFAULT_ID2LABEL)
    return {
        "answer_labels": names or None,
        "answer_label_ids": [[index] for index in range(len(names))] or None,
        "answer_token_ids": list(range(len(names))) or None,
        "id2label": id2label,
        "label2id": {label: index for index, label in id2label.items()},
    }
