"""A small sample of weights that identifies a backbone. It is invariant to dtype, but not to merging a LoRA."""

from pathlib import Path

import numpy as np
from safetensors import safe_open
from torch import Tensor, nn

from .layers import count_required_layers, find_decoder_layers, unwrap_peft

SAMPLE_COUNT = 8
RELATIVE_TOLERANCE = 2.0**-7  # twice the largest rounding error of bfloat16
ABSOLUTE_TOLERANCE = 2e-7  # for values that underflow in float16


def compute_fingerprint(lm: nn.Module, last_feature_layer: int | None) -> list[str]:
    """Return a hex string for the embeddings, the head, and each layer that runs (by default all)."""
    model = unwrap_peft(lm)
    layers = find_decoder_layers(model)
    required_layers = (
        layers if last_feature_layer is None else layers[: count_required_layers(model.config, last_feature_layer)]
    )
    modules = (model.get_input_embeddings(), model.get_output_embeddings(), *required_layers)
    return [_sample_module(module) for module in modules]


def _get_base_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that `module` has without a LoRA, under their original names."""
    return {
        name.replace("base_layer.", ""): weight for name, weight in module.named_parameters() if "lora_" not in name
    }


def _is_readable(weight: nn.Parameter) -> bool:
    """False for quantized and offloaded weights."""
    is_unquantized = type(weight) is nn.Parameter and weight.is_floating_point() and weight.dtype.itemsize > 1
    return is_unquantized and weight.numel() > 0 and not weight.is_meta


def _sample_tensor(weight: Tensor) -> np.ndarray:
    """Return `SAMPLE_COUNT` float16 values at the indices of a golden-ratio sequence."""
    indices = (np.arange(1, SAMPLE_COUNT + 1) * 0.6180339887 % 1 * weight.numel()).astype(np.int64)
    return weight.detach().flatten()[indices.tolist()].half().cpu().numpy()


def _sample_module(module: nn.Module) -> str:
    samples = [
        _sample_tensor(weight) if _is_readable(weight) else np.full(SAMPLE_COUNT, np.nan)
        for _, weight in sorted(_get_base_parameters(module).items())
    ]
    return np.array(samples, dtype="<f2").tobytes().hex()


def _exceeds_tolerance(expected: np.ndarray, actual: np.ndarray) -> bool:
    """NaN, which marks an unreadable weight, matches any value."""
    if expected.shape != actual.shape:
        return True
    expected, actual = expected.astype(np.float32), actual.astype(np.float32)
    return bool((np.abs(expected - actual) > RELATIVE_TOLERANCE * np.abs(expected) + ABSOLUTE_TOLERANCE).any())


def find_fingerprint_difference(expected: list[str], actual: list[str]) -> str | None:
    """Describe the first module in which two fingerprints differ, or return None if they match."""
    if len(expected) != len(actual):
        return "the number of layers"
    module_names = ["the embeddings", "the head", *(f"layer {index}" for index in range(1, len(expected) - 1))]
    for module_name, *hex_strings in zip(module_names, expected, actual, strict=True):
        if _exceeds_tolerance(*(np.frombuffer(bytes.fromhex(text), dtype="<f2") for text in hex_strings)):
            return module_name
    return None


def has_matching_weights(directory: Path, model: nn.Module) -> bool:
    """Whether the safetensors files in `directory` hold the weights of `model`. Reads one row of each tensor."""
    prefix, compared_count = f"{model.base_model_prefix}.", 0
    parameters = _get_base_parameters(model).items()
    weights = {name.removeprefix(prefix): weight for name, weight in parameters if _is_readable(weight)}
    for path in directory.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                stored_slice, weight = file.get_slice(name), weights.get(name.removeprefix(prefix))
                if weight is not None and weight.ndim and stored_slice.get_shape() == list(weight.shape):
                    compared_count += 1
                    if _exceeds_tolerance(_sample_tensor(stored_slice[:1]), _sample_tensor(weight[:1])):
                        return False
    return compared_count > 0
