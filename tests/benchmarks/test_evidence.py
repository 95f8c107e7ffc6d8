import json
from argparse import Namespace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from benchmarks import depth, depth_lora, evidence, experiments
from benchmarks.records import read_records
from benchmarks.tables import format_result_tables, format_score
from tests.tiny import make_lookup_rows


@pytest.fixture
def args(monkeypatch, backbone_directory):
    """Every task has the same tiny recipe, and two have data."""
    recipe = f"backbone: {backbone_directory}\npreset: deduction\nmax_steps: 2\nbf16: false\n"
    for name in experiments.TASKS:
        Path(f"{name}.yaml").write_text(recipe)
    for name in ("proofwriter", "nan_nli"):
        Path(name).mkdir()
        for seed, split in enumerate(("train", "test")):
            lines = [json.dumps({**row, "depth": index % 2}) for index, row in enumerate(make_lookup_rows(30, seed))]
            Path(name, f"{split}.jsonl").write_text("\n".join(lines))
    monkeypatch.setattr(experiments, "RECIPE_DIRECTORY", Path())
    return Namespace(data=Path(), results=Path("results.jsonl"), cards=Path(), seeds=2, minutes=None)


def test_finished_run_is_repeated_only_when_its_recipe_changes(args):
    job = "proofwriter", "recipe"
    assert evidence.run_job(args, job) and evidence.run_job(args, job)
    records = evidence.read_current_records(args.results)
    assert [record["seed"] for record in records] == [0, 1]
    assert f"| {format_score(records)} |" in format_result_tables(
        records
    ) and "| Proof depth | 0 | 1 |" in format_result_tables(records)
    result = ModelCard.load("proofwriter.md").data.eval_results[0]
    assert (result.dataset_split, result.metric_value) == ("test", round(records[0]["scores"]["accuracy"], 4))

    Path("proofwriter.yaml").write_text(Path("proofwriter.yaml").read_text() + "thinking_steps: 2\n")
    assert evidence.read_current_records(args.results) == []


def test_cross_validation_scores_every_row(args):
    assert evidence.run_job(args, ("nan_nli", "cross-validated"))
    assert evidence.read_current_records(args.results)[0]["scores"]["examples"] == 120


def test_time_limited_run_is_recorded_but_omitted_from_tables(args):
    args.minutes, args.seeds = 1e-9, 1
    assert evidence.run_job(args, ("proofwriter", "paper preset"))
    (record,) = evidence.read_current_records(args.results)
    assert record["scores"]["capped"] and format_result_tables([record]) == format_result_tables([])


def test_score_shows_standard_deviation_and_primer_mark():
    runs = [
        {"task": "help", "scores": {"accuracy": accuracy, "primer": accuracy > 0.6}} for accuracy in (0.5, 0.6, 0.7)
    ]
    assert [format_score(runs), format_score(runs[:1])] == ["60.0 ± 10.0§", "50.0"]


def test_results_page_matches_recorded_runs():
    page = (experiments.REPOSITORY_ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    for table in format_result_tables(evidence.read_current_records(evidence.RESULTS_PATH)).split("\n\n"):
        assert table in page
    assert depth.format_depth_table(read_records(depth.RESULTS_PATH)) in page
    assert depth_lora.format_table(read_records(depth_lora.RESULTS_PATH)) in page
