"""Writing an adapter to a directory."""

import copy
import filecmp
import json
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer

from .atomic_write import copy_files, create_temporary_directory, list_files, replace_atomically, restore_backup
from .manifest import (
    CORE_FILES,
    LORA_FILES,
    OPTIONAL_FILES,
    TOKENIZER_FILES,
    list_managed_files,
    list_unmanaged_files,
    parse_model_type,
    update_manifest,
)
from .model_card import build_model_card
from .saved_adapter import (
    CARD,
    CONFIG,
    ENTRY_MODULE,
    GENERATION_CONFIG,
    LOCAL_BACKBONE,
    LORA_DIRECTORY,
    LORA_WEIGHTS,
    TASKS,
    WEIGHTS,
    SavedAdapter,
)
from .text_files import read_text, write_text

logger = logging.getLogger(__name__)

ONNX_CONFIG = "relit_onnx.json"
GITIGNORE = ".gitignore"
LEGACY_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json")
# The stock Trainer pickles its arguments, with local paths and any hub_token, into the directory that it pushes.
# The Hub skips the files that the directory's .gitignore lists.
IGNORE_PATTERNS = ("training_args.bin", "runs/", LOCAL_BACKBONE)


def save_adapter(saved: SavedAdapter, directory: Path) -> None:
    """Replace any adapter in `directory` atomically. Raise `FileExistsError` instead of replacing a user's file."""
    _validate_directory_type(directory)
    directory.mkdir(parents=True, exist_ok=True)
    restore_backup(directory)
    with create_temporary_directory(directory) as temporary_path:
        staging = Path(temporary_path)
        write_model_files(saved, staging)
        if saved.local_backbone is not None:
            write_text(staging / LOCAL_BACKBONE, saved.local_backbone)
        if saved.tokenizer is not None and list_unmanaged_files(directory, LEGACY_TOKENIZER_FILES):
            _record_added_tokens(staging / "tokenizer_config.json", saved.tokenizer)
        if _has_equivalent_user_tokenizer(directory, saved.tokenizer):
            copy_files(directory, staging, list_unmanaged_files(directory, _list_tokenizer_files(staging)))
        names = list_files(staging)
        user_files = list_unmanaged_files(directory, names)
        identical_files = filecmp.cmpfiles(directory, staging, user_files, shallow=False)[0]
        _validate_no_conflicts(directory, [name for name in user_files if name not in identical_files])
        obsolete_names = (list_managed_files(directory) & OPTIONAL_FILES) - names

        # These two are merged with the user's content, so they are not in the manifest.
        write_text(staging / GITIGNORE, _build_gitignore(directory))
        if (card := build_model_card(saved, existing=read_text(directory / CARD))) is not None:
            write_text(staging / CARD, card)
        update_manifest(directory, names.difference(user_files))  # first, so that it covers a killed save
        replace_atomically(directory, staging, obsolete_names)
    update_manifest(directory)


def write_model_files(saved: SavedAdapter, directory: Path) -> None:
    """Write the files that loading needs into an empty directory."""
    config, model_class = copy.copy(saved.config), f"{ENTRY_MODULE}.{saved.architecture}"
    config.architectures = [saved.architecture]
    config.auto_map = {
        "AutoConfig": f"{ENTRY_MODULE}.ReLITConfig",
        "AutoModel": model_class,
        TASKS[saved.architecture].auto_class: model_class,
    }
    config.to_json_file(directory / CONFIG)
    entry_source = f"from relit_hf import ReLITConfig, {saved.architecture}  # noqa: F401\n"
    write_text(directory / f"{ENTRY_MODULE}.py", entry_source)
    if saved.generation_config is not None:
        # save_pretrained validates more strictly than loading, and rejects configs that backbones ship with.
        saved.generation_config.validate()
        saved.generation_config.to_json_file(directory / GENERATION_CONFIG, keys_to_pop=["compile_config"])
    if saved.tokenizer is not None:
        saved.tokenizer.save_pretrained(directory)
        if (path := directory / "tokenizer.json").is_file():  # with indentation it is larger than the weights
            write_text(path, json.dumps(json.loads(path.read_bytes()), ensure_ascii=False, separators=(",", ":")))
    _write_weights(saved.weights, directory, WEIGHTS)
    if saved.lora_config is not None:
        saved.lora_config.save_pretrained(directory / LORA_DIRECTORY)
        _write_weights(saved.lora_weights, directory, LORA_WEIGHTS)


def _write_weights(weights: Mapping[str, Tensor], directory: Path, name: str) -> None:
    save_file({key: tensor.contiguous() for key, tensor in weights.items()}, directory / name, {"format": "pt"})
    shutil.copymode(directory / CONFIG, directory / name)  # safetensors creates files with mode 0600


def _record_added_tokens(config_path: Path, tokenizer: Any) -> None:
    """Without `added_tokens_decoder`, Transformers would apply a user's `LEGACY_TOKENIZER_FILES` to the tokenizer."""
    added_tokens = {token_id: token.__getstate__() for token_id, token in tokenizer.added_tokens_decoder.items()}
    config = json.loads(config_path.read_bytes()) | {"added_tokens_decoder": added_tokens}
    write_text(config_path, json.dumps(config, indent=2, ensure_ascii=False))


def _list_tokenizer_files(staging: Path) -> set[str]:
    return list_files(staging) - CORE_FILES - LORA_FILES - {LOCAL_BACKBONE}


def _has_equivalent_user_tokenizer(directory: Path, tokenizer: Any) -> bool:
    """Whether the user saved a tokenizer in `directory` with the vocabulary and chat template of `tokenizer`."""
    if tokenizer is None or not list_unmanaged_files(directory, ["tokenizer_config.json"]):
        return False
    try:
        user_tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except Exception:  # the tokenizers library raises the base class
        return False
    return (user_tokenizer.get_vocab(), user_tokenizer.chat_template) == (
        tokenizer.get_vocab(),
        tokenizer.chat_template,
    )


def write_report(path: Path, write_file: Callable[[Path], object]) -> None:
    """Write a report next to an adapter with `write_file(path)`, unless `path` is a user's file."""
    if list_unmanaged_files(path.parent, [path.name]):
        logger.warning("Skipping %s: the file exists and relit-hf did not write it.", path)
        return
    update_manifest(path.parent, [path.name])
    write_file(path)


def prepare_output_directory(checkpoint: Path) -> None:
    """Prepare the parent of `checkpoint`, which the stock Trainer pushes during training.

    Trainer copies only the configs and the weights there, so the other files are added if they are missing.
    """
    output_directory = checkpoint.parent
    write_text(output_directory / GITIGNORE, _build_gitignore(output_directory))
    holds_other_model = parse_model_type(read_text(output_directory / CONFIG)) not in (None, "relit")
    if holds_other_model or (output_directory / ONNX_CONFIG).exists():
        return
    names = list_managed_files(checkpoint) - {CONFIG, GENERATION_CONFIG, WEIGHTS}
    missing_names = [name for name in names if not (output_directory / name).exists()]
    update_manifest(output_directory, missing_names)
    copy_files(checkpoint, output_directory, missing_names)


def _build_gitignore(directory: Path) -> str:
    lines = read_text(directory / GITIGNORE).splitlines()
    return "\n".join([*lines, *(pattern for pattern in IGNORE_PATTERNS if pattern not in lines)]) + "\n"


def validate_output_model(directory: Path, overwrite: bool = False) -> None:
    """Raise before training if an adapter could not be saved to `directory`.

    Another model or an ONNX export is always an error. So is a user's file with the name of an adapter's file,
    unless `overwrite` is set.
    """
    _validate_directory_type(directory)
    if not overwrite:
        _validate_no_conflicts(directory, _list_conflicting_files(directory), ", or pass --overwrite")


def allow_overwrite(directory: Path) -> None:
    """Add the user's conflicting files to the manifest, so that the next save replaces them."""
    if user_files := _list_conflicting_files(directory):
        update_manifest(directory, user_files)


def _list_conflicting_files(directory: Path) -> list[str]:
    return list_unmanaged_files(directory, CORE_FILES | TOKENIZER_FILES)


def _validate_directory_type(directory: Path) -> None:
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory} is a file, and an adapter is saved to a directory.")
    if (directory / ONNX_CONFIG).exists():
        raise FileExistsError(
            f"{directory} holds an ONNX export ({ONNX_CONFIG}), which would be loaded instead of the adapter. "
            "Choose another directory."
        )
    validate_model_type(read_text(directory / CONFIG), str(directory))


def _validate_no_conflicts(directory: Path, user_files: list[str], alternative: str = "") -> None:
    if user_files:
        raise FileExistsError(
            f"{directory} holds {', '.join(user_files)}, which relit-hf did not write and the adapter would replace. "
            f"Choose another directory{alternative}."
        )


def validate_model_type(config_text: str, path_or_repo_id: str) -> None:
    """Raise if `config_text` belongs to another kind of model, whose files have the same names as an adapter's."""
    if (model_type := parse_model_type(config_text)) not in (None, "relit"):
        raise FileExistsError(
            f"{path_or_repo_id} holds a {model_type} model, which the adapter would overwrite. Choose another location."
        )
