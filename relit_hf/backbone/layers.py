"""Finding a decoder's layers, and building one without its upper layers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from .hooks import run_unloaded_layer

POSITION_LIMIT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


class UnsupportedBackboneError(ValueError):
    def __init__(self, config: PreTrainedConfig, reason: str) -> None:
        super().__init__(f"ReLIT cannot wrap this {config.model_type} model: {reason}.")


def get_layer_count(config: PreTrainedConfig) -> int:
    text_config = config.get_text_config(decoder=True)
    layer_count = getattr(text_config, "decoder_layers", None) or getattr(text_config, "num_hidden_layers", None)
    if not isinstance(layer_count, int):
        raise UnsupportedBackboneError(config, "its config has neither num_hidden_layers nor decoder_layers")
    return layer_count


def get_max_positions(config: PreTrainedConfig) -> int | None:
    """The maximum sequence length, or None if the model has no limit."""
    text_config = config.get_text_config(decoder=True)
    limits = [getattr(text_config, name, None) for name in POSITION_LIMIT_FIELDS]
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def count_required_layers(config: PreTrainedConfig, last_feature_layer: int) -> int:
    """A hybrid's cache takes its length from the first attention layer, so that layer runs even if it is not read."""
    layer_types = getattr(config.get_text_config(decoder=True), "layer_types", None) or []
    attention_indices = [
        index for index, name in enumerate(layer_types) if "attention" in name and "linear" not in name
    ]
    return max(last_feature_layer, attention_indices[0] + 1 if attention_indices else 1)


@contextmanager
def skip_upper_layers(config: PreTrainedConfig, loaded_count: int) -> Iterator[None]:
    """A model built in this context has weights in its first `loaded_count` layers only.

    A config with fewer layers would be simpler, but some models scale each layer by the layer count.
    """
    layer_count, thread_id = get_layer_count(config), threading.get_ident()

    def clear_upper_layers(parent: nn.Module, _name: str, layers: nn.Module) -> None:
        is_target = threading.get_ident() == thread_id and isinstance(parent, PreTrainedModel)
        if is_target and isinstance(layers, nn.ModuleList) and len(layers) == layer_count and _is_layer_stack(layers):
            for layer in layers[loaded_count:]:
                for members in (layer._modules, layer._parameters, layer._buffers):
                    members.clear()
                vars(layer).update(forward=run_unloaded_layer, _is_hf_initialized=True)

    handle = register_module_module_registration_hook(clear_upper_layers)
    try:
        yield
    finally:
        handle.remove()


def _is_layer_stack(layers: nn.ModuleList) -> bool:
    return all(isinstance(layer, GradientCheckpointingLayer) for layer in layers) and len(set(layers)) == len(layers)


def find_decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    layer_count, text_config = get_layer_count(model.config), model.config.get_text_config(decoder=True)
    candidates = [
        (getattr(parent, "config", None) is text_config, sum(weight.numel() for weight in layers.parameters()), layers)
        for parent in model.modules()
        for layers in parent.children()
        if isinstance(layers, nn.ModuleList) and len(layers) == layer_count
    ]
    if not candidates:
        raise UnsupportedBackboneError(model.config, "it has no list of its layers")
    # An image encoder or a layer's experts may be a list of the same length.
    return max(candidates, key=lambda candidate: candidate[:2])[2]


def unwrap_peft(model: nn.Module) -> PreTrainedModel:
    """The Transformers model inside a PEFT model, with its LoRA layers."""
    return model if isinstance(model, PreTrainedModel) else model.get_base_model()  # type: ignore[operator]


def get_execution_device(module: nn.Module) -> torch.device:
    """The device on which `module` runs. An offloaded module's weights are elsewhere between calls."""
    device = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
    return next(module.parameters()).device if device is None else torch.device(device)
