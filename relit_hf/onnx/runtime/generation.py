"""Greedy decoding with an exported decoder."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...inference.cancellation import raise_if_cancelled
from ...inference.free_text import pad_prompts
from ...inference.predictor import Generation
from ...readouts.injection.onnx_runner import DecoderRunner
from .config import ExportConfig


class GreedyStep(NamedTuple):
    """One new token for each row that has not ended."""

    row_indices: np.ndarray
    logits: np.ndarray  # without the repetition penalty
    token_ids: np.ndarray
    thinking_steps: np.ndarray


def iterate_greedy_steps(
    runner: DecoderRunner, config: ExportConfig, prompts: Sequence[Sequence[int]], max_new_tokens: int
) -> Iterator[GreedyStep]:
    """A row leaves the batch after its end token."""
    input_ids, attention_mask = pad_prompts(prompts)
    sequences, cache, active_indices = input_ids, runner.create_cache(len(prompts)), np.arange(len(prompts))
    for _ in range(max_new_tokens):
        raise_if_cancelled()
        output_mask = np.zeros(input_ids.shape, bool)
        output_mask[:, -1] = True
        logits, thinking_steps, cache = runner.run_decoder(input_ids, attention_mask, output_mask, cache)
        vocabulary = np.array(config.answer_token_ids) if config.answer_token_ids else np.arange(logits.shape[1])
        scores = logits
        if (penalty := config.repetition_penalty) != 1:
            is_repeated = np.stack([np.isin(vocabulary, sequence) for sequence in sequences])
            scores = np.where(is_repeated, np.where(logits < 0, logits * penalty, logits / penalty), logits)
        token_ids = vocabulary[scores.argmax(1)]
        yield GreedyStep(active_indices, logits, token_ids, thinking_steps)
        if not (active_mask := ~np.isin(token_ids, config.end_ids)).any():
            return
        if not active_mask.all():
            cache = [states[active_mask] for states in cache]
        input_ids, active_indices = token_ids[active_mask, None], active_indices[active_mask]
        sequences = np.hstack([sequences[active_mask], input_ids])
        attention_mask = np.hstack([attention_mask[active_mask], np.ones_like(input_ids)])


def collect_generations(steps: Iterable[GreedyStep], row_count: int) -> list[Generation]:
    generations = [Generation([], []) for _ in range(row_count)]
    for step in steps:
        for position, row_index in enumerate(step.row_indices):
            generations[row_index].token_ids.append(step.token_ids[position].item())
            generations[row_index].steps.append(step.thinking_steps[position].item())
    return generations
