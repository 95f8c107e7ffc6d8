"""Recording a backbone's quantization, and restoring it from the untrusted record in a saved config."""

from typing import Any

from transformers import BitsAndBytesConfig, PreTrainedModel

BITSANDBYTES = "bitsandbytes"
COMPUTE_DTYPES = ("float32", "float16", "bfloat16")
OVERRIDE_ADVICE = 'Pass quantization_config, or backbone_kwargs={"quantization_config": None} for no quantization.'


def get_quantization_record(model: PreTrainedModel) -> dict[str, Any] | None:
    """Return the value of `backbone_quantization`. Of other methods than bitsandbytes, only the name is recorded."""
    if not getattr(model, "is_quantized", False):
        return None
    settings = model.config.quantization_config
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = getattr(settings["quant_method"], "value", settings["quant_method"])
    return {**(_select_bitsandbytes_options(settings) if method == BITSANDBYTES else {}), "quant_method": method}


def build_quantization_config(record: Any) -> BitsAndBytesConfig:
    """Restore bitsandbytes only: other methods can import modules or download kernels that their config names."""
    method = record.get("quant_method") if isinstance(record, dict) else record
    if not isinstance(record, dict) or method != BITSANDBYTES:
        raise ValueError(
            f"backbone_quantization has quant_method={method!r}, and only {BITSANDBYTES!r} is restored from a saved "
            f"config. {OVERRIDE_ADVICE}"
        )
    options = _select_bitsandbytes_options(record)
    try:
        if (dtype := options.get("bnb_4bit_compute_dtype", "float32")) not in COMPUTE_DTYPES:
            raise ValueError(f"bnb_4bit_compute_dtype must be one of {COMPUTE_DTYPES}, not {dtype!r}")
        return BitsAndBytesConfig(**options)
    except (TypeError, ValueError) as error:
        raise ValueError(f"backbone_quantization is invalid: {error}. {OVERRIDE_ADVICE}") from error


def _select_bitsandbytes_options(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name.startswith(("load_in_", "llm_int8_", "bnb_4bit_"))}
