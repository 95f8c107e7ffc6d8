"""The injection readout: its cost, the meaning of its steps, and its options."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import TrainerCallback

from relit_hf import ReLITCollator, ReLITConfig, ReLITTrainer, fixed_point_report, get_relit_model, pack_dataset
from relit_hf.backbone.intervention import compress_states, decompress_states
from relit_hf.data.collator import PackedRow
from tests.tiny import (
    assert_close,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    make_lookup_rows,
    make_random_ids,
)

INPUT_IDS = make_random_ids(4, 9)
OPTIONS = {"readout": "injection", "injection_layers": [2, 3, 4], "lora_rank": 2}


def create_model(backbone=None, **options):
    return create_tiny_model("general", backbone, **{**OPTIONS, **options})


def create_converging_model(**options):
    """Every step after the first is damped, so the state converges although the weights are random."""
    model = create_model(**options)
    model.config.trained_steps = 1
    return model


def record_inputs(module):
    calls = []
    module.register_forward_pre_hook(lambda _, inputs: calls.append(inputs))
    return calls


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_untrained_adapter_gives_backbone_logits(model_type, lora_rank):
    config = create_tiny_config("general", **{**OPTIONS, "lora_rank": lora_rank, "thinking_steps": 3})
    model, expected = get_relit_model(create_tiny_backbone(model_type), config), create_tiny_backbone(model_type)
    assert bool(model.adapter.low_rank) == bool(lora_rank)
    for is_training in (False, True):
        assert torch.equal(model.train(is_training)(INPUT_IDS).logits, expected(INPUT_IDS).logits)


def test_layers_below_first_injection_layer_build_no_graph():
    backbone = create_tiny_backbone()
    model = create_model(backbone).train()
    model.enable_input_require_grads()  # trainers call it under activation checkpointing
    calls = [record_inputs(layer.mlp) for layer in backbone.model.layers]
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    assert [layer_calls[-1][0].requires_grad for layer_calls in calls] == [False, False, True, True]
    assert [name for name, weight in model.adapter.named_parameters() if not weight.grad.any()] == []


def test_activation_checkpointing_preserves_gradients():
    model, gradients = create_model(dropout=0.0).train(), []
    for _ in range(2):
        gradients.append(torch.autograd.grad(model(INPUT_IDS, labels=INPUT_IDS).loss, [*model.adapter.parameters()]))
        model.activation_checkpointing_enable()
    assert_close(*gradients, 1e-5)


def test_cached_layers_run_once_per_context():
    backbone, rows = create_tiny_backbone(seed=11), make_lookup_rows(8, seed=1)
    model = create_model(backbone)
    pack_dataset(model, make_lookup_rows(2))  # probes the backbone and fits the statistics
    modules = backbone.model.embed_tokens, backbone.model.layers[1].mlp, backbone.model.layers[2].mlp
    embedding_calls, lower_calls, upper_calls = map(record_inputs, modules)
    pack_dataset(model, rows)
    period_id = model.tokenizer.convert_tokens_to_ids(".")  # each context has one, and no question has any
    period_count = sum(int((input_ids == period_id).sum()) for (input_ids,) in embedding_calls)
    assert period_count == len({row["context"] for row in rows}) < len(rows)
    assert len(lower_calls) == len(embedding_calls) and not upper_calls


def test_training_epochs_skip_cached_layers():
    backbone, call_counts = create_tiny_backbone(), []
    lower_calls, upper_calls = (record_inputs(backbone.model.layers[index].mlp) for index in (1, 2))

    class CountCalls(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            call_counts.append((len(lower_calls), len(upper_calls)))

    arguments = create_quick_arguments("out", max_steps=-1, num_train_epochs=3, validation_share=0)
    ReLITTrainer(create_model(backbone), arguments, train_dataset=make_lookup_rows(8), callbacks=[CountCalls()]).train()
    lower_counts, upper_counts = zip(*call_counts, strict=True)
    assert len(set(lower_counts)) == 1 and len(set(upper_counts)) == 3


def test_compression_preserves_small_channels_beside_large_ones():
    states = torch.linspace(0.05, 3, 24).view(3, 8)
    states[0, 3], states[1, 5], states[2] = 1e6, -1e6, 0
    compressed = compress_states(states)
    assert compressed.dtype == torch.float16
    torch.testing.assert_close(decompress_states(compressed), states, rtol=2**-11, atol=0)


@torch.no_grad()
def test_feature_cache_preserves_logits_with_channel_beyond_float16():
    backbone = create_tiny_backbone()
    backbone.model.embed_tokens.weight[:, 0] = 1e6
    model = create_model(backbone)
    dataset, collate = pack_dataset(model, make_lookup_rows(4)), ReLITCollator(model)
    cached_batch = collate(list(dataset))
    expected = model(**collate([PackedRow(tree, dataset.packed_for) for tree in dataset.trees])).logits
    has_target = cached_batch["labels"] != -100
    assert decompress_states(cached_batch["features"]).max() > 0.99e6
    assert_close(model(**cached_batch).logits[has_target], expected[has_target], 1e-2)


@pytest.mark.parametrize("thinking_steps", [1, 3])
def test_thinking_steps_counts_steps_at_each_injection_layer(thinking_steps):
    model = create_model()
    block_calls = record_inputs(model.adapter.block)
    output = model(INPUT_IDS, thinking_steps=thinking_steps, use_cache=False)
    assert len(block_calls) == 3 * thinking_steps
    assert output.steps.unique().tolist() == [thinking_steps]


@torch.no_grad()
def test_token_halts_at_first_step_where_state_converges():
    model = create_converging_model(injection_layers=[4])  # no later layer mixes the tokens
    state_deltas = model(INPUT_IDS, thinking_steps=8, output_thoughts=True).thoughts.y_change
    tolerance = float(state_deltas[..., 3].flatten().sort().values[17:19].mean())
    has_converged = state_deltas <= tolerance
    has_converged[..., -1] = True
    output = model(INPUT_IDS, thinking_steps=8, halt_threshold=1 - tolerance)
    assert torch.equal(output.steps, has_converged.int().argmax(-1) + 1)
    assert len(output.steps.unique()) > 1
    for step in output.steps.unique().tolist():
        has_halted = output.steps == step
        assert_close(output.logits[has_halted], model(INPUT_IDS, thinking_steps=step).logits[has_halted])


@torch.no_grad()
def test_reported_steps_are_maximum_over_injection_layers():
    model = create_converging_model()
    block_calls = record_inputs(model.adapter.block)
    output = model(INPUT_IDS[:1, :1], thinking_steps=40, halt_threshold=0.9)
    step_counts = Counter(id(x) for x, *_ in block_calls).values()  # the steps of one layer share their x
    assert len(step_counts) == 3 and int(output.steps) == max(step_counts) < 40


@pytest.mark.parametrize("halt_threshold", [1, 0.8])
@torch.no_grad()
def test_trace_step_is_whole_model_with_that_step_limit(halt_threshold):
    model = create_converging_model()
    output = model(INPUT_IDS, thinking_steps=6, halt_threshold=halt_threshold, output_thoughts=True)
    assert output.thoughts.top_probabilities.shape[2] == 6 and (output.steps < 6).any() == (halt_threshold < 1)
    for step in range(1, 7):
        logits = model(INPUT_IDS, thinking_steps=step, halt_threshold=halt_threshold).logits
        expected = torch.where((output.steps <= step)[..., None], output.logits, logits)  # a halted token is final
        assert_close(output.thoughts.top_probabilities[:, :, step - 1, 0], expected.softmax(-1).amax(-1))


def test_tracing_does_not_change_generated_tokens():
    model, arguments = create_model(), {"max_new_tokens": 4, "min_new_tokens": 4, "thinking_steps": 3}
    output = model.generate(INPUT_IDS, output_thoughts=True, **arguments)
    assert torch.equal(output.sequences, model.generate(INPUT_IDS, **arguments))


def test_threads_share_backbone_without_interference():
    backbone = create_tiny_backbone()
    models = [create_model(backbone), create_model(backbone, injection_layers=[1, 3], thinking_steps=2), backbone]
    calls = [(model, make_random_ids(2, 5 + index, seed=index)) for index in range(8) for model in models]

    @torch.no_grad()
    def compute_logits(model, input_ids):
        return model(input_ids).logits

    expected = [compute_logits(*call) for call in calls]
    with ThreadPoolExecutor(4) as executor:
        assert_close(list(executor.map(compute_logits, *zip(*calls, strict=True))), expected, 1e-5)
    assert torch.equal(expected[2], compute_logits(create_tiny_backbone(), calls[2][1]))


@pytest.mark.parametrize("carry_state", [True, False])
def test_carry_state_selects_initial_state_of_later_layers(carry_state):
    model, block_outputs = create_model(carry_state=carry_state, thinking_steps=1), []
    block_calls = record_inputs(model.adapter.block)
    model.adapter.block.register_forward_hook(lambda _, __, states: block_outputs.append(states))
    model(INPUT_IDS, use_cache=False)
    for (_, y, z, *_), (previous_y, previous_z) in zip(block_calls[1:], block_outputs[:-1], strict=True):
        assert torch.equal(y, previous_y) == carry_state
        assert torch.equal(z, previous_z if carry_state else model.adapter.z0.expand_as(z))


@pytest.mark.parametrize(("layers", "expected"), [([0.5, 1.0], [2, 4]), ([0.01, 3, 0.75], [1, 3])])
def test_injection_layers_resolve_fractions_of_depth(layers, expected):
    assert create_model(injection_layers=layers).config.injection_layers == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"injection_layers": []}, "injection_layers must list layer numbers"),
        ({"injection_layers": [1.5]}, "injection_layers must list layer numbers"),
        ({"injection_layers": [0, 2]}, "cannot hold 0"),
        ({"injection_layers": [2, 5]}, "has 5, which is past the backbone's 4 layers"),
        ({"block_type": "attention"}, "needs a position-wise block"),
        ({"members": 2}, "needs members=1, not 2"),
        ({"bidirectional_context": True}, "needs bidirectional_context=False"),
        ({"pointer": True}, "pointer is an option of readout='residual'"),
        ({"lora_rank": -1}, "lora_rank must be"),
        ({"readout": "residual"}, "injection_layers is an option of readout='injection'"),
    ],
    ids=str,
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        create_model(**options)


def test_fixed_point_report_rejects_injection():
    with pytest.raises(ValueError, match="readout='injection' has no single loop"):
        fixed_point_report(create_model(), make_lookup_rows(1))


@pytest.mark.parametrize(
    "options",
    [
        {"readout": "residual"},
        {"taps": [0, 1]},
        {"gate": True},
        {"pointer": True},
        {"contrast": True},
        {"sentences": True},
        {"members": 2},
        {"conv_size": 4},
        {"round_steps": 2},
        {"gradient_steps": 2},
        {"overthink_rate": 0.1},
        {"bidirectional_context": True},
        {"block_type": "attention"},
    ],
    ids=str,
)
def test_head_option_on_general_preset_selects_residual_readout(options):
    config = ReLITConfig(**options)
    assert ReLITConfig().readout == "injection"
    assert (config.readout, config.block_type, config.thinking_steps) == ("residual", "attention", 4)
    assert config.bidirectional_context and config.injection_layers is None
    assert ReLITConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()
