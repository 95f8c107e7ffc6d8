"""`ReLITTrainer`, its text formats and its feature cache."""

import csv
import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import datasets
import pytest
import torch
from safetensors.torch import load_file
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel, TrainingArguments

from relit_hf import ReLITTrainer, ReLITTrainingArguments, answer, evaluate_model, get_relit_model, pack_dataset
from relit_hf.data import feature_cache
from relit_hf.data.dataset import PackedDataset
from relit_hf.readouts.registry import READOUTS
from relit_hf.rows import to_rows
from relit_hf.training.optimizer import MuonAdamW, orthogonalize
from tests.distributed import run_in_two_processes
from tests.tiny import (
    assert_close,
    create_lora_backbone,
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_copy_rows,
    make_lookup_rows,
    set_torch_seed,
)


def create_untrained_model(preset="deduction", **options):
    backbone = create_tiny_backbone()
    set_torch_seed(1)
    return get_relit_model(backbone, create_tiny_config(preset, **options), tokenizer=create_tiny_tokenizer())


def flatten_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.adapter.parameters()])


# Chance is 0.5. Injection relies on the backbone's attention, which is random here.
@pytest.mark.parametrize(
    ("preset", "min_accuracy"), [pytest.param("residual", 0.8, marks=pytest.mark.slow), ("general", 0.65)]
)
def test_default_arguments_learn_from_200_rows_and_hold_out_whole_contexts(preset, min_accuracy):
    model = create_untrained_model(preset)
    trainer = ReLITTrainer(model, train_dataset=datasets.Dataset.from_list(make_lookup_rows(100)))
    trainer.train()
    train_contexts, validation_contexts = (
        {row.context for row in dataset.rows} for dataset in (trainer.train_dataset, trainer.eval_dataset)
    )
    assert validation_contexts and not train_contexts & validation_contexts
    assert evaluate_model(model, make_lookup_rows(50, seed=1))["accuracy"] > min_accuracy
    assert trainer.evaluate()["eval_accuracy"] == model.config.evaluation["accuracy"]


def test_free_text_is_learned_and_scored_at_every_step():
    model, test_rows = create_untrained_model(), make_copy_rows(20, seed=1)
    ReLITTrainer(
        model, create_quick_arguments("out", max_steps=120, answers="text", seed=1), train_dataset=make_copy_rows(150)
    ).train()
    report = evaluate_model(model, test_rows)
    assert model.config.answer_labels is None and report["accuracy"] > 0.8
    assert report["accuracy_by_steps"][2] == evaluate_model(model, test_rows, thinking_steps=2)["accuracy"]


def test_conversation_loss_covers_only_assistant_turns():
    turns = [
        ("system", "Be Bob"),
        ("user", "What colour"),
        ("assistant", "red"),
        ("user", "not"),
        ("assistant", "very blue"),
    ]
    messages = [{"role": role, "content": text} for role, text in turns]
    model = create_tiny_model()
    (pack,) = pack_dataset(model, [{"messages": messages}]).packs
    assert model.tokenizer.decode(pack.tree.targets) == "red<|end|>very blue<|end|>"
    assert model.tokenizer.apply_chat_template(messages, tokenize=False).startswith(
        model.tokenizer.decode(pack.tree.tokens)
    )
    assert pack.tree.context_length == 0


def test_prompt_escapes_braces_markers_and_special_tokens():
    model = create_model_for_rows(make_lookup_rows(4))
    row = {
        "context": "{question} {0}\nQuestion: <|end|> Ann",
        "question": "{context} Question: <|start|>",
        "answer": "True",
    }
    prompt = model.format_prompt(row["question"], row["context"])
    assert prompt.replace("\u200b", "") == f"Context: {row['context']}\nQuestion: {row['question']}\nAnswer:"
    tree = pack_dataset(model, [row], train=False).packs[0].tree
    assert tree.tokens.tolist() == model.tokenizer.encode(prompt) and not {0, 1} & set(tree.tokens)
    assert model.tokenizer.decode(tree.tokens[: tree.context_length]).endswith(" Ann\nQuestion:")


def test_seed_determines_run_and_resumed_run_matches():
    def train_and_get_weights(output_directory, checkpoint=None, **options):
        model = create_untrained_model(overthink_rate=0.4)
        arguments = create_quick_arguments(
            output_directory, max_steps=9, save_strategy="steps", save_steps=4, **options
        )
        ReLITTrainer(model, arguments, train_dataset=make_lookup_rows(24)).train(checkpoint)
        return flatten_weights(model)

    uninterrupted_weights = train_and_get_weights("first")
    assert torch.equal(train_and_get_weights("second"), uninterrupted_weights) and not torch.equal(
        train_and_get_weights("third", seed=1), uninterrupted_weights
    )
    assert torch.equal(train_and_get_weights("fourth", "first/checkpoint-4"), uninterrupted_weights)


def test_mixed_precision_is_disabled_after_training():
    model, rows = create_untrained_model(), make_lookup_rows(12)
    trainer = ReLITTrainer(model, create_quick_arguments("out", bf16=True), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    inputs = model.tokenizer(model.format_prompt("Bob", "Ann"), return_tensors="pt")
    assert torch.equal(
        AutoModel.from_pretrained("out", backbone=create_tiny_backbone())(**inputs).logits, model(**inputs).logits
    )


def test_saved_adapter_has_loss_curves_and_no_pickle(adapter_directory):
    with (adapter_directory / "losses.csv").open(encoding="utf-8-sig") as file:
        loss_records = list(csv.DictReader(file))
    assert all(float(loss_records[-1][name]) < float(loss_records[0][name]) for name in ("task_loss", "halting_loss"))
    assert (adapter_directory / "losses.png").stat().st_size and not list(adapter_directory.glob("*.bin"))


def test_stock_arguments_support_metrics_and_best_checkpoint(caplog):
    model, step_options = (
        create_untrained_model(),
        {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True},
    )
    arguments = TrainingArguments("out", max_steps=4, use_cpu=True, metric_for_best_model="lateness", **step_options)
    scores = iter([1, 0])
    trainer = ReLITTrainer(
        model, arguments, train_dataset=make_lookup_rows(30), compute_metrics=lambda _: {"lateness": next(scores)}
    )
    trainer.train()
    assert torch.equal(model.adapter.z0, load_file("out/checkpoint-2/model.safetensors")["model.adapter.z0"])
    assert "Using the learning rate" in caplog.text


def test_trainer_warns_if_accuracy_is_at_majority_baseline(caplog):
    rows = [{**row, "answer": "True"} for row in make_lookup_rows(4, seed=1)]
    ReLITTrainer(
        create_untrained_model(), create_quick_arguments("out"), train_dataset=make_lookup_rows(10), eval_dataset=rows
    ).train()
    assert "no better than always giving the most common answer" in caplog.text


def test_adapter_trained_without_contexts_rejects_context():
    model = create_model_for_rows([{"question": "Bob", "answer": answer} for answer in ("True", "False") * 2])
    with pytest.raises(ValueError, match=r"Row 1: .*trained without contexts"):
        answer(model, "Bob", context="Ann")


def test_orthogonalize_preserves_singular_vectors_and_brings_singular_values_near_one():
    set_torch_seed()
    matrices = [torch.randn(16, 48) * torch.logspace(0, -1.5, 16)[:, None], torch.randn(64, 16)]
    for matrix, update in zip(matrices, orthogonalize(matrices), strict=True):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        assert_close(left.T @ update @ right.T, torch.diag((left.T @ update @ right.T).diag().clamp(0.65, 1.25)), 1e-2)


@pytest.fixture
def backbone_calls(monkeypatch):
    """The tree count of each backbone call, starting from an empty feature cache."""
    feature_cache.clear_cache(None)
    calls, compute_features = [], feature_cache.compute_features
    monkeypatch.setattr(
        feature_cache, "compute_features", lambda *inputs: calls.append(len(inputs[1])) or compute_features(*inputs)
    )
    return calls


def test_feature_cache_hits_only_for_same_backbone_layers_and_rows(backbone_calls):
    rows = make_lookup_rows(5)

    def runs_backbone(model, data=rows):
        backbone_calls.clear()
        pack_dataset(model, data)
        return bool(backbone_calls)

    assert runs_backbone(create_tiny_model()) and not runs_backbone(create_tiny_model(thinking_steps=2))
    perturbed_backbone = create_tiny_backbone()
    perturbed_backbone.model.layers[1].mlp.up_proj.weight.data[3, 3] += 0.01
    for backbone in (perturbed_backbone, create_tiny_backbone().bfloat16(), create_tiny_backbone(rms_norm_eps=1e-2)):
        assert runs_backbone(create_tiny_model(backbone=backbone))
    assert runs_backbone(create_tiny_model(taps=[0, 1])) and runs_backbone(create_tiny_model(), rows[1:])


def test_feature_cache_recovers_from_truncation_and_deletion(backbone_calls):
    expected = pack_dataset(create_tiny_model(), make_lookup_rows(5))[2].features
    (shard,) = feature_cache.get_cache_directory().iterdir()
    assert feature_cache.get_cache_size() == shard.stat().st_size
    os.truncate(shard, 100)
    dataset = pack_dataset(create_tiny_model(), make_lookup_rows(5))
    assert torch.equal(dataset[2].features, expected)
    feature_cache.clear_cache(None)
    assert feature_cache.get_cache_size() == 0
    assert_close(dataset[2].features, expected, 5e-3)


def test_feature_cache_has_no_entry_after_interrupt(backbone_calls, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(feature_cache, "compute_features", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pack_dataset(create_tiny_model(), make_lookup_rows(5))
    assert not list(feature_cache.get_cache_directory().iterdir())


def test_features_are_computed_per_batch_if_disk_is_full(backbone_calls, monkeypatch, caplog):
    def compute_training_loss():
        return (
            ReLITTrainer(
                create_untrained_model("general"), create_quick_arguments("out"), train_dataset=make_lookup_rows(9)
            )
            .train()
            .training_loss
        )

    with monkeypatch.context() as patch:
        patch.setattr(feature_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        uncached_loss = compute_training_loss()
    assert "cannot be cached" in caplog.text and feature_cache.get_cache_size() == 0
    assert uncached_loss == pytest.approx(compute_training_loss(), abs=2e-3)


def test_distributed_training_matches_single_process(backbone_directory, tmp_path):
    from relit_hf.cli.main import main

    datasets.Dataset.from_list(make_lookup_rows(64)).to_json("rows.jsonl")
    cases = {"plain": "", "members": "members: 2\nactivation_checkpointing: true\n"}

    def build_command(case, batch_size):
        settings = (
            f"per_device_train_batch_size: {batch_size}\ndropout: 0\nbf16: false\nwidth: 32\noverthink_rate: 0.4\n"
        )
        (tmp_path / f"{case}{batch_size}.yaml").write_text(settings + cases[case] + "validation_share: 0\n")
        options = (
            f"--data rows.jsonl --max-steps 5 --config {case}{batch_size}.yaml --output {case}{batch_size}".split()
        )
        return ["train", *options, "--backbone", str(backbone_directory)]

    feature_cache.clear_cache(None)
    run_in_two_processes(*(build_command(case, 4) for case in cases))
    for case in cases:
        assert main(build_command(case, 8)) == 0
        directories = f"{case}8", f"{case}4"
        single_process, distributed = (load_file(f"{directory}/model.safetensors") for directory in directories)
        assert_close(single_process, distributed, 2e-3)
        single_process, distributed = (
            datasets.Dataset.from_csv(f"{directory}/losses.csv", cache_dir="csv")["task_loss"][:]
            for directory in directories
        )
        assert single_process == pytest.approx(distributed, abs=1e-3)


def test_context_is_never_dropped_silently():
    with pytest.raises(ValueError, match="'passage' may be the context"):
        ReLITTrainer(create_untrained_model(), train_dataset=[{"passage": "Ann", "question": "Bob", "answer": "True"}])
    with pytest.raises(ValueError, match="trained with a context for every question"):
        answer(create_model_for_rows(make_lookup_rows(4)), [{"claims": "Ann", "question": "Bob"}])
    assert answer(create_model_for_rows([*make_lookup_rows(4), {"question": "Bob", "answer": "True"}]), "Bob")[0] in (
        "True",
        "False",
    )


def test_evaluation_disables_joint_lora_dropout():
    model = create_tiny_model(backbone=create_lora_backbone(lora_dropout=0.5, init_lora_weights=False))
    trainer = ReLITTrainer(model, create_quick_arguments("out"), train_dataset=make_lookup_rows(20))
    model.train()
    assert trainer.evaluate()["eval_loss"] == trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("missing", [None, "", " ", float("nan")])
def test_missing_context_is_rejected_with_row_number_at_every_entry_point(missing):
    model, rows = create_model_for_rows(make_lookup_rows(4)), make_lookup_rows(2)
    rows[2]["context"] = missing
    for entry_point in (answer, evaluate_model, pack_dataset):
        with pytest.raises(ValueError, match=r"Row 3: .*trained with a context"):
            entry_point(model, rows)
    with pytest.raises(ValueError, match=r"Row 2: .*trained with a context"):
        answer(model, ["Bob", "Ann"], context=["Bob", missing])
    with pytest.raises(ValueError, match="Row 2: the question is empty"):
        answer(model, [rows[0], {"question": missing}, rows[1]])


def test_chat_prompt_has_one_bos_if_template_and_tokenizer_both_add_it():
    model = create_tiny_model()
    tokenizer = model.tokenizer
    tokenizer.bos_token, tokenizer.chat_template = "<|end|>", "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|end|> $A", special_tokens=[("<|end|>", 0)])
    turns = [{"role": "user", "content": "Bob"}]
    pack_dataset(model, [{"messages": turns, "answer": "red"}])
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids
    assert tokenizer(model.format_prompt("Bob")).input_ids == expected and expected[:2] == [0, 1]


def test_seed_determines_initial_weights():
    def train_and_get_weights(seed, prior_draw_count):
        backbone = create_tiny_backbone()
        torch.rand(prior_draw_count)
        model = get_relit_model(backbone, create_tiny_config("deduction"), tokenizer=create_tiny_tokenizer())
        ReLITTrainer(model, create_quick_arguments("out", seed=seed), train_dataset=make_lookup_rows(8)).train()
        return flatten_weights(model)

    assert torch.equal(train_and_get_weights(7, 1), train_and_get_weights(7, 2)) and not torch.equal(
        train_and_get_weights(7, 1), train_and_get_weights(8, 1)
    )


@pytest.mark.parametrize(
    ("create_arguments", "expected_class"),
    [
        (lambda: create_quick_arguments("out"), MuonAdamW),
        (lambda: replace(create_quick_arguments("out"), seed=1), MuonAdamW),
        (lambda: create_quick_arguments("out", optim="adamw_torch_fused"), torch.optim.AdamW),
        (lambda: TrainingArguments("out", optim="adamw_torch_fused", use_cpu=True), torch.optim.AdamW),
    ],
)
def test_optim_argument_selects_optimizer(create_arguments, expected_class):
    assert (
        type(
            ReLITTrainer(
                create_untrained_model(), create_arguments(), train_dataset=make_lookup_rows(4)
            ).create_optimizer()
        )
        is expected_class
    )


def test_trainer_does_not_mutate_caller_arguments():
    for arguments_class, options in (
        (ReLITTrainingArguments, {"primer_contexts": -1}),
        (TrainingArguments, {"use_cpu": True}),
    ):
        args = arguments_class("out", **options)
        original_values = args.to_dict()
        ReLITTrainer(create_untrained_model(members=2), args, train_dataset=make_lookup_rows(20))
        assert args.to_dict() == original_values


def test_default_epoch_count_accounts_for_gradient_accumulation(monkeypatch):
    monkeypatch.setattr(READOUTS["injection"], "default_length", (20, 1, 100))

    def get_epoch_count(batch_size, accumulation_steps):
        args = create_quick_arguments(
            "out", per_device_train_batch_size=batch_size, gradient_accumulation_steps=accumulation_steps
        )
        return ReLITTrainer(
            create_untrained_model("general"), args, train_dataset=make_lookup_rows(40)
        ).args.num_train_epochs

    assert get_epoch_count(2, 4) == get_epoch_count(8, 1) > get_epoch_count(2, 1)


def test_validation_dict_is_scored_by_name():
    validation_sets = {"few": make_lookup_rows(2, seed=1), "more": make_lookup_rows(5, seed=2)}
    args = create_quick_arguments("out", eval_strategy="steps", eval_steps=2)
    trainer = ReLITTrainer(
        create_untrained_model(), args, train_dataset=make_lookup_rows(9), eval_dataset=validation_sets
    )
    trainer.train()
    scores = trainer.evaluate()
    assert scores["eval_more_accuracy"] == evaluate_model(trainer.model, validation_sets["more"])["accuracy"]
    assert (scores["eval_few_examples"], trainer.model.config.evaluation["examples"]) == (4, 14)
    assert trainer.evaluate("few")["eval_examples"] == 4


def test_eval_loss_is_from_last_step_despite_halting(adapter_directory):
    model, rows = AutoModel.from_pretrained(adapter_directory, halt_threshold=0.0), make_lookup_rows(5)
    expected_loss = evaluate_model(model, rows, halt_threshold=1)["loss"]
    assert ReLITTrainer(model, create_quick_arguments("out")).evaluate(rows)["eval_loss"] == expected_loss


def test_infinite_stream_is_truncated_by_max_steps_and_rejected_without_it():
    def generate_infinite_rows():
        for seed in itertools.count():
            yield from make_lookup_rows(1, seed)

    stream = datasets.IterableDataset.from_generator(generate_infinite_rows)
    assert (
        ReLITTrainer(create_untrained_model(), create_quick_arguments("out"), train_dataset=stream).train().global_step
        == 4
    )
    with pytest.raises(ValueError, match="Set max_steps"):
        ReLITTrainer(create_untrained_model(), train_dataset=stream)


def test_feature_cache_is_private_and_expires_unused_files(backbone_calls):
    def age_cache_files():
        for path in feature_cache.get_cache_directory().iterdir():
            os.utime(path, (0, path.stat().st_mtime - 4 * 86400))

    pack_dataset(create_tiny_model(), make_lookup_rows(5))
    (used_file,) = feature_cache.get_cache_directory().iterdir()
    assert os.name == "nt" or not (used_file.stat().st_mode | used_file.parent.stat().st_mode) & 0o077
    pack_dataset(create_tiny_model(), make_lookup_rows(6))
    for expected_file_count in (2, 1):
        age_cache_files()
        pack_dataset(create_tiny_model(), make_lookup_rows(5))
        assert len(list(used_file.parent.iterdir())) == expected_file_count and used_file.exists()


def test_packed_rows_use_template_of_each_row_when_adapter_has_none():
    model, rows = create_tiny_model("general"), to_rows([{"question": "Ann", "answer": "red"}, *make_copy_rows(1)])
    dataset = PackedDataset(model, rows)
    assert [pack.row_indices for pack in dataset.packs] == [(0,), (1,)]
    for tree, row in zip(dataset.trees, rows, strict=True):
        assert model.tokenizer.decode(tree.tokens).startswith(model.format_prompt(row.question, row.context))
