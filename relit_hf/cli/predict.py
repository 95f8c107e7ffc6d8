"""`relit predict`: stream rows through the model in chunks, in one or several processes."""

import os
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..data.writers import is_table, write_records
from ..inference.records import PROBABILITY_PREFIX, Record, get_record_fields, predict_records
from ..reading import STANDARD_INPUT, stream_split
from ..rows import Row, RowError, stream_rows
from ..text.labels import normalize_label
from .arguments import (
    add_adapter_argument,
    add_answer_arguments,
    add_data_arguments,
    add_explain_argument,
    add_split_argument,
    get_answer_options,
    validate_records_file,
)
from .loading import load_model

# Chunk sizes in rows. A larger chunk is batched more efficiently, but delays the first output.
FAST_CHUNK_SIZE, SLOW_CHUNK_SIZE = 2048, 128


def add_arguments(parser: ArgumentParser) -> None:
    add_adapter_argument(parser)
    add_data_arguments(parser)
    add_split_argument(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="JSON Lines, or a table if it ends in .csv or .tsv (default: standard output)",
    )
    add_explain_argument(parser)
    add_answer_arguments(parser)


def run_command(args: Namespace) -> None:
    if args.output is not None:
        validate_records_file(args.output, args.data)
    distributed_state = _get_distributed_state(args.data)
    input_records = stream_split(args.data, args.split, yield_errors=True)
    model, options = load_model(args, args.adapter), get_answer_options(args)
    is_fast = (
        model.get_choices(args.choices) is not None and model.config.taps == [0] and model.config.readout == "direct"
    )
    row_chunks = stream_rows(input_records, args.columns, FAST_CHUNK_SIZE if is_fast else SLOW_CHUNK_SIZE)
    record_chunks = (_predict_chunk(model, rows, options, distributed_state) for rows in row_chunks)
    if (first_chunk := next(filter(None, record_chunks), None)) is None:
        raise ValueError(f"{args.data} has no rows.")
    if distributed_state is not None and not distributed_state.is_main_process:
        deque(record_chunks, maxlen=0)  # the main process gathers and writes the records
        return
    error_count, first_error = 0, None

    def count_errors(records: Iterable[Record]) -> Iterator[Record]:
        nonlocal error_count, first_error
        for record in records:
            error_count += "error" in record
            first_error = first_error or record.get("error")
            yield record

    records = count_errors(chain(first_chunk, chain.from_iterable(record_chunks)))
    _write_output(tqdm(records, "Answering", unit=" rows", delay=2), args.output, model, options, first_chunk)
    if error_count:
        raise ValueError(
            f"{error_count:,} of the rows could not be answered, and have an error in the output. {first_error}"
        )


def _get_distributed_state(data: str) -> Any:
    """Return the `PartialState` under `accelerate launch` or `torchrun`, or None in a single process."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return None
    import torch
    from accelerate import PartialState

    if data == STANDARD_INPUT:
        raise ValueError("Several processes cannot share standard input. Pass a file to --data.")
    return PartialState(cpu=not torch.cuda.is_available())


def _predict_chunk(
    model: Any, rows: list[Row | RowError], options: dict[str, Any], distributed_state: Any
) -> list[Record]:
    if distributed_state is None:
        return predict_records(model, rows, options)
    from accelerate.utils import gather_object

    with distributed_state.split_between_processes(rows) as local_rows:
        return gather_object(predict_records(model, local_rows, options))


def _write_output(
    records: Iterable[Record], path: Path | None, model: Any, options: dict[str, Any], first_chunk: list[Record]
) -> None:
    """A table has the columns of `first_chunk`, and one column for each label's probability."""
    columns = get_record_fields(model, options)
    if "finished" in columns and not any("probabilities" in record for record in first_chunk):
        columns.remove("probabilities")  # with free text, only rows that have their own choices have probabilities
    extra_columns = [name for record in first_chunk for name in record]
    labels = getattr(model.get_choices(options.get("choices")), "texts", ())
    label_columns = {normalize_label(label): PROBABILITY_PREFIX + label for label in labels}

    def add_label_columns(record: Record) -> Record:
        probabilities = {normalize_label(text): value for text, value in record.get("probabilities", {}).items()}
        return record | {column: probabilities.get(label) for label, column in label_columns.items()}

    if path is not None and is_table(path):
        records = map(add_label_columns, records)
    write_records(records, path, list(dict.fromkeys([*columns, *label_columns.values(), *extra_columns])))
