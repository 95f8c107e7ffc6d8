"""Sequence packing: sequences that begin with the same tokens are stored once, as a tree.

A tree is written depth first, so its position ids are enough to find each token's ancestors. A token attends to its
ancestors only, so a packed sequence gets the same result as it would alone.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

IGNORE_INDEX = -100  # the label of a position without a loss, as in Transformers
MAX_PADDING_FRACTION = 1 / 16  # of the token limit of a batch


@dataclass(frozen=True, slots=True)
class Branch:
    """One sequence's tokens after the prefix that the whole tree shares."""

    tokens: tuple[int, ...]
    outputs: tuple[tuple[int, int], ...]  # (offset, target): the token after `tokens[offset]` should be `target`


@dataclass(frozen=True, slots=True)
class TokenTree:
    """One packed row."""

    tokens: np.ndarray
    positions: np.ndarray  # each token's position in its own sequence
    output_positions: np.ndarray  # the indices in `tokens` at which logits are computed
    targets: np.ndarray  # the token expected after each of those
    context_length: int  # the number of leading tokens with bidirectional attention
    sentence_ids: np.ndarray | None  # the sentence of each of those tokens, if the adapter pools by sentence
    words: np.ndarray | None = None  # the `WORD` records of those tokens, for the link block

    def __len__(self) -> int:
        return len(self.tokens)


def build_tree(
    prefix: Sequence[int],
    branches: Sequence[Branch],
    context_length: int = 0,
    sentence_ids: np.ndarray | None = None,
    words: np.ndarray | None = None,
) -> TokenTree:
    """Merge `branches` where they begin with the same tokens. The outputs keep the order of the branches."""
    tokens, positions = list(prefix), list(range(len(prefix)))
    indices_by_branch: dict[tuple[int, ...], list[int]] = {}
    previous_branch: tuple[int, ...] = ()
    indices: list[int] = []
    for branch in sorted({branch.tokens for branch in branches}):
        token_pairs = enumerate(zip(previous_branch, branch, strict=False))
        shared_length = next((index for index, (left, right) in token_pairs if left != right), len(previous_branch))
        indices = indices[:shared_length] + list(range(len(tokens), len(tokens) + len(branch) - shared_length))
        tokens += branch[shared_length:]
        positions += range(len(prefix) + shared_length, len(prefix) + len(branch))
        indices_by_branch[branch], previous_branch = indices, branch
    outputs = [indices_by_branch[branch.tokens][offset] for branch in branches for offset, _ in branch.outputs]
    targets = [target for branch in branches for _, target in branch.outputs]
    to_array = partial(np.array, dtype=np.int32)
    return TokenTree(
        to_array(tokens), to_array(positions), to_array(outputs), to_array(targets), context_length, sentence_ids, words
    )


def find_unbranched_runs(positions: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each run of consecutive position ids."""
    return pairwise([0, *(np.flatnonzero(np.diff(positions) != 1) + 1).tolist(), len(positions)])


def iter_sequences(positions: np.ndarray) -> Iterator[list[int]]:
    """Yield the token indices of each root-to-leaf path of a tree."""
    path: list[int] = []
    for start, stop in find_unbranched_runs(positions):
        path = path[: positions[start]] + list(range(start, stop))
        yield path


def batch_by_length(lengths: Sequence[int], max_tokens: int = 2048, limits_padding: bool = True) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest first, each of at most `max_tokens` tokens including padding.

    Batches larger than the default exceed the CPU cache and are slower. With `limits_padding`, a batch also ends once
    its padding costs more than another call would; a few hundred rows of mixed lengths are otherwise half padding.
    """
    max_padding = max_tokens * (MAX_PADDING_FRACTION if limits_padding else 1)
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batch:
            padding += lengths[batch[0]] - lengths[index]
            if padding > max_padding or (len(batch) + 1) * lengths[batch[0]] > max_tokens:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch
