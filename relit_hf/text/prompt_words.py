"""Find the words of the context and the question in a prompt's tokens, and count the common words of training data."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from .prompts import SLOT
from .words import WORD, find_word_spans, find_words, hash_words

if TYPE_CHECKING:
    from ..config_fields import ConfigFields

MIN_COMMON_WORD_CONTEXTS = 10  # a word that occurs in fewer training contexts is rare
MAX_COMMON_WORDS = 4096
MIN_INFLECTED_FRACTION, TEMPLATE_WORD_FRACTION = 0.1, 0.3  # of the rows


@dataclass(frozen=True)
class PromptWords:
    """Builds `WORD` records from `token_texts`, as `decode_tokens` returns them."""

    template: str
    language: str | None

    def find_context_words(self, token_texts: Sequence[str], start: int, stop: int) -> np.ndarray:
        spans = find_word_spans("".join(token_texts), start, stop, self.language, by_sentence=True)
        return find_words(token_texts, list(spans), self.language)

    def append_question_words(self, context_words: np.ndarray, offset: int, token_texts: Sequence[str]) -> np.ndarray:
        """The words of a whole prompt, whose question starts at the token index `offset`.

        The question counts as one sentence. Its last record is the prompt's last token, which predicts the answer.
        """
        text, suffix = "".join(token_texts), SLOT.split(self.template)[-1].strip()
        stop = text.rfind(suffix) if suffix in text else len(text)
        spans = list(find_word_spans(text, 0, stop, self.language, by_sentence=False))
        last_token = len(token_texts) - 1
        end_record = np.array([(0, 0, False, np.nan, last_token, last_token, 0, -1, True)], WORD)
        question_words = np.append(find_words(token_texts, spans, self.language), end_record)
        question_words["first_token"] += offset
        question_words["last_token"] += offset
        question_words["sentence"], question_words["asks"] = context_words["sentence"].max(initial=-1) + 1, True
        return np.concatenate([context_words, question_words])


def uses_inflection(texts: Sequence[str], language: str | None) -> bool:
    """Whether many `texts` contain a word in two forms. Otherwise stemming would only merge similar names.

    Words that occur in many texts are ignored, because the block learns them without a link.
    """
    stem_form_pairs = [set(zip(hash_words(text, language), hash_words(text, None), strict=True)) for text in texts]
    form_counts = [Counter(stem for stem, _ in pairs) for pairs in stem_form_pairs]
    text_counts = Counter(stem for counts in form_counts for stem in counts)
    max_text_count = max(MIN_COMMON_WORD_CONTEXTS, TEMPLATE_WORD_FRACTION * len(texts))
    inflected_count = sum(
        any(count > 1 and text_counts[stem] <= max_text_count for stem, count in counts.items())
        for counts in form_counts
    )
    return inflected_count >= MIN_INFLECTED_FRACTION * len(texts)


def count_common_words(contexts: Iterable[np.ndarray], previous_counts: Mapping[str, int]) -> dict[str, int]:
    """For the key of each common word, the number of `contexts` that contain it, or its previous count if larger."""
    counts = Counter(key for keys in contexts for key in np.unique(keys).tolist())
    common_counts = {
        str(key): count for key, count in counts.most_common(MAX_COMMON_WORDS) if count >= MIN_COMMON_WORD_CONTEXTS
    }
    return dict(Counter(common_counts) | Counter(previous_counts))


def compute_mask_rates(keys: np.ndarray, config: "ConfigFields") -> np.ndarray:
    """The probability that training masks each word: 1 for a rare word, and lower the more common it is.

    Inference masks the words whose probability is 1.
    """
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    hashes, common_words, name_words = list(map(str, unique_keys.tolist())), config.common_words, config.name_words
    counts = np.array([(common_words or {}).get(word_hash, 0) for word_hash in hashes])
    rates = MIN_COMMON_WORD_CONTEXTS / (MIN_COMMON_WORD_CONTEXTS + 2 * counts)
    if name_words:
        name_rate = 1.0 if config.name_dropout is None else config.name_dropout
        rates = np.maximum(rates, name_rate * np.isin(hashes, name_words))
    return rates[inverse]
