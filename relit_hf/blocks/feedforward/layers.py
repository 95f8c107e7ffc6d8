"""The paper's block without attention. Between frozen layers, those layers move information between tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.attention_layout import AttentionLayout
from ...nn.functional import create_orthogonal_linear, rms_norm
from ...nn.state_cache import StateCache
from ..token_block import TokenBlock


class FeedForwardBlock(TokenBlock):
    def __init__(self, width: int, num_layers: int) -> None:
        super().__init__()
        self.mix = create_orthogonal_linear(3 * width, width)
        self.layers = nn.ModuleList(SwiGLU(width) for _ in range(num_layers))
        self.answer = create_orthogonal_linear(2 * width, width)

    def forward(
        self, x: Tensor, y: Tensor, z: Tensor, layout: AttentionLayout, cache: StateCache, is_last: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The paper's two equations: z = Norm(z + R([x; y; z])), then y = Norm(y + W_y [y; z])."""
        if is_last:
            x, y, z = map(layout.gather_outputs, (x, y, z))
        u = self.mix(torch.cat([x, y, z], dim=-1))
        for layer in self.layers:
            update = layer(u)
            u, z = u + update, z + update
        z = rms_norm(z)
        return rms_norm(y + self.answer(torch.cat([y, z], dim=-1))), z


class SwiGLU(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_up, self.down = create_orthogonal_linear(width, 4 * width), create_orthogonal_linear(2 * width, width)
        self.gate_up.weight.data *= 2  # each of its outputs starts with the variance of an input

    def forward(self, states: Tensor) -> Tensor:
        gate, up = self.gate_up(rms_norm(states)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)
