"""A joint LoRA: a PEFT LoRA on the backbone that trains together with the adapter."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from .layers import get_execution_device
from .thread_local import ThreadLocalVariable


def has_lora(lm: Any) -> bool:
    """Whether `lm` is a PEFT model. Raises if it is one that cannot be saved with the adapter."""
    configs = list(getattr(lm, "peft_config", {}).values())
    if isinstance(lm, PreTrainedModel):
        if configs and any("lora_" in name for name, _ in lm.named_parameters()):
            raise ValueError("This backbone holds LoRA layers. Pass the PeftModel that get_peft_model returns instead.")
        return False
    if not configs:
        raise TypeError(f"The backbone must be a name, a Transformers model or a PeftModel, not a {type(lm).__name__}.")
    if len(configs) > 1:
        raise ValueError(f"The backbone has {len(configs)} PEFT adapters, and only one can be saved with ReLIT's.")
    _validate_lora_config(configs[0])
    if names := _list_offloaded_parameters(lm):
        raise ValueError(
            f"The LoRA parameter {names[0]} is offloaded, so it cannot be trained or saved. Apply the LoRA only to "
            "layers that device_map keeps in memory."
        )
    return True


def _list_offloaded_parameters(lm: nn.Module) -> list[str]:
    return [name for name, parameter in lm.named_parameters() if "lora_" in name and parameter.is_meta]


def _validate_lora_config(config: Any) -> None:
    if config.peft_type != "LORA":
        raise ValueError(f"Only LoRA trains jointly with ReLIT, not {config.peft_type.value}.")
    # These change weights that are not saved or that the fingerprint covers, or make PEFT import a named module.
    for name in ("modules_to_save", "trainable_token_indices", "layer_replication", "megatron_config"):
        if getattr(config, name, None):
            raise ValueError(f"A joint LoRA cannot use {name}.")
    if config.bias != "none" or config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            "A joint LoRA must not change the backbone's weights: it needs bias='none' and init_lora_weights=True, "
            f"False or 'gaussian', not bias={config.bias!r} and init_lora_weights={config.init_lora_weights!r}."
        )


def copy_with_shared_weights(lm: Any) -> Any:
    """Copy the module tree of `lm`, but not its parameters."""
    return copy.deepcopy(lm, {id(parameter): parameter for parameter in lm.parameters()})


def get_backbone_without_lora(lm: Any) -> PreTrainedModel:
    """Return `lm` or, for a PEFT model, a copy without the LoRA layers that shares its weights."""
    return lm if isinstance(lm, PreTrainedModel) else copy_with_shared_weights(lm).unload()


def set_lora_enabled(lm: Any, is_enabled: bool) -> None:
    """Enable or bypass any LoRA in all threads. PEFT's methods also set `requires_grad`, which is restored."""
    if isinstance(lm, PreTrainedModel):
        return
    gradient_flags = {parameter: parameter.requires_grad for parameter in lm.parameters()}
    (lm.enable_adapter_layers if is_enabled else lm.disable_adapter_layers)()
    for parameter, requires_grad in gradient_flags.items():
        parameter.requires_grad_(requires_grad)


def extract_lora(lm: Any, backbone_name: str | None) -> tuple[Any, dict[str, Tensor]]:
    """Return the LoRA's config and weights, as PEFT saves them."""
    from peft import get_peft_model_state_dict

    config = copy.deepcopy(lm.peft_config[lm.active_adapter])
    config.base_model_name_or_path = backbone_name  # never a local path
    return config, get_peft_model_state_dict(lm, adapter_name=lm.active_adapter, save_embedding_layers=False)


def apply_lora(lm: PreTrainedModel, config: Any, weights: dict[str, Tensor]) -> nn.Module:
    """Inject a saved LoRA into `lm` in place, and return the PEFT model."""
    from peft import get_peft_model, set_peft_model_state_dict

    _validate_lora_config(config)
    config.inference_mode, config.base_model_name_or_path = False, None
    if (config.use_dora or config.target_parameters) and any(parameter.is_meta for parameter in lm.parameters()):
        raise ValueError(
            "A joint LoRA with use_dora or target_parameters reads the backbone's weights directly, so device_map "
            "must not offload any layer."
        )
    peft_model = get_peft_model(lm, config)
    _allocate_offloaded_parameters(peft_model)
    result = set_peft_model_state_dict(peft_model, weights)
    if mismatched_keys := [*result.unexpected_keys, *(key for key in result.missing_keys if "lora_" in key)]:
        raise ValueError(f"The adapter's LoRA is damaged: its weights do not match its config at {mismatched_keys[0]}.")
    return peft_model


def _allocate_offloaded_parameters(peft_model: nn.Module) -> None:
    """PEFT creates the LoRA of an offloaded layer on the meta device, where loading weights has no effect."""
    for name in _list_offloaded_parameters(peft_model):
        layer_name, module_name = name.split(".lora_")[0], name.rpartition(".")[0]
        device = get_execution_device(peft_model.get_submodule(f"{layer_name}.base_layer"))
        peft_model.get_submodule(module_name).to_empty(device=device, recurse=False)


_bypassed_layers: ThreadLocalVariable[frozenset[nn.Module]] = ThreadLocalVariable(frozenset())


@contextmanager
def disable_lora(lm: nn.Module) -> Iterator[None]:
    """Bypass any LoRA in this thread. PEFT's own `disable_adapter` would do so for all threads."""
    layers = frozenset(module for module in lm.modules() if hasattr(module, "lora_A"))
    if any(layer.merged for layer in layers):
        raise ValueError("The LoRA is merged into the backbone's weights. Call unmerge_adapter() on it first.")

    def bypass_lora(layer: Any, inputs: tuple, _output: Tensor) -> Tensor | None:
        return layer.base_layer(*inputs) if layer in _bypassed_layers.get() else None

    handles = [layer.register_forward_hook(bypass_lora, prepend=True) for layer in layers]
    token = _bypassed_layers.set(_bypassed_layers.get() | layers)
    try:
        yield
    finally:
        _bypassed_layers.reset(token)
        for handle in handles:
            handle.remove()
