"""Prompt templates, and the marker that ends the context in one."""

import re
from collections.abc import Sequence

CHAT = "chat"  # the template's name for the tokenizer's own chat template
ZERO_WIDTH_SPACE = "\u200b"
SLOT = re.compile(r"\{(context|question)\}")


def build_plain_template(with_context: bool, answer_cue: str) -> str:
    """The default template. It starts with a fixed word, because the hidden state at position 0 is uninformative."""
    return ("Context: {context}\n" if with_context else "") + "Question: {question}" + answer_cue


def get_context_marker(template: str) -> str:
    """The text between `{context}` and `{question}`, or "" for a template without a context."""
    parts = SLOT.split(template)
    if template == CHAT or parts[1::2] == ["question"]:
        return ""
    # A quotation mark around the context or the question may merge with their tokens, so it is excluded.
    marker = re.sub(r"^[\"'](?=\s)|(?<=\s)[\"']\Z", "", parts[2]).strip() if len(parts) == 5 else ""
    if parts[1::2] != ["context", "question"] or len(marker) < 2:
        raise ValueError(
            "A prompt template holds {question}, or {context} then a marker of two or more characters then "
            f"{{question}}, as in {build_plain_template(True, ' =')!r}. Got {template!r}."
        )
    return marker


def get_prompt_suffix(template: str) -> str:
    """The text after `{question}`, by which the link block finds the end of a prompt."""
    if not get_context_marker(template):
        raise ValueError("The link block thinks about a context, and these rows have none. Choose another preset.")
    suffix = re.sub(r"^[\"'](?=\s)", "", SLOT.split(template)[-1]).strip()
    if len(suffix) < 2:
        raise ValueError(f"The link block needs two or more characters after the question, unlike {template!r}.")
    return suffix


def escape_marker(text: str) -> str:
    """`text` with a zero-width space inside, so that it no longer tokenizes as a marker or a special token."""
    return text[:-1] + ZERO_WIDTH_SPACE + text[-1]


def find_marker_end(token_ids: list[int], marker_ids: Sequence[int], start: int = 0) -> int | None:
    """The index after the first marker from `start` on. Later ones are plain text, so no answer can move it."""
    start, marker = start - 1, list(marker_ids)
    try:
        while token_ids[(start := token_ids.index(marker[0], start + 1)) : start + len(marker)] != marker:
            pass
    except ValueError:
        return None
    return start + len(marker)
