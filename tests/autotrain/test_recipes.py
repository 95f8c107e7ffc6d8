import json
import random
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from relit_hf import ReLITTrainer, answer
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.rows import to_rows
from tests.tiny import COLORS, NAMES, create_tiny_backbone, create_tiny_tokenizer, make_lookup_rows


@pytest.mark.slow
def test_run_keeps_best_alternative_when_sentence_order_matters(backbone_directory, capsys, monkeypatch):
    def shorten_training(trainer: ReLITTrainer):
        trainer.args.num_train_epochs = 3

    monkeypatch.setattr("relit_hf.autotrain.search.may_suit_links", lambda *_: False)
    rng, rows = random.Random(0), []
    for _ in range(200):
        colors = rng.sample(COLORS, 3)
        context = " ".join(f"{rng.choice(NAMES)} is {color}." for color in colors)
        rows.append({"context": context, "question": "What colour?", "answer": colors[-1]})
    recipe = Recipe.from_settings({"backbone": str(backbone_directory), "bf16": False})
    recipe, trainer = run_recipe(recipe, to_rows(rows), None, Path("out"), validate_trainer=shorten_training)
    accuracies = [float(match) for match in re.findall(r"Validation: ([\d.]+)%", capsys.readouterr().err)]
    trials = [("deduction", None), ("deduction", True), ("general", None)]
    assert len(accuracies) == 3 and max(accuracies[:2]) < 75
    assert (recipe.model["preset"], recipe.training.get("swap_words")) == trials[accuracies.index(max(accuracies))]
    assert json.loads(Path("out/config.json").read_text())["evaluation"] == trainer.model.config.evaluation
    assert trainer.model.config.evaluation["accuracy"] == pytest.approx(max(accuracies) / 100, abs=1e-3)


def test_recipe_fine_tunes_saved_adapter(adapter_directory):
    rows = make_lookup_rows(20, seed=5)
    settings = {"start_from": str(adapter_directory), "max_steps": 1, "learning_rate": 1e-6, "bf16": False}
    run_recipe(Recipe.from_settings({**settings, "halt_threshold": 1}), to_rows(rows), None, Path("out"))
    assert json.loads(Path("out/config.json").read_text())["halt_threshold"] == 1
    assert answer(AutoModel.from_pretrained("out"), rows) == answer(AutoModel.from_pretrained(adapter_directory), rows)
    with pytest.raises(ValueError, match="takes backbone from its adapter"):
        Recipe.from_settings({**settings, "backbone": "other/one"})


def test_bfloat16_backbone_trains_in_bfloat16_and_loads_in_float32():
    create_tiny_backbone().bfloat16().save_pretrained("backbone")
    create_tiny_tokenizer().save_pretrained("backbone")
    recipe = Recipe.from_settings({"backbone": "backbone", "bf16": True, "max_steps": 1})
    _, trainer = run_recipe(recipe, to_rows(make_lookup_rows(8)), None, Path("out"))
    assert trainer.model.backbone.dtype == torch.bfloat16
    expected_dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    assert json.loads(Path("out/config.json").read_text())["dtype"] == expected_dtype
