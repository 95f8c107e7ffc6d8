"""`answer`, `predict` and `explain`: text-level inference."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ..options import Range, ThinkingOptions, validate_names
from ..parsing import cell_to_text
from ..rows import Row, RowError, attribute_errors_to, to_rows
from ..text.choices import Choices
from ..text.sentences import split_sentences
from ..text.text_format import TextFormat
from ..text.tokenize_rows import pack_rows
from ..text.trees import batch_by_length
from .cancellation import raise_if_cancelled
from .evidence import find_evidence
from .free_text import generate_text
from .prediction import Prediction, RowResult
from .predictor import Predictor


def answer(
    model: Predictor, questions: Any, context: str | Sequence[str | None] | None = None, **options: Any
) -> list[str]:
    """Answer questions.

    Args:
        model: A `ReLITForCausalLM` or a `ReLITOnnxModel`.
        questions: One question, a list of questions, or rows as for `predict`.
        context: One context for all questions, or a list with one for each.
        **options: The keyword arguments of `predict`.

    Returns:
        The answers, in the order of `questions`.

    Example:
        ```python
        answer(model, "Is Socrates mortal?", "All men are mortal. Socrates is a man.")  # ["True"]
        ```
    """
    questions = [questions] if isinstance(questions, str) else questions
    if isinstance(questions, Sequence) and not questions:
        return []
    rows = to_rows(questions, options.pop("columns", None), need_answers=False)
    if isinstance(questions, Sequence) and len(rows) < len(questions):  # a skipped row would misalign the answers
        skipped_numbers = set(range(1, len(questions) + 1)) - {row.number for row in rows}
        raise RowError(min(skipped_numbers), ": the question is empty.")
    if context is not None:
        contexts = [context] * len(rows) if isinstance(context, str) else list(context)
        if len(contexts) != len(rows) or any(row.context for row in rows):
            raise ValueError(f"Give one context, or one for each of the {len(rows)} questions, and none in the rows.")
        rows = [replace(row, context=cell_to_text(text)) for row, text in zip(rows, contexts, strict=True)]
    return [prediction.text for prediction in predict(model, rows, **options)]


def explain(model: Predictor, question: str, context: str, **options: Any) -> Prediction:
    """Answer one question, and find the sentences of the context that support the answer.

    Args:
        model: A `ReLITForCausalLM` or a `ReLITOnnxModel`.
        question: The question.
        context: The text that the question refers to.
        **options: The keyword arguments of `predict`.

    Returns:
        A `Prediction` with `evidence`.
    """
    return predict(model, [{"question": question, "context": context}], explain=True, **options)[0]


def predict(
    model: Predictor,
    data: Any,
    *,
    columns: Mapping[str, str] | None = None,
    choices: list[str] | None = None,
    max_new_tokens: int | None = None,
    explain: bool = False,
    progress: bool = False,
    **options: Any,
) -> list[Prediction]:
    """Answer every row, with its probabilities and thinking steps. A row's result does not depend on the other rows.

    Args:
        model: A `ReLITForCausalLM` or a `ReLITOnnxModel`.
        data: A `datasets.Dataset`, a DataFrame, or a list of dicts or questions.
        columns: Maps a role, such as `question` or `context`, to a column of `data`.
        choices: The allowed answers. The default is the adapter's labels, if any. A row's own choices take precedence.
        max_new_tokens: The maximum length of a free-text answer. The default is `config.max_answer_tokens`.
        explain: Whether to compute `Prediction.evidence`.
        progress: Whether to show a progress bar.
        **options: `thinking_steps` and `halt_threshold`.

    Returns:
        One `Prediction` for each row, in the order of `data`.
    """
    validate_names(options, ("thinking_steps", "halt_threshold"), "option")
    if not model.adapter_enabled:
        raise ValueError("The adapter is switched off. Use generate for the bare backbone's answers.")
    thinking, rows = ThinkingOptions(**options), to_rows(data, columns, need_answers=False)
    if explain and (numbers := [row.number for row in rows if not row.context]):
        raise RowError(numbers[0], " has no context, so there are no sentences to give as evidence.")
    max_new_tokens = model.config.max_answer_tokens if max_new_tokens is None else max_new_tokens
    Range(int, 1).validate_value("max_new_tokens", max_new_tokens)

    @cache
    def resolve_format(has_context: bool) -> tuple[TextFormat, Choices | None]:
        text_format = model.get_text_format(has_context)
        return text_format, text_format.get_choices(choices, model.config.answer_token_ids)

    predict_rows = partial(_predict_rows, model, resolve_format, max_new_tokens, thinking)
    results: Iterable[RowResult] = predict_rows(rows)
    if progress:
        from tqdm.auto import tqdm  # imported lazily, as it slows an exported adapter's cold start

        results = tqdm(results, "Answering", len(rows), unit="row")
    predictions = {}
    for index, prediction, word_roles, abstention in results:
        row = rows[index]
        if abstention is not None:
            sentences = [row.context[span.start : span.stop] for span in split_sentences(row.context)]
            prediction = replace(prediction, reason=abstention.reason(sentences, row.question))
        if explain:
            answer_contexts = partial(_answer_contexts, predict_rows, row, abstention.cause if abstention else None)
            evidence = find_evidence(
                row.question, row.context, prediction.text, answer_contexts, word_roles, abstention
            )
            prediction = replace(prediction, evidence=evidence)
        predictions[index] = prediction
    if truncated := [rows[index].number for index, prediction in predictions.items() if not prediction.finished]:
        warnings.warn(
            f"{len(truncated)} of {len(rows)} answers reached their limit of tokens ({max_new_tokens=}, or the "
            f"backbone's window) before an end token, first in row {min(truncated)}.",
            stacklevel=2,
        )
    return [predictions[index] for index in range(len(rows))]


def predict_or_error(model: Predictor, rows: Sequence[Row], **options: Any) -> list[Prediction | RowError]:
    """Like `predict`, but return a `RowError` in place of each invalid row's prediction. Bisection isolates them."""
    try:
        return [*predict(model, rows, **options)] if rows else []
    except RowError as error:
        if len(rows) == 1:
            return [error]
    midpoint = len(rows) // 2
    return predict_or_error(model, rows[:midpoint], **options) + predict_or_error(model, rows[midpoint:], **options)


def _answer_contexts(
    predict_rows: Callable[[Sequence[Row]], Iterator[RowResult]], row: Row, cause: str | None, contexts: list[str]
) -> list[str]:
    """Answer `row.question` in each context. The answer is "" where the cause of abstention differs from `cause`."""
    answers = [""] * len(contexts)
    with warnings.catch_warnings(action="ignore"):  # warnings would refer to rows that the user did not pass
        for index, prediction, _, abstention in predict_rows([replace(row, context=text) for text in contexts]):
            if (abstention and abstention.cause) == cause:
                answers[index] = prediction.text
    return answers


def _predict_rows(
    model: Predictor,
    resolve_format: Callable[[bool], tuple[TextFormat, Choices | None]],
    max_new_tokens: int,
    thinking: ThinkingOptions,
    rows: Sequence[Row],
) -> Iterator[RowResult]:
    """Batch rows by their choices, and by the presence of a context, which selects the default prompt template."""
    indices_by_key = defaultdict(list)
    for index, row in enumerate(rows):
        indices_by_key[bool(row.context), tuple(dict.fromkeys(row.choices))].append(index)
    groups = []
    for (has_context, choice_texts), indices in indices_by_key.items():
        text_format, choices = resolve_format(has_context)
        if choice_texts:
            with attribute_errors_to(rows[indices[0]]):
                choices = text_format.get_choices(list(choice_texts), model.config.answer_token_ids)
        groups.append((text_format, choices, indices))
    for text_format, choices, indices in groups:
        group_rows = [rows[index] for index in indices]
        if choices is not None:
            results = _score_choices(model, text_format, group_rows, choices, thinking)
        else:
            results = generate_text(model, text_format, group_rows, max_new_tokens, thinking)
        for index, prediction, word_roles, abstention in results:
            yield indices[index], prediction, word_roles, abstention


def _score_choices(
    model: Predictor, text_format: TextFormat, rows: Sequence[Row], choices: Choices, thinking: ThinkingOptions
) -> Iterator[RowResult]:
    packs = pack_rows(text_format, rows, lambda prompt: choices.build_scoring_branches(prompt.question))
    # The link block packs the words of a batch, so padding costs it little.
    limits_padding = not model.config.block_spec.encodes_words
    for pack_indices in batch_by_length([len(pack.tree) for pack in packs], limits_padding=limits_padding):
        raise_if_cancelled()
        batch = [packs[index] for index in pack_indices]
        scores = model.score_choices([pack.tree for pack in batch], choices, thinking)
        row_indices = [index for pack in batch for index in pack.row_indices]
        outputs = scores.probabilities.tolist(), scores.steps.tolist(), scores.settled.tolist(), scores.readings
        for index, values, steps, is_converged, analysis in zip(row_indices, *outputs, strict=True):
            probabilities = dict(zip(choices.texts, values, strict=True))
            text = max(probabilities, key=probabilities.__getitem__)
            yield index, Prediction(text, steps, probabilities, settled=is_converged), *analysis
