"""Resolve the subjects of a sentence to entities or to its variable, and assemble its rules."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ...text.english import get_lemmas, is_function_word
from . import lexicon
from .clauses import Clause, Entity, Subject, parse_entity
from .formulas import (
    CAN,
    FUTURE,
    OR,
    PLAIN,
    TRUE,
    VARIABLE,
    Formula,
    Literal,
    Rule,
    bind_subject,
    conjoin,
    has_disjunction,
    is_opaque,
    iter_literals,
    join_formulas,
    map_literals,
    negate,
)
from .lexicon import COPULAS, PREPOSITIONS, is_participle


class Statement(NamedTuple):
    rules: tuple[Rule, ...]
    entities: tuple[Entity, ...] = ()
    referents: tuple[tuple[str, Entity], ...] = ()  # the pronouns with which the next sentence can refer to its subject
    uses_antecedent: bool = False  # whether its subject is that of the previous sentence
    is_override: bool = False  # whether it takes priority over the previous sentence, as after "However,"

    @property
    def conclusions(self) -> list[Literal]:
        return [literal for rule in self.rules for literal in rule.conclusions]

    @property
    def is_opaque(self) -> bool:
        """Whether part of it was not analyzed. What "we" do to an object says something about that object too."""
        has_opaque_literal = any(is_opaque(rule.condition, *rule.conclusions) for rule in self.rules)
        return has_opaque_literal or Entity("we") in self.entities


class Scope:
    """Resolves the subjects of one sentence, which has at most one variable. `is_valid` turns False on failure."""

    def __init__(self, referents: Sequence[tuple[str, Entity]] = ()) -> None:
        self.referents = dict(referents)
        self.variable: Subject | None = None
        self.entities: list[Entity] = []
        self.is_valid, self.uses_antecedent, self.is_variable_reused = True, False, False
        self.previous_clause: Clause | None = None
        self.has_possessed_person = False  # after "her manager", a pronoun is ambiguous

    def bind_clause(self, clause: Clause) -> Formula:
        self.is_valid &= not (self.has_possessed_person and clause.subject.is_pronoun)
        clause = clause._replace(subject=self._resolve_possession(clause.subject))
        subjects = self._resolve_subject(clause.subject)
        if possession := clause.subject.possession:
            subjects = [f"{owner} 's {possession.name.removeprefix('the ')}" for owner in subjects]
            self.entities += [possession._replace(name=name) for name in subjects if VARIABLE not in name]
            self.has_possessed_person |= lexicon.is_person_noun(possession.name.split()[-1])
        else:
            self.previous_clause = clause
        self.is_valid &= _is_distributive(clause)
        predicate = negate(clause.predicate) if clause.subject.quantifier == "no" else clause.predicate
        return conjoin(*(bind_subject(predicate, subject) for subject in subjects))

    def bind_clauses(self, coordination: tuple[str, list[Clause]]) -> Formula:
        return join_formulas(coordination[0], [self.bind_clause(clause) for clause in coordination[1]])

    def _resolve_possession(self, subject: Subject) -> Subject:
        """Resolve "the pupil's parent" after "a pupil", and "it" or "the order" after "a customer's order"."""
        if self.variable is None:
            return subject
        possession = self.variable.possession
        if possession and (subject.tokens == ("it",) or subject.entities == (possession,)):
            self.is_valid &= bool(subject.entities) or _is_person(self.variable)
            return Subject(("they",), possession=possession)
        if subject.entities and "'s" in subject.tokens:
            owner_stop = subject.tokens.index("'s")
            possession = parse_entity(("the", *subject.tokens[owner_stop + 1 :]))
            owner = Subject(subject.tokens[:owner_stop], subject.entities, possession=possession)
            if possession and self._refers_to_variable(owner, self.variable):
                return owner
        return subject

    def _resolve_subject(self, subject: Subject) -> list[str]:
        if self.variable and self._refers_to_variable(subject, self.variable):
            self.is_variable_reused = True
            return [VARIABLE]
        if subject.quantifier is not None:
            self.is_valid &= self.variable is None
            self.variable = subject
            return [VARIABLE]
        entities = list(subject.entities)
        if subject.is_pronoun:
            self.uses_antecedent |= self.previous_clause is None
            referents = dict(find_referents(self.previous_clause)) if self.previous_clause else self.referents
            if self.previous_clause and self.previous_clause.subject.is_pronoun:
                referents = dict(zip(self.previous_clause.subject.tokens, self.entities[-1:], strict=False))
            entities = [referents[subject.tokens[0]]] if subject.tokens[0] in referents else []
            self.is_valid &= bool(entities) and len({*self.entities, *entities}) == 1
        self.entities += entities
        return [entity.name for entity in entities]

    def _refers_to_variable(self, subject: Subject, variable: Subject) -> bool:
        if subject.tokens == ("it",):  # in "if a member has a dog, it ...", the pronoun refers to the object
            return not _is_person(variable)
        if subject.is_pronoun or subject.tokens == variable.tokens == ("you",):
            return True
        is_definite = subject.tokens[0] in ("the", "that") and len(subject.tokens) > 1
        return is_definite and subject.tokens[1:] == variable.tokens[1 : len(subject.tokens)]

    def create_statement(self, condition: Formula, conclusion: Formula) -> Statement | None:
        if not self.is_valid:
            return None
        condition = conjoin(self.variable.restriction if self.variable else TRUE, condition)
        if condition != TRUE or self.variable:  # a rule's "will" is not a tense
            conclusion = map_literals(conclusion, drop_future)
        rules = _create_rules(condition, conclusion)
        return Statement(tuple(rules), tuple(self.entities), (), self.uses_antecedent)


def _is_distributive(clause: Clause) -> bool:
    """False if only a combination is meant, as in "Ana and Bo paid $90" and "nobody can drink and drive"."""
    subject, literals = clause.subject, list(iter_literals(clause.predicate))
    if len(subject.entities) > 1 and {"both", "nor"}.isdisjoint(subject.tokens):
        return not any(literal.quantity and literal.words[0] != "be" for literal in literals)
    has_several_permissions = sum(literal.modality == CAN for literal in literals) > 1
    return not (subject.quantifier == "no" and has_several_permissions and not has_disjunction(clause.predicate))


def _create_rules(condition: Formula, conclusion: Formula) -> list[Rule]:
    """Each alternative of a disjunctive `conclusion` follows where all the others are refuted."""
    if isinstance(conclusion, Literal) or not has_disjunction(conclusion):
        return [Rule(condition, tuple(iter_literals(conclusion)))]
    rules, operands = [], conclusion.operands
    for index, operand in enumerate(operands):
        alternatives = operands[:index] + operands[index + 1 :] if conclusion.connective == OR else ()
        rules += _create_rules(conjoin(condition, *map(negate, alternatives)), operand)
    return rules


def _is_person(variable: Subject) -> bool:
    return variable.tokens[0] in lexicon.PERSON_VARIABLES or lexicon.is_person_noun(variable.tokens[-1])


def drop_future(literal: Literal) -> Literal:
    return literal._replace(modality=PLAIN) if literal.modality == FUTURE else literal


def _is_modifier(token: str, following: str) -> bool:
    """Whether `token` modifies the noun after it, as in "a visitor badge" and "a reader's ticket"."""
    if following == "'s":
        return token in lexicon.CLASSIFYING_OWNERS
    return token.isalpha() and "NOUN" in get_lemmas(following) and not is_function_word(following)


def find_referents(clause: Clause) -> Iterator[tuple[str, Entity]]:
    """The pronouns that can only refer to the subject of `clause`, because no other noun phrase competes."""
    if len(clause.subject.entities) != 1 or "'s" in clause.subject.tokens[-1:]:
        return
    entity, tokens = clause.subject.entities[0], clause.verb_phrase
    is_copular = tokens[0] in COPULAS
    object_start = next((index for index, token in enumerate(tokens) if token in PREPOSITIONS), len(tokens))
    objects = tokens[object_start:] if is_copular else tokens[1:]
    has_name = any(
        token.istitle() and previous not in ("in", "on", "at", "from", "the")
        for previous, token in zip(("", *objects), objects, strict=False)
    )
    is_person = entity.is_proper_name or lexicon.is_person_noun(entity.name.split()[-1])
    heads = [token for token, following in pairwise((*objects, ",")) if not _is_modifier(token, following)]
    if is_person and not has_name and not any(map(lexicon.is_person_noun, heads)):
        yield from (("he", entity), ("she", entity))
    has_object = not lexicon.DETERMINERS.isdisjoint(objects)
    if not has_object or (not is_person and is_copular and any(map(is_participle, tokens[1:3]))):
        yield "it", entity
