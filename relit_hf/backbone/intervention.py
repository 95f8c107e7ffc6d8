"""Changing the hidden states of a backbone while it runs, and running it with some layers skipped or checkpointed."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# The linear layers of attention and of dense MLPs. Routers, experts, indexers and cross-attention may be called
# conditionally, and the fused kernels of state-space mixers read their weights without calling them.
# `o_a_proj` is block-diagonal, so its output is narrower than its `out_features`.
ADAPTED_LAYER = re.compile(r"attn|attention|mlp|ffn|feed_forward|fc\d", re.IGNORECASE)
# Each copy of a shared layer calls only one entry of an `adapter_list`.
EXCLUDED_LAYER = re.compile(
    r"expert|router|moe|index|cross|encoder|lora_|o_a_proj|adapter_list|\.(gate|wg)(\.|$)", re.IGNORECASE
)
MAX_COMPRESSED_EXPONENT = 15


class Intervention:
    """What the hooks call while the backbone runs. One batch may take several runs, each from the first layer."""

    stops_at_first_layer = False
    checkpoint: Callable[..., Any] | None = None  # applied to each layer above the first intervention layer

    def update_layer_output(self, index: int, states: Tensor) -> Tensor:
        """The new output (batch, length, width) of the intervention layer with this `index`."""
        raise NotImplementedError

    def update_linear_output(self, index: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        """The new output of the linear layer with this `index`. It must not depend on the state of the run."""
        return outputs

    def get_features(self) -> Tensor:
        """(batch, length, any width): what the run returns as its features."""
        raise NotImplementedError


class LayerRecorder(Intervention):
    """Returns the unchanged outputs of the intervention layers, concatenated."""

    def __init__(self, stops_at_first_layer: bool = False) -> None:
        self.stops_at_first_layer = stops_at_first_layer
        self.outputs: dict[int, Tensor] = {}

    def update_layer_output(self, index: int, states: Tensor) -> Tensor:
        self.outputs[index] = states
        return states

    def get_features(self) -> Tensor:
        return torch.cat([states.to(self.outputs[0].device, torch.float32) for states in self.outputs.values()], dim=-1)


def compress_states(states: Tensor) -> Tensor:
    """Residual states as float16, followed by each token's binary exponent.

    A few channels can exceed the range of float16, and bfloat16 would keep only 8 bits of the others.
    """
    exponents = torch.frexp(states.abs().amax(-1, keepdim=True)).exponent - MAX_COMPRESSED_EXPONENT
    return torch.cat([torch.ldexp(states, -exponents), exponents], dim=-1).half()


def decompress_states(compressed: Tensor) -> Tensor:
    return compressed[..., :-1].float() * compressed[..., -1:].float().exp2()


def find_linear_layers(layers: Iterable[nn.Module]) -> dict[nn.Module, tuple[int, int]]:
    """The linear layers in `layers` that a low-rank update may change, with their input and output widths."""
    return {
        module: (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
        for layer in layers
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and ADAPTED_LAYER.search(name) and not EXCLUDED_LAYER.search(name)
    }


def replace_forwards(module: Any, path: Sequence[str], forwards: Mapping[int, Callable[..., Any]]) -> Any:
    """A shallow copy of `module` in which the layers of the list at `path` have other `forward` functions.

    The copy shares its weights and hooks with `module`, which other threads may be running.
    """
    clone = copy.copy(module)
    vars(clone).pop("forward", None)  # Accelerate binds one to the original
    clone._modules = dict(module._modules)
    if path:
        clone._modules[path[0]] = replace_forwards(module._modules[path[0]], path[1:], forwards)
        return clone
    for index, forward in forwards.items():
        clone._modules[str(index)] = layer = copy.copy(module[index])
        layer.forward = forward
    return clone
