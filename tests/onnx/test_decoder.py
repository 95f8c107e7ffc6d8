"""Exports of the injection readout, which decode and score with a key-value cache."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import onnx
import pytest

from relit_hf import ReLITOnnxModel, export_adapter, predict
from relit_hf.onnx.runtime.chat_template import compile_chat_template
from relit_hf.onnx.verification import RecordingOnnxModel, compare_predictions, predict_reference_rows
from relit_hf.readouts.injection import onnx_runner
from tests.onnx.light_install import run_light_commands
from tests.tiny import create_model_for_rows, create_tiny_backbone, make_copy_rows, make_lookup_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*reached their limit of tokens")

CONVERSATIONS = [
    {"messages": [{"role": "user", "content": row["context"]}, {"role": "assistant", "content": f"very {index}"}]}
    for index, row in enumerate(make_copy_rows(12))
]
LABELED_ROWS = [
    *make_lookup_rows(6, answers=("very likely", "very not likely")),
    *make_lookup_rows(3, seed=1, answers=("not", "very likely")),
]


def create_small_backbone(model_type="llama", **options):
    """Two layers with tied embeddings, whose weights come from a bfloat16 checkpoint."""
    backbone = create_tiny_backbone(model_type, num_hidden_layers=2, tie_word_embeddings=True, **options)
    for weight in backbone.parameters():
        weight.data = weight.data.bfloat16().float()
    return backbone


def get_initializers(directory):
    return onnx.load(Path(directory, "decoder.onnx")).graph.initializer


@pytest.fixture(scope="module")
def chat_export(tmp_path_factory):
    backbone = create_small_backbone("mistral", sliding_window=12)
    model = create_model_for_rows(CONVERSATIONS, "general", backbone, injection_layers=[1, 2], max_answer_tokens=12)
    # Many end tokens make the rows of a batch finish at different steps.
    model.generation_config.update(eos_token_id=list(range(0, 384, 11)), repetition_penalty=1.3)
    directory = tmp_path_factory.mktemp("chat") / "export"
    report = export_adapter(model, directory, rows=CONVERSATIONS[:4])
    assert report["same_answers"] == 4 and report["mean_difference"] < 1e-5
    assert report["bytes"] == sum(path.stat().st_size for path in directory.iterdir())
    return model, directory


@pytest.mark.parametrize("chunk_size", [512, 7])
def test_chat_export_generates_the_same_greedy_tokens(chat_export, chunk_size, monkeypatch):
    model, directory = chat_export
    monkeypatch.setattr(onnx_runner, "PREFILL_CHUNK_SIZE", chunk_size)
    expected = predict(model, CONVERSATIONS)
    assert {prediction.finished for prediction in expected} == {True, False}
    assert predict(ReLITOnnxModel(directory), CONVERSATIONS) == expected


def test_chat_export_scores_choices(chat_export, monkeypatch):
    model, directory = chat_export
    monkeypatch.setattr(onnx_runner, "PREFILL_CHUNK_SIZE", 2)
    for choices in (["red", "blue"], ["very red", "very likely blue", "very likely pink", "not"]):
        predictions = (predict(each, CONVERSATIONS, choices=choices) for each in (model, ReLITOnnxModel(directory)))
        for expected, actual in zip(*predictions, strict=True):
            assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


def test_chat_export_runs_without_pytorch(chat_export):
    model, directory = chat_export
    result = run_light_commands(["predict", str(directory), "--data", "-"], rows=CONVERSATIONS)
    expected = [prediction.text for prediction in predict(model, CONVERSATIONS)]
    assert [json.loads(line)["prediction"] for line in result.stdout.splitlines()] == expected


def test_export_stores_each_backbone_matrix_once_in_16_bits(chat_export):
    model, directory = chat_export
    stored = [tensor for tensor in get_initializers(directory) if tensor.data_type == onnx.TensorProto.BFLOAT16]
    matrices = [weight for weight in model.backbone.parameters() if weight.ndim == 2]
    assert sum(len(tensor.raw_data) for tensor in stored) == sum(2 * weight.numel() for weight in matrices)
    assert sum(384 in tensor.dims for tensor in get_initializers(directory)) == 1


def test_export_rejects_other_thinking_steps(chat_export):
    with pytest.raises(ValueError, match=r"fixed to thinking_steps=1 .* got 3"):
        predict(ReLITOnnxModel(chat_export[1]), CONVERSATIONS, thinking_steps=3)


@pytest.mark.slow
def test_labeled_export_in_8_bits_matches_probabilities():
    options = {"injection_layers": [1], "thinking_steps": 2}
    model = create_model_for_rows(LABELED_ROWS, "general", create_small_backbone(), **options)
    report = export_adapter(model, "out", int8=True, rows=LABELED_ROWS)
    assert 0 < report["mean_difference"] < 0.02
    codes = [tensor for tensor in get_initializers("out") if tensor.data_type == onnx.TensorProto.UINT8]
    assert sum(len(tensor.raw_data) for tensor in codes) >= sum(
        weight.numel() for weight in model.backbone.parameters() if weight.ndim == 2
    )
    assert not any(tensor.dims == [384, 32] for tensor in get_initializers("out"))


def test_export_rejects_recurrent_backbone():
    backbone = create_tiny_backbone("lfm2", layer_types=["conv", "full_attention"] * 2)
    with pytest.raises(ValueError, match="cache of its lfm2 backbone"):
        export_adapter(create_model_for_rows(LABELED_ROWS, "general", backbone), "out")


@pytest.mark.parametrize(
    ("name", "value"), [("no_repeat_ngram_size", 2), ("forced_eos_token_id", 0), ("guidance_scale", 1.5)]
)
def test_export_rejects_unsupported_generation_setting(name, value):
    model = create_model_for_rows(CONVERSATIONS, "general")
    model.generation_config.update(min_length=0, encoder_repetition_penalty=1.0, **{name: value})
    with pytest.raises(ValueError, match=f"sets {name}={value}"):
        export_adapter(model, "out")


def test_export_without_prompt_template_selects_template_by_context(chat_export, monkeypatch):
    model, directory = chat_export
    monkeypatch.setattr(model.config, "prompt_template", None)
    config_path = shutil.copytree(directory, Path("plain")) / "relit_onnx.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"prompt_template": None}))
    rows = [{"context": "Ann is red.", "question": "What colour?"}, {"question": "What colour?"}]
    assert predict(ReLITOnnxModel(Path("plain")), rows) == predict(model, rows)


def test_verification_decodes_each_row_once_and_rejects_other_prompt_tokens(chat_export):
    model, directory = chat_export
    references, exported = predict_reference_rows(model, CONVERSATIONS[:2]), RecordingOnnxModel(directory)
    exported.runner.create_cache = Mock(wraps=exported.runner.create_cache)
    assert compare_predictions(model, exported, references)["mean_difference"] < 1e-5
    exported.runner.create_cache.assert_called_once_with(2)
    exported.tokenizer.chat_template = compile_chat_template("{{ messages[0].content }}")
    with pytest.raises(ValueError, match="row 1 other prompt tokens"):
        compare_predictions(model, exported, references)


def test_saved_chat_export_reproduces_its_answers():
    directory = Path(__file__).parents[1] / "fixtures" / "formats" / "onnx-2-chat"
    records = json.loads((directory / "expected.json").read_text())
    predictions = predict(ReLITOnnxModel(directory), [record["question"] for record in records])
    assert [prediction.text for prediction in predictions] == [record["prediction"] for record in records]
