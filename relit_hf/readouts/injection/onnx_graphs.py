"""The backbone with its injections as one module with plain tensor inputs, which `torch.onnx.export` can trace."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from ...backbone.batching import probe_cache_limit
from ...blocks.base import GraphSpec
from ...options import DEFAULT_THINKING
from ..onnx_head import select_head_rows
from .loop import InjectionLoop
from .onnx_runner import CACHE_PREFIX, DECODER_FILE

ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class DecoderGraph(nn.Module):
    """The logits and the steps at `output_indices` of the flattened new tokens, followed by the extended cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        config, self.backbone, self.adapter = model.config, model.model.backbone, model.adapter
        self.schedule = config.block_spec.build_inference_schedule(config, DEFAULT_THINKING)
        self.temperature, self.head = config.label_temperature or 1.0, self.backbone.head
        if config.answer_token_ids is not None:
            self.head = select_head_rows(self.backbone, config.answer_token_ids)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, output_indices: Tensor, *past: Tensor
    ) -> tuple[Tensor, ...]:
        # A cache without a config never drops tokens, so a sliding window acts through the attention mask alone.
        cache = DynamicCache(zip(past[::2], past[1::2], strict=True))
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        loop = InjectionLoop(self.adapter, self.schedule, is_traced=False)
        hidden = self.backbone.compute_hidden_states(loop, **inputs, cache=cache, use_cache=True)
        logits = self.head(hidden.head_input.flatten(0, 1).index_select(0, output_indices))
        logits = self.backbone.scale_and_cap(logits[:, : self.backbone.vocab_size]) / self.temperature
        return logits, hidden.features.flatten().index_select(0, output_indices), *_flatten_cache(cache)


def _flatten_cache(cache: DynamicCache) -> list[Tensor]:
    return [states for layer in cache.layers for states in (layer.keys, layer.values)]


def build_graphs(model: Any) -> Iterator[GraphSpec]:
    """The sizes in the examples differ from each other and from 1, so that the exporter treats none as constant."""
    backbone, (batch_size, past_length, length) = model.model.backbone, (3, 7, 5)
    input_ids, cache = torch.arange(3, 3 + length).repeat(batch_size, 1), backbone.create_cache()
    if probe_cache_limit(backbone) > 1:
        backbone.compute_hidden_states(input_ids=input_ids, cache=cache, use_cache=True)
    if not cache.layers or any(type(layer) not in ATTENTION_LAYERS or layer.keys is None for layer in cache.layers):
        raise ValueError(
            f"This adapter cannot be exported: the cache of its {backbone.config.model_type} backbone does not "
            "consist of attention keys and values for each layer."
        )
    inputs = {
        "input_ids": (input_ids, (0, 1)),
        "attention_mask": (torch.ones(batch_size, past_length + length, dtype=torch.int64), (0, 1)),
        "position_ids": (torch.arange(past_length, past_length + length).repeat(batch_size, 1), (0, 1)),
        "output_indices": (torch.arange(11), (0,)),
    }
    for index, states in enumerate(_flatten_cache(cache)):
        example = torch.zeros(batch_size, states.shape[1], past_length, states.shape[3])
        inputs[f"{CACHE_PREFIX}{index}"] = example, (0, 2)
    yield GraphSpec(DECODER_FILE, DecoderGraph(model), inputs, has_backbone_layers=True)
