"""Loading an adapter whose backbone is quantized or offloaded."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

from relit_hf import get_relit_model
from relit_hf.backbone.quantization import build_quantization_config
from tests.tiny import assert_close, create_tiny_backbone, create_tiny_config, make_random_ids, randomize_readout

INPUT_IDS = make_random_ids(1, 8)
DEVICE_MAP = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
DEVICE_MAP |= {f"model.layers.{index}": "disk" if index == 1 else "cpu" for index in range(4)}
OFFLOAD_OPTIONS = {"device_map": DEVICE_MAP, "offload_folder": "offload"}


def create_lora_model(backbone, **lora_options):
    lora_config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **lora_options)
    return randomize_readout(get_relit_model(get_peft_model(backbone, lora_config), create_tiny_config()))


@pytest.mark.parametrize("is_preloaded", [False, True])
def test_joint_lora_loads_on_offloaded_backbone(backbone_directory, is_preloaded):
    model = create_lora_model(AutoModelForCausalLM.from_pretrained(backbone_directory))
    model.save_pretrained("saved")
    options = OFFLOAD_OPTIONS
    if is_preloaded:
        options = {"backbone": AutoModelForCausalLM.from_pretrained(backbone_directory, **OFFLOAD_OPTIONS)}
    loaded = AutoModel.from_pretrained("saved", **options)
    assert any(parameter.is_meta for parameter in loaded.parameters())
    assert_close(loaded(INPUT_IDS).logits, model(INPUT_IDS).logits)
    loaded.save_pretrained("resaved")
    assert_close(AutoModel.from_pretrained("resaved")(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_unsupported_offloaded_lora_error_names_cause(backbone_directory):
    with pytest.raises(ValueError, match=r"layers\.1.*lora_A.* is offloaded"):
        create_lora_model(AutoModelForCausalLM.from_pretrained(backbone_directory, **OFFLOAD_OPTIONS))
    create_lora_model(AutoModelForCausalLM.from_pretrained(backbone_directory), use_dora=True).save_pretrained("saved")
    with pytest.raises(ValueError, match=r"use_dora.*must not offload"):
        AutoModel.from_pretrained("saved", **OFFLOAD_OPTIONS)


@pytest.mark.parametrize("source", ["name", "loaded model", "quantized checkpoint"])
def test_loading_restores_backbone_quantization(source, recwarn):
    pytest.importorskip("bitsandbytes")
    create_tiny_backbone(hidden_size=64).save_pretrained("backbone")  # the block size of 4-bit weights
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    backbone, options = "backbone", {"quantization_config": quantization}
    if source != "name":
        backbone, options = AutoModelForCausalLM.from_pretrained(backbone, **options), {}
    if source == "quantized checkpoint":
        backbone.save_pretrained(backbone := "quantized")
    model = randomize_readout(get_relit_model(backbone, create_tiny_config(), **options))
    model.save_pretrained("saved")
    input_ids = INPUT_IDS.to(model.device)
    assert torch.equal(AutoModel.from_pretrained("saved")(input_ids).logits, model(input_ids).logits)
    assert not any("quantization_config" in str(warning.message) for warning in recwarn)
    if source == "name":
        AutoModel.from_pretrained("saved", backbone_kwargs={"quantization_config": None}).save_pretrained("saved")
        assert AutoModel.from_pretrained("saved").config.backbone_quantization is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ("bitsandbytes", "only 'bitsandbytes' is restored"),
        ({"quant_method": "torchao"}, "quant_method='torchao'"),
        ({"quant_method": "bitsandbytes", "bnb_4bit_compute_dtype": "hub"}, "bnb_4bit_compute_dtype must be one of"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": "yes"}, "load_in_4bit must be a boolean"),
    ],
)
def test_invalid_quantization_record_is_rejected(record, message):
    with pytest.raises(ValueError, match=message):
        build_quantization_config(record)
