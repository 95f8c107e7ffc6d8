"""Load a file, a directory of splits or a Hub data set.

Local files are parsed directly into memory: `load_dataset` would keep a copy of the rows in its cache, and would infer
types, turning "007" into 7 and "NA" into a null.
"""

import gzip
import io
import json
import logging
import re
import sys
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .record_parsers import NON_JSON_PREFIXES, Record, parse_csv, parse_json

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
FILE_SUFFIXES = (*FORMATS, ".gz", ".zip", ".txt", ".xls", ".xlsx", ".arrow")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
STANDARD_INPUT = "-"
UNNAMED_SPLIT = ""  # the split of a single file or data set whose name mentions none
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
PATH_SEPARATOR_OR_SUFFIX = re.compile(rf"(?i)/|(?:-\*)?(?:{'|'.join(map(re.escape, FORMATS))})(?:\.gz)?$")

Part = Any  # a list of files, the directory of a saved data set, or a loaded `Dataset`


def read_splits(source: str | Path) -> dict[str, "Dataset"]:
    """Load the standard splits of a source.

    Args:
        source: A data file, a directory of splits, a Hub data set (`owner/name` or `owner/name:config`), or `-` for
            standard input.

    Returns:
        The data sets under the keys `train`, `validation` and `test`, where present. A single file is `train`.
    """
    return {split: _load_part(part) for split, part in _select_standard_parts(source).items()}


def read_training_splits(source: str | Path, train_split: str | None = None) -> dict[str, "Dataset"]:
    """Load the `train` split and any `validation` split. The test split is not parsed.

    Args:
        source: As in `read_splits`.
        train_split: The exact name of the split to train on. The default is `train`.

    Returns:
        The data sets under the keys `train` and, where present, `validation`.
    """
    parts = _select_standard_parts(source, train_split)
    if "train" not in parts:
        raise ValueError(f"{source} has no train split. Splits found: {', '.join(parts)}. Pass one with --split.")
    return {split: _load_part(part) for split, part in parts.items() if split != "test"}


def read_split(source: str | Path, split: str | None = None) -> "Dataset":
    """Load one split of a source.

    Args:
        source: As in `read_splits`.
        split: The exact name of a split, or a standard name. The default is the test split, or the only split.

    Returns:
        The data set.
    """
    parts = _list_parts(source)
    return _load_part(parts[_select_name(source, parts, split)])


def stream_split(source: str | Path, split: str | None = None, *, yield_errors: bool = False) -> Iterator[Any]:
    """Iterate over the records of one split, without loading a local file into memory.

    Args:
        source: As in `read_splits`.
        split: As in `read_split`.
        yield_errors: Whether a malformed row is yielded as a `ValueError` instead of raised.

    Returns:
        An iterator of dicts, one for each row.
    """
    parts = _list_parts(source)
    part = parts[_select_name(source, parts, split)]
    if not isinstance(part, list):
        return iter(_remove_media_columns(_load_part(part).with_format(None)))
    return chain.from_iterable(_read_records(path, yield_errors) for path in part)


def _remove_media_columns(dataset: "Dataset") -> "Dataset":
    """Iteration would decode these columns, which can fail and needs further packages."""
    from datasets import Audio, Image, Pdf, Video

    if names := [name for name, kind in dataset.features.items() if isinstance(kind, Audio | Image | Pdf | Video)]:
        logger.warning("Omitting the media columns: %s", ", ".join(names))
    return dataset.remove_columns(names) if names else dataset


def _select_standard_parts(source: str | Path, train_split: str | None = None) -> dict[str, Part]:
    parts = _list_parts(source)
    if train_split is not None:
        parts["train"] = parts.pop(_select_name(source, parts, train_split))
    names_by_split = _group_by_split(source, parts)
    if UNNAMED_SPLIT in names_by_split or Path(source).expanduser().is_file():
        names_by_split = {"train": list(parts)}
    elif train_split is not None:
        names_by_split["train"] = ["train"]
    if "train" in names_by_split:
        _validate_unambiguous(source, "train", names_by_split["train"])
    selected_names = {split: names[0] for split, names in names_by_split.items() if len(names) == 1}
    if unused_names := [name for name in parts if name not in selected_names.values()]:
        logger.warning("%s: not used as a split: %s", source, ", ".join(unused_names))
    return {split: parts[name] for split, name in selected_names.items()}


def _select_name(source: str | Path, parts: dict[str, Part], split: str | None) -> str:
    if not (names := [name for name in parts if split and split in [name, *PATH_SEPARATOR_OR_SUFFIX.split(name)]]):
        names_by_split = _group_by_split(source, parts)
        standard_split = SPLIT_ALIASES.get((split or "test").lower())
        if UNNAMED_SPLIT in names_by_split or (split is None and len(names_by_split) == 1):
            (standard_split,) = names_by_split
            if standard_split == "train" and not Path(source).expanduser().is_file():
                logger.warning("%s has no test split, so these are its training rows.", source)
        if standard_split not in names_by_split:
            raise ValueError(f"{source} has no {split or 'test'} split. Splits found: {', '.join(parts)}.")
        names = names_by_split[standard_split]
    _validate_unambiguous(source, split or "test", names)
    return names[0]


def _validate_unambiguous(source: str | Path, split: str, names: list[str]) -> None:
    if len(names) > 1:
        raise ValueError(
            f"{source}: both {names[0]} and {names[1]} could be the {split} split. Pass one file, or --split NAME."
        )


def _list_parts(source: str | Path) -> dict[str, Part]:
    """Return the candidate splits of `source` under their original names."""
    path = Path(source).expanduser()
    if not str(source):
        raise ValueError("The data path is empty.")
    if str(source) == STANDARD_INPUT:
        return {UNNAMED_SPLIT: [path]}
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return {UNNAMED_SPLIT: path}
    if (path / "dataset_dict.json").is_file():
        return {child.name: child for child in sorted(path.iterdir()) if child.is_dir()}
    if path.is_dir():
        return _list_directory(path)
    if path.exists():
        return {path.name: [path]}
    match = HUB_NAME.fullmatch(source if isinstance(source, str) else path.as_posix())
    if not match or path.suffix.lower() in FILE_SUFFIXES or path.parent.is_dir():
        raise FileNotFoundError(f"No such file or directory: {source}. Hub data sets are named owner/name.")
    from datasets import load_dataset

    try:
        return {str(name): dataset for name, dataset in load_dataset(match[1], match[2]).items()}
    except Exception as error:  # the Hub client, its HTTP library and the builders share no base class
        advice = " Name a config as owner/name:config." if "config" in str(error).lower() else ""
        cause = " ".join(str(error).split("Example of usage")[0].split())[:300] or type(error).__name__
        raise OSError(f"{source} is not a local path, and loading it from the Hub failed: {cause}{advice}") from error


def _list_directory(directory: Path) -> dict[str, Part]:
    """List the saved data sets and data files up to one level below `directory`. A set of shards is one part."""
    saved_datasets: dict[str, Path] = {}
    files: dict[str, list[Path]] = defaultdict(list)
    for path in sorted([*directory.glob("*"), *directory.glob("*/*")]):
        name = path.relative_to(directory).as_posix()
        if name.startswith(".") or "/." in name or path.parent.name in saved_datasets:
            continue
        if path.parent == directory and (path / "state.json").is_file():
            saved_datasets[name] = path
        elif path.is_file() and get_format(path) in FORMATS:
            if path.parent != directory and path.parent.name.lower() in SPLIT_ALIASES:
                files[f"{path.parent.name}/*{get_format(path)}"].append(path)
            else:
                files[re.sub(r"-\d+(-of-\d+[^.]*)?\.", "-*.", name)].append(path)
    return {**saved_datasets, **files}


def _group_by_split(source: str | Path, parts: dict[str, Part]) -> dict[str, list[str]]:
    """Map each standard split to the names of the parts that mention it."""
    names_by_split = defaultdict(list)
    for name in parts:
        splits = {SPLIT_ALIASES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_ALIASES}
        if len(splits) == 1:
            names_by_split[splits.pop()].append(name)
        elif len(parts) == 1:
            names_by_split[UNNAMED_SPLIT].append(name)
    if not names_by_split:
        listing = ", ".join(list(parts)[:8]) or f"no {', '.join(FORMATS)} file"
        raise ValueError(f"{source}: expected splits named train, validation or test, but found {listing}.")
    # An exact name takes precedence: test.jsonl over test_predictions.jsonl.
    return {
        split: [name for name in names if re.split("[./]", name.lower())[0] in SPLIT_ALIASES] or names
        for split in (UNNAMED_SPLIT, "train", "validation", "test")
        if (names := names_by_split[split])
    }


def get_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _prefix_errors(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, NotImplementedError, RecursionError, EOFError, zlib.error, OSError) as error:
        if getattr(error, "filename", None):
            raise
        raise ValueError(f"{name}: {str(error).rstrip('.')}.") from None


@contextmanager
def _open_binary(path: Path) -> Iterator[Any]:
    if str(path) == STANDARD_INPUT:
        with _prefix_errors("standard input"):
            yield sys.stdin.buffer
        return
    if get_format(path) not in FORMATS:
        raise ValueError(f"{path}: expected a name that ends in {', '.join(FORMATS)}, optionally with .gz.")
    with _prefix_errors(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        yield file


def _load_part(part: Part) -> "Dataset":
    import datasets
    import pyarrow as pa

    if isinstance(part, Path):
        with _prefix_errors(part):
            return datasets.load_from_disk(str(part), keep_in_memory=True)
    if not isinstance(part, list):
        return part
    if get_format(part[0]) == ".parquet":
        tables = list(map(_read_parquet_table, part))
    else:
        columns = _gather_columns(chain.from_iterable(map(_read_records, part)))
        with _prefix_errors(part[0]):
            tables = [pa.table({name: _to_arrow_column(cells) for name, cells in columns.items()})]
    with _prefix_errors(part[0]):
        table = pa.concat_tables(tables, promote_options="permissive")
        if not table.num_rows:
            raise ValueError("the file has no rows")
        # Without a fingerprint, `datasets` would hash the entire table.
        return datasets.Dataset(table, fingerprint=uuid.uuid4().hex)


def _read_parquet_table(path: Path) -> Any:
    """Read an Arrow table, which retains `ClassLabel` names. Types that `datasets` lacks become JSON or text."""
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    with _open_binary(path) as file:
        table = pq.ParquetFile(pa.BufferReader(file.read())).read()
        for index, field in enumerate(table.schema):
            try:
                datasets.Features.from_arrow_schema(pa.schema([field]))
            except (ValueError, TypeError, NotImplementedError):
                cells = table[index].to_pylist(maps_as_pydicts="lossy")
                table = table.set_column(index, field.name, _to_arrow_column(cells))
    return table


def _read_records(path: Path, yield_errors: bool = False) -> Iterator[Any]:
    """Yield each row of a file. An empty row is an empty record, so that row numbers match the file."""
    with _open_binary(path) as file:
        if (file_format := get_format(path)) == ".parquet":
            from pyarrow.parquet import ParquetFile

            for batch in ParquetFile(file).iter_batches(1024):
                yield from batch.to_pylist(maps_as_pydicts="lossy")
            return
        # Invalid bytes become surrogates, so that they invalidate one row and not the entire file.
        lines: Iterator[str] = io.TextIOWrapper(file, "utf-8-sig", errors="surrogateescape", newline="")
        if str(path) == STANDARD_INPUT:
            lines, lookahead = tee(lines)
            data_lines = (line for line in map(str.strip, lookahead) if not line.startswith(tuple(NON_JSON_PREFIXES)))
            file_format = ".json" if next(filter(None, data_lines), "{").startswith(("{", "[")) else ".csv"
            del lookahead, data_lines  # or `tee` would buffer every line
        if file_format in (".csv", ".tsv"):
            records = parse_csv(lines, "\t" if file_format == ".tsv" else ",")
        else:
            records = parse_json(lines)
        try:
            for number, record in enumerate(records, 1):
                if isinstance(record, ValueError) and not yield_errors:
                    raise ValueError(f"row {number}: {record}")
                yield record
        except EOFError as error:  # a truncated gzip file
            if not yield_errors:
                raise
            yield ValueError(f"{path} is truncated, so reading stops here: {error}")


def _gather_columns(records: Iterable[Record]) -> dict[str, list[Any]]:
    """Transpose `records`, with None for a missing cell and one copy of each repeated text."""
    columns: dict[str, list[Any]] = {}
    interned_texts: dict[str, str] = {}
    for index, record in enumerate(records):
        for name, cell in record.items():
            column = columns.setdefault(name, [])
            column += [None] * (index - len(column))
            column.append(interned_texts.setdefault(cell, cell) if isinstance(cell, str) else cell)
    row_count = max(map(len, columns.values()), default=0)
    return {name: cells + [None] * (row_count - len(cells)) for name, cells in columns.items()}


def _to_arrow_column(cells: list[Any]) -> Any:
    """Convert `cells` to one Arrow type. JSON allows mixed types, such as true and "Unknown"."""
    import pyarrow as pa

    cell_types = set(map(type, cells)) - {type(None)}
    if cell_types & {list, dict}:
        encode_json = json.JSONEncoder(default=str, skipkeys=True).encode
        return pa.array([None if cell is None else encode_json(cell) for cell in cells], pa.json_())
    if cell_types in ({bool}, {int}, {float}):
        with suppress(OverflowError):
            return pa.array(cells)
    if cell_types != {str}:
        cells = [cell if cell is None or isinstance(cell, str) else _format_scalar(cell) for cell in cells]
    try:
        # One growing buffer would need twice the memory, and is limited to 2 GB.
        return pa.chunked_array([cells[start : start + 4096] for start in range(0, len(cells), 4096)], pa.string())
    except UnicodeEncodeError as error:
        raise ValueError(f"row {cells.index(error.object) + 1}: a \\u escape is an unpaired surrogate") from None


def _format_scalar(cell: Any) -> str | None:
    return None if str(cell) == "nan" else str(cell).removesuffix(".0")
