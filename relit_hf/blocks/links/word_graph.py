"""A batch's `WordLayout` as tensors, and the aggregation of messages along its links."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .word_layout import build_word_layout


@dataclass(frozen=True)
class WordGraph:
    """`WordLayout` describes the fields."""

    row: Tensor
    sentence: Tensor
    places: Tensor
    asks: Tensor
    writes: Tensor
    reads: Tensor
    slots: int

    def to(self, device: torch.device) -> "WordGraph":
        return replace(self, **{name: tensor.to(device) for name, tensor in self._get_tensors()})

    def select(self, chunk_indices: Tensor) -> "WordGraph":
        """The subgraph of `chunk_indices`, with only the slots that those chunks use."""
        graph = replace(self, **{name: tensor[chunk_indices] for name, tensor in self._get_tensors()})
        used_slots, (writes, reads) = torch.stack([graph.writes, graph.reads]).unique(return_inverse=True)
        return replace(graph, writes=writes, reads=reads, slots=len(used_slots))

    def _get_tensors(self) -> list[tuple[str, Any]]:
        return [(field.name, getattr(self, field.name)) for field in fields(self) if field.name != "slots"]

    def aggregate_messages(self, messages: Tensor) -> Tensor:
        """Max-aggregate `messages` (chunks, chunk_size, channels) over linked words, clamped below at 0."""
        link_messages = messages.reshape(self.writes.numel(), -1)
        index = self.writes.view(-1, 1).expand_as(link_messages)
        table = link_messages.new_zeros(self.slots, link_messages.shape[1]).scatter_reduce(
            0, index, link_messages, "amax"
        )
        return table.index_select(0, self.reads.flatten()).view_as(messages)


def build_graph(
    prompts: Sequence[np.ndarray], link_kinds: Sequence[str], is_receive_only: np.ndarray | None = None
) -> tuple[WordGraph, np.ndarray]:
    """The graph of `prompts`, which hold `WORD` records, and the index of each word in the flattened chunks."""
    layout = build_word_layout(prompts, link_kinds, is_receive_only)
    tensors: Any = map(torch.from_numpy, layout[:6])
    return WordGraph(*tensors, slots=layout.slots), layout.positions  # type: ignore[misc]
