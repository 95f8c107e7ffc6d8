"""Built-in metrics, metrics of `evaluate`, and the text report of `relit eval`."""

import json
from pathlib import Path

import pytest

from relit_hf import evaluate_model
from relit_hf.cli.evaluation_report import format_report
from relit_hf.cli.main import main
from relit_hf.evaluation.errors import build_label_report
from relit_hf.evaluation.external_metrics import ExternalMetric
from relit_hf.evaluation.metrics import compute_confidence_interval, compute_token_f1
from relit_hf.evaluation.scores import summarize_predictions
from relit_hf.inference.prediction import Prediction
from relit_hf.rows import Row
from tests.tiny import create_model_for_rows, make_copy_rows, make_lookup_rows

ROWS = make_lookup_rows(5)
METRIC_SCRIPT = """
import evaluate
import numpy
from datasets import Features, List, Value


class Agreement(evaluate.Metric):
    def _info(self):
        features = Features(predictions={prediction_type}, references={reference_type})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references, scale=1):
        matches = numpy.array([left == right for left, right in zip(predictions, references)])
        return dict(score=scale * matches.mean(), count=matches.sum(), inputs=[predictions, references])
"""


@pytest.fixture(scope="module", autouse=True)
def isolated_evaluate(tmp_path_factory):
    """Keep `evaluate` offline, and its caches out of the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evaluate.config.HF_EVALUATE_OFFLINE", True)
        patch.setattr("evaluate.config.HF_METRICS_CACHE", str(tmp_path_factory.mktemp("metrics")))
        modules_directory = str(tmp_path_factory.mktemp("modules"))
        patch.setattr("evaluate.loading.init_dynamic_modules.__defaults__", ("evaluate_modules", modules_directory))
        yield


def write_metric(prediction_type='Value("string")', reference_type=None):
    script = METRIC_SCRIPT.format(prediction_type=prediction_type, reference_type=reference_type or prediction_type)
    Path("agreement.py").write_text(script)
    return "agreement.py"


@pytest.mark.parametrize(
    ("prediction", "reference", "expected"),
    [
        ("The Eiffel Tower.", "eiffel tower", 1),
        ("red red green", "red blue", 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)),
        ("", "Paris", 0),
        ("-", "+", 0),
        ("A", "A", 1),
    ],
)
def test_token_f1_matches_definition(prediction, reference, expected):
    assert compute_token_f1([prediction], [reference]) == pytest.approx(expected)


@pytest.mark.parametrize(("accuracy", "expected"), [(0.8, (0.4902, 0.9433)), (0, (0, 0.2775)), (1, (0.7225, 1))])
def test_confidence_interval_matches_wilson_formula(accuracy, expected):
    assert compute_confidence_interval(accuracy, 10) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("feature_types", "expected_inputs"),
    [
        (['Value("string")'], [["5", "9"], ["7", "5"]]),
        (['Value("string")', 'List(Value("string"))'], [["5", "9"], [["7"], ["5"]]]),
        (['Value("int32")'], [[0, 2], [1, 0]]),
        (['Value("float")'], [[5.0, 9.0], [7.0, 5.0]]),
    ],
    ids=["text", "reference_lists", "class_ids", "numbers"],
)
def test_external_metric_receives_its_declared_input_type(feature_types, expected_inputs):
    assert ExternalMetric(write_metric(*feature_types)).compute(["5", "9"], ["7", "5"])["inputs"] == expected_inputs


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"metrics": "no_such_metric"}, "Cannot load the metric 'no_such_metric'"),
        ({"metrics": [Path("missing.py")]}, "Cannot load the metric 'missing.py'"),
        ({"metrics": ["agreement.py"], "metric_options": {"scal": 2}}, "unexpected keyword argument 'scal'"),
    ],
)
def test_invalid_metric_fails_before_inference(options, expected_message, monkeypatch):
    write_metric()
    monkeypatch.setattr("relit_hf.evaluation.scores.predict_and_score", lambda *_: pytest.fail("ran inference"))
    with pytest.raises(ValueError, match=expected_message):
        evaluate_model(create_model_for_rows(ROWS), ROWS, **options)


def test_eval_prints_external_metric(adapter_directory, capsys):
    Path("rows.json").write_text(json.dumps(ROWS))
    command = ["eval", str(adapter_directory), "--data", "rows.json", "--metric", write_metric()]
    assert main([*command, "--json", "--metric-options", "scale=100"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["metrics"]["agreement.py"]["score"] == pytest.approx(100 * report["accuracy"])
    assert "token_f1" not in report
    assert main(command) == 0
    assert f"\nagreement.py: score {report['accuracy']:.4f}, count " in capsys.readouterr().out


def test_free_text_report_has_exact_match_and_token_f1(monkeypatch):
    rows = [{**row, "answer": f"very red {index}", "kind": index % 2} for index, row in enumerate(make_copy_rows(4))]
    predictions = [Prediction(text, 1) for text in ("very red 0", "red", "very red 2", "blue")]
    monkeypatch.setattr("relit_hf.evaluation.scores.predict", lambda *_, **__: predictions)
    report = evaluate_model(create_model_for_rows(rows), rows, by="kind")
    assert (report["exact_match"], report["token_f1"], report["by"]["1"]["token_f1"]) == (0.5, 0.625, 0.25)
    header, overall, *_ = format_report(report, "kind")
    assert "exact match" in header and header.endswith("token F1") and overall.endswith("62.5%")


def test_report_prints_77_long_labels_whole_with_most_frequent_confusions():
    labels = [f"balance_not_updated_after_cheque_or_cash_deposit_{index}" for index in range(77)]
    pairs = [*zip(labels, labels[1:] + labels[:1], strict=True), *[(labels[70], labels[3])] * 5]
    rows = [Row(index, "?", answer=expected) for index, (expected, _) in enumerate(pairs)]
    predictions = [Prediction(predicted, 1, {predicted: 0.5}) for _, predicted in pairs]
    report = summarize_predictions(rows, predictions) | build_label_report(rows, predictions)
    lines = format_report(
        report | dict.fromkeys(["accuracy_by_steps", "unfinished", "unsettled", "answers_outside_labels"])
    )
    label_lines = [line for line in lines if line.startswith("balance")]
    assert [line.split()[0] for line in label_lines] == sorted(labels)
    assert len(set(map(len, label_lines))) == 1 and len(label_lines[0]) <= 100
    assert lines[-11].startswith("Most frequent confusions")
    assert lines[-10].split() == ["5", labels[70], "->", labels[3]]
