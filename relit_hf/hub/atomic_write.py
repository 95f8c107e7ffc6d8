"""Replacing a set of files so that an interruption at any point leaves the previous set loadable."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .saved_adapter import CONFIG

# While the backup directory exists, the files next to it may be partially replaced. Trainer does not push names
# that start with an underscore.
BACKUP_DIRECTORY = "_relit_backup"
TEMPORARY_PREFIX = "_saving-"


def find_complete_directory(directory: Path) -> Path:
    """Return the directory of the last complete save: `directory`, or its backup if a save was killed."""
    return directory / BACKUP_DIRECTORY if (directory / BACKUP_DIRECTORY).is_dir() else directory


def create_temporary_directory(parent: Path) -> tempfile.TemporaryDirectory[str]:
    """Create a temporary directory on the file system of `parent`, so that renames into `parent` are atomic."""
    return tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent)


def list_files(directory: Path) -> set[str]:
    """Return the POSIX paths of all files below `directory`, relative to it."""
    return {path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()}


def copy_files(source: Path, target: Path, names: Iterable[str]) -> None:
    """Copy those of `names` that exist in `source`."""
    for name in names:
        if (source / name).is_file():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)


def replace_atomically(directory: Path, staging: Path, obsolete_names: Iterable[str]) -> None:
    """Move the files of `staging` into `directory` and delete `obsolete_names`, or change nothing."""
    # config.json moves last, so a new directory looks like a model only when it is complete.
    names = sorted({*obsolete_names, *list_files(staging)}, key=lambda name: name == CONFIG)
    with create_temporary_directory(directory) as temporary_path:
        backup = Path(temporary_path, BACKUP_DIRECTORY)
        backup.mkdir()
        copy_files(directory, backup, names)
        backup.rename(directory / BACKUP_DIRECTORY)
        try:
            for name in names:
                if (staging / name).exists():
                    (directory / name).parent.mkdir(exist_ok=True)
                    (staging / name).replace(directory / name)
                else:
                    _delete_file(directory, name)
        except BaseException:
            for name in names:
                _delete_file(directory, name)
            restore_backup(directory)
            raise
        (directory / BACKUP_DIRECTORY).rename(backup)


def restore_backup(directory: Path) -> None:
    """Undo an incomplete `replace_atomically`, if there is one."""
    if (directory / BACKUP_DIRECTORY).is_dir():
        shutil.copytree(directory / BACKUP_DIRECTORY, directory, dirs_exist_ok=True)
        with create_temporary_directory(directory) as temporary_path:
            (directory / BACKUP_DIRECTORY).rename(Path(temporary_path, BACKUP_DIRECTORY))


def _delete_file(directory: Path, name: str) -> None:
    """Delete a file, and its subdirectory if that becomes empty."""
    path = directory / name
    if path.is_file():
        path.unlink()
        if path.parent != directory and not any(path.parent.iterdir()):
            path.parent.rmdir()
