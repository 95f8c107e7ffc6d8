"""The link block's decoder: each answer token after the first attends to the prompt's final states."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.attention_layout import AttentionLayout
from ...nn.functional import compute_attention, compute_length_scale, create_orthogonal_linear, rms_norm
from ...nn.state_cache import StateCache

CONV_SIZE, ATTENTION_ROUNDS = 4, 3


class AnswerDecoder(nn.Module):
    """The prompt's states do not depend on the answer, so they are computed once and cached as keys and values."""

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.in_answer = nn.Parameter(torch.randn(width))
        self.conv = nn.Parameter(0.3 * torch.randn(width, CONV_SIZE))
        self.query, self.key_value = create_orthogonal_linear(width, width), create_orthogonal_linear(width, 2 * width)
        self.gate_up = create_orthogonal_linear(2 * width, 8 * width)
        self.down = create_orthogonal_linear(4 * width, width)

    def apply_convolution(self, states: Tensor, layout: AttentionLayout, cache: StateCache) -> Tensor:
        """Mix each of `states` (batch, length, width) with the preceding ones."""
        return rms_norm(states + layout.convolve(states, self.conv, cache.get_appender("convolution")))

    def forward(self, states: Tensor, layout: AttentionLayout, cache: StateCache, trained_length: int | None) -> Tensor:
        """`y` at the output positions. Only they attend, so the cost is linear in the prompt."""
        keys_values = self.key_value(states)
        if append_to_cache := cache.get_appender("keys and values"):
            keys_values = append_to_cache(keys_values)
        k, v = keys_values.unflatten(-1, (2, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        y, mask = (
            layout.gather_outputs(states),
            layout.build_attention_mask(layout.get_output_indices(k.device), k.dtype),
        )
        query_scale = 2 * compute_length_scale(mask, trained_length)
        for _ in range(ATTENTION_ROUNDS):
            q = query_scale * self.query(y).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
            attended = compute_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            gate, up = self.gate_up(torch.cat([y, attended], dim=-1)).chunk(2, dim=-1)
            y = rms_norm(y + attended + self.down(F.silu(gate) * up))
        return y
