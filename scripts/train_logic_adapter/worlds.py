"""Sampling a world: its entities and predicates, and facts and rules that form proof chains."""

from dataclasses import replace
from random import Random

from relit_hf.text.english import NUMBER_WORDS

from .lexicon import Lexicon, generate_pseudoword, inflect_word
from .logic import COMPARISONS, NUMBER_STEP, Entity, Literal, Measure, Predicate, Rule, World

SMALL_NUMERIC_MIXTURE = "noun adjective verb can number number"  # comparison is hard to learn, so oversampled
# Each world samples its predicate styles from one mixture. Repetition sets the sampling weight.
STYLE_MIXTURES = [
    *["adjective"] * 3,
    *["any"] * 2,
    *["noun", "noun noun adjective"],
    *["adjective verb", "noun adjective adjective", "noun verb verb adjective"],
    *["noun noun noun adjective adjective complement passive verb verb verb have can can must perfect past"] * 8,
    *["noun noun noun adjective complement passive verb verb have can must number number number number"] * 5,
    *[SMALL_NUMERIC_MIXTURE] * 10,
]
PREPOSITIONS = "for for to to in in on at with from of by after before during".split()
ADVERBS = "here online abroad early late remotely overseas overtime extra twice alone back out off up home".split()
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
MODIFIER_COUNTS = [0] * 12 + [1] * 7 + [2]  # the distribution of the number of premodifiers
MEASURE_WORDS = {
    "verb": "weigh have have hold earn last measure work spend carry score owe take stay sleep contain",
    "noun": "score balance rating income age salary weight length grade temperature total tenure height value",
    "price": "cost total cost spend earn",
    "state": "returned reported away absent employed late overdue open booked cancelled used enrolled",
    "age": "old",
}
BOUND_RATE = 0.2  # the fraction of numeric facts that give a bound and no value
UNITS = "year month week day hour minute kilo kg pound mile km cm point credit dollar euro page night seat".split()


class WorldSampler:
    def __init__(self, lexicon: Lexicon, rng: Random, small_mixture: str | None = None) -> None:
        """With `small_mixture`, the world has a few predicates of those styles and only universal rules."""
        self.lexicon, self.rng, self.style_mixture = lexicon, rng, (small_mixture or rng.choice(STYLE_MIXTURES)).split()
        self.pseudoword_rate, self.negation_rate = rng.choice([0] * 7 + [0.7]), rng.choice([0, 0.15, 0.25, 0.3])
        allows_ground_rules = not small_mixture and ("number" not in self.style_mixture or rng.random() < 0.3)
        self.ground_rule_rate = rng.choice([0] * 5 + [0.2, 0.5, 0.7, 1]) * allows_ground_rules
        self.used_prefixes: set[str] = set()
        self.entities = [
            self._sample_entity() for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]) + (self.ground_rule_rate > 0.5))
        ]
        if rng.random() < 0.25:
            self.entities = self._sample_similar_entities(len(self.entities))
        self.is_small = bool(small_mixture) or self.style_mixture == SMALL_NUMERIC_MIXTURE.split()
        self.entities = list({entity.name: entity for entity in self.entities[: 2 if self.is_small else None]}.values())
        self.measures = [self._sample_measure() for _ in range(rng.choice([1, 1, 2]))]
        self.measures = self.measures[: len({measure.style for measure in self.measures})]
        self.predicates = [entity.kind for entity in self.entities if entity.kind and "noun" in self.style_mixture]
        self.predicates += [self._sample_threshold()] * (self.is_small and not small_mixture)
        for _ in range(
            rng.randint(1, 3) if self.is_small else rng.randint(3, 7 if "number" in self.style_mixture else 10)
        ):
            self.predicates.append(self._sample_predicate())
        self.predicates = list(dict.fromkeys(self.predicates))
        self.signs = {predicate: rng.random() >= self.negation_rate for predicate in self.predicates}

    def sample_word(self, part_of_speech: str) -> str:
        """Sample a word whose first five letters are not yet used in this world."""
        while True:
            is_pseudoword = self.rng.random() < self.pseudoword_rate and part_of_speech != "name"
            word = (
                generate_pseudoword(self.rng) if is_pseudoword else self.lexicon.sample_word(self.rng, part_of_speech)
            )
            if word.lower()[:5] not in self.used_prefixes:
                self.used_prefixes.add(word.lower()[:5])
                return word

    def _sample_entity(self) -> Entity:
        rng, random_value = self.rng, self.rng.random()
        if random_value < 0.04:
            return Entity("I", "I")
        if random_value < 0.6:
            title = rng.choice(
                [""] * 14 + ["Mr. ", "Ms. ", "Dr. ", "Mrs ", "Mr ", "Dr ", f"{self.sample_word('name')} "]
            )
            return Entity(title + self.sample_word("name"), rng.choice(["he", "she"]))
        noun = self.sample_word("noun")
        label = rng.choice([rng.randint(1, 20), rng.randint(100, 9999), rng.choice("BCDXY")])
        forms = [f"the {noun}"] * 8 + [f"{rng.choice(['my', 'this', 'our'])} {noun}", f"{noun.capitalize()} {label}"]
        forms += [f"{noun} {label}"]
        forms += [
            f"the {self.sample_word(rng.choice(['adjective', 'noun']))} {noun}",
            f"{self.sample_word('name')}'s {noun}",
        ]
        return Entity(rng.choice(forms), "it", Predicate("noun", noun))

    def _sample_similar_entities(self, count: int) -> list[Entity]:
        """Entities whose names share a word, such as "order 7" and "order 12"."""
        rng, noun, surname = self.rng, self.sample_word("noun"), self.sample_word("name")
        generate_name = rng.choice(
            [
                lambda: f"{rng.choice([noun, noun.capitalize()])} {rng.randint(1, rng.choice([20, 999]))}",
                lambda: f"{noun.capitalize()} {rng.choice('BCDEXY')}",
                lambda: f"the {self.sample_word(rng.choice(['adjective', 'noun']))} {noun}",
                lambda: f"{self.sample_word('name')}'s {noun}",
                lambda: f"{self.sample_word('name')} {surname}",
            ]
        )
        names = {(name := generate_name()).lower(): name for _ in range(max(2, count))}.values()
        return [
            Entity(name, "she") if name.endswith(surname) else Entity(name, "it", Predicate("noun", noun))
            for name in names
        ]

    def _sample_measure(self) -> Measure:
        rng, style = self.rng, self.rng.choice("verb verb verb verb state state age age price noun noun".split())
        is_usual = rng.random() < 0.7 or style in ("age", "price")
        word = (
            rng.choice(MEASURE_WORDS[style].split())
            if is_usual
            else self.sample_word(style.replace("state", "adjective"))
        )
        unit = rng.choice(UNITS) if rng.random() < 0.7 else self.sample_word("noun")
        if style in ("price", "noun"):
            return Measure(style, word, rng.choice(["$", "$", "\u00a3", "\u20ac", *[""] * 6 * (style == "noun")]))
        before = rng.choice(["for", "for", "after", "after", "by", "here for"])
        before = before if style == "state" or (word != "have" and rng.random() < 0.3) else ""
        modifier = self.sample_word("adjective") if rng.random() < 0.15 else ""
        after = rng.choice([f"of {self.sample_word('noun')}"] * 2 + ["a week", "per month", "ago"]) * (
            rng.random() < 0.25
        )
        return Measure(style, word, unit, before, modifier, after)

    def _sample_noun_phrase(self) -> list[tuple[str, str]]:
        rng, random_value = self.rng, self.rng.random()
        if (
            random_value < (0.5 if self.ground_rule_rate else 0.06)
            and (entity := rng.choice(self.entities)).name != "I"
        ):
            return [(entity.name, "name")]
        if 0.9 < random_value <= 0.95:
            return [(rng.choice([self.sample_word("name"), rng.choice(DAYS), "us"]), "name")]
        noun = self.sample_word("noun")
        premodifiers = [
            (self.sample_word(rng.choice(["adjective", "noun"])), "modifier")
            for _ in range(rng.choice(MODIFIER_COUNTS))
        ]
        if random_value > 0.95:
            return [
                (rng.choice([str(rng.randint(2, 40)), rng.choice(NUMBER_WORDS[2:])]), "modifier"),
                *premodifiers,
                (inflect_word(noun, "NNS"), "noun"),
            ]
        determiner = rng.choice(["a", "a", "a", "the", "the", "the", "", "", "plural"])
        if determiner == "plural":
            return [*premodifiers, (inflect_word(noun, "NNS"), "noun")]
        return [*[(determiner, "determiner")] * bool(determiner), *premodifiers, (noun, "noun")]

    def _sample_prepositional_phrase(self) -> list[tuple[str, str]]:
        return [(self.rng.choice(PREPOSITIONS), "function"), *self._sample_noun_phrase()]

    def _sample_threshold(self) -> Predicate:
        rng = self.rng
        number = rng.choice([rng.randint(2, 12), rng.randint(10, 70), rng.randint(10, 70), 50 * rng.randint(1, 60)])
        return Predicate("number", "", (), rng.choice(self.measures), rng.choice(list(COMPARISONS)), number)

    def _sample_predicate(self) -> Predicate:
        rng, style = self.rng, self.rng.choice(self.style_mixture)
        if (
            self.predicates
            and rng.random() < 0.25
            and (similar := self._sample_similar_predicate(rng.choice(self.predicates)))
        ):
            return similar
        return self._sample_predicate_of_style(style)

    def _sample_predicate_of_style(self, style: str) -> Predicate:
        rng = self.rng
        if style == "number":
            return self._sample_threshold()
        if style in ("adjective", "any"):
            return Predicate("adjective", self.sample_word(style))
        if style == "noun":
            premodifiers = [(self.sample_word(rng.choice(["adjective", "noun"])), "modifier")] * (rng.random() < 0.15)
            return Predicate(style, self.sample_word("noun"), tuple(premodifiers))
        if style == "complement":  # "in stock", "eligible for a loan" and "hard to read"
            rest = (
                [("to", "function"), (self.sample_word("verb"), "verb")]
                if rng.random() < 0.2
                else self._sample_prepositional_phrase()
            )
            return Predicate("adjective", self.sample_word("adjective") if rng.random() < 0.7 else "", tuple(rest))
        if style == "have":
            return Predicate("verb", "have", tuple(self._sample_noun_phrase()))
        random_value = rng.random()
        is_passive = style == "passive" or (style == "can" and rng.random() < 0.2)
        bare_rate, preposition_rate = (0.4, 0.75) if is_passive else (0.2, 0.4)
        rest = (
            []
            if random_value < bare_rate
            else self._sample_prepositional_phrase()
            if random_value < preposition_rate
            else self._sample_noun_phrase()
        )
        if rng.random() < (0.2 if rest else 0.45):
            adverb = rng.choice([self.sample_word("adjective"), rng.choice(ADVERBS)])
            rest += self._sample_prepositional_phrase() if rest and rng.random() < 0.8 else [(adverb, "adverb")]
        if is_passive:
            participle = inflect_word(self.sample_word("verb"), "VBN")
            head, rest = (participle, rest) if style == "passive" else ("be", [(participle, "participle"), *rest])
            return Predicate(style, head, tuple(rest))
        return Predicate(style, self.sample_word("verb"), tuple(rest))

    def _sample_similar_predicate(self, other: Predicate) -> Predicate | None:
        """A predicate that differs from `other` in one word, so that matching a single word is not enough."""
        rng = self.rng
        indices = [
            index
            for index, (_, part_of_speech) in enumerate(other.rest)
            if part_of_speech in ("noun", "name", "modifier")
        ]
        if other.style in ("can", "must") and rng.random() < 0.15:
            return replace(other, style="can" if other.style == "must" else "must")
        if other.head == "be" and rng.random() < 0.4:  # "can be returned" and "is returned"
            return Predicate("passive", other.rest[0][0], other.rest[1:])
        if self.style_mixture == ["any"] and len(other.head) < 9:
            return replace(other, head=inflect_word(other.head, rng.choice(["VBZ", "VBG", "VBD"])))
        if not indices:
            return None
        if rng.random() < 0.35 and other.head not in ("", "be") and other.style != "passive":
            return replace(
                other, head=self.sample_word(other.style if other.style in ("noun", "adjective") else "verb")
            )
        word, part_of_speech = other.rest[index := rng.choice(indices)]
        names = [entity.name for entity in self.entities if entity.name not in ("I", word)]
        replacement = str(int(word) + rng.randint(1, 9)) if word.isdigit() else self.sample_word("noun")
        if part_of_speech == "name":
            replacement = rng.choice(DAYS if word in DAYS else [*names, self.sample_word("name")])
        return replace(other, rest=(*other.rest[:index], (replacement, part_of_speech), *other.rest[index + 1 :]))

    def sample_literal(self, subject: Entity | None, predicate: Predicate) -> Literal:
        """Most mentions of a predicate have the same sign, so that rules form chains."""
        is_flipped = self.negation_rate > 0 and self.rng.random() < 0.15
        return Literal(
            subject, predicate, self.signs.get(predicate, True) != is_flipped or predicate.measure is not None
        )

    def _sample_facts(self, entity: Entity) -> list[Literal]:
        rng = self.rng
        boolean_predicates = [
            predicate for predicate in self.predicates if predicate.measure is None and predicate != entity.kind
        ]
        sampled_predicates = rng.sample(
            boolean_predicates,
            min(len(boolean_predicates), rng.choice([0, 0, 1] if self.is_small else [1, 1, 2, 2, 3, 4])),
        )
        facts = [self.sample_literal(entity, predicate) for predicate in sampled_predicates]
        for measure in self.measures:
            thresholds = [predicate for predicate in self.predicates if predicate.measure == measure]
            if thresholds and rng.random() < 0.85:
                facts.append(self._sample_measurement(entity, rng.choice(thresholds)))
        return facts

    def _sample_measurement(self, entity: Entity, threshold: Predicate) -> Literal:
        """A fact that gives a value near `threshold`, or a bound such as "is under 21"."""
        rng, is_bound = self.rng, self.rng.random() < BOUND_RATE
        nearby_value = round(threshold.number * rng.uniform(0.2, 1.8))
        candidates = [nearby_value, threshold.number, nearby_value + NUMBER_STEP]
        number = rng.choices(candidates, [14, 6, 0] if is_bound else [16, 3, 1])[0]
        comparison = rng.choice([*COMPARISONS, threshold.comparison]) if is_bound and number else "="
        return Literal(entity, replace(threshold, comparison=comparison, number=number), True)

    def _sample_rule(self, reachable: list[Literal]) -> Rule | None:
        """Sample a rule whose conditions are mostly in `reachable`, and append its conclusions to that list."""
        rng, is_named = self.rng, self.rng.random() < self.ground_rule_rate
        conditions: dict[Predicate, Literal] = {}
        for _ in range(rng.choice([1, 1, 1, 2] if is_named else [1] * 12 + [2] * 9 + [3] * 3 + [0])):
            random_value = rng.random()
            random_literal = self.sample_literal(rng.choice(self.entities), rng.choice(self.predicates))
            condition = (
                rng.choice(reachable[-2:] if random_value < 0.45 else reachable)
                if random_value < 0.75
                else random_literal
            )
            conditions[condition.predicate] = condition if is_named else condition._replace(subject=None)
        unused_predicates = [
            predicate for predicate in self.predicates if predicate not in conditions and predicate.measure is None
        ]
        underived_predicates = [
            predicate for predicate in unused_predicates if all(predicate != literal.predicate for literal in reachable)
        ]
        if not (
            candidates := underived_predicates if underived_predicates and rng.random() < 0.7 else unused_predicates
        ):
            return None
        subject = rng.choice([self.entities[0], *self.entities]) if is_named else None
        conclusion_count = min(len(candidates), 1 + (rng.random() < 0.1))
        conclusions = [
            self.sample_literal(subject, predicate) for predicate in rng.sample(candidates, conclusion_count)
        ]
        reachable += [conclusion.bind_subject(self.entities[0]) for conclusion in conclusions]
        premises = list(conditions.values())
        if is_named and rng.random() < 0.2:  # "If anyone is late, the gate is open."
            premises = [
                premise._replace(subject=None) for premise in premises if premise.predicate.measure is None
            ] or premises
        elif self.ground_rule_rate and len(premises) > 1 and rng.random() < 0.15:
            premises[-1] = premises[-1].bind_subject(rng.choice(self.entities))
        if premises and not is_named and conclusion_count == 1 and rng.random() < 0.12:
            return self._sample_requirement(premises[:2], reachable)
        split_index = (
            rng.choice([0, 0, len(premises) - 2]) if len(premises) > 1 and rng.random() < 0.22 else len(premises)
        )
        if split_index and len({premise.subject for premise in premises}) > 1:
            split_index = len(premises)
        return Rule(tuple(premises[:split_index]), tuple(premises[split_index:]), tuple(conclusions))

    def _sample_requirement(self, premises: list[Literal], reachable: list[Literal]) -> Rule:
        """A rule of necessary conditions: the last of `reachable` is false if one of `premises` is false."""
        reachable[-1] = reachable[-1]._replace(sign=False)
        conclusion = reachable[-1]._replace(subject=None)
        negated_premises = [premise._replace(sign=False) for premise in premises]
        if len(premises) == 1:
            return Rule(tuple(negated_premises), (), (conclusion,))
        if premises[0].predicate.style == "noun" and self.rng.random() < 0.5:
            return Rule((premises[0]._replace(sign=True), negated_premises[1]), (), (conclusion,))
        return Rule((), tuple(negated_premises), (conclusion,))

    def sample_world(self) -> World:
        """Sample facts and rules. The proof chains are about the first entity."""
        world = World(self.entities, [fact for entity in self.entities for fact in self._sample_facts(entity)])
        seed_facts = [fact for fact in world.facts if fact.subject == self.entities[0] or self.ground_rule_rate]
        reachable = [fact for fact in seed_facts if fact.predicate.measure is None]
        reachable += [
            Literal(self.entities[0], predicate, True)
            for predicate in self.predicates
            if predicate.measure or predicate == self.entities[0].kind
        ]
        self.rng.shuffle(reachable)
        rule_count = self.rng.choice([1, 1, 2] if self.is_small else [1, 2, 2, 3, 3, 4, 4, 5, 6, 8])
        for _ in range(rule_count if reachable else 0):
            if rule := self._sample_rule(reachable):
                world.rules.append(rule)
        return world
