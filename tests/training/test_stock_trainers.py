"""A LoRA script with `get_relit_model` in place of `get_peft_model`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModel,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    Trainer,
    TrainingArguments,
)

from relit_hf import ReLITCollator, answer, calibrate_halting, get_relit_model, pack_dataset
from tests.tiny import (
    assert_close,
    create_lora_backbone,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_lookup_rows,
    make_random_ids,
    set_torch_seed,
)

TEXTS = [f"{row['context']} {row['question']}" for row in make_lookup_rows(8)]
with_both_readouts = pytest.mark.parametrize("preset", ["general", "residual"])


def create_trainer(model, output_directory="out", **options):
    tokenizer = create_tiny_tokenizer()
    tokenizer.padding_side = "right"
    rows = [tokenizer(text) for text in TEXTS]
    settings = {"max_steps": 6, "learning_rate": 3e-3, "per_device_train_batch_size": 4, "save_strategy": "no"}
    arguments = TrainingArguments(output_directory, use_cpu=True, disable_tqdm=True, **{**settings, **options})
    return Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows, rows)


def flatten_trainable_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize(
    ("preset", "dtype", "options"),
    [
        ("general", torch.float32, {}),
        ("general", torch.bfloat16, {}),
        ("general", torch.float32, {"bf16": True}),
        ("residual", torch.bfloat16, {}),
        ("deduction", torch.float16, {}),
        ("paper", torch.float32, {"bf16": True}),
    ],
)
def test_loss_decreases_and_adapter_stays_in_float32(preset, dtype, options):
    model = get_relit_model(create_tiny_backbone().to(dtype), create_tiny_config(preset))
    trainer = create_trainer(model, max_steps=12, **options)
    initial_loss, initial_adapter = trainer.evaluate()["eval_loss"], copy.deepcopy(model.adapter)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < initial_loss - 0.05
    if preset != "general":  # injection has no halting head
        assert not torch.equal(model.adapter.halt[0].weight, initial_adapter.halt[0].weight)
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}


@pytest.mark.parametrize(("preset", "config_options"), [("general", {}), ("residual", {"overthink_rate": 0.5})])
def test_gradient_accumulation_matches_full_batch(preset, config_options):
    results = []
    for batch_size in (4, 2):
        model = create_tiny_model(preset, dropout=0.0, **config_options)
        options = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 4 // batch_size}
        create_trainer(model, optim="sgd", learning_rate=0.05, **options).train()
        results.append(flatten_trainable_weights(model))
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("create_backbone", [create_tiny_backbone, create_lora_backbone])
@pytest.mark.parametrize("preset", ["general", "deduction"])
def test_activation_checkpointing_recomputes_with_same_result(preset, create_backbone):
    results, calls = [], []
    for checkpointing in (False, True):
        model = create_tiny_model(preset, create_backbone())
        calls.append([])
        # Injection recomputes the frozen layers between its steps.
        recomputed_module = model.get_base_model().model.layers[-1].mlp if preset == "general" else model.adapter.block
        recomputed_module.register_forward_pre_hook(lambda *_: calls[-1].append(1))
        create_trainer(model, max_steps=2, activation_checkpointing=checkpointing).train()
        results.append(flatten_trainable_weights(model))
    assert_close(*results, 1e-5)
    assert len(calls[1]) > len(calls[0])


@pytest.mark.parametrize("create_backbone", [create_tiny_backbone, create_lora_backbone])
@with_both_readouts
def test_resumed_run_matches_uninterrupted_run(preset, create_backbone):
    uninterrupted_model, resumed_model = (
        create_tiny_model(preset, create_backbone()),
        create_tiny_model(preset, create_backbone()),
    )
    create_trainer(uninterrupted_model, save_strategy="steps", save_steps=3).train()
    create_trainer(resumed_model, "again").train("out/checkpoint-3")
    assert torch.equal(flatten_trainable_weights(uninterrupted_model), flatten_trainable_weights(resumed_model))


@with_both_readouts
def test_best_checkpoint_is_restored(preset):
    model = create_tiny_model(preset)
    schedule_options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    trainer = create_trainer(model, load_best_model_at_end=True, greater_is_better=True, **schedule_options)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")
    assert torch.equal(model.adapter.z0, load_file("out/checkpoint-2/model.safetensors")["model.adapter.z0"])


@with_both_readouts
def test_flattened_rows_do_not_attend_to_each_other(preset):
    model, rows = create_tiny_model(preset), [make_random_ids(1, 9)[0], make_random_ids(1, 5, seed=1)[0]]
    batch = DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])
    assert_close(model(**batch).logits[0], torch.cat([model(row[None]).logits[0] for row in rows]))


@pytest.mark.slow
def test_adamw_learns_task_from_packed_rows():
    set_torch_seed()
    model = get_relit_model(create_tiny_backbone(), create_tiny_config("deduction"), tokenizer=create_tiny_tokenizer())
    rows, test_rows = pack_dataset(model, make_lookup_rows(200)), make_lookup_rows(30, seed=1)
    arguments = TrainingArguments("out", max_steps=300, learning_rate=3e-3, save_strategy="no", use_cpu=True)
    Trainer(model, arguments, ReLITCollator(model), rows).train()
    assert sum(text == row["answer"] for text, row in zip(answer(model, test_rows), test_rows, strict=True)) >= 48


@pytest.mark.parametrize("preset", ["general", "deduction"])
def test_joint_lora_is_trained_saved_separately_and_reloaded(preset):
    model, input_ids, shared_backbone = (
        create_tiny_model(preset, create_lora_backbone()),
        make_random_ids(1, 6),
        create_tiny_backbone(),
    )
    create_trainer(model).train()
    model.eval().save_pretrained("saved")
    assert not any("lora" in name for name in load_file("saved/model.safetensors"))
    assert load_file("saved/lora/adapter_model.safetensors")[
        "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"
    ].any()
    assert_close(
        AutoModel.from_pretrained("saved", backbone=shared_backbone)(input_ids).logits, model(input_ids).logits
    )
    with model.disable_adapter():
        assert_close(model(input_ids).logits, shared_backbone(input_ids).logits)


def test_feature_cache_is_not_used_with_joint_lora():
    model = create_tiny_model("general", create_lora_backbone())
    rows = pack_dataset(model, make_lookup_rows(6))
    assert rows.store is None
    model.train()(**ReLITCollator(model)([rows[0], rows[1]])).loss.backward()
    assert any(weight.grad.any() for name, weight in model.named_parameters() if "layers.0.mlp.up_proj.lora_B" in name)


@with_both_readouts
def test_lm_eval_scores_and_generates(preset):
    harness_module = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    model = create_tiny_model(preset)
    harness = harness_module.HFLM(model, tokenizer=model.tokenizer, batch_size=2)
    ((score, _),) = harness.loglikelihood([Instance("loglikelihood", {}, ("Bob is", " red"), 0)])
    input_ids = model.tokenizer("Bob is red", return_tensors="pt").input_ids
    assert score == pytest.approx(model(input_ids).logits[0, -2].log_softmax(-1)[input_ids[0, -1]].item(), abs=1e-3)
    (text,) = harness.generate_until([Instance("generate_until", {}, ("Bob is", {"until": [], "max_gen_toks": 3}), 0)])
    assert text == model.tokenizer.decode(model.generate(input_ids[:, :-1], max_new_tokens=3)[0, -3:])


@with_both_readouts
def test_trainer_label_smoothing_scores_next_token(preset):
    plain_loss, smoothed_loss = (
        create_trainer(create_tiny_model(preset), label_smoothing_factor=factor).evaluate()["eval_loss"]
        for factor in (0, 1e-6)
    )
    assert smoothed_loss == pytest.approx(plain_loss, abs=1e-3)


def test_trainer_saves_its_processing_class():
    model, tokenizer = create_tiny_model(), create_tiny_tokenizer()
    tokenizer.chat_template = "mine"
    Trainer(model, TrainingArguments("out", use_cpu=True), processing_class=tokenizer).save_model()
    assert AutoModel.from_pretrained("out", backbone=create_tiny_backbone()).tokenizer.chat_template == "mine"


def test_validation_scores_are_reset_by_training_and_by_wrapping(adapter_directory):
    model = AutoModel.from_pretrained(adapter_directory)
    new_config = get_relit_model(create_tiny_backbone(), model.config).config
    assert model.config.evaluation and (new_config.evaluation, new_config.answer_labels) == (None, None)
    model.train()(**ReLITCollator(model)([pack_dataset(model, make_lookup_rows(2))[0]])).loss.backward()
    assert model.config.evaluation is None


def test_packing_validation_rows_keeps_answer_vocabulary():
    model = get_relit_model(create_tiny_backbone(), create_tiny_config("deduction"), tokenizer=create_tiny_tokenizer())
    pack_dataset(model, [{"question": "?", "answer": text} for text in ("red", "very blue")])
    expected_ids = list(model.config.answer_token_ids)
    pack_dataset(model, [{"question": "?", "answer": text} for text in ("pink", "green")])
    assert model.config.answer_token_ids == expected_ids
    with pytest.raises(ValueError, match="cannot score 'pink'"):
        answer(model, "?", choices=["red", "pink"])


@with_both_readouts
def test_lora_added_after_wrapping_is_rejected(preset):
    lora, inner_model, outer_model = (
        LoraConfig(target_modules=["q_proj"]),
        create_tiny_model(preset),
        create_tiny_model(preset),
    )
    get_peft_model(inner_model.backbone, lora)
    with pytest.raises(ValueError, match="A LoRA was put into"):
        inner_model(make_random_ids(1, 4))
    with pytest.raises(ValueError, match="Apply LoRA first"):
        get_peft_model(outer_model, lora)(make_random_ids(1, 4))


def test_training_forward_pass_changes_no_state_before_backward(adapter_directory):
    model = AutoModel.from_pretrained(adapter_directory).train()
    initial_config, updates = model.config.to_dict(), model.adapter.updates
    output = model(**ReLITCollator(model)([pack_dataset(model, make_lookup_rows(2))[0]]), thinking_steps=7)
    assert (model.config.to_dict(), model.adapter.updates) == (initial_config, updates)
    output.loss.backward()
    assert (model.config.trained_steps, model.adapter.updates) == (7, updates + 1)


def test_training_resets_calibrated_threshold_and_keeps_user_threshold(adapter_directory):
    def get_threshold_after_training(model):
        model.save_pretrained("saved")
        model = AutoModel.from_pretrained("saved").train()
        model(**ReLITCollator(model)([pack_dataset(model, make_lookup_rows(2))[0]])).loss.backward()
        return model.config.halt_threshold

    model = AutoModel.from_pretrained(adapter_directory)
    assert calibrate_halting(model, make_lookup_rows(120, seed=3), tolerance=0.02) is not None
    assert get_threshold_after_training(model) is None
    model.config.halt_threshold = 0.77
    assert get_threshold_after_training(model) == 0.77


def test_packed_rows_require_packing_inside_model_init():
    def create_rows_and_model(packs_rows):
        model = create_tiny_model("deduction")
        return (pack_dataset(model, make_lookup_rows(8)) if packs_rows else None), model

    rows, first_model = create_rows_and_model(True)
    options = {"data_collator": ReLITCollator(first_model), "train_dataset": rows}
    options["args"] = TrainingArguments("out", max_steps=1, use_cpu=True, save_strategy="no")
    with pytest.raises(ValueError, match="model_init"):
        Trainer(model_init=lambda: create_rows_and_model(False)[1], **options).train()
    trainer = Trainer(model_init=lambda: create_rows_and_model(True)[1], **options)
    trainer.train()
    assert trainer.model.config.answer_labels == ["False", "True"]


@pytest.mark.parametrize("create_backbone", [create_tiny_backbone, create_lora_backbone])
def test_unfrozen_backbone_weight_is_rejected(create_backbone):
    model = create_tiny_model(backbone=create_backbone())
    model.get_input_embeddings().weight.requires_grad_()
    for call in (create_trainer(model).train, model.print_trainable_parameters):
        with pytest.raises(ValueError, match="embed_tokens has requires_grad"):
            call()


def test_disable_adapter_does_not_affect_joint_lora_in_other_threads():
    model, input_ids = create_tiny_model(backbone=create_lora_backbone(init_lora_weights=False)), make_random_ids(1, 6)
    expected = model(input_ids).logits
    with model.disable_adapter(), ThreadPoolExecutor(1) as executor:
        assert torch.equal(executor.submit(model, input_ids).result().logits, expected)
        assert_close(model(input_ids).logits, create_tiny_backbone()(input_ids).logits)


def test_token_without_embedding_is_rejected():
    model = create_tiny_model(backbone=create_tiny_backbone(vocab_size=len(create_tiny_tokenizer())))
    model.tokenizer.add_tokens(["Zoe"])
    with pytest.raises(ValueError, match=r"'Zoe'.*no embedding"):
        pack_dataset(model, make_lookup_rows(4, answers=("Zoe", "Bob")))
    with pytest.raises(ValueError, match="no embedding for the token id"):
        model(**model.tokenizer("Bob Zoe", return_tensors="pt"))


def test_conversations_select_chat_format_after_backward():
    model = create_tiny_model("general").train()
    messages = [{"role": "user", "content": "Bob"}, {"role": "assistant", "content": "red"}]
    transcript = model.tokenizer.apply_chat_template(messages, tokenize=False)
    for text, expected_template in ((TEXTS[0], None), (transcript, "chat")):
        input_ids = model.tokenizer(text, return_tensors="pt").input_ids
        loss = model(input_ids, labels=input_ids).loss
        assert model.config.prompt_template is None
        loss.backward()
        assert model.config.prompt_template == expected_template
