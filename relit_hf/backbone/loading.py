"""Identifying a backbone by Hub commit or local directory, and loading it from there."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionResolutionError
from huggingface_hub.utils import validate_repo_id
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from .decoder import Backbone
from .download import HUB_OPTIONS, ModelFiles, resolve_commit
from .fingerprint import has_matching_weights
from .layers import count_required_layers, skip_upper_layers

logger = logging.getLogger(__name__)

LOAD_OPTIONS = (
    "attn_implementation",
    "device_map",
    "dtype",
    "max_memory",
    "offload_folder",
    "quantization_config",
    "use_safetensors",
)

# Maps (repo_id, revision) to a commit hash. None outside `pin_backbone_commits`.
_pinned_commits: ContextVar[dict[tuple[str, str | None], str] | None] = ContextVar("pinned_commits", default=None)


@contextmanager
def pin_backbone_commits() -> Iterator[None]:
    """Resolve each backbone at most once, so that all models of a run use the same commit. Also a decorator."""
    token = _pinned_commits.set({})
    try:
        yield
    finally:
        _pinned_commits.reset(token)


def _resolve_backbone_commit(repo_id: str, revision: str | None, options: dict[str, Any]) -> str:
    if (commits := _pinned_commits.get()) is None:
        return resolve_commit(repo_id, revision, options)
    if (repo_id, revision) not in commits:
        commits[repo_id, revision] = resolve_commit(repo_id, revision, options)
    return commits[repo_id, revision]


@dataclass
class BackboneSource:
    """A Hub repository with its commit, or a local directory, and the options for `from_pretrained`."""

    name: str
    revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # may hold a token

    @classmethod
    def resolve(cls, name: str | Path, revision: str | None, options: dict[str, Any]) -> "BackboneSource":
        """Resolve a name that the user passed to an absolute directory or a Hub commit."""
        if Path(name).expanduser().is_dir():
            return cls(str(Path(name).expanduser().resolve()), None, options)
        try:
            return cls(str(name), _resolve_backbone_commit(str(name), revision, options), options)
        except Exception as error:  # the client's errors have no common base class
            cause = "it is not a valid name" if isinstance(error, HFValidationError) else str(error).strip()
            raise OSError(
                f"Cannot find the backbone {str(name)!r}. It is not a directory, and on the Hub: "
                f"{cause.splitlines()[0]}"
            ) from error

    @classmethod
    def from_hub(cls, name: str, revision: str | None, options: dict[str, Any]) -> "BackboneSource":
        """For a name from a saved config, which must not be a local path."""
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise ValueError(f"The adapter's backbone_name, {name!r}, is not a name on the Hub.") from error
        return cls(name, revision, options)

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> "BackboneSource | None":
        """The source of a loaded model. A model does not record its commit, so the cached ones are compared."""
        name = model.name_or_path
        if name and Path(name).is_dir():
            return cls.resolve(name, None, {})
        try:
            main_config_path = try_to_load_from_cache(name, CONFIG_NAME)
        except HFValidationError:
            return None
        snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
        for snapshot in sorted(snapshots, key=lambda path: str(path / CONFIG_NAME) != main_config_path):
            if has_matching_weights(snapshot, model):
                return cls(name, snapshot.name)
        logger.warning(
            "No cached commit of %s has this backbone's weights, so the adapter will load the newest. To pin one, "
            "wrap the backbone by name.",
            name,
        )
        return cls(name)

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    @property
    def hub_reference(self) -> tuple[str | None, str | None]:
        """The values of `backbone_name` and `backbone_revision`, which never hold a local path."""
        return (None, None) if self.is_local else (self.name, self.revision)

    @cached_property
    def _files(self) -> ModelFiles:
        commit = None if self.is_local else _resolve_backbone_commit(self.name, self.revision, self.options)
        return ModelFiles(self.name, commit, options=self.options)

    def _get_hub_options(self) -> dict[str, Any]:
        options = {name: self.options[name] for name in HUB_OPTIONS if name in self.options}
        trust_remote_code = self.options.get("trust_remote_code", False)
        return {**options, "revision": self._files.commit, "trust_remote_code": trust_remote_code}

    @contextmanager
    def _annotate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RevisionResolutionError) as error:
            commit = f" at commit {self.revision}" if self.revision else ""
            raise OSError(f"Cannot load the backbone {self.name}{commit}: {error}") from error

    def load_config(self) -> PreTrainedConfig:
        if self.is_local and not (Path(self.name) / CONFIG_NAME).is_file():
            raise FileNotFoundError(f"The backbone's directory {self.name} has no config.json.")
        with self._annotate_errors():
            config = AutoConfig.from_pretrained(self.name, **self._get_hub_options())
        if config.model_type == "relit":
            raise ValueError(f"{self.name} is a ReLIT adapter, not a backbone. Load it with AutoModel.from_pretrained.")
        return config

    def matches_model(self, model: PreTrainedModel) -> bool:
        """False if `model` was resized or came from a subfolder. The fingerprint detects other changes on loading."""
        try:
            stored_config = self.load_config().get_text_config(decoder=True)
        except OSError:
            return not self.is_local  # a private repository's token is not known here
        except ValueError:
            return True  # it needs trust_remote_code
        loaded_config = model.config.get_text_config(decoder=True)
        return all(
            getattr(stored_config, name, None) == getattr(loaded_config, name, None)
            for name in ("vocab_size", "hidden_size")
        )

    def load_tokenizer(self) -> Any:
        """Load the tokenizer, or return None if the backbone has none. A network error is raised."""
        try:
            self._files.download_tokenizer()
        except RepositoryNotFoundError:
            # Use the cached files: a loaded model does not record the token that it was downloaded with.
            if self.revision is None:
                return None
        except RevisionResolutionError:
            if not is_offline_mode():
                raise
            return None
        try:
            tokenizer = self._files.load_tokenizer(self.options.get("trust_remote_code", False))
        except (OSError, ValueError, TypeError, ImportError):
            return None
        # Without files, Transformers may build a tokenizer that holds only its special tokens.
        return _enable_left_padding(tokenizer) if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None

    def load(self, last_feature_layer: int | None = None) -> PreTrainedModel:
        """Load the model. With `last_feature_layer`, the layers above that feature layer are not loaded."""
        config = self.load_config()
        options = {"use_safetensors": True, **self.options, **self._get_hub_options()}  # no pickle by default
        if options.get("dtype") is None:
            # Half precision is many times slower on CPUs without instructions for it.
            options["dtype"] = "auto" if torch.cuda.is_available() else torch.float32
        weight_filenames = [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        if not options["use_safetensors"]:
            weight_filenames = [WEIGHTS_NAME, WEIGHTS_INDEX_NAME]
        layer_filter = (
            nullcontext()
            if last_feature_layer is None
            else skip_upper_layers(config, count_required_layers(config, last_feature_layer))
        )
        try:
            with _suppress_load_report(), layer_filter, self._annotate_errors():
                self._files.download_files([GENERATION_CONFIG_NAME], weight_filenames)
                model, loading_info = AutoModelForCausalLM.from_pretrained(
                    self.name, output_loading_info=True, **options
                )
            if last_feature_layer is not None:
                Backbone(model, [last_feature_layer], needs_head_input=False).remove_hooks()
        except (AttributeError, ValueError):
            if last_feature_layer is None:
                raise
            return self.load()  # this architecture cannot be built with empty layers
        if missing_keys := loading_info["missing_keys"]:
            raise ValueError(f"The backbone {self.name} lacks weights, such as {min(missing_keys)}.")
        return model


def _enable_left_padding(tokenizer: Any) -> Any:
    """Configure `tokenizer` for batched generation."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
    return tokenizer


@contextmanager
def _suppress_load_report() -> Iterator[None]:
    """Transformers would report the weights of skipped layers as unexpected."""

    def filter_record(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    transformers_logger = logging.getLogger("transformers.modeling_utils")
    transformers_logger.addFilter(filter_record)
    try:
        yield
    finally:
        transformers_logger.removeFilter(filter_record)
