"""Parse a question into a goal."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .auxiliaries import ANY_NUMBER
from .clauses import BARE, Clause, Entity, iter_clauses, iter_subjects
from .formulas import TRUE, Formula, Literal, bind_subject, conjoin, get_owner, is_opaque, iter_literals, map_literals
from .lexicon import AUXILIARIES, INDEFINITE_ARTICLES, singularize
from .phrases import parse_verb_phrase
from .scope import drop_future
from .tokens import MAX_SENTENCE_LENGTH, Tokens, split_tokens, tokenize_sentence

_QUESTION_FRAME = re.compile(
    r"(?:(?:is it (?:true|correct|the case)|does it follow|can we (?:conclude|say)) that |true or false : )?"
    r"(.+?)(?: , right)?(?: \?)?"
)


class Goal(NamedTuple):
    formula: Formula
    entities: tuple[Entity, ...]


def parse_question(question: str, known_names: Collection[str], known_predicates: Collection[Tokens]) -> Goal | None:
    """Parse a yes-no question or a statement about entities. The names and predicates of the context are preferred."""
    tokens = tokenize_sentence(question)
    match = _QUESTION_FRAME.fullmatch(" ".join(tokens))
    if not match or len(tokens) > MAX_SENTENCE_LENGTH:
        return None
    tokens = split_tokens(match[1])
    goals = list(filter(None, map(_create_goal, _iter_question_clauses(tokens))))
    known_goals = [goal for goal in goals if all(entity.name in known_names for entity in goal.entities)]
    if known_goals:  # "Is Ana's permit valid?" is not about Ana
        return max(known_goals, key=lambda goal: len(goal.entities[0].name) * (tokens[0] in AUXILIARIES))

    def rank_goal(goal: Goal) -> tuple[bool, bool, bool]:
        has_new_predicate = any(literal.words not in known_predicates for literal in iter_literals(goal.formula))
        return get_owner(goal.entities[0].name) not in known_names, is_opaque(goal.formula), has_new_predicate

    return min(goals, key=rank_goal, default=None)


def _iter_question_clauses(tokens: Tokens) -> Iterator[Clause]:
    """The candidate parses. After an auxiliary verb, they are ordered from the shortest subject to the longest."""
    if tokens[0] not in AUXILIARIES:
        yield from iter_clauses(tokens)
        return
    for index in range(2, len(tokens)):
        verb_phrase = (tokens[0], *tokens[index:])
        is_name_cut = not tokens[index - 1].islower() and tokens[index].istitle() and index + 1 < len(tokens)
        if tokens[1] != "not" and tokens[index] != "'s" and not is_name_cut:
            predicate = parse_verb_phrase(verb_phrase, ANY_NUMBER)
            for subject, _ in iter_subjects(tokens[1:index]) if predicate is not None else ():
                yield Clause(subject, predicate or TRUE, verb_phrase)


def _create_goal(clause: Clause) -> Goal | None:
    subject, formula = clause.subject, map_literals(clause.predicate, drop_future)
    if subject.possession:
        return None
    if subject.entities:
        return Goal(conjoin(*(bind_subject(formula, entity.name) for entity in subject.entities)), subject.entities)
    # "Are cooks insured?" is about an arbitrary cook.
    is_generic = subject.quantifier in (BARE, "every") or subject.tokens[0] in INDEFINITE_ARTICLES
    if not is_generic or not isinstance(subject.restriction, Literal) or subject.restriction.quantity:
        return None
    name = f"any {singularize(' '.join(subject.tokens))}"
    return Goal(bind_subject(formula, name), (Entity(name, subject.restriction),))
