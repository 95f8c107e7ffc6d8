"""A tiny random model of any causal type, and the checks that an adapter on it must pass."""

import tempfile

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from relit_hf import get_relit_model
from relit_hf.backbone.batching import probe_layer_skipping, run_trees
from relit_hf.backbone.intervention import LayerRecorder, compress_states
from relit_hf.nn.tree_batch import batch_trees
from relit_hf.text.trees import Branch, build_tree
from tests.tiny import create_tiny_config, randomize_readout, set_torch_seed

LAYER_COUNT = 4
NAMES_BY_SIZE = {
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size mamba_d_ssm",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank o_lora_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    16: "head_dim v_head_dim kv_channels d_head dim_head linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size index_head_dim global_head_dim "
    "hidden_size_per_layer_input mamba_chunk_size chunk_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads",
    12: "sliding_window window_size attention_chunk_size attention_window_size",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    256: "max_position_embeddings n_positions max_seq_len",
    320: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
SIZES = {name: size for size, names in NAMES_BY_SIZE.items() for name in names.split()}
DEPTH_FIELDS = (
    "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers encoder_layers num_blocks"
)
SIZES |= dict.fromkeys(DEPTH_FIELDS.split(), LAYER_COUNT)
REQUIRED_SIZES = {
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
}  # even if they default to None
# The values that cannot be derived from field names.
CONFIG_OVERRIDES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "xlstm": {"qk_dim_factor": 1.0},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 64}},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "moshi": {"sliding_window": 256},  # as long as its window, as in the real model
    "xmod": {"default_language": "en_XX"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1, 3]},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
}


def shrink_config(config):
    """The arguments for a small config of the same class, with each type of layer that `config` has."""
    depth, options = getattr(config, "num_hidden_layers", None), {}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            options[name] = {**shrink_config(value), "model_type": value.model_type}
        elif name in SIZES and (type(value) is int or (value is None and name in REQUIRED_SIZES)):
            options[name] = SIZES[name]
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id") and value is not None:
            options[name] = value if type(value) is int and value < 3 else 1
        elif isinstance(value, list | tuple) and len(value) == depth and name != "architectures":
            layer_values = [SIZES[name]] if name in SIZES else list(dict.fromkeys(value))
            options[name] = (layer_values * LAYER_COUNT)[:LAYER_COUNT]
        elif name == "is_decoder":
            options[name] = True
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    return options


def create_tiny_decoder(model_type):
    config_class = CONFIG_MAPPING[model_type]
    options = shrink_config(config_class()) | CONFIG_OVERRIDES.get(model_type, {})
    with torch.device("meta"):
        parameter_count = AutoModelForCausalLM.from_config(config_class(**options)).num_parameters()
    if parameter_count > 40e6:
        raise ValueError(f"The shrunk config has {parameter_count:,} parameters; the maximum is 40 million.")
    set_torch_seed()
    model = AutoModelForCausalLM.from_config(config_class(**options), dtype=torch.float32).eval()
    for (
        weight
    ) in model.parameters():  # at their usual scale, the error from a wrong position would be below the tolerance
        if weight.ndim == 2 and 0 < weight.std() < 0.05:
            weight.data *= 0.08 / weight.data.std()
    model.generate(INPUT_IDS[:1], max_new_tokens=2, do_sample=False, pad_token_id=0)
    return model


INPUT_IDS = torch.randint(10, 250, (2, 16), generator=torch.Generator().manual_seed(0))


ADAPTER_SETTINGS = {
    "head": [{"preset": "deduction"}, {"preset": "deduction", "taps": [0, 0.5]}, {"preset": "residual"}],
    "injection": [{"preset": "general"}],
}


def assert_relative_error(actual, expected, check_name, tolerance=5e-4):
    error = (actual - expected).norm() / expected.norm()
    assert error < tolerance, f"{check_name}: relative error {error:.1e}"


@torch.no_grad()
def check_decoder(backbone, readout):
    """Raises AssertionError with the name of the first check that fails, and returns the last model."""
    backbone_logits = backbone(INPUT_IDS, use_cache=False).logits
    for settings in ADAPTER_SETTINGS[readout]:
        model = get_relit_model(backbone, create_tiny_config(**settings, thinking_steps=2))
        if model.config.readout != "direct":
            assert_relative_error(model(INPUT_IDS, use_cache=False).logits, backbone_logits, "untrained")
        logits = randomize_readout(model)(INPUT_IDS, use_cache=False).logits
        assert not torch.allclose(logits, backbone_logits, atol=1e-4), "the adapter has no effect"
        check_padding_and_cache(model, logits)
        check_packing(model)
        check_saving(model, backbone, logits)
        if readout == "injection":
            check_gradients(model)
    return model


def check_padding_and_cache(model, logits):
    attention_mask = torch.ones_like(INPUT_IDS)
    attention_mask[0, :5] = 0
    padded_logits = model(INPUT_IDS, attention_mask=attention_mask).logits
    assert_relative_error(padded_logits[0, 5:], model(INPUT_IDS[:1, 5:], use_cache=False).logits[0], "padded")

    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    for mask in (attention_mask, torch.ones_like(attention_mask)):
        output = model.generate(INPUT_IDS, attention_mask=mask, **options)
        row = output.sequences[:1, int((mask[0] == 0).sum()) : -1]
        expected = model(row, use_cache=False).logits[0, -len(output.logits) :]
        assert_relative_error(torch.stack(output.logits, 1)[0], expected, "cached")

    cache = model(INPUT_IDS[:, :9]).cache
    assert_relative_error(model(INPUT_IDS[:, 9:], cache=cache).logits, logits[:, 9:], "continued")


def check_packing(model):
    for prefix_length in (3, 13):  # within any sliding window, and beyond it
        prefix = INPUT_IDS[0, :prefix_length].tolist()
        suffixes = [tuple(INPUT_IDS[0, prefix_length : prefix_length + 2].tolist()), (1, 3), (1, 4)]
        batch = batch_trees([build_tree(prefix, [Branch(suffix, ((1, 0),)) for suffix in suffixes], 0)])
        rows = torch.tensor([[*prefix, *suffix] for suffix in suffixes])
        assert_relative_error(model(**batch).logits[0], model(rows, use_cache=False).logits[:, -1], "packed")
    backbone = model.model.backbone
    if backbone.intervention_layers and probe_layer_skipping(backbone):
        recorder = LayerRecorder(stops_at_first_layer=True)
        states = run_trees(backbone, batch["input_ids"], batch["position_ids"], batch["packing"], recorder).features
        logits = model(**batch, features=compress_states(states)).logits
        assert_relative_error(logits, model(**batch).logits, "cached lower layers", 3e-2)  # stored as float16


def check_saving(model, backbone, logits):
    with tempfile.TemporaryDirectory() as directory:
        backbone.save_pretrained(f"{directory}/backbone")
        model.save_pretrained(f"{directory}/adapter")
        # The text model of some multimodal models cannot be loaded on its own.
        is_loadable = type(backbone.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        loaded_model = AutoModel.from_pretrained(
            f"{directory}/adapter", backbone=f"{directory}/backbone" if is_loadable else backbone
        )
        assert_relative_error(loaded_model(INPUT_IDS, use_cache=False).logits, logits, "saved")


@torch.enable_grad()
def compute_gradients(model):
    """The gradient of each trainable parameter, or None, from one training batch."""
    model.train().zero_grad()
    set_torch_seed()
    model(INPUT_IDS, labels=INPUT_IDS).loss.backward()
    model.eval()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def check_gradients(model):
    """`DistributedDataParallel` requires a gradient for every trainable parameter."""
    gradients = compute_gradients(model)
    for name, gradient in gradients.items():
        assert gradient is not None and gradient.isfinite().all(), f"backward: no finite gradient for {name}"
    model.activation_checkpointing_enable()
    flat_gradients = [
        torch.cat([gradient.flatten() for gradient in result.values()])
        for result in (compute_gradients(model), gradients)
    ]
    assert_relative_error(*flat_gradients, "checkpointed")
