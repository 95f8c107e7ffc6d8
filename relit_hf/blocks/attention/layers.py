"""The paper's block: attention and a SwiGLU, with a short convolution and pooling over sentences."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.attention_layout import AttentionLayout
from ...nn.functional import create_orthogonal_linear, gather_positions, rms_norm
from ...nn.state_cache import CacheAppender, StateCache
from ..token_block import TokenBlock

if TYPE_CHECKING:
    from ...config_fields import ConfigFields


class AttentionBlock(TokenBlock):
    def __init__(self, config: ConfigFields, width: int) -> None:
        super().__init__()
        self.mix = create_orthogonal_linear(3 * width, width)
        self.layers = nn.ModuleList(AttentionLayer(config, width) for _ in range(config.layers))
        self.answer = create_orthogonal_linear(2 * width, width)

    def prepare(self, x: Tensor) -> Tensor:
        """The term of `W_mix [x; y; z]` that depends on `x`."""
        return F.linear(x, self.mix.weight[:, : x.shape[-1]])

    def forward(
        self, prepared: Tensor, y: Tensor, z: Tensor, layout: AttentionLayout, cache: StateCache, is_last: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The paper's two equations: z = Norm(z + R([x; y; z])), then y = Norm(y + W_y [y; z])."""
        u = prepared + F.linear(torch.cat([y, z], dim=-1), self.mix.weight[:, y.shape[-1] :])
        positions = layout.output_positions if is_last else None
        *lower_layers, top_layer = self.layers
        for index, layer in enumerate(lower_layers):
            update = layer(u, layout, cache.get_scope(index), None)
            u, z = u + update, z + update
        z = rms_norm(gather_positions(z, positions) + top_layer(u, layout, cache, positions))
        y = gather_positions(y, positions)
        return rms_norm(y + self.answer(torch.cat([y, z], dim=-1))), z


class AttentionLayer(nn.Module):
    """The paper's R.

    Before attention, a short convolution mixes each token with its neighbors. After it, pooling shares the attention
    outputs within each sentence, so that one step can check all the conditions of a rule.
    """

    def __init__(self, config: ConfigFields, width: int) -> None:
        super().__init__()
        self.conv = nn.Parameter(0.2 * torch.randn(width, config.conv_size)) if config.conv_size else None
        self.qkv = create_orthogonal_linear(width, 3 * width)
        self.log_temperature = nn.Parameter(torch.full((config.heads, 1), math.log(2)))
        self.out = create_orthogonal_linear(width, width)
        self.gate_up = create_orthogonal_linear(width, 4 * width)
        self.down = create_orthogonal_linear(2 * width, width)
        self.pool = create_orthogonal_linear(width, width) if config.sentences else None
        if config.copy_keys:  # each head then begins by attending to tokens like its own
            self.qkv.weight.data[width : 2 * width] = self.qkv.weight.data[:width]

    def forward(self, u: Tensor, layout: AttentionLayout, cache: StateCache, positions: Tensor | None) -> Tensor:
        """The layer's update of `u`, at `positions`."""
        normalized = rms_norm(u)
        if self.conv is not None:
            convolved = layout.convolve(normalized, self.conv, cache.get_appender("convolution"))
            u, normalized = u + convolved, normalized + convolved
        if self.pool is None:
            attended = self._apply_attention(normalized, layout, cache.get_appender("keys and values"), positions)
            mixed = rms_norm(gather_positions(u, positions) + attended)
        else:
            attended = self._apply_attention(normalized, layout, cache.get_appender("keys and values"), None)
            mixed = rms_norm(u + attended)
            mixed = mixed + layout.pool(F.silu(self.pool(mixed)), cache.get_appender("pooling"))
            attended, mixed = gather_positions(attended, positions), gather_positions(mixed, positions)
        gate, up = self.gate_up(mixed).chunk(2, dim=-1)
        return attended + self.down(F.silu(gate) * up)

    def _apply_attention(
        self, states: Tensor, layout: AttentionLayout, append_to_cache: CacheAppender | None, positions: Tensor | None
    ) -> Tensor:
        num_heads = len(self.log_temperature)
        q, k, v = self.qkv(states).chunk(3, dim=-1)
        # (batch, tokens, heads, head width)
        q, k, v = (part.unflatten(-1, (num_heads, -1)) for part in (gather_positions(q, positions), k, v))
        q, k = (rms_norm(q) * self.log_temperature.exp().to(v.dtype)).to(v.dtype), rms_norm(k).to(v.dtype)
        if append_to_cache is not None:
            history = append_to_cache(torch.cat([k, v], dim=-1).flatten(2))
            k, v = history.unflatten(-1, (num_heads, -1)).chunk(2, dim=-1)
        attended = layout.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), positions is not None)
        return self.out(attended.transpose(1, 2).flatten(2))
