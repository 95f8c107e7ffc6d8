"""Self-supervised auxiliary labels for the link block's first updates. Each prompt is an array of `WORD` records.

With a loss on the answer alone, accuracy can stay at chance for thousands of updates, because the answer improves only
once a message traverses the whole path.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

# The labels are 0, 1, FAR and UNREACHED. Exact distances would teach the block to count, and so limit its depth.
FAR, UNREACHED, MAX_SEARCH_DEPTH = 2, 3, 8
RARE_FREQUENCY, MAX_NAME_FREQUENCY = 0.005, 0.2
MAX_SHARD_SIZE = 10_000


@dataclass(frozen=True)
class _Names:
    """The names in concatenated prompts: words that are rare, or that occur in some questions but not in most."""

    row: np.ndarray  # for each word
    word: np.ndarray  # for each word, an id that its mentions in the same row share
    context_indices: np.ndarray  # the indices of the names in contexts
    sentence: np.ndarray  # for each of `context_indices`, the id of its sentence
    question_indices: np.ndarray  # the indices of the questions' names that also occur in their contexts

    @classmethod
    def from_prompts(cls, prompts: Sequence[np.ndarray]) -> "_Names":
        words = np.concatenate(prompts)
        row = np.repeat(np.arange(len(prompts)), [len(prompt) for prompt in prompts])
        key = np.unique(words["key"], return_inverse=True)[1]
        _, first_indices, word = np.unique(row * len(words) + key, return_index=True, return_inverse=True)
        row_frequency = np.bincount(key[first_indices]) / len(prompts)
        question_frequency = np.bincount(key, words["asks"]) / len(prompts)
        is_candidate = (row_frequency < RARE_FREQUENCY) | (question_frequency > 0)
        is_name = (is_candidate & (question_frequency < MAX_NAME_FREQUENCY))[key]
        context_indices = np.flatnonzero(is_name & ~words["asks"])
        question_indices = np.flatnonzero(is_name & words["asks"])
        question_indices = question_indices[np.isin(word[question_indices], word[context_indices])]
        sentence = np.unique((row * len(words) + words["sentence"])[context_indices], return_inverse=True)[1]
        return cls(row, word, context_indices, sentence, question_indices)

    def get_source_ids(self, uses_last_name: bool = False) -> np.ndarray:
        """The word id of each question's first or last name."""
        indices = self.question_indices[::-1] if uses_last_name else self.question_indices
        return self.word[indices[np.unique(self.row[indices], return_index=True)[1]]]


def _split_into_shards(prompts: Sequence[np.ndarray]) -> list[Sequence[np.ndarray]]:
    """Equal shards: large enough to estimate word frequencies, and small enough to bound the memory."""
    size = -(-len(prompts) // -(-len(prompts) // MAX_SHARD_SIZE))
    return [prompts[start : start + size] for start in range(0, len(prompts), size)]


def add_distance_labels(prompts: Sequence[np.ndarray], from_last_name: bool = False) -> None:
    """Set the `hint` of each name in `prompts` to its distance in sentences from the question's first or last name."""
    for shard in _split_into_shards(prompts):
        names = _Names.from_prompts(shard)
        context_ids = names.word[names.context_indices]
        distance, labels = np.full(len(names.word), UNREACHED), np.full(len(names.word), -1)
        distance[names.get_source_ids(from_last_name)] = 0
        for depth in range(1, MAX_SEARCH_DEPTH + 1):
            reached_ids = context_ids[np.isin(names.sentence, names.sentence[distance[context_ids] < UNREACHED])]
            distance[reached_ids] = np.minimum(distance[reached_ids], min(depth, FAR))
        labels[names.context_indices] = distance[context_ids]
        boundaries = np.cumsum([len(prompt) for prompt in shard])[:-1]
        for prompt, prompt_labels in zip(shard, np.split(labels, boundaries), strict=True):
            prompt["hint"] = prompt_labels


def find_reversed_questions(prompts: Sequence[np.ndarray]) -> np.ndarray:
    """Whether each question has two names that a sentence of its context has in the other order.

    Where both orders are as common, "left" and "right" occur with the same answers, and training learns to ignore the
    difference. Beginning with one order avoids that.
    """
    results = []
    for shard in _split_into_shards(prompts):
        names = _Names.from_prompts(shard)
        context_ids, source_indices = names.word[names.context_indices], np.full(len(names.context_indices), -1)
        is_source = np.isin(context_ids, names.get_source_ids())
        source_indices[names.sentence[is_source]] = names.context_indices[is_source]
        is_target = np.isin(context_ids, names.word[names.question_indices]) & ~is_source
        precedes_source = is_target & (names.context_indices < source_indices[names.sentence])
        results.append(np.bincount(names.row[names.context_indices[precedes_source]], minlength=len(shard)) > 0)
    return np.concatenate(results)
