"""`relit export` for head readouts, and the conditions under which nothing is written."""

import json
from pathlib import Path

import onnx
import pytest
import torch

from relit_hf import ReLITForCausalLM, ReLITOnnxModel, export_adapter, predict
from relit_hf.cli.main import main
from relit_hf.onnx import export
from relit_hf.pretrained.word_roles import ASK, READ, UNREAD
from relit_hf.text.words import hash_words
from tests.onnx.light_install import run_light_commands
from tests.tiny import create_model_for_rows, make_copy_rows, make_lookup_rows

ROWS = [
    *make_lookup_rows(8),
    {"context": "Ann is red. Bob is very very blue. " * 9, "question": "Bob is red", "answer": "True"},
]


def assert_same_predictions(model, exported, **options):
    for expected, actual in zip(predict(model, ROWS, **options), predict(exported, ROWS, **options), strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=0.01)
        assert (actual.text, actual.steps, actual.settled) == (expected.text, expected.steps, expected.settled)
        assert (actual.reason, actual.evidence) == (expected.reason, expected.evidence)


def test_link_export_matches_answers_abstentions_and_evidence_without_pytorch():
    rows = [{**row, "answer": ("True", "False", "Unknown", "Unsure")[index % 4]} for index, row in enumerate(ROWS)]
    model = create_model_for_rows(rows, "links", stemmer="lemmas", compare_numbers=True, single_source=True)
    word_hashes = [str(key) for key in hash_words("Ann Bob is red blue very", "lemmas")]
    model.config.update({"common_words": dict.fromkeys(word_hashes, 100), "name_words": word_hashes[:2]})
    torch.nn.init.normal_(model.adapter.block.hint_head)
    model.config.update({"says_unsure": True, "hint_labels": [READ, UNREAD, ASK], "label_temperature": 0.5})
    export_adapter(model, "out")
    exported = ReLITOnnxModel.from_pretrained("out")
    for options in ({"explain": True}, {"choices": ["False", "True"]}, {"thinking_steps": 3, "halt_threshold": 0.99}):
        assert_same_predictions(model, exported, **options)
    assert not any(str(Path(__file__).parents[2]).encode() in path.read_bytes() for path in Path("out").iterdir())

    commands = ["predict", "out", "--data", "-", "--explain"], ["eval", "out", "--data", "-"]
    result = run_light_commands(*commands, rows=ROWS)
    actual = [(record["prediction"], record["reason"]) for record in map(json.loads, result.stdout.splitlines())]
    assert actual == [(prediction.text, prediction.reason) for prediction in predict(model, ROWS)]
    assert any(reason for _, reason in actual)
    assert "The light install runs only" in result.stderr


@pytest.mark.slow
def test_export_command_preserves_halting_of_trained_attention_block(adapter_directory, capsys):
    assert main(["export", str(adapter_directory), "--output", "out", "--thinking-steps", "4"]) == 0
    byte_count = sum(path.stat().st_size for path in Path("out").iterdir())
    assert f"Exported {byte_count / 1e6:.1f} MB to out." in capsys.readouterr().err
    model = ReLITForCausalLM.from_pretrained(adapter_directory, thinking_steps=4)
    exported = ReLITOnnxModel.from_pretrained("out")
    for options in ({"halt_threshold": 0.9}, {"thinking_steps": 2}):
        assert_same_predictions(model, exported, **options)
    with pytest.raises(ValueError, match="holds 4 thinking steps"):
        predict(exported, ROWS, thinking_steps=5)
    assert main(["export", str(adapter_directory), "--output", "out"]) == 1 and "is in use" in capsys.readouterr().err


@pytest.mark.slow
def test_int8_export_holds_only_required_layers_and_scores_long_labels():
    rows = make_lookup_rows(8, answers=("very likely", "very not likely"))
    rows += make_lookup_rows(4, answers=("not", "very likely"))
    model = create_model_for_rows(rows, "inference", taps=[1], thinking_steps=1)
    report = export_adapter(model, "out", int8=True, rows=rows)
    assert 0 < report["mean_difference"] < 0.02
    initializers = onnx.load("out/anchor.onnx").graph.initializer
    code_count = sum(len(tensor.raw_data) for tensor in initializers if tensor.data_type == onnx.TensorProto.UINT8)
    modules = model.get_input_embeddings(), model.backbone.model.layers[0], model.adapter.project
    assert code_count == sum(weight.numel() for module in modules for weight in module.parameters() if weight.ndim == 2)


def test_export_with_different_probabilities_is_not_written(monkeypatch):
    monkeypatch.setattr(export, "_write_graph", lambda *_: None)
    monkeypatch.setattr(export, "RecordingOnnxModel", lambda _: create_model_for_rows(ROWS, "general"))
    with pytest.raises(ValueError, match="differ from the adapter's"):
        export_adapter(create_model_for_rows(ROWS, "deduction"), "out")
    assert not list(Path().iterdir())


def test_export_rejects_unsupported_adapter():
    free_text_rows = [{**row, "answer": str(index)} for index, row in enumerate(make_copy_rows(30))]
    with pytest.raises(ValueError, match="free text with readout='residual'"):
        export_adapter(create_model_for_rows(free_text_rows), "out")
    with pytest.raises(ValueError, match="nothing to store in 8 bits"):
        export_adapter(create_model_for_rows(ROWS, "deduction"), "out", int8=True)
