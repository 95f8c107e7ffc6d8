"""The words of a prompt, for the link block: the token span of each, and a key that all its mentions share."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from threading import Lock

import numpy as np
import regex
import Stemmer
import xxhash

from . import english
from .english import LEMMAS
from .sentences import split_sentences

# One record for each word. The first four fields depend on its spelling alone.
WORD = np.dtype(
    [
        ("key", "i8"),
        ("form", "i8"),  # with lemmas, a key that its other inflections do not share; otherwise `key`
        ("is_function", "?"),  # with lemmas: whether phrase links skip it
        ("number", "f8"),  # with lemmas: its value; otherwise NaN
        ("first_token", "i4"),
        ("last_token", "i4"),
        ("sentence", "i4"),
        ("hint", "i2"),  # the index of its auxiliary label, or -1
        ("asks", "?"),  # whether it is part of the question
    ]
)
BY_SCRIPT = "auto"
LANGUAGES = tuple(Stemmer.algorithms())
STEMMERS = (BY_SCRIPT, LEMMAS, *LANGUAGES)
LEMMAS_EXCEPT_NAMES = "lemmas except names"  # the pretrained adapter's variant, in which "Anne" does not match "Ann"

# In scripts without spaces, each character counts as a word, and phrase links join longer words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[^\W{_UNSPACED}]+"
# "core-utils" and "10.0.0.1" are one word each. Any other punctuation mark except a period is a separate word.
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|{_LETTERS}(?:[-./@:]{_LETTERS})*|[^\w\s.\u3002\u0964\u200b]")
_ENGLISH_WORD = regex.compile(f"{english.SPECIAL_WORDS}|{_WORD.pattern}")
_LANGUAGE_OF_SCRIPT = {"LATIN": "english", "CYRILLIC": "russian", "DEVANAGARI": "hindi"}
_stemmer_lock = Lock()  # stemmers are not thread-safe


@cache
def _get_stemmer(language: str) -> Stemmer.Stemmer:
    english.validate_release("pystemmer")
    return Stemmer.Stemmer(language)


def _get_word_pattern(language: str | None) -> regex.Pattern:
    return _ENGLISH_WORD if language in (LEMMAS, LEMMAS_EXCEPT_NAMES) else _WORD


@lru_cache(maxsize=2**16)
def hash_word(word: str, language: str | None) -> int:
    """A hash of `word` that ignores case and, given a `language`, inflection."""
    word = unicodedata.normalize("NFKC", word)
    if language == LEMMAS_EXCEPT_NAMES:
        is_name = word.istitle() and not word.endswith(("s", "ed", "ing")) and not english.get_lemmas(word.lower())
        language = None if is_name and word.isalpha() else LEMMAS
    if len(word) > 1:  # "A" may be a name, and "a" is not
        word = word.casefold()
    if language == BY_SCRIPT:
        script = unicodedata.name(word[0], "?").split()[0]
        language = _LANGUAGE_OF_SCRIPT.get(script, script.lower())
    with _stemmer_lock:
        if language == LEMMAS:
            prefix, hyphen, suffix = word.rpartition("-")
            word = prefix + hyphen + (english.lemmatize(suffix) or _get_stemmer("english").stemWord(suffix))
        elif language in LANGUAGES and word.isalpha():
            word = _get_stemmer(language).stemWord(word)
    return xxhash.xxh3_64_intdigest(word.encode()) >> 11  # JSON parsers preserve 53 bits


@lru_cache(maxsize=2**16)
def _compute_spelling_fields(word: str, language: str | None) -> tuple[int, int, bool, float]:
    """The first four fields of a `WORD`."""
    key = hash_word(word, language)
    if language not in (LEMMAS, LEMMAS_EXCEPT_NAMES):
        return key, key, False, np.nan
    return key, hash_word(word, None), english.is_function_word(word), english.parse_number(word)


def split_words(text: str, language: str | None) -> list[str]:
    return _get_word_pattern(language).findall(text)


def hash_words(text: str, language: str | None) -> list[int]:
    return [hash_word(word, language) for word in split_words(text, language)]


def find_word_spans(
    text: str, start: int, stop: int, language: str | None, by_sentence: bool
) -> Iterator[tuple[int, int, int]]:
    """The start, stop and sentence index of each word in `text[start:stop]`."""
    spans = [(start, stop)]
    if by_sentence:
        spans = [(start + sentence.start, start + sentence.stop) for sentence in split_sentences(text[start:stop])]
    for sentence_index, span in enumerate(spans):
        for word in _get_word_pattern(language).finditer(text, *span):
            yield word.start(), word.end(), sentence_index


def find_words(token_texts: Sequence[str], spans: Sequence[tuple[int, int, int]], language: str | None) -> np.ndarray:
    """The `WORD` records of the words at `spans` in the concatenation of `token_texts`."""
    text, token_stops = "".join(token_texts), np.cumsum([len(token_text) for token_text in token_texts])
    starts, stops, sentence_indices = np.array(spans, dtype=np.int64).reshape(-1, 3).T
    words = np.array(
        [(*_compute_spelling_fields(text[start:stop], language), 0, 0, 0, -1, False) for start, stop, _ in spans], WORD
    )
    # The leading tokens of a multi-token character are empty, so they start at the same offset as its last token.
    token_starts = np.append(0, token_stops[:-1])
    words["first_token"] = token_starts.searchsorted(token_starts[token_stops.searchsorted(starts, "right")], "left")
    words["last_token"] = token_stops.searchsorted(stops, "left")
    words["sentence"] = sentence_indices
    return words


def attach_hints(words: np.ndarray, hints: Mapping[str, int], language: str | None) -> np.ndarray:
    """Copy `words`, labeling the last word of each context mention of a phrase in `hints`. Longer phrases win."""
    words = words.copy()
    keys, sentence_indices = words["key"][~words["asks"]], words["sentence"]
    hashed_phrases = [(phrase, hash_words(phrase, language)) for phrase in hints]
    for phrase, phrase_keys in sorted(hashed_phrases, key=lambda pair: len(pair[1])):
        last_offset = len(phrase_keys) - 1
        ends = np.flatnonzero(keys[last_offset:] == phrase_keys[-1]) + last_offset if phrase_keys else np.arange(0)
        for offset, key in enumerate(reversed(phrase_keys[:-1]), 1):
            ends = ends[(keys[ends - offset] == key) & (sentence_indices[ends - offset] == sentence_indices[ends])]
        if not len(ends):
            raise ValueError(f"The hint {phrase!r} names no word or phrase of the context.")
        words["hint"][ends] = hints[phrase]
    return words


def attach_word_labels(words: np.ndarray, labels: Sequence[int]) -> np.ndarray:
    """Copy `words`, with one of `labels` for each word of the context and the question."""
    if len(labels) != len(words) - 1:  # the last record marks the end of the prompt
        raise ValueError(f"There are {len(labels)} word labels for {len(words) - 1} words.")
    words = words.copy()
    words["hint"][:-1] = labels
    return words
