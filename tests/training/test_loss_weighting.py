"""`loss_weighted_sampling`: later epochs draw rows by their training error."""

from pathlib import Path

import numpy as np
import pytest
import torch

from relit_hf import ReLITTrainer
from relit_hf.blocks.sampler import EpochSampler
from relit_hf.text.trees import IGNORE_INDEX
from relit_hf.training.loss_weighting import MIN_WEIGHT, LossWeightedSampler, RowErrors
from tests.distributed import start_two_processes
from tests.tiny import assert_close, create_quick_arguments, create_tiny_model, make_lookup_rows


def test_error_is_complement_of_whole_answer_probability():
    row_errors, logits = RowErrors(4), torch.tensor([0.8, 0.2]).log().expand(2, 2, 2)
    row_errors.record_batch(torch.tensor([3, 1]), logits, torch.tensor([[0, 1], [0, IGNORE_INDEX]]))
    assert row_errors.errors.tolist() == pytest.approx([1, 0.2, 1, 1 - 0.8 * 0.2])


def test_later_epochs_draw_rows_in_proportion_to_error():
    row_errors = RowErrors(100)
    sampler = LossWeightedSampler(EpochSampler([1] * 100, 10, seed=0), row_errors)
    assert sorted(index for index, _ in sampler) == list(range(100))
    row_errors.errors[10:] = 0
    sampler.set_epoch(1)
    counts = np.bincount([index for index, _ in sampler], minlength=100)
    weights = row_errors.errors + MIN_WEIGHT
    assert counts.sum() == 100 and np.abs(counts - weights / weights.mean()).max() <= 1


def test_row_without_answer_has_mean_weight():
    row_errors, logits = RowErrors(3), torch.tensor([0.8, 0.2]).log().expand(3, 1, 2)
    row_errors.record_batch(torch.arange(3), logits, torch.tensor([[0], [1], [IGNORE_INDEX]]))
    assert (row_errors.get_weights(1) - MIN_WEIGHT).tolist() == pytest.approx([0.2, 0.8, 0.5])


def test_weighting_starts_after_curriculum():
    row_errors, distinct_counts = RowErrors(100), []
    row_errors.errors[10:] = 0
    sampler = LossWeightedSampler(EpochSampler([1] * 100, 10, seed=0), row_errors, curriculum_steps=15)
    for epoch in (1, 2):
        sampler.set_epoch(epoch)
        distinct_counts.append(len(set(sampler)))
    assert distinct_counts[0] == 100 > distinct_counts[1]


@pytest.mark.parametrize("checkpoint_step", [4, 6], ids=["epoch boundary", "within epoch"])
def test_resumed_run_equals_uninterrupted_run(checkpoint_step):
    def train_adapter(output_directory, checkpoint=None, loss_weighted_sampling=True):
        options = {"max_steps": 10, "save_strategy": "steps", "save_steps": checkpoint_step, "validation_share": 0}
        args = create_quick_arguments(output_directory, loss_weighted_sampling=loss_weighted_sampling, **options)
        trainer = ReLITTrainer(create_tiny_model("links"), args, train_dataset=make_lookup_rows(16))
        trainer.train(checkpoint)
        return trainer.model.adapter.readout.weight

    expected = train_adapter("whole")
    assert_close(train_adapter("resumed", str(Path("whole", f"checkpoint-{checkpoint_step}"))), expected, 1e-6)
    assert not torch.allclose(train_adapter("uniform", loss_weighted_sampling=False), expected, atol=1e-4)


def train_and_save_row_errors():
    args = create_quick_arguments("out", loss_weighted_sampling=True, per_device_train_batch_size=4, validation_share=0)
    args.max_steps = 6
    trainer = ReLITTrainer(create_tiny_model("links"), args, train_dataset=make_lookup_rows(16))
    trainer.train()
    np.save(f"errors-{args.process_index}.npy", trainer._row_errors.epoch_errors)


def test_distributed_processes_share_errors_of_all_rows():
    start_two_processes(train_and_save_row_errors)
    first_errors, second_errors = (np.load(f"errors-{rank}.npy") for rank in range(2))
    assert np.array_equal(first_errors, second_errors) and (first_errors < 1).all()
