"""Forward chaining over parsed rules, with the derivation of every literal."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from .entailments import expand_nouns, iter_entailments
from .grammar.clauses import Entity
from .grammar.formulas import AND, VARIABLE, Formula, Literal, Rule, get_owner, iter_literals
from .grammar.lexicon import is_participle


@dataclass(frozen=True, eq=False, slots=True)
class Derivation:
    literal: Literal
    sentence_index: int | None  # None if the literal follows from the entity's name
    premises: Sequence["Derivation"] = ()


class _CompiledRule(NamedTuple):
    condition: Formula
    conclusions: tuple[Literal, ...]
    condition_literals: tuple[Literal, ...]
    has_variable: bool
    is_existential: bool  # whether a condition on any entity concludes something about a named one


@lru_cache(maxsize=2**12)
def _compile_rule(rule: Rule) -> _CompiledRule:
    condition = expand_nouns(rule.condition)
    literals = tuple(iter_literals(condition))
    has_variable = any(VARIABLE in literal.subject for literal in (*literals, *rule.conclusions))
    is_existential = has_variable and any(VARIABLE not in literal.subject for literal in rule.conclusions)
    return _CompiledRule(condition, rule.conclusions, literals, has_variable, is_existential)


class Closure:
    """The literals that follow from `rules`, which are paired with their sentence indices.

    General rules are applied only to the entities that can affect `goal`, which keeps the usual cost linear.
    """

    def __init__(self, rules: Sequence[tuple[int, Rule]], entities: Sequence[Entity], goal: Formula) -> None:
        self.derivations: list[Derivation] = []
        self._by_predicate = defaultdict[tuple[str, str, tuple[str, ...]], list[Derivation]](list)
        names = {get_owner(literal.subject) for literal in iter_literals(goal)}
        names |= {literal.subject for literal in iter_literals(goal)}
        compiled_rules = [(sentence_index, _compile_rule(rule)) for sentence_index, rule in rules]
        for _, rule in compiled_rules:
            names |= {literal.subject for literal in rule.condition_literals if VARIABLE not in literal.subject}
        names |= {entity.name for entity in entities if get_owner(entity.name) in names}
        if any(rule.is_existential for _, rule in compiled_rules):
            names |= {entity.name for entity in entities}
        self._names = dict.fromkeys(sorted(names))
        for entity in dict.fromkeys(entities):
            if entity.kind:
                self._add_literal(entity.kind._replace(subject=entity.name), None, ())

        rules_by_words = defaultdict(list)
        for sentence_index, rule in compiled_rules:
            for literal in rule.condition_literals:
                rules_by_words[literal.words].append((sentence_index, rule, literal.subject))
            if not rule.condition_literals:
                self._apply_rule(sentence_index, rule, None)
        self.condition_words = rules_by_words.keys()
        for derivation in self.derivations:  # a breadth-first queue, which grows during the loop
            subject = derivation.literal.subject
            for sentence_index, rule, condition_subject in rules_by_words.get(derivation.literal.words, ()):
                name = subject.removesuffix(condition_subject.removeprefix(VARIABLE))
                if condition_subject == subject or (VARIABLE in condition_subject and name in self._names):
                    self._apply_rule(sentence_index, rule, name or None)

    def prove(self, formula: Formula, variable_name: str = VARIABLE) -> list[Derivation] | None:
        """The derivations that establish `formula` with its variable bound to `variable_name`, or None."""
        if isinstance(formula, Literal):
            subject = formula.subject.replace(VARIABLE, variable_name)
            for derivation in self._by_predicate.get((subject, formula.modality, formula.words), ()):
                if _entails(derivation.literal, formula):
                    return [derivation]
            return None
        premises = []
        for operand in formula.operands:
            proof = self.prove(operand, variable_name)
            if (proof is None) == (formula.connective == AND):
                return proof
            premises += proof or []
        return premises if formula.connective == AND else None

    def _apply_rule(self, sentence_index: int, rule: _CompiledRule, name: str | None) -> None:
        for variable_name in self._names if name is None and rule.has_variable else [name or VARIABLE]:
            premises = self.prove(rule.condition, variable_name)
            for literal in rule.conclusions if premises is not None else ():
                self._add_literal(literal.bind(variable_name), sentence_index, premises or ())

    def _add_literal(self, literal: Literal, sentence_index: int | None, premises: Sequence[Derivation]) -> None:
        for entailed in iter_entailments(literal, is_definite=sentence_index is None, is_fact=not premises):
            known = self._by_predicate[entailed.subject, entailed.modality, entailed.words]
            if not any(_entails(derivation.literal, entailed) for derivation in known):
                known.append(Derivation(entailed, sentence_index, premises))
                self.derivations.append(known[-1])


def _entails(known: Literal, goal: Literal) -> bool:
    """Compare the tense, the polarity and the quantity of two literals with the same predicate."""
    verb = goal.words[0]
    is_tense_marked = verb != "be" and not is_participle(verb)  # "cut" is both a present and a past form
    if goal.is_past_event and not known.is_past_event and is_tense_marked:  # "pays" does not entail "has paid"
        return False
    if known.quantity and goal.quantity:
        return known.quantity.entails(goal.quantity)
    return known.is_positive == goal.is_positive


def flatten_proof(derivations: Sequence[Derivation]) -> list[Derivation]:
    """`derivations` and all their premises, each after its own premises."""
    ordered: dict[Derivation, None] = {}
    stack = [(derivation, False) for derivation in reversed(derivations)]
    while stack:
        derivation, is_expanded = stack.pop()
        if is_expanded:
            ordered[derivation] = None
        elif derivation not in ordered:
            stack += [(derivation, True), *((premise, False) for premise in reversed(derivation.premises))]
    return list(ordered)
