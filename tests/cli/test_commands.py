import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from relit_hf.autotrain.recipes import Recipe, read_settings
from relit_hf.cli.demo import SETTINGS
from relit_hf.cli.main import COMMANDS, main, parse_arguments
from relit_hf.inference import records as records_module
from tests.tiny import create_tiny_backbone, create_tiny_tokenizer, make_lookup_rows

ROWS = make_lookup_rows(20, seed=7)
RECIPE_PATHS = sorted((Path(__file__).parents[2] / "examples" / "recipes").glob("*.yaml"))


@pytest.fixture
def relit(capsys):
    Path("rows.jsonl").write_text("".join(json.dumps({**row, "kind": row["answer"]}) + "\n" for row in ROWS))

    def run_command(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run_command


def test_eval_predict_ask_and_trace_agree(relit, adapter_directory):
    report = json.loads(relit("eval", adapter_directory, "--data", "rows.jsonl", "--json", "--by", "kind"))
    records = [json.loads(line) for line in relit("predict", adapter_directory, "--data", "rows.jsonl").splitlines()]
    assert [record["question"] for record in records] == [row["question"] for row in ROWS]
    is_correct = [record["prediction"] == row["answer"] for record, row in zip(records, ROWS, strict=True)]
    assert report["accuracy"] == sum(is_correct) / report["examples"] > 0.8
    assert report["interval"][0] < report["accuracy"] <= report["interval"][1] and report["majority"] == 0.5
    assert report["by"]["True"]["accuracy"] == sum(is_correct[::2]) / 20
    question = ROWS[1]["question"], "--context", ROWS[1]["context"]
    assert relit("ask", adapter_directory, *question) == records[1]["prediction"] + "\n"
    assert relit("trace", adapter_directory, *question, "--output", "t.png").startswith(
        f"Answer: {records[1]['prediction']}"
    )
    assert Path("t.png").read_bytes().startswith(b"\x89PNG")


def test_eval_runs_exactly_the_given_thinking_steps(relit, adapter_directory):
    report = json.loads(relit("eval", adapter_directory, "--data", "rows.jsonl", "--json", "--thinking-steps", 7))
    assert report["mean_steps"] == 7 and report["accuracy_by_steps"]["7"] == report["accuracy"]
    assert f"{report['accuracy']:.1%}" in relit(
        "eval", adapter_directory, "--data", "rows.jsonl", "--thinking-steps", 7
    )


def test_train_keeps_stdout_empty_and_requires_overwrite_flag(relit, backbone_directory):
    Path("recipe.yaml").write_text(
        "preset: deduction\nthinking_steps: 3\nlearning_rate: 1e-3\nmax_steps: 2\nbf16: false\neval_strategy: no\n"
    )
    command = (
        "train",
        "--data",
        "rows.jsonl",
        "--output",
        "out",
        "--backbone",
        backbone_directory,
        "--config",
        "recipe.yaml",
    )
    assert relit(*command) == ""
    assert "--overwrite" in relit(*command, "--thinking-steps", 2, status=1)
    assert json.loads(Path("out/config.json").read_text())["thinking_steps"] == 3
    relit(*command, "--thinking-steps", 2, "--overwrite")
    assert json.loads(Path("out/config.json").read_text())["thinking_steps"] == 2
    assert "Cleared" in relit("cache", "--clear") and "Holding 0.0 MB" in relit("cache")


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train --data missing.csv --output out", "No such file or directory: missing.csv"),
        ("train --data rows.jsonl --output out --backbone no/such", "Cannot find the backbone 'no/such'"),
        ("train --data rows.jsonl --output rows.jsonl", "is a file"),
        ("train --data rows.jsonl --output out --config bad.yaml", "Did you mean 'learning_rate'"),
        ("train --data rows.jsonl --output out --columns question=claim", "Columns found"),
        ("train --data rows.jsonl --output out --epochs 0", "must be a positive number"),
        ("ask missing Why", "no adapter at missing"),
        ("ask damaged Why", "model.safetensors is damaged"),
        ("predict damaged --data rows.jsonl --output rows.jsonl", "would overwrite the data"),
        ("predict damaged --data . --output rows.jsonl", "would overwrite the data"),
        ("predict damaged --data rows.jsonl --output out.parquet", "Cannot write .parquet files"),
        ("trace damaged Why --output t.txt", ".png, .pdf or .svg"),
    ],
)
def test_user_error_prints_one_line(relit, adapter_directory, command, expected_message):
    Path("bad.yaml").write_text("learning_rat: 0.1\n")
    shutil.copytree(adapter_directory, "damaged")
    Path("damaged/model.safetensors").write_bytes(b"")
    (line,) = relit(*command.split(), status=1).splitlines()
    assert line.startswith("relit: error: ") and expected_message in line


def test_demo_reports_each_depth_and_answers(relit, monkeypatch):
    monkeypatch.setattr("relit_hf.autotrain.search.TRIAL_UPDATES", 4)
    monkeypatch.setattr("relit_hf.cli.demo.TEST_DEPTHS", (2, 64))
    monkeypatch.setattr("relit_hf.cli.demo.TEST_CONTEXT_COUNT", 1)
    for component in (create_tiny_backbone(max_position_embeddings=1024), create_tiny_tokenizer()):
        component.save_pretrained("backbone")
    monkeypatch.setitem(SETTINGS, "max_steps", 20)
    output = relit("demo", "--contexts", 8, "--backbone", "backbone", "--thinking-steps", 2, "--output", "out")
    assert re.search(r"\n   64( +\d+%){7} in \d+ steps", output)
    assert re.search(r"\nAnswer: (\w+)", output)[1] in json.loads(Path("out/config.json").read_text())["answer_labels"]
    assert re.search(r"route of 64: Where .*\nExpected:  It passes \w+ and ends in \w+\.\nGenerated:", output)


@pytest.mark.parametrize("path", RECIPE_PATHS, ids=lambda path: path.stem)
def test_recipe_trains_on_tiny_backbone(relit, backbone_directory, path):
    settings = {
        **read_settings(path),
        "backbone": str(backbone_directory),
        "dtype": None,
        "max_steps": 2,
        "bf16": False,
    }
    if "primer" in settings:
        settings["primer_contexts"] = 100
    Path("tiny.yaml").write_text(yaml.safe_dump(settings))
    relit("train", "--data", "rows.jsonl", "--output", "out", "--config", "tiny.yaml")
    saved_config = json.loads(Path("out/config.json").read_text())
    assert all(
        saved_config[name] == value for name, value in Recipe.from_settings(settings).model.items() if name != "taps"
    )


def test_predict_writes_each_chunk_before_reading_the_next(relit, adapter_directory, monkeypatch):
    monkeypatch.setattr("relit_hf.cli.predict.FAST_CHUNK_SIZE", 16)
    chunk_log, predict_or_error = [], records_module.predict_or_error

    def record_chunk(model, rows, **options):
        chunk_log.append((len(Path("out.csv").read_text().splitlines()) if chunk_log else 0, len(rows)))
        return predict_or_error(model, rows, **options)

    monkeypatch.setattr(records_module, "predict_or_error", record_chunk)
    relit("predict", adapter_directory, "--data", "rows.jsonl", "--output", "out.csv")
    assert chunk_log == [(0, 16), (17, 16), (33, 8)]


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [({"context": "Bob " * 300}, "window"), ({"context": None}, "none was given"), ({"question": " "}, "empty")],
)
def test_predict_marks_invalid_row_and_exits_with_error(relit, adapter_directory, overrides, expected_message):
    expected_records = [
        json.loads(line) for line in relit("predict", adapter_directory, "--data", "rows.jsonl").splitlines()
    ]
    Path("bad.json").write_text(json.dumps([*ROWS[:5], {**ROWS[5], **overrides}, *ROWS[6:]]))
    assert "Row 6" in relit("predict", adapter_directory, "--data", "bad.json", "--output", "out.jsonl", status=1)
    records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert expected_message in records[5]["error"] and [record["row"] for record in records] == list(range(1, 41))
    expected_records[5]["prediction"] = None
    assert [record["prediction"] for record in records] == [record["prediction"] for record in expected_records]


def test_explicit_split_must_exist(relit, adapter_directory, caplog):
    Path("data").mkdir()
    shutil.copy("rows.jsonl", "data/train.jsonl")
    for command, data in (("eval", "data"), ("predict", "data"), ("eval", "data/train.jsonl")):
        assert "has no test split" in relit(command, adapter_directory, "--data", data, "--split", "test", status=1)
    assert relit("eval", adapter_directory, "--data", "data") and "these are its training rows" in caplog.text


@pytest.mark.parametrize("options", ["--by a --by b", "--data a --data b", "--columns answer=a answer=b"])
def test_parser_rejects_repeated_option(options, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["eval", "adapter", *([] if "--data" in options else ["--data", "a"]), *options.split()])
    assert "twice" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_runs_with_unwritable_hf_home(adapter_directory, relit):
    environment = {**os.environ, "HF_HOME": str(Path("rows.jsonl/home").absolute())}
    command = [sys.executable, "-m", "relit_hf", "eval", adapter_directory, "--data", "rows.jsonl", "--json"]
    assert json.loads(subprocess.check_output(command, env=environment))["examples"] == len(ROWS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("Why", (None, "Why")),
        ("out Why --context text", ("out", "Why")),
        ("out --context text Why", ("out", "Why")),
        ("--context text out Why", ("out", "Why")),
        ("--context text '- a list item'", (None, "- a list item")),
        ("--context text -- -x", (None, "-x")),
        ("out --context text -- -x", ("out", "-x")),
    ],
)
def test_parser_accepts_positionals_around_options(arguments, expected):
    args = parse_arguments(["ask", *shlex.split(arguments)])
    assert (args.adapter, args.question) == expected


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("ask Why --context a --context-file b", "not allowed with argument --context"),
        ("ask out Why extra", "unrecognized arguments: extra"),
        ("ask Why --thinking-steps 0", "expected an integer of at least 1, got '0'"),
        ("train --data a --output b --resume --overwrite", "not allowed with argument --resume"),
        ("eval --data a --columns claim", "expected ROLE=NAME, got 'claim'"),
        ("evaluate", "invalid choice"),
    ],
)
def test_parser_rejects_invalid_arguments(command, expected_message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert expected_message in capsys.readouterr().err


def test_help_of_every_command_imports_no_pytorch():
    script = f"""
import contextlib, sys
from relit_hf.cli.main import main
for command in ["--help", *{list(COMMANDS)}]:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("usage:") == 1 + len(COMMANDS)
