"""Converts the data sets given to `ReLITTrainer` into packed rows, and fits the model's text format to them."""

import logging
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from transformers import TrainingArguments

from ..blocks.base import MAX_AUTO_BATCH_SIZE
from ..data.dataset import PackedDataset
from ..data.prepare import apply_text_format, fit_text_format
from ..modeling_relit import ReLITForCausalLM
from ..pretrained.relabel import needs_conversion
from ..rows import MAX_STREAMED_ROWS, hold_out, to_rows
from ..text.text_format import TextFormat
from ..text.tokenize_rows import MAX_QUESTIONS_PER_PACK
from .arguments import AUTO, ReLITOptions
from .primer import generate_hinted_rows
from .run_record import build_run_record, get_changed_settings
from .word_swap import WordSwap

logger = logging.getLogger(__name__)

ValidationData = PackedDataset | dict[str, PackedDataset] | None


@dataclass(frozen=True)
class PreparedData:
    train: PackedDataset | None
    validation: ValidationData
    run_record: dict[str, Any] | None


def prepare_data(
    model: ReLITForCausalLM,
    args: TrainingArguments,
    options: ReLITOptions,
    train_data: Any,
    eval_data: Any,
    columns: Mapping[str, str] | None,
) -> PreparedData:
    """Pack both data sets. The prompt format and labels enter `model.config` only after every row is accepted."""
    if train_data is None:
        return PreparedData(None, _pack_validation_data(model, eval_data, columns, None), None)
    rows = to_rows(_truncate_stream(train_data, args), columns)
    settings = get_changed_settings(model.config, args, not model.adapter.is_untrained)
    settings |= {"columns": dict(columns)} if columns else {}
    run_record = build_run_record(rows, settings, model.config)

    hinted_rows = generate_hinted_rows(model.config, options, args.seed)
    validation_answers = _collect_answers(eval_data, columns) if needs_conversion(model.config) else set()
    text_format = fit_text_format(model, rows, options.answers, hinted_rows, validation_answers)
    validation: ValidationData = None
    if eval_data is None:
        # The split ignores the seed, so that runs are compared on the same rows and share cached features.
        rows, held_out_rows = hold_out(rows, options.validation_share)
        validation = PackedDataset(model, held_out_rows, text_format) if held_out_rows else None
    train = PackedDataset(model, rows, text_format, hinted_rows)
    if eval_data is not None:
        validation = _pack_validation_data(model, eval_data, columns, text_format)
    apply_text_format(model, text_format, train, *list_datasets(validation))
    if options.swap_words:
        train.augment = WordSwap(model.get_text_format(), train.trees, args.seed)
        logger.warning("swap_words permutes these word groups: %s.", train.augment)
    return PreparedData(train, validation, run_record)


def list_datasets(data: Any) -> list[Any]:
    """Return the data sets in `data`, which is one data set, a dict of them or None."""
    if data is None:
        return []
    return list(data.values()) if isinstance(data, Mapping) else [data]


def _pack_validation_data(
    model: ReLITForCausalLM, eval_data: Any, columns: Mapping[str, str] | None, text_format: TextFormat | None
) -> ValidationData:
    def pack_rows(data: Any, name_suffix: str = "") -> PackedDataset:
        try:
            return PackedDataset(model, to_rows(data, columns), text_format)
        except ValueError as error:
            raise ValueError(f"In the validation rows{name_suffix}: {error}") from None

    if isinstance(eval_data, Mapping):
        return {name: pack_rows(data, f" {name!r}") for name, data in eval_data.items()}
    return None if eval_data is None else pack_rows(eval_data)


def _collect_answers(eval_data: Any, columns: Mapping[str, str] | None) -> set[str]:
    """Return the validation answers. The pretrained adapter retains those of its labels that are among them."""
    datasets = [dataset for dataset in list_datasets(eval_data) if isinstance(dataset, Sized)]
    return {row.answer or "" for dataset in datasets for row in to_rows(dataset, columns)}


def _truncate_stream(data: Any, args: TrainingArguments) -> Any:
    """Limit a possibly infinite stream to the rows that `max_steps` updates can use. Other data is unchanged."""
    if isinstance(data, Sized) or not (isinstance(data, torch.utils.data.IterableDataset) or args.max_steps > 0):
        return data
    if args.max_steps <= 0:
        raise ValueError(
            "train_dataset is an IterableDataset, which may be infinite. Set max_steps, or pass list(dataset.take(n))."
        )
    batch_size = MAX_AUTO_BATCH_SIZE if args.per_device_train_batch_size == AUTO else args.per_device_train_batch_size
    pack_count = args.max_steps * args.gradient_accumulation_steps * args.world_size * batch_size
    row_count = min(pack_count * MAX_QUESTIONS_PER_PACK, MAX_STREAMED_ROWS)
    logger.warning("Reading at most the first %s rows of the stream.", f"{row_count:,}")
    return data.take(row_count) if hasattr(data, "take") else islice(data, row_count)
