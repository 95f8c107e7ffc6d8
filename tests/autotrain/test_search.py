"""Which trial `relit train` selects after each result, and how it runs them."""

import json
import math
from pathlib import Path

import pytest
from transformers import TrainerCallback

from relit_hf import ReLITTrainer
from relit_hf.autotrain import run, search
from relit_hf.autotrain.pretrained_start import Fit
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.run import run_recipe
from relit_hf.autotrain.search import PresetSearch, TrialResult, get_best_result, is_good_enough
from relit_hf.problems import generate_chains, generate_problems
from relit_hf.rows import to_rows
from tests.tiny import make_lookup_rows

CHAINS, RULES = to_rows(generate_chains(300)), to_rows(generate_problems(150))


@pytest.fixture(autouse=True)
def unsuitable_pretrained_adapter(monkeypatch):
    monkeypatch.setattr(search, "assess_pretrained_adapter", lambda *_: Fit.NONE)


def list_trials(rows, accuracies, settings=None, seconds=10, training_loss=0.5):
    """Describe the trials that these validation accuracies lead to. The search must end after the last."""
    recipe = Recipe.from_settings(settings or {})
    preset_search, history, descriptions = PresetSearch(recipe, rows, recipe.seconds), [], []
    for accuracy in accuracies:
        trial = preset_search.select_next_trial(history)
        assert trial == preset_search.select_next_trial(history)
        assert 0 < trial.seconds <= recipe.seconds - seconds * len(history)
        scores = {"accuracy": accuracy, "majority": 0.5, "examples": 500, "loss": 0.6}
        history.append(TrialResult(trial, scores, training_loss, seconds))
        values = {"preset": "pretrained"} | trial.recipe.model | trial.recipe.training
        options = [name for name in ("sentence_order", "seed", "swap_words", "primer_contexts") if name in values]
        options += ["continued"] if trial.stage == search.Stage.CONTINUATION else []
        descriptions.append(" ".join([values["preset"], *options, str(values.get("max_steps", ""))]).strip())
    assert preset_search.select_next_trial(history) is None
    return descriptions


@pytest.mark.parametrize("settings", [{}, {"preset": "links"}], ids=str)
def test_search_ends_after_trial_that_solves_task(settings):
    assert list_trials(CHAINS, [1.0], settings) == ["links 500"]


def test_search_starts_from_pretrained_adapter_that_helps(monkeypatch):
    monkeypatch.setattr(search, "assess_pretrained_adapter", lambda *_: Fit.HELPS)
    rows = RULES[:800]
    assert list_trials(rows, [1.0]) == ["pretrained 100"]
    assert list_trials(rows, [0.98, 0.981]) == ["pretrained 100", "pretrained continued 200"]
    assert list_trials(rows, [0.92, 0.92, 0.99]) == ["pretrained 100", "pretrained continued 200", "deduction"]
    assert list_trials(rows, [0.5, 1.0]) == ["pretrained 100", "links 500"]
    assert list_trials(rows, [1.0], {"preset": "links"}) == ["links 500"]


def test_search_tries_pretrained_adapter_second_if_it_only_reads(monkeypatch):
    monkeypatch.setattr(search, "assess_pretrained_adapter", lambda *_: Fit.READS)
    rows = RULES[:800]
    assert list_trials(rows, [1.0]) == ["links 500"]
    assert list_trials(rows, [0.6, 0.9, 1.0]) == ["links 500", "pretrained 100", "pretrained continued 200"]
    assert list_trials(rows, [0.5, 0.52, 1.0]) == ["links 500", "pretrained 100", "links seed 500"]


def test_search_trains_deduction_when_links_stay_at_chance():
    assert list_trials(RULES, [0.5, 0.5, 0.55, 0.95])[3:] == ["deduction primer_contexts"]


def test_search_skips_trials_for_short_run_and_final_run_without_time():
    assert list_trials(RULES, [0.5], {"max_steps": 3}) == ["deduction 3"]
    assert list_trials(RULES, [0.95], {"learning_rate": 1e-3}, seconds=600) == ["links 500"]


def test_search_skips_links_if_epochs_give_too_few_updates():
    assert list_trials(CHAINS, [0.7, 0.8], {"num_train_epochs": 3}) == ["inference", "general"]
    assert list_trials(CHAINS, [1.0, 1.0], {"num_train_epochs": 12}) == ["links 500", "links"]


def test_search_adds_pointer_to_links_for_free_text():
    rows = to_rows([{"context": "A is B.", "question": "So?", "answer": f"number {index}"} for index in range(100)])
    trial = PresetSearch(Recipe.from_settings({"preset": "links", "max_steps": 9}), rows, math.inf).select_next_trial(
        []
    )
    assert trial.recipe.model["pointer"]


def test_search_continues_until_validation_stops_improving():
    assert list_trials(RULES, [0.95, 0.98, 0.981]) == ["links 500", "links continued 1000", "links continued 2000"]


@pytest.mark.parametrize(("accuracy", "training_loss"), [(0.51, 0.69), (0.7, 0.01)], ids=["chance", "overfitted"])
def test_search_reseeds_failed_trial(accuracy, training_loss):
    assert list_trials(CHAINS, [accuracy, 1.0], training_loss=training_loss) == ["links 500", "links seed 500"]


def test_search_on_slow_machine_completes_fewer_link_trials():
    assert list_trials(CHAINS, [0.51, 0.51, 0.95], seconds=100) == [
        "links 500",
        "links sentence_order 500",
        "inference",
    ]
    assert list_trials(CHAINS, [0.51, 0.95], seconds=200) == ["links 500", "inference"]


def test_search_keeps_sentence_order_only_beyond_margin():
    expected = ["links sentence_order 500", "links sentence_order continued 4000"]
    assert list_trials(RULES, [0.6, 0.7, 1.0])[1:] == expected
    assert list_trials(RULES, [0.7, 0.71, 0.55, 1.0])[2:] == ["deduction 500", "links continued 4000"]


def test_search_trains_deduction_unless_links_lead_by_margin():
    expected = ["deduction primer_contexts", "deduction swap_words primer_contexts", "general"]
    assert list_trials(RULES, [0.8, 0.8, 0.75, 0.85, 0.86, 0.6])[3:] == expected
    assert list_trials(RULES, [0.8, 0.8, 0.75, 0.95])[3:] == expected[:1]


def test_search_compares_links_with_full_run_on_open_text():
    assert list_trials(CHAINS, [0.7, 0.7, 0.8, 0.8])[2:] == ["inference", "general"]
    assert list_trials(CHAINS, [0.7, 0.7, 0.95])[2:] == ["inference"]
    assert list_trials(CHAINS, [0.7, 0.7, 0.6, 1.0])[2:] == ["inference", "links continued 4000"]


def test_search_compares_links_with_explicit_length_unless_it_exceeds_a_trial():
    assert list_trials(CHAINS, [0.7, 0.7, 0.8, 0.8], {"num_train_epochs": 30})[2:] == ["inference", "general"]
    assert list_trials(CHAINS, [0.7, 0.7, 0.6, 0.9], {"num_train_epochs": 30})[2:] == ["inference", "links"]
    assert list_trials(CHAINS, [0.7, 0.7, 0.8, 0.9], {"max_steps": 900})[2:] == ["inference 500", "inference 900"]


@pytest.mark.parametrize(
    ("settings", "context", "expected"),
    [
        ({}, "", "classification"),
        ({"num_train_epochs": 3, "width": 32}, "", "classification"),
        ({"preset": "general"}, "", None),
        ({"answers": "text"}, "", None),
        ({"lora_rank": 4}, "", None),
        ({}, "Text {}.", None),
    ],
)
def test_search_selects_classifier_for_one_text_and_label(settings, context, expected):
    rows = [
        {"context": context.format(index), "question": f"Q{index}", "answer": "ab"[index % 2]} for index in range(50)
    ]
    trial = PresetSearch(Recipe.from_settings(settings), to_rows(rows), math.inf).select_next_trial([])
    assert trial.recipe.model["preset"] == ("inference" if context else "general")
    assert trial.recipe.model.get("readout") == expected


def test_search_tries_general_after_inference_on_text_pairs():
    rows = to_rows([{"context": f"Text{index}", "question": "So?", "answer": "ab"[index % 2]} for index in range(50)])
    assert list_trials(rows, [0.95]) == ["inference"]
    assert list_trials(rows, [0.7, 0.8]) == ["inference", "general"]
    assert list_trials(rows, [0.7], {"lora_rank": 4}) == ["general"]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({}, {}, 0.6),
        ({}, {"preset": "general"}, 0.6),
        ({"context": "A text."}, {}, 0.4),
        ({"question": "Why? " * 40}, {}, 0.4),
        ({}, {"num_train_epochs": 3}, 0.3),
        ({}, {"num_train_epochs": 3, "max_minutes": 5}, 0.6),
        ({}, {"injection_layers": [7]}, 7),
        ({}, {"taps": [0]}, None),
    ],
)
def test_search_chooses_first_injection_layer_from_rows(row, settings, expected):
    rows = to_rows([{"question": "So?", "answer": f"number {index}", **row} for index in range(50)])
    recipe = Recipe.from_settings(settings)
    trial = PresetSearch(recipe, rows, recipe.seconds).select_next_trial([])
    assert trial.recipe.model.get("injection_layers", [None])[0] == expected


def test_search_ends_when_time_is_spent():
    assert list_trials(RULES, [0.92, 0.96], seconds=270) == ["links 500", "links continued 1000"]


def test_search_runs_explicit_length_in_full_after_trial():
    assert list_trials(CHAINS, [1.0, 0.9], {"max_steps": 900}) == ["links 500", "links 900"]
    assert Recipe.from_settings({"num_train_epochs": 3}).seconds == math.inf
    assert Recipe.from_settings({"num_train_epochs": 3, "max_minutes": 2}).seconds < 120


def test_search_runs_once_when_rules_decide():
    hinted_rows = to_rows([{**row, "hints": {row["context"].split()[0]: "x"}} for row in make_lookup_rows(10)])
    assert list_trials(hinted_rows, [0.6], {"width": 32}) == ["links"]
    assert list_trials(RULES, [0.6], {"sentence_order": True}) == ["links sentence_order"]
    assert list_trials(RULES, [0.6], {"heads": 6}) == ["deduction"]
    assert list_trials(RULES, [0.6], {"preset": "deduction"}) == ["deduction"]
    single_sentence_rows = to_rows(make_lookup_rows(400))
    assert list_trials(single_sentence_rows, [1.0]) == ["deduction primer_contexts"]


@pytest.mark.parametrize(
    "setting", [{"logging_steps": 5}, {"report_to": "none"}, {"save_strategy": "epoch"}, {"eval_steps": 9}], ids=str
)
def test_search_ignores_reporting_settings(setting):
    assert list_trials(RULES, [0.7] * 6, setting) == list_trials(RULES, [0.7] * 6)


@pytest.mark.parametrize(
    ("accuracy", "majority", "expected"),
    [(0.94, 0.94, False), (0.96, 0.94, False), (0.99, 0.94, True), (0.91, 0.5, True)],
)
def test_is_good_enough_accounts_for_majority_rate(accuracy, majority, expected):
    assert is_good_enough({"accuracy": accuracy, "majority": majority}) == expected


def test_best_result_is_never_a_trial_that_could_not_be_trained():
    trial = search.Trial(search.Stage.FINAL, Recipe(), math.inf, margin=-math.inf)
    history = [TrialResult(trial, {"accuracy": accuracy}, 0.1, 1) for accuracy in (0.9, 0.2, run.FAILED_ACCURACY)]
    assert get_best_result(history) is history[1]


def test_continuation_starts_from_trial_and_validates_on_same_rows(backbone_directory, monkeypatch):
    monkeypatch.setattr(search, "TRIAL_UPDATES", 2)
    monkeypatch.setattr(search, "MAX_TRIAL_ROWS", 100)
    monkeypatch.setattr(search, "is_good_enough", lambda _: True)
    trainers, recipe = [], Recipe.from_settings({"backbone": str(backbone_directory), "bf16": False})
    _, best_trainer = run_recipe(recipe, CHAINS, None, Path("out"), validate_trainer=trainers.append)
    trial, continuation, *_ = trainers
    assert len(trial.train_dataset) <= 100 < len(continuation.train_dataset)
    assert continuation.model.adapter.updates == 2 + 4
    assert trial.eval_dataset.rows == continuation.eval_dataset.rows
    assert not set(trial.train_dataset.rows) & set(trial.eval_dataset.rows)
    assert json.loads(Path("out/config.json").read_text())["evaluation"] == best_trainer.model.config.evaluation


@pytest.fixture
def short_search(monkeypatch, backbone_directory):
    """A function that runs a search in which no result is good enough and the first is the best."""
    accuracies, train = iter([0.8, *[0.1] * 9]), ReLITTrainer.train

    def train_one_update(trainer, *args):
        trainer.args.max_steps, trainer.eval_dataset = 1, None
        scores = {"accuracy": next(accuracies), "majority": 0.5, "examples": 500, "loss": 0.1, "mean_steps": 1}
        trainer.add_callback(ScoreRecorder(scores))
        return train(trainer, *args)

    monkeypatch.setattr(ReLITTrainer, "train", train_one_update)
    settings = {"backbone": str(backbone_directory), "bf16": False}
    monkeypatch.setattr(run, "should_time_updates", lambda *_: False)
    return lambda rows, **overrides: run_recipe(Recipe.from_settings(settings | overrides), rows, None, Path("out"))[1]


class ScoreRecorder(TrainerCallback):
    def __init__(self, scores):
        self.scores = scores

    def on_train_end(self, *_, model, **__):
        model.config.evaluation = self.scores


def test_run_survives_row_that_only_links_accept(short_search, capsys):
    trainer = short_search([*CHAINS, *to_rows(generate_chains(1, depths=[60]))])
    assert trainer.model.config.preset == "links" and not Path("out/_unfinished").exists()
    assert "That trial cannot be trained" in capsys.readouterr().err


def test_losing_trial_is_neither_saved_nor_pushed(short_search, hub, monkeypatch):
    pushed_scores = []
    monkeypatch.setattr(
        ReLITTrainer, "_push_adapter", lambda trainer, *_, **__: pushed_scores.append(trainer.model.config.evaluation)
    )
    short_search(to_rows(generate_chains(300, depths=[1])), backbone="org/tiny", push_to_hub=True)
    assert {scores["accuracy"] for scores in pushed_scores} == {0.8}
    assert json.loads(Path("out/config.json").read_text())["evaluation"]["accuracy"] == 0.8
