"""The semantics of generated facts and rules, and a forward-chaining solver.

The solver makes the open-world assumption: a literal that is neither stated nor derived is unknown.
"""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}
RELATIONS = COMPARISONS | {"=": operator.eq}
NUMBER_STEP = 0.5  # every generated number is a multiple of this


@dataclass(frozen=True)
class Measure:
    """A quantity, as in "weighs 4 kilos", "is away for 3 days", "is 30 years old", "costs $5" or "has a score of 7"."""

    style: str  # in that order: verb, state, age, price or noun
    word: str
    unit: str
    before: str = ""  # words before the number, such as "for"
    modifier: str = ""  # a word before the unit
    after: str = ""  # words after the unit, such as "of service"


@dataclass(frozen=True)
class Predicate:
    """A property of an entity."""

    style: str  # noun, adjective, passive, verb, perfect, past, can, must or number
    head: str  # a noun, an adjective or a verb
    rest: tuple[tuple[str, str], ...] = ()  # (word, part of speech) after the head, or before a noun head
    measure: Measure | None = None
    comparison: str = "="
    number: float = 0

    def accepts(self, value: float) -> bool:
        """Whether `value` satisfies the comparison with `number`."""
        return RELATIONS[self.comparison](value, self.number)


@dataclass(frozen=True)
class Entity:
    name: str
    pronoun: str
    kind: Predicate | None = None  # the type that its name implies: "the order" is an order


class Literal(NamedTuple):
    subject: Entity | None  # None for the variable of a universal rule
    predicate: Predicate
    sign: bool

    def bind_subject(self, entity: Entity | None) -> "Literal":
        return self if self.subject else Literal(entity, self.predicate, self.sign)

    def negate(self) -> "Literal":
        return Literal(self.subject, self.predicate, not self.sign)


@dataclass(frozen=True)
class Rule:
    conditions: tuple[Literal, ...]  # all must hold
    options: tuple[Literal, ...]  # and one of these, if there are any
    conclusions: tuple[Literal, ...]
    exception: Literal | None = None  # where it is true the conclusions are negated, and where unknown they are unknown
    overrides: bool = False  # whether its conclusions defeat the opposite conclusions of other rules
    list_type: str | None = None  # "all", "any", "required" or "modal", for a rule that is rendered as a list

    @property
    def is_universal(self) -> bool:
        """Whether the conclusions are about the rule's variable."""
        return self.conclusions[0].subject is None

    def expand_exception(self) -> list["Rule"]:
        """The equivalent rules without an `exception`."""
        if self.exception is None:
            return [self]
        negated_conclusions = tuple(conclusion.negate() for conclusion in self.conclusions)
        return [
            Rule((*self.conditions, self.exception.negate()), self.options, self.conclusions),
            Rule((*self.conditions, self.exception), self.options, negated_conclusions),
        ]


@dataclass
class World:
    entities: list[Entity]
    facts: list[Literal] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    special_rules: list[Rule] = field(default_factory=list)  # those of `rules` that are rendered as one passage
    focus_predicates: list[Predicate] = field(default_factory=list)  # questions are mostly sampled from these


class Closure:
    """The deductive closure of `world`, with its universal rules applied to `tracked_entities` only."""

    def __init__(self, world: World, tracked_entities: Sequence[Entity]) -> None:
        self.world, self.tracked_entities = world, tracked_entities
        self.rules = [expanded for rule in world.rules for expanded in rule.expand_exception()]
        self.measurements = {(fact.subject, fact.predicate.measure): fact.predicate for fact in world.facts}
        self.defeated: set[Literal] = set()
        self._saturate()
        # One more pass suffices, as no generated overriding rule depends on a literal that is defeated.
        self.defeated = {literal.negate() for literal in self._derive(rule for rule in self.rules if rule.overrides)}
        if self.defeated:
            self._saturate()

    def _saturate(self) -> None:
        """Set `depths`, which maps each provable literal to the depth of its shortest proof."""
        type_facts = [Literal(entity, entity.kind, True) for entity in self.world.entities if entity.kind]
        self.depths = dict.fromkeys([*self.world.facts, *type_facts], 0)
        for depth in count(1):
            derived = self._derive(self.rules)
            if all(literal in self.depths for literal in derived):
                break
            self.depths = dict.fromkeys(derived, depth) | self.depths

    def _derive(self, rules: Iterable[Rule]) -> list[Literal]:
        """The undefeated conclusions of those `rules` that are satisfied."""
        conclusions = (
            conclusion.bind_subject(entity)
            for rule in rules
            for entity in (self.tracked_entities if rule.is_universal else self.world.entities)
            if self.is_rule_satisfied(rule, entity)
            for conclusion in rule.conclusions
        )
        return [literal for literal in conclusions if literal not in self.defeated]

    @property
    def has_conflict(self) -> bool:
        return any(literal.negate() in self.depths for literal in self.depths)

    def is_proven(self, literal: Literal) -> bool:
        """A threshold is proven if it holds for every value that the stated number or bound allows."""
        threshold = literal.predicate
        if threshold.measure is None:
            return literal in self.depths
        if (measurement := self.measurements.get((literal.subject, threshold.measure))) is None:
            return False
        # These values cover every interval into which the two numbers divide the number line.
        offsets = -NUMBER_STEP / 2, 0, NUMBER_STEP / 2
        values = [number + offset for number in (measurement.number, threshold.number) for offset in offsets]
        return all(threshold.accepts(value) == literal.sign for value in values if measurement.accepts(value))

    def is_rule_satisfied(self, rule: Rule, entity: Entity) -> bool:
        def check_literals(literals: Iterable[Literal]) -> Iterable[bool]:
            return (self.is_proven(literal.bind_subject(entity)) for literal in literals)

        return all(check_literals(rule.conditions)) and (not rule.options or any(check_literals(rule.options)))

    def get_verdict(self, literal: Literal) -> str:
        """True, False, Unknown, or Unsure if both `literal` and its negation follow."""
        return (("Unknown", "False"), ("True", "Unsure"))[self.is_proven(literal)][self.is_proven(literal.negate())]
