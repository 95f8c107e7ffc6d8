"""The logical form of a sentence: literals, their conjunctions and disjunctions, and rules."""

from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import NamedTuple

VARIABLE = "?"  # the subject of a literal that is about any entity
NUMBER = "#"  # stands for a literal's quantity among its words
AND, OR = "and", "or"
PLAIN, PAST, FUTURE, CAN, MUST = "plain", "past", "will", "can", "must"
_COMPLEMENTS = {">": "<=", "<=": ">", "<": ">=", ">=": "<", "=": "!=", "!=": "="}


class Quantity(NamedTuple):
    comparator: str
    value: float

    @property
    def bounds(self) -> tuple[tuple[float, int], tuple[float, int]]:
        """The lower and the upper bound. The second element moves an exclusive bound inward."""
        lower = (-inf, 0) if "<" in self.comparator else (self.value, int(self.comparator == ">"))
        upper = (inf, 0) if ">" in self.comparator else (self.value, -int(self.comparator == "<"))
        return lower, upper

    def entails(self, other: "Quantity") -> bool:
        if "!=" in (self.comparator, other.comparator):
            return self == other
        return other.bounds[0] <= self.bounds[0] and self.bounds[1] <= other.bounds[1]


class Literal(NamedTuple):
    """A predicate of one subject. Two predicates match only if `modality` and all `words` are equal."""

    words: tuple[str, ...]
    modality: str = PLAIN
    is_positive: bool = True
    quantity: Quantity | None = None  # negation is expressed by its comparator
    is_noun: bool = False  # whether `words` are "be", modifiers and a head noun
    is_past_event: bool = False  # it satisfies a condition in the present tense, but not such a question
    is_opaque: bool = False  # `words` contain operators that were not analyzed, so it entails only itself
    subject: str = VARIABLE  # a name or the variable, possibly with a possession, as in "? 's manager"

    def bind(self, name: str) -> "Literal":
        return self._replace(subject=self.subject.replace(VARIABLE, name))


class Junction(NamedTuple):
    connective: str
    operands: tuple["Formula", ...]


Formula = Literal | Junction
TRUE = Junction(AND, ())


class Rule(NamedTuple):
    """A fact is a rule whose `condition` is `TRUE`."""

    condition: Formula
    conclusions: tuple[Literal, ...]


def get_owner(subject: str) -> str:
    """The owner in a subject such as "ana 's permit", or else `subject` itself."""
    return subject.partition(" 's ")[0]


def join_formulas(connective: str, formulas: Iterable[Formula]) -> Formula:
    operands = tuple(formula for formula in formulas if connective == OR or formula != TRUE)
    return operands[0] if len(operands) == 1 else Junction(connective, operands)


def conjoin(*formulas: Formula) -> Formula:
    return join_formulas(AND, formulas)


def negate(formula: Formula) -> Formula:
    if isinstance(formula, Junction):
        return Junction(OR if formula.connective == AND else AND, tuple(map(negate, formula.operands)))
    if formula.quantity:
        return formula._replace(quantity=Quantity(_COMPLEMENTS[formula.quantity.comparator], formula.quantity.value))
    return formula._replace(is_positive=not formula.is_positive)


def map_literals(formula: Formula, transform: Callable[[Literal], Formula]) -> Formula:
    if isinstance(formula, Literal):
        return transform(formula)
    return Junction(formula.connective, tuple(map_literals(operand, transform) for operand in formula.operands))


def bind_subject(formula: Formula, subject: str) -> Formula:
    return map_literals(formula, lambda literal: literal.bind(subject))


def iter_literals(formula: Formula) -> Iterator[Literal]:
    if isinstance(formula, Literal):
        yield formula
    else:
        for operand in formula.operands:
            yield from iter_literals(operand)


def is_opaque(*formulas: Formula) -> bool:
    return any(literal.is_opaque for formula in formulas for literal in iter_literals(formula))


def has_disjunction(formula: Formula) -> bool:
    return isinstance(formula, Junction) and (formula.connective == OR or any(map(has_disjunction, formula.operands)))
