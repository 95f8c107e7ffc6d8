"""Reading an adapter from a directory or from the Hub. No file is executed or unpickled."""

from pathlib import Path
from typing import Any

from huggingface_hub.errors import RevisionResolutionError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import GenerationConfig

from ..backbone.download import ModelFiles, resolve_commit
from ..configuration_relit import ReLITConfig
from .atomic_write import find_complete_directory
from .saved_adapter import (
    CONFIG,
    DEFAULT_ARCHITECTURE,
    GENERATION_CONFIG,
    LOCAL_BACKBONE,
    LORA_CONFIG,
    LORA_WEIGHTS,
    PEFT_CONFIG,
    WEIGHTS,
    SavedAdapter,
)
from .text_files import read_text


def load_adapter(
    path_or_repo_id: str | Path,
    config: ReLITConfig | None,
    revision: str | None,
    subfolder: str,
    hub_options: dict[str, Any],
) -> SavedAdapter:
    """Read an adapter's files. `config` is its config if the Auto classes have read that already."""
    if not Path(path_or_repo_id).is_dir():
        return _read_files(_resolve_repository(str(path_or_repo_id), revision, subfolder, hub_options), config)
    requested_directory = Path(path_or_repo_id, subfolder)
    directory = find_complete_directory(requested_directory)
    if not (directory / CONFIG).is_file():
        if (directory / PEFT_CONFIG).is_file():
            raise ValueError(
                f"{directory} holds a PEFT adapter. Load it with PEFT, and wrap that with get_relit_model."
            )
        raise FileNotFoundError(f"{requested_directory} holds no adapter: it has no {CONFIG}.")
    saved = _read_files(ModelFiles(str(directory)), config if directory == requested_directory else None)
    saved.local_backbone = read_text(directory / LOCAL_BACKBONE) or None
    return saved


def _resolve_repository(repo_id: str, revision: str | None, subfolder: str, hub_options: dict[str, Any]) -> ModelFiles:
    if repo_id.count("/") != 1 or repo_id.startswith((".", "/", "~")):
        raise FileNotFoundError(
            f"There is no adapter at {repo_id}: it is neither a directory nor a name like owner/name."
        )
    try:
        return ModelFiles(repo_id, resolve_commit(repo_id, revision, hub_options), subfolder, hub_options)
    except (OSError, RevisionResolutionError) as error:
        cause = str(error).strip().splitlines()[0]
        raise OSError(f"Cannot find the adapter {repo_id!r}. It is not a directory, and on the Hub: {cause}") from error


def _read_files(files: ModelFiles, config: ReLITConfig | None) -> SavedAdapter:
    config = config or ReLITConfig.from_pretrained(_require_file(files, CONFIG).parent)
    # Before the weights: offline, an uncached file counts as missing, so cached weights must imply a cached tokenizer.
    if has_tokenizer := files.find_file("tokenizer_config.json") is not None:
        files.download_tokenizer()
    saved = SavedAdapter(config, _read_weights(_require_file(files, WEIGHTS)))
    if has_tokenizer:
        saved.tokenizer = _load_tokenizer(files)
    if DEFAULT_ARCHITECTURE in (config.architectures or [DEFAULT_ARCHITECTURE]):
        saved.generation_config = GenerationConfig.from_pretrained(_require_file(files, GENERATION_CONFIG).parent)
    if config.joint_lora:
        from peft import PeftConfig

        saved.lora_config = PeftConfig.from_pretrained(str(_require_file(files, LORA_CONFIG).parent))
        saved.lora_weights = _read_weights(_require_file(files, LORA_WEIGHTS))
    return saved


def _require_file(files: ModelFiles, filename: str) -> Path:
    if (path := files.find_file(filename)) is None:
        problem = "cannot be loaded offline from the cache" if files.is_offline else "is damaged"
        raise FileNotFoundError(f"The adapter at {files.path_or_repo_id} {problem}: it has no {filename}.")
    return path


def _load_tokenizer(files: ModelFiles) -> Any:
    try:
        return files.load_tokenizer()
    except Exception as error:  # the tokenizers library raises the base class
        raise ValueError(
            f"The tokenizer in {files.path_or_repo_id} is damaged or needs custom code: {error}"
        ) from error


def _read_weights(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
