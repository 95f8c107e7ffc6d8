"""Parse one table cell as text, hints, choices or a conversation."""

import ast
import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import numpy as np

MAX_LITERAL_LENGTH = 20_000  # in characters; `ast.literal_eval` is slow
STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0")
SURROGATE = re.compile("[\ud800-\udfff]")


def cell_to_text(cell: Any) -> str:
    """Convert a scalar cell to stripped text. A missing value becomes the empty string."""
    if isinstance(cell, str):
        if has_surrogate(cell):
            raise ValueError("the text contains an unpaired surrogate, from a \\u escape or bytes that are not UTF-8")
        return cell.strip().replace("\r\n", "\n")
    if is_blank(cell):
        return ""
    if not isinstance(cell, Number | np.generic | date | time | timedelta):
        raise ValueError(f"expected text, but got {cell!r:.60}")
    return strip_trailing_zero(str(cell))


def parse_hints(cell: Any) -> tuple[tuple[str, str], ...]:
    """Return the (phrase, label) pairs of a `hints` cell."""
    if is_blank(cell):
        return ()
    if not isinstance(hints := _parse_nested_value(cell), Mapping):
        raise ValueError(f'expected hints such as {{"red": "True"}}, but got {cell!r:.60}')
    # `datasets` gives every row the keys of all rows, with None for the missing ones.
    return tuple((cell_to_text(phrase), cell_to_text(label)) for phrase, label in hints.items() if not is_blank(label))


def parse_choices(cell: Any) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """Return a row's choices and their keys (such as A and B, if any), or None if `cell` is not a list of choices."""
    if is_blank(cell):
        return (), ()
    choices, keys = _parse_nested_value(cell), []
    if is_list(choices) and all(isinstance(choice, Mapping) and "text" in choice for choice in choices):
        choices = {name: [choice.get(name) for choice in choices] for name in ("text", "label")}
    if isinstance(choices, Mapping) and is_list(choices.get("text")):
        keys = list(choices["label"]) if is_list(choices.get("label")) else []
        choices = choices["text"]
    elif isinstance(choices, Mapping) and all(len(str(key)) == 1 for key in choices):
        keys = [key for key, text in choices.items() if not is_blank(text)]
        choices = [choices[key] for key in keys]
    if not is_list(choices):
        return None
    texts = tuple(map(cell_to_text, choices))
    if len(set(texts)) < 2 or not all(texts) or len(keys) not in (0, len(texts)):
        raise ValueError(f'expected two or more different choices, such as ["red", "blue"], but got {choices!r:.60}')
    return texts, tuple(map(cell_to_text, keys))


def parse_chat(prompt: Any, answer: Any) -> tuple[tuple[dict[str, str], ...], str, Any]:
    """Return the messages before the answer, the content of the last user message, and the answer."""
    messages = parse_messages(prompt)
    if is_list(answer):
        messages, answer = messages + parse_messages(answer), None
    if messages and messages[-1]["role"] == "assistant":
        if not is_blank(answer):
            raise ValueError("both the last turn and the answer column contain an answer; map only messages")
        answer = messages.pop()["content"]
    question = next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
    return tuple(messages), question, answer


def parse_messages(cell: Any) -> list[dict[str, str]]:
    if is_blank(cell):
        return []
    messages = _parse_nested_value(cell)
    if not is_list(messages) or not all(map(_is_message, messages)):
        raise ValueError(f"expected a list of messages with 'role' and 'content', but got {messages!r:.60}")
    return [
        {key: cell_to_text(value) for key, value in message.items() if key == "content" or not is_blank(value)}
        for message in messages
    ]


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and not is_blank(value.get("role")) and "content" in value


def _parse_nested_value(cell: Any) -> Any:
    """Decode a CSV cell that contains JSON, or the `repr` of a list, dict or array. Other cells are unchanged."""
    if not isinstance(cell, str):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if len(cell) <= MAX_LITERAL_LENGTH and cell.lstrip().startswith(("['", '["', "{'", "[{'")):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            # NumPy omits the commas, and Python would concatenate the adjacent string literals.
            return ast.literal_eval(STRING_LITERAL.sub(lambda match: match[1] + "," * bool(match[2]), cell.strip()))
    return cell


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    if is_list(cell):
        return not len(cell)
    pandas = sys.modules.get("pandas")  # `pandas.NA` and `pandas.NaT` can occur only if pandas is imported
    return cell is None or (pandas.isna(cell) is True if pandas else isinstance(cell, Number) and cell != cell)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple | np.ndarray)


def has_surrogate(text: str) -> bool:
    return not text.isascii() and bool(SURROGATE.search(text))


def strip_trailing_zero(text: str) -> str:
    return match[1] if (match := INTEGRAL_FLOAT.fullmatch(text)) else text
