"""Several named adapters on one backbone, with the interface of Transformers' `PeftAdapterMixin`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor, nn

from ..backbone.lora import disable_lora, get_backbone_without_lora, set_lora_enabled
from ..configuration_relit import ReLITConfig
from .base_model import ReLITModel, disabled_adapters
from .initialization import copy_config_for_new_adapter, create_untrained_model
from .loading import get_adapter_weights

DEFAULT_ADAPTER_NAME = "default"
# The attributes of a model that `set_adapter` swaps.
ADAPTER_ATTRIBUTES = (
    "model",
    "config",
    "generation_config",
    "model_tags",
    "name_or_path",
    "saved_dtype",
    "source",
    "_built_with",
    "_keys_to_ignore_on_save",
)


def _get_adapter_attributes(model: Any) -> dict[str, Any]:
    return {name: getattr(model, name) for name in ADAPTER_ATTRIBUTES}


class MultiAdapterMixin:
    """Only the active adapter is a submodule, so `parameters`, `state_dict`, training and saving see no other."""

    _active_name: str | None = DEFAULT_ADAPTER_NAME  # None once every adapter is deleted
    _has_adapter = True  # compiled code reads this, as it would compile again for each `_active_name`
    _is_enabled = True

    @cached_property
    def _adapters(self) -> dict[str, dict[str, Any]]:
        """The attributes of each adapter. The active adapter's entry is empty, as the model holds them."""
        return {DEFAULT_ADAPTER_NAME: {}}

    @cached_property
    def _model_classes(self) -> dict[bool, type]:
        """The model's class, by whether the active adapter has a class head."""
        return {}

    @property
    def adapter_names(self) -> list[str]:
        """The names of all loaded adapters. The first adapter of a model is named `"default"`."""
        return list(self._adapters)

    @property
    def active_adapter(self) -> str | None:
        """The name of the active adapter, or None if all were deleted."""
        return self._active_name

    def active_adapters(self) -> list[str]:
        """List the active adapters.

        Returns:
            A list with one name.
        """
        if self._active_name is None:
            raise ValueError("No adapter is loaded. Call load_adapter or add_adapter first.")
        return [self._active_name]

    def load_adapter(
        self: Any,
        peft_model_id: str | Path | None = None,
        adapter_name: str | None = None,
        *,
        is_trainable: bool = False,
        hotswap: bool | str = False,
        adapter_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Load another adapter of this backbone. Activate it with `set_adapter`.

        Args:
            peft_model_id: A ReLIT adapter's directory or Hub repository, or `"logic"` for the pretrained adapter.
            adapter_name: The name for `set_adapter`. The default is `"default"`.
            is_trainable: Whether its weights require gradients. If False, the model is put in evaluation mode.
            hotswap: If True, replace the loaded adapter `adapter_name`.
            adapter_kwargs: The same as `options`.
            **options: Hub options such as `revision`, `subfolder` and `token`, and adjustable config fields.

        Raises:
            ValueError: If `adapter_name` is in use, or the adapter was made for another backbone.
        """
        if peft_model_id is None or options.keys() & {"peft_config", "adapter_state_dict"}:
            raise ValueError(
                "load_adapter takes a saved adapter as peft_model_id, and no peft_config or adapter_state_dict. For "
                "weights in memory, call add_adapter, set_adapter and load_state_dict(weights, strict=False)."
            )
        adapter_name = adapter_name or DEFAULT_ADAPTER_NAME
        if hotswap is True:
            self._validate_adapter_names([adapter_name])
        else:
            self._validate_unused_name(adapter_name)
        lm, options = get_backbone_without_lora(self.backbone), {**(adapter_kwargs or {}), **options}
        loaded_model = self._get_loader_class().from_pretrained(peft_model_id, backbone=lm, **options)
        if not is_trainable:
            loaded_model.requires_grad_(False)
            self.eval()
        self._register_adapter(adapter_name, loaded_model)

    def add_adapter(self: Any, adapter_config: ReLITConfig, adapter_name: str | None = None) -> None:
        """Add an untrained adapter. Activate it with `set_adapter`.

        Args:
            adapter_config: Its config.
            adapter_name: The name for `set_adapter`. The default is `"default"`.
        """
        if not isinstance(adapter_config, ReLITConfig):
            raise TypeError(
                f"adapter_config must be a ReLITConfig, not a {type(adapter_config).__name__}. To train a LoRA too, "
                "use get_relit_model(get_peft_model(backbone, lora_config))."
            )
        adapter_name = adapter_name or DEFAULT_ADAPTER_NAME
        self._validate_unused_name(adapter_name)
        config, lm = copy_config_for_new_adapter(adapter_config), get_backbone_without_lora(self.backbone)
        tokenizer = copy.deepcopy(self.tokenizer)
        new_model = create_untrained_model(self._get_loader_class(), config, lm, tokenizer, self.source)
        self._register_adapter(adapter_name, new_model)

    def set_adapter(self: Any, adapter_name: str | list[str]) -> None:
        """Activate an adapter, with its config, tokenizer and generation config. This affects all threads.

        Args:
            adapter_name: A name from `adapter_names`, or a list with one such name.
        """
        names = [adapter_name] if isinstance(adapter_name, str) else adapter_name
        if len(names) != 1:
            raise ValueError(f"ReLIT adapters cannot be combined, so set_adapter takes one name, not {names!r}.")
        self._validate_adapter_names(names)
        if self._active_name is not None:
            self._adapters[self._active_name] = _get_adapter_attributes(self)
        self._activate_adapter(names[0])

    def delete_adapter(self: Any, adapter_names: str | list[str]) -> None:
        """Delete adapters. If the active one is among them, the first remaining adapter becomes active.

        Args:
            adapter_names: One name or a list of names. Without any adapter, the model behaves as its backbone.
        """
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
        self._validate_adapter_names(names)
        for name in set(names):
            del self._adapters[name]  # a `Backbone` removes its hooks when it is garbage-collected
        if not self._adapters:
            self._active_name, self._has_adapter = None, False
            set_lora_enabled(self.backbone, False)
        elif self._active_name in names:
            self._activate_adapter(self.adapter_names[0])

    def get_adapter_state_dict(
        self: Any, adapter_name: str | None = None, state_dict: dict[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Get the weights of an adapter, including those of its joint LoRA.

        Args:
            adapter_name: The default is the active adapter.
            state_dict: A state dict of the model with that adapter active, to select from instead of its weights.

        Returns:
            The weights, under the keys that they have in `state_dict()` while the adapter is active.
        """
        adapter_name = adapter_name or self.active_adapters()[0]
        self._validate_adapter_names([adapter_name])
        base_model = self.model if adapter_name == self._active_name else self._adapters[adapter_name]["model"]
        return get_adapter_weights(base_model, state_dict or base_model.state_dict(prefix="model."), with_lora=True)

    # Running the backbone alone

    @property
    def adapter_enabled(self: Any) -> bool:
        """Whether calls in this thread use an adapter."""
        return self._is_enabled and self._has_adapter and self.model not in disabled_adapters.get()

    @property
    def base_model(self: Any) -> nn.Module:
        """The model without its head."""
        return self.model if self.adapter_enabled else self.model.backbone.model.base_model

    def disable_adapters(self: Any) -> None:
        """Behave as the backbone, without any joint LoRA, in all threads until `enable_adapters` is called."""
        set_lora_enabled(self.backbone, False)
        self._is_enabled = False

    def enable_adapters(self: Any) -> None:
        """Undo `disable_adapters`."""
        self.active_adapters()  # raises if there is none
        set_lora_enabled(self.model.backbone.lm, True)
        self._is_enabled = True

    @contextmanager
    def disable_adapter(self: Any) -> Iterator[None]:
        """A context manager in which the model behaves as its backbone. Other threads are not affected."""
        self._load_whole_backbone()
        base_models = self._get_base_models()  # all of them, as `set_adapter` may be called in the context
        with ExitStack() as stack:
            for lm in {base_model.backbone.lm for base_model in base_models}:
                stack.enter_context(disable_lora(lm))
            stack.callback(disabled_adapters.reset, disabled_adapters.set(disabled_adapters.get() | base_models))
            yield

    # Unsupported methods of Transformers and PEFT

    def enable_peft_hotswap(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: it pads the ranks of LoRAs."""
        raise NotImplementedError("ReLIT needs no preparation: call load_adapter(path, adapter_name, hotswap=True).")

    def merge_and_unload(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: a ReLIT adapter is not a linear update of the backbone's weights."""
        raise NotImplementedError(
            "A ReLIT adapter is not a linear update of weights, so it cannot be merged into the backbone or with "
            "another adapter. Use save_pretrained to save it, export_adapter for a standalone model, set_adapter to "
            "switch adapters, or unload to get the backbone."
        )

    merge_adapter = unmerge_adapter = add_weighted_adapter = merge_and_unload

    # Bookkeeping

    def build_saved_adapter(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.active_adapters()  # raises if there is none
        return super().build_saved_adapter(*args, **kwargs)  # type: ignore[misc]

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to` and the other conversions include the inactive adapters."""
        for name, attributes in self._adapters.items():
            if recurse and name != self._active_name:
                attributes["model"]._apply(fn)
        return super()._apply(fn, recurse)  # type: ignore[misc]

    def _rename_only_adapter(self, adapter_name: str) -> None:
        self._adapters, self._active_name = {adapter_name: {}}, adapter_name

    def _get_base_models(self: Any) -> set[ReLITModel]:
        return {self.model, *(attributes["model"] for attributes in self._adapters.values() if attributes)}

    def _register_adapter(self: Any, adapter_name: str, model: Any) -> None:
        # Adapters that share a `Backbone` share its hooks, so a compiled graph serves all that have the same shapes.
        backbones, new_backbone = (base_model.backbone for base_model in self._get_base_models()), model.model.backbone
        if shared_backbone := next(filter(new_backbone.is_equivalent, backbones), None):
            new_backbone.remove_hooks()
            model.model.backbone = shared_backbone
        self._model_classes.setdefault(model.config.readout_spec.has_class_head, type(model))
        self._adapters[adapter_name] = _get_adapter_attributes(model)
        if self._active_name in (None, adapter_name):
            self._activate_adapter(adapter_name)

    def _activate_adapter(self: Any, adapter_name: str) -> None:
        self._switch_class(self._adapters[adapter_name]["config"].readout_spec.has_class_head)
        for name, value in self._adapters[adapter_name].items():
            setattr(self, name, value)
        self._adapters[adapter_name], self._active_name, self._has_adapter = {}, adapter_name, True
        set_lora_enabled(self.model.backbone.lm, self._is_enabled)
        self.train(self.training)

    def _switch_class(self: Any, has_class_head: bool) -> None:
        """A classifier and a generative adapter have the same attributes, but not the same `forward` or `generate`."""
        if has_class_head == self.config.readout_spec.has_class_head:
            return
        self._model_classes[not has_class_head] = type(self)
        self.__class__ = self._model_classes[has_class_head]
        for name in ("forward", "_original_forward"):  # Accelerate sets these, and they call the previous class
            vars(self).pop(name, None)

    def _validate_adapter_names(self, names: list[str]) -> None:
        if unknown_names := [name for name in names if name not in self._adapters]:
            raise ValueError(f"No adapter is named {unknown_names[0]!r}. The loaded adapters are {self.adapter_names}.")

    def _validate_unused_name(self, adapter_name: str) -> None:
        if adapter_name in self._adapters:
            raise ValueError(
                f"An adapter named {adapter_name!r} already exists. Pass another adapter_name, or replace it with "
                "load_adapter(..., hotswap=True)."
            )
