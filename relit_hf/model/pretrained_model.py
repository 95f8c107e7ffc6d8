"""`ReLITPreTrainedModel`: the part of a ReLIT model that owns the frozen backbone, whatever the task."""

import copy
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Self

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from ..backbone.decoder import Backbone
from ..backbone.layers import get_layer_count, unwrap_peft
from ..backbone.loading import BackboneSource
from ..configuration_relit import ReLITConfig, Role
from ..readouts.adapter import Adapter
from .base_model import ReLITModel
from .serialization import SerializationMixin


class ReLITPreTrainedModel(SerializationMixin, PreTrainedModel):
    """The base class of ReLIT models. It overrides the methods of `PreTrainedModel` that would change the backbone.

    Args:
        config: The adapter's config.
        lm: The backbone, or a PEFT model around it.
        tokenizer: The tokenizer that formats prompts and is saved with the adapter.
        source: Where the backbone can be loaded from.
    """

    config_class = ReLITConfig
    config: ReLITConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    supports_tp_plan = supports_pp_plan = False
    _supports_sdpa = True

    def __init__(
        self,
        config: ReLITConfig,
        lm: nn.Module | None = None,
        tokenizer: Any = None,
        source: BackboneSource | None = None,
    ) -> None:
        if lm is None:
            raise ValueError("A ReLIT model needs a backbone. Use get_relit_model(backbone, config).")
        super().__init__(config)
        self.source: Any = source
        config.readout_spec.resolve_layers(config, get_layer_count(unwrap_peft(lm).config))
        self._built_with = copy.deepcopy(config.values(Role.ARCHITECTURE))
        self.model = ReLITModel(config, self._wrap_backbone(lm), tokenizer)
        self._attach_backbone()
        self.post_init()
        self.eval()

    def _wrap_backbone(self, lm: nn.Module) -> Backbone:
        plan = self.config.readout_spec.plan_backbone(self.config)
        return Backbone(
            lm,
            plan.feature_layers,
            plan.needs_head_input,
            self.config.block_spec.encodes_words,
            plan.intervention_layers,
        )

    def _attach_backbone(self) -> None:
        backbone = self.model.backbone
        if backbone.lm is backbone.model:  # PEFT has already frozen a backbone that has a LoRA
            backbone.lm.requires_grad_(False)
        self.config._backbone_config = backbone.config
        self._keys_to_ignore_on_save = {f"model.backbone.{key}" for key in backbone.state_dict()}
        if device_map := getattr(backbone.model, "hf_device_map", None):
            self.hf_device_map = device_map

    def _load_whole_backbone(self) -> None:
        if not (truncated_backbone := self.model.backbone).has_all_layers:
            lm = replace(self.source, options={**self.source.options, "dtype": truncated_backbone.model.dtype}).load()
            if (implementation := truncated_backbone.config._attn_implementation) != lm.config._attn_implementation:
                lm.set_attn_implementation(implementation)
            self.validate_backbone(lm)
            self.model.backbone = self._wrap_backbone(lm).to(truncated_backbone.device)
            self._attach_backbone()

    def _validate_trainable(self) -> None:
        if not any(weight.requires_grad for weight in self.adapter.parameters()):
            raise ValueError(
                "The model is in training mode, but the active adapter is frozen. Load it with load_adapter(..., "
                "is_trainable=True), or call model.adapter.requires_grad_(True). For the loss alone, call model.eval()."
            )

    @property
    def adapter(self) -> Adapter:
        """The module with the trainable weights of the active adapter."""
        return self.model.adapter

    @property
    def backbone(self) -> Any:
        """The backbone, inside its PEFT model if there is a joint LoRA. Any skipped layers are loaded on access."""
        self._load_whole_backbone()
        return self.model.backbone.lm

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that formats prompts and is saved with the adapter."""
        return self.model.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self.model.tokenizer = tokenizer

    # Methods of `PeftModel`

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """Count the parameters of the active adapter and the loaded layers of the backbone.

        Returns:
            The number of trainable parameters, and the total number.
        """
        self.model.backbone.validate_frozen()
        return self.num_parameters(only_trainable=True), self.num_parameters()

    def print_trainable_parameters(self) -> None:
        """Print the result of `get_nb_trainable_parameters` in PEFT's format."""
        trainable_count, total_count = self.get_nb_trainable_parameters()
        percentage = 100 * trainable_count / total_count
        print(f"trainable params: {trainable_count:,d} || all params: {total_count:,d} || trainable%: {percentage:.4f}")

    def get_base_model(self) -> PreTrainedModel:
        """Get the backbone without any PEFT wrapper.

        Returns:
            The Transformers model. The layers of a joint LoRA remain in it.
        """
        return unwrap_peft(self.backbone)

    def unload(self) -> Any:
        """Remove the adapter's hooks from the backbone. This model cannot be used afterwards.

        Returns:
            The backbone, inside its PEFT model if there is a joint LoRA.
        """
        lm = self.backbone
        self.model.backbone.remove_hooks()
        return lm

    # Methods of `PreTrainedModel`

    def get_input_embeddings(self) -> nn.Module:
        return self.model.backbone.model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.model.backbone.head

    def get_decoder(self) -> nn.Module:
        return self.base_model

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        self.model.backbone.model.set_attn_implementation(*args, **kwargs)

    def get_experts_implementation(self) -> dict[str, str | None]:
        return self.model.backbone.model.get_experts_implementation()

    def set_experts_implementation(self, *args: Any, **kwargs: Any) -> None:
        self.model.backbone.model.set_experts_implementation(*args, **kwargs)

    def get_position_embeddings(self) -> Any:
        return self.model.backbone.model.get_position_embeddings()

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Module:
        if new_num_tokens not in (None, self.model.backbone.embedding_count):
            raise ValueError("The backbone is frozen and not saved. Resize and save it first, then wrap it.")
        return self.get_input_embeddings()

    def _reject_backbone_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not supported: the backbone is frozen."""
        raise NotImplementedError(
            "The backbone is frozen and not saved with the adapter. Change and save it first, then wrap it with "
            "get_relit_model."
        )

    set_input_embeddings = set_output_embeddings = set_decoder = set_encoder = _reject_backbone_change
    resize_position_embeddings = dequantize = _reject_backbone_change

    def train(self, mode: bool = True) -> Self:
        return nn.Module.train(self, mode)

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, **_: Any) -> None:
        """Recompute the thinking steps, and the backbone layers that gradients pass through, in the backward pass."""
        # Reentrant checkpointing runs a layer without a graph, so no gradient would flow through the hooks.
        options = {**(activation_checkpointing_kwargs or {}), "use_reentrant": False}
        self._set_gradient_checkpointing(True, partial(checkpoint, **options))

    def enable_input_require_grads(self) -> None:
        """No-op: the layers below the adapter would build a graph that nothing uses."""

    def init_weights(self) -> None:
        """No-op: the adapter initializes its weights in its constructor."""

    initialize_weights = init_weights

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """No-op: the backbone has already tied its weights."""

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """No-op: Transformers would otherwise copy this package's source into every checkpoint."""
