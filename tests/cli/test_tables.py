"""The choices column, the output of `relit predict`, and error analysis with `relit eval`."""

import csv
import io
import json
import re
import textwrap
from pathlib import Path

import pytest

from relit_hf import ReLITForCausalLM, ReLITTrainer, evaluate_model, get_relit_model, predict
from relit_hf.cli.main import main
from relit_hf.evaluation.errors import build_label_report, compare_answers
from relit_hf.inference.prediction import Prediction
from relit_hf.rows import Row, RowError, to_rows
from tests.distributed import run_in_two_processes
from tests.tiny import COLORS, create_quick_arguments, create_tiny_config, make_lookup_rows

ROWS = [{"id": f"r{index}", **row} for index, row in enumerate(make_lookup_rows(10, seed=7))]


def write_jsonl(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def run_cli(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("choices", "answers"),
    [
        (["red", "blue", "pink"], ["red", "pink"]),
        (["red", "blue", "pink"], ["A", "C"]),
        (["red", "blue", "pink"], [0, 2]),
        (["red", "blue", "pink"], [1, 3]),
        ('["red", "blue", "pink"]', ["0", "2.0"]),
        ("['red', 'blue', 'pink']", ["a", "c"]),
        ({"text": ["red", "blue", "pink"], "label": ["1", "2", "3"]}, ["1", "3"]),
        ("['red' 'blue'\n 'pink']", ["RED", "Pink"]),
        ([{"label": key, "text": text} for key, text in zip("xyz", ["red", "blue", "pink"], strict=True)], ["x", "z"]),
        ({"text": ["red", "blue", "pink"], "label": None}, [0, 2]),
        ({"A": "red", "B": "blue", "C": "pink"}, ["A", "C"]),
    ],
)
def test_answer_may_be_choice_text_letter_or_index(choices, answers):
    rows = to_rows([{"question": "Which?", "choices": choices, "answer": answer} for answer in answers])
    assert [(row.answer, row.choices) for row in rows] == [(text, ("red", "blue", "pink")) for text in ("red", "pink")]


def test_numeric_answers_match_choice_text_before_index():
    def resolve_answers(*answers):
        return [
            row.answer
            for row in to_rows([{"question": "?", "choices": [1, 5, 9], "answer": answer} for answer in answers])
        ]

    assert resolve_answers(1, 9) == ["1", "9"] and resolve_answers(1, 0) == ["5", "1"]
    with pytest.raises(RowError, match="Row 3: the answer '7' is none of"):
        resolve_answers(1, 9, 7)


def test_choice_convention_is_shared_by_all_rows_and_prose_is_ignored():
    choices = {"text": ["2", "4", "9"], "label": ["1", "2", "3"]}
    rows = to_rows([{"question": "?", "choices": choices, "answer": answer} for answer in "29"])
    assert [row.answer for row in rows] == ["2", "9"]
    with pytest.warns(UserWarning, match="hold no list"):
        rows = to_rows(
            [{"question": "?", "options": cell, "answer": "B"} for cell in ("[draft] none", "[\"it's\", 'so']")]
        )
    assert [(row.answer, row.choices) for row in rows] == [("B", ()), ("so", ("it's", "so"))]


def test_predict_serializes_non_json_cells(adapter_directory, capsys):
    rows = [{**ROWS[0], "id": "\ud83d", "score": [float("nan")], "row": 7, "input_row": 8}]
    run_cli(capsys, "predict", adapter_directory, "--data", write_jsonl(rows), "--output", "out.jsonl")
    record = json.loads(Path("out.jsonl").read_text(), parse_constant=pytest.fail)
    assert [record[name] for name in ("id", "score", "row", "input_row", "input_input_row")] == [
        "\ud83d",
        [None],
        1,
        7,
        8,
    ]


@pytest.mark.parametrize("preset", ["deduction", "text"])
def test_row_choices_constrain_validation_eval_and_predict(preset, backbone_directory, tmp_path):
    def make_choices(index):
        return (
            [COLORS[index % 4], COLORS[(index + 1) % 4]]
            if preset == "deduction"
            else [f"room {index}", f"{index} hall"]
        )

    rows = [
        {**row, "choices": make_choices(index), "answer": "AB"[index % 3 == 0]}
        for index, row in enumerate(make_lookup_rows(20))
    ]
    model = get_relit_model(backbone_directory, create_tiny_config(preset))
    ReLITTrainer(model, create_quick_arguments(tmp_path), train_dataset=rows[:30], eval_dataset=rows[30:]).train()
    predictions = predict(model, rows[30:])
    assert [list(prediction.probabilities) for prediction in predictions] == [row["choices"] for row in rows[30:]]
    accuracy = (
        sum(prediction.text == row.answer for prediction, row in zip(predictions, to_rows(rows[30:]), strict=True)) / 10
    )
    assert model.config.evaluation["accuracy"] == evaluate_model(model, rows[30:])["accuracy"] == accuracy > 0


def test_predict_table_has_extra_and_probability_columns(adapter_directory, capsys):
    run_cli(
        capsys,
        "predict",
        adapter_directory,
        "--data",
        write_jsonl([{**ROWS[0], "steps": "=1+1"}]),
        "--output",
        "out.csv",
    )
    (record,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (record["id"], record["answer"], record["input_steps"]) == (
        "r0",
        "True",
        "'=1+1",
    ) and "context" not in record
    assert float(record["probability_True"]) == json.loads(record["probabilities"])["True"] > 0.5


@pytest.mark.parametrize("text", [json.dumps(ROWS[0]), "\ufeff\r\nid;context;question\r\nr0;{context};{question}\r\n"])
def test_predict_reads_standard_input(adapter_directory, text, capsys, monkeypatch):
    text = text if text[0] == "{" else text.format(**ROWS[0])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    record = json.loads(run_cli(capsys, "predict", adapter_directory, "--data", "-"))
    assert (record["id"], record["prediction"]) == ("r0", "True")


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_predict_marks_malformed_row_and_answers_other_rows(adapter_directory, name, capsys):
    records = [{"context": row["context"], "text": row["question"]} for row in ROWS]
    lines = [",".join(record.values()) if name == "rows.csv" else json.dumps(record) for record in records]
    lines[5] = lines[5][:5]
    Path(name).write_text("context,text\n" * (name == "rows.csv") + "\n".join(lines))
    assert main(["predict", str(adapter_directory), "--data", name]) == 1
    output = capsys.readouterr()
    expected = [prediction.text for prediction in predict(ReLITForCausalLM.from_pretrained(adapter_directory), ROWS)]
    assert [json.loads(line)["prediction"] for line in output.out.splitlines()] == [*expected[:5], None, *expected[6:]]
    assert "1 of the rows could not be answered" in output.err and "Row 6" in output.err


def test_distributed_predict_preserves_row_order(adapter_directory, capsys):
    expected_records = [
        json.loads(line)
        for line in run_cli(capsys, "predict", adapter_directory, "--data", write_jsonl(ROWS[:7])).splitlines()
    ]
    run_in_two_processes(["predict", str(adapter_directory), "--data", "rows.jsonl", "--output", "out.jsonl"])
    distributed_records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(record["id"], record["prediction"]) for record in distributed_records] == [
        (record["id"], record["prediction"]) for record in expected_records
    ]


def make_predictions(*pairs):
    return [Prediction(text, 1, {text: probability}) for text, probability in pairs]


def test_label_report_matches_reference_values():
    rows = [Row(index, "?", answer=answer) for index, answer in enumerate("aaab")]
    report = build_label_report(rows, make_predictions(("a", 0.95), ("a", 0.95), ("b", 0.65), ("b", 0.65)))
    assert report["confusion"] == {"a": {"a": 2, "b": 1}, "b": {"a": 0, "b": 1}}
    assert report["labels"]["a"] == pytest.approx({"precision": 1, "recall": 2 / 3, "f1": 0.8, "examples": 3})
    assert report["macro_f1"] == pytest.approx((0.8 + 2 / 3) / 2)
    assert report["calibration_error"] == pytest.approx((0.05 + 0.15) / 2)


def test_mcnemar_significance_requires_six_corrected_rows():
    rows = [Row(index, "?", answer="a") for index in range(6)]
    for count, p_value in ((6, 2 / 64), (5, 2 / 32)):
        baseline = make_predictions(*[("b", 1)] * count, *[("a", 1)] * (6 - count))
        comparison = compare_answers(rows, baseline, rows, make_predictions(*[("a", 1)] * 6))
        assert (comparison["fixed"], comparison["p_value"], comparison["significant"]) == (
            count,
            pytest.approx(p_value),
            count == 6,
        )


def test_eval_maps_labels_writes_errors_and_compares_adapters(adapter_directory, capsys):
    rows = [
        {**row, "answer": "yes" if (row["answer"] == "True") != (index < 3) else "no"} for index, row in enumerate(ROWS)
    ]
    arguments = "--data", write_jsonl(rows), "--label-map", "yes=True", "no=False"
    report = json.loads(run_cli(capsys, "eval", adapter_directory, *arguments, "--json", "--errors", "wrong.jsonl"))
    errors = [json.loads(line) for line in Path("wrong.jsonl").read_text().splitlines()]
    assert len(errors) == round(20 * (1 - report["accuracy"])) and {1, 2, 3} <= {record["row"] for record in errors}
    assert [record["confidence"] for record in errors] == sorted(
        (record["confidence"] for record in errors), reverse=True
    )
    assert "Macro F1" in run_cli(capsys, "eval", adapter_directory, *arguments)

    opposite = ReLITForCausalLM.from_pretrained(adapter_directory)
    for weight in opposite.adapter.readout.parameters():
        weight.data.neg_()
    opposite.save_pretrained("opposite")
    output = run_cli(capsys, "eval", adapter_directory, "opposite", *arguments)
    assert f"puts {len(errors)} rows right and {20 - len(errors)} wrong. That is more than chance" in output


@pytest.mark.parametrize("entry_point", ["command", "python"])
def test_model_card_recipe_reproduces_run_and_omits_secrets(entry_point, hub, capsys, tmp_path):
    if entry_point == "command":
        flags = "--backbone", "org/tiny", "--preset", "deduction", "--max-steps", 2, "--seed", 5
        run_cli(capsys, "train", "--data", write_jsonl(ROWS), "--output", "first", *flags)
    else:
        arguments = create_quick_arguments(tmp_path / "first", seed=5, hub_token="hf_private")
        trainer = ReLITTrainer(
            get_relit_model("org/tiny", create_tiny_config("deduction")), arguments, train_dataset=ROWS
        )
        trainer.train()
        trainer.save_model()
    card = Path("first/README.md").read_text()
    assert "has 20 rows" in card and str(tmp_path) not in card and "hf_private" not in card
    Path("recipe.yaml").write_text(
        textwrap.dedent("".join(re.findall(r"^    .*\n", card.split("## Training")[1], re.MULTILINE)))
    )
    run_cli(capsys, "train", "--config", "recipe.yaml", "--data", write_jsonl(ROWS), "--output", "again")
    assert Path("again/model.safetensors").read_bytes() == Path("first/model.safetensors").read_bytes()
