"""The pointer: a copy mechanism that raises or lowers the logits of earlier tokens.

The readout must encode a token's identity in the block's narrow state. The pointer needs only its position.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...nn.attention_layout import OUTPUT_CHUNK_SIZE, AttentionLayout
from ...nn.functional import compute_length_scale, create_zero_linear
from ...nn.state_cache import CacheAppender

NUM_HEADS, HEAD_WIDTH = 4, 32


@dataclass(frozen=True)
class PointerKeys:
    """The tokens that one call may point at."""

    keys: Tensor  # (batch, heads, head width, length)
    tokens: Tensor  # (batch, length)
    layout: AttentionLayout
    trained_length: int | None


class Pointer(nn.Module):
    """Each head attends from `y` to the input states so far. `y` also sets the gain on the attended tokens' logits."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, NUM_HEADS * HEAD_WIDTH, bias=False)
        self.key = nn.Linear(width, NUM_HEADS * HEAD_WIDTH, bias=False)
        self.gain = create_zero_linear(width, NUM_HEADS)

    def compute_keys(
        self,
        x: Tensor,
        tokens: Tensor,
        layout: AttentionLayout,
        append_to_cache: CacheAppender | None,
        trained_length: int | None,
    ) -> PointerKeys:
        keys = self.key(x)
        if append_to_cache is not None:  # float32 holds a token id exactly
            history = append_to_cache(torch.cat([keys.float(), tokens[..., None].float()], dim=-1))
            keys, tokens = history[..., :-1].to(keys.dtype), history[..., -1].long()
        return PointerKeys(keys.mT.unflatten(1, (NUM_HEADS, -1)), tokens, layout, trained_length)

    def forward(
        self, logits: Tensor, y: Tensor, keys: PointerKeys, vocabulary: Tensor | None, keep: Tensor | slice
    ) -> Tensor:
        """Add to `logits`, in place if they are float32. They are those of `vocabulary`, at the outputs `keep`."""
        logits, logit_count = logits.float(), logits.shape[-1]
        columns = _find_logit_columns(keys.tokens, vocabulary, logit_count)
        outputs = keys.layout.get_output_indices(y.device)

        def add_weights(target: Tensor, output_slice: Tensor | slice, selection: Tensor | slice) -> None:
            weights = (
                self._compute_weights(y[:, output_slice], outputs[:, output_slice], keys)
                * (columns < logit_count)[:, None]
            )
            index = columns.clamp(max=logit_count - 1)[:, None].expand_as(weights)
            target.scatter_add_(-1, index[selection].to(target.device), weights[selection].to(target.device))

        if isinstance(keep, Tensor):
            used_outputs = keep.any(0).to(y.device)
            add_weights(logits, used_outputs, keep.to(y.device)[:, used_outputs])
            return logits
        for start in range(0, y.shape[1], OUTPUT_CHUNK_SIZE):
            output_slice = slice(start, start + OUTPUT_CHUNK_SIZE)
            add_weights(logits[:, output_slice], output_slice, keep)
        return logits

    def compute_logit_offsets(self, y: Tensor, keys: PointerKeys, vocabulary: Tensor) -> Tensor:
        """What `forward` adds to the logits of a small `vocabulary`, without in-place operations."""
        weights = self._compute_weights(y, keys.layout.get_output_indices(y.device), keys)
        return weights @ (keys.tokens[..., None] == vocabulary).to(weights.dtype)

    def _compute_weights(self, y: Tensor, outputs: Tensor, keys: PointerKeys) -> Tensor:
        """(batch, outputs, length): what each output adds to the logit of the token at each position."""
        queries = (self.query(y) * HEAD_WIDTH**-0.5).unflatten(-1, (NUM_HEADS, -1)).transpose(1, 2)
        scores, mask = (queries @ keys.keys).float(), keys.layout.build_attention_mask(outputs, torch.float32)
        probabilities = (scores * compute_length_scale(mask, keys.trained_length) + mask).softmax(-1)
        return (probabilities * self.gain(y).float().mT[..., None]).sum(1)


def _find_logit_columns(tokens: Tensor, vocabulary: Tensor | None, logit_count: int) -> Tensor:
    """Each token's index among the logits, or `logit_count` if it has none."""
    if vocabulary is None:
        return tokens
    sorted_ids, order = vocabulary.to(tokens.device).sort()
    indices = torch.searchsorted(sorted_ids, tokens.contiguous()).clamp(max=logit_count - 1)
    return order[indices].masked_fill(sorted_ids[indices] != tokens, logit_count)
