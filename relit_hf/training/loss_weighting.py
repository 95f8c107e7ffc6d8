"""`loss_weighted_sampling`: after the first epoch, rows are drawn in proportion to their latest training error."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import gather_object
from torch import Tensor

from ..blocks.sampler import EpochSampler
from ..data.collator import PackedRow, ReLITCollator
from ..text.trees import IGNORE_INDEX

MIN_WEIGHT = 0.05  # of a solved row, which would otherwise be forgotten
INDICES_KEY, STATE_FILE = "row_indices", "row_errors.npz"


class RowErrors:
    """For each packed row, 1 less the probability of its answer when it was last trained on."""

    def __init__(self, row_count: int) -> None:
        self.errors = np.ones(row_count)
        self.epoch, self.epoch_errors = 0, self.errors.copy()  # as they were when that epoch began

    def record_batch(self, row_indices: Tensor, logits: Tensor, targets: Tensor) -> None:
        """Every process records the rows of all processes, so that they draw the same order."""
        losses = F.cross_entropy(logits.detach().float().mT, targets, reduction="none").sum(1)
        errors = (1 - (-losses).exp()).masked_fill((targets == IGNORE_INDEX).all(1), torch.nan)[: len(row_indices)]
        for indices, values in gather_object([(row_indices.tolist(), errors.tolist())]):
            self.errors[indices] = values

    def get_weights(self, epoch: int) -> np.ndarray:
        if epoch != self.epoch:
            self.epoch, self.epoch_errors = epoch, self.errors.copy()
        has_error = ~np.isnan(self.epoch_errors)  # a primer's row may have only auxiliary labels
        mean_error = self.epoch_errors[has_error].mean() if has_error.any() else 0
        return np.where(has_error, self.epoch_errors, mean_error) + MIN_WEIGHT

    def save_state(self, checkpoint: str | Path) -> None:
        np.savez(Path(checkpoint, STATE_FILE), errors=self.errors, epoch=self.epoch, epoch_errors=self.epoch_errors)

    def load_state(self, checkpoint: str | Path) -> None:
        """A checkpoint of a run without `loss_weighted_sampling` has no state."""
        if (path := Path(checkpoint, STATE_FILE)).is_file():
            with np.load(path) as state:
                self.errors, self.epoch, self.epoch_errors = state["errors"], int(state["epoch"]), state["epoch_errors"]


class LossWeightedSampler(EpochSampler):
    """The first epoch and any curriculum have the order of `base_sampler`. Later epochs draw with replacement."""

    def __init__(self, base_sampler: EpochSampler, row_errors: RowErrors, curriculum_steps: int = 0) -> None:
        super().__init__(base_sampler.lengths.tolist(), base_sampler.rows_per_update, base_sampler.seed)
        self.base_sampler, self.row_errors = base_sampler, row_errors
        self.first_weighted_epoch = max(1, -(-curriculum_steps * self.rows_per_update // len(self)))

    def shuffle_indices(self, generator: np.random.Generator) -> list[int]:
        weights = self.row_errors.get_weights(self.epoch)
        if self.epoch < self.first_weighted_epoch:
            self.base_sampler.set_epoch(self.epoch)
            return self.base_sampler.shuffle_indices(generator)
        # Systematic sampling: each row's count is within 1 of its expectation.
        thresholds = (np.arange(len(self)) + generator.random()) * weights.mean()
        return generator.permutation(weights.cumsum().searchsorted(thresholds).clip(max=len(self) - 1)).tolist()


class IndexingCollator(ReLITCollator):
    """Adds each row's index in its data set to the batch."""

    def __call__(self, rows: Sequence[PackedRow]) -> dict[str, Any]:
        return super().__call__(rows) | {INDICES_KEY: torch.tensor([row.index for row in rows])}
