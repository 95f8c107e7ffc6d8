"""The classification readout's specification."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from ...blocks.base import GraphLoader, GraphSpec, Runner
from ..base import BackbonePlan, ReadoutSpec, to_layer_numbers, validate_layers
from .onnx_runner import CLASSIFIER_FILE, classify_trees

if TYPE_CHECKING:
    from ...backbone.decoder import Backbone
    from ...config_fields import ConfigFields
    from ..adapter import Adapter


class ClassificationSpec(ReadoutSpec):
    required_values = {"members": 1, "halting": False, "bidirectional_context": False}  # noqa: RUF012
    default_values = {  # noqa: RUF012
        **required_values,
        "block_type": "feedforward",
        "taps": [0, 0.2, 0.4, 0.6, 0.8, 1.0],
        "prompt_template": "{question}",  # the bare text, which is what `pipeline` tokenizes
        "thinking_steps": 1,
        "min_thinking_steps": 1,
        "overthink_rate": 0.0,
    }
    exclusive_fields = ("taps",)
    has_class_head = True
    default_batch_size = 32  # an update runs no layer of the backbone
    default_length = (450, 2, 10)

    def validate_config(self, config: ConfigFields) -> None:
        validate_layers("taps", config.taps)
        if not config.block_spec.is_positionwise:
            raise ValueError(f"readout='classification' needs a position-wise block, not {config.block_type!r}.")
        if (problem_type := getattr(config, "problem_type", None)) not in (None, "single_label_classification"):
            raise ValueError(f"problem_type must be 'single_label_classification', not {problem_type!r}.")

    def resolve_layers(self, config: ConfigFields, layer_count: int) -> None:
        layers = to_layer_numbers(config.taps, layer_count)
        if layers[-1] > layer_count:
            raise ValueError(f"taps has {layers[-1]}, which is past the backbone's {layer_count} layers.")
        config.taps = [*layers]

    def plan_backbone(self, config: ConfigFields) -> BackbonePlan:
        return BackbonePlan([int(layer) for layer in config.taps], needs_head_input=False)

    def build_adapter(self, config: ConfigFields, backbone: Backbone) -> Adapter:
        from .adapter import ClassificationAdapter

        return ClassificationAdapter(config, backbone.dimensions, backbone.embedding_count)

    def build_onnx_graphs(self, model: Any) -> Iterator[GraphSpec]:
        from .onnx_graphs import build_graph

        yield build_graph(model)

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader) -> Runner:
        return partial(classify_trees, load_graph(CLASSIFIER_FILE), config.thinking_steps)
