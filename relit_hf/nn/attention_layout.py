"""`AttentionLayout`: the masks and indices of the block's attention, convolution and pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .functional import MAX_DENSE_KEY_COUNT, compute_attention, gather_positions
from .state_cache import CacheAppender
from .tree_batch import AFTER_CONTEXT, TreeShapes, build_ancestor_mask, to_additive_mask

T = TypeVar("T")

MAX_POOLING_DISTANCE = 128  # in a longer sentence, a token pools only the tokens within this distance
POOLING_CHUNK_SIZE = 512  # queries in one product, so that memory is not quadratic in the context length
OUTPUT_CHUNK_SIZE = 256  # the same limit, where each output position has a weight for every token


@dataclass(frozen=True)
class AttentionLayout:
    """Describes one call: `length` new tokens after `past` cached ones. Every thinking step reuses its masks."""

    length: int
    past: int = 0
    shapes: TreeShapes | None = None  # None for unpadded, causal rows
    output_positions: Tensor | None = None  # (batch, n): the new tokens whose result is needed; None for all
    sentence_ids: Tensor | None = None  # (batch, length); None if the block does not pool over sentences
    words: Sequence[np.ndarray] | None = None  # for the link block: the `WORD` records of each row's prompt

    @classmethod
    def from_mask(cls, mask: Tensor, context_lengths: list[int], length: int) -> "AttentionLayout":
        """The layout of unpacked rows. `mask` covers cached and new tokens, and is False at padding, on any side."""
        total_length = mask.shape[1]
        index = torch.arange(total_length, device=mask.device)
        previous_token = F.pad(torch.where(mask, index, -1).cummax(1).values[:, :-1], (1, 0), value=-1)
        parents = torch.where(mask, previous_token, index - 1)
        contexts = torch.tensor(context_lengths, device=mask.device)
        shapes = TreeShapes(
            parents, mask * total_length, contexts, min(context_lengths), max(context_lengths), 1, total_length
        )
        return cls(length, total_length - length, shapes)

    def to(self, device: torch.device) -> "AttentionLayout":
        return self._map_tensors(lambda field: field.to(device))

    def select(self, rows: Tensor) -> "AttentionLayout":
        """The layout of the batch indices `rows`."""
        return self._map_tensors(lambda field: field[rows])

    def _map_tensors(self, function: Callable[[Any], Any]) -> "AttentionLayout":
        values = {name: getattr(self, name) for name in ("shapes", "output_positions", "sentence_ids")}
        return replace(self, **{name: function(value) for name, value in values.items() if value is not None})

    @cached_property
    def _memoized(self) -> dict[tuple[object, ...], Any]:
        return {}

    def _memoize(self, build: Callable[..., T], *arguments: object) -> T:
        """`build(*arguments)`, computed at the first thinking step and then reused."""
        key = build.__name__, *arguments
        if key not in self._memoized:
            self._memoized[key] = build(*arguments)
        return self._memoized[key]

    # Attention

    def get_output_indices(self, device: torch.device) -> Tensor:
        """The output positions, counted from the first cached token."""
        if self.output_positions is None:
            return torch.arange(self.past, self.past + self.length, device=device)[None]
        return self.past + self.output_positions

    def gather_outputs(self, states: Tensor) -> Tensor:
        """`states` (batch, length, width) at the output positions."""
        return gather_positions(states, self.output_positions)

    def build_attention_mask(self, queries: Tensor, dtype: torch.dtype) -> Tensor:
        """The additive mask with which the tokens at `queries` attend to their ancestors and the whole context."""
        keys = torch.arange(self.past + self.length, device=queries.device)
        if self.shapes is None:
            return to_additive_mask(keys <= queries[..., None], dtype)
        in_context = (keys < self.shapes.context_lengths[:, None]) & (self.shapes.ends > 0)
        return to_additive_mask(build_ancestor_mask(queries, self.shapes.ends) | in_context[:, None], dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, outputs_only: bool) -> Tensor:
        """Attention over (batch, heads, tokens, head width). With `outputs_only`, `q` holds the output positions."""
        if outputs_only:
            return compute_attention(q, k, v, self.build_attention_mask(self.get_output_indices(q.device), q.dtype))
        if self.shapes is None and (self.past == 0 or self.length == 1):
            return compute_attention(q, k, v, None, causal=self.length > 1)
        context_mask, suffix_mask = self._memoize(self._build_split_masks, q.dtype, q.device)
        if context_mask is None:
            return compute_attention(q, k, v, suffix_mask)
        context_length = context_mask.shape[-1]
        context, suffix = q.split([self.length - suffix_mask.shape[2], suffix_mask.shape[2]], dim=2)
        parts = (
            compute_attention(context, k[:, :, :context_length], v[:, :, :context_length], context_mask),
            compute_attention(suffix, k, v, suffix_mask),
        )
        return torch.cat([part.transpose(1, 2) for part in parts], dim=1).transpose(1, 2)

    def _build_split_masks(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor | None, Tensor]:
        """One mask row for the tokens of a long context, which share their keys, and a dense mask for the others."""
        min_length, max_length = (self.shapes.shortest_context, self.shapes.longest_context) if self.shapes else (0, 0)
        shared_count = min(min_length, self.length - 1) if self.length > MAX_DENSE_KEY_COUNT else 0
        queries = torch.arange(self.past, self.past + self.length, device=device)[None]
        context_mask = self.build_attention_mask(queries[:, :1], dtype)[..., :max_length] if shared_count else None
        return context_mask, self.build_attention_mask(queries[:, shared_count:], dtype)

    # Convolution

    def convolve(self, states: Tensor, weight: Tensor, append_to_cache: CacheAppender | None) -> Tensor:
        """A depthwise convolution over each new token and its ancestors, back to the start of its sentence."""
        kernel_size = weight.shape[1]
        if append_to_cache is not None:
            # A later call does not know the context length, so the context's states are cached as zeros.
            history = append_to_cache(states if self.sentence_ids is None else states * self._is_after_context)
            states = history if self.past else states
        if self.shapes is not None and self.past:
            index = self._memoize(self._find_ancestors, kernel_size)
            window = (
                gather_positions(states, index.clamp(min=0).flatten(1)).unflatten(1, (kernel_size, -1))
                * (index >= 0)[..., None]
            )
            return (window * weight.t()[:, None]).sum(1)
        if self.shapes is not None:  # equivalent and faster, but it would copy all cached states
            rows = self._memoize(self._find_ancestor_rows, kernel_size)
            window = F.pad(states.flatten(0, 1), (0, 0, 0, 1)).index_select(0, rows).view(kernel_size, *states.shape)
            return (window * weight.t().to(states.dtype).contiguous()[:, None, None]).sum(0)
        window = states[:, -(self.length + kernel_size - 1) :]
        if self.past < kernel_size - 1:
            window = F.pad(window, (0, 0, kernel_size - 1 - self.past, 0))
        if self.length == 1:
            return (window * weight.t()).sum(1, keepdim=True)
        # As an image of height 1, the states are already in the channels-last order of the fast kernels.
        image = F.conv2d(window[:, None].permute(0, 3, 1, 2), weight[:, None, None], groups=len(weight))
        return image.permute(0, 2, 3, 1).squeeze(1)

    def _find_ancestors(self, kernel_size: int) -> Tensor:
        """(batch, size, length): each new token's last `size` ancestors, oldest first; -1 where it has fewer."""
        assert self.shapes is not None
        parents = self.shapes.parents
        if self.sentence_ids is not None and not self.past:
            parents = parents.masked_fill(self.sentence_ids.gather(1, parents.clamp(min=0)) != self.sentence_ids, -1)
        batch_size, total_length = parents.shape
        ancestors = [torch.arange(self.past, total_length, device=parents.device).expand(batch_size, -1)]
        for _ in range(kernel_size - 1):
            ancestors.insert(0, torch.where(ancestors[0] < 0, -1, parents.gather(1, ancestors[0].clamp(min=0))))
        return torch.stack(ancestors, dim=1)

    def _find_ancestor_rows(self, kernel_size: int) -> Tensor:
        """`_find_ancestors` as rows of the flattened batch. A missing ancestor indexes an appended row of zeros."""
        index = self._find_ancestors(kernel_size)
        starts = torch.arange(len(index), device=index.device)[:, None, None] * self.length
        return torch.where(index < 0, len(index) * self.length, index + starts).transpose(0, 1).flatten()

    # Pooling over sentences

    @cached_property
    def _is_after_context(self) -> Tensor:
        """(batch, length, 1): whether a new token is neither context nor padding."""
        assert self.sentence_ids is not None
        is_after = self.sentence_ids == AFTER_CONTEXT
        return (is_after if self.shapes is None else is_after & (self.shapes.ends[:, self.past :] > 0))[..., None]

    def pool(self, states: Tensor, append_to_cache: CacheAppender | None) -> Tensor:
        """For each token: the sum over the unmasked tokens of its sentence, divided by the root of their count.

        All that follows the context counts as one sentence, in which a token pools only its ancestors.
        """
        if append_to_cache is not None or self.shapes is None:
            # The last channel counts tokens.
            states_with_count = F.pad(states, (0, 1), value=1.0) * self._is_after_context
            history = append_to_cache(states_with_count) if append_to_cache else states_with_count
            if self.past or self.shapes is None:
                sums = history[:, : self.past].sum(
                    1, keepdim=True, dtype=torch.float32
                ) + states_with_count.float().cumsum(1)
                return (sums[..., :-1] * sums[..., -1:].clamp(min=1).rsqrt()).to(states.dtype)
        parts = [weights @ states[:, keys] for keys, weights in self._memoize(self._build_pooling_chunks, states.dtype)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def _build_pooling_chunks(self, dtype: torch.dtype) -> list[tuple[slice, Tensor]]:
        """For each chunk of queries: the slice of keys that it may pool, and a weight for each pair."""
        assert self.shapes is not None
        chunks = []
        for start in range(0, self.length, POOLING_CHUNK_SIZE):
            queries = slice(start, start + POOLING_CHUNK_SIZE)
            first_key = max(0, min(start - MAX_POOLING_DISTANCE, self.shapes.shortest_context))
            keys = slice(first_key, queries.stop + MAX_POOLING_DISTANCE)
            chunks.append((keys, self._build_pooling_weights(queries, keys, dtype)))
        return chunks

    def _build_pooling_weights(self, queries: slice, keys: slice, dtype: torch.dtype) -> Tensor:
        assert self.shapes is not None and self.sentence_ids is not None
        index = torch.arange(self.length, device=self.sentence_ids.device)
        query_sentences, query_index = self.sentence_ids[:, queries, None], index[queries, None]
        ends = self.shapes.ends[:, None, keys]
        is_near = ((index[keys] - query_index).abs() <= MAX_POOLING_DISTANCE) & (ends > 0)
        is_ancestor = (index[keys] <= query_index) & (query_index < ends)
        is_in_range = ((query_sentences == AFTER_CONTEXT) & is_ancestor) | (
            (query_sentences != AFTER_CONTEXT) & is_near
        )
        mask = ((query_sentences == self.sentence_ids[:, None, keys]) & is_in_range).float()
        return (mask * mask.sum(-1, keepdim=True).clamp(min=1).rsqrt()).to(dtype)
