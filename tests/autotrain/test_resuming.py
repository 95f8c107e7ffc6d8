"""Resuming after Ctrl-C, a kill or a partly written checkpoint."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from relit_hf import ReLITTrainer
from relit_hf.autotrain import run, search
from relit_hf.cli.main import main
from relit_hf.training import checkpoints
from tests.tiny import (
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_model,
    create_tiny_tokenizer,
    make_lookup_rows,
)

RECIPE = "preset: deduction\nwidth: 16\nmax_steps: 9"


class SimulatedKill(BaseException):
    """No handler catches it, like SIGKILL."""


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A background job inherits an ignored SIGINT."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture
def train(monkeypatch):
    """A function that runs `relit train`, and calls `action` in update `action_update`, counted over all trials."""
    create_tiny_backbone(max_position_embeddings=2048).save_pretrained("backbone")
    create_tiny_tokenizer().save_pretrained("backbone")
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, make_lookup_rows(30))))
    training_step = ReLITTrainer.training_step

    def run_command(output_directory, *flags, action_update=None, action=None, recipe=RECIPE):
        Path("recipe.yaml").write_text(f"{recipe}\nbf16: false\n")
        run_command.update_count = 0

        def count_update(*args):
            run_command.update_count += 1
            if run_command.update_count == action_update:
                action()
            return training_step(*args)

        monkeypatch.setattr(ReLITTrainer, "training_step", count_update)
        command = ["train", "--data=rows.jsonl", "--backbone=backbone", "--config=recipe.yaml"]
        return main([*command, "--output", output_directory, *flags])

    return run_command


def simulate_kill():
    raise SimulatedKill


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def assert_same_adapter(*directories):
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in directories), atol=0, rtol=0)
    actual_names, expected_names = ({path.name for path in Path(name).iterdir()} for name in directories)
    assert actual_names == expected_names


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_saves_adapter_and_resumes_exactly(train, capsys, signal_number):
    assert train("reference") == 0 and not Path("reference/_unfinished").exists()
    assert train("out", action_update=4, action=lambda: signal.raise_signal(signal_number)) == 130
    assert AutoModel.from_pretrained("out").adapter.updates == 4
    assert train("out") == 1 and "--resume" in capsys.readouterr().err.splitlines()[-1]
    assert train("out", "--resume", "--seed", "1") == 1 and "other settings" in capsys.readouterr().err
    assert train("out", "--resume") == 0 and train.update_count == 5
    assert_same_adapter("out", "reference")
    assert train("out", "--resume") == 1 and "nothing to resume" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_interrupted_run_keeps_finished_adapter(train):
    train("out")
    expected_weights = Path("out/model.safetensors").read_bytes()
    assert train("out", "--overwrite", action_update=2, action=send_sigint) == 130
    assert Path("out/model.safetensors").read_bytes() == expected_weights


def test_resumed_run_keeps_its_row_sample(train, monkeypatch):
    recipe = f"{RECIPE}\nmax_minutes: 1000"
    monkeypatch.setattr(run, "measure_caching_seconds", lambda *_: 1100)
    train("reference", recipe=recipe)
    assert train("out", action_update=4, action=send_sigint, recipe=recipe) == 130
    monkeypatch.setattr(run, "measure_caching_seconds", lambda *_: 0)
    assert train("out", "--resume", recipe=recipe) == 0
    assert_same_adapter("out", "reference")


@pytest.mark.parametrize(("kill_update", "remaining_updates"), [(3, 7), (8, 2)], ids=["in primer", "after primer"])
def test_killed_run_resumes_from_periodic_checkpoint(train, monkeypatch, kill_update, remaining_updates):
    recipe = "preset: deduction\nwidth: 16\nmax_steps: 5\nprimer_contexts: 16"  # a primer of four updates
    train("reference", recipe=recipe)
    monkeypatch.setattr(checkpoints, "SAVE_INTERVAL_SECONDS", 0)
    with pytest.raises(SimulatedKill):
        train("out", action_update=kill_update, action=simulate_kill, recipe=recipe)
    assert train("out", "--resume", recipe=recipe) == 0 and train.update_count == remaining_updates
    assert_same_adapter("out", "reference")


def test_search_resumes_interrupted_trial(train, monkeypatch):
    monkeypatch.setattr(search, "choose_presets", lambda *_: ["deduction", "general"])
    monkeypatch.setattr(search, "is_good_enough", lambda _: False)
    create_recipe = search.PresetSearch._create_recipe
    monkeypatch.setattr(
        search.PresetSearch, "_create_recipe", lambda *args, **_: create_recipe(*args, num_train_epochs=1)
    )
    train("reference", recipe="")
    assert train("out", action_update=train.update_count - 2, action=send_sigint, recipe="") == 130
    assert AutoModel.from_pretrained("out").config.evaluation is not None  # from an earlier trial
    assert train("out", "--resume", recipe="") == 0 and train.update_count == 2
    assert_same_adapter("out", "reference")


@pytest.mark.parametrize("file_name", ["trainer_state.json", "optimizer.pt", "model.safetensors", "rng_state.pth"])
def test_truncated_checkpoint_is_skipped(file_name):
    def train_adapter(checkpoint=None):
        model = create_tiny_model("deduction")
        args = create_quick_arguments("out", max_steps=5, save_strategy="steps", save_steps=2)
        ReLITTrainer(model, args, train_dataset=make_lookup_rows(20)).train(checkpoint)
        return model.adapter.state_dict()

    expected_weights = train_adapter()
    shutil.rmtree("out/checkpoint-5")
    os.truncate(f"out/checkpoint-4/{file_name}", 100)
    with pytest.raises(ValueError, match="no complete checkpoint in out/checkpoint-4"):
        train_adapter("out/checkpoint-4")
    torch.testing.assert_close(train_adapter(True), expected_weights, atol=0, rtol=0)
