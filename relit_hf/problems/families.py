"""Kinship problems: short stories about a family of three generations."""

import random
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

NAMES = (  # women's, then men's
    "Alice Anna Beth Carol Clara Diana Elena Emma Grace Helen Irene Jane Julia Karen Laura Linda Lucy Maria Maya Nancy "
    "Nina Olga Paula Rachel Rosa Ruth Sarah Susan Tina Vera",
    "Adam Alan Brian Carl Daniel David Eric Frank George Henry Hugo Ivan Jack James John Kevin Leo Mark Martin Oscar "
    "Paul Peter Ralph Robert Simon Steven Thomas Victor Walter William",
)
# For each kind of relative, by generation and line: the words for a woman and a man, and its sampling weight.
RELATIVES = {
    (0, "spouse"): ("wife", "husband", 6),
    (0, "side"): ("sister", "brother", 6),
    (1, "direct"): ("mother", "father", 4),
    (-1, "direct"): ("daughter", "son", 4),
    (2, "direct"): ("grandmother", "grandfather", 1),
    (-2, "direct"): ("granddaughter", "grandson", 1),
    (1, "side"): ("aunt", "uncle", 0.5),
    (-1, "side"): ("niece", "nephew", 0.5),
}
IN_LAWS = {1: ("mother-in-law", "father-in-law"), -1: ("daughter-in-law", "son-in-law")}
QUESTION_TEMPLATES = ("What is {} to {}?", "Who is {} in relation to {}?", "How is {} related to {}?")
# Each template states that `a` is the `relative` of `b`.
SENTENCE_TEMPLATES = (
    "{a} is the {relative} of {b}.",
    "{a} is {b}'s {relative}.",
    "{b} has a {relative} named {a}.",
    "{b} and {their} {relative} {a} {did}.",
    "{b} and {their} {relative}, {a}, {did}.",
    "{b} {did} with {their} {relative} {a}.",
    "{b}'s {relative} {a} {did}.",
    "{b}'s {relative}, {a}, {did}.",
    "{b} {met} {their} {relative} {a} {when}.",
    "{b} {met} {their} {relative}, {a}, and they {did}.",
    "{a}, {b}'s {relative}, {did} {when}.",
    "{b} {met} {their} {relative} {when}. {Their_own} name is {a}.",
    "{b} {met} {their} {relative} {a}. {a} and {b} {did} {when}.",
    "{a} {did}. {b} {met} {their} {relative}, {a}, {when}.",
)
ACTIVITIES = (
    "went to the market",
    "baked a cake",
    "played cards",
    "walked by the river",
    "watched a film",
    "painted a fence",
)
INTERACTIONS = ("called", "visited", "helped", "wrote to", "waited for", "bought a hat for", "was proud of")
TIME_PHRASES = ("yesterday", "on Sunday", "after work", "last summer", "in the morning", "before dinner")


@dataclass(eq=False)
class Person:
    name: str
    is_man: bool
    generation: int
    parents: tuple["Person", ...] = ()
    spouse: "Person | None" = field(default=None, repr=False)

    def get_ancestors(self) -> set["Person"]:
        return {*self.parents, *(ancestor for parent in self.parents for ancestor in parent.get_ancestors())}

    def get_relation_to(self, other: "Person") -> tuple[int, str]:
        """This person's generation offset from `other`, and the line of kinship."""
        generation_offset = self.generation - other.generation
        if self in (other, other.spouse):
            return 0, "self" if self is other else "spouse"
        if self in other.get_ancestors() or other in self.get_ancestors():
            return generation_offset, "direct"
        if self.get_ancestors() & other.get_ancestors():
            return generation_offset, "side" if generation_offset or self.parents == other.parents else "cousin"
        if (self.spouse and other in self.spouse.parents) or (other.spouse and self in other.spouse.parents):
            return generation_offset, "in-law"
        return generation_offset, "distant"


def generate_families(contexts: int, seed: int = 0, max_depth: int = 7) -> list[dict[str, Any]]:
    """Generate kinship problems, with one question for each context.

    Args:
        contexts: The number of contexts.
        seed: The random seed.
        max_depth: The maximum number of relations in a context.

    Returns:
        Rows with the keys `context`, `question`, `answer`, `depth` and `hints`. `hints` maps each name to that
        person's relation to the second person in the question.
    """
    if contexts < 0 or max_depth < 1:
        raise ValueError(f"Expected contexts >= 0 and max_depth of at least 1, but got {contexts} and {max_depth}.")
    rng = random.Random(seed)
    return [_sample_row(rng, rng.randint(1, max_depth)) for _ in range(contexts)]


def _sample_family(rng: random.Random) -> list[Person]:
    unused_names, family = [rng.sample(names.split(), len(names.split())) for names in NAMES], []

    def add_person(generation: int, is_man: bool, parents: tuple[Person, ...] = ()) -> None:
        family.append(person := Person(unused_names[is_man].pop(), is_man, generation, parents))
        if generation == 2 or (generation == 1 and rng.random() < 0.7):
            family.append(spouse := Person(unused_names[not is_man].pop(), not is_man, generation, spouse=person))
            person.spouse = spouse
            for _ in range(rng.randint(2, 4)):
                add_person(generation - 1, rng.random() < 0.5, (person, spouse))

    add_person(2, True)
    return family


def _sample_row(rng: random.Random, length: int) -> dict[str, Any]:
    family = _sample_family(rng)
    path = [rng.choice(family)]
    while len(path) <= length:
        relations = {person: RELATIVES.get(person.get_relation_to(path[-1])) for person in family if person not in path}
        if not (weights := {person: relation[2] for person, relation in relations.items() if relation}):
            break
        path += rng.choices(list(weights), list(weights.values()))
    sentences = [_render_sentence(rng, *rng.sample(pair, 2)) for pair in pairwise(path)]
    rng.shuffle(sentences)
    hints = {
        person.name: "{} {} {}".format(*person.get_relation_to(path[0]), ("woman", "man")[person.is_man])
        for person in path
    }
    generation_offset, line = path[-1].get_relation_to(path[0])
    answer = (
        IN_LAWS[generation_offset] if line == "in-law" else RELATIVES.get((generation_offset, line), ("other", "other"))
    )[path[-1].is_man]
    question = rng.choice(QUESTION_TEMPLATES).format(path[-1].name, path[0].name)
    row = {"context": " ".join(sentences), "question": question, "answer": answer}
    return row | {"depth": len(path) - 1, "hints": hints}


def _render_sentence(rng: random.Random, person: Person, other: Person) -> str:
    fillers = {"did": rng.choice(ACTIVITIES), "met": rng.choice(INTERACTIONS), "when": rng.choice(TIME_PHRASES)}
    pronouns = {"their": ("her", "his")[other.is_man], "Their_own": ("Her", "His")[person.is_man]}
    relative = RELATIVES[person.get_relation_to(other)][person.is_man]
    return rng.choice(SENTENCE_TEMPLATES).format(a=person.name, b=other.name, relative=relative, **fillers, **pronouns)
