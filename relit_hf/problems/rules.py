"""Generate small deduction problems in English, answered by forward chaining."""

import random
from collections import Counter
from functools import cache
from typing import Any, NamedTuple

MAX_DEPTH = 8
# Common words, so that each is one token in the usual vocabularies.
NAMES = ("Bob", "Mary", "John", "Tom", "Sam", "Paul", "James", "David")
ATTRIBUTES = (
    *("red", "blue", "green", "white", "kind", "big", "cold", "quiet"),
    *("young", "round", "nice", "smart", "rough", "happy", "strong", "rich"),
)
MORE_NAMES = (
    *("Alice", "Peter", "Sarah", "George", "Jane", "Henry", "Emma", "Frank", "Laura", "Oscar", "Nina", "Victor"),
    *("Clara", "Hugo", "Ruth", "Simon", "Olga", "Martin", "Helen", "Ivan", "Lucy", "Carl", "Maya", "Jack"),
)
MORE_ATTRIBUTES = (
    *("small", "old", "tall", "short", "warm", "soft", "hard", "dark", "bright", "heavy", "light", "fast", "slow"),
    *("calm", "brave", "shy", "wise", "poor", "sad", "loud", "clean", "wet", "dry", "thin", "sharp", "sweet"),
    *("yellow", "black", "brown", "wild", "safe", "busy", "hungry", "tired", "gentle", "sleepy", "noisy", "shiny"),
)
NOUNS = (
    *("dog", "horse", "fox", "wolf", "bird", "fish", "sheep", "goat", "duck", "frog", "snake", "monkey"),
    *("farmer", "doctor", "teacher", "king", "queen", "child", "pilot", "judge", "robot", "artist", "baker", "nurse"),
)
VERBS = ("help", "know", "follow", "love", "fear", "trust", "call", "feed", "meet", "hear", "want", "find")


class Fact(NamedTuple):
    name: str
    attribute: str
    holds: bool

    def negate(self) -> "Fact":
        return Fact(self.name, self.attribute, not self.holds)


class Rule(NamedTuple):
    conditions: tuple[str, ...]
    attribute: str
    holds: bool
    name: str | None = None  # restricts the rule to this subject


class Renderer:
    """Renders facts and rules with the words of `NAMES` and `ATTRIBUTES`, and one rule template."""

    def render_subject(self, name: str) -> str:
        return name

    def render_predicate(self, attribute: str, holds: bool, plural: bool = False) -> str:
        return f"{'are' if plural else 'is'} {'' if holds else 'not '}{attribute}"

    def render_fact(self, fact: Fact) -> str:
        return _format_sentence(f"{self.render_subject(fact.name)} {self.render_predicate(fact.attribute, fact.holds)}")

    def render_rule(self, rule: Rule) -> str:
        conclusion = self.render_predicate(rule.attribute, rule.holds, plural=True)
        return f"If someone is {' and '.join(rule.conditions)} then they {conclusion}."


class VariedRenderer(Renderer):
    """Substitutes words and relations for one context's names and attributes, and samples a template per rule."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        has_relations = rng.random() < 0.4
        subjects = [f"the {noun}" for noun in NOUNS] if has_relations else [*NAMES, *MORE_NAMES]
        self.subjects = dict(zip(NAMES, rng.sample(subjects, len(NAMES)), strict=True))
        self.words = dict(zip(ATTRIBUTES, rng.sample((*ATTRIBUTES, *MORE_ATTRIBUTES), len(ATTRIBUTES)), strict=True))
        # Few verbs and objects, so that no word alone tells two relations apart.
        objects = rng.sample(list(self.subjects.values()), 4)
        relations = [(verb, object_name) for verb in rng.sample(VERBS, 3) for object_name in objects]
        count = 9 if has_relations else 0
        self.relations = dict(zip(rng.sample(ATTRIBUTES, count), rng.sample(relations, count), strict=True))
        self.is_about_people = rng.random() < 0.5

    def render_subject(self, name: str) -> str:
        return self.subjects[name]

    def render_predicate(self, attribute: str, holds: bool, plural: bool = False) -> str:
        if attribute not in self.relations:
            return super().render_predicate(self.words[attribute], holds, plural)
        verb, object_name = self.relations[attribute]
        if holds:
            return f"{verb}{'' if plural else 's'} {object_name}"
        return f"{'do' if plural else 'does'} not {verb} {object_name}"

    def render_rule(self, rule: Rule) -> str:
        choose, has_only_adjectives = self.rng.choice, not self.relations.keys() & rule.conditions
        words = [self.words[condition] for condition in rule.conditions]
        form = "if" if rule.name else choose(("if", "if", "if", "clause", *["adjectives"] * 2 * has_only_adjectives))
        if form == "adjectives":
            subject_phrase = (
                f"{choose(('', 'all '))}{', '.join(words)} {'people' if self.is_about_people else 'things'}"
            )
            return _format_sentence(
                f"{subject_phrase} {self.render_predicate(rule.attribute, rule.holds, plural=True)}"
            )

        first_mention, anaphor = ("someone", "they") if self.is_about_people else ("something", "it")
        if rule.name:
            first_mention = anaphor = self.render_subject(rule.name)
        first_condition, *other_conditions = rule.conditions
        parts = [self.render_predicate(first_condition, True)]
        if has_only_adjectives and choose((True, not rule.name)):
            parts += words[1:]
        elif form == "clause":
            parts += [self.render_predicate(other, True) for other in other_conditions]
        else:
            parts += [
                f"{anaphor} {self.render_predicate(other, True, anaphor == 'they')}" for other in other_conditions
            ]
        conditions = " and ".join(parts)
        if form == "clause":
            subject_phrase = "anyone who" if self.is_about_people else "everything that"
            return _format_sentence(
                f"{subject_phrase} {conditions} {self.render_predicate(rule.attribute, rule.holds)}"
            )
        conclusion = self.render_predicate(rule.attribute, rule.holds, anaphor == "they")
        return f"If {first_mention} {conditions} then {anaphor} {conclusion}."


def _format_sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def generate_problems(contexts: int, seed: int = 0, max_depth: int = 3, varied: bool = False) -> list[dict[str, Any]]:
    """Generate deduction problems, with equally many True, False and Unknown questions for each context.

    Args:
        contexts: The number of distinct sets of facts and rules.
        seed: The random seed.
        max_depth: The maximum proof depth, from 0 to 8.
        varied: Whether to use a larger vocabulary, relations, several rule templates and rules about one person.

    Returns:
        Rows with the keys `context`, `question`, `answer` and `depth`. `depth` is the depth of the shortest proof,
        or None for Unknown.
    """
    if contexts < 0 or not 0 <= max_depth <= MAX_DEPTH:
        raise ValueError(
            f"Expected contexts >= 0 and max_depth from 0 to {MAX_DEPTH}, but got {contexts} and {max_depth}."
        )
    rng = random.Random(seed)
    # Counts positive minus negative sentences so far: for facts, for rules and for each answer's questions. Later
    # draws keep each count near zero. Otherwise a "not" in the question would be a spurious feature for False.
    sign_balance: Counter[str] = Counter()
    seen_contexts: set[frozenset[str]] = set()
    rows: list[dict[str, Any]] = []
    while len(seen_contexts) < contexts:
        theory = _sample_theory(rng, max_depth, sign_balance, varied)
        renderer = VariedRenderer(rng) if varied else Renderer()
        sentences = [*map(renderer.render_fact, theory.facts), *map(renderer.render_rule, theory.rules)]
        if not theory.rules or frozenset(sentences) in seen_contexts:
            continue
        seen_contexts.add(frozenset(sentences))
        sign_balance["fact"] += sum(1 if fact.holds else -1 for fact in theory.facts)
        sign_balance["rule"] += sum(1 if rule.holds else -1 for rule in theory.rules)
        rng.shuffle(sentences)
        context = " ".join(sentences)
        for question, answer, depth in _sample_questions(rng, theory, max_depth, sign_balance):
            rows.append(
                {"context": context, "question": renderer.render_fact(question), "answer": answer, "depth": depth}
            )
    return rows


def forward_chain(facts: list[Fact], rules: list[Rule]) -> dict[Fact, int]:
    """Map each derivable fact to the depth of its shortest proof."""
    depths = dict.fromkeys(facts, 0)
    for name in dict.fromkeys(fact.name for fact in facts):
        attributes = {fact.attribute for fact in facts if fact.name == name and fact.holds}
        applicable_rules = [rule for rule in rules if rule.name in (None, name)]
        for depth in range(1, len(applicable_rules) + 1):
            derived = [
                Fact(name, rule.attribute, rule.holds)
                for rule in applicable_rules
                if attributes.issuperset(rule.conditions)
            ]
            new_facts = [fact for fact in derived if fact not in depths]
            if not new_facts:
                break
            depths.update(dict.fromkeys(new_facts, depth))
            attributes.update(fact.attribute for fact in new_facts if fact.holds)
    return depths


@cache
def _build_truth_table(size: int) -> list[int]:
    """For each of `size` attributes, the worlds in which it holds, as one bit for each world."""
    return [sum(1 << world for world in range(2**size) if world >> index & 1) for index in range(size)]


class _Theory:
    """Facts and rules, with a truth table for each person. A "world" is one row of that table.

    Forward chaining misses contraposition. The table shows that a context has no contradiction, and that Unknown
    is also the answer in classical logic.
    """

    def __init__(self, names: list[str], attributes: list[str]) -> None:
        self.facts: list[Fact] = []
        self.rules: list[Rule] = []
        self.table = dict(zip(attributes, _build_truth_table(len(attributes)), strict=True))
        self.universal_worlds = (1 << 2 ** len(attributes)) - 1
        self.worlds = dict.fromkeys(names, self.universal_worlds)

    def get_world_mask(self, attribute: str, holds: bool) -> int:
        return self.table[attribute] if holds else ~self.table[attribute]

    def add_fact(self, fact: Fact) -> None:
        worlds = self.worlds[fact.name] & self.get_world_mask(fact.attribute, fact.holds)
        if worlds and worlds != self.worlds[fact.name]:
            self.worlds[fact.name] = worlds
            self.facts.append(fact)

    def add_rule(self, rule: Rule) -> None:
        satisfying_worlds = self.get_world_mask(rule.attribute, rule.holds)
        for condition in rule.conditions:
            satisfying_worlds |= ~self.table[condition]
        constrained_worlds = {
            name: worlds & satisfying_worlds for name, worlds in self.worlds.items() if rule.name in (None, name)
        }
        if self.universal_worlds & ~satisfying_worlds and all(constrained_worlds.values()):
            if rule.name is None:
                self.universal_worlds &= satisfying_worlds
            self.worlds |= constrained_worlds
            self.rules.append(rule)

    def is_open(self, name: str, attribute: str) -> bool:
        worlds = self.worlds.get(name, self.universal_worlds)
        return attribute not in self.table or 0 != worlds & self.table[attribute] != worlds


def _sample_theory(rng: random.Random, max_depth: int, sign_balance: Counter[str], named_rules: bool) -> _Theory:
    def sample_sign(kind: str) -> bool:
        return rng.random() < (0.1 if sign_balance[kind] > 0 else 0.6)

    def sample_rule_subject(*names: str) -> str | None:
        return rng.choice(names) if named_rules and rng.random() < 0.15 else None

    sentence_count = rng.randint(2, 4) if rng.random() < 0.15 else rng.randint(5, 16)
    rule_count = sentence_count // 2
    # Some very small contexts have no chain, so that a lone rule does not always fire.
    chain_length = 0 if sentence_count < 5 and rng.random() < 0.2 else min(rule_count, max_depth)
    names = rng.sample(NAMES, min(sentence_count - rule_count, 2 if sentence_count < 8 else 3))
    attributes = rng.sample(ATTRIBUTES, 3 + sentence_count // 2)
    theory = _Theory(names, attributes)

    # Random rules seldom chain, so the first person gets a proof of full depth.
    theory.add_fact(Fact(names[0], attributes[0], chain_length > 0 or sample_sign("fact")))
    for step in range(1, chain_length + 1):
        conditions = [attributes[step - 1]]
        if step > 1 and rng.random() < 0.25:
            conditions.insert(rng.randrange(2), rng.choice(attributes[: step - 1]))
        theory.add_rule(
            Rule(
                tuple(conditions),
                attributes[step],
                step < chain_length or sample_sign("rule"),
                sample_rule_subject(names[0]),
            )
        )
    for attempt in range(1, 3 * sentence_count):
        if len(theory.facts) < sentence_count - rule_count:
            theory.add_fact(Fact(names[attempt % len(names)], rng.choice(attributes), sample_sign("fact")))
        elif len(theory.rules) < rule_count:
            conclusion, *conditions = rng.sample(attributes, 3 if rng.random() < 0.35 else 2)
            theory.add_rule(Rule(tuple(conditions), conclusion, sample_sign("rule"), sample_rule_subject(*names)))
    return theory


def _sample_questions(
    rng: random.Random, theory: _Theory, max_depth: int, sign_balance: Counter[str]
) -> list[tuple[Fact, str, int | None]]:
    depths = {fact: depth for fact, depth in forward_chain(theory.facts, theory.rules).items() if depth <= max_depth}
    names = list(dict.fromkeys(fact.name for fact in theory.facts))
    used_attributes = {fact.attribute for fact in theory.facts}.union(
        *((rule.attribute, *rule.conditions) for rule in theory.rules)
    )
    attributes = [attribute for attribute in theory.table if attribute in used_attributes]
    open_pairs = [(name, attribute) for name in names for attribute in attributes if theory.is_open(name, attribute)]
    rng.shuffle(open_pairs)
    # Few Unknown questions may go outside the context's words, or a new word would be a spurious feature.
    question_count = min(len(depths), len(open_pairs) + 1, rng.choice((4, 5, 5)))

    questions: list[tuple[Fact, str, int | None]] = []
    for answer, remaining_depths in (
        ("True", dict(depths)),
        ("False", {fact.negate(): depth for fact, depth in depths.items()}),
    ):
        for _ in range(question_count):
            underrepresented = [fact for fact in remaining_depths if fact.holds == (sign_balance[answer] < 0)]
            # A depth comes first, because stated facts far outnumber deep conclusions.
            candidates = (
                underrepresented if underrepresented and abs(sign_balance[answer]) > 3 else list(remaining_depths)
            )
            depth = rng.choice(sorted({remaining_depths[fact] for fact in candidates}))
            question = rng.choice([fact for fact in candidates if remaining_depths[fact] == depth])
            sign_balance[answer] += 1 if question.holds else -1
            questions.append((question, answer, remaining_depths.pop(question)))

    unknown_pairs: list[tuple[str, str]] = []
    while len(unknown_pairs) < question_count:
        if open_pairs and rng.random() < 0.95:
            pair = open_pairs.pop()
        elif rng.random() < 0.5:
            pair = rng.choice(NAMES), rng.choice(attributes)
        else:
            pair = rng.choice(names), rng.choice(ATTRIBUTES)
        if pair not in unknown_pairs and theory.is_open(*pair):
            unknown_pairs.append(pair)
    questions += [(Fact(*pair, rng.random() < 0.5), "Unknown", None) for pair in unknown_pairs]
    rng.shuffle(questions)
    return questions
