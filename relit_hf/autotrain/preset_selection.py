"""Rule-based preset selection: which presets suit a data set, as far as its text shows without training."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ..blocks.links.spec import LinkSpec
from ..configuration_relit import ReLITConfig
from ..rows import Row
from ..text.labels import is_categorical
from ..text.prompt_words import TEMPLATE_WORD_FRACTION
from ..text.sentences import split_sentences
from ..training.arguments import LINK_ARGUMENTS
from ..training.primer import HINTED_PRIMERS

MAX_SMALL_VOCABULARY_SIZE, MIN_USES_PER_WORD = 500, 100
MIN_ROWS_FOR_LINKS = 300
MAX_ANSWER_WORDS_FOR_LINKS = 20
MAX_WORDS_PER_FACT = 15  # the mean sentence length, above which a context is prose
MIN_LONG_SENTENCE_WORDS = 10  # on average
MIN_COPIED_ANSWER_FRACTION = 0.5
REASONS = {
    "links": "facts may have to be followed from sentence to sentence",
    "deduction": "the contexts have a small vocabulary",
    "inference": "the contexts are open text, and the answers are labels",
    "general": "it suits any rows",
}


def has_labels(rows: Sequence[Row], answers: str = "auto") -> bool:
    """Whether the answers are labels under the training argument `answers`. A conversation's never are."""
    if answers != "auto":
        return answers == "labels"
    return all(row.messages is None for row in rows) and is_categorical([row.answer or "" for row in rows])


def needs_links(rows: Sequence[Row], model_settings: Mapping[str, Any], training_settings: Mapping[str, Any]) -> bool:
    """Whether the rows or the settings use a feature that only the link block has."""
    settings = {**model_settings, **training_settings}
    if settings.get("block_type") == "links" or settings.get("primer") in HINTED_PRIMERS:
        return True
    link_options = *LinkSpec.exclusive_fields, "stemmer", *LINK_ARGUMENTS
    has_link_option = any(settings.get(name) for name in link_options) or settings.get("name_dropout") == 0
    return has_link_option or (any(row.hints for row in rows) and _is_compatible("links", model_settings))


def may_suit_links(rows: Sequence[Row], answers: str = "auto") -> bool:
    """Whether the link block is worth a trial: many rows, contexts of several sentences, and short answers."""
    if len(rows) < MIN_ROWS_FOR_LINKS or not all(row.context for row in rows):
        return False
    sample = _sample_rows(rows)
    sentence_count, words_per_sentence = _measure_contexts(sample)
    if sentence_count < 2 or fmean(len((row.answer or "").split()) for row in sample) > MAX_ANSWER_WORDS_FOR_LINKS:
        return False
    if has_labels(rows, answers) or _has_small_vocabulary(rows):
        return True
    # The link block can copy a word out of short facts, but not parse prose or write code.
    return words_per_sentence <= MAX_WORDS_PER_FACT and _compute_copied_fraction(sample) >= MIN_COPIED_ANSWER_FRACTION


def has_long_varied_sentences(rows: Sequence[Row]) -> bool:
    return _measure_contexts(_sample_rows(rows))[1] >= MIN_LONG_SENTENCE_WORDS and not _has_small_vocabulary(rows)


def _sample_rows(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: max(1, len(rows) // 200)]


def _measure_contexts(rows: Sequence[Row]) -> tuple[float, float]:
    """The mean number of sentences in a context, and of words in a sentence."""
    contexts = [row.context[:2000] for row in rows]
    sentence_count = sum(len(split_sentences(context)) for context in contexts)
    word_count = sum(len(_split_words(context)) for context in contexts)
    return sentence_count / len(contexts), word_count / max(1, sentence_count)


def _compute_copied_fraction(rows: Sequence[Row]) -> float:
    """The fraction of answers whose words are all in their context, except template words that many answers share."""
    answer_words = [{*_split_words(row.answer or "")} for row in rows]
    answer_counts = Counter(word for words in answer_words for word in words)
    template_words = {word for word, count in answer_counts.items() if count >= TEMPLATE_WORD_FRACTION * len(rows)}
    pairs = zip(answer_words, rows, strict=True)
    return fmean(words - template_words <= {*_split_words(row.context)} for words, row in pairs)


def choose_presets(rows: Sequence[Row], model_settings: Mapping[str, Any], answers: str = "auto") -> list[str]:
    """Return the presets without links that suit `rows`, best first."""
    # With a small vocabulary, the backbone's knowledge of language is of little use. But `deduction` ignores the
    # order of sentences, and only training shows whether that matters.
    if not all(row.context for row in rows):
        return ["general"]
    if _has_small_vocabulary(rows):
        return ["deduction", "general"]
    # `inference` caches every layer that it reads, so it costs a fraction of `general`, and it suits pairs of texts.
    suits_inference = has_labels(rows, answers) and _is_compatible("inference", model_settings)
    return ["inference", "general"] if suits_inference else ["general"]


def suits_classifier(rows: Sequence[Row], model_settings: Mapping[str, Any], answers: str = "auto") -> bool:
    """Whether each row is one text with a label, and `model_settings` allow the classification readout."""
    if any(row.context or row.choices or row.messages for row in rows) or not has_labels(rows, answers):
        return False
    # A prompt is a setting of an adapter that generates, and `pipeline` would not apply it.
    has_other_readout = {"readout", "prompt_template", "answer_cue"} & model_settings.keys()
    return not has_other_readout and _is_compatible("general", {**model_settings, "readout": "classification"})


def _has_small_vocabulary(rows: Sequence[Row]) -> bool:
    word_counts: Counter[str] = Counter()
    for context in {row.context for row in rows}:
        word_counts.update(_split_words(context))
        if len(word_counts) > MAX_SMALL_VOCABULARY_SIZE:
            return False
    return 0 < len(word_counts) <= word_counts.total() / MIN_USES_PER_WORD


def _split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _is_compatible(preset: str, model_settings: Mapping[str, Any]) -> bool:
    try:
        ReLITConfig(**{**model_settings, "preset": preset})
    except ValueError:
        return False
    return True
