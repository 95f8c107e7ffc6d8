"""A classifier as one module with a plain tensor input, which `torch.onnx.export` can trace."""

from typing import Any

import torch
from torch import Tensor, nn

from ...blocks.base import GraphSpec
from ...options import DEFAULT_THINKING
from .onnx_runner import CLASSIFIER_FILE


class ClassifierGraph(nn.Module):
    """From the token ids of one text to the logits of all labels."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config = model.config
        self.backbone, self.adapter = model.model.backbone, model.adapter
        self.schedule = config.block_spec.build_inference_schedule(config, DEFAULT_THINKING)
        self.temperature = config.label_temperature or 1.0

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden_states = self.backbone.compute_hidden_states(input_ids=input_ids).features
        pooled_features = torch.cat([hidden_states, self.adapter.trigrams(input_ids)], dim=-1).mean(1, keepdim=True)
        output = self.adapter.run_block(pooled_features, self.schedule)
        return self.adapter.head(self.adapter.compute_head_input(output.loop.answer, output))[:, 0] / self.temperature


def build_graph(model: Any) -> GraphSpec:
    if not model.config.answer_labels:
        raise ValueError("This adapter cannot be exported: the classifier has no labels yet.")
    inputs = {"input_ids": (torch.arange(3, 14)[None], (1,))}
    return GraphSpec(CLASSIFIER_FILE, ClassifierGraph(model), inputs, has_backbone_layers=True)
