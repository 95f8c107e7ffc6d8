"""`ReLITCollator`: from the items of a `PackedDataset` to the inputs of the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..modeling_relit import ReLITForCausalLM
from ..nn.tree_batch import batch_trees, pad_right
from ..text.trees import IGNORE_INDEX, TokenTree


@dataclass(frozen=True, slots=True)
class PackedRow:
    tree: TokenTree
    packed_for: tuple[Any, ...]  # the `packing_key` of the config that it was tokenized with
    features: Tensor | None = None
    head_input: Tensor | None = None
    index: int | None = None  # in its data set


class ReLITCollator:
    """Batches the items of `pack_dataset`. The model then computes only the logits that the loss needs.

    Args:
        model: The model that the rows were packed for.

    Example:
        ```python
        Trainer(model, arguments, ReLITCollator(model), pack_dataset(model, rows)).train()
        ```
    """

    def __init__(self, model: ReLITForCausalLM) -> None:
        self.config = model.config

    def __call__(self, rows: Sequence[PackedRow]) -> dict[str, Any]:
        """Pad `rows` into one batch.

        Args:
            rows: Items of one result of `pack_dataset`.

        Returns:
            The keyword arguments of the model's `forward`, with `labels` and any cached features.
        """
        if not all(isinstance(row, PackedRow) for row in rows):
            raise TypeError("ReLITCollator takes the items of pack_dataset(model, rows).")
        if any(row.packed_for != rows[0].packed_for for row in rows):
            raise ValueError("These rows were packed with different prompts or labels. Pack them again.")
        batch, answer_ids = batch_trees([row.tree for row in rows]), self.config.answer_token_ids
        batch["packing"] = replace(batch["packing"], packed_for=(rows[0].packed_for, answer_ids))
        targets = pad_right([row.tree.targets for row in rows], IGNORE_INDEX, batch["logits_to_keep"].shape[1])
        if answer_ids is not None:
            vocabulary = batch["vocabulary"] = torch.tensor(answer_ids)
            indices = torch.searchsorted(vocabulary, targets).clamp(max=len(vocabulary) - 1)
            # Only a validation row can have a target outside the vocabulary, and there is no logit to score it with.
            targets = torch.where(vocabulary[indices] == targets, indices, IGNORE_INDEX)
        batch["labels"] = batch["shift_labels"] = targets
        return batch | pad_features([(row.features, row.head_input) for row in rows], batch)


def pad_features(row_features: Sequence[tuple[Tensor | None, ...]], batch: Mapping[str, Any]) -> dict[str, Tensor]:
    """The model's `features` and `head_input` for `batch`, from those of each of its rows, if they are cached."""
    padded_features = {}
    reference_tensors = {"features": batch["input_ids"], "head_input": batch["logits_to_keep"]}
    for (name, reference), row_states in zip(reference_tensors.items(), zip(*row_features, strict=True), strict=True):
        if row_states[0] is not None:
            padded_features[name] = row_states[0].new_zeros(*reference.shape, row_states[0].shape[1])
            for padded_states, states in zip(padded_features[name], row_states, strict=True):
                padded_states[: len(states)] = states
    return {name: states.to(batch["input_ids"].device) for name, states in padded_features.items()}


def repeat_batch(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return a batch from `ReLITCollator`, followed by the same rows again."""
    row_indices = torch.arange(len(batch["input_ids"]), device=batch["input_ids"].device).repeat(2)
    return {name: value if name == "vocabulary" else value[row_indices] for name, value in batch.items()}
