from statistics import fmean

import pytest
import torch

from relit_hf import ReLITCollator, ReLITTrainer, get_relit_model, pack_dataset
from relit_hf.text.trees import IGNORE_INDEX
from relit_hf.training.sampled_softmax import VocabularySampler
from tests.tiny import (
    VOCAB_SIZE,
    create_quick_arguments,
    create_tiny_backbone,
    create_tiny_config,
    create_tiny_model,
    create_tiny_tokenizer,
    make_copy_rows,
    set_torch_seed,
)

ROWS = [{**row, "answer": f"{row['answer']} {index}"} for index, row in enumerate(make_copy_rows(40))]


@pytest.fixture
def model_batch_and_trees():
    model = create_tiny_model(dropout=0.0, overthink_rate=0.0)
    data = pack_dataset(model, ROWS)
    return model, ReLITCollator(model)([data[0], data[1]]), [pack.tree for pack in data.packs]


def test_sample_has_requested_size_and_includes_batch_tokens(model_batch_and_trees):
    _, batch, trees = model_batch_and_trees
    sampler = VocabularySampler(trees, VOCAB_SIZE, 100)
    assert sampler.probabilities.sum() == pytest.approx(100) and sampler.probabilities.min() > 0
    sampled_batch, is_scored = sampler.restrict_vocabulary(batch), batch["labels"] != IGNORE_INDEX
    assert torch.equal(sampled_batch["labels"] != IGNORE_INDEX, is_scored)
    assert torch.equal(sampled_batch["vocabulary"][sampled_batch["labels"][is_scored]], batch["labels"][is_scored])
    assert not sampled_batch["logit_offsets"][sampled_batch["labels"][is_scored]].any()


def test_sampled_loss_approximates_full_loss(model_batch_and_trees):
    model, batch, trees = model_batch_and_trees
    sampler = VocabularySampler(trees, VOCAB_SIZE, 100)
    samples = [sampler.restrict_vocabulary(batch) for _ in range(30)]
    full_loss = model.train()(**batch).task_loss.item()
    assert fmean(model(**sample).task_loss.item() for sample in samples) == pytest.approx(full_loss, abs=0.08)
    assert model(**{**samples[0], "logit_offsets": None}).task_loss < full_loss - 0.5


def test_sampled_softmax_training_matches_full_softmax():
    losses, logit_counts = [], []
    for sample_size in (0, 64):
        backbone = create_tiny_backbone()
        set_torch_seed()
        model = get_relit_model(backbone, create_tiny_config(), tokenizer=create_tiny_tokenizer())
        model.register_forward_hook(lambda _, __, output: logit_counts.append(output.logits.shape[-1]))
        args = create_quick_arguments("out", sampled_tokens=sample_size, max_steps=60, learning_rate=0.01)
        ReLITTrainer(model, args, train_dataset=ROWS).train()
        assert (logit_counts[-1] < 100) == bool(sample_size)
        losses.append(model.config.evaluation["loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.1) and losses[0] < 4


def test_label_smoothing_uses_full_vocabulary():
    model, logit_counts = create_tiny_model(label_smoothing=0.1), []
    model.register_forward_hook(lambda _, __, output: logit_counts.append(output.logits.shape[-1]))
    ReLITTrainer(model, create_quick_arguments("out", sampled_tokens=64, max_steps=1), train_dataset=ROWS).train()
    assert logit_counts == [VOCAB_SIZE]
