"""The order of the packed rows when the link block trains."""

from typing import Any

import numpy as np

from ..sampler import EpochSampler
from .distance_labels import find_reversed_questions

MAX_GROUP_SIZE = 8


class SameContextSampler(EpochSampler):
    """Puts several questions about one context in one update, as each question is packed alone.

    Rows that differ only in their question cancel most of each other's gradient noise. Without that, the block can
    stay at chance for thousands of updates. The first `curriculum_steps` updates draw from the shorter rows.
    """

    def __init__(self, dataset: Any, rows_per_update: int, seed: int, shuffle: bool, curriculum_steps: int) -> None:
        super().__init__(dataset.lengths, rows_per_update, seed, shuffle)
        self.groups, self.curriculum_steps = dataset.group_by_context(), curriculum_steps
        prompts = [tree.words for tree in dataset.trees]
        sentence_counts = np.array([words["sentence"][-1] for words in prompts])
        self.sorted_indices = np.argsort(sentence_counts + np.random.default_rng(seed).random(len(prompts)))
        self.forward_indices = self.sorted_indices
        if curriculum_steps:
            self.forward_indices = self.sorted_indices[~find_reversed_questions(prompts)[self.sorted_indices]]

    def shuffle_indices(self, generator: np.random.Generator) -> list[int]:
        chunks = []
        for group in self.groups:
            chunks += np.array_split(generator.permutation(group), -(-len(group) // MAX_GROUP_SIZE))
        order = np.concatenate([chunks[index] for index in generator.permutation(len(chunks))])
        completed_updates = self.epoch * len(order) / self.rows_per_update
        for index in range(min(len(order), round((self.curriculum_steps - completed_updates) * self.rows_per_update))):
            progress = (completed_updates + index / self.rows_per_update) / self.curriculum_steps
            pool = self.forward_indices if progress < 0.15 and len(self.forward_indices) else self.sorted_indices
            # The shortest fifth of the rows, and from a progress of 0.4 on a growing fraction of the rest.
            order[index] = pool[int(generator.random() * len(pool) * max(0.2, 1 - (1 - progress) * 4 / 3))]
        return order.tolist()
