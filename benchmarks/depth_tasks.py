"""The splits of the tasks with a depth column."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from relit_hf.reading import stream_split
from relit_hf.rows import Row, to_rows

# Held-out training rows of these tasks repeat the training paraphrases, so every n-th test context validates instead.
VALIDATION_STRIDES = {"pararules": 4}


def read_depth_rows(data_path: str | Path, split: str) -> list[Row]:
    return to_rows(list(stream_split(str(data_path), split)), group_by="depth")


def read_task(data_path: Path) -> tuple[list[Row], list[Row] | None, list[Row]]:
    """Return the training, validation and test rows. Without validation rows, training holds out its own."""
    train_rows, test_rows = read_depth_rows(data_path, "train"), read_depth_rows(data_path, "test")
    if data_path.name not in VALIDATION_STRIDES:
        return train_rows, None, test_rows
    contexts = set(list(dict.fromkeys(row.context for row in test_rows))[:: VALIDATION_STRIDES[data_path.name]])
    validation_rows = [row for row in test_rows if row.context in contexts]
    return train_rows, validation_rows, [row for row in test_rows if row.context not in contexts]


def group_by_depth(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row.group or 0)):
        groups[row.group or ""].append(row)
    return groups
