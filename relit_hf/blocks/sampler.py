"""The default order of the packed rows in training."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

MAX_SORTED_UPDATES = 32


class EpochSampler(torch.utils.data.Sampler[tuple[int, int]]):
    """Yields (index, epoch). The rows of one update have similar lengths, so they need little padding."""

    def __init__(self, lengths: Sequence[int], rows_per_update: int, seed: int, shuffle: bool = True) -> None:
        self.lengths, self.rows_per_update, self.seed, self.shuffle = np.array(lengths), rows_per_update, seed, shuffle
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        generator = np.random.default_rng([self.seed, self.epoch])
        indices = self.shuffle_indices(generator) if self.shuffle else range(len(self))
        return iter([(index, self.epoch) for index in indices])

    def shuffle_indices(self, generator: np.random.Generator) -> list[int]:
        batch_size, order = self.rows_per_update, generator.permutation(len(self))
        batched, remainder = np.split(order, [len(order) // batch_size * batch_size])
        # Sorting most of a small data set would give the same few batches in every epoch.
        window_size = batch_size * min(MAX_SORTED_UPDATES, max(1, len(batched) // batch_size // 8))
        for start in range(0, len(batched), window_size):
            window = batched[start : start + window_size]
            window[:] = window[np.argsort(self.lengths[window], kind="stable")]
        return [*generator.permutation(batched.reshape(-1, batch_size)).flatten().tolist(), *remainder.tolist()]
