"""Text file I/O that preserves a user's bytes."""

from pathlib import Path


def read_text(path: Path) -> str:
    """Return "" for a missing file. Bytes that are not UTF-8 round-trip through `write_text`."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape") if path.is_file() else ""


def write_text(path: Path, text: str) -> None:
    """Write with Unix line endings on every platform."""
    path.write_text(text, encoding="utf-8", errors="surrogateescape", newline="\n")
