"""Adapters that share the frozen layers' output in the server."""

from argparse import Namespace
from pathlib import Path

import pytest

from relit_hf import ReLITOnnxModel, ReLITTrainer, get_relit_model, predict
from relit_hf.backbone.layers import find_decoder_layers
from relit_hf.cli.serve import load_models
from relit_hf.serving import shared_features
from relit_hf.serving.shared_features import share_features
from tests.tiny import (
    create_lora_backbone,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_lookup_rows,
)

ROWS = make_lookup_rows(6)[::2][:3] + make_lookup_rows(6)[1::2][3:]  # one question for each context
TEXT_ROWS = [{"question": row["context"], "answer": row["answer"]} for row in ROWS]


def train_model(backbone, rows, seed=0, **options):
    model = get_relit_model(backbone, create_tiny_config(**options), tokenizer=create_tiny_tokenizer())
    arguments = create_quick_arguments("output", max_steps=2, seed=seed, learning_rate=0.05)
    ReLITTrainer(model, arguments, train_dataset=rows).train()
    return model.eval()


def record_batch_sizes(backbone):
    batch_sizes = []
    find_decoder_layers(backbone)[0].mlp.register_forward_hook(lambda _, args, __: batch_sizes.append(len(args[0])))
    return batch_sizes


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"preset": "general", "readout": "classification"}, TEXT_ROWS),
        ({"preset": "general"}, ROWS),
        ({"preset": "residual"}, ROWS),
    ],
    ids=["classification", "injection", "residual"],
)
def test_second_adapter_runs_frozen_layers_only_on_new_rows(options, rows):
    backbone = create_tiny_backbone()
    models = {f"seed{seed}": train_model(backbone, rows, seed, **options) for seed in range(2)}
    expected = {name: predict(model, rows) for name, model in models.items()}
    assert expected["seed0"][0].probabilities != pytest.approx(expected["seed1"][0].probabilities, abs=2e-3)
    shared_models, batch_sizes = share_features(models), record_batch_sizes(backbone)
    for name, row_count in (("seed0", 4), ("seed1", 6), ("seed0", 6)):
        for actual, reference in zip(predict(shared_models[name], rows[:row_count]), expected[name], strict=False):
            assert actual.probabilities == pytest.approx(reference.probabilities, abs=1e-3)
    assert batch_sizes == [4, 2]


@pytest.mark.parametrize("first_paths", [[], ["joint_lora"]])
def test_served_classifiers_with_different_labels_share_frozen_layers(first_paths, backbone_directory):
    create_tiny_model("general", create_lora_backbone()).save_pretrained("joint_lora")
    for name in ("first", "second"):
        rows = [{**row, "answer": f"{name} {row['answer']}"} for row in TEXT_ROWS]
        train_model(create_tiny_backbone(), rows, preset="general", readout="classification").save_pretrained(name)
    export_path = str(Path(__file__).parents[1] / "fixtures" / "formats" / "onnx-2-chat")
    paths = [*first_paths, "first", export_path, "second"]
    models = load_models(Namespace(adapters=paths, backbone=str(backbone_directory)))
    assert list(models) == paths and isinstance(models[export_path], ReLITOnnxModel)
    assert models["first"].backbone is models["second"].backbone
    batch_sizes = record_batch_sizes(models["first"].backbone)
    for name in ("first", "second"):
        assert predict(models[name], TEXT_ROWS[:1])[0].text.startswith(name)
    assert batch_sizes == [1]


def test_adapters_that_read_different_layers_are_not_wrapped():
    backbone = create_tiny_backbone()
    models = {str(layer): train_model(backbone, ROWS, preset="residual", taps=[layer]) for layer in (1, 2)}
    assert all(model is models[name] for name, model in share_features(models).items())


def test_row_larger_than_cache_is_answered(monkeypatch):
    monkeypatch.setattr(shared_features, "MAX_CACHED_BYTES", 10)
    model = train_model(create_tiny_backbone(), ROWS, preset="residual")
    (actual,) = predict(share_features({"first": model, "second": model})["first"], ROWS[:1])
    assert actual.probabilities == pytest.approx(predict(model, ROWS[:1])[0].probabilities, abs=1e-3)
