"""The classification readout and `ReLITForSequenceClassification`."""

import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, Trainer, TrainingArguments, pipeline

from relit_hf import (
    ReLITConfig,
    ReLITForSequenceClassification,
    ReLITOnnxModel,
    ReLITTrainer,
    answer,
    evaluate_model,
    export_adapter,
    pack_dataset,
    predict,
)
from relit_hf.cli.main import main
from relit_hf.evaluation.scores import predict_and_report
from relit_hf.options import DEFAULT_THINKING
from relit_hf.readouts.classification.discriminant import PENALTIES, fit_discriminant
from relit_hf.rows import to_rows
from tests.tiny import (
    COLORS,
    NAMES,
    assert_close,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_model,
    create_tiny_tokenizer,
)

TEXTS = ["Ann is red", "Bob Cat Dan is blue", "green"]


def make_color_rows(row_count, colors=COLORS[:3], seed=0):
    """The label names the color in the text."""
    rng = random.Random(seed)
    return [
        {"text": " ".join([*rng.choices(NAMES, k=rng.randint(1, 4)), "is", color]), "label": f"says {color}"}
        for color in (colors[index % len(colors)] for index in range(row_count))
    ]


def create_classifier(tokenizer=None, config=None, **options):
    config = config or ReLITConfig(readout="classification", width=16)
    tokenizer = tokenizer or create_tiny_tokenizer()
    return ReLITForSequenceClassification.from_backbone(create_tiny_backbone(), config, tokenizer=tokenizer, **options)


def list_probabilities(model, texts=TEXTS, **options):
    return torch.tensor([list(prediction.probabilities.values()) for prediction in predict(model, texts, **options)])


@pytest.fixture(scope="module")
def classifier_directory(tmp_path_factory, backbone_directory):
    """The result of `relit train` on `text,label` rows."""
    directory = tmp_path_factory.mktemp("classifier")
    lines = ["text,label", *(f"{row['text']},{row['label']}" for row in make_color_rows(90))]
    (directory / "rows.csv").write_text("\n".join(lines))
    options = ["--backbone", str(backbone_directory), "--epochs", "1", "--output", str(directory / "adapter")]
    assert not main(["train", "--data", str(directory / "rows.csv"), *options])
    return directory / "adapter"


def test_trained_classifier_gives_same_probabilities_through_every_entry_point(classifier_directory, capsys):
    model = AutoModel.from_pretrained(classifier_directory)
    assert type(model) is ReLITForSequenceClassification
    assert answer(model, TEXTS[:2]) == ["says red", "says blue"]
    model.config.label_temperature = 20.0  # saturated probabilities would hide a difference
    model.save_pretrained("soft")
    expected, labels = list_probabilities(model), model.config.answer_labels
    assert expected.max() < 0.9
    for padding_side in ("left", "right"):
        inputs = model.tokenizer(TEXTS, padding=True, padding_side=padding_side, return_tensors="pt")
        assert_close(model(**inputs).logits.softmax(-1), expected)
    results = pipeline("text-classification", "soft")(TEXTS, top_k=None, batch_size=2)
    scores = [{entry["label"]: entry["score"] for entry in result} for result in results]
    assert_close(torch.tensor([[row[label] for label in labels] for row in scores]), expected)
    subset = expected[:, [2, 0]]
    assert_close(list_probabilities(model, choices=[labels[2], labels[0]]), subset / subset.sum(1, keepdim=True))
    capsys.readouterr()
    assert not main(["eval", "soft", "--data", str(classifier_directory.with_name("rows.csv")), "--json"])
    assert (
        json.loads(capsys.readouterr().out)["accuracy"] == evaluate_model(model, make_color_rows(90))["accuracy"] == 1
    )
    with pytest.raises(ValueError, match="does not generate"):
        model.generate(inputs["input_ids"])


def test_stock_trainer_trains_on_integer_labels_without_padding_token():
    tokenizer, id2label = create_tiny_tokenizer(), {0: "says red", 1: "says blue", 2: "says green"}
    tokenizer.pad_token = None
    model = create_classifier(tokenizer, id2label=id2label)
    rows = [{**tokenizer(row["text"]), "label": model.config.label2id[row["label"]]} for row in make_color_rows(96)]
    dataset = datasets.Dataset.from_list(rows)
    args = TrainingArguments("out", learning_rate=3e-3, max_steps=30, use_cpu=True, save_strategy="no")
    trainer = Trainer(model, args, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    output = trainer.predict(dataset)
    assert output.predictions.shape == (96, 3) and (output.predictions.argmax(1) == output.label_ids).mean() > 0.95
    trainer.save_model()
    loaded = AutoModelForSequenceClassification.from_pretrained("out", backbone=create_tiny_backbone())
    assert loaded.config.id2label == id2label
    assert_close(list_probabilities(loaded), list_probabilities(model))


def test_from_pretrained_renames_labels_and_validates_their_count(classifier_directory):
    load = AutoModelForSequenceClassification.from_pretrained
    renamed = load(classifier_directory, num_labels=3, id2label={0: "B", 1: "G", 2: "R"})
    assert answer(renamed, TEXTS[:2]) == ["R", "B"]
    with pytest.raises(ValueError, match="has 3 labels, not 5"):
        load(classifier_directory, num_labels=5)
    resized = load(classifier_directory, num_labels=5, ignore_mismatched_sizes=True)
    assert_close(list_probabilities(resized), torch.full((3, 5), 0.2))
    assert resized.config.evaluation is None


def test_from_pretrained_uses_backbone_of_generative_adapter_only_if_labels_are_given(caplog):
    create_tiny_model("general").save_pretrained("generative")
    with pytest.raises(ValueError, match="no classifier"):
        AutoModelForSequenceClassification.from_pretrained("generative", backbone=create_tiny_backbone())
    model = AutoModelForSequenceClassification.from_pretrained(
        "generative", backbone=create_tiny_backbone(), num_labels=4
    )
    assert model(torch.tensor([[5, 6]])).logits.shape == (1, 4) and "only its backbone is used" in caplog.text


@pytest.mark.parametrize(
    ("options", "answers", "expected"),
    [
        ({}, ["10", "2", "0"], ["0", "2", "10"]),
        ({"id2label": {0: "z", 1: "y", 2: "x"}}, [2, 1, 0], ["z", "y", "x"]),
        ({"num_labels": 3}, ["c", "b", "a"], ["a", "b", "c"]),
    ],
    ids=["integers", "class indices", "placeholders"],
)
def test_relit_trainer_takes_labels_from_config_and_rows(options, answers, expected):
    model = create_classifier(**options)
    rows = [{**row, "label": answers[index % 3]} for index, row in enumerate(make_color_rows(30))]
    ReLITTrainer(model, create_quick_arguments("out", max_steps=1), train_dataset=rows).train()
    assert list(model.config.id2label.values()) == expected
    assert answer(model, rows[0]["text"]) == ["x" if "id2label" in options else answers[0]]


def test_further_training_appends_label_and_rolls_back_regression(classifier_directory):
    model = AutoModel.from_pretrained(classifier_directory)
    labels, expected = model.config.answer_labels, list_probabilities(model)
    rows = [{**row, "label": "other"} for row in make_color_rows(30)]
    args = create_quick_arguments("out", max_steps=20, learning_rate=1.0)
    trainer = ReLITTrainer(model, args, train_dataset=rows, eval_dataset=make_color_rows(12))
    assert list(model.config.id2label.values()) == [*labels, "other"]
    trainer.train()
    assert list(model.config.id2label.values()) == labels
    assert_close(list_probabilities(model), expected)


def test_updates_that_do_not_improve_validation_are_undone():
    model, args = create_classifier(), create_quick_arguments("out", learning_rate=10.0)
    ReLITTrainer(model, args, train_dataset=make_color_rows(60), eval_dataset=make_color_rows(30, seed=1)).train()
    assert model.config.evaluation["accuracy"] == 1 and not model.adapter.head.weight[:, -16:].any()


def test_packed_rows_with_shared_context_pool_only_their_own_tokens():
    config = ReLITConfig(readout="classification", prompt_template="{context}\nQuestion: {question}")
    model = create_classifier(config=config, num_labels=1000)
    torch.nn.init.normal_(model.adapter.head.weight, std=0.02)
    rows = [{"context": "Ann is pink.", "question": text} for text in TEXTS]
    inputs = model.tokenizer([model.format_prompt(**row) for row in rows], padding=True, return_tensors="pt")
    assert_close(list_probabilities(model, rows).log(), model(**inputs).logits.log_softmax(-1))


def test_classifier_rejects_invalid_labels():
    for options, message in [
        ({"num_labels": 1}, "2 to 1,000 labels, not 1"),
        ({"id2label": {1: "a", 2: "b"}}, "keys of id2label"),
        ({"id2label": {0: "a", 1: "b"}, "num_labels": 3}, "must agree"),
    ]:
        with pytest.raises(ValueError, match=message):
            create_classifier(**options)
    with pytest.raises(ValueError, match="one class index for each text"):
        create_classifier(num_labels=2)(torch.tensor([[5]]), labels=torch.tensor([[0.0, 1.0]]))


@pytest.mark.parametrize("row_count", [12, 90], ids=["fewer rows than features", "more rows"])
def test_discriminant_equals_textbook_lda(row_count):
    targets, generator = torch.arange(row_count) % 3, torch.Generator().manual_seed(0)
    features = torch.randn(row_count, 20, generator=generator) + 2 * torch.eye(3, 20)[targets]
    features = torch.nn.functional.normalize(features.double())
    weight, bias = fit_discriminant(features, targets, 3)
    means = torch.stack([features[targets == label].mean(0) for label in range(3)])
    scatter = (features - means[targets]).T @ (features - means[targets])
    actual, correlations = features @ weight.T + bias, []
    for penalty in PENALTIES:
        directions = means @ torch.linalg.inv(scatter + penalty * torch.eye(20))
        expected = features @ directions.T - 0.5 * (directions * means).sum(1)
        correlations.append(np.corrcoef(actual.diff().flatten(), expected.diff().flatten())[0, 1])
    assert max(correlations) == pytest.approx(1, abs=1e-9)


@pytest.mark.slow
def test_export_matches_classifier(classifier_directory):
    model = AutoModel.from_pretrained(classifier_directory, dtype=torch.float32)
    model.config.label_temperature = 20.0
    export_adapter(model, "exported")
    assert_close(list_probabilities(ReLITOnnxModel(Path("exported"))), list_probabilities(model), 2e-3)


def test_evaluation_with_many_labels_runs_backbone_once():
    rows = make_color_rows(60, colors=[f"red {index}" for index in range(30)])
    model, row_counts = create_classifier(), []
    pack_dataset(model, rows)
    predictions = predict(model, rows)
    model.backbone.model.layers[0].register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    _, _, scored_predictions = predict_and_report(model, to_rows(rows), DEFAULT_THINKING, None, None, [], False)
    assert sum(row_counts) == len(rows)
    for actual, expected in zip(scored_predictions, predictions, strict=True):
        assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
