"""Spatial reasoning problems: objects on a grid, each adjacent to another."""

import random
import string
from itertools import pairwise
from typing import Any

MAX_HINT_OFFSET = 4  # offsets in hints are clipped to this magnitude
# The words for each direction, with x to the right and y upwards.
HORIZONTAL_WORDS = {-1: "left", 1: "right"}
VERTICAL_WORDS = {-1: ("below", "lower", "bottom"), 1: ("above", "upper", "top")}
EAST_AND_WEST, NORTH_AND_SOUTH = {-1: "west", 1: "east"}, {-1: "south", 1: "north"}
SENTENCE_TEMPLATES = (
    "{a} is {direction} {b}.",
    "{a} stands {direction} {b}.",
    "You will find {a} {direction} {b}.",
    "{direction} {b} lies {a}.",
    "Look at {b}, and {a} is one step {direction} it.",
)
QUESTION_TEMPLATES = ("Where is {a} relative to {b}?", "What is the position of {a} with respect to {b}?")


def generate_places(contexts: int, seed: int = 0, max_depth: int = 7) -> list[dict[str, Any]]:
    """Generate spatial reasoning problems, with one question for each context.

    Args:
        contexts: The number of contexts.
        seed: The random seed.
        max_depth: The maximum number of relations in a context, from 1 to 25.

    Returns:
        Rows with the keys `context`, `question`, `answer`, `depth` and `hints`. `hints` maps each object to its
        offset from the second object in the question.
    """
    if contexts < 0 or not 1 <= max_depth < len(string.ascii_uppercase):
        raise ValueError(f"Expected contexts >= 0 and max_depth from 1 to 25, but got {contexts} and {max_depth}.")
    rng = random.Random(seed)
    return [_sample_row(rng, rng.randint(1, max_depth)) for _ in range(contexts)]


def _sample_row(rng: random.Random, length: int) -> dict[str, Any]:
    names, points, sentences = rng.sample(string.ascii_uppercase, length + 1), [(0, 0)], []
    for previous_name, name in pairwise(names):
        x, y = rng.choice([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y])
        points.append((points[-1][0] + x, points[-1][1] + y))
        subject, reference, sign = rng.choice([(name, previous_name, 1), (previous_name, name, -1)])
        sentence = rng.choice(SENTENCE_TEMPLATES).format(
            a=subject, b=reference, direction=_render_direction(rng, sign * x, sign * y)
        )
        sentences.append(sentence[0].upper() + sentence[1:])
    rng.shuffle(sentences)
    origin_index = rng.choice([0, rng.randrange(length)])
    target_index = rng.choice([index for index in range(length + 1) if index != origin_index])
    offsets = [(x - points[origin_index][0], y - points[origin_index][1]) for x, y in points]
    signs = [max(-1, min(1, value)) for value in offsets[target_index]]
    return {
        "context": " ".join(sentences),
        "question": rng.choice(QUESTION_TEMPLATES).format(a=names[target_index], b=names[origin_index]),
        "answer": _get_compass_direction(*signs) or "here",
        "depth": abs(target_index - origin_index),
        "hints": {
            name: ",".join(str(max(-MAX_HINT_OFFSET, min(MAX_HINT_OFFSET, value))) for value in offset)
            for name, offset in zip(names, offsets, strict=True)
        },
    }


def _get_compass_direction(x: int, y: int) -> str:
    return " ".join(filter(None, (NORTH_AND_SOUTH.get(y), EAST_AND_WEST.get(x))))


def _render_direction(rng: random.Random, x: int, y: int) -> str:
    if rng.random() < 0.25:
        return f"{_get_compass_direction(x, y)} of"
    if not y:
        return f"{rng.choice(['to', 'on'])} the {HORIZONTAL_WORDS[x]} of"
    side, *corners = VERTICAL_WORDS[y]
    if not x:
        return side
    return rng.choice(
        [f"{side} and to the {HORIZONTAL_WORDS[x]} of", f"to the {rng.choice(corners)} {HORIZONTAL_WORDS[x]} of"]
    )
