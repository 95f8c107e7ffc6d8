"""The steps of `from_pretrained`: find the backbone, apply a joint LoRA, and check and load the adapter's weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..backbone.layers import unwrap_peft
from ..backbone.loading import HUB_OPTIONS, LOAD_OPTIONS, BackboneSource
from ..backbone.lora import apply_lora, copy_with_shared_weights, has_lora
from ..backbone.quantization import build_quantization_config
from ..configuration_relit import ReLITConfig
from ..hub.loading import load_adapter
from ..hub.saved_adapter import ADAPTER_PREFIX, WEIGHTS, SavedAdapter
from ..options import resolve_adapter_path, validate_names

# The Auto classes and `pipeline` add these. Trust in the adapter's code does not extend to the backbone's.
IGNORED_OPTIONS = {"_from_auto", "_from_pipeline", "_commit_hash", "adapter_kwargs", "code_revision", "gguf_file"}
IGNORED_OPTIONS |= {"low_cpu_mem_usage", "name_or_path", "trust_remote_code", "is_trainable", "weights_only"}

_backbone_overrides: ContextVar[dict[str, nn.Module]] = ContextVar("relit_backbone_overrides")


@contextmanager
def override_backbone(lm: nn.Module, adapter_directory: Path) -> Iterator[None]:
    """Load `adapter_directory` on `lm`, where another library calls `from_pretrained` and cannot pass `backbone`."""
    reset_token = _backbone_overrides.set({str(adapter_directory): lm})
    try:
        yield
    finally:
        _backbone_overrides.reset(reset_token)


def load_adapter_and_backbone(
    path_or_repo_id: str | Path,
    *,
    config: ReLITConfig | None = None,
    backbone: Any = None,
    backbone_kwargs: dict[str, Any] | None = None,
    revision: str | None = None,
    subfolder: str = "",
    **options: Any,
) -> tuple[SavedAdapter, nn.Module, BackboneSource | None]:
    """Return the adapter's files, its backbone and the backbone's source. `backbone` overrides the saved one."""
    if isinstance(backbone, nn.Module):
        _validate_no_load_options({**options, **(backbone_kwargs or {})})
    backbone = _backbone_overrides.get({}).get(str(path_or_repo_id), backbone)
    path_or_repo_id = resolve_adapter_path(path_or_repo_id)
    options = {key: value for key, value in options.items() if key not in IGNORED_OPTIONS and value is not None}
    hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
    saved = load_adapter(path_or_repo_id, config, revision, subfolder, hub_options)
    saved.config, options = ReLITConfig.from_dict(saved.config.to_dict(), **options, return_unused_kwargs=True)
    saved.config.name_or_path = str(path_or_repo_id)
    dtype = options.pop("torch_dtype", None) or options.get("dtype", "auto")
    options["dtype"] = saved.config.dtype if dtype == "auto" else dtype
    validate_names(options, (*HUB_OPTIONS, *LOAD_OPTIONS), "loading option")

    config, source = saved.config, _find_backbone(saved, backbone, {**options, **(backbone_kwargs or {})})
    if isinstance(backbone, nn.Module):
        _validate_loaded_backbone(backbone, dtype)
        # PEFT changes a model in place, and this one may serve other adapters.
        lm = copy_with_shared_weights(backbone) if config.joint_lora else backbone
    elif source is None:
        raise ValueError(
            "The adapter names no backbone. Pass the one it was made for: from_pretrained(..., backbone=)."
        )
    else:
        if config.backbone_name is None:
            config.backbone_name, config.backbone_revision = source.hub_reference
        _restore_quantization(source, config)
        lm = source.load(None if config.joint_lora else config.last_needed_layer)
    return saved, apply_lora(lm, saved.lora_config, saved.lora_weights) if config.joint_lora else lm, source


def _validate_no_load_options(options: Mapping[str, Any]) -> None:
    """`dtype` is the exception, as `_validate_loaded_backbone` compares it with the backbone's."""
    if name := next((name for name in LOAD_OPTIONS if name != "dtype" and options.get(name) is not None), None):
        raise ValueError(f"{name}={options[name]!r} applies to loading a backbone by name, and this one is loaded.")


def _validate_loaded_backbone(lm: nn.Module, dtype: Any) -> None:
    """A loaded backbone may serve other adapters, so it is used as it is."""
    if has_lora(lm):
        raise ValueError("Pass the backbone without a LoRA: a joint LoRA is loaded from the adapter's own files.")
    if dtype != "auto" and str(dtype).removeprefix("torch.") != str(lm.dtype).removeprefix("torch."):
        raise ValueError(f"dtype={dtype} does not apply to a loaded backbone, which is {lm.dtype}. Convert it first.")


def _find_backbone(saved: SavedAdapter, backbone: Any, options: dict[str, Any]) -> BackboneSource | None:
    config, revision = saved.config, options.pop("revision", None)
    if isinstance(backbone, str | Path):
        return BackboneSource.resolve(backbone, revision, options)
    if config.backbone_name is not None:
        return BackboneSource.from_hub(config.backbone_name, revision or config.backbone_revision, options)
    if saved.local_backbone is not None:
        return BackboneSource(saved.local_backbone, None, options)
    return None if backbone is None else BackboneSource.from_model(unwrap_peft(backbone))


def _restore_quantization(source: BackboneSource, config: ReLITConfig) -> None:
    """Add the saved quantization to the loading options, unless they or the backbone's checkpoint specify one."""
    if config.backbone_quantization is None or "quantization_config" in source.options:
        return
    if getattr(source.load_config(), "quantization_config", None) is None:
        source.options["quantization_config"] = build_quantization_config(config.backbone_quantization)


def load_weights(model: Any, weights: Mapping[str, Tensor], path_or_repo_id: str) -> None:
    """Validate and load `weights`. Those of a checkpoint include a joint LoRA, and override its own file."""
    if error_message := _find_weight_error(model.adapter, weights):
        raise ValueError(f"{WEIGHTS} in {path_or_repo_id} is damaged: {error_message}.")
    model.load_state_dict(weights, strict=False)


def get_adapter_weights(model: Any, state_dict: Mapping[str, Tensor] | None, with_lora: bool) -> dict[str, Tensor]:
    """Return the saved subset of the state dict. Raises if `load_weights` would reject it."""
    weights = {}
    for wrapped_name, tensor in (state_dict or model.state_dict()).items():
        name = _strip_wrapper_prefixes(wrapped_name)
        if name.startswith(ADAPTER_PREFIX) or (with_lora and "lora_" in name):
            weights[name] = tensor.float()
    if error_message := _find_weight_error(model.adapter, weights):
        raise ValueError(f"The adapter is not saved, as it could not be loaded again: {error_message}.")
    return weights


def _strip_wrapper_prefixes(name: str) -> str:
    """Remove the prefixes that `torch.compile` and `DistributedDataParallel` add to a state dict key."""
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _find_weight_error(adapter: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    expected = {
        _strip_wrapper_prefixes(name): tensor for name, tensor in adapter.state_dict(prefix=ADAPTER_PREFIX).items()
    }
    for name in sorted({*expected, *weights}):
        display_name = name.removeprefix(ADAPTER_PREFIX)
        if name not in weights:
            return f"{display_name} is missing"
        if name not in expected and "lora_" not in name:
            return f"{display_name} is not expected"
        if name in expected and weights[name].shape != expected[name].shape:
            actual_shape, expected_shape = list(weights[name].shape), list(expected[name].shape)
            return f"{display_name} has shape {actual_shape} where config.json needs {expected_shape}"
        if not weights[name].isfinite().all():
            return f"{display_name} contains NaN or infinite values"
    return None
