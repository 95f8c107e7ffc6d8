"""Small operations that the blocks share, in the forms that are fastest on a CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_DENSE_KEY_COUNT = 512  # up to this many tokens, a dense score matrix is cheap
MIN_FUSED_RMS = 0.1  # above it, the epsilon changes a norm by under 1e-4


def rms_norm(states: Tensor) -> Tensor:
    """RMS normalization without weights."""
    # A CPU has no fused RMS norm. The fused weight norm is the same function at a third of the time, but it is
    # private, so it may be missing, and it has no epsilon, so it differs on small rows.
    fused_norm = getattr(torch, "_weight_norm_interface", None)
    if fused_norm and states.requires_grad and states.is_cpu and not torch.compiler.is_compiling():
        rows = states.reshape(-1, states.shape[-1]).contiguous()
        normalized, norms = fused_norm(rows, rows.new_full((len(rows), 1), rows.shape[1] ** 0.5), 0)
        if (norms.detach().numpy() > MIN_FUSED_RMS * rows.shape[1] ** 0.5).all():
            return normalized.view(states.shape)
    return F.rms_norm(states, states.shape[-1:], eps=1e-6)


def compute_length_scale(mask: Tensor, trained_length: int | None) -> Tensor | float:
    """The factor for the attention scores of each query of the additive `mask`, if it has more keys than in training.

    The denominator of a softmax grows with the number of keys, so the margin of the best key must grow with its log.
    """
    if trained_length is None:
        return 1.0
    key_counts = (mask == 0).sum(-1, keepdim=True).clamp(min=trained_length)
    return (key_counts.log() / math.log(trained_length)).to(mask.dtype)


def create_orthogonal_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.orthogonal_(layer.weight)
    return layer


def create_zero_linear(in_features: int, out_features: int) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def gather_positions(states: Tensor, index: Tensor | None) -> Tensor:
    """`states` (batch, length, width) at `index` (batch, n). No index means every position."""
    if index is None:
        return states
    if not states.is_contiguous():
        return states.gather(1, index[..., None].expand(-1, -1, states.shape[-1]))
    # Copying whole rows is several times faster than gathering their elements.
    starts = torch.arange(len(states), device=index.device)[:, None] * states.shape[1]
    return states.flatten(0, 1).index_select(0, (index + starts).flatten()).unflatten(0, index.shape)


def compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    if not q.is_cpu or q.dtype == torch.float32:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
    # In half precision a CPU's fused kernel is slower than plain products, and slower than itself in float32.
    if mask is not None and k.shape[2] <= MAX_DENSE_KEY_COUNT:
        return ((q * q.shape[-1] ** -0.5) @ k.mT).add_(mask).softmax(-1) @ v
    with torch.autocast("cpu", enabled=False):
        return compute_attention(q.float(), k.float(), v.float(), None if mask is None else mask.float(), causal).to(
            v.dtype
        )


class ByteDropout(nn.Dropout):
    """Dropout from one random byte for each value. PyTorch's own takes five times as long on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        threshold = round(self.p * 256)
        if not (threshold and self.training and torch.is_grad_enabled()):
            return input
        random_integers = torch.empty(input.numel() // 8 + 1, dtype=torch.int64, device=input.device)
        random_bytes = random_integers.random_(-(2**63), None).view(torch.uint8)[: input.numel()].view(input.shape)
        return input * random_bytes.ge_(threshold).to(input.dtype).mul_(256 / (256 - threshold))
