"""Fitting a classifier's labels and the initial weights of its head to the training rows."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..nn.tree_batch import batch_trees
from ..readouts.classification.adapter import build_tree_mask
from ..readouts.classification.labels import build_class_fields, create_placeholder_labels
from ..rows import Row
from ..text.labels import collect_labels
from ..text.text_format import TextFormat
from ..text.trees import batch_by_length
from .dataset import PackedDataset, resolve_class_indices
from .feature_cache import compute_features


def fit_class_labels(model: Any, text_format: TextFormat, rows: Sequence[Row]) -> TextFormat:
    """Add the labels of `rows` to `text_format`. Existing labels keep their class indices."""
    existing_labels = model.config.answer_labels or []
    answers = [
        text for row in resolve_class_indices(rows, existing_labels) for text in (row.answer or "", *row.choices)
    ]
    has_placeholders = existing_labels == create_placeholder_labels(len(existing_labels))
    if has_placeholders and model.adapter.is_untrained and not set(answers) <= set(existing_labels):
        return _set_labels(text_format, [], [text for row in rows for text in (row.answer or "", *row.choices)])
    return _set_labels(text_format, existing_labels, answers)


def _set_labels(text_format: TextFormat, existing_labels: list[str], answers: list[str]) -> TextFormat:
    new_labels = [label for label in collect_labels(answers, existing_labels) if label not in existing_labels]
    new_labels.sort(key=lambda label: int(label) if label.isdecimal() else math.inf)
    fields = build_class_fields([*existing_labels, *new_labels])
    return replace(text_format, labels=fields["answer_labels"], label_ids=fields["answer_label_ids"])


def fit_class_head(model: Any, train: PackedDataset, bfloat16: bool) -> None:
    """Fit the head in closed form, on all rows or on as many as it can take."""
    pack_indices, pooled_features = _sample_packs(train, model.adapter.max_fit_rows), {}
    for batch in batch_by_length([train.lengths[index] for index in pack_indices]):
        indices = [pack_indices[index] for index in batch]
        if train.store:
            features = [train.store[index] for index in indices]
        else:
            features = compute_features(model.model.backbone, [train.trees[index] for index in indices], bfloat16)
        for index, (token_features, _) in zip(indices, features, strict=True):
            inputs = batch_trees([train.trees[index]])
            mask = build_tree_mask(inputs["packing"], inputs["logits_to_keep"])[..., : len(token_features)]
            input_ids = inputs["input_ids"][:, : len(token_features)]
            pooled_features[index] = model.adapter.pool_tokens(token_features[None], input_ids, mask)[0]
    targets = [int(target) for index in pack_indices for target in train.trees[index].targets]
    model.adapter.fit_head(torch.cat([pooled_features[index] for index in pack_indices]), targets)


def _sample_packs(train: PackedDataset, max_rows: int) -> list[int]:
    """Return the indices of packed rows in a fixed random order, with the rows of the labels spread evenly."""
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(0)).tolist()
    labels = [int(tree.targets[0]) for tree in train.trees]
    class_sizes, ranks, quantiles = Counter(labels), Counter[int](), {}
    for index in order:
        quantiles[index] = ranks[labels[index]] / class_sizes[labels[index]]
        ranks[labels[index]] += 1
    return sorted(order, key=quantiles.__getitem__)[: math.ceil(max_rows * len(train) / len(train.rows))]
