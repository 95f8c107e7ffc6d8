"""Decoders of different architectures, and their loading options. `python -m tests.sweep` covers every type."""

import copy

import pytest
import torch
from transformers import AutoModel, BertConfig, BertLMHeadModel, BitsAndBytesConfig

from relit_hf import ReLITConfig, ReLITTrainer, get_relit_model
from relit_hf.backbone import batching
from relit_hf.backbone.layers import UnsupportedBackboneError
from relit_hf.nn.tree_batch import batch_trees
from relit_hf.text.trees import Branch, build_tree
from tests.decoders import check_decoder, check_gradients, create_tiny_decoder
from tests.tiny import (
    assert_close,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_lookup_rows,
    make_random_ids,
    randomize_readout,
)

INPUT_IDS = make_random_ids(1, 8)
TREE_MASK_TYPES = ["llama", "gpt2", "gpt_neox", "opt", "gemma2", "cohere", "mixtral", "mistral"]
NO_TREE_MASK_TYPES = ["bloom", "mpt", "lfm2", "mamba"]


@pytest.mark.parametrize("model_type", [*TREE_MASK_TYPES, *NO_TREE_MASK_TYPES, "bart"])
@pytest.mark.parametrize("readout", ["head", "injection"])
def test_decoder_passes_all_checks_without_needless_fallbacks(model_type, readout):
    backbone = check_decoder(create_tiny_decoder(model_type), readout).model.backbone
    assert readout == "head" or batching.probe_layer_skipping(backbone)
    assert bool(batching.probe_cache_limit(backbone)) == (model_type != "bart")
    assert bool(batching.probe_mask_limit(backbone)) == (model_type in TREE_MASK_TYPES)


def test_probes_skip_repeated_layers_without_changing_backbone():
    model = create_tiny_model("general", create_tiny_backbone(num_hidden_layers=6))
    expected, called_indices = model(INPUT_IDS, use_cache=False).logits, set()
    for index, layer in enumerate(model.backbone.model.layers):
        layer.mlp.register_forward_hook(lambda *_, index=index: called_indices.add(index))
    assert batching.probe_cache_limit(model.model.backbone) > 1 and batching.probe_mask_limit(model.model.backbone) > 1
    assert called_indices == {0, 1}
    assert_close(model(INPUT_IDS).logits, expected)


def test_probe_finds_fault_in_upper_layer_of_another_structure():
    class MaskIgnoringLayer(torch.nn.Module):
        def forward(self, states, **_):
            return states.cumsum(1)

    backbone = create_tiny_backbone(num_hidden_layers=6)
    backbone.model.layers[4] = MaskIgnoringLayer()
    model = create_tiny_model("residual", backbone)
    assert not batching.probe_cache_limit(model.model.backbone) and not batching.probe_mask_limit(model.model.backbone)


def test_non_causal_or_headless_model_is_rejected_by_name():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    with pytest.raises(UnsupportedBackboneError, match="bert model: it is not causal"):
        get_relit_model(BertLMHeadModel(BertConfig(vocab_size=50, initializer_range=0.3, **sizes)))
    with pytest.raises(UnsupportedBackboneError, match="no output head"):
        get_relit_model(create_tiny_backbone().model)


@pytest.mark.parametrize("preset", ["general", "deduction", "paper"])
def test_preset_supports_one_layer_without_tokenizer(preset):
    model = get_relit_model(create_tiny_backbone(num_hidden_layers=1), ReLITConfig(preset=preset))
    assert model.generate(INPUT_IDS, max_new_tokens=2, eos_token_id=None).shape == (1, 10)
    with pytest.raises(ValueError, match=r"5.* past"):
        get_relit_model(create_tiny_backbone(), ReLITConfig(taps=[0, 5]))


def test_direct_adapter_loads_upper_layers_on_demand(backbone_directory):
    model = randomize_readout(get_relit_model(backbone_directory, create_tiny_config("deduction", taps=[0, 2])))
    assert not any("layers.2" in name for name, _ in model.model.backbone.named_parameters())
    adapter_logits, expected = model(INPUT_IDS).logits, create_tiny_backbone()(INPUT_IDS).logits
    with model.disable_adapter():
        assert torch.equal(model(INPUT_IDS).logits, expected)
    assert torch.equal(model(INPUT_IDS).logits, adapter_logits)
    backbone = model.unload()
    assert torch.equal(backbone(INPUT_IDS).logits, expected)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in backbone.modules())


def test_deep_copy_is_independent_and_only_its_adapter_is_trainable(capsys):
    model = create_tiny_model("general")
    model_copy, expected = copy.deepcopy(model), model(INPUT_IDS).logits
    model.unload()
    assert torch.equal(model_copy(INPUT_IDS).logits, expected)
    model_copy.print_trainable_parameters()
    assert (
        f"trainable params: {sum(weight.numel() for weight in model_copy.adapter.parameters()):,} ||"
        in capsys.readouterr().out
    )


def test_hidden_states_equal_backbone_hidden_states(backbone_directory):
    states = get_relit_model(backbone_directory, create_tiny_config("deduction"))(
        INPUT_IDS, output_hidden_states=True
    ).hidden_states
    assert_close(
        torch.stack(states), torch.stack(create_tiny_backbone()(INPUT_IDS, output_hidden_states=True).hidden_states)
    )


def test_long_shared_prefix_runs_without_square_mask(monkeypatch):
    model, sizes = create_tiny_model(), []
    batch = batch_trees(
        [build_tree(make_random_ids(1, 60)[0].tolist(), [Branch((token_id, 9), ((1, 0),)) for token_id in (3, 4)], 60)]
    )
    expected, attention = model(**batch).logits, torch.nn.functional.scaled_dot_product_attention
    batching.probe_cache_limit(model.model.backbone)

    def record_mask_size(q, k, v, attn_mask=None, **options):
        sizes.append(0 if attn_mask is None else attn_mask.numel())
        return attention(q, k, v, attn_mask, **options)

    monkeypatch.setattr(batching, "MIN_CACHED_PREFIX_LENGTH", 32)
    monkeypatch.setattr("relit_hf.nn.attention_layout.MAX_DENSE_KEY_COUNT", 32)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_mask_size)
    assert_close(model(**batch).logits, expected)
    assert 0 < max(sizes) <= 4 * 64


OFFLOAD_DEVICE_MAP = {
    "model.embed_tokens": "cpu",
    "model.rotary_emb": "cpu",
    "model.layers": "disk",
    "model.norm": "cpu",
    "lm_head": "disk",
}


@pytest.mark.parametrize("loading_mode", ["4 bits", "8 bits", "offloaded", "bfloat16"])
@pytest.mark.parametrize("preset", ["residual", "general"])
def test_quantized_or_offloaded_backbone_trains_saves_and_loads(loading_mode, preset, tmp_path):
    backbone_directory = tmp_path / "backbone"
    create_tiny_backbone(hidden_size=64).save_pretrained(backbone_directory)  # one block of 4-bit weights wide
    create_tiny_tokenizer().save_pretrained(backbone_directory)
    options = {"device_map": OFFLOAD_DEVICE_MAP, "offload_folder": "offload"}
    if loading_mode == "bfloat16":
        options = {"dtype": torch.bfloat16}
    elif loading_mode != "offloaded":
        pytest.importorskip("bitsandbytes")
        options = {
            "device_map": "cpu",
            "quantization_config": BitsAndBytesConfig(**{f"load_in_{loading_mode[0]}bit": True}),
        }
    model = get_relit_model(backbone_directory, create_tiny_config(preset), **options)
    generate_options = {"max_new_tokens": 4, "eos_token_id": None}
    expected_ids = model.backbone.generate(INPUT_IDS, **generate_options)
    assert torch.equal(model.generate(INPUT_IDS, **generate_options), expected_ids)
    ReLITTrainer(model, create_quick_arguments(tmp_path), train_dataset=make_lookup_rows(12)).train()
    assert all(weight.any() for weight in model.adapter.get_output_weights())
    model.save_pretrained("saved")
    inputs = model.tokenizer(model.format_prompt("Bob", "Ann"), return_tensors="pt")
    assert_close(AutoModel.from_pretrained("saved", **options)(**inputs).logits, model(**inputs).logits)


def test_adapter_stays_float32_when_backbone_is_cast_or_reloaded(backbone_directory):
    model = randomize_readout(
        get_relit_model(backbone_directory, create_tiny_config("deduction"), dtype=torch.bfloat16)
    )
    input_ids = make_random_ids(1, 200)
    expected = model(input_ids).logits
    assert model.backbone.dtype == torch.bfloat16 and torch.equal(model(input_ids).logits, expected)
    assert model.half().adapter.z0.dtype == torch.float32


def test_resized_backbone_has_no_source(backbone_directory):
    backbone = type(create_tiny_backbone()).from_pretrained(backbone_directory)
    backbone.resize_token_embeddings(400, mean_resizing=False)
    with pytest.warns(UserWarning, match="Save the backbone too"):
        assert get_relit_model(backbone).source is None


def test_window_comes_from_max_seq_len():
    model = create_tiny_model("general", create_tiny_decoder("mpt"))
    with pytest.raises(ValueError, match="window holds 256"):
        model(make_random_ids(1, 257))


def test_skipped_injection_layer_is_rejected_by_name():
    backbone = create_tiny_decoder("mllama")  # its layer 4 runs only with an image
    with pytest.raises(UnsupportedBackboneError, match=r"skips the layers \[4\]"):
        get_relit_model(backbone, create_tiny_config("general"))
    model = get_relit_model(backbone, create_tiny_config("general", injection_layers=[2, 3]))
    assert torch.equal(model(INPUT_IDS).logits, backbone(INPUT_IDS).logits)


def test_adapters_share_linear_hooks_until_last_one_is_unloaded():
    backbone = create_tiny_backbone()
    models = [create_tiny_model("general", backbone, injection_layers=layers) for layers in ([1, 4], [3, 4])]
    assert len(backbone.model.layers[3].mlp.up_proj._forward_hooks) == 1
    for model in models:
        expected = create_tiny_model("general", injection_layers=model.config.injection_layers)(INPUT_IDS).logits
        assert torch.equal(model(INPUT_IDS).logits, expected)
        model.unload()
    assert not any(module._forward_hooks for module in backbone.modules())


def test_reversible_layers_are_rejected_by_name():
    with pytest.raises(UnsupportedBackboneError, match="reformer model: its layers do not return one residual stream"):
        get_relit_model(create_tiny_decoder("reformer"), create_tiny_config("general"))


@pytest.mark.parametrize("model_type", ["deepseek_v4", "zamba2"])
def test_low_rank_update_skips_grouped_and_unused_linear_layers(model_type):
    check_gradients(randomize_readout(get_relit_model(create_tiny_decoder(model_type), create_tiny_config("general"))))
