"""The output directory of `relit train`: its lock, the progress of an unfinished run, and which files are ours."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..hub.saved_adapter import CONFIG, WEIGHTS
from ..hub.saving import validate_output_model

# Trainer does not push names that start with an underscore.
LOCK_FILE = "_train.lock"
UNFINISHED_DIRECTORY = "_unfinished"
PROGRESS_FILE = "progress.json"
UNFINISHED_ENTRY = re.compile(r"progress\.\w+|(trial|attempt)-\d+")
BASELINES_FILE = "controls.json"
ADAPTER_KEY = "this adapter"  # the first key in `BASELINES_FILE`


@dataclass
class Progress:
    """The state of an unfinished run."""

    fingerprint: str  # of its settings and rows
    results: list[dict[str, Any]] = field(default_factory=list)  # the measured fields of each `TrialResult`
    budget: dict[str, Any] | None = None  # the current trial's `Budget`, so that it resumes on the same rows
    trial_start_time: float = field(default_factory=time.time)
    has_partial_adapter: bool = False  # whether the adapter in the output directory was saved on an interrupt

    def save(self, output_directory: Path) -> None:
        path = output_directory / UNFINISHED_DIRECTORY / PROGRESS_FILE
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(asdict(self)), encoding="utf-8")
        temporary_path.replace(path)

    @classmethod
    def load(cls, output_directory: Path, fingerprint: str) -> "Progress | None":
        """Return the saved progress, or None if there is none. Raise if it belongs to another run."""
        path = output_directory / UNFINISHED_DIRECTORY / PROGRESS_FILE
        if not path.is_file():
            return None
        state = json.loads(path.read_bytes())
        if state["fingerprint"] != fingerprint:
            raise ValueError(
                f"The run in {output_directory} had other settings or rows, or another version of relit-hf. "
                "Repeat its command, or pass --overwrite."
            )
        return cls(**state)


@contextmanager
def lock_output_directory(
    directory: Path, overwrite: bool, resume: bool = False, is_main_process: bool = True
) -> Iterator[None]:
    """Validate `directory` and hold its lock. The operating system releases the lock if the process is killed."""
    if not is_main_process:  # the main process acts for a distributed run
        yield
        return
    is_new = not directory.is_dir()
    if is_new:
        validate_output_directory(directory, overwrite, resume)  # it may be a file
    lock = FileLock(directory / LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(
            f"Another run is writing to {directory}. Wait until it ends, or choose another --output."
        ) from None
    try:
        validate_output_directory(directory, overwrite, resume)
        yield
    finally:
        with suppress(OSError):  # Windows deletes the lock file on release, and rmdir fails unless nothing was saved
            (directory / LOCK_FILE).unlink()
            if is_new:
                directory.rmdir()
        lock.release()


def validate_output_directory(directory: Path, overwrite: bool, resume: bool = False) -> None:
    """Raise before training if the adapter could not be saved in `directory`, or would replace earlier work."""
    unfinished_directory = directory / UNFINISHED_DIRECTORY
    has_adapter = (directory / WEIGHTS).exists() or (directory / CONFIG).exists()
    has_progress = (unfinished_directory / PROGRESS_FILE).is_file()
    validate_output_model(directory, overwrite=overwrite)
    for path in unfinished_directory.glob("*"):
        if not UNFINISHED_ENTRY.fullmatch(path.name):
            raise FileExistsError(f"relit train did not write {path}, and would delete it. Choose another --output.")
    if overwrite or (resume and has_progress):
        return
    if has_progress and (has_adapter or any(unfinished_directory.rglob("checkpoint-*"))):
        raise FileExistsError(
            f"{directory} holds an unfinished run. Pass --resume to continue it, or --overwrite to start again."
        )
    if has_adapter:
        explanation = "Its run has finished, so there is nothing to resume. " if resume else ""
        raise FileExistsError(
            f"{directory} holds an adapter already. {explanation}Choose another directory, or pass --overwrite."
        )


def is_baselines_file(path: Path) -> bool:
    """Whether `relit train --controls` wrote `path`."""
    try:
        return "accuracy" in json.loads(path.read_bytes())[ADAPTER_KEY]
    except (OSError, ValueError, LookupError, TypeError):
        return False
