"""Sampling rows to fit the time limit."""

import json
import math
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from relit_hf.autotrain import run, time_budget
from relit_hf.autotrain.recipes import Recipe
from relit_hf.autotrain.sampling import sample_rows
from relit_hf.autotrain.time_budget import Budget, RowCost, allocate_budget
from relit_hf.problems import generate_chains
from relit_hf.rows import hold_out, to_rows
from tests.tiny import create_model_for_rows, make_copy_rows, make_lookup_rows


def make_labelled_rows(row_count, label_count):
    return to_rows({"question": f"Text {index}", "answer": f"c{index % label_count}"} for index in range(row_count))


@pytest.fixture
def slow_run(backbone_directory, monkeypatch):
    """A function that trains for one update under a ten-minute limit, as if each row cost `row_seconds`."""

    def train(rows, row_seconds, validation_rows=None, **settings):
        monkeypatch.setattr(run, "measure_caching_seconds", lambda *_: row_seconds)
        settings = {"backbone": str(backbone_directory), "max_steps": 1, "max_minutes": 10, "bf16": False, **settings}
        return run.run_recipe(Recipe.from_settings(settings), rows, validation_rows, Path("out"))[1]

    return train


@pytest.mark.parametrize(
    ("update_seconds", "expected_row_count"),
    [(2, 900 // 7), (1, 900 // 4), (4, 900 // 7), (17, 900 // 18), (0.01, 900 // 2)],
    ids=["three epochs", "at most three", "fewer epochs", "at least one", "caching gets half"],
)
def test_budget_balances_caching_and_updates(update_seconds, expected_row_count):
    budget = allocate_budget(RowCost(1, update_seconds), 1000, 10_000, 5, may_sample_validation=True)
    assert budget == Budget(expected_row_count, 5, 100)


def test_budget_keeps_all_rows_that_fit():
    assert allocate_budget(RowCost(0.01, 0.02), 1000, 500, 50, True) == Budget(500, 50, 100)
    assert allocate_budget(RowCost(), math.inf, 500, 50, True) == Budget(500, 50, 0)


def test_budget_samples_held_out_rows_and_reserves_time_for_validation_split():
    cost = RowCost(0.125, 0.25)
    assert allocate_budget(cost, 1000, 10_000, 1000, may_sample_validation=True) == Budget(1028, 400, 100)
    assert allocate_budget(cost, 1000, 10_000, 1000, may_sample_validation=False) == Budget(857, 1000, 250)


def test_stall_does_not_count_towards_row_cost(monkeypatch):
    clock = SimpleNamespace(perf_counter=iter([0, 2, 60]).__next__, process_time=iter([0, 1, 1]).__next__)
    monkeypatch.setattr(time_budget, "time", clock)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    stopwatch = time_budget._Stopwatch()
    assert [stopwatch.get_seconds(), stopwatch.get_seconds()] == [2, 3]


def test_sample_keeps_rare_labels_and_splits_large_context():
    rows = to_rows(
        {"context": "A is B.", "question": f"{index}?", "answer": "Maybe" if index > 4997 else "No"}
        for index in range(5000)
    )
    sample = sample_rows(rows, 400, keep_labels=True)
    assert 400 <= len(sample) < 450 and sample[-2:] == rows[-2:]


def test_sample_keeps_label_that_is_only_a_choice():
    rows = [{"question": f"{index}?", "answer": "ab"[index % 2], "choices": ["a", "b"]} for index in range(100)]
    rows = to_rows([*rows, {"question": "Rare?", "answer": "a", "choices": ["a", "c"]}])
    assert rows[-1] in sample_rows(rows, 1, keep_labels=True)


def test_run_samples_by_context_and_names_time_limit(slow_run, capsys):
    rows = to_rows(generate_chains(300))
    sample = slow_run(rows, 2, rows[:2], preset="links").train_dataset.rows
    assert len(sample) == 2 * len({row.context for row in sample}) < len(rows) / 2
    assert f"uses {len(sample)} of the 600 training rows to fit the time limit" in capsys.readouterr().err
    assert json.loads(Path("out/config.json").read_text())["training_run"]["time_limited_rows"] == len(sample)


def test_run_holds_out_before_sampling(slow_run, caplog):
    rows = to_rows({"context": f"Row {index}.", "question": "So?", "answer": "ab"[index % 2]} for index in range(4000))
    trainer = slow_run(rows, 5, preset="general")
    train_rows, held_out_rows = hold_out(rows)
    assert 20 < len(trainer.train_dataset.rows) < 100 and set(trainer.train_dataset.rows) <= set(train_rows)
    assert len(trainer.eval_dataset.rows) == 100 and set(trainer.eval_dataset.rows) <= set(held_out_rows)
    assert "The time limit reduced the training rows" in caplog.text and "more rows" not in caplog.text


def test_run_keeps_every_label_of_sampled_rows(slow_run):
    rows = make_labelled_rows(1500, 150)
    held_out_index = hold_out(rows)[1][0].number - 1
    rows[held_out_index] = replace(rows[held_out_index], answer="only held out")
    trainer = slow_run(rows, 5, preset="deduction")
    assert len(trainer.train_dataset.rows) == 151
    assert json.loads(Path("out/config.json").read_text())["answer_labels"] == sorted({row.answer for row in rows})


@pytest.mark.parametrize("rows", [make_lookup_rows(40), make_copy_rows(80)], ids=["labels", "text"])
def test_timing_updates_does_not_change_adapter(slow_run, monkeypatch, rows):
    monkeypatch.setattr(time_budget, "TIMED_CHARACTERS", 100)
    durations = []

    def record_duration(*args):
        durations.append(time_budget.measure_update_seconds(*args))
        return 0

    monkeypatch.setattr(run, "measure_update_seconds", record_duration)
    untimed, timed = (slow_run(to_rows(rows), seconds, preset="general").model.adapter for seconds in (0, 0.5))
    assert len(durations) == 1 and durations[0] > 0
    torch.testing.assert_close(timed.state_dict(), untimed.state_dict(), atol=0, rtol=0)


def test_default_run_times_and_samples_classifier(backbone_directory, monkeypatch):
    monkeypatch.setattr(time_budget, "TIMED_CHARACTERS", 30)
    monkeypatch.setattr(run, "should_time_updates", lambda *_: True)
    monkeypatch.setattr(run, "allocate_budget", lambda *_: Budget(12, 5, 0.0))
    recipe = Recipe.from_settings({"backbone": str(backbone_directory), "max_steps": 1, "max_minutes": 10})
    config = run.run_recipe(recipe, make_labelled_rows(80, 16), None, Path("out"))[1].model.config
    assert config.readout == "classification" and sorted(config.answer_labels) == sorted(f"c{i}" for i in range(16))
    assert config.training_run["time_limited_rows"] == 16


def test_updates_are_timed_for_chat_adapter_on_rows_with_repeated_answers():
    messages = [{"role": "user", "content": "Ann?"}, {"role": "assistant", "content": "red"}]
    model = create_model_for_rows([{"messages": messages}])
    assert time_budget.measure_update_seconds(Recipe(), model, make_labelled_rows(8, 2), 1.0) > 0
