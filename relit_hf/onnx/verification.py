"""Comparing an export with the PyTorch model that it was made from."""

import random
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..inference.predict import predict, predict_or_error
from ..inference.prediction import Prediction
from ..inference.predictor import Generation
from ..modeling_relit import ReLITForCausalLM
from ..options import ThinkingOptions
from ..problems import generate_problems
from ..rows import Row, RowError, to_rows
from ..text.tokenize_rows import pack_without_answers
from .runtime.generation import collect_generations, iterate_greedy_steps
from .runtime.model import ReLITOnnxModel

ROW_COUNT, MAX_NEW_TOKENS = 24, 32
BATCH_SIZE = 8  # the logits of every generated token of a batch are kept in memory


class RecordingOnnxModel(ReLITOnnxModel):
    """Keeps the tokens and the logits (tokens, vocabulary) that it generates for each prompt."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.records: dict[tuple[int, ...], tuple[list[int], np.ndarray]] = {}

    def generate_tokens(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int, thinking: ThinkingOptions
    ) -> list[Generation]:
        steps = list(iterate_greedy_steps(self.runner, self.config, prompts, max_new_tokens))
        generations = collect_generations(steps, len(prompts))
        for index, (prompt, generation) in enumerate(zip(prompts, generations, strict=True)):
            logits = np.concatenate([step.logits[step.row_indices == index] for step in steps])
            self.records[tuple(prompt)] = generation.token_ids, logits
        return generations


def predict_reference_rows(model: ReLITForCausalLM, data: Any) -> list[tuple[Row, Prediction]]:
    """The first rows of `data` that the adapter can answer, with its predictions. The default rows vary in length."""
    if data is None:
        data, has_context = [], bool(model.get_text_format().marker)
        for index, problem in enumerate(random.Random(0).sample(generate_problems(ROW_COUNT), ROW_COUNT)):
            context = ".".join(problem["context"].split(".")[: 1 + index]).rstrip(".") + "."
            data.append({"question": problem["question"], "context": context * has_context})
    rows = to_rows(data, need_answers=False)[:ROW_COUNT]
    with warnings.catch_warnings(action="ignore"):  # answers are truncated on purpose
        results = predict_or_error(model, rows, max_new_tokens=MAX_NEW_TOKENS)
    references = [(row, result) for row, result in zip(rows, results, strict=True) if not isinstance(result, RowError)]
    if not references:
        raise ValueError(f"The export cannot be checked, as the adapter answers none of the rows. {results[0]}")
    return references


def compare_predictions(
    model: ReLITForCausalLM, exported: RecordingOnnxModel, references: Sequence[tuple[Row, Prediction]]
) -> dict[str, float]:
    """The number of equal answers, and the mean of each row's largest difference in a probability."""
    differences, same_count = [], 0
    for start in range(0, len(references), BATCH_SIZE):
        batch, exported.records = references[start : start + BATCH_SIZE], {}
        with warnings.catch_warnings(action="ignore"):
            predictions = predict(exported, [row for row, _ in batch], max_new_tokens=MAX_NEW_TOKENS)
        for (row, expected), actual in zip(batch, predictions, strict=True):
            same_count += actual.text == expected.text
            if expected.probabilities is None or actual.probabilities is None:
                differences.append(_compare_token_probabilities(model, exported, row))
            else:
                pairs = zip(expected.probabilities.values(), actual.probabilities.values(), strict=True)
                differences.append(max(abs(first - second) for first, second in pairs))
    return {"rows": len(references), "same_answers": same_count, "mean_difference": float(np.mean(differences))}


def _compare_token_probabilities(model: ReLITForCausalLM, exported: RecordingOnnxModel, row: Row) -> float:
    """The largest difference in a probability at any token of the export's recorded answer to `row`."""
    (pack,) = pack_without_answers(model.get_text_format(bool(row.context)), [row])
    if (prompt_ids := tuple(pack.tree.tokens.tolist())) not in exported.records:
        raise ValueError(
            f"The export gives row {row.number} other prompt tokens than the adapter, so nothing is written."
        )
    token_ids, logits = exported.records[prompt_ids]
    input_ids = torch.tensor([[*prompt_ids, *token_ids[:-1]]])
    expected = model(input_ids, logits_to_keep=len(token_ids), vocabulary=model.answer_vocabulary).logits[0]
    return (torch.from_numpy(logits).softmax(-1) - expected.softmax(-1)).abs().max().item()
