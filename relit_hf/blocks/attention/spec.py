"""The attention block's specification."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..base import BlockSpec, GraphLoader, GraphSpec, Runner
from .onnx_runner import AttentionRunner

if TYPE_CHECKING:
    from torch import Tensor, nn

    from ...config_fields import ConfigFields
    from ..module import Block


class AttentionSpec(BlockSpec):
    def build_block(self, config: ConfigFields, width: int) -> Block:
        from .layers import AttentionBlock

        return AttentionBlock(config, width)

    def build_onnx_graphs(self, model: Any, label_head: nn.Module, x: Tensor) -> Iterator[GraphSpec]:
        from .onnx_graphs import build_graphs

        return build_graphs(model, label_head, x)

    def load_onnx_runner(self, config: Any, load_graph: GraphLoader, embed: Callable[..., Any]) -> Runner:
        return AttentionRunner(config, load_graph, embed)
