"""Label detection and normalization."""

import pytest
from transformers import AutoModel

from relit_hf import ReLITTrainer, answer, evaluate_model, pack_dataset, predict
from tests.tiny import (
    create_model_for_rows,
    create_quick_arguments,
    create_tiny_model,
    make_copy_rows,
    make_lookup_rows,
)


def make_rows_with_answers(answers):
    return [{"context": f"Ann is {index}.", "question": "Bob", "answer": text} for index, text in enumerate(answers)]


def test_label_spellings_merge_in_training_and_evaluation(caplog):
    rows = make_rows_with_answers(
        ["Yes", "Yes", "yes", "YES.", "not sure", "not sure", "not  sure", "Not\u00a0sure"] * 2
    )
    model = create_model_for_rows(rows)
    assert model.config.answer_labels == ["Yes", "not sure"] and "'yes' as 'Yes'" in caplog.text
    report = evaluate_model(model, rows)
    assert (report["answers_outside_labels"], report["majority"]) == (0, 0.5)
    normalized_rows = [{**row, "answer": "Yes" if row["answer"][0] in "Yy" else "not sure"} for row in rows]
    assert report["accuracy"] == evaluate_model(model, normalized_rows)["accuracy"]


def test_label_detection_separates_large_label_sets_from_duplicated_text():
    labels = [f"kind {number}" for number in range(80)]
    model = create_model_for_rows(make_rows_with_answers(labels * 10))
    (prediction,) = predict(model, [{"context": "Ann", "question": "Bob"}])
    assert sorted(prediction.probabilities) == sorted(labels) and sum(
        prediction.probabilities.values()
    ) == pytest.approx(1, 1e-4)
    assert create_model_for_rows(make_rows_with_answers(labels * 2)).config.answer_labels is None


def test_label_detection_tolerates_one_singleton():
    assert create_model_for_rows(make_rows_with_answers(["a", "b"] * 8 + ["c"])).config.answer_labels == ["a", "b", "c"]


def test_continued_training_adds_new_label(adapter_directory):
    model, rows = AutoModel.from_pretrained(adapter_directory), make_lookup_rows(8)
    ReLITTrainer(model, create_quick_arguments("out"), train_dataset=[*rows, {**rows[0], "answer": "Unknown"}]).train()
    assert model.config.answer_labels == ["False", "True", "Unknown"]
    assert set(answer(model, rows)) <= {"False", "True", "Unknown"}


def test_continued_training_preserves_free_text_mode():
    model = create_tiny_model("deduction")
    ReLITTrainer(model, create_quick_arguments("out", answers="text"), train_dataset=make_copy_rows(8)).train()
    ReLITTrainer(model, create_quick_arguments("out"), train_dataset=make_lookup_rows(8))
    assert model.config.answer_labels is None


def test_rejected_rows_do_not_modify_config(adapter_directory):
    model = AutoModel.from_pretrained(adapter_directory)
    original_config, invalid_rows = (
        model.config.to_dict(),
        [{"context": "Bob " * 300, "question": "Bob", "answer": "Maybe"}],
    )
    for prepare in (
        lambda: ReLITTrainer(model, train_dataset=invalid_rows),
        lambda: pack_dataset(model, invalid_rows, train=True),
    ):
        with pytest.raises(ValueError, match="Row 1 has"):
            prepare()
    assert model.config.to_dict() == original_config


@pytest.mark.parametrize("placeholder", [-1, "-1", None])
def test_trainer_predicts_split_with_placeholder_labels(adapter_directory, placeholder):
    model, rows = AutoModel.from_pretrained(adapter_directory), make_lookup_rows(3)
    output = ReLITTrainer(model, create_quick_arguments("out")).predict(
        [{**row, "answer": placeholder} for row in rows]
    )
    assert output.predictions.tolist() == answer(model, rows) and "test_accuracy" not in output.metrics
