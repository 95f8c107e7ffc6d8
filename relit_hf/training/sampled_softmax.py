"""A sampled softmax for free text, where the full head would cost several times as much as the block."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..text.trees import IGNORE_INDEX, TokenTree

PSEUDOCOUNT = 0.5  # added to each token's count, so that every token has a nonzero probability


class VocabularySampler:
    """Restricts a batch's softmax to its tokens and about `sample_size` others, sampled by frequency in `trees`.

    A token that is sampled with probability p has weight 1/p, so the softmax denominator is unbiased.
    """

    def __init__(self, trees: Sequence[TokenTree], vocab_size: int, sample_size: int) -> None:
        token_counts = np.bincount(np.concatenate([tree.tokens for tree in trees]), minlength=vocab_size)[:vocab_size]
        weights = torch.from_numpy(token_counts + PSEUDOCOUNT)
        # Frequent tokens are always included, and the others share the remainder of `sample_size`.
        sorted_weights = weights.sort(descending=True).values
        scales = (sample_size - torch.arange(sample_size)) / sorted_weights.flip(0).cumsum(0).flip(0)[:sample_size]
        self.probabilities = (weights * scales.max()).clamp(max=1).float()

    def restrict_vocabulary(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return `batch` from `ReLITCollator` with a `vocabulary` into which its labels are indices."""
        targets = batch["labels"]
        batch_token_ids = torch.cat([batch["input_ids"].flatten(), targets.flatten().clamp(min=0)])
        probabilities = self.probabilities.to(targets.device).index_fill(
            0, batch_token_ids.clamp(max=len(self.probabilities) - 1), 1
        )
        vocabulary = probabilities.bernoulli().nonzero()[:, 0]
        labels = torch.where(targets == IGNORE_INDEX, IGNORE_INDEX, torch.searchsorted(vocabulary, targets))
        sampled_inputs = {"vocabulary": vocabulary, "logit_offsets": -probabilities[vocabulary].log()}
        return {**batch, **sampled_inputs, "labels": labels, "shift_labels": labels}
