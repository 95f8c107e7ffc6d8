"""The attention block as a module with plain tensor inputs, which `torch.onnx.export` can trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...nn.attention_layout import AttentionLayout
from ...nn.tree_batch import TreeShapes
from ...options import ThinkingOptions
from ..base import GraphSpec
from ..schedule import build_inference_schedule
from .onnx_runner import LOOP_FILE


class SingleSequenceLayout(AttentionLayout):
    """Builds each mask in one piece, because a loop over chunks would fix the sequence length in the graph."""

    def _build_split_masks(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor | None, Tensor]:
        return None, self.build_attention_mask(torch.arange(self.length)[None], dtype)

    def _build_pooling_chunks(self, dtype: torch.dtype) -> list[tuple[slice, Tensor]]:
        return [(slice(None), self._build_pooling_weights(slice(None), slice(None), dtype))]


class LoopGraph(nn.Module):
    """For one sequence: the logits and the halting probability at its last token, after each step."""

    def __init__(self, model: Any, label_head: nn.Module) -> None:
        super().__init__()
        self.config, self.adapter, self.label_head = model.config, model.adapter, label_head

    def forward(
        self, x: Tensor, head_input: Tensor, input_ids: Tensor, context_length: Tensor, sentence_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        config, index = self.config, torch.arange(input_ids.shape[1])[None]
        shapes = TreeShapes(index - 1, torch.full_like(index, 2**31), context_length, 0, 0, 1, 0)
        layout = SingleSequenceLayout(
            index.shape[1], 0, shapes, index[:, -1:], sentence_ids if config.sentences else None
        )
        schedule = build_inference_schedule(config, ThinkingOptions(config.thinking_steps), record_all=True)
        output = self.adapter.run_block(x, input_ids, head_input, layout, schedule)
        states = [output.loop.states[step] for step in range(1, config.thinking_steps + 1)]
        logits = torch.cat([self.label_head(y, output)[0] for y, _ in states])
        if self.adapter.halt is None:
            return logits, torch.zeros_like(logits[:, 0])
        return logits, torch.cat([self.adapter.run_halting_head(y, z)[0] for y, z in states]).sigmoid()


def build_graphs(model: Any, label_head: nn.Module, x: Tensor) -> Iterator[GraphSpec]:
    input_ids = torch.arange(3, 3 + x.shape[1])[None]
    head_input_width = model.adapter.dimensions.head_width if model.adapter.adds_to_head_input else 1
    inputs = {
        "x": (x, (1,)),
        "head_input": (torch.zeros(1, 1, head_input_width), ()),
        "input_ids": (input_ids, (1,)),
        "context_length": (torch.tensor([5]), ()),
        "sentence_ids": (torch.zeros_like(input_ids), (1,)),
    }
    yield GraphSpec(LOOP_FILE, LoopGraph(model, label_head), inputs)
