"""Problems about directed roads between towns with generated names."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

ROAD_TEMPLATES = ("A road runs from {start} to {end}.", "{start} leads to {end}.", "{end} can be reached from {start}.")
QUESTION_TEMPLATE = "Can you drive from {start} to {end}?"
DESTINATION_QUESTION_TEMPLATE = "Where does the route from {start} end?"
DESTINATION_ANSWER_TEMPLATE = "It passes {previous} and ends in {end}."


def generate_chains(contexts: int, seed: int = 0, depths: Sequence[int] = (1, 2, 3, 4)) -> list[dict[str, Any]]:
    """Generate reachability problems, with one Yes and one No question for each context.

    A context has two routes of `depth` roads. Both questions start on the first, and one ends on each. A road may
    lead from the second into the first, so neither counting words nor ignoring directions gives the answer.

    Args:
        contexts: The number of contexts.
        seed: The random seed.
        depths: The route lengths, used cyclically.

    Returns:
        Rows with the keys `context`, `question`, `answer` and `depth`.
    """
    rng, rows = random.Random(seed), []
    for depth, route, distractor_route in _generate_route_pairs(rng, contexts, depths):
        roads = [*pairwise(route), *pairwise(distractor_route)]
        if rng.random() < 0.5:
            roads.append((rng.choice(distractor_route), rng.choice(route)))
        context = _describe_roads(rng, roads)
        for end, answer in ((route[-1], "Yes"), (distractor_route[-1], "No")):
            question = QUESTION_TEMPLATE.format(start=route[0], end=end)
            rows.append({"context": context, "question": question, "answer": answer, "depth": depth})
    return rows


def generate_routes(contexts: int, seed: int = 0, depths: Sequence[int] = (1, 2, 3, 4)) -> list[dict[str, Any]]:
    """Generate problems whose answer is a sentence with the last two towns of a route.

    A context has two routes of `depth` roads, and there is one question for each. Every name is new and has several
    tokens, so an adapter must follow the whole route and then copy from the context.

    Args:
        contexts: The number of contexts.
        seed: The random seed.
        depths: The route lengths, used cyclically.

    Returns:
        Rows with the keys `context`, `question`, `answer` and `depth`.
    """
    rng, rows = random.Random(seed), []
    for depth, *routes in _generate_route_pairs(rng, contexts, depths):
        context = _describe_roads(rng, [road for route in routes for road in pairwise(route)])
        for route in routes:
            question = DESTINATION_QUESTION_TEMPLATE.format(start=route[0])
            answer = DESTINATION_ANSWER_TEMPLATE.format(previous=route[-2], end=route[-1])
            rows.append({"context": context, "question": question, "answer": answer, "depth": depth})
    return rows


def _generate_route_pairs(
    rng: random.Random, context_count: int, depths: Sequence[int]
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield a depth and two disjoint routes with that many roads."""
    if context_count < 0 or not depths or min(depths) < 1:
        raise ValueError(f"Expected contexts >= 0 and depths of at least 1, but got {context_count} and {depths}.")
    for depth in islice(cycle(depths), context_count):
        towns = _generate_names(rng, 2 * depth + 2)
        yield depth, towns[: depth + 1], towns[depth + 1 :]


def _describe_roads(rng: random.Random, roads: list[tuple[str, str]]) -> str:
    rng.shuffle(roads)
    return " ".join(rng.choice(ROAD_TEMPLATES).format(start=start, end=end) for start, end in roads)


def _generate_names(rng: random.Random, name_count: int) -> list[str]:
    names: dict[str, None] = {}
    while len(names) < name_count:
        syllable_count = 2 if name_count < 10_000 else 3
        stem = "".join(rng.choice("bdfgklmnprstvz") + rng.choice("aeiou") for _ in range(syllable_count))
        names[(stem + rng.choice("klmnrx")).title()] = None
    return list(names)
