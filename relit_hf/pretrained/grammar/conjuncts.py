"""Split a verb phrase into coordinated predicates, each with the auxiliary verbs that govern it."""

from itertools import pairwise
from typing import NamedTuple

from . import lexicon
from .auxiliaries import BASE, COMPLEMENT, INFLECTED, PERFECT, Auxiliary, is_finite_verb, split_auxiliary
from .formulas import AND, OR
from .lexicon import (
    AUXILIARIES,
    CONJUNCTIONS,
    DETERMINERS,
    INDEFINITE_ARTICLES,
    OPERATORS,
    PREPOSITIONS,
    is_base_verb,
    is_participle,
    is_plural,
    lemmatize_verb,
)
from .literals import has_embedded_clause
from .tokens import Tokens, parse_quantity


class Conjunct(NamedTuple):
    conjunction: str
    auxiliary: Auxiliary
    tokens: Tokens
    opens_disjunction: bool = False


def split_conjuncts(tokens: Tokens) -> list[tuple[Tokens, Tokens]]:
    """Each conjunct, after the conjunction tokens that precede it."""
    conjuncts: list[tuple[Tokens, Tokens]] = [((), ())]
    for token in tokens:
        conjunction, words = conjuncts[-1]
        if token not in CONJUNCTIONS:
            conjuncts[-1] = conjunction, (*words, token)
        elif words:
            conjuncts.append(((token,), ()))
        else:
            conjuncts[-1] = (*conjunction, token), ()
    return conjuncts


def split_verb_phrase(tokens: Tokens, number: str) -> list[Conjunct] | None:
    """The conjuncts of a finite verb phrase whose subject has the grammatical `number`."""
    conjuncts: list[Conjunct] = []
    for conjunction_tokens, words in split_conjuncts(tokens):
        prefix = words[: min(3, len(words) - 1)]
        has_either = "either" in prefix
        words = (*(word for word in prefix if word not in ("either", "both")), *words[len(prefix) :])
        words = tuple("not" if word == "neither" else word for word in words)
        if not words or not (conjuncts or is_finite_verb(words[0], number)):
            return None
        conjunction = conjunction_tokens[-1] if conjunction_tokens else ""
        if not (conjunct := _attach_conjunct(conjuncts[-1:], conjunction, words, number)):
            previous = conjuncts.pop()
            conjunct = previous._replace(tokens=(*previous.tokens, *conjunction_tokens, *words))
        conjuncts.append(conjunct._replace(opens_disjunction=conjunct.opens_disjunction or has_either))
    return conjuncts


def _attach_conjunct(preceding: list[Conjunct], conjunction: str, words: Tokens, number: str) -> Conjunct | None:
    """The conjunct `words`, or None if it continues the object of the `preceding` conjunct."""
    for _, auxiliary, previous, _ in preceding:
        if has_embedded_clause(previous) or _may_continue_infinitive(previous, words[0]):
            return None
        if conjunct := _distribute_verb(auxiliary, previous, conjunction, words):
            return conjunct
        is_verb = is_finite_verb(words[0], number) and (words[0] in AUXILIARIES or words[0] == "never")
        if auxiliary.form == COMPLEMENT and is_finite_verb(words[0], number) and not is_verb:
            is_verb = not lexicon.is_adjective(words[0]) and (len(words) > 1 or not is_base_verb(words[0]))
            is_verb |= lemmatize_verb(words[0]) in lexicon.MEASURE_VERBS and any(map(parse_quantity, words[1:2]))
            is_verb |= is_participle(words[0]) and lemmatize_verb(words[0]) in lexicon.INTRANSITIVE_VERBS
            is_verb |= is_participle(words[0]) and not lexicon.POSSESSIVE_PRONOUNS.keys().isdisjoint(words[1:2])
        if is_verb or not previous or not _shares_auxiliary(auxiliary, previous, words):
            break
        if words[0] == "not" and auxiliary.form == COMPLEMENT and conjunction != "nor":
            return Conjunct(conjunction, auxiliary._replace(is_positive=False), words[1:])
        if auxiliary.is_positive:
            return Conjunct(conjunction, auxiliary, words) if conjunction != "nor" else None
        if conjunction == "but" and auxiliary.form == COMPLEMENT:
            return Conjunct(conjunction, auxiliary._replace(is_positive=True), words)
        # "not A or B" negates both, whereas the scope in "not A and B" is ambiguous.
        return Conjunct({"or": AND, "nor": AND, ",": ","}.get(conjunction, "ambiguous"), auxiliary, words)
    return Conjunct(conjunction, *split_auxiliary(words)) if is_finite_verb(words[0], number) else None


def _may_continue_infinitive(previous: Tokens, word: str) -> bool:
    """Whether `word` may be coordinated with an infinitive in `previous`, as in "agree to pay and leave"."""
    has_infinitive = any(token == "to" and is_base_verb(following) for token, following in pairwise(previous))
    return has_infinitive and is_base_verb(word) and word not in AUXILIARIES


def _shares_auxiliary(auxiliary: Auxiliary, previous: Tokens, tokens: Tokens) -> bool:
    """Whether `tokens` is a further predicate under `auxiliary`, and not a further object of `previous`."""
    if tokens[0] in AUXILIARIES - {"have"} or tokens[0] == "never":
        return False
    if auxiliary.form == BASE:
        return is_base_verb(tokens[0]) and tokens[0] not in PREPOSITIONS | OPERATORS
    if auxiliary.form == INFLECTED:
        return is_participle(tokens[0]) and auxiliary.modality == PERFECT
    if PREPOSITIONS.isdisjoint(previous):
        return True
    if tokens[0] in DETERMINERS or not tokens[0].islower():
        has_person = previous[-1].istitle() and not {"by", "to", "with"}.isdisjoint(previous)  # "by Ana and a cook"
        return tokens[0] in INDEFINITE_ARTICLES and INDEFINITE_ARTICLES.isdisjoint(previous[1:]) and not has_person
    # A bare noun continues the preposition's object: "is responsible for cooks and managers".
    return tokens[0] in PREPOSITIONS | OPERATORS or lexicon.is_adjective(tokens[0]) or lexicon.is_gerund(tokens[0])


def _distribute_verb(auxiliary: Auxiliary, previous: Tokens, conjunction: str, words: Tokens) -> Conjunct | None:
    """Repeat the verb of `previous` for a further simple object, as in "gets a key and a badge"."""
    if words[0] == "no" and previous[:1] in (("has",), ("have",)) and conjunction in (AND, "but"):
        is_simple = auxiliary == Auxiliary(INFLECTED) and OPERATORS.isdisjoint(words[1:])
        return Conjunct(conjunction, auxiliary, (previous[0], *words)) if is_simple and words[1:] else None
    if conjunction == "but" and words[0] == "not" and auxiliary.is_positive:
        auxiliary, words = auxiliary._replace(is_positive=False), words[1:]
    elif not auxiliary.is_positive:
        conjunction = {OR: AND, "nor": AND}.get(conjunction, "")
    elif conjunction not in ((AND,) if auxiliary.form == BASE else (AND, OR)):  # "or" is in the scope of a modal verb
        return None
    start = 2 if previous[1:2] and previous[1] in PREPOSITIONS else 1
    objects = (previous[start:], words)
    if not conjunction or not all(objects) or (auxiliary.form == COMPLEMENT and words[0] in INDEFINITE_ARTICLES):
        return None
    has_determiners = all(tokens[0] in DETERMINERS and tokens[1:] for tokens in objects)
    are_plurals = all(len(tokens) == 1 and is_plural(tokens[0]) for tokens in objects) and auxiliary.form == BASE
    nouns = [token for tokens in objects for token in tokens[has_determiners:]]
    is_simple = (OPERATORS | DETERMINERS | PREPOSITIONS).isdisjoint(nouns) and not any(map(parse_quantity, nouns))
    if not (has_determiners or are_plurals) or not is_simple or previous[0] in DETERMINERS:
        return None
    return Conjunct(conjunction, auxiliary, previous[:start] + words)
