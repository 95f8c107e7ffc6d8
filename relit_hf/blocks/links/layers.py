"""The link block's layers: a sentence encoder that runs once, and a cheap step that passes messages between words.

States are (chunks, chunk_size, width), as `WordGraph` lays the words out.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...nn.functional import rms_norm
from .word_graph import WordGraph

MAX_DISTANCE = 12  # attention distinguishes distances within a sentence up to this many words


class StepConditioning(NamedTuple):
    """The encoder's output for each word. Every step receives it, so the state never has to hold the text."""

    message: Tensor  # the part of the word's message that does not depend on its state
    scale: Tensor  # the gain of each channel of its attention value
    shift: Tensor  # the bias of its update
    routes: Tensor  # (chunks, heads, chunk_size, chunk_size): attention weights within its sentence


class LinkStep(nn.Module):
    def __init__(self, width: int, message_width: int) -> None:
        super().__init__()
        self.say = create_linear(width, message_width)
        self.value = create_linear(width + message_width, width)
        self.gate_up = create_linear(2 * width + message_width, 4 * width)
        self.down = create_linear(2 * width, 2 * width, 0.5)

    def forward(self, conditioning: StepConditioning, z: Tensor, graph: WordGraph) -> Tensor:
        """The paper's z = Norm(z + R([x; z])). A gate and tanh replace the norm, so that a state can stay fixed."""
        aggregated_messages = graph.aggregate_messages(self.say(z) + conditioning.message)
        word_inputs = torch.cat([z, aggregated_messages], dim=-1)
        attended = _apply_attention(conditioning.routes, self.value(word_inputs) * conditioning.scale)
        gate, up = _split_channels(self.gate_up(torch.cat([word_inputs, attended], dim=-1)).add_(conditioning.shift))
        candidate, update_gate = _split_channels(self.down(F.silu(gate) * up))
        return torch.lerp(z, candidate.tanh(), update_gate.sigmoid())


class EncoderLayer(nn.Module):
    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.attention, self.value = SentenceAttention(width, num_heads), create_linear(width, width)
        self.gate_up, self.down = create_linear(2 * width, 4 * width), create_linear(2 * width, width)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        attended = _apply_attention(self.attention(states, mask), self.value(states))
        gate, up = _split_channels(self.gate_up(torch.cat([states, attended], dim=-1)))
        return rms_norm(states + attended + self.down(F.silu(gate) * up)).to(states.dtype)


class SentenceAttention(nn.Module):
    """Attention weights within each sentence, from the words and the distance between them."""

    BIAS_SCALE = 8  # the bias is stored smaller, so that it learns as fast as the matrices

    def __init__(self, width: int, num_heads: int) -> None:
        super().__init__()
        self.query_key = create_linear(width, 2 * width, 0.5)
        bias = 0.5 * torch.randn(num_heads, 2 * MAX_DISTANCE + 1)
        bias[0, MAX_DISTANCE - 2 : MAX_DISTANCE] += 2  # one head starts on the previous words, and one on the next
        bias[1:2, MAX_DISTANCE + 1 : MAX_DISTANCE + 3] += 2
        self.distance_bias = nn.Parameter(bias / self.BIAS_SCALE)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        q, k = self.query_key(states).unflatten(-1, (2, len(self.distance_bias), -1)).permute(2, 0, 3, 1, 4)
        index = torch.arange(states.shape[1], device=states.device)
        distances = (index - index[:, None]).clamp(-MAX_DISTANCE, MAX_DISTANCE)
        bias = self.BIAS_SCALE * self.distance_bias[:, distances + MAX_DISTANCE]
        return ((q * q.shape[-1] ** -0.5) @ k.mT + bias.to(q.dtype) + mask).softmax(-1).to(q.dtype)


def _apply_attention(weights: Tensor, values: Tensor) -> Tensor:
    """Apply `weights` (chunks, heads, chunk_size, chunk_size) to `values` (chunks, chunk_size, width)."""
    return (weights @ values.unflatten(-1, (weights.shape[1], -1)).transpose(1, 2)).transpose(1, 2).flatten(2)


def _split_channels(states: Tensor) -> tuple[Tensor, Tensor]:
    """The two halves of the channels. In bfloat16, a CPU activates a copy ten times as fast as a view."""
    first_half, second_half = states.chunk(2, dim=-1)
    return first_half.contiguous(), second_half.contiguous()


def create_linear(in_features: int, out_features: int, scale: float = 1.0) -> nn.Linear:
    """Each output starts with `scale` times the magnitude of an input."""
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.orthogonal_(layer.weight, scale * max(1, out_features / in_features) ** 0.5)
    return layer
