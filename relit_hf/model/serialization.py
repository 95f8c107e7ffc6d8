"""Saving, loading and pushing a ReLIT model."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..backbone.fingerprint import compute_fingerprint, find_fingerprint_difference
from ..backbone.loading import BackboneSource
from ..backbone.lora import extract_lora, has_lora
from ..backbone.quantization import get_quantization_record
from ..hub.pushing import push_adapter
from ..hub.saved_adapter import TASKS, SavedAdapter
from ..hub.saving import prepare_output_directory, save_adapter
from ..options import validate_names
from .loading import get_adapter_weights, load_adapter_and_backbone, load_weights

PUSH_OPTIONS = ("commit_message", "commit_description", "private", "token", "revision", "create_pr", "tags")


class SerializationMixin:
    """Overrides the methods of `PreTrainedModel` that read and write files, so that they leave out the backbone."""

    saved_dtype: torch.dtype | None = None  # the backbone's dtype after loading; by default its current dtype

    @classmethod
    def from_pretrained(
        cls: Any,
        pretrained_model_name_or_path: Any,
        output_loading_info: bool = False,
        adapter_name: str | None = None,
        **options: Any,
    ) -> Any:
        """Load an adapter and its backbone, at the commit, dtype and quantization that it was saved with.

        Args:
            pretrained_model_name_or_path: A directory, a Hub repository, or `"logic"` for the pretrained adapter.
            output_loading_info: Whether to also return Transformers' report of mismatched keys. It is always
                empty, because a mismatch raises.
            adapter_name: The name for `set_adapter`. The default is `"default"`.
            **options: `revision` and `subfolder` of the adapter; Hub options such as `token`; loading options of
                the backbone such as `dtype`; `backbone`, a loaded model or a name to use instead of the saved one;
                `backbone_kwargs`, passed to the backbone only; and adjustable config fields such as
                `thinking_steps`.

        Returns:
            The model in evaluation mode, or `(model, loading_info)` with `output_loading_info`.
        """
        saved, lm, source = load_adapter_and_backbone(pretrained_model_name_or_path, **options)
        model = cls(saved.config, lm, saved.tokenizer or (source and source.load_tokenizer()), source)
        model.validate_backbone(lm)
        load_weights(model, saved.weights, str(pretrained_model_name_or_path))
        if saved.generation_config is not None:
            model.generation_config = saved.generation_config
        if adapter_name is not None:
            model._rename_only_adapter(adapter_name)
        loading_info: dict[str, list[str]] = {key: [] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")}
        return (model, loading_info) if output_loading_info else model

    def build_saved_adapter(
        self: Any, state_dict: dict[str, Tensor] | None = None, for_checkpoint: bool = False
    ) -> SavedAdapter:
        """Collect the contents of the files. Raises if loading would reject them, before any file is replaced."""
        lm, config = self.model.backbone.lm, copy.copy(self.config)
        self.validate_backbone(lm)
        config.validate_settings()
        for name, value in self._built_with.items():
            if getattr(config, name) != value:
                raise ValueError(
                    f"The weights were built with {name}={value!r}, but config.{name} is {getattr(config, name)!r}."
                )
        config.dtype, config.joint_lora = self.saved_dtype or self.model.backbone.model.dtype, has_lora(lm)
        config.backbone_quantization = get_quantization_record(self.model.backbone.model)
        # Trainer restores a checkpoint from the main file alone, so that must hold the LoRA too.
        weights = get_adapter_weights(self, state_dict, with_lora=for_checkpoint)
        generation_config = self.generation_config if self.can_generate() else None
        saved = SavedAdapter(config, weights, generation_config, self.tokenizer, tags=self.model_tags or [])
        saved.architecture = next(base.__name__ for base in type(self).__mro__ if base.__name__ in TASKS)
        if config.joint_lora:
            saved.lora_config, saved.lora_weights = extract_lora(lm, config.backbone_name)
        if self.source is not None and self.source.is_local:
            saved.local_backbone = self.source.name
        return saved

    def save_pretrained(
        self: Any,
        save_directory: str | Path,
        is_main_process: bool = True,
        state_dict: dict[str, Any] | None = None,
        push_to_hub: bool = False,
        **options: Any,
    ) -> None:
        """Save the adapter, its tokenizer and a model card. An existing adapter is replaced atomically.

        Args:
            save_directory: The target directory, which is created if needed.
            is_main_process: Whether this process writes. In distributed training, exactly one should.
            state_dict: The weights to save instead of the model's.
            push_to_hub: Whether to also upload the adapter, to `repo_id` or else under the directory's name.
            **options: `repo_id` and the arguments of `push_to_hub`.

        Raises:
            FileExistsError: If the directory holds another model, an ONNX export, or a file that the adapter would
                replace and that relit-hf did not write.
        """
        # An adapter is always one safetensors file, so the last three options have no effect.
        allowed_names = (*PUSH_OPTIONS, "repo_id", "max_shard_size", "safe_serialization", "save_function")
        validate_names(options, allowed_names, "save option")
        if not is_main_process:
            return
        directory = Path(save_directory)
        is_checkpoint = bool(re.fullmatch(r"checkpoint-\d+", directory.name))  # as Trainer names them
        save_adapter(self.build_saved_adapter(state_dict, is_checkpoint), directory)
        if is_checkpoint:
            prepare_output_directory(directory)
        if push_to_hub:
            push_options = {name: options[name] for name in PUSH_OPTIONS if name in options}
            self.push_to_hub(options.get("repo_id", directory.name), **push_options)

    def push_to_hub(
        self: Any, repo_id: str, *, tags: list[str] | None = None, max_shard_size: Any = None, **options: Any
    ) -> Any:
        """Upload the adapter, its tokenizer and a model card in one commit.

        Args:
            repo_id: The target repository, which is created if needed.
            tags: Tags to add to the model card.
            max_shard_size: Has no effect, because an adapter is always one file.
            **options: `commit_message`, `commit_description`, `private`, `token`, `revision` and `create_pr`, as
                in Transformers.

        Returns:
            The `CommitInfo` of the upload.
        """
        validate_names(options, PUSH_OPTIONS, "push option")
        return push_adapter(self.build_saved_adapter(), repo_id, card_fields={"tags": tags}, **options)

    def compute_fingerprint(self: Any, lm: nn.Module) -> list[str]:
        return compute_fingerprint(lm, self.config.last_needed_layer)

    def validate_backbone(self: Any, lm: nn.Module) -> None:
        """Raise unless `lm` has the weights that the adapter was made for."""
        if not self.config.backbone_fingerprint:
            raise ValueError("The adapter's config is damaged: it has no backbone_fingerprint.")
        if module_name := find_fingerprint_difference(self.config.backbone_fingerprint, self.compute_fingerprint(lm)):
            raise ValueError(
                f"This is not the backbone that the adapter was made for: it differs in {module_name}. If the "
                "backbone was changed, as by merging a LoRA, save it, load it from there and wrap or pass that one."
            )

    def name_backbone(self: Any, name: str, revision: str | None = None, **options: Any) -> None:
        """Point the adapter at another copy of its backbone, such as one on the Hub.

        Args:
            name: A Hub repository or a directory.
            revision: The branch, tag or commit of the repository.
            **options: Options for loading the backbone, such as `token`.

        Raises:
            ValueError: If its weights do not match `config.backbone_fingerprint`.
        """
        source = BackboneSource.resolve(name, revision, {**(self.source.options if self.source else {}), **options})
        self.validate_backbone(source.load(self.config.last_needed_layer))
        self.source, self.config.name_or_path = source, source.name
        self.config.backbone_name, self.config.backbone_revision = source.hub_reference
