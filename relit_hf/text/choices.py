"""Constrained decoding over a fixed set of single-token or multi-token answers."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .trees import Branch

if TYPE_CHECKING:
    from ..pretrained.abstention import Abstention, WordRolePredictions


class ChoiceScores(NamedTuple):
    """The result of `score_choices`. Each field has one entry for each question."""

    probabilities: np.ndarray  # (questions, choices)
    steps: np.ndarray
    settled: np.ndarray
    readings: "Sequence[tuple[WordRolePredictions | None, Abstention | None]]"


class Choices:
    """A trie of the answers' tokens. Only a fork, a node with several children, needs logits from the model."""

    def __init__(self, texts: Sequence[str], token_ids: Sequence[Sequence[int]], end_id: int) -> None:
        self.texts, self.end_id = list(texts), end_id
        self.sequences = [(*ids, end_id) for ids in token_ids]
        if len(set(self.sequences)) < max(len(self.texts), 2) or not all(token_ids):
            raise ValueError(f"Choices must be two or more texts with different tokens, and none empty: {self.texts}.")
        self._next_tokens: dict[tuple[int, ...], list[int]] = {}
        for sequence in self.sequences:
            for length, token in enumerate(sequence):
                tokens = self._next_tokens.setdefault(sequence[:length], [])
                if token not in tokens:
                    tokens.append(token)
        self.forks = [prefix for prefix, tokens in self._next_tokens.items() if len(tokens) > 1]
        self.vocabulary = sorted({token for fork in self.forks for token in self._next_tokens[fork]})
        self.longest = max(map(len, token_ids))

    def get_allowed_tokens(self, generated_ids: Sequence[int]) -> list[int]:
        return self._next_tokens.get(tuple(generated_ids), [self.end_id])

    def build_scoring_branches(self, prompt: tuple[int, ...]) -> list[Branch]:
        """Return one branch after `prompt` for each fork, with an output at that fork."""
        return [Branch(prompt + fork, ((len(prompt + fork) - 1, self._next_tokens[fork][0]),)) for fork in self.forks]

    def build_training_branch(self, prompt: tuple[int, ...], text: str) -> Branch:
        """Return the branch after `prompt` that has a target at each fork on the path to `text`."""
        sequence = self.sequences[self.texts.index(text)]
        depths = self._find_fork_depths(sequence)
        outputs = tuple((len(prompt) + depth - 1, sequence[depth]) for depth in depths)
        return Branch(prompt + sequence[: depths[-1]], outputs)

    def _find_fork_depths(self, sequence: tuple[int, ...]) -> list[int]:
        return [depth for depth in range(len(sequence)) if len(self._next_tokens[sequence[:depth]]) > 1]

    @cached_property
    def _paths(self) -> list[tuple[list[int], list[int]]]:
        """For each choice: the indices of the forks on its path, and the vocabulary index of its token at each."""
        fork_indices = {fork: index for index, fork in enumerate(self.forks)}
        token_indices = {token: index for index, token in enumerate(self.vocabulary)}
        paths = []
        for sequence in self.sequences:
            depths = self._find_fork_depths(sequence)
            forks = [fork_indices[sequence[:depth]] for depth in depths]
            paths.append((forks, [token_indices[sequence[depth]] for depth in depths]))
        return paths

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Convert logits (prompts, forks, vocabulary) to each choice's sampling probability (prompts, choices)."""
        allowed_mask = np.zeros(logits.shape[1:], dtype=bool)
        for forks, tokens in self._paths:
            allowed_mask[forks, tokens] = True
        logits = np.where(allowed_mask, logits, -np.inf)
        probabilities = np.exp(logits - logits.max(-1, keepdims=True))
        probabilities /= probabilities.sum(-1, keepdims=True)
        return np.stack([probabilities[:, forks, tokens].prod(-1) for forks, tokens in self._paths], axis=-1)
