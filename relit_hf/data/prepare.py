"""Preparing an adapter and its training rows, for any trainer.

The order is always the same: `fit_text_format` chooses the prompt and the labels, `PackedDataset` tokenizes,
`apply_text_format` writes the config, and `cache_and_standardize_features` runs the backbone. The model is not changed
until every row has been accepted.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from ..configuration_relit import ReLITConfig
from ..modeling_relit import ReLITForCausalLM
from ..pretrained.relabel import convert_for_fine_tuning, find_retained_labels, needs_conversion
from ..rows import Row, RowError, to_rows
from ..text.labels import collect_labels, is_categorical, normalize_label
from ..text.prompts import CHAT
from ..text.text_format import TextFormat
from ..text.trees import iter_sequences
from .classification import fit_class_head, fit_class_labels
from .dataset import PackedDataset
from .feature_cache import compute_features

logger = logging.getLogger(__name__)

STATISTICS_TOKENS = 20_000
MAX_NEW_LABELS = 20  # more new answers than this, if they rarely repeat, are free text


def pack_dataset(
    model: ReLITForCausalLM, data: Any, columns: Mapping[str, str] | None = None, *, train: bool | None = None
) -> PackedDataset:
    """Format, tokenize and pack rows of text, and cache their features, for `ReLITCollator`.

    Args:
        model: The model to pack the rows for.
        data: Rows with answers, such as a list of dicts or a `datasets.Dataset`.
        columns: Maps `context`, `question`, `answer` or `messages` to the column names of `data`.
        train: Whether the model takes its prompt format and labels from these rows. By default it does if it has
            none yet, or those of the pretrained adapter. So pack the training rows first.

    Returns:
        A PyTorch data set. Each item holds one context with its questions and their answers.
    """
    rows = to_rows(data, columns)
    if train is None:
        train = not model.config.has_seen_rows or needs_conversion(model.config)
        train = train or (model.config.readout_spec.has_class_head and model.adapter.is_untrained)
    if train:
        text_format = fit_text_format(model, rows)
        dataset = PackedDataset(model, rows, text_format)
        apply_text_format(model, text_format, dataset)
        cache_and_standardize_features(model, dataset, bfloat16=False, progress=True)
        return dataset
    dataset = PackedDataset(model, rows)
    for row in dataset.skipped:
        raise RowError(row.number, f": {row.answer!r} is not one of the labels {model.config.answer_labels}.")
    dataset.cache_features(model, bfloat16=False, progress=True)
    return dataset


def fit_text_format(
    model: ReLITForCausalLM,
    rows: Sequence[Row],
    answers: str = "auto",
    primer: Sequence[Row] = (),
    validation_answers: Iterable[str] = (),
) -> TextFormat:
    """Choose the prompt format of `rows`, with their labels unless `answers` is "text" or resolves to it."""
    config, is_chat = model.config, [row.messages is not None for row in rows]
    if any(is_chat) and not all(is_chat):
        raise RowError(rows[is_chat.index(not is_chat[0])].number, ": conversations and plain rows are mixed.")
    answer_texts = [row.answer or "" for row in rows]
    existing_labels = config.answer_labels or []
    if needs_conversion(config):
        existing_labels = find_retained_labels(config, answer_texts, validation_answers)
    if len(rows) > 1 and len(set(answer_texts)) == 1 and not existing_labels:
        raise ValueError(f"Every answer is {rows[0].answer!r}, so there is nothing to learn.")

    text_format = model.get_text_format(any(row.context for row in rows))
    template = CHAT if is_chat[0] and not config.prompt_template else text_format.template
    context_optional = config.context_optional or not all(row.context for row in rows)
    text_format = replace(
        text_format, template=template, context_optional=context_optional, labels=None, label_ids=None
    )
    is_bidirectional = text_format.marker and config.bidirectional_context
    text_format = replace(text_format, marker_ids=text_format.find_marker_ids() if is_bidirectional else None)
    text_format = config.block_spec.fit_text_format(config, text_format, [*rows, *primer])
    if not text_format.hint_labels and any(row.hints for row in rows):
        logger.warning("Only the link block learns from hints, so they are not used. The preset links has it.")
    if config.readout_spec.has_class_head:
        if answers == "text":
            raise ValueError("A classifier is trained on labels, so answers must be 'auto' or 'labels', not 'text'.")
        return fit_class_labels(model, text_format, rows)
    if answers == "labels" and text_format.is_chat:
        raise ValueError("Conversations are trained as text, not as labels.")
    if (
        answers == "text"
        or text_format.is_chat
        or (answers == "auto" and not _are_labels(model, [*answer_texts, *_find_unused_choices(rows)]))
    ):
        return text_format
    labels = collect_labels([*answer_texts, *{text: None for row in rows for text in row.choices}], existing_labels)
    return replace(text_format, labels=labels, label_ids=text_format.tokenize_answers(labels))


def _find_unused_choices(rows: Sequence[Row]) -> set[str]:
    """Return the choices that are never the answer. Many of them indicate that choices differ from row to row."""
    return {text for row in rows for text in row.choices} - {row.answer for row in rows}


def _are_labels(model: ReLITForCausalLM, answers: list[str]) -> bool:
    """An adapter that is trained further keeps its answer type, as a few new rows are weak evidence of another."""
    config = model.config
    if needs_conversion(config):
        return len(set(answers)) <= MAX_NEW_LABELS or is_categorical(answers)
    if not config.answer_labels:
        generates_text = config.trained_steps and config.prompt_template and not model.adapter.is_untrained
        return not generates_text and is_categorical(answers)
    new_answers = set(map(normalize_label, answers)) - set(map(normalize_label, config.answer_labels))
    if len(new_answers) <= MAX_NEW_LABELS or is_categorical(answers):
        return True
    logger.warning(
        "%d answers are new and rarely repeat, so the adapter will write free text from now on.", len(new_answers)
    )
    return False


def apply_text_format(
    model: ReLITForCausalLM, text_format: TextFormat, train: PackedDataset | None = None, *other_datasets: PackedDataset
) -> None:
    """Write `text_format` into the config, with what the packed `train` rows show about free-text answers."""
    config = model.config
    if needs_conversion(config) and train is not None:
        convert_for_fine_tuning(model, text_format, train.rows)
    if not config.has_seen_rows:
        # The backbone's sampling and penalties would make `generate` and `pipeline` disagree with `answer`.
        token_ids = {"eos_token_id": list(text_format.end_ids), "pad_token_id": model.tokenizer.pad_token_id}
        model.generation_config = GenerationConfig(do_sample=False, **token_ids)
    if text_format.label_choices is not None:
        config.answer_token_ids = text_format.label_choices.vocabulary
    elif train is not None:
        _fit_to_free_text(model, train)
    config.prompt_template, config.context_optional = text_format.template, text_format.context_optional
    config.has_text_format = True
    config.context_marker_ids = text_format.marker_ids  # type: ignore[assignment]
    config.template_token_ids = text_format.find_template_ids() if text_format.marker_ids and config.contrast else None
    config.answer_labels, config.answer_label_ids = text_format.labels, text_format.label_ids  # type: ignore[assignment]
    config.update({name: getattr(text_format, name) for name in ("prompt_end_ids", "stemmer", "hint_labels")})
    if config.readout_spec.has_class_head:
        model.adapter.get_head(model.model.backbone).resize(len(config.answer_labels or ()))
    if train is not None:
        config.block_spec.fit_dataset(config, train)
    for dataset in filter(None, (train, *other_datasets)):
        dataset.packed_for = config.packing_key


def _fit_to_free_text(model: ReLITForCausalLM, train: PackedDataset) -> None:
    config, max_tokens = model.config, 2 * max(max(pack.output_counts) for pack in train.packs) + 16
    if config.max_answer_tokens == ReLITConfig.max_answer_tokens:
        config.max_answer_tokens = max_tokens
    elif config.has_seen_rows:  # otherwise the user has just chosen it
        config.max_answer_tokens = max(max_tokens, config.max_answer_tokens)
    has_backbone_logits = config.last_needed_layer is None
    if train.has_choices or has_backbone_logits or (config.pointer and config.block_spec.encodes_words):
        config.answer_token_ids = None
    elif model.adapter.is_untrained or config.answer_token_ids:
        # A direct readout has no backbone logits to add to, so it can learn nothing about a token that no answer has.
        target_ids = np.unique(np.concatenate([tree.targets for tree in train.trees])).tolist()
        config.answer_token_ids = sorted({*target_ids, *model.end_token_ids, *(config.answer_token_ids or [])})


def cache_and_standardize_features(
    model: ReLITForCausalLM, train: PackedDataset, bfloat16: bool, progress: bool
) -> None:
    """Cache the training rows' features, and fit an untrained adapter's channel statistics and any class head."""
    train.cache_features(model, bfloat16, progress)
    if model.adapter.is_untrained and model.config.readout_spec.has_class_head:
        fit_class_head(model, train, bfloat16)
    elif model.adapter.is_untrained:
        model.adapter.fit_statistics(model.model.backbone, _sample_features(model, train))


def _sample_features(model: ReLITForCausalLM, train: PackedDataset) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for a sample of the packed rows, the token ids of the first sequence, and the features of all tokens."""
    stride = max(1, sum(train.lengths) // (STATISTICS_TOKENS if train.store else STATISTICS_TOKENS // 4))
    for index in range(0, len(train), stride):
        tree = train.trees[index]
        features, _ = train.store[index] if train.store else compute_features(model.model.backbone, [tree], False)[0]
        yield torch.from_numpy(tree.tokens[next(iter_sequences(tree.positions))]).long(), features
