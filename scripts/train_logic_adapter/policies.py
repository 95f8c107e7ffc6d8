"""Worlds that are built around one construction of policy text: a list, an exception, or a contrast of modal verbs."""

from dataclasses import replace
from random import Random

from .lexicon import Lexicon
from .logic import Closure, Entity, Literal, Predicate, Rule, World
from .worlds import WorldSampler

BACKGROUND_STYLES = "noun noun adjective complement verb have can"
CONDITION_STYLES = "noun adjective adjective complement passive verb have have perfect".split()
CONCLUSION_STYLES = "can can can must verb verb adjective complement passive".split()
INDICATIVE_STYLES = ("verb", "perfect", "past")


class PolicySampler(WorldSampler):
    """Samples a small world with one special rule, whose predicates are new and are the likeliest to be queried."""

    def __init__(self, lexicon: Lexicon, rng: Random) -> None:
        super().__init__(lexicon, rng, BACKGROUND_STYLES)
        self.world = World(self.entities)
        self.reachable: list[Literal] = []
        self.new_predicates: list[Predicate] = []

    def sample_world(self) -> World:
        world = self.world
        world.facts = [fact for entity in self.entities for fact in self._sample_facts(entity)]
        self.reachable = [fact for fact in world.facts if fact.subject == self.entities[0]]
        self._add_background_rule()
        world.special_rules = self._sample_special_rules()
        world.rules += world.special_rules
        conclusions = world.special_rules[0].conclusions
        world.focus_predicates = [conclusion.predicate for conclusion in conclusions]
        self.reachable += [conclusion.bind_subject(self.entities[0]) for conclusion in conclusions]
        self._add_background_rule()
        self.predicates += self.new_predicates
        return world

    def _sample_special_rules(self) -> list[Rule]:
        raise NotImplementedError

    def _add_background_rule(self) -> None:
        if self.reachable and self.rng.random() < 0.5 and (rule := self._sample_rule(self.reachable)):
            self.world.rules.append(rule)

    def _create_predicate(self, style: str) -> Predicate:
        while (predicate := self._sample_predicate_of_style(style)) in self.predicates + self.new_predicates:
            pass
        self.new_predicates.append(predicate)
        return predicate

    def _sample_condition(self, truth_rate: float, style: str | None = None) -> Literal:
        """A new condition, with facts that satisfy it at `truth_rate`, and otherwise refute it or leave it unknown."""
        rng = self.rng
        if style is None and rng.random() < 0.2 and not any(predicate.measure for predicate in self.new_predicates):
            threshold = self._create_predicate("number")
            self.world.facts += [self._sample_measurement(entity, threshold) for entity in self.entities]
            return Literal(None, threshold, True)
        is_positive = style is not None or rng.random() < 0.85
        condition = Literal(None, self._create_predicate(style or rng.choice(CONDITION_STYLES)), is_positive)
        for entity in self.entities:
            is_satisfied = rng.random() < truth_rate
            if is_satisfied or (style is None and rng.random() < 0.65):
                self.world.facts.append((condition if is_satisfied else condition.negate()).bind_subject(entity))
        return condition

    def _sample_scope(self) -> tuple[Literal, ...]:
        """The kind of entity that the special rule applies to, or () for any entity."""
        rng = self.rng
        if rng.random() < 0.25:
            return ()
        kinds = [literal.predicate for literal in self.reachable if literal.sign and literal.predicate.style == "noun"]
        kinds += filter(None, [self.entities[0].kind])
        if kinds and rng.random() < 0.7:
            return (Literal(None, rng.choice(kinds), True),)
        return (self._sample_condition(0.85, "noun"),)

    def _sample_conclusion(self, positive_rate: float) -> Literal:
        predicate = self._create_predicate(self.rng.choice(CONCLUSION_STYLES))
        return Literal(None, predicate, self.rng.random() < positive_rate)


class ListSampler(PolicySampler):
    def _sample_special_rules(self) -> list[Rule]:
        rng, scope = self.rng, self._sample_scope()
        item_count = rng.choice([2, 2, 2, 3, 3, 3, 4])
        list_type = rng.choice(["all", "all", "all", "any", "any", "required", "required", "modal", "modal"])
        if list_type == "modal":
            style, sign = rng.choice([("can", True), ("can", False), ("must", True)] * 3 + [("must", False)])
            conclusions = tuple(Literal(None, self._create_predicate(style), sign) for _ in range(item_count))
            conditions = scope if rng.random() < 0.7 else (*scope, self._sample_condition(0.7))
            return [Rule(conditions, (), conclusions, list_type=list_type)]
        all_items_rate = 0.55 ** (1 / item_count)  # all items are satisfied in about half of the worlds
        truth_rate = 1 - all_items_rate if list_type == "any" else all_items_rate - 0.1 * (list_type == "required")
        items = [self._sample_condition(truth_rate) for _ in range(item_count)]
        reusable = [literal for literal in self.reachable if literal.predicate.style not in ("can", "noun")]
        if reusable and rng.random() < 0.3:  # an item that a background rule may derive
            items[rng.randrange(item_count)] = reusable[-1]._replace(subject=None)
        conclusion = self._sample_conclusion(1 if list_type == "required" else 0.8)
        if list_type == "required":
            return [Rule(scope, tuple(item.negate() for item in items), (conclusion.negate(),), list_type=list_type)]
        if list_type == "any":
            return [Rule(scope, tuple(items), (conclusion,), list_type=list_type)]
        return [Rule((*scope, *items), (), (conclusion,), list_type=list_type)]


class ExceptionSampler(PolicySampler):
    def _sample_special_rules(self) -> list[Rule]:
        rng, conditions = self.rng, self._sample_scope()
        if rng.random() < 0.2:
            conditions += (self._sample_condition(0.85),)
        exception = self._sample_condition(0.5, "noun" if rng.random() < 0.25 else None)
        conclusion = self._sample_conclusion(0.8)
        if rng.random() < 0.72:
            return [Rule(conditions, (), (conclusion,), exception=exception)]
        specific_conditions = (exception,) if exception.predicate.style == "noun" else (*conditions, exception)
        overriding_rule = Rule(specific_conditions, (), (conclusion.negate(),), overrides=True)
        return [Rule(conditions, (), (conclusion,)), overriding_rule]


class ModalSampler(WorldSampler):
    """Samples a world in which one action has two modalities, such as "must sign" and "has signed"."""

    def __init__(self, lexicon: Lexicon, rng: Random) -> None:
        super().__init__(lexicon, rng, "noun noun adjective verb can must")
        indicative_style = rng.choice(["verb", "verb", "perfect", "past"])
        styles = rng.choice([("can", "must"), ("must", indicative_style)] * 2 + [("can", indicative_style)])
        action = self._sample_predicate_of_style("verb")
        self.variants = [replace(action, style=style) for style in styles]
        rng.shuffle(self.variants)

    def sample_world(self) -> World:
        """State or derive the first variant. The second occurs in the question or in a condition."""
        rng, world = self.rng, super().sample_world()
        stated = Literal(None, self.variants[0], rng.random() < 0.65)
        premises = [fact._replace(subject=None) for fact in world.facts if fact.subject == self.entities[0]]
        if premises and rng.random() < 0.6:
            world.rules.append(Rule((rng.choice(premises),), (), (stated,)))
        else:
            world.facts.append(stated.bind_subject(self.entities[0]))
        world.focus_predicates = [*self.variants, self.variants[1]]
        if rng.random() < 0.5:
            condition = stated._replace(predicate=rng.choice(self.variants))
            conclusion = Literal(None, self._sample_predicate_of_style(rng.choice(CONCLUSION_STYLES)), True)
            world.rules.append(Rule((condition,), (), (conclusion,)))
            world.focus_predicates += [conclusion.predicate] * 5
        self.predicates += dict.fromkeys(world.focus_predicates)
        return world


def has_ambiguous_modality(closure: Closure, entity: Entity, predicates: list[Predicate]) -> bool:
    """Whether an answer could depend on reading "can" as permission or as ability. Such worlds are discarded.

    The disputed inferences are from "must", "does" or "does not" to "can", and from "cannot" to the other two.
    """
    for permission in (predicate for predicate in predicates if predicate.style == "can"):
        permission_verdict = closure.get_verdict(Literal(entity, permission, True))
        for style in ("must", *INDICATIVE_STYLES):
            if (variant := replace(permission, style=style)) in predicates:
                verdict = closure.get_verdict(Literal(entity, variant, True))
                is_decisive = verdict == "True" or (verdict == "False" and style != "must")
                if (is_decisive and permission_verdict == "Unknown") or (
                    permission_verdict == "False" and verdict != "False"
                ):
                    return True
    return False
