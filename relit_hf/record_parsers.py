"""Parse lines of CSV and JSON into records. A malformed row is yielded as a `ValueError`, and parsing continues."""

import csv
import json
import logging
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import Any

from .parsing import has_surrogate
from .rows import FALLBACK_ROLES, ROLES

logger = logging.getLogger(__name__)

COLUMN_NAMES = {name for tiers in (*ROLES.values(), *FALLBACK_ROLES.values()) for tier in tiers for name in tier}
BYTE_ORDER_MARK = "\ufeff"
DELIMITERS = ",;\t|"
MAX_TITLE_LINES = 10
NON_JSON_PREFIXES = {"```": "a Markdown fence", "#": "a comment", "//": "a comment", "/*": "a comment"}
ARRAY_OPENING = re.compile(r"\s*\[\s*(\]\s*\Z)?")
ARRAY_SEPARATOR = re.compile(r"\s*(,\s*(?=\S)|\]\s*\Z)")
QUOTING_ADVICE = "quote the whole cell and double any quotes in it"

Record = dict[str, Any]


def _validate_encoding(text: str, line_number: int) -> None:
    if has_surrogate(text):
        raise ValueError(f"the text on line {line_number} is not UTF-8; save the file as UTF-8")


def parse_csv(lines: Iterator[str], delimiter: str) -> Iterator[Record | ValueError]:
    """Yield a record or an error for each row. An invalid header raises."""
    csv.field_size_limit(2**31 - 1)
    lines, delimiter, skipped_count = _skip_preamble(lines, delimiter)
    rows = _split_csv_rows(lines, delimiter, skipped_count + 1)
    try:
        cells, line_number = next(rows, ([], 1))
        if isinstance(cells, ValueError):
            raise cells
        _validate_encoding("".join(cells), line_number)
        header = _parse_header(cells)
        _build_record([(name.casefold(), None) for name in header])
    except ValueError as error:
        raise ValueError(f"header: {error}") from None
    for cells, line_number in rows:
        try:
            yield cells if isinstance(cells, ValueError) else _build_csv_record(header, cells, delimiter, line_number)
        except ValueError as error:
            yield error


def _parse_header(cells: list[str]) -> list[str]:
    return [name.lstrip(BYTE_ORDER_MARK).strip() or f"column {number}" for number, name in enumerate(cells, 1)]


def _skip_preamble(lines: Iterator[str], delimiter: str) -> tuple[Iterator[str], str, int]:
    """Skip blank lines, Excel's `sep=` line and a title. Return the other lines, the delimiter and the skip count."""
    skipped_count, first_line = 0, ""
    for first_line in lines:
        if first_line.strip(DELIMITERS + "\r\n "):
            break
        skipped_count += 1
    if declaration := re.fullmatch(r'"?sep=(.)"?[,;]*\r?\n', first_line):
        delimiter, first_line, skipped_count = declaration[1], next(lines, ""), skipped_count + 1
    head = [first_line, *islice(lines, MAX_TITLE_LINES)]
    header_index = next((index for index, line in enumerate(head) if _count_column_names(line) > 1), 0)
    if _count_column_names(first_line):
        header_index = 0
    elif header_index:
        logger.warning("Skipping the title above the header: %.60r", first_line.strip())
    if not declaration:
        delimiter = _detect_delimiter(head[header_index], delimiter)
    return chain(head[header_index:], lines), delimiter, skipped_count + header_index


def _detect_delimiter(header_line: str, default: str) -> str:
    """Prefer the delimiter that gives the most recognized names, then a tab, then the one that gives the most cells.

    `csv.Sniffer` would choose a comma that is only a part of one column's name.
    """
    unquoted_text = re.sub(r'"[^"]*"', "", header_line)

    def rank_delimiter(delimiter: str) -> tuple[int, bool, int]:
        count = unquoted_text.count(delimiter)
        return _count_column_names(header_line, delimiter) if count else 0, delimiter == "\t" and count > 0, count

    return max(default + DELIMITERS, key=rank_delimiter)


def _count_column_names(line: str, delimiters: str = DELIMITERS) -> int:
    return len({cell.strip("\"' \r\n").casefold() for cell in re.split(f"[{delimiters}]", line)} & COLUMN_NAMES)


def _split_csv_rows(
    lines: Iterator[str], delimiter: str, line_number: int
) -> Iterator[tuple[list[str] | ValueError, int]]:
    """Yield the cells of each row, or its quoting error, with the number of its first line."""
    retry_lines: deque[str] = deque()
    row_lines: list[str] = []

    def read_line() -> str:
        row_lines.append(retry_lines.popleft() if retry_lines else next(lines, ""))
        return row_lines[-1]

    while True:
        try:
            for cells in csv.reader(iter(read_line, ""), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield cells, line_number
                line_number += len(row_lines)
                row_lines.clear()
            return
        except csv.Error as error:
            if delimiter == "\t":  # many TSV files have no quoting, so their quotes are literal
                yield row_lines[0].rstrip("\r\n").split("\t"), line_number
            else:
                yield ValueError(f"invalid quoting on line {line_number} ({error}); {QUOTING_ADVICE}"), line_number
            # An unclosed quote has consumed the following rows, so parsing resumes at the next line.
            retry_lines.extendleft(reversed(row_lines[1:]))
            line_number += 1
            row_lines.clear()


def _build_csv_record(header: list[str], cells: list[str], delimiter: str, line_number: int) -> Record:
    if not (text := "".join(cells)).strip():
        return {}
    _validate_encoding(text, line_number)
    if len(cells) != len(header):
        if text.startswith("```"):
            raise ValueError(f"line {line_number} is a Markdown fence; remove it")
        raise ValueError(
            f"found {len(cells)} cells on line {line_number}, but the header has {len(header)}; "
            f"remove any title above the header, and quote a cell that contains {delimiter!r}"
        )
    if len(header) > 1 and _parse_header(cells) == header:  # as in concatenated files
        logger.warning("Skipping line %d, which repeats the header.", line_number)
        return {}
    if "\n" in text and _resembles_merged_rows(cells, delimiter):
        message = "A quoted cell on line %d spans lines that look like separate rows. If its quote is literal, %s."
        logger.warning(message, line_number, QUOTING_ADVICE)
    return dict(zip(header, cells, strict=True))


def _resembles_merged_rows(cells: list[str], delimiter: str) -> bool:
    """Whether every line of a multi-line record has the cell count of a complete row, as after two stray quotes."""
    separator = "\0|\t" if delimiter == "\t" else f"\0|{re.escape(delimiter)}(?! |$)"  # prose has a space after commas
    lines = "\0".join(cells).splitlines()
    return len(cells) > 1 and all(len(re.findall(separator, line)) == len(cells) - 1 for line in lines)


def parse_json(lines: Iterator[str]) -> Iterator[Record | ValueError]:
    """Parse a JSON array or JSON Lines. The content decides, as `Dataset.to_json` writes either with either suffix."""
    decoder = json.JSONDecoder(object_pairs_hook=_build_record)
    lines, lookahead = tee(lines)
    is_document = _is_json_document(filter(None, map(str.strip, lookahead)))
    del lookahead  # or `tee` would buffer every line
    items: Any = (_parse_json_line(decoder, line, number) for number, line in enumerate(lines, 1))
    if is_document:
        items = _parse_json_array(decoder, "".join(lines))
    for item in items:
        yield (
            item if isinstance(item, dict | ValueError) else ValueError(f"expected a JSON object, but got {item!r:.40}")
        )


def _is_json_document(nonblank_lines: Iterator[str]) -> bool:
    """Whether the lines are one JSON value. If the second cannot continue the first, they are JSON Lines."""
    first_line = next(nonblank_lines, "")
    if first_line != "{" and not first_line.startswith("["):
        return False
    return first_line.endswith(("[", ",", ":")) or not next(nonblank_lines, "").startswith("{")


def _parse_json_array(decoder: json.JSONDecoder, text: str) -> Iterator[Any]:
    """Decode one element at a time. After an invalid element, resume at the next line that starts an element."""
    if not (opening := ARRAY_OPENING.match(text)):
        raise ValueError("expected a list of rows, or one row on each line")
    position = opening.end()
    while position < len(text):
        try:
            item, end = decoder.raw_decode(text, position)
            if not (separator := ARRAY_SEPARATOR.match(text, end)):
                raise json.JSONDecodeError("Expecting ',' and a row, or a final ']'", text, end)
            is_utf8, position = not has_surrogate(text[position:end]), separator.end()
            yield item if is_utf8 else ValueError("the text is not UTF-8; save the file as UTF-8")
        except (ValueError, RecursionError) as error:
            indentation = position - text.rfind("\n", 0, position) - 1
            next_element = re.compile(rf"\n[ \t]{{0,{indentation}}}(?=\{{)").search(text, position)
            yield ValueError(f"not valid JSON{'' if next_element else ', so reading stops here'}: {error}")
            position = next_element.end() if next_element else len(text)


def _parse_json_line(decoder: json.JSONDecoder, line: str, line_number: int) -> Any:
    line = line.removeprefix(BYTE_ORDER_MARK)  # concatenated files have one each
    try:
        _validate_encoding(line, line_number)
        return decoder.decode(line.rstrip()) if line.strip() else {}
    except json.JSONDecodeError as error:
        for prefix, description in NON_JSON_PREFIXES.items():
            if line.lstrip().startswith(prefix):
                return ValueError(f"line {line_number} is {description}, which JSON does not allow; remove it")
        location = f"line {line_number}, character {error.pos + 1}"
        return ValueError(f"not valid JSON at {location}, near {line[error.pos :].strip()[:20]!r}: {error.msg}")
    except (ValueError, RecursionError) as error:
        return ValueError(str(error))


def _build_record(pairs: list[tuple[str, Any]]) -> Record:
    """Like `dict(pairs)`, but a duplicate key is an error."""
    record = dict(pairs)
    if len(record) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"duplicate column {next(name for name in record if names.count(name) > 1)!r}")
    return record
