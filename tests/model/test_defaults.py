"""Under the default preset, no setting is ignored and no state leaks from one use into another."""

import datasets
import pytest
import torch

from relit_hf import ReLITConfig, pack_dataset
from tests.tiny import (
    create_lora_backbone,
    create_model_for_rows,
    create_tiny_config,
    create_tiny_model,
    make_lookup_rows,
    make_random_ids,
)


def test_second_pack_dataset_call_keeps_format_and_statistics():
    model = create_tiny_model("general")
    pack_dataset(model, [{"context": "Ann", "question": "?", "answer": f"number {index}"} for index in range(30)])
    mean = model.adapter.mean.clone()
    pack_dataset(model, make_lookup_rows(10))
    assert model.config.answer_labels is None and torch.equal(model.adapter.mean, mean)


def test_inference_after_training_applies_no_joint_lora_dropout():
    model = create_tiny_model("general", create_lora_backbone(lora_dropout=0.5, init_lora_weights=False))
    input_ids = make_random_ids(1, 6)
    with torch.no_grad():
        assert torch.equal(model.eval()(input_ids).logits, model.train()(input_ids).logits)
    assert model.model.backbone.training


def test_cache_of_another_adapter_is_rejected():
    model, input_ids = create_tiny_model("general"), make_random_ids(1, 6)
    cache = model(input_ids).cache
    with model.disable_adapter(), pytest.raises(ValueError, match="another adapter"):
        model(input_ids, cache=cache)
    model.add_adapter(create_tiny_config("general"), "other")
    model.set_adapter("other")
    with pytest.raises(ValueError, match="another adapter"):
        model(input_ids, cache=cache)


def test_disable_adapter_covers_adapter_activated_inside_it():
    model = create_tiny_model("general")
    model.add_adapter(create_tiny_config("general"), "other")
    with model.disable_adapter():
        model.set_adapter("other")
        assert not model.adapter_enabled


def test_dropout_follows_config():
    model, input_ids = create_tiny_model("general", dropout=0.0).train(), make_random_ids(1, 6)
    assert torch.equal(model(input_ids).logits, model(input_ids).logits)
    model.config.dropout = 0.5
    assert not torch.equal(model(input_ids).logits, model(input_ids).logits)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"conv_size": 0}, "residual"), ({"copy_keys": False}, "residual"), ({"width": 100}, "injection")],
)
def test_attention_options_select_head_readout(options, expected):
    assert ReLITConfig(**options).readout == expected


def test_trl_rejects_free_text_for_adapter_with_labels():
    trl = pytest.importorskip("trl")
    model = create_model_for_rows(make_lookup_rows(6), "general")
    dataset = datasets.Dataset.from_list([{"prompt": "Ann is", "completion": " very red"}])
    with pytest.raises(ValueError, match="only its 2 labels"):
        trl.SFTTrainer(model, trl.SFTConfig("out", use_cpu=True, bf16=False), train_dataset=dataset)
