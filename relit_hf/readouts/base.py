"""`ReadoutSpec`: all that the rest of the package knows about a type of readout. It does not import PyTorch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..blocks.base import GraphLoader, GraphSpec, Runner

if TYPE_CHECKING:
    from ..backbone.decoder import Backbone
    from ..config_fields import ConfigFields
    from .adapter import Adapter


class BackbonePlan(NamedTuple):
    """What a readout needs from the backbone. Layer k is the output of the k-th layer, and 0 the embeddings.

    Without `intervention_layers`, all of it can be cached. With them, the layers up to the first can.
    """

    feature_layers: list[int]
    needs_head_input: bool  # if not, the layers above the last feature layer are neither loaded nor run
    intervention_layers: Sequence[int] = ()  # the layers whose output the adapter changes


class ReadoutSpec(ABC):
    """A type of readout. Subclass it, and pass an instance to `register_readout`."""

    required_values: Mapping[str, Any] = {}
    """The config fields that must have a certain value, which is then their default."""
    exclusive_fields: Sequence[str] = ()
    """The config fields that are an error with other readouts."""
    default_values: Mapping[str, Any] = {}
    """The config fields that the preset `general` changes if this readout replaces its own."""
    has_class_head = False
    """Whether the logits are those of classes, not of tokens. The model is then a `ReLITForSequenceClassification`."""
    supports_static_cache = False
    """Whether the adapter keeps nothing in the key-value cache, which may then have a fixed size."""
    optimizer_defaults: Mapping[str, float] = {}
    """The values of the training arguments that are left at -1. They override those of the block."""
    default_batch_size: int | None = None
    """The number of packed rows in an update. None lets the block choose."""
    default_length: tuple[int, int, int] | None = None
    """The target number of updates, with the minimum and maximum epochs. None for those of the preset."""

    @abstractmethod
    def resolve_layers(self, config: ConfigFields, layer_count: int) -> None:
        """Replace the fractions of the depth in `config` by layer numbers. A second call changes nothing."""

    @abstractmethod
    def plan_backbone(self, config: ConfigFields) -> BackbonePlan:
        """The layers that the adapter reads and changes, after `resolve_layers`."""

    @abstractmethod
    def build_adapter(self, config: ConfigFields, backbone: Backbone) -> Adapter:
        """Create all trainable weights, the block's included.

        Args:
            config: the adapter's config.
            backbone: the frozen decoder, set up by `plan_backbone`.

        Returns:
            The module that runs the backbone and the block.
        """

    def validate_config(self, config: ConfigFields) -> None:  # noqa: B027
        """Raise `ValueError` for a combination of fields that the readout does not support."""

    def build_onnx_graphs(self, model: Any) -> Iterator[GraphSpec]:
        """The graphs of an export of the `ReLITForCausalLM` `model`."""
        raise ValueError(f"This adapter cannot be exported: readout={model.config.readout!r} has no ONNX graphs.")

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader) -> Runner:
        """The loop around the exported graphs."""
        raise NotImplementedError


def validate_layers(name: str, layers: Any) -> None:
    def is_layer(layer: Any) -> bool:
        return (type(layer) is int and layer >= 0) or (type(layer) is float and 0 <= layer <= 1)

    if not isinstance(layers, list | tuple) or not layers or not all(map(is_layer, layers)):
        raise ValueError(f"{name} must list layer numbers, or fractions of the depth up to 1.0, not {layers!r}.")


def to_layer_numbers(layers: Sequence[int | float], layer_count: int) -> list[int]:
    return sorted({round(layer * layer_count) if isinstance(layer, float) else layer for layer in layers})
