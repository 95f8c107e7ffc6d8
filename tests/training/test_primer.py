import json
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from relit_hf import ReLITTrainer, get_relit_model
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.problems import generate_problems
from relit_hf.rows import to_rows
from relit_hf.training import primer
from tests.distributed import run_in_two_processes
from tests.tiny import (
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_tokenizer,
    make_copy_rows,
    make_lookup_rows,
    randomize_readout,
    set_torch_seed,
)


def create_long_context_backbone(window=1024):
    return create_tiny_backbone(max_position_embeddings=window, vocab_size=1024)


@cache
def create_word_level_tokenizer():
    text = " ".join(row["context"] for row in generate_problems(200, varied=True))
    return create_tiny_tokenizer().train_new_from_iterator([f"{text} True False Unknown"], 1024, show_progress=False)


def create_untrained_model(tokenizer=None, window=1024, **options):
    backbone = create_long_context_backbone(window)
    set_torch_seed(1)
    return get_relit_model(
        backbone, create_tiny_config("deduction", **options), tokenizer=tokenizer or create_word_level_tokenizer()
    )


CHAT_ROWS = [
    {"messages": [{"role": "user", "content": row["context"]}], "answer": " ".join([row["answer"]] * 6)}
    for row in make_copy_rows(20)
]


@pytest.mark.parametrize(
    "rows", [make_lookup_rows(20, answers=("yes", "no")), make_copy_rows(20), CHAT_ROWS], ids=["labels", "text", "chat"]
)
def test_primer_changes_weights_but_not_config(rows):
    models = create_untrained_model(), create_untrained_model()
    for model, context_count in zip(models, (0, 8), strict=True):
        args = create_quick_arguments("out", primer_contexts=context_count, validation_share=0, learning_rate=1e-9)
        args.answers = "labels" if rows[0]["answer"] == "yes" else "text"
        trainer = ReLITTrainer(model, args, train_dataset=rows)
        trainer.train()
        assert trainer.state.global_step == 4
    plain_model, primed = models
    assert primed.config.to_dict() | {"training_run": None} == plain_model.config.to_dict() | {"training_run": None}
    assert primed.generation_config.to_dict() == plain_model.generation_config.to_dict()
    assert plain_model.adapter.readout.weight.abs().max() < 1e-6 < 1e-3 < primed.adapter.readout.weight.abs().max()


def test_resumed_run_skips_primer_and_matches_uninterrupted_run(caplog):
    models = create_untrained_model(), create_untrained_model()
    for model, checkpoint in zip(models, (None, "out/checkpoint-2"), strict=True):
        args = create_quick_arguments("out", primer_contexts=8, save_strategy="steps", save_steps=2)
        ReLITTrainer(model, args, train_dataset=make_lookup_rows(20)).train(checkpoint)
    assert caplog.text.count("primer of 8") == 1
    assert torch.allclose(*(model.adapter.block.mix.weight for model in models), atol=1e-6)


def test_auto_primer_requires_few_rows_untrained_adapter_and_suitable_backbone():
    def resolve_primer_size_and_epochs(model, rows):
        args = create_quick_arguments("out", primer_contexts=-1, validation_share=0)
        args = ReLITTrainer(model, args, train_dataset=rows).args
        return args.primer_contexts, args.num_train_epochs

    rows = make_lookup_rows(20)
    assert resolve_primer_size_and_epochs(create_untrained_model(), rows) == (primer.CONTEXTS, 10)
    for model in (
        create_untrained_model(create_tiny_tokenizer()),
        create_untrained_model(window=128),
        randomize_readout(create_untrained_model()),
    ):
        assert resolve_primer_size_and_epochs(model, rows) == (0, 20)
    assert resolve_primer_size_and_epochs(create_untrained_model(), [{**row, "context": ""} for row in rows]) == (0, 20)
    assert resolve_primer_size_and_epochs(create_untrained_model(), rows * 251)[0] == 0


@pytest.mark.parametrize(("settings", "primed"), [({}, True), ({"preset": "deduction"}, False), ({"width": 8}, False)])
def test_recipe_adds_primer_only_without_model_settings(monkeypatch, caplog, settings, primed):
    monkeypatch.setattr(primer, "CONTEXTS", 8)
    monkeypatch.setattr("relit_hf.autotrain.search.choose_presets", lambda *_: ["deduction"])
    for component in (create_long_context_backbone(), create_word_level_tokenizer()):
        component.save_pretrained("backbone")
    run_recipe(
        Recipe.from_settings({"backbone": "backbone", "bf16": False, **settings}),
        to_rows(make_lookup_rows(4)),
        None,
        Path("out"),
    )
    assert ("primer of 8" in caplog.text) == primed
    assert json.loads(Path("out/config.json").read_text())["answer_labels"] == ["False", "True"]


def test_primer_rejects_unsuitable_rows_trained_adapter_and_invalid_size():
    rows = [{"question": row["context"], "answer": row["answer"]} for row in make_lookup_rows(8)]
    trainer = ReLITTrainer(
        create_untrained_model(), create_quick_arguments("out", primer_contexts=4), train_dataset=rows
    )
    with pytest.raises(ValueError, match=r"In the primer.*without contexts"):
        trainer.train()
    trainer = ReLITTrainer(
        randomize_readout(create_untrained_model()),
        create_quick_arguments("out", primer_contexts=4),
        train_dataset=make_lookup_rows(8),
    )
    with pytest.raises(ValueError, match="would overwrite"):
        trainer.train()
    with pytest.raises(ValueError, match="primer_contexts must be a whole number"):
        create_quick_arguments("out", primer_contexts=0.5)


def test_distributed_training_continues_after_primer():
    for component in (create_long_context_backbone(), create_word_level_tokenizer()):
        component.save_pretrained("backbone")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, make_lookup_rows(32))))
    Path("recipe.yaml").write_text("preset: deduction\nwidth: 32\nbf16: false\nprimer_contexts: 16\nmax_steps: 3\n")
    run_in_two_processes(
        ["train", "--data", "rows.jsonl", "--backbone", "backbone", "--config", "recipe.yaml", "--output", "out"]
    )
    weights = load_file("out/model.safetensors")
    assert weights["model.adapter._extra_state"] == 4 + 3 and weights["model.adapter.readout.weight"].any()
