"""The link runtime's cache of sentence encodings."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from relit_hf import ReLITOnnxModel, predict
from relit_hf.blocks.links import onnx_encoder

EXPORT = Path(__file__).parents[1] / "fixtures" / "formats" / "onnx-1-links"
RULES = "Bob is blue. Cat is very very green. Bob is blue. Dan is not pink."
ROWS = [
    {"context": f"{RULES} Ann is red.", "question": "Ann is red"},
    {"context": f"Ann is pink. {RULES * 4}", "question": "Bob is blue"},
    {"context": "Ann is " + "very " * 100 + "red.", "question": "Ann"},
]


@pytest.mark.parametrize("max_cached_words", [100, 1000])
def test_cached_encodings_change_no_prediction(max_cached_words, monkeypatch):
    expected_predictions = [predict(ReLITOnnxModel(EXPORT), [row])[0] for row in ROWS]
    monkeypatch.setattr(onnx_encoder, "MAX_CACHED_WORDS", max_cached_words)
    model = ReLITOnnxModel(EXPORT)
    for _ in range(2):
        for actual, expected in zip(predict(model, ROWS), expected_predictions, strict=True):
            assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-5)
            assert actual.steps == expected.steps
    assert 0 < sum(encoding.routes.shape[1] for encoding in model.runner.encoder.cache.values()) <= max_cached_words


def test_only_new_sentences_are_encoded():
    model = ReLITOnnxModel(EXPORT)
    predict(model, ROWS[:1])
    model.runner.encoder.run_graph = run_graph = Mock(wraps=model.runner.encoder.run_graph)
    predict(model, ROWS[:1])
    run_graph.assert_not_called()
    predict(model, [{"context": f"{RULES} Ann is green.", "question": "Ann is red"}])
    assert run_graph.call_args.kwargs["x"].shape[:2] == (1, 3)
