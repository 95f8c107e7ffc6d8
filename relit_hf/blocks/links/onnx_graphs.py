"""The link block as modules with plain tensor inputs, which `torch.onnx.export` can trace.

The names of the inputs are saved in the graphs, so they cannot change.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..base import GraphSpec
from ..module import expand_initial_z
from .layers import StepConditioning
from .onnx_runner import ENCODER_FILE, HEADS_FILE, STEP_FILE
from .word_graph import WordGraph


class EncoderGraph(nn.Module):
    """The step conditioning and the initial `z`."""

    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.block, self.z0 = adapter.block, adapter.z0

    def forward(
        self, x: Tensor, is_hidden: Tensor, sentence: Tensor, places: Tensor, asks: Tensor
    ) -> tuple[Tensor, ...]:
        conditioning = self.block.encode_words(x, is_hidden, WordGraph(sentence, sentence, places, asks, asks, asks, 0))
        return *conditioning, expand_initial_z(self.z0, conditioning.scale)


class StepGraph(nn.Module):
    """One step, and each word's state delta. Only the length of `slots` matters."""

    def __init__(self, adapter: Any) -> None:
        super().__init__()
        self.block = adapter.block

    def forward(
        self,
        z: Tensor,
        message: Tensor,
        scale: Tensor,
        shift: Tensor,
        routes: Tensor,
        writes: Tensor,
        reads: Tensor,
        slots: Tensor,
    ) -> tuple[Tensor, Tensor]:
        graph = WordGraph(z, z, z, z, writes, reads, slots.shape[0])  # a step uses only the links
        new_z = self.block(StepConditioning(message, scale, shift, routes), z, graph, 1)
        return new_z, (new_z - z).square().mean(-1).sqrt()


class HeadsGraph(nn.Module):
    """The labels' logits from each prompt's last `x` and `z`, and the auxiliary logits from all words' `states`."""

    def __init__(self, model: Any, label_head: nn.Module) -> None:
        super().__init__()
        self.block, self.label_head = model.adapter.block, label_head
        self.hint_label_count = len(model.config.hint_labels or ()) or 1

    def forward(self, x: Tensor, z: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        hint_logits = self.block.compute_hint_logits(states)[:, : self.hint_label_count]
        return self.label_head(self.block.compute_answer_state(x, z)), hint_logits


def build_graphs(model: Any, label_head: nn.Module, x: Tensor) -> Iterator[GraphSpec]:
    """The sizes in the examples differ from each other and from 1, so that the exporter treats none as constant."""
    config = model.config
    if config.layers > 1 or config.pointer or model.adapter.adds_to_head_input:
        raise ValueError(
            "This adapter cannot be exported: its link block has an unshared stack, a pointer or a residual readout."
        )
    if len(model.get_choices().forks) > 1:
        raise ValueError(
            "This adapter cannot be exported: its link block needs several tokens to tell its labels apart; "
            "train it on labels that begin differently."
        )

    def create_example(*sizes: int, dtype: torch.dtype = torch.int64) -> tuple[Tensor, tuple[int, ...]]:
        return torch.zeros(3, 29, *sizes, dtype=dtype), (0, 1)

    width, link_count, encoder = x.shape[-1], len(model.adapter.block.link_kinds), EncoderGraph(model.adapter)
    encoder_inputs = {
        "x": create_example(width, dtype=torch.float32),
        "is_hidden": create_example(dtype=torch.bool),
        "sentence": create_example(),
        "places": create_example(2),
        "asks": create_example(dtype=torch.bool),
    }
    yield GraphSpec(ENCODER_FILE, encoder, encoder_inputs)

    outputs = encoder(*(example for example, _ in encoder_inputs.values()))
    message, scale, shift, routes, z = (output.contiguous() for output in outputs)
    states = {"z": z, "message": message, "scale": scale, "shift": shift}
    step_inputs = {
        **{name: (example, (0, 1)) for name, example in states.items()},
        "routes": (routes, (0, 2, 3)),
        "writes": create_example(link_count),
        "reads": create_example(link_count),
        "slots": (torch.zeros(13, dtype=torch.int8), (0,)),
    }
    yield GraphSpec(STEP_FILE, StepGraph(model.adapter), step_inputs)

    head_inputs = {name: (torch.zeros(size, width), (0,)) for name, size in {"x": 5, "z": 5, "states": 7}.items()}
    yield GraphSpec(HEADS_FILE, HeadsGraph(model, label_head), head_inputs)
