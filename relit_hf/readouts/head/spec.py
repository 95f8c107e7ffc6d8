"""The specifications of the head readouts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ...blocks.base import GraphLoader, GraphSpec, Runner
from ..base import BackbonePlan, ReadoutSpec, to_layer_numbers, validate_layers

if TYPE_CHECKING:
    from ...backbone.decoder import Backbone
    from ...config_fields import ConfigFields
    from ..adapter import Adapter

INPUT_STATE_FILE = "anchor.onnx"


class ResidualSpec(ReadoutSpec):
    """Adds to the input of the backbone's head."""

    exclusive_fields: tuple[str, ...] = ("taps", "pointer", "contrast", "gate")

    def validate_config(self, config: ConfigFields) -> None:
        validate_layers("taps", config.taps)
        if config.pointer and config.members > 1:
            raise ValueError(f"A pointer reads one block's state, so members={config.members} needs pointer=False.")

    def resolve_layers(self, config: ConfigFields, layer_count: int) -> None:
        """The feature layers of a preset fit any depth."""
        layers = to_layer_numbers(config.taps, layer_count)
        if layers[-1] > layer_count and list(config.taps) != type(config)(preset=config.preset).taps:
            raise ValueError(f"Tap {layers[-1]} is past the backbone's {layer_count} layers.")
        config.taps = [*sorted({min(layer, layer_count) for layer in layers})]

    def plan_backbone(self, config: ConfigFields) -> BackbonePlan:
        return BackbonePlan([int(layer) for layer in config.taps], needs_head_input=True)

    def build_adapter(self, config: ConfigFields, backbone: Backbone) -> Adapter:
        from .adapter import HeadAdapter

        return HeadAdapter(config, backbone.dimensions)

    def build_onnx_graphs(self, model: Any) -> Iterator[GraphSpec]:
        from .onnx_graphs import build_graphs

        return build_graphs(model)

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader) -> Runner:
        return config.block_spec.load_onnx_runner(config, load_graph, load_graph(INPUT_STATE_FILE))


class DirectSpec(ResidualSpec):
    """Replaces the input of the backbone's head."""

    exclusive_fields = ("taps", "pointer", "contrast")

    def resolve_layers(self, config: ConfigFields, layer_count: int) -> None:
        if config.joint_lora and config.backbone_fingerprint is None and not any(config.taps):
            config.taps = [0, min(2, layer_count)]  # or no feature would depend on the LoRA
        super().resolve_layers(config, layer_count)

    def plan_backbone(self, config: ConfigFields) -> BackbonePlan:
        return super().plan_backbone(config)._replace(needs_head_input=False)
