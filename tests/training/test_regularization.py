import pytest
import torch

from relit_hf import ReLITTrainer, ReLITTrainingArguments
from relit_hf.training.optimizer import MuonAdamW
from tests.tiny import (
    assert_close,
    create_quick_arguments,
    create_tiny_model,
    make_copy_rows,
    make_lookup_rows,
    make_random_ids,
)

ROWS = {"labels": make_lookup_rows(16), "text": make_copy_rows(16)}


def run_training(output_directory, answers="labels", dropout=0.0, **options):
    model = create_tiny_model("general", dropout=dropout)
    arguments = create_quick_arguments(output_directory, answers=answers, logging_steps=1, **options)
    trainer = ReLITTrainer(model, arguments, train_dataset=ROWS[answers], eval_dataset=ROWS[answers])
    trainer.train()
    return trainer


@pytest.mark.parametrize("answers", ROWS)
def test_consistency_has_no_effect_without_dropout(answers, tmp_path):
    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 3}
    baseline, regularized = (run_training(tmp_path, answers, consistency=weight, **options) for weight in (0, 5))
    losses = (torch.tensor([entry["loss"] for entry in run.state.log_history[:-1]]) for run in (baseline, regularized))
    assert_close(*losses, 1e-3)
    assert baseline.model.adapter.updates == regularized.model.adapter.updates


def test_consistency_reduces_variance_from_dropout(tmp_path):
    def measure_output_deviation(weight):
        trainer = run_training(tmp_path, dropout=0.5, consistency=weight, max_steps=30)
        batch = trainer.data_collator(list(trainer.train_dataset))
        probabilities = torch.stack([trainer.model.train()(**batch).logits.softmax(-1) for _ in range(8)])
        return probabilities.std(0)[batch["labels"] >= 0].mean()

    assert measure_output_deviation(10) < 0.7 * measure_output_deviation(0)


@pytest.mark.parametrize("weight", [-1, float("nan"), "2"])
def test_consistency_rejects_invalid_weight(weight):
    with pytest.raises(ValueError, match="consistency must be"):
        ReLITTrainingArguments("out", consistency=weight)


def test_unwhitened_update_has_gradient_direction_and_muon_norm():
    gradient = torch.randn(8, 40, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1, 8)[:, None]
    updates = {}
    for whiten in (True, False):
        weight = updates[whiten] = torch.zeros(8, 40, requires_grad=True)
        weight.grad = gradient.clone()
        MuonAdamW([{"params": [weight], "muon": True, "whiten": whiten}]).step()
    cosine = {
        whiten: torch.cosine_similarity(-update.flatten(), gradient.flatten(), 0) for whiten, update in updates.items()
    }
    assert cosine[True] < 0.9 and cosine[False] > 0.9999
    assert 0.8 < updates[False].norm() / updates[True].norm() < 1.3


def test_whiten_projection_affects_only_projection(tmp_path):
    trainer = run_training(tmp_path, whiten_projection=False, max_steps=1)
    (unwhitened_group,) = [group for group in trainer.optimizer.param_groups if "whiten" in group]
    assert set(unwhitened_group["params"]) == set(trainer.model.adapter.project.parameters())
    with pytest.raises(ValueError, match="another optimizer"):
        ReLITTrainer(create_tiny_model(), create_quick_arguments(tmp_path, whiten_projection=False, optim="sgd"))


def test_consistency_requires_repeated_batch():
    ids = make_random_ids(2, 6)
    with pytest.raises(ValueError, match="same rows"):
        create_tiny_model().train()(ids, labels=ids, consistency=1.0)
