import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from relit_hf.autotrain.baselines import Baselines
from relit_hf.autotrain.recipes import Recipe
from relit_hf.cli.main import main
from relit_hf.rows import to_rows
from tests.tiny import COLORS, NAMES, make_copy_rows, make_lookup_rows


def create_baselines(backbone_directory, rows, minutes=None):
    settings = {"backbone": str(backbone_directory), "preset": "deduction", "bf16": False, "disable_tqdm": True}
    splits = (to_rows(split) for split in (rows[:-80], rows[-80:-40], rows[-40:]))
    return Baselines(Recipe.from_settings({**settings, "max_steps": 3}), *splits, minutes)


def make_leaky_rows(row_count):
    """The answer is the question's last word."""
    rng = random.Random(0)
    pairs = [(rng.choice(NAMES), rng.choice(COLORS)) for _ in range(row_count)]
    return [
        {"context": f"{name} is very very {rng.choice(COLORS)}.", "question": f"{name} is {color}", "answer": color}
        for name, color in pairs
    ]


def write_rows(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def shorten_peer_training(monkeypatch):
    monkeypatch.setattr("relit_hf.autotrain.baselines._choose_peer_epochs", lambda _: 1)


def test_question_only_baseline_finds_leak_and_ignores_context(backbone_directory):
    rows = make_leaky_rows(200)
    assert create_baselines(backbone_directory, rows).score_question_only() == {"accuracy": 1}
    swapped_rows = [{**row, "context": row["question"], "question": row["context"]} for row in rows]
    assert create_baselines(backbone_directory, swapped_rows).score_question_only()["accuracy"] < 0.5


def test_probe_and_lora_beat_prompted_backbone(backbone_directory):
    baselines = create_baselines(backbone_directory, make_leaky_rows(500))
    assert baselines.score_prompted_backbone()["accuracy"] < 0.6 < baselines.score_probe()["accuracy"]
    trainer = baselines.create_lora_trainer(Path("out"), 1e-2)
    assert baselines.train_and_score(trainer, is_peer=True)["accuracy"] > 0.9
    assert trainer.model.adapter.is_untrained


def test_time_limit_caps_peers_only(backbone_directory):
    baselines = create_baselines(backbone_directory, make_lookup_rows(100), minutes=1e-9)
    scores = baselines.score_paper_preset()
    assert scores["capped"] and scores["updates"] == 1
    assert baselines.score_one_step().items() >= {"capped": False, "updates": 3, "mean_steps": 1}.items()


def test_time_limit_samples_rows_across_labels(backbone_directory):
    rows = [{**row, "context": f"{index} {row['context']}"} for index, row in enumerate(make_leaky_rows(1000))]
    rows[:-80] = sorted(rows[:-80], key=lambda row: row["answer"])
    baselines = create_baselines(backbone_directory, rows, minutes=1e-9)
    probe_scores, paper_scores = baselines.score_probe(), baselines.score_paper_preset()
    assert probe_scores["capped"] and paper_scores["capped"] and probe_scores["rows"] == paper_scores["rows"] < 700
    assert probe_scores["accuracy"] > 0.45  # the first rows alone have only one of the labels
    assert list(create_baselines(backbone_directory, rows).score_probe()) == ["accuracy"]


@pytest.mark.parametrize(("rows", "answers"), [(make_lookup_rows(30), "labels"), (make_copy_rows(30), "text")])
@pytest.mark.usefixtures("shorten_peer_training")
def test_controls_flag_reports_every_baseline_and_changes_no_weight(backbone_directory, capsys, rows, answers):
    write_rows(rows)
    Path("recipe.yaml").write_text(f"max_steps: 2\nbf16: false\nanswers: {answers}\n")
    command = ["train", "--data", "rows.jsonl", "--backbone", str(backbone_directory), "--config", "recipe.yaml"]
    assert main([*command, "--output", "plain"]) == main([*command, "--output", "out", "--controls"]) == 0
    results, lines = json.loads(Path("out/controls.json").read_text()), capsys.readouterr().out.splitlines()
    assert list(results) == ["this adapter", *Baselines.NAMES]
    for line, (name, scores) in zip(lines[1:], results.items(), strict=True):
        assert line.startswith(name) and (f"{scores['accuracy']:.1%}" if scores else "needs labels") in line
    assert (results["linear probe"] is None) == (answers == "text")
    torch.testing.assert_close(*(load_file(f"{name}/model.safetensors") for name in ("plain", "out")), atol=0, rtol=0)


def test_controls_flag_without_validation_rows_is_rejected_before_training(backbone_directory, capsys):
    write_rows(make_lookup_rows(3))
    command = ["train", "--data", "rows.jsonl", "--backbone", str(backbone_directory), "--output", "out", "--controls"]
    assert main(command) == 1 and "needs validation rows" in capsys.readouterr().err
    assert not Path("out/config.json").exists()


@pytest.mark.usefixtures("shorten_peer_training")
def test_baselines_use_backbone_of_start_from_adapter(adapter_directory, capsys):
    write_rows(make_lookup_rows(15))
    Path("recipe.yaml").write_text(f"start_from: {adapter_directory}\nmax_steps: 1\nbf16: false\n")
    assert main(["train", "--data", "rows.jsonl", "--config", "recipe.yaml", "--output", "out", "--controls"]) == 0
    assert "LoRA" in capsys.readouterr().out  # the default backbone cannot be downloaded in tests
