"""The words of a batch of prompts as one graph: which share a sentence, and which are linked.

Whole sentences are packed into chunks of a few dozen words, and attention stays within a chunk. Links use a table with
a slot for each distinct word, so no tensor is quadratic in the context length.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

CHUNK_MULTIPLE, MAX_CHUNK_SIZE = 32, 96  # a CPU's softmax is fastest on multiples of 32; a longer sentence is split
POSITION_COUNT = 4  # the number of distances from either end of a sentence that have their own embedding
# Each kind of link carries an equal fraction of a message's channels.
LINKS = ("word", "same form", "two words", "three words")
ORDERED_LINKS = ("previous mention", "next mention", "previous sentence", "next sentence")
NUMBER_LINKS = ("next smaller number", "next larger number", "next smaller in its unit", "next larger in its unit")
EMPTY, UNREAD = 0, 1  # the slot that nothing is written to, and the one that nothing reads


class WordLayout(NamedTuple):
    """The first six arrays are (chunks, chunk_size, ...). Padding belongs to an extra row and an extra sentence."""

    row: np.ndarray
    sentence: np.ndarray
    places: np.ndarray  # (chunks, chunk_size, 2): the distance from each end of the sentence
    asks: np.ndarray  # whether the word is part of the question
    writes: np.ndarray  # (chunks, chunk_size, link kinds): the slot that receives each part of its message
    reads: np.ndarray  # the same shape: the slot from which it receives
    slots: int
    positions: np.ndarray  # each word's index in the flattened chunks


def get_link_kinds(sentence_order: bool, previous_sentence: bool, compare_numbers: bool) -> tuple[str, ...]:
    ordered_kinds = ORDERED_LINKS if sentence_order else ("previous sentence",) * previous_sentence
    return LINKS + ordered_kinds + NUMBER_LINKS * compare_numbers


def build_word_layout(
    prompts: Sequence[np.ndarray], link_kinds: Sequence[str], is_receive_only: np.ndarray | None = None
) -> WordLayout:
    """Pack `prompts`, which hold `WORD` records, into chunks, and link their words. Some may send no messages."""
    words, counts = np.concatenate(prompts), [len(prompt) for prompt in prompts]
    row, index = np.repeat(np.arange(len(prompts)), counts), np.arange(len(words))
    is_start = _find_changes(row) | _find_changes(words["sentence"])
    is_start |= (index - np.maximum.accumulate(index * is_start)) % MAX_CHUNK_SIZE == 0
    sentence, starts = is_start.cumsum() - 1, np.flatnonzero(is_start)
    lengths = np.diff(starts, append=len(words))
    word_offsets = index - starts[sentence]
    offsets, shape = pack_sentences(lengths)
    position = offsets[sentence] + word_offsets

    def to_chunks(values: np.ndarray, fill: int) -> np.ndarray:
        chunks = np.full((shape[0] * shape[1], *values.shape[1:]), fill, dtype=values.dtype)
        chunks[position] = values
        return chunks.reshape(*shape, *values.shape[1:])

    edge_distances = np.stack([word_offsets, lengths[sentence] - 1 - word_offsets], axis=1).clip(max=POSITION_COUNT - 1)
    writes, reads, slots = _assign_slots(words, row, sentence, word_offsets, link_kinds)
    if is_receive_only is not None:
        writes[is_receive_only] = UNREAD
    fields = (row, len(prompts)), (sentence, -1), (edge_distances, 0), (words["asks"], False)
    arrays = [to_chunks(values, fill) for values, fill in (*fields, (writes, UNREAD), (reads, EMPTY))]
    return WordLayout._make([*arrays, slots, position])


def map_words_to_tokens(prompts: Sequence[np.ndarray], starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each pair of a word and one of its tokens: the word's index, the token's, and the token's pooling weight.

    A word may have several tokens, and a token may hold several words. `starts` holds each row's first token.
    """
    words = np.concatenate(prompts)
    counts = words["last_token"] - words["first_token"] + 1
    first_tokens = words["first_token"] + np.repeat(starts, [len(prompt) for prompt in prompts])
    first_pairs = counts.cumsum() - counts
    token_offsets = np.arange(counts.sum()) - np.repeat(first_pairs, counts)  # of each token in its word
    # Later tokens weigh less, so that 19 differs from 91. A word's state has the norm of a token's.
    weights = 1 / (1 + token_offsets)
    normalized_weights = np.sqrt(weights / np.repeat(np.add.reduceat(weights, first_pairs), counts)).astype(np.float32)
    return np.repeat(np.arange(len(words)), counts), np.repeat(first_tokens, counts) + token_offsets, normalized_weights


def _find_changes(values: np.ndarray) -> np.ndarray:
    """Whether each value differs from the one before it."""
    return np.append(True, values[1:] != values[:-1])


def pack_sentences(lengths: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """Each sentence's offset, and the number and size of the chunks. The order is kept, so a row spans few chunks."""
    chunk_size, offsets, end = -(-int(lengths.max()) // CHUNK_MULTIPLE) * CHUNK_MULTIPLE, [], 0
    for length in lengths.tolist():
        if end % chunk_size + length > chunk_size:
            end += -end % chunk_size
        offsets.append(end)
        end += length
    chunk_count = -(-end // chunk_size)
    chunk_count += -chunk_count % (4 if chunk_count > 32 else 1)  # each new shape compiles new kernels
    return np.array(offsets), (chunk_count, chunk_size)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """An id for each distinct pair, in sorted order. `second` is from -1 to the number of words."""
    return _compute_ranks(first * (len(first) + 2) + second)


def _link_adjacent_numbers(numbers: np.ndarray, groups: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The write and read slots that link each number to the next smaller and the next larger one of its group."""
    groups = np.where(np.isnan(numbers), -1, groups)
    value_ids = _encode_pairs(groups, _compute_ranks(np.nan_to_num(numbers)))
    value_groups = np.full(value_ids.max() + 2, -1)  # both out-of-range neighbors index the last -1
    value_groups[value_ids] = groups
    return [
        (value_ids, np.where((value_groups[neighbor_ids] == groups) & (groups >= 0), neighbor_ids, -1))
        for neighbor_ids in (value_ids - 1, value_ids + 1)
    ]


def _assign_slots(
    words: np.ndarray, row: np.ndarray, sentence: np.ndarray, word_offsets: np.ndarray, link_kinds: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, int]:
    """The slots that each word writes and reads, (words, link kinds), and the number of slots."""
    word_count, index = len(words), np.arange(len(words))
    word, form = (_encode_pairs(row, _compute_ranks(words[name])) for name in ("key", "form"))
    # The phrases that end at each word. They skip function words, and stop at the sentence's start.
    previous_word = np.append(-1, np.maximum.accumulate(np.where(words["is_function"], -1, index))[:-1])
    previous_word[previous_word < index - word_offsets] = -1
    bigram = _encode_pairs(word, np.where(previous_word < 0, -1, word[previous_word]))
    trigram = _encode_pairs(word, np.where(previous_word < 0, -1, bigram[previous_word]))
    pairs = {kind: (slot, slot) for kind, slot in zip(LINKS, (word, form, bigram, trigram), strict=True)}
    if NUMBER_LINKS[0] in link_kinds:
        unit = np.where(np.roll(sentence, -1) == sentence, np.roll(word, -1), word_count + row)  # the word after it
        number_pairs = [*_link_adjacent_numbers(words["number"], row), *_link_adjacent_numbers(words["number"], unit)]
        pairs |= dict(zip(NUMBER_LINKS, number_pairs, strict=True))
    if "previous sentence" in link_kinds:
        word_order = np.argsort(word, kind="stable")
        is_repeat = ~_find_changes(word[word_order])[1:]
        earlier, later = word_order[:-1][is_repeat], word_order[1:][is_repeat]
        previous, following = np.full((2, word_count), -1)
        previous[later], following[earlier] = earlier, later
        sentence_rows = np.append(row[word_offsets == 0], -1)  # by sentence; both ends of the batch index the -1
        ordered_pairs = [(index, previous), (index, following)]
        for neighbor in (sentence - 1, sentence + 1):
            ordered_pairs.append((sentence, np.where(sentence_rows[neighbor] == row, neighbor, -1)))
        pairs |= dict(zip(ORDERED_LINKS, ordered_pairs, strict=True))

    writes, reads, slots = [], [], 2
    for kind in link_kinds:
        write_slots, read_slots = pairs[kind]
        writes.append(write_slots + slots)
        reads.append(np.where(read_slots < 0, EMPTY, read_slots + slots))
        slots += int(write_slots.max()) + 1
    return np.stack(writes, axis=1), np.stack(reads, axis=1), slots
