"""Terms, the content words by which the verifier judges whether two sentences may be about the same thing."""

from functools import lru_cache

from ..text.english import LEMMAS, is_function_word
from ..text.words import hash_word
from .grammar import lexicon
from .grammar.formulas import Formula, iter_literals
from .grammar.tokens import Tokens

_NON_TERMS = lexicon.VARIABLES | lexicon.GENERIC_NOUNS | {"have", "has", "had", "be"}


@lru_cache(maxsize=2**12)
def get_terms(words: Tokens) -> frozenset[int]:
    """The keys of the content words. They ignore inflection, so that they overlap more often than predicates match."""
    content_words = [word for word in words if word[0].isalpha() and not is_function_word(word)]
    content_words = [lexicon.SYNONYMS.get(lexicon.lemmatize_verb(word) or word, word) for word in content_words]
    return frozenset(hash_word(word, LEMMAS) for word in content_words if lexicon.singularize(word) not in _NON_TERMS)


def get_literal_terms(*formulas: Formula) -> frozenset[int]:
    literals = (literal for formula in formulas for literal in iter_literals(formula))
    return get_terms(tuple(word for literal in literals for word in literal.words))


def covers_terms(terms: frozenset[int], predicate_terms: frozenset[int]) -> bool:
    """Whether `terms` include at least half of `predicate_terms`."""
    return 2 * len(terms & predicate_terms) >= len(predicate_terms) > 0
