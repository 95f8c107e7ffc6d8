"""Separate an apposition from its sentence: "Ana, a nurse, works" says "Ana is a nurse" and "Ana works"."""

from itertools import takewhile

from ...text.english import get_lemmas
from . import lexicon
from .auxiliaries import SINGULAR, is_finite_verb
from .clauses import parse_entity
from .tokens import Tokens

_ARTICLES = lexicon.DETERMINERS - {"any"} | {"our", "my"}
_CLAUSE_SEPARATORS = ("and", "but", ";", "while")


def split_appositions(tokens: Tokens) -> tuple[Tokens, list[Tokens]]:
    """The sentence without its appositions, and a clause for each of them."""
    clauses, index = [], 1
    while index < len(tokens):
        stop = next((stop for stop in range(index + 1, len(tokens)) if tokens[stop] == ","), len(tokens))
        clause = (
            _parse_apposition(tokens[:index], tokens[index + 1 : stop], tokens[stop + 1 :])
            if tokens[index] == ","
            else None
        )
        if clause is None:
            index += 1
            continue
        clauses.append(clause)
        has_next = bool(tokens[stop + 1 :]) and tokens[stop + 1] in _ARTICLES  # "Rob, her colleague, a clerk, works"
        tokens = tokens[:index] + tokens[stop + (not has_next) :]
    return tokens, clauses


def _parse_apposition(before: Tokens, aside: Tokens, after: Tokens) -> Tokens | None:
    """The clause that `aside` expresses, if it describes the end of `before` and is not an item of a list."""
    if len(aside) < 2 or not lexicon.CONJUNCTIONS.isdisjoint(after[:1]):
        return None
    name = _find_subject(before) if after else _find_final_name(before)
    if not name:
        return None
    if aside[0] in ("who", "which"):
        return (*name, *aside[1:])
    return (*name, "is", *aside) if aside[0] in _ARTICLES or aside[1] == "'s" else None


def _find_subject(tokens: Tokens) -> Tokens:
    """The entity with which the last clause of `tokens` begins, if that clause has nothing else yet."""
    start = max((index + 1 for index in range(2, len(tokens)) if tokens[index] in _CLAUSE_SEPARATORS), default=0)
    name = tokens[start:]
    if (
        not name
        or not parse_entity(name)
        or (lexicon.is_plural(name[-1]) and name[-1].islower() and get_lemmas(name[-1]))
    ):
        return ()
    start = 2 if name[0] in lexicon.DEFINITE_DETERMINERS else 1
    has_verb = any(is_finite_verb(token, SINGULAR) for token in name[start:])
    return () if has_verb else name


def _find_final_name(tokens: Tokens) -> Tokens:
    """The name after a preposition at the end of `tokens`, as in "works for Acme"."""
    start = len(tokens) - len(list(takewhile(str.istitle, reversed(tokens))))
    is_object = 2 < start < len(tokens) and tokens[start - 1] in ("of", "for", "with", "by")
    return tokens[start:] if is_object and "," not in tokens else ()
