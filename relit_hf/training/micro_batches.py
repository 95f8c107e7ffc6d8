"""Splitting a batch whose gradient passes through frozen layers, to bound the memory of its activations."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..nn.tree_batch import TreeShapes, round_up_length
from ..text.trees import batch_by_length

MAX_MICRO_BATCH_TOKENS = 1024  # including padding; a CPU is no faster on more
TOKEN_KEYS = ("input_ids", "position_ids", "features")  # (batch, length, ...)
OUTPUT_KEYS = ("logits_to_keep", "labels", "shift_labels")  # (batch, outputs)


def split_batch(batch: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the rows of a `ReLITCollator` batch for the injection readout in groups, each with minimal padding."""
    shapes = batch["packing"]
    lengths = shapes.ends.amax(1).tolist()
    groups = list(batch_by_length([*map(round_up_length, lengths)], MAX_MICRO_BATCH_TOKENS))
    if len(groups) == 1:
        yield dict(batch)
        return
    for rows in groups:
        length = round_up_length(lengths[rows[0]])
        output_count = int((batch["logits_to_keep"][rows] >= 0).sum(1).max())
        positions = [batch["position_ids"][row, : lengths[row]].numpy() for row in rows]
        group_shapes = TreeShapes.from_positions(positions, shapes.context_lengths[rows].tolist(), length)
        yield {
            **batch,
            **{name: batch[name][rows, :length] for name in TOKEN_KEYS if name in batch},
            **{name: batch[name][rows, :output_count] for name in OUTPUT_KEYS},
            "packing": replace(group_shapes, packed_for=shapes.packed_for),
        }
