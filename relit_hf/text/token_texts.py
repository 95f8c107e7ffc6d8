"""Decode a prompt token by token, so that character offsets map to token indices."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .sentences import split_sentences

MAX_TOKENS_PER_CHARACTER = 8

# For each tokenizer, the text of every token that has been decoded separately.
_text_cache: WeakKeyDictionary[Any, dict[int, str]] = WeakKeyDictionary()


def decode_continuation(tokenizer: Any, token_ids: Sequence[int]) -> str:
    """The text of tokens from the middle of a prompt. Some tokenizers drop a leading space, hence the prefix."""
    prefix_ids = tokenizer.encode("So", add_special_tokens=False)
    text, prefix = tokenizer.batch_decode([[*prefix_ids, *token_ids], prefix_ids], clean_up_tokenization_spaces=False)
    return text.removeprefix(prefix)


def decode_tokens(tokenizer: Any, token_ids: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans several tokens is assigned to the last of them."""
    text_by_id, token_texts = _text_cache.setdefault(tokenizer, {}), []
    pending_ids: list[int] = []
    for token_id in token_ids:
        if token_id not in text_by_id:
            text_by_id[token_id] = decode_continuation(tokenizer, [token_id])
        text = decode_continuation(tokenizer, [*pending_ids, token_id]) if pending_ids else text_by_id[token_id]
        is_incomplete = text.endswith("\ufffd") and len(pending_ids) < MAX_TOKENS_PER_CHARACTER
        pending_ids = [*pending_ids, token_id] if is_incomplete else []
        token_texts.append("" if pending_ids else text)
    return token_texts


def compute_sentence_ids(token_texts: Sequence[str], start: int, stop: int) -> np.ndarray:
    """The sentence index of each token. The context spans the characters from `start` to `stop`."""
    text = "".join(token_texts)
    is_boundary = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32) == ord("\n")
    for sentence in split_sentences(text[start:stop]):
        is_boundary[start + sentence.start : start + sentence.stop] = False  # a wrapped line
        is_boundary[start + sentence.stop - 1] = sentence.has_end_mark
    for first, last in ((0, start), (stop, len(text))):
        is_boundary[first:last] |= np.array([character in ".!?" for character in text[first:last]], dtype=bool)
    token_indices = np.repeat(np.arange(len(token_texts)), [len(token_text) for token_text in token_texts])
    is_last_token = np.bincount(token_indices[is_boundary], minlength=len(token_texts)) > 0
    return (is_last_token.cumsum() - is_last_token).astype(np.int32)
