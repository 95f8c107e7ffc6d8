"""The text and metadata of the model card."""

import pytest
from huggingface_hub import ModelCard

from relit_hf.hub.model_card import build_model_card
from tests.tiny import create_tiny_model

SCORES = {"accuracy": 0.9, "majority": 0.5, "examples": 100, "mean_steps": 3.0}


@pytest.fixture
def saved():
    saved = create_tiny_model().build_saved_adapter()
    saved.config.evaluation = SCORES
    return saved


def test_card_escapes_markup_in_prompt_and_tags():
    template = "<script>{{ 7*7 }}</script> a | b\n---\nlicense: mit [x](y) `z` {question}"
    model = create_tiny_model(prompt_template=template)
    card = ModelCard(build_model_card(model.build_saved_adapter(), "me/x", {"tags": ["a: b\nc: d"]}))
    assert card.data.license is None and card.data.tags == ["relit", "a: b\nc: d"]
    (row,) = [line for line in card.text.splitlines() if line.startswith("| Prompt")]
    assert row.count("|") == 3 and "49" not in row and not set(row) & set("<[`{")


@pytest.mark.parametrize(("calibrated_threshold", "is_calibrated"), [(0.9, True), (0.8, False), (None, False)])
def test_card_claims_calibration_only_for_calibrated_threshold(saved, calibrated_threshold, is_calibrated):
    saved.config.halt_threshold, saved.config.calibrated_threshold = 0.9, calibrated_threshold
    card = build_model_card(saved)
    assert ("calibrated" in card) is is_calibrated
    assert ("0.900, set by hand" in card) is not is_calibrated


def test_card_reports_time_limit(saved):
    saved.config.training_run = {"rows": 10, "fingerprint": "abc", "settings": {"seed": 1}}
    assert "time limit" not in build_model_card(saved)
    saved.config.training_run["time_limit"] = {"completed_updates": 16, "planned_updates": 1340}
    assert "A time limit ended training after 16 of 1,340 planned updates" in build_model_card(saved)
    saved.config.training_run["time_limited_rows"] = 4
    assert "A time limit reduced the training rows to a sample of 4." in build_model_card(saved)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"dataset": "Colour Facts", "dataset_tags": "me/colours"}, ("Colour Facts", "me/colours")),
        ({"dataset_tags": ["me/colours", "me/other"]}, ("me/colours", "me/colours")),
        ({"dataset": "Colour Facts"}, ("Colour Facts", "custom")),
        ({}, ("custom", "custom")),
    ],
)
def test_card_uses_dataset_tag_as_dataset_type(saved, fields, expected):
    (result,) = ModelCard(build_model_card(saved, fields=fields)).data.eval_results
    assert (result.dataset_name, result.dataset_type) == expected


def test_card_follows_task_of_model_class(saved):
    saved.architecture = "ReLITForSequenceClassification"
    card = ModelCard(build_model_card(saved, "me/x"))
    assert card.data.pipeline_tag == card.data.eval_results[0].task_type == "text-classification"
    assert 'pipeline("text-classification", "me/x")' in card.text and "answer(" not in card.text
