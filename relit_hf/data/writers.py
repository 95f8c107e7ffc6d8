"""Stream records to JSON Lines, CSV or TSV."""

import csv
import gzip
import io
import json
import logging
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from ..reading import get_format

logger = logging.getLogger(__name__)

DELIMITERS = {".csv": ",", ".tsv": "\t"}
ENCODING_ERRORS = "backslashreplace"  # writes an unpaired surrogate as its escape sequence, as JSON does
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
# Cells that have a formula prefix but cannot execute: a number, or operators without operands.
NON_FORMULA = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+][-+/]*|[=@]", re.ASCII)


def is_table(path: Path) -> bool:
    return get_format(path) in DELIMITERS


def write_records(records: Iterable[dict[str, Any]], path: Path | None, columns: list[str] | None = None) -> None:
    """Write `records` as UTF-8 to `path`, or to standard output if it is None.

    The suffixes .csv and .tsv select a table of `columns`, by default the first record's keys. Any other suffix selects
    JSON Lines, and a final .gz compresses either. An existing file is replaced only when the new one is complete.
    """
    records = iter(records)
    first_record = next(records, None)  # if this raises, no file has been created
    records = chain([] if first_record is None else [first_record], records)
    if path is None:
        # Redirected output uses the locale's encoding, but JSON Lines is always UTF-8.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors=ENCODING_ERRORS)
        _write_json_lines(records, sys.stdout)
        return
    # A symbolic link must keep its target, and a device or a pipe must be written to, not replaced.
    target_path = path.resolve() if path.is_file() else path
    temporary_path = _create_partial_file(target_path) if path.is_file() else target_path
    target_path.parent.mkdir(parents=True, exist_ok=True)
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(temporary_path, "wt", encoding="utf-8", errors=ENCODING_ERRORS, newline="") as file:
        try:
            if is_table(path):
                _write_table(records, file, DELIMITERS[get_format(path)], columns or list(first_record or {}))
            else:
                _write_json_lines(records, file)
        except BaseException:
            logger.warning("The rows written so far are in %s.", temporary_path)
            raise
    if temporary_path != target_path:
        with suppress(OSError):  # the target has been deleted, or the file system has no permissions
            shutil.copymode(target_path, temporary_path)
        temporary_path.replace(target_path)


def _create_partial_file(path: Path) -> Path:
    """Create `NAME.partial`, or `NAME.2.partial` and so on if that exists. Only its owner can read it."""
    partial_path, number = path.with_name(f"{path.name}.partial"), 1
    while True:
        with suppress(FileExistsError):
            partial_path.touch(0o600, exist_ok=False)
            return partial_path
        number += 1
        partial_path = path.with_name(f"{path.name}.{number}.partial")


def _write_json_lines(records: Iterable[dict[str, Any]], file: TextIO) -> None:
    for record in records:
        print(to_json(record), file=file, flush=True)


def _write_table(records: Iterable[dict[str, Any]], file: TextIO, delimiter: str, columns: list[str]) -> None:
    writer, seen_columns = csv.writer(file, delimiter=delimiter), set(columns)
    if columns:
        writer.writerow(map(_format_cell, columns))
    for record in records:
        for name in record.keys() - seen_columns:
            logger.warning("The column %r is omitted, as it first appears after the header was written.", name)
            seen_columns.add(name)
        writer.writerow(_format_cell(record.get(name)) for name in columns)
        file.flush()


def to_json(value: Any) -> str:
    """Serialize `value` as strict JSON. NaN and infinities become null, and other non-JSON values become text."""
    try:
        return json.dumps(value, ensure_ascii=False, default=str, skipkeys=True, allow_nan=False)
    except ValueError:
        return to_json(json.loads(json.dumps(value, default=str, skipkeys=True), parse_constant=lambda _: None))


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    text = to_json(value) if isinstance(value, dict | list | tuple) else str(value)
    # A leading apostrophe prevents a spreadsheet from evaluating the cell as a formula.
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) and not NON_FORMULA.fullmatch(text) else text
