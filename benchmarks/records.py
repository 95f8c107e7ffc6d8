"""The results files: one JSON object for each finished run."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read_records(results_path: Path) -> list[Record]:
    lines = results_path.read_text(encoding="utf-8").splitlines() if results_path.exists() else []
    return [json.loads(line) for line in lines]


def append_record(results_path: Path, record: Record) -> None:
    with results_path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
