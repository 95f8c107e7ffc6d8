"""A large batch of an injection adapter runs in several passes, with the same update."""

import pytest
import torch

from relit_hf import ReLITTrainer
from relit_hf.training import micro_batches
from tests.tiny import assert_close, create_quick_arguments, create_tiny_model, make_copy_rows, make_lookup_rows


def train_and_record_passes(rows, trainer_class=ReLITTrainer, **options):
    """Return the adapter's weights, the logged losses, and the token count of each forward pass."""
    model, token_counts = create_tiny_model("general", dropout=0.0), []
    args = create_quick_arguments("out", optim="sgd", learning_rate=0.1, max_steps=2, logging_steps=2, **options)
    trainer = trainer_class(model, args, train_dataset=rows)
    model.register_forward_pre_hook(
        lambda _, __, inputs: token_counts.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    trainer.train()
    losses = torch.tensor([trainer.state.log_history[0][name] for name in ("loss", "task_loss")])
    return dict(model.adapter.named_parameters()), losses, token_counts


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (make_lookup_rows(40), {}),
        (make_copy_rows(40), {"answers": "text", "gradient_accumulation_steps": 2}),
        (make_lookup_rows(40), {"consistency": 0.5}),
    ],
    ids=["packed labels", "text with accumulation", "consistency"],
)
def test_split_batch_gives_same_update_and_losses(rows, options, monkeypatch):
    expected_weights, expected_losses, unsplit_token_counts = train_and_record_passes(
        rows, validation_share=0, **options
    )
    monkeypatch.setattr(micro_batches, "MAX_MICRO_BATCH_TOKENS", 100)
    weights, losses, split_token_counts = train_and_record_passes(rows, validation_share=0, **options)
    assert max(split_token_counts) <= 100 * (2 if "consistency" in options else 1) < min(unsplit_token_counts)
    assert_close(weights, expected_weights, 1e-5)
    assert_close(losses, expected_losses, 1e-4)


def test_subclass_with_custom_loss_gets_whole_batches(monkeypatch):
    class RegularizedTrainer(ReLITTrainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options) + model.adapter.z0.square().sum()

    monkeypatch.setattr(micro_batches, "MAX_MICRO_BATCH_TOKENS", 100)
    assert len(train_and_record_passes(make_lookup_rows(40), RegularizedTrainer, validation_share=0)[2]) == 2
