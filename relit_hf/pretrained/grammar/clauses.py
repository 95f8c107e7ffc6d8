"""Parse a clause into its subject and its predicate."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...text.english import get_lemmas
from . import lexicon
from .auxiliaries import ANY_NUMBER, PLURAL, SINGULAR, is_finite_verb
from .formulas import AND, NUMBER, OR, TRUE, Formula, Literal, is_opaque, negate
from .lexicon import (
    AUXILIARIES,
    CONJUNCTIONS,
    DEFINITE_DETERMINERS,
    DETERMINERS,
    OPERATORS,
    PREPOSITIONS,
    RELATIVE_PRONOUNS,
    SUBJECT_PRONOUNS,
    VARIABLES,
    is_participle,
    is_plural,
    singularize,
)
from .literals import has_embedded_clause
from .phrases import parse_noun_phrase, parse_verb_phrase
from .tokens import Tokens, parse_quantity

BARE = ""  # the quantifier of a bare plural
MAX_NAME_LENGTH = 6
_QUANTIFIER_PHRASES = {
    **dict.fromkeys(("each and every", "every single", "every", "each", "any"), "every"),
    **dict.fromkeys(("all of the", "all the", "all our", "all"), "every"),
    **dict.fromkeys(("none of the", "no"), "no"),
    **dict.fromkeys(("a", "an"), "a"),
    "our": BARE,
}
_VARIABLE_QUANTIFIERS = {"nobody": "no", "nothing": "no", "someone": "some", "somebody": "some", "something": "some"}
_OWNER_QUANTIFIERS = frozenset("a an any each every someone anyone".split())  # as in "a pupil's attendance"
_NON_NAME_WORDS = OPERATORS | CONJUNCTIONS | DETERMINERS | RELATIVE_PRONOUNS | lexicon.PARTIAL_QUANTIFIERS | {"it"}


class Entity(NamedTuple):
    name: str
    kind: Literal | None = None  # "the order" is an order
    is_proper_name: bool = False


class Subject(NamedTuple):
    """Entities, a pronoun, or else a variable with a quantifier and a restriction."""

    tokens: Tokens
    entities: tuple[Entity, ...] = ()
    quantifier: str | None = None
    restriction: Formula = TRUE
    possession: Entity | None = None  # "her manager" has the tokens of "she", and this as "the manager"

    @property
    def is_pronoun(self) -> bool:
        return not self.entities and self.quantifier is None


class Clause(NamedTuple):
    subject: Subject
    predicate: Formula
    verb_phrase: Tokens


def parse_entity(tokens: Tokens) -> Entity | None:
    """Parse a name, or a definite noun phrase without a relative clause."""
    if tokens == ("we",):
        return Entity("we")
    is_definite = len(tokens) > 1 and tokens[0] in DEFINITE_DETERMINERS
    words = tokens[is_definite:]
    if not 0 < len(words) <= MAX_NAME_LENGTH or not _NON_NAME_WORDS.isdisjoint(words) or words[0] in ("this", "every"):
        return None
    if words[-1] in PREPOSITIONS or words[-1] == "'s" or words[0] in PREPOSITIONS or lexicon.is_adverb(words[0]):
        return None
    if not all(word[0].isalnum() or word == "'s" or word.startswith(f"{NUMBER}=") for word in words):
        return None
    name = " ".join(("the", *words) if is_definite and tokens[0] in ("this", "that") else tokens).lower()
    noun = words[words.index("'s") + 1 :] if "'s" in words else words if is_definite else ()
    if len(words) > 1 and (len(words[-1]) == 1 or any(map(str.isdigit, words[-1]))):  # "order A7", "room B"
        noun = words[:-1]
    elif len(tokens) == 2 and tokens[0].lower() in lexicon.NAMED_KINDS and tokens[1].istitle():
        kind = tokens[0].lower()
        return Entity(name, Literal(("be", kind), is_noun=True), is_proper_name=lexicon.is_person_noun(kind))
    if len(tokens) == 1 and not get_lemmas(name) and is_plural(name):  # "Carlos can" is parsed like "wumpuses can"
        return Entity(name, Literal(("be", singularize(name))), is_proper_name=True)
    if not noun or not PREPOSITIONS.isdisjoint(noun) or not noun[-1].islower():
        return Entity(name, is_proper_name=not is_definite)
    return Entity(name, Literal(("be", *map(singularize, noun)), is_noun=True))


def _parse_variable(tokens: Tokens) -> tuple[Subject, str] | None:
    """Parse a quantified noun phrase or a bare plural. Returns it with its grammatical number."""
    if tokens[0] in VARIABLES:
        relative_pronoun = ("who",) if tokens[0] in ("whoever", "whatever") else ()
        number = PLURAL if tokens[0] == "you" else SINGULAR
        restriction = parse_noun_phrase(("thing", *relative_pronoun, *tokens[1:]), number)
        if restriction is None or (tokens[1:] and not relative_pronoun and not _is_postmodifier(tokens[1:])):
            return None
        return Subject(tokens, (), _VARIABLE_QUANTIFIERS.get(tokens[0], "every"), restriction), number
    quantifier, noun_phrase = BARE, tokens
    for length in (3, 2, 1):
        if (phrase := " ".join(tokens[:length])) in _QUANTIFIER_PHRASES and tokens[length:]:
            quantifier, noun_phrase = _QUANTIFIER_PHRASES[phrase], tokens[length:]
            break
    if quantifier == "every" and noun_phrase[1:] in (("people",), ("things",)):  # any word there is a modifier
        return Subject(tokens, (), quantifier, Literal(("be", singularize(noun_phrase[0])))), PLURAL
    if noun_phrase[0] == "who":
        noun_phrase = ("those", *noun_phrase)
    head = noun_phrase[: next((index for index, token in enumerate(noun_phrase) if _ends_head(token)), None)]
    is_singular = quantifier == "a" or tokens[0] in ("every", "each") or not any(map(is_plural, head))
    is_name = len(head) > 1 and not head[-1].islower()
    if quantifier == BARE and (
        is_singular or is_name or noun_phrase[0] in DEFINITE_DETERMINERS or noun_phrase == ("those",)
    ):
        return None
    number = SINGULAR if is_singular else PLURAL
    restriction = parse_noun_phrase(noun_phrase, number)
    return None if restriction is None else (Subject(tokens, (), quantifier, restriction), number)


def _is_postmodifier(tokens: Tokens) -> bool:
    first = tokens[0]
    has_complement = "ADJ" in get_lemmas(first) and not PREPOSITIONS.isdisjoint(tokens[1:2])  # "eligible for a pass"
    return _ends_head(first) or is_participle(first) or lexicon.is_gerund(first) or has_complement


def _ends_head(token: str) -> bool:
    return token in RELATIVE_PRONOUNS or token in PREPOSITIONS or token == "worth" or parse_quantity(token) is not None


def iter_subjects(tokens: Tokens) -> Iterator[tuple[Subject, str]]:
    """Each parse of `tokens` as a subject, with its grammatical number."""
    if len(tokens) == 1 and tokens[0] in SUBJECT_PRONOUNS:
        yield Subject(tokens), PLURAL if tokens[0] == "they" else SINGULAR
        return
    if tokens[0] in lexicon.POSSESSIVE_PRONOUNS:
        if possession := parse_entity(("the", *tokens[1:])):
            owner, _ = next(iter_subjects((lexicon.POSSESSIVE_PRONOUNS[tokens[0]],)))
            yield owner._replace(possession=possession), PLURAL if is_plural(tokens[-1]) else SINGULAR
        return
    if "'s" in tokens[1:-1] and (owner_stop := tokens.index("'s")) and tokens[0] in _OWNER_QUANTIFIERS:
        owner_variable, possession = (
            _parse_variable(tokens[:owner_stop]),
            parse_entity(("the", *tokens[owner_stop + 1 :])),
        )
        if owner_variable and possession and not any(map(_ends_head, tokens[:owner_stop])):
            yield owner_variable[0]._replace(possession=possession), PLURAL if is_plural(tokens[-1]) else SINGULAR
            return
    if variable := _parse_variable(tokens):
        yield variable
    if entity := parse_entity(tokens):
        is_flexible = entity.name in ("i", "we") or (tokens[0] in DEFINITE_DETERMINERS and is_plural(tokens[-1]))
        yield Subject(tokens, (entity,)), ANY_NUMBER if is_flexible else SINGULAR
    elif AND in tokens and not variable:
        names = (
            " ".join(token for token in tokens if token != "both")
            .replace(" , and ", " , ")
            .replace(" and ", " , ")
            .split(" , ")
        )
        entities = [parse_entity(tuple(name.split())) for name in names]
        if all(entities):
            yield Subject(tokens, tuple(filter(None, entities))), PLURAL


def _score_verb_position(tokens: Tokens, index: int) -> int:
    """Rank the candidates for the main verb, because many English verbs are also nouns."""
    previous, verb, following = tokens[index - 1], tokens[index], (*tokens, "")[index + 1]
    if verb in AUXILIARIES or verb == "never":
        return 8
    lemmas = get_lemmas(verb)
    follows_subject = is_plural(previous) or not previous.islower() or index == 1
    score = (
        2 * lexicon.is_certain_verb(verb)
        + 2 * (following in DETERMINERS)
        + follows_subject
        + bool(lemmas)
        + bool(following)
    )
    is_modified_noun = is_plural(verb) and ("ADJ" in get_lemmas(previous) or is_participle(previous)) and index == 1
    is_past_form = is_participle(verb) and not lexicon.is_base_verb(verb)
    return score - is_past_form * (3 + (previous in VARIABLES)) - is_modified_noun


@lru_cache(maxsize=2**12)
def parse_clause(tokens: Tokens) -> Clause | None:
    """The most probable parse. One without opaque predicates is preferred."""
    opaque_clause = None
    for clause in iter_clauses(tokens):
        if not is_opaque(clause.predicate, clause.subject.restriction):
            return clause
        opaque_clause = opaque_clause or clause
    return opaque_clause


def iter_clauses(tokens: Tokens) -> Iterator[Clause]:
    if tokens[:1] == ("neither",) and "nor" in tokens:
        yield from _iter_negated_pair_clauses(tokens[1:])
        return
    candidates = [
        index
        for index in range(1, len(tokens))
        if is_finite_verb(tokens[index], ANY_NUMBER) and not _is_incomplete(tokens[:index])
    ]
    for index in sorted(candidates, key=lambda index: -_score_verb_position(tokens, index)):
        verb_phrase = tokens[index:]
        for subject, number in iter_subjects(tokens[:index]):
            predicate = parse_verb_phrase(verb_phrase, number)
            if predicate is not None:
                yield Clause(subject, predicate, verb_phrase)


def _iter_negated_pair_clauses(tokens: Tokens) -> Iterator[Clause]:
    """Parse what follows "neither" in "neither Ana nor Bo has a key"."""
    nor_index = tokens.index("nor")
    first = parse_entity(tokens[:nor_index])
    for subject, predicate, verb_phrase in iter_clauses(tokens[nor_index + 1 :]):
        if first and len(subject.entities) == 1 and isinstance(predicate, Literal) and predicate.is_positive:
            yield Clause(
                Subject(tokens[: -len(verb_phrase)], (first, *subject.entities)), negate(predicate), verb_phrase
            )


def _is_incomplete(subject: Tokens) -> bool:
    is_name = len(subject) == 1
    return not is_name and subject[-1] in CONJUNCTIONS | DETERMINERS | RELATIVE_PRONOUNS | AUXILIARIES | {"to", "not"}


def parse_clauses(tokens: Tokens) -> tuple[str, list[Clause]] | None:
    """Parse coordinated clauses that each have a subject. Returns their connective too."""
    clauses, connectives, start = [], set(), 0
    for index, token in enumerate(tokens):
        is_contrast = tokens[index - 1 : index + 1] == (",", "while")
        if (is_contrast or token in (AND, OR, "but", ";", "because")) and _starts_clause(tokens[index + 1 :]):
            clause = parse_clause(strip_commas(tokens[start:index]))
            # A comma ends a relative clause, as in "Bo is a cook who sings, and he drives".
            closed_pronouns = ("who", "which") if tokens[index - 1] == "," else ()
            if clause and not has_embedded_clause(
                tuple(word for word in clause.verb_phrase if word not in closed_pronouns)
            ):
                clauses.append(clause)
                connectives.add(OR if token == OR else AND)
                start = index + 1
    last_clause = parse_clause(tokens[start:])
    if last_clause is None or len(connectives) > 1:
        return None
    return connectives.pop() if connectives else AND, [*clauses, last_clause]


def _starts_clause(tokens: Tokens) -> bool:
    """Whether `tokens` begin with a subject and a verb, as opposed to a further verb phrase or object."""
    if not tokens or tokens[0] in AUXILIARIES:
        return False
    if tokens[0] in SUBJECT_PRONOUNS | VARIABLES | {"we"}:
        return True
    stop = next((index for index, token in enumerate(tokens) if token in CONJUNCTIONS), None)
    clause = parse_clause(tokens[:stop])
    if clause is None:
        return False
    is_definite = tokens[0] in (*DEFINITE_DETERMINERS, *lexicon.POSSESSIVE_PRONOUNS) or not tokens[0].islower()
    is_rule = clause.subject.quantifier == "every" and not RELATIVE_PRONOUNS.isdisjoint(clause.subject.tokens)
    return clause.verb_phrase[0] in AUXILIARIES or ((is_definite or is_rule) and len(clause.verb_phrase) > 1)


def strip_commas(tokens: Tokens) -> Tokens:
    return tokens[tokens[:1] == (",",) : -1 if tokens[-1:] == (",",) else None]
