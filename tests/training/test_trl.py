"""TRL's trainers, with `get_relit_model` in place of `get_peft_model`."""

import math

import pytest
import torch
from datasets import Dataset
from transformers import AutoModel

from relit_hf import answer, get_relit_model
from tests.tiny import (
    COLORS,
    NAMES,
    assert_close,
    create_lora_backbone,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_random_ids,
    randomize_readout,
    set_torch_seed,
)

trl = pytest.importorskip("trl")
pytestmark = pytest.mark.filterwarnings("ignore:.*reached their limit")

OPTIONS = {"output_dir": "out", "use_cpu": True, "bf16": False, "disable_tqdm": True, "logging_steps": 1}
PROMPTS = [[{"role": "user", "content": name}] for name in NAMES]
REPLIES = [[{"role": "assistant", "content": f"very {color}"}] for color in COLORS]
CONVERSATIONS = {"messages": [prompt + reply for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]}
PREFERENCES = {"prompt": PROMPTS, "chosen": REPLIES, "rejected": REPLIES[::-1]}
INPUT_IDS = make_random_ids(1, 6)


def get_logged_values(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def compute_length_rewards(completions, **_):
    return [float(len(completion[0]["content"])) for completion in completions]


def test_sft_on_conversations_answers_in_chat_format(backbone_directory):
    set_torch_seed()
    model = get_relit_model(backbone_directory, create_tiny_config("general", dropout=0.0))
    arguments = trl.SFTConfig(max_steps=40, learning_rate=2e-2, **OPTIONS)
    dataset = Dataset.from_dict({"prompt": PROMPTS, "completion": REPLIES})
    trl.SFTTrainer(model, arguments, train_dataset=dataset).train()
    assert model.is_activation_checkpointing and model.config.name_or_path == str(backbone_directory)
    expected = [reply[0]["content"] for reply in REPLIES]
    for trained_model in (model, AutoModel.from_pretrained("out/checkpoint-40")):
        assert answer(trained_model, NAMES) == expected
        assert answer(trained_model, [{"messages": prompt} for prompt in PROMPTS]) == expected


def test_sft_with_custom_chat_template_updates_tokenizer():
    model, tokenizer = create_tiny_model("general"), create_tiny_tokenizer()
    tokenizer.chat_template = tokenizer.chat_template.replace("<|start|>", "## ")
    arguments, dataset = trl.SFTConfig(max_steps=1, **OPTIONS), Dataset.from_dict(CONVERSATIONS)
    trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
    assert model.format_prompt("Bob") == "## user\nBob<|end|>\n## assistant\n"


@pytest.mark.parametrize(
    ("columns", "expected_prompt"),
    [
        ({"prompt": ["Ann\n"], "completion": ["red"]}, "Bob\n"),
        ({"prompt": ["Question: Ann\nAnswer:"], "completion": [" red"]}, "Question: Bob\nAnswer:"),
        ({"text": ["Ann is red."]}, "Question: Bob\nAnswer:"),
    ],
)
def test_sft_on_plain_text_keeps_training_format(columns, expected_prompt):
    model = create_tiny_model("general")
    trl.SFTTrainer(model, trl.SFTConfig(max_steps=1, **OPTIONS), train_dataset=Dataset.from_dict(columns)).train()
    assert model.format_prompt("Bob") == expected_prompt


def test_sft_trains_and_saves_head_readout():
    model = get_relit_model(create_tiny_backbone(), create_tiny_config(), tokenizer=create_tiny_tokenizer())
    arguments = trl.SFTConfig(max_steps=10, learning_rate=3e-3, **OPTIONS)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=Dataset.from_dict(CONVERSATIONS))
    trainer.train()
    losses = get_logged_values(trainer, "loss")
    assert losses[-1] < losses[0] - 0.05
    loaded_model = AutoModel.from_pretrained("out/checkpoint-10", backbone=create_tiny_backbone())
    assert_close(loaded_model(INPUT_IDS).logits, model.eval()(INPUT_IDS).logits)


@pytest.mark.parametrize(
    ("preset", "create_backbone"),
    [
        ("general", create_tiny_backbone),
        ("general", lambda: create_lora_backbone(init_lora_weights=False)),
        ("residual", create_tiny_backbone),
    ],
)
def test_dpo_reference_is_initial_policy_on_shared_backbone(preset, create_backbone):
    model = create_tiny_model(preset, create_backbone(), halt_threshold=0.01)
    initial_logits = model(INPUT_IDS, halt_threshold=1.0).logits
    arguments = trl.DPOConfig(max_steps=4, learning_rate=1e-3, **OPTIONS)
    trainer = trl.DPOTrainer(model, args=arguments, train_dataset=Dataset.from_dict(PREFERENCES))
    trainer.train()
    losses = get_logged_values(trainer, "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < losses[0] - 0.01
    assert_close(trainer.ref_model(INPUT_IDS).logits, initial_logits)
    assert trainer.ref_model.get_input_embeddings().weight is model.get_input_embeddings().weight
    assert model.config.prompt_template == "chat"


def test_dpo_reference_includes_changes_since_loading(backbone_directory):
    get_relit_model(backbone_directory, create_tiny_config("general")).save_pretrained("saved")
    model = randomize_readout(AutoModel.from_pretrained("saved"))
    trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**OPTIONS), train_dataset=Dataset.from_dict(PREFERENCES))
    assert_close(trainer.ref_model(INPUT_IDS).logits, model(INPUT_IDS).logits)


def test_sync_ref_model_does_not_change_backbone():
    model = create_tiny_model("general")
    arguments = trl.DPOConfig(max_steps=1, sync_ref_model=True, ref_model_sync_steps=1, **OPTIONS)
    trl.DPOTrainer(model, args=arguments, train_dataset=Dataset.from_dict(PREFERENCES)).train()
    assert torch.equal(model.backbone(INPUT_IDS).logits, create_tiny_backbone()(INPUT_IDS).logits)


def test_kto_reference_is_initial_policy():
    model = create_tiny_model("general")
    dataset = Dataset.from_dict({"prompt": PROMPTS, "completion": REPLIES, "label": [True, False] * 2})
    trainer = trl.KTOTrainer(model, args=trl.KTOConfig(**OPTIONS), train_dataset=dataset)
    assert_close(trainer.ref_model(INPUT_IDS).logits, model(INPUT_IDS).logits)


@pytest.mark.parametrize("method", ["GRPO", "RLOO"])
def test_online_training_starts_with_zero_kl_and_updates_adapter(method):
    model = create_tiny_model("general")
    initial_logits = model(INPUT_IDS).logits
    options = {"max_steps": 2, "beta": 0.1, "learning_rate": 1e-2, "num_generations": 4, "max_completion_length": 4}
    arguments, dataset = getattr(trl, f"{method}Config")(**options, **OPTIONS), Dataset.from_dict({"prompt": PROMPTS})
    trainer = getattr(trl, f"{method}Trainer")(model, compute_length_rewards, arguments, dataset)
    trainer.train()
    first_kl, second_kl = get_logged_values(trainer, "kl")
    assert first_kl == pytest.approx(0, abs=1e-5) and abs(second_kl) > 1e-4
    assert_close(trainer.ref_model(INPUT_IDS).logits, initial_logits)
    assert model.config.prompt_template == "chat"
