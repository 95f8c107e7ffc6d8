"""Data augmentation: permutes words with similar neighbors, so that the adapter does not overfit to names."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter

import numpy as np

from ..text.text_format import TextFormat
from ..text.trees import TokenTree

MIN_OCCURRENCES = 50  # needed to estimate a word's neighbor distribution, or the order of words in answers
MAX_WORD_COUNT = 1024
MIN_SIMILARITY = 0.8  # the Bhattacharyya coefficient of two words' neighbor distributions, on each side


@dataclass(frozen=True)
class WordGroup:
    words: list[str]
    tokens: np.ndarray  # (words, capitalizations)
    order: np.ndarray | None = None  # the tokens, if answers always list them in this order


class WordSwap:
    """Finds groups of words that have the same neighbors in `trees`, and permutes each per row and epoch.

    Only a word that is one token, in each of its capitalizations, can be swapped.
    """

    def __init__(self, text_format: TextFormat, trees: Sequence[TokenTree], seed: int) -> None:
        self.seed, self.end_token_ids, self.has_labels = seed, text_format.end_ids, bool(text_format.labels)
        targets = np.concatenate([tree.targets for tree in trees])
        fitted_groups = (self._fit_to_answers(group, targets) for group in _find_word_groups(trees, text_format))
        self.groups = [group for group in fitted_groups if group is not None]
        self._vocab_size = 1 + max(int(max(tree.tokens.max(), tree.targets.max())) for tree in trees)

    def __str__(self) -> str:
        description = "; ".join(", ".join(group.words) for group in self.groups)
        return description or f"none, as no two words have the same neighbors and occur {MIN_OCCURRENCES} times or more"

    def __call__(self, tree: TokenTree, epoch: int) -> TokenTree:
        rng = np.random.default_rng([self.seed, epoch, hash(tuple(tree.tokens.tolist())) % 2**63])
        token_map = np.arange(self._vocab_size)
        for group in self.groups:
            token_map[group.tokens] = rng.permutation(group.tokens)
        tokens = token_map[tree.tokens]
        targets = np.where(tree.targets < 0, tree.targets, token_map[tree.targets.clip(0)])
        for group in self.groups:
            if group.order is not None:
                indices, ranks = np.nonzero(targets[:, None] == group.order)
                answer_indices = np.isin(targets, self.end_token_ids).cumsum()[indices]
                targets[indices] = group.order[ranks[np.lexsort((ranks, answer_indices))]]
                tokens[tree.output_positions[indices + 1]] = targets[indices]  # each target is also the next input
        return replace(tree, tokens=tokens, targets=targets)

    def _fit_to_answers(self, group: WordGroup, targets: np.ndarray) -> WordGroup | None:
        """Return `group` with the order in which answers list its words, or None if a swap could falsify an answer."""
        in_answers = np.isin(group.tokens, targets)
        if not in_answers.any():
            return group
        if self.has_labels or not in_answers.all() or group.tokens.shape[1] > 1:
            return None
        indices = np.flatnonzero(np.isin(targets, group.tokens))
        is_same_answer = np.diff(np.isin(targets, self.end_token_ids).cumsum()[indices]) == 0
        if not is_same_answer.any():
            return group
        if is_same_answer.sum() < MIN_OCCURRENCES:
            return None
        sorter: TopologicalSorter[int] = TopologicalSorter(dict.fromkeys(group.tokens[:, 0], ()))
        for earlier_token, later_token in zip(
            targets[indices[:-1][is_same_answer]], targets[indices[1:][is_same_answer]], strict=True
        ):
            sorter.add(later_token, earlier_token)
        try:
            return replace(group, order=np.array(list(sorter.static_order())))
        except CycleError:  # the order follows the prompt, and so follows the swap
            return group


def _find_word_groups(trees: Sequence[TokenTree], text_format: TextFormat) -> list[WordGroup]:
    """Group words by their neighbors in prompts. Answers are excluded, as a fixed order there gives distinct ones."""
    neighbors = []
    for tree in trees:
        is_adjacent = np.diff(tree.positions) == 1
        is_adjacent[tree.output_positions[tree.output_positions < len(is_adjacent)]] = False
        neighbors.append(np.stack([tree.tokens[:-1], tree.tokens[1:]])[:, is_adjacent])
    tokens, pairs = np.unique(np.concatenate(neighbors, axis=1), return_inverse=True)
    texts = [text_format.decode_continuation([token]) for token in tokens.tolist()]
    token_ids_by_word: dict[str, list[int]] = defaultdict(list)
    for text, token in sorted(zip(texts, tokens.tolist(), strict=True)):
        token_ids_by_word[text.casefold()].append(token)
    vocabulary, word_indices = np.unique([text.casefold() for text in texts], return_inverse=True)
    # A word that is sometimes tokenized differently, as at the start of a line, would be swapped only in part.
    sequences = [ids for tree in trees for ids in (tree.tokens, tree.targets)]
    token_counts = np.bincount(np.concatenate(sequences))
    word_counts = Counter(
        word for ids in sequences for word in re.findall(r"\w+", text_format.tokenizer.decode(ids).casefold())
    )
    groups = []
    for similar_words in _cluster_words(vocabulary.tolist(), word_indices[pairs.reshape(2, -1)]):
        similar_words = [
            word for word in similar_words if token_counts[token_ids_by_word[word]].sum() == word_counts[word.strip()]
        ]
        for form_count in sorted({len(token_ids_by_word[word]) for word in similar_words}):
            if len(words := [word for word in similar_words if len(token_ids_by_word[word]) == form_count]) > 1:
                groups.append(
                    WordGroup([word.strip() for word in words], np.array([token_ids_by_word[word] for word in words]))
                )
    return groups


def _cluster_words(vocabulary: list[str], pairs: np.ndarray) -> list[list[str]]:
    """Cluster `vocabulary` by neighbor distribution. `pairs` (2, pair_count) has the (left, right) word indices."""
    occurrence_counts = np.bincount(pairs[1], minlength=len(vocabulary))
    frequent_indices = [
        index
        for index in np.argsort(-occurrence_counts, kind="stable")[:MAX_WORD_COUNT]
        if occurrence_counts[index] >= MIN_OCCURRENCES
    ]
    stems = {vocabulary[index] for index in frequent_indices}
    # Swapping "see" and "sees" in separate groups would break the match between them.
    inflected = {
        word
        for entry in stems
        for suffix_length in (1, 2)
        if entry[:-suffix_length] in stems
        for word in (entry, entry[:-suffix_length])
    }
    words = [
        index for index in frequent_indices if vocabulary[index][:1].isspace() and vocabulary[index].strip().isalpha()
    ]
    words = [index for index in words if vocabulary[index] not in inflected]
    row_indices = np.full(len(vocabulary), len(words))
    row_indices[words] = range(len(words))
    similarity = np.ones((len(words), len(words)))
    for center, neighbor in (pairs, pairs[::-1]):
        counts = np.zeros((len(words) + 1, len(vocabulary)), dtype=np.float32)
        np.add.at(counts, (row_indices[center], neighbor), 1)
        sqrt_frequencies = np.sqrt(counts[:-1] / counts[:-1].sum(1, keepdims=True).clip(min=1))
        similarity = np.minimum(similarity, sqrt_frequencies @ sqrt_frequencies.T)
    groups: dict[int, list[str]] = defaultdict(list)
    for row, index in enumerate(words):
        representative = next((candidate for candidate in groups if similarity[candidate, row] >= MIN_SIMILARITY), row)
        groups[representative].append(vocabulary[index])
    return list(groups.values())
