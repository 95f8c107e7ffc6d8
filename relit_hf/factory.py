"""`get_relit_model`: wraps a backbone in a new adapter."""

import warnings
from pathlib import Path
from typing import Any

from .backbone.layers import get_layer_count, unwrap_peft
from .backbone.loading import HUB_OPTIONS, LOAD_OPTIONS, BackboneSource
from .backbone.lora import has_lora
from .configuration_relit import ReLITConfig
from .model.initialization import copy_config_for_new_adapter, create_untrained_model
from .model.pretrained_model import ReLITPreTrainedModel
from .modeling_relit import ReLITForCausalLM
from .options import validate_names

BACKBONE_ONLY_OPTIONS = ("revision", "trust_remote_code")


def get_relit_model(
    backbone: Any,
    config: ReLITConfig | None = None,
    *,
    tokenizer: Any = None,
    start_from: str | Path | None = None,
    **options: Any,
) -> ReLITForCausalLM:
    """Wrap a frozen backbone in a new adapter, as `get_peft_model` does for a LoRA.

    Args:
        backbone: A Hub repository, a directory, a loaded causal language model, or a PEFT model whose LoRA should
            train too. A loaded model is shared, not copied, and its weights are frozen.
        config: The adapter's config, which is copied. The default is the preset `general`.
        tokenizer: The default is the backbone's tokenizer, if it has one.
        start_from: A trained adapter whose config and weights to start from, or `"logic"` for the pretrained one.
        **options: The arguments of `from_pretrained` for a backbone that is given by name, such as `revision`,
            `dtype` and `token`.

    Returns:
        The model in evaluation mode. Only the adapter and any joint LoRA require gradients.

    Example:
        ```python
        model = get_relit_model("HuggingFaceTB/SmolLM2-135M-Instruct")
        model.print_trainable_parameters()
        ```
    """
    if config is not None and not isinstance(config, ReLITConfig):
        raise TypeError(f"config must be a ReLITConfig, not a {type(config).__name__}.")
    if isinstance(backbone, ReLITPreTrainedModel):
        raise TypeError("This model has an adapter already. Use model.add_adapter, or get_relit_model(model.backbone).")
    if start_from is not None:
        if config is not None or tokenizer is not None:
            raise ValueError("start_from brings its own config and tokenizer, so both arguments must be None.")
        backbone_kwargs = {name: options.pop(name) for name in BACKBONE_ONLY_OPTIONS if name in options}
        return ReLITForCausalLM.from_pretrained(
            start_from, backbone=backbone, backbone_kwargs=backbone_kwargs, **options
        )
    config = copy_config_for_new_adapter(config or ReLITConfig())
    source: BackboneSource | None
    if isinstance(backbone, str | Path):
        validate_names(options, (*HUB_OPTIONS, *LOAD_OPTIONS, *BACKBONE_ONLY_OPTIONS), "loading option")
        source = BackboneSource.resolve(backbone, options.pop("revision", None), options)
        config.readout_spec.resolve_layers(config, get_layer_count(source.load_config()))
        lm = source.load(config.last_needed_layer)
    else:
        if options:
            raise ValueError(f"{next(iter(options))} applies to loading a backbone by name, and this one is loaded.")
        has_lora(backbone)  # raises for an unsupported object
        lm, source = backbone, BackboneSource.from_model(unwrap_peft(backbone))

    if tokenizer is None and source is not None:
        tokenizer = source.load_tokenizer()
    if source is not None and lm is backbone and not source.matches_model(unwrap_peft(lm)):
        warnings.warn(
            f"The backbone differs from {source.name}, so the adapter cannot load it from there. Save the backbone "
            "too, and call model.name_backbone(directory).",
            stacklevel=2,
        )
        source = None
    return create_untrained_model(ReLITForCausalLM, config, lm, tokenizer, source)
