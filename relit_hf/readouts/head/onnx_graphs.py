"""The parts of a head readout as modules with plain tensor inputs, which `torch.onnx.export` can trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.base import GraphSpec
from ..onnx_head import select_head_rows
from .adapter import HeadOutput
from .spec import INPUT_STATE_FILE

TABLE_BATCH_SIZE = 4096


class InputStateGraph(nn.Module):
    """`x`, and the backbone's head input at the last token. For a direct readout, that is a placeholder."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.backbone, self.adapter = model.model.backbone, model.adapter

    def forward(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.backbone.compute_hidden_states(input_ids=input_ids)
        x = self.adapter.compute_input_state(hidden.features)
        return x, x[:, -1:, :1] if hidden.head_input is None else hidden.head_input[:, -1:]


class InputStateTable(nn.Module):
    """The precomputed `x` of every token, which replaces the backbone and the projection."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        batches = torch.arange(model.model.backbone.embedding_count)[:, None].split(TABLE_BATCH_SIZE)
        self.table = nn.Buffer(torch.cat([InputStateGraph(model)(input_ids)[0][:, 0] for input_ids in batches]).half())

    def forward(self, input_ids: Tensor) -> tuple[Tensor, Tensor]:
        x = self.table[input_ids].float()
        return x, x[:, -1:, :1]


class LabelHead(nn.Module):
    """From `y` to the logits of the labels' tokens, with only those rows of the backbone's head."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.adapter, self.temperature = model.adapter, model.config.label_temperature or 1.0
        self.token_ids = nn.Buffer(torch.tensor(model.config.answer_token_ids))
        self.head = select_head_rows(model.model.backbone, model.config.answer_token_ids)
        self.scale_and_cap = model.model.backbone.scale_and_cap

    def forward(self, y: Tensor, output: HeadOutput | None = None) -> Tensor:
        logits = self.scale_and_cap(self.head(self.adapter.compute_head_input(y, output)))
        if output is not None and output.pointer_keys is not None:
            logits = logits + self.adapter.pointer.compute_logit_offsets(y, output.pointer_keys, self.token_ids)
        return logits / self.temperature


def build_graphs(model: Any) -> Iterator[GraphSpec]:
    if not model.config.answer_labels:
        raise ValueError(
            f"This adapter cannot be exported: it generates free text with readout={model.config.readout!r}. "
            "Free text needs readout='injection', as in the preset 'general'."
        )
    input_ids, uses_table = torch.arange(3, 14)[None], model.model.backbone.has_positionless_features()
    graph = InputStateTable(model) if uses_table else InputStateGraph(model)
    yield GraphSpec(INPUT_STATE_FILE, graph, {"input_ids": (input_ids, (1,))}, has_backbone_layers=not uses_table)
    yield from model.config.block_spec.build_onnx_graphs(model, LabelHead(model), graph(input_ids)[0])
