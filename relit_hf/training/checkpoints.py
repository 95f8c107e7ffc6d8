"""Checkpoints from which an interrupted or killed run resumes."""

import json
import logging
import re
import shutil
import signal
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from ..hub.saved_adapter import WEIGHTS

logger = logging.getLogger(__name__)

SAVE_INTERVAL_SECONDS = 60.0
SYNC_INTERVAL_STEPS = 10  # in distributed training, all processes must save at the same step


def list_checkpoints(*directories: Path) -> list[Path]:
    """List the `checkpoint-N` paths in `directories`, by descending step."""
    checkpoints = [
        path
        for parent in directories
        for path in parent.glob("checkpoint-*")
        if re.fullmatch(r"checkpoint-\d+", path.name)
    ]
    return sorted(checkpoints, key=lambda path: -int(path.name.removeprefix("checkpoint-")))


def is_complete(checkpoint: Path, needs_optimizer: bool) -> bool:
    """Return False if a file of `checkpoint` is missing or truncated."""
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
        safe_open(checkpoint / WEIGHTS, "pt")
    except (OSError, ValueError, SafetensorError):
        return False
    pickle_paths = [
        *checkpoint.glob("*.pth"),
        *(checkpoint / name for name in (OPTIMIZER_NAME, SCHEDULER_NAME) if needs_optimizer),
    ]
    return all(map(zipfile.is_zipfile, pickle_paths))


def find_complete_checkpoint(checkpoints: list[Path], needs_optimizer: bool = True) -> str | None:
    for checkpoint in checkpoints:
        if is_complete(checkpoint, needs_optimizer):
            return str(checkpoint)
        logger.warning("Skipping %s, which was only partly written.", checkpoint)
    return None


class RecoveryCheckpoints(TrainerCallback):
    """Keeps one checkpoint in `directory`, replaced every minute and on an interrupt, apart from `save_strategy`."""

    def __init__(self, trainer: Any, directory: Path) -> None:
        self.trainer, self.directory = trainer, directory
        self.last_save_time, self.interrupted = time.monotonic(), False

    @contextmanager
    def defer_interrupts(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM to the end of the update. A second signal raises immediately."""

        def handle_signal(*_: Any) -> None:
            if self.interrupted:
                raise KeyboardInterrupt
            self.interrupted = True

        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in signals}
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
        if self.interrupted:
            raise KeyboardInterrupt

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_due, interrupted = time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS, self.interrupted
        if args.world_size > 1:
            if state.global_step % SYNC_INTERVAL_STEPS:
                return
            flags = torch.tensor([float(is_due), float(interrupted)], device=args.device)
            is_due, interrupted = self.trainer.accelerator.reduce(flags, "sum").tolist()
        # Resumed from its last step, Trainer would make one update too many.
        if (is_due or interrupted) and state.global_step < state.max_steps:
            self._save_checkpoint(state.global_step, args.should_save)
        if interrupted:
            raise KeyboardInterrupt

    def _save_checkpoint(self, step: int, is_main_process: bool) -> None:
        """Rename the new checkpoint into `directory` atomically, then delete the previous one."""
        staging_directory, name = self.directory / "writing", f"checkpoint-{step}"
        self.trainer.save_recovery_checkpoint(staging_directory)
        self.trainer.accelerator.wait_for_everyone()
        if is_main_process:
            shutil.rmtree(self.directory / name, ignore_errors=True)
            (staging_directory / name).rename(self.directory / name)
            stale_checkpoints = [path for path in list_checkpoints(self.directory) if path.name != name]
            for path in (staging_directory, *stale_checkpoints):
                shutil.rmtree(path)
        self.last_save_time = time.monotonic()
