"""Several adapters on one backbone."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModel

from relit_hf import ReLITForCausalLM, ReLITForSequenceClassification, ReLITTrainer, answer, get_relit_model
from tests.tiny import (
    assert_close,
    create_lora_backbone,
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    make_copy_rows,
    make_lookup_rows,
    make_random_ids,
    randomize_readout,
)

INPUT_IDS = make_random_ids(1, 6)
BACKBONE_LOGITS = create_tiny_backbone()(INPUT_IDS).logits.detach()


@pytest.fixture(scope="module")
def saved_adapters(tmp_path_factory):
    """Maps names to the directory and the logits of an adapter."""
    models = {
        "injection": create_tiny_model("general"),
        "residual": create_tiny_model(),
        "lora": create_tiny_model("general", create_lora_backbone(init_lora_weights=False)),
    }
    root = tmp_path_factory.mktemp("adapters")
    for name, model in models.items():
        model.save_pretrained(root / name)
    return {name: (root / name, model(INPUT_IDS).logits.detach()) for name, model in models.items()}


def load_all_adapters(saved_adapters, first_name="injection"):
    options = {"backbone": create_tiny_backbone(), "adapter_name": first_name}
    model = AutoModel.from_pretrained(saved_adapters[first_name][0], **options)
    for name, (directory, _) in saved_adapters.items():
        if name != first_name:
            model.load_adapter(directory, name)
    return model


@pytest.mark.parametrize("first_name", ["injection", "lora"])
def test_set_adapter_matches_separate_models_with_one_backbone(saved_adapters, first_name):
    model, backbone_pointers = load_all_adapters(saved_adapters, first_name), set()
    assert model.active_adapters() == [first_name]
    for name, (_, expected_logits) in saved_adapters.items():
        model.set_adapter([name])
        assert model.active_adapters() == [name]
        assert_close(model(INPUT_IDS).logits, expected_logits)
        backbone_pointers |= {
            weight.data_ptr() for key, weight in model.backbone.named_parameters() if "lora_" not in key
        }
    assert len(backbone_pointers) == len(list(create_tiny_backbone().parameters()))


def test_adapter_brings_its_labels_tokenizer_and_generation_config(backbone_directory):
    rows = make_lookup_rows(4)
    label_model = create_model_for_rows(rows, "deduction", backbone_directory)
    label_model.save_pretrained("labels")
    text_model = create_tiny_model("general", prompt_template="chat")
    text_model.tokenizer.chat_template, text_model.generation_config.max_new_tokens = "{{ messages[0].content }}!", 2
    text_model.save_pretrained("text")

    model = AutoModel.from_pretrained("labels")  # without the upper layers
    model.load_adapter("text", "text")
    model.set_adapter("text")
    assert (model.format_prompt("Bob"), model.config.answer_labels) == ("Bob!", None)
    assert torch.equal(model.generate(INPUT_IDS), text_model.generate(INPUT_IDS))
    model.set_adapter("default")
    assert answer(model, rows) == answer(label_model, rows) and model.generation_config.max_new_tokens is None


@pytest.mark.parametrize("name", ["injection", "lora"])
def test_disable_adapters_gives_backbone_in_all_threads(saved_adapters, name):
    model = load_all_adapters(saved_adapters, "residual")
    model.disable_adapters()
    model.set_adapter(name)
    with ThreadPoolExecutor(1) as executor:
        assert_close(executor.submit(model, INPUT_IDS).result().logits, BACKBONE_LOGITS)
    assert_close(model.get_output_embeddings()(model.base_model(INPUT_IDS).last_hidden_state), BACKBONE_LOGITS)
    model.enable_adapters()
    assert_close(model(INPUT_IDS).logits, saved_adapters[name][1])
    assert model.get_nb_trainable_parameters()[0] == 0


def test_delete_adapter_frees_weights_and_activates_remaining_adapter(saved_adapters):
    model = load_all_adapters(saved_adapters)
    adapter_reference = weakref.ref(model.adapter)
    model.delete_adapter(["injection", "residual"])
    gc.collect()
    assert adapter_reference() is None and model.adapter_names == model.active_adapters() == ["lora"]
    model.delete_adapter("lora")
    assert_close(model(INPUT_IDS).logits, BACKBONE_LOGITS)
    for method in (model.active_adapters, model.enable_adapters, lambda: model.save_pretrained("saved")):
        with pytest.raises(ValueError, match="No adapter is loaded"):
            method()
    model.load_adapter(saved_adapters["injection"][0])
    assert model.active_adapter == "default"
    assert_close(model(INPUT_IDS).logits, saved_adapters["injection"][1])


def test_hotswap_replaces_active_adapter(saved_adapters):
    model = create_tiny_model("general")
    model.load_adapter(saved_adapters["residual"][0], hotswap=True)
    assert model.adapter_names == ["default"]
    assert_close(model(INPUT_IDS).logits, saved_adapters["residual"][1])


@pytest.mark.parametrize("first_name", ["text", "classifier"])
def test_classifier_and_generative_adapter_share_one_model(saved_adapters, first_name):
    config, backbone = create_tiny_config("general", readout="classification"), create_tiny_backbone()
    classifier = randomize_readout(ReLITForSequenceClassification.from_backbone(backbone, config, num_labels=3))
    classifier.save_pretrained("classifier")
    with torch.no_grad():
        expected_logits = classifier(INPUT_IDS).logits
    directories = {"text": saved_adapters["injection"][0], "classifier": "classifier"}
    model = AutoModel.from_pretrained(directories.pop(first_name), backbone=backbone, adapter_name=first_name)
    ((second_name, directory),) = directories.items()
    model.load_adapter(directory, second_name)
    model.forward = model.forward  # as Accelerate does for mixed precision
    for _ in range(2):
        model.set_adapter("classifier")
        assert isinstance(model, ReLITForSequenceClassification)
        with torch.no_grad():
            assert_close(model(INPUT_IDS).logits, expected_logits)
        model.set_adapter("text")
        assert type(model) is ReLITForCausalLM and model.generate(INPUT_IDS, max_new_tokens=1).shape == (1, 7)
        assert_close(model(INPUT_IDS).logits, saved_adapters["injection"][1])


def test_adapters_on_same_layers_share_hooks_but_not_caches(saved_adapters):
    model = randomize_readout(create_tiny_model("general"))
    first_output, hook_ids = model(INPUT_IDS), list(model.get_output_embeddings()._forward_hooks)
    model.load_adapter(saved_adapters["injection"][0], "second")
    assert list(model.get_output_embeddings()._forward_hooks) == hook_ids
    assert torch.equal(model(INPUT_IDS).logits, first_output.logits)
    model.delete_adapter("default")
    gc.collect()
    assert_close(model(INPUT_IDS).logits, saved_adapters["injection"][1])
    with pytest.raises(ValueError, match="filled by another adapter"):
        model(INPUT_IDS, cache=first_output.cache)


def test_disable_adapter_covers_joint_lora_activated_in_context(saved_adapters):
    model = load_all_adapters(saved_adapters)
    with model.disable_adapter():
        model.set_adapter("lora")
        assert_close(model(INPUT_IDS).logits, BACKBONE_LOGITS)
    assert_close(model(INPUT_IDS).logits, saved_adapters["lora"][1])


def test_frozen_adapter_loads_in_evaluation_mode_and_rejects_training(saved_adapters):
    model = create_tiny_model("general").train()
    model.load_adapter(saved_adapters["injection"][0], hotswap=True)
    assert_close(model(INPUT_IDS, labels=INPUT_IDS).logits, saved_adapters["injection"][1])
    with pytest.raises(ValueError, match="is_trainable=True"):
        model.train()(INPUT_IDS, labels=INPUT_IDS)


def test_load_adapter_rejects_loading_options_of_backbone(saved_adapters):
    with pytest.raises(ValueError, match="attn_implementation='eager' applies to loading a backbone by name"):
        create_tiny_model("general").load_adapter(saved_adapters["injection"][0], "other", attn_implementation="eager")


def test_conversion_applies_to_inactive_adapters(saved_adapters):
    model = load_all_adapters(saved_adapters).to(torch.bfloat16)
    for name in model.adapter_names:
        model.set_adapter(name)
        assert (model(INPUT_IDS).logits.dtype, model.adapter.z0.dtype) == (torch.bfloat16, torch.float32)
    model.to("meta").set_adapter("residual")
    assert model.adapter.device.type == "meta"


def test_training_and_saving_apply_to_active_adapter_only(saved_adapters):
    model = load_all_adapters(saved_adapters)
    model.add_adapter(create_tiny_config("general"), "new")
    model.set_adapter("new")
    assert_close(model(INPUT_IDS).logits, BACKBONE_LOGITS)
    trainer = ReLITTrainer(model, create_quick_arguments("out"), train_dataset=make_copy_rows(8))
    trainer.train()
    trainer.save_model()
    trained_logits = model.eval()(INPUT_IDS).logits
    assert not torch.allclose(trained_logits, BACKBONE_LOGITS)
    model.load_adapter("out", "reloaded", is_trainable=True)
    torch.testing.assert_close(model.get_adapter_state_dict("reloaded"), model.get_adapter_state_dict())
    model.set_adapter("reloaded")
    assert model.adapter.z0.requires_grad
    assert_close(model(INPUT_IDS).logits, trained_logits)
    model.set_adapter("injection")
    assert model.config.prompt_template is None
    assert_close(model(INPUT_IDS).logits, saved_adapters["injection"][1])


def test_adapter_of_another_backbone_is_rejected(saved_adapters):
    model = get_relit_model(create_tiny_backbone(seed=1), create_tiny_config("general"))
    expected_logits = model(INPUT_IDS).logits
    with pytest.raises(ValueError, match="not the backbone"):
        model.load_adapter(saved_adapters["lora"][0], "lora")
    assert model.adapter_names == ["default"] and torch.equal(model(INPUT_IDS).logits, expected_logits)


@pytest.mark.parametrize(
    ("method_name", "arguments", "message"),
    [
        ("load_adapter", ["any"], "'default' already exists"),
        ("load_adapter", [None, "other"], "load_state_dict"),
        ("set_adapter", ["other"], r"No adapter is named 'other'.*\['default'\]"),
        ("set_adapter", [["default", "other"]], "cannot be combined"),
        ("delete_adapter", [["default", "other"]], "No adapter is named 'other'"),
        ("add_adapter", [LoraConfig(), "other"], "get_relit_model"),
        ("merge_and_unload", [], "save_pretrained"),
        ("enable_peft_hotswap", [], "hotswap=True"),
        ("generate_batch", [[[1, 2]]], "relit serve"),
        ("init_continuous_batching", [], "relit serve"),
        ("set_input_embeddings", [None], "get_relit_model"),
    ],
)
def test_invalid_call_raises_and_changes_nothing(method_name, arguments, message):
    model = create_tiny_model("general")
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        getattr(model, method_name)(*arguments)
    assert model.adapter_names == model.active_adapters() == ["default"]


def test_set_attn_implementation_applies_to_backbone():
    model = create_tiny_model("general")
    model.set_attn_implementation("eager")
    assert model(INPUT_IDS, output_attentions=True).attentions[0].shape == (1, 4, 6, 6)


def test_attn_implementation_is_kept_when_upper_layers_load(backbone_directory):
    model = create_tiny_model("deduction", backbone_directory)
    model.set_attn_implementation("eager")
    assert not model.model.backbone.has_all_layers and model.backbone.config._attn_implementation == "eager"


def test_experts_implementation_is_that_of_backbone():
    model = create_tiny_model("general", create_tiny_backbone("mixtral", num_local_experts=2, num_experts_per_tok=1))
    model.set_experts_implementation("batched_mm")
    assert model.get_experts_implementation() == model.backbone.get_experts_implementation() == {"": "batched_mm"}
