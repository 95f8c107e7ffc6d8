"""Generate free-text answers in batches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..options import ThinkingOptions
from ..rows import Row
from ..text.text_format import TextFormat
from ..text.tokenize_rows import tokenize_prompts, validate_row_length
from ..text.trees import batch_by_length
from .cancellation import raise_if_cancelled
from .prediction import Prediction, RowResult
from .predictor import Generation, Predictor, TokenGenerator

MAX_BATCH_TOKENS = 8192  # prompt and answer tokens


def generate_text(
    model: Predictor, text_format: TextFormat, rows: Sequence[Row], max_new_tokens: int, thinking: ThinkingOptions
) -> Iterator[RowResult]:
    """Yield the greedy answer to each row, in any order."""
    # Grouped by token limit, so that a prompt near the end of the window does not truncate other answers.
    prompts_by_limit = defaultdict(list)
    for group in tokenize_prompts(text_format, rows):
        for prompt in group:
            validate_row_length(text_format, rows[prompt.index], len(prompt))
            prompts_by_limit[text_format.get_max_answer_length(len(prompt), max_new_tokens)].append(prompt)
    for limit, prompts in prompts_by_limit.items():
        for indices in batch_by_length([len(prompt) + limit for prompt in prompts], MAX_BATCH_TOKENS):
            prompt_ids = [prompts[index].context + prompts[index].question for index in indices]
            for index, generation in zip(indices, generate_tokens(model, prompt_ids, limit, thinking), strict=True):
                yield prompts[index].index, _decode_generation(text_format, generation), None, None


def _decode_generation(text_format: TextFormat, generation: Generation) -> Prediction:
    finished = generation.token_ids[-1] in text_format.end_ids
    text = text_format.decode_answer(generation.token_ids[:-1] if finished else generation.token_ids)
    return Prediction(text, float(np.mean(generation.steps)), finished=finished, settled=generation.converged)


def generate_tokens(
    model: Predictor, prompts: Sequence[Sequence[int]], max_new_tokens: int, thinking: ThinkingOptions
) -> list[Generation]:
    if isinstance(model, TokenGenerator):
        return model.generate_tokens(prompts, max_new_tokens, thinking)
    return _generate_with_transformers(model, prompts, max_new_tokens, thinking)


def _generate_with_transformers(
    model: Any, prompts: Sequence[Sequence[int]], max_new_tokens: int, thinking: ThinkingOptions
) -> list[Generation]:
    import torch  # imported lazily, as an export runs without PyTorch and Transformers
    from transformers import StoppingCriteriaList

    def check_cancellation(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        raise_if_cancelled()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    input_ids, attention_mask = (torch.from_numpy(array).to(model.device) for array in pad_prompts(prompts))
    output = model.generate(
        input_ids,
        attention_mask=attention_mask,
        max_new_tokens=max_new_tokens,
        thinking=thinking,
        output_steps=True,
        stopping_criteria=StoppingCriteriaList([check_cancellation]),
        **model.greedy_options,
    )
    converged = [True] * len(prompts) if output.settled is None else output.settled.tolist()
    outputs = output.sequences[:, input_ids.shape[1] :].tolist(), output.steps.tolist(), converged
    end_ids, generations = model.end_token_ids, []
    for token_ids, steps, is_converged in zip(*outputs, strict=True):
        length = next((index + 1 for index, token_id in enumerate(token_ids) if token_id in end_ids), None)
        generations.append(Generation(token_ids[:length], steps[:length], is_converged))
    return generations


def pad_prompts(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """`input_ids` and `attention_mask`. The left padding repeats a token, which a repetition penalty ignores."""
    width = max(map(len, prompts))
    input_ids = [[prompt[0]] * (width - len(prompt)) + list(prompt) for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return np.array(input_ids, np.int64), np.array(attention_mask, np.int64)
