"""Activation checkpointing with the injection readout, whose hooks must act in the recomputation too."""

import pytest
import torch

from tests.decoders import compute_gradients
from tests.tiny import assert_close, create_lora_backbone, create_tiny_backbone, create_tiny_model


def count_mlp_calls(model, layer_index):
    """The number of calls in one forward and backward pass, and the gradients."""
    calls = []
    model.get_base_model().model.layers[layer_index].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    gradients = compute_gradients(model)
    return len(calls), gradients


@pytest.mark.parametrize("has_lora", [False, True])
def test_checkpointing_recomputes_upper_layers_and_keeps_gradients(has_lora):
    backbone = create_lora_backbone(init_lora_weights=False) if has_lora else create_tiny_backbone()
    model = create_tiny_model("general", backbone)
    call_count, expected = count_mlp_calls(model, 3)
    assert call_count == 1 and all(gradient.any() for gradient in expected.values())
    model.activation_checkpointing_enable()
    call_count, gradients = count_mlp_calls(model, 3)
    assert call_count == 2
    assert_close(gradients, expected, 1e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_enabled_on_backbone_keeps_gradients(use_reentrant):
    backbone = create_lora_backbone(init_lora_weights=False)
    model = create_tiny_model("general", backbone)
    expected = compute_gradients(model)
    backbone.get_base_model().activation_checkpointing_enable({"use_reentrant": use_reentrant})
    call_count, gradients = count_mlp_calls(model, 3)
    assert call_count == 2
    assert_close(gradients, expected, 1e-5)


def test_layers_below_first_injection_layer_build_no_graph():
    model, requires_grad = create_tiny_model("general", injection_layers=[2, 4]), []
    model.activation_checkpointing_enable()
    model.enable_input_require_grads()
    for layer in model.backbone.model.layers:
        layer.mlp.register_forward_hook(lambda _module, _args, output: requires_grad.append(output.requires_grad))
    input_ids = torch.arange(8)[None]
    model.train()(input_ids, labels=input_ids)
    assert requires_grad == [False, False, True, True]
