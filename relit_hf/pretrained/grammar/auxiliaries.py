"""The auxiliary verbs of a verb phrase: tense, modality and polarity."""

from functools import lru_cache
from typing import NamedTuple

from .formulas import CAN, FUTURE, MUST, PAST, PLAIN
from .lexicon import (
    AUXILIARIES,
    CONJUNCTIONS,
    COPULAS,
    DETERMINERS,
    NEGATIONS,
    OPERATORS,
    PREPOSITIONS,
    is_base_verb,
    is_gerund,
    is_participle,
    lemmatize_verb,
)
from .tokens import Tokens

SINGULAR, PLURAL, ANY_NUMBER = "singular", "plural", "any"
COMPLEMENT, BASE, INFLECTED = "complement", "base", "inflected"
PERFECT = "perfect"  # becomes a past event, also for a stative verb
_MODALITIES = {"can": CAN, "may": CAN, "must": MUST, "shall": MUST, "should": "should", "will": FUTURE}
# For each word in "is ... to", its modality and polarity.
_MODAL_ADJECTIVES = {
    **dict.fromkeys(
        ("allowed", "permitted", "able", "entitled", "free", "authorized", "eligible", "welcome"), (CAN, True)
    ),
    **dict.fromkeys(("unable", "forbidden"), (CAN, False)),
    **dict.fromkeys(("required", "obliged", "obligated"), (MUST, True)),
}
# For each word in "is ... from doing", the modality that it negates.
_PROHIBITIONS = {"prohibited": CAN, "barred": CAN, "banned": CAN, "forbidden": CAN, "exempt": MUST}
_CLASSIFYING_PARTICIPLES = ("treated", "classed", "classified", "counted")  # "is treated as" means "is"
_PAST_COPULAS = ("was", "were")


class Auxiliary(NamedTuple):
    """The meaning of the auxiliary verbs of a verb phrase, and the form that must follow them."""

    form: str
    modality: str = PLAIN
    is_positive: bool = True
    is_perfect: bool = False  # "has been", as opposed to "was"


@lru_cache(maxsize=2**16)
def is_finite_verb(word: str, number: str) -> bool:
    """Whether `word` can begin the verb phrase of a subject in the grammatical `number`."""
    if word in ("is", "was", "has", "does"):
        return number != PLURAL
    if word in ("are", "were", "have", "do"):
        return number != SINGULAR
    if word in AUXILIARIES or word == "never":
        return True
    if word in OPERATORS | PREPOSITIONS | DETERMINERS | CONJUNCTIONS or not lemmatize_verb(word) or is_gerund(word):
        return False
    return is_participle(word) or number != (SINGULAR if is_base_verb(word) else PLURAL)


def split_auxiliary(tokens: Tokens) -> tuple[Auxiliary, Tokens]:
    """Split a finite verb phrase into its auxiliary verbs and the remainder."""
    verb, is_positive = tokens[0], NEGATIONS.isdisjoint(tokens[:2])
    remainder = tokens[1 + (not is_positive) :]
    first, second = (*remainder, "", "")[:2]
    if verb == "never" and tokens[1:3] in (("has", "to"), ("have", "to")):
        return Auxiliary(BASE, MUST, False), tokens[3:]
    if verb == "never":
        return Auxiliary(INFLECTED, PLAIN, False), tokens[1:]
    if verb == "needn't":
        return Auxiliary(BASE, MUST, False), remainder
    if verb in COPULAS:
        is_infinitive = second == "to" and any(is_base_verb(token) for token in remainder[2:3])
        if first in _MODAL_ADJECTIVES and is_infinitive and verb not in _PAST_COPULAS:
            modality, polarity = _MODAL_ADJECTIVES[first]
            return Auxiliary(BASE, modality, polarity == is_positive), remainder[2:]
        if first in _PROHIBITIONS and second == "from" and is_gerund((*remainder, "")[2]) and verb not in _PAST_COPULAS:
            return Auxiliary(INFLECTED, _PROHIBITIONS[first], not is_positive), remainder[2:]
        is_deemed = first in ("considered", "deemed") and second != "for"
        skipped_count = 2 if first in _CLASSIFYING_PARTICIPLES and second == "as" else int(is_deemed)
        modality = PAST if verb in _PAST_COPULAS else PLAIN
        return Auxiliary(COMPLEMENT, modality, is_positive), remainder[skipped_count:]
    if verb in ("must", "shall") and not is_positive:
        return Auxiliary(BASE, CAN, False), remainder
    if verb in _MODALITIES:
        return Auxiliary(BASE, _MODALITIES[verb], is_positive), remainder
    if verb in ("do", "does") and (first, second) == ("count", "as"):
        return Auxiliary(COMPLEMENT, PLAIN, is_positive), remainder[2:]
    if verb in ("do", "does") and first in ("have", "need") and second == "to":
        return Auxiliary(BASE, MUST, is_positive), remainder[2:]
    if verb in ("do", "does", "did") and (is_base_verb(first) or not is_positive or is_participle(first)):
        return Auxiliary(BASE, PAST if verb == "did" else PLAIN, is_positive), remainder
    if verb in ("has", "have", "need", "needs") and first == "to":
        return Auxiliary(BASE, MUST, is_positive), remainder[1:]
    if verb in ("has", "have") and first == "been":
        return Auxiliary(COMPLEMENT, PAST, is_positive, is_perfect=True), remainder[1:]
    if verb in ("has", "have") and is_participle(first):
        return Auxiliary(INFLECTED, PERFECT, is_positive), remainder
    if verb in ("count", "counts") and first == "as":
        return Auxiliary(COMPLEMENT), remainder[1:]
    return Auxiliary(INFLECTED, PAST if is_participle(verb) else PLAIN), tokens
