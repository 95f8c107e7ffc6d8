"""When `relit train` lets the link block read a deeper layer."""

from dataclasses import replace

import pytest
from transformers import LlamaConfig

from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.search import PresetSearch
from tests.tiny import NAMES, make_open_text_rows

ROWS = make_open_text_rows(lambda index, _: "abcd"[index % 4], 4, 12)


def select_feature_layers(rows=ROWS, validation_rows=(), settings=None, **backbone_options):
    LlamaConfig(**{"num_hidden_layers": 10, **backbone_options}).save_pretrained("backbone")
    recipe = Recipe.from_settings({"backbone": "backbone", **(settings or {})})
    trial = PresetSearch(recipe, rows, 600, validation_rows).select_next_trial([])
    assert trial.recipe.model["preset"] == "links"
    assert ("deeper layer" in trial.status_message) == ("taps" in trial.recipe.model)
    return trial.recipe.model.get("taps")


def test_deeper_layer_is_selected_for_long_sentences_only():
    assert select_feature_layers() == [0, 0.2]
    assert select_feature_layers(make_open_text_rows(lambda index, _: "ab"[index % 2], 4, 5)) is None


@pytest.mark.parametrize("settings", [{"preset": "links"}, {"max_steps": 900}], ids=str)
def test_explicit_settings_keep_embeddings(settings):
    assert select_feature_layers(settings=settings) is None


def test_deeper_layer_needs_backbone_that_accepts_every_row():
    assert select_feature_layers(validation_rows=[replace(ROWS[0], context=ROWS[0].context * 10)]) is None
    assert select_feature_layers(max_position_embeddings=256) is None
    assert select_feature_layers(num_hidden_layers=2) is None


def test_names_that_reveal_answers_keep_embeddings():
    names = dict(zip("abcd", NAMES, strict=True))
    rows = [
        replace(row, context=f"{names[row.answer]} {row.context}", question=f"Is {names[row.answer]} here?")
        for row in ROWS
    ]
    assert select_feature_layers(rows) is None
