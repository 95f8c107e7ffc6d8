import math
from types import SimpleNamespace

from relit_hf import ReLITTrainer
from relit_hf.training import callbacks
from tests.tiny import create_quick_arguments, create_tiny_model, make_lookup_rows


def train_with_time_limit(monkeypatch, output_directory, seconds):
    """Train for 20 updates on a clock that advances one second per update."""
    args = create_quick_arguments(output_directory, max_steps=20, logging_steps=1)
    trainer = ReLITTrainer(create_tiny_model("deduction"), args, train_dataset=make_lookup_rows(20))
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(perf_counter=lambda: trainer.state.global_step))
    trainer.rolls_back_regression = False
    trainer.set_time_limit(seconds)
    trainer.train()
    return trainer


def get_learning_rates(trainer):
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def test_time_limit_shortens_schedule_and_is_reported_as_cause(monkeypatch, tmp_path, caplog):
    trainer = train_with_time_limit(monkeypatch, tmp_path, 10)
    learning_rates = get_learning_rates(trainer)
    assert len(learning_rates) == 10 and learning_rates[-1] < max(learning_rates) / 2
    assert trainer.model.config.training_run["time_limit"] == {"completed_updates": 10, "planned_updates": 20}
    assert "The time limit stopped training after 10 of 20 updates" in caplog.text
    assert "more rows" not in caplog.text


def test_time_limit_does_not_change_run_that_ends_in_time(monkeypatch, tmp_path):
    limited, unlimited = (train_with_time_limit(monkeypatch, tmp_path, seconds) for seconds in (23, math.inf))
    assert get_learning_rates(limited) == get_learning_rates(unlimited)
    assert "time_limit" not in limited.model.config.training_run
