"""ONNX exports of earlier releases still load and give their recorded predictions."""

import json
from pathlib import Path

import pytest

from relit_hf import ReLITOnnxModel, predict

FIXTURES = Path(__file__).parents[1] / "fixtures" / "formats"


@pytest.mark.parametrize("name", ["onnx-1-attention", "onnx-1-links"])
def test_onnx_fixture_reproduces_probabilities(name):
    pytest.importorskip("onnxruntime")
    records = json.loads((FIXTURES / name / "expected.json").read_text())
    rows = [{"context": record["context"], "question": record["question"]} for record in records]
    predictions = predict(ReLITOnnxModel.from_pretrained(FIXTURES / name), rows)
    for prediction, expected in zip(predictions, records, strict=True):
        assert prediction.probabilities == pytest.approx(expected["probabilities"], abs=1e-5)
        assert prediction.steps == expected["steps"]
