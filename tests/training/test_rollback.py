import pytest
import torch

from relit_hf import ReLITForCausalLM, ReLITTrainer, evaluate_model, predict
from tests.tiny import create_quick_arguments, make_lookup_rows

VALIDATION_ROWS = make_lookup_rows(15, seed=3)
# Inverted answers, a new label and a row without a context
HARMFUL_ROWS = [*make_lookup_rows(5, answers=("Maybe", "True")), {"question": "Bob", "answer": "Maybe"}]


def create_harmful_trainer(model, validation_rows):
    args = create_quick_arguments("out", max_steps=10, learning_rate=0.02)
    return ReLITTrainer(model, args, train_dataset=HARMFUL_ROWS, eval_dataset=validation_rows)


@pytest.mark.parametrize("new_label_rows", [[], HARMFUL_ROWS[:1]], ids=["known_labels", "new_label"])
def test_rollback_restores_state_from_before_trainer_construction(adapter_directory, new_label_rows):
    model, original = (ReLITForCausalLM.from_pretrained(adapter_directory) for _ in range(2))
    rows = [*VALIDATION_ROWS, *new_label_rows]
    trainer = create_harmful_trainer(model, rows)
    assert "Maybe" in model.config.answer_labels and model.config.context_optional
    trainer.train()
    assert model.config.to_dict() | {"evaluation": None} == original.config.to_dict() | {"evaluation": None}
    torch.testing.assert_close(model.adapter.state_dict(), original.adapter.state_dict(), rtol=0, atol=0)
    assert predict(model, rows) == predict(original, rows)
    expected_accuracy = evaluate_model(original, rows)["accuracy"]
    assert model.config.evaluation["accuracy"] == trainer.evaluate()["eval_accuracy"] == expected_accuracy


def test_trainer_learns_new_label_in_run_after_rollback(adapter_directory):
    model = ReLITForCausalLM.from_pretrained(adapter_directory)
    trainer = create_harmful_trainer(model, VALIDATION_ROWS)
    trainer.train()
    assert "Maybe" not in model.config.answer_labels
    trainer.rolls_back_regression = False
    trainer.train()
    assert "Maybe" in {prediction.text for prediction in predict(model, HARMFUL_ROWS)}
