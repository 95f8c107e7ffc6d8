"""The injection readout's specification."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...blocks.base import GraphLoader, GraphSpec, Runner
from ..base import BackbonePlan, ReadoutSpec, to_layer_numbers, validate_layers
from .onnx_runner import DecoderRunner

if TYPE_CHECKING:
    from ...backbone.decoder import Backbone
    from ...config_fields import ConfigFields
    from ..adapter import Adapter


class InjectionSpec(ReadoutSpec):
    required_values = {  # noqa: RUF012
        "members": 1,
        "bidirectional_context": False,
        "round_steps": None,
        "gradient_steps": None,
        "overthink_rate": 0.0,
    }
    exclusive_fields = ("injection_layers", "carry_state", "lora_rank")
    supports_static_cache = True
    optimizer_defaults = {"weight_decay": 1.0}  # noqa: RUF012
    default_length = (450, 2, 10)

    def validate_config(self, config: ConfigFields) -> None:
        validate_layers("injection_layers", config.injection_layers)
        if any(layer == 0 for layer in config.injection_layers or ()):
            raise ValueError(f"injection_layers count from 1, so they cannot hold 0: {config.injection_layers!r}.")
        if not config.block_spec.is_positionwise:
            raise ValueError(
                f"readout='injection' needs a position-wise block such as 'feedforward', not {config.block_type!r}."
            )

    def resolve_layers(self, config: ConfigFields, layer_count: int) -> None:
        layers = to_layer_numbers(config.injection_layers or (), layer_count)
        if layers[-1] > layer_count:
            raise ValueError(f"injection_layers has {layers[-1]}, which is past the backbone's {layer_count} layers.")
        config.injection_layers = [*sorted({max(1, layer) for layer in layers})]

    def plan_backbone(self, config: ConfigFields) -> BackbonePlan:
        layers = [int(layer) for layer in config.injection_layers or ()]
        return BackbonePlan(layers[:1], needs_head_input=True, intervention_layers=layers)

    def build_adapter(self, config: ConfigFields, backbone: Backbone) -> Adapter:
        from .adapter import InjectionAdapter

        if config.lora_rank:
            backbone.hook_linear_layers()
        return InjectionAdapter(config, backbone.dimensions)

    def build_onnx_graphs(self, model: Any) -> Iterator[GraphSpec]:
        from .onnx_graphs import build_graphs

        return build_graphs(model)

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader) -> Runner:
        return DecoderRunner(config, load_graph)
