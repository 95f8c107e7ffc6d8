"""`WordTrace`: the question's influence on each word of the context, after each step of the link block."""

from __future__ import annotations

import html
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..module import LoopInputs
from ..schedule import StepSchedule
from .loop import encode_prompts, iterate_steps

if TYPE_CHECKING:
    from ...text.text_format import TextFormat
    from .block import LinkBlock

HIGHLIGHT_THRESHOLD = 0.5  # a word is highlighted from this fraction of the maximum influence
MAX_HTML_STEPS = 12


@dataclass(frozen=True)
class WordTrace:
    """A word's influence is the distance between its states with and without the links of the question's words."""

    pieces: list[str]  # the context, split into words and separators
    influence: np.ndarray  # (steps, pieces), from 0 to 1

    @property
    def first_steps(self) -> list[int]:
        """For each piece, the step from which it stays highlighted, or 0."""
        trailing_steps = np.logical_and.accumulate(self.influence[::-1] >= HIGHLIGHT_THRESHOLD).sum(0)
        return np.where(trailing_steps, len(self.influence) + 1 - trailing_steps, 0).tolist()

    def get_highlighted_words(self) -> dict[str, tuple[int, np.ndarray]]:
        """Each highlighted word in order of its first step, with that step and its influence after each step."""
        words: dict[str, tuple[int, np.ndarray]] = {}
        for step, index in sorted((step, index) for index, step in enumerate(self.first_steps) if step):
            words.setdefault(_replace_unprintable(self.pieces[index]).strip(), (step, self.influence[:, index]))
        return words

    def to_text(self, color: bool = False) -> str:
        """The context, with the first step of each highlighted word."""
        template = "\033[1;30;43m{}\033[0m[{}]" if color else "{}[{}]"
        pairs = zip(map(_replace_unprintable, self.pieces), self.first_steps, strict=True)
        return "".join(template.format(piece, step) if step else piece for piece, step in pairs).strip()

    def html(self) -> str:
        """A table with the context after each step, or after `MAX_HTML_STEPS` evenly spaced steps."""
        rows = []
        for step_index in np.unique(np.linspace(0, len(self.influence) - 1, MAX_HTML_STEPS).round().astype(int)):
            spans = "".join(
                f'<span style="background:rgba(255,170,0,{opacity:.2f})">{html.escape(piece)}</span>'
                for piece, opacity in zip(self.pieces, self.influence[step_index] ** 2, strict=True)
            )
            rows.append(f'<tr><th>step {step_index + 1}</th><td style="text-align:left">{spans}</td></tr>')
        return f"<table>{''.join(rows)}</table>"


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


@torch.no_grad()
def trace_words(
    block: LinkBlock, inputs: LoopInputs, text_format: TextFormat, token_ids: list[int], steps: int
) -> WordTrace | None:
    """Run the loop on one prompt twice, with and without the question's links. None if it has no context."""
    if not inputs.layout.words or (words := inputs.layout.words[0])["asks"].all():
        return None
    unlinked_words = words.copy()
    for name in ("key", "form"):
        unlinked_words[name][words["asks"]] *= -1
    inputs = replace(inputs, schedule=StepSchedule(steps, (steps,), recorded_steps=tuple(range(steps + 1))))
    linked, unlinked = (encode_prompts(block, inputs, [records]) for records in (words, unlinked_words))
    runs = zip(iterate_steps(block, inputs, linked), iterate_steps(block, inputs, unlinked), strict=True)
    distances = [linked.gather_token_states(first.z - second.z, None)[0].norm(dim=-1) for first, second in runs]
    influence = torch.stack(distances[1:]).float().cpu().numpy()

    texts, start, stop = text_format.decode_context(token_ids[: text_format.find_marker_end(token_ids)])
    token_words = linked.token_word_indices[0].tolist()
    characters = [(token, character) for token, text in enumerate(texts) for character in text][start:stop]
    pieces, columns = [], []
    for word, run in groupby(characters, lambda pair: -1 if pair[1].isspace() else token_words[pair[0]]):
        tokens, letters = zip(*run, strict=True)
        pieces.append("".join(letters))
        columns.append(influence[:, tokens[0]] * (word >= 0))
    piece_influence = np.stack(columns, axis=1)
    return WordTrace(pieces, piece_influence / max(float(piece_influence.max()), 1e-6))
