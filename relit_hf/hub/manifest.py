"""The manifest: the list of files that relit-hf wrote in a directory, and may therefore replace or delete."""

import json
from collections.abc import Iterable
from pathlib import Path

from .saved_adapter import (
    CONFIG,
    ENTRY_MODULE,
    GENERATION_CONFIG,
    LOCAL_BACKBONE,
    LORA_CONFIG,
    LORA_WEIGHTS,
    LOSS_PLOT,
    LOSS_TABLE,
    WEIGHTS,
)
from .text_files import read_text, write_text

MANIFEST = ".relit_manifest"
CORE_FILES = frozenset({CONFIG, GENERATION_CONFIG, WEIGHTS, f"{ENTRY_MODULE}.py"})
TOKENIZER_FILES = frozenset({"chat_template.jinja", "tokenizer.json", "tokenizer_config.json"})
LORA_FILES = frozenset({LORA_CONFIG, LORA_WEIGHTS})
# A save deletes only names from this set, whatever a downloaded manifest lists.
OPTIONAL_FILES = TOKENIZER_FILES | LORA_FILES | {GENERATION_CONFIG, LOCAL_BACKBONE}


def parse_model_type(config_text: str) -> str | None:
    """Return the `model_type` of a config.json, or None if the text is not a JSON object."""
    try:
        return json.loads(config_text).get("model_type", "different")
    except (ValueError, AttributeError):
        return None


def parse_manifest(manifest_text: str, config_text: str) -> set[str]:
    """Return the managed file names. For an adapter without a manifest, infer them from its config."""
    names = set(manifest_text.splitlines())
    if parse_model_type(config_text) != "relit":
        return names
    if not names:
        names = {*TOKENIZER_FILES, LOCAL_BACKBONE, LOSS_TABLE, LOSS_PLOT}
        names |= LORA_FILES if json.loads(config_text).get("joint_lora") else set()
    return names | CORE_FILES


def list_managed_files(directory: Path) -> set[str]:
    """Return the relative names of the existing files in `directory` that relit-hf wrote."""
    names = parse_manifest(read_text(directory / MANIFEST), read_text(directory / CONFIG))
    return {name for name in names if (directory / name).is_file()}


def list_unmanaged_files(directory: Path, names: Iterable[str]) -> list[str]:
    """Return those of `names` that exist in `directory` and that relit-hf did not write."""
    return sorted(name for name in set(names) - list_managed_files(directory) if (directory / name).exists())


def update_manifest(directory: Path, added_names: Iterable[str] = ()) -> None:
    """Add `added_names` to the manifest, and drop the entries whose files no longer exist."""
    write_manifest(directory, {*list_managed_files(directory), *added_names})


def write_manifest(directory: Path, names: Iterable[str]) -> None:
    write_text(directory / MANIFEST, "".join(f"{name}\n" for name in sorted(names)))
