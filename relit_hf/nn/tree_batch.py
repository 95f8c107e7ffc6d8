"""A batch of packed rows as tensors, and the attention masks that isolate their sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..text.trees import TokenTree, find_unbranched_runs

AFTER_CONTEXT = -1  # the sentence id of every token outside the context


@dataclass(frozen=True)
class TreeShapes:
    """The shape of each tree in a batch. The sizes are Python integers, so using them never synchronizes a GPU."""

    parents: Tensor  # (batch, length): the index of the parent token, or -1
    ends: Tensor  # (batch, length): one past the index of the last descendant; 0 at padding
    context_lengths: Tensor  # (batch,)
    shortest_context: int
    longest_context: int
    max_branch_count: int  # in any one row
    longest_sequence: int
    shared_prefix: int = 0  # the number of leading tokens before any row branches
    sentence_ids: Tensor | None = None  # (batch, length)
    words: Sequence[np.ndarray] | None = None  # of each row's prompt
    packed_for: object = None  # the `packing_key` of the config that tokenized these rows

    @classmethod
    def from_positions(
        cls, positions: Sequence[np.ndarray], context_lengths: Sequence[int], length: int
    ) -> "TreeShapes":
        parents = np.tile(np.arange(-1, length - 1), (len(positions), 1))
        ends = np.zeros_like(parents)
        max_branch_count = 0
        for row, depths in enumerate(positions):
            row_ends = [len(depths)] * len(depths)
            path: list[int] = []
            for branch_count, (start, stop) in enumerate(find_unbranched_runs(depths), 1):
                for closed_index in path[depths[start] :]:
                    row_ends[closed_index] = start
                del path[depths[start] :]
                parents[row, start] = path[-1] if path else -1
                path += range(start, stop)
                max_branch_count = max(max_branch_count, branch_count)
            ends[row, : len(depths)] = row_ends
        longest_sequence = max(int(depths.max()) for depths in positions) + 1
        shared_prefix = int((ends == ends[:, :1]).cumprod(1).sum(1).min())
        tensors = torch.from_numpy(parents), torch.from_numpy(ends), torch.tensor(context_lengths)
        return cls(
            *tensors, min(context_lengths), max(context_lengths), max_branch_count, longest_sequence, shared_prefix
        )

    def _get_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device, non_blocking: bool = False) -> "TreeShapes":
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self._get_tensors().items()
        }
        return replace(self, **moved)

    def __getitem__(self, rows: Tensor) -> "TreeShapes":
        selected: dict[str, Any] = {name: tensor[rows] for name, tensor in self._get_tensors().items()}
        return replace(self, **selected, words=self.words and [self.words[row] for row in rows.tolist()])


def build_ancestor_mask(queries: Tensor, ends: Tensor) -> Tensor:
    """(batch, n, keys): whether each key is the token at `queries` (batch, n) or one of its ancestors."""
    keys = torch.arange(ends.shape[1], device=ends.device)
    return (keys <= queries[..., None]) & (queries[..., None] < ends[:, None])


def to_additive_mask(is_attended: Tensor, dtype: torch.dtype) -> Tensor:
    """An attention mask for all heads. Eager attention would add a boolean one as 0 and 1."""
    return torch.where(is_attended, 0.0, torch.finfo(dtype).min).to(dtype)[:, None]


def pad_right(arrays: Sequence[Any], fill: int, length: int) -> Tensor:
    """Stack `arrays` into an int64 tensor of shape (len(arrays), length), padded with `fill`."""
    padded = np.full((len(arrays), length), fill, dtype=np.int64)
    for row, values in zip(padded, arrays, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(padded)


def round_up_length(length: int) -> int:
    """CPU kernels are compiled for each shape, so a few distinct lengths are faster and take less memory."""
    return -(-length // 8) * 8


def batch_trees(trees: Sequence[TokenTree], device: torch.device | str = "cpu") -> dict[str, Any]:
    """The model's inputs for a batch of trees."""
    length = round_up_length(max(map(len, trees)))
    positions, outputs = [tree.positions for tree in trees], [tree.output_positions for tree in trees]
    shapes = TreeShapes.from_positions(positions, [tree.context_length for tree in trees], length)
    if trees[0].sentence_ids is not None:
        shapes = replace(shapes, sentence_ids=pad_right([tree.sentence_ids for tree in trees], AFTER_CONTEXT, length))
    shapes = replace(shapes, words=[tree.words for tree in trees if tree.words is not None] or None)
    batch: dict[str, Any] = {
        "input_ids": pad_right([tree.tokens for tree in trees], 0, length),
        "position_ids": pad_right(positions, 0, length),
        "packing": shapes,
        "logits_to_keep": pad_right(outputs, -1, max(map(len, outputs))),
    }
    return {name: value.to(device) for name, value in batch.items()}
