"""Create the literal of a verb and its arguments.

A predicate keeps every content word and preposition, so an unknown word can prevent a match but never cause one.
"""

from itertools import takewhile

from . import lexicon
from .auxiliaries import PERFECT
from .formulas import CAN, MUST, NUMBER, PAST, PLAIN, Literal
from .lexicon import CONJUNCTIONS, DETERMINERS, NEGATIONS, OPERATORS, is_participle, singularize
from .tokens import Tokens, parse_quantity

_SYMBOLS = frozenset("$\u00a3\u20ac%&,") | {"'s"}


def create_literal(verb: str, tokens: Tokens, modality: str = PLAIN) -> Literal | None:
    """The literal of a base-form `verb` and its arguments."""
    if has_embedded_clause(tokens) or not OPERATORS.isdisjoint(tokens):
        return create_opaque_literal(verb, tokens, modality)
    verb, tokens = _replace_synonym(verb, tokens, modality)
    words, quantity, is_perfect = [verb], None, modality == PERFECT
    modality = PLAIN if is_perfect else modality
    for token in tokens:
        if quantity is None and modality in (PLAIN, PAST) and (quantity := parse_quantity(token)):
            words[-1:] = [NUMBER] if words[-1] in ("of", "for") else [words[-1], NUMBER]
        elif token not in DETERMINERS and token != "our":
            if not (token[0].isalnum() or token in _SYMBOLS or parse_quantity(token)):
                return None
            words.append(singularize(token))
    if words[-1] in CONJUNCTIONS or (
        verb in lexicon.REPORTING_VERBS and len(tokens) > 3 and modality not in (CAN, MUST)
    ):
        return None
    if words[1:2] == [NUMBER] and words[2:] and verb in lexicon.MEASURE_VERBS:  # without a unit, it would be an age
        words[0] = "be"
    if words[:2] == ["exceed", NUMBER] and quantity and quantity.comparator == "=":
        words[0], quantity = "be", quantity._replace(comparator=">")
    if verb == "be" and words == ["be", NUMBER, "year"]:  # an age
        words.pop()
    if is_perfect and not quantity and _is_state(verb, tokens, words):  # "has had a pass"
        return Literal(tuple(words), PAST)
    if is_perfect or (modality == PAST and not _is_state(verb, tokens, words)):
        return Literal(tuple(words), quantity=quantity, is_past_event=verb != "be")
    return Literal(tuple(words), modality, quantity=quantity)


def _replace_synonym(verb: str, tokens: Tokens, modality: str) -> tuple[str, Tokens]:
    """One wording for the verbs of getting, needing and qualifying."""
    if verb == "qualify" and tokens[:1] in ((), ("for",)) and modality not in (PAST, PERFECT):
        return "be", ("eligible", *tokens)
    if verb == "be" and not lexicon.GRANT_PARTICIPLES.isdisjoint(tokens[:1]) and _starts_object(tokens[1:]):
        return "get", tokens[1:]
    if verb == "get" and tokens and is_participle(tokens[0]) and not _starts_object(tokens[1:]):  # "get flagged"
        return "be", tokens
    if verb in ("receive", "require") and _starts_object(tokens):
        return lexicon.SYNONYMS[verb], tokens
    return verb, tokens


def _starts_object(tokens: Tokens) -> bool:
    non_objects = lexicon.PREPOSITIONS | lexicon.PARTICLES | {"up", "back", "down"}
    return bool(tokens) and tokens[0] not in non_objects and not lexicon.is_adverb(tokens[0])


def has_embedded_clause(tokens: Tokens) -> bool:
    return not lexicon.EMBEDDING_WORDS.isdisjoint(tokens[:-2] if tokens[-2:-1] == ("that",) else tokens[:-1])


def create_opaque_literal(verb: str, tokens: Tokens, modality: str) -> Literal | None:
    """A predicate with a quantified object or an embedded clause. It keeps every token, operators included."""
    arguments = takewhile(lambda token: token not in lexicon.EMBEDDING_WORDS, tokens)
    operators = OPERATORS.intersection(arguments) - lexicon.VARIABLES - NEGATIONS - {"no", "only"}
    if operators or not lexicon.HEDGES.isdisjoint(tokens) or verb in lexicon.REPORTING_VERBS:
        return None
    return Literal((verb, *(token.lower() for token in tokens)), modality, is_opaque=True)


def _is_state(verb: str, tokens: Tokens, words: list[str]) -> bool:
    """A past state may have ended, so it matches only the past tense. A measured duration is an event."""
    if verb != "be":
        is_employment = words[:2] in (["work", "at"], ["work", "for"])
        return (verb in lexicon.STATIVE_VERBS or is_employment) and NUMBER not in words[2:]
    is_passive = bool(tokens) and is_participle(tokens[0]) and tokens[0] not in lexicon.STATIVE_PARTICIPLES
    is_amount = tokens[:1] == ("for",) and words[1:2] == [NUMBER]  # "the claim was for $50"
    return not (is_passive or is_amount) and NUMBER not in words[2:]
