"""The adapter's weights in the form in which the hooks read them.

In a decoding step each operator and each attribute lookup costs more than the arithmetic. So all steps that extend one
key-value cache share these views of the weights.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import Cache

from ...backbone.batching import Batch
from ...backbone.cache import is_append_only

if TYPE_CHECKING:
    from .adapter import InjectionAdapter


class LayerWeights(NamedTuple):
    """The weights of one injection layer."""

    mean: Tensor
    scale: Tensor
    projection: Tensor
    embedding: Tensor
    readout: Tensor
    output_scale: Tensor


class InjectionWeights:
    allows_inference_mode = False

    def __init__(self, adapter: InjectionAdapter) -> None:
        self.adapter = adapter
        self.low_rank_updates: list[Any] = list(adapter.low_rank)
        projections, readouts = ([layer.weight for layer in layers] for layers in (adapter.project, adapter.readout))
        columns: Any = (
            adapter.mean,
            adapter.scale,
            projections,
            adapter.layer_embeddings,
            readouts,
            adapter.output_scale,
        )
        self.layers = [LayerWeights(*(column[index] for column in columns)) for index in range(len(projections))]

    def apply_low_rank_update(self, index: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        return self.low_rank_updates[index].forward(inputs, outputs)


class DecodingWeights(InjectionWeights):
    """For one token in each row, without gradients. A low-rank update then takes two operators, in place."""

    def __init__(self, adapter: InjectionAdapter, cache: Cache) -> None:
        super().__init__(adapter)
        # Inference mode makes each operator cheaper, but its tensors cannot be changed in place afterwards.
        self.allows_inference_mode = is_append_only(cache) and not cache.offloading
        self.factors: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def apply_low_rank_update(self, index: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        shape, dtype = inputs.shape, inputs.dtype
        if len(shape) != 3 or dtype != outputs.dtype:
            return super().apply_low_rank_update(index, inputs, outputs)
        key = index, shape[0], dtype
        if (factors := self.factors.get(key)) is None:
            factors = self.factors[key] = self.low_rank_updates[index].expand_factors(inputs)
        return outputs.baddbmm_(inputs.bmm(factors[0]), factors[1])


_weights_by_cache: WeakKeyDictionary[Cache, DecodingWeights] = WeakKeyDictionary()


def prepare_weights(adapter: InjectionAdapter, batch: Batch, past_length: int | None) -> InjectionWeights:
    """The weights for `batch`. Reuse is safe while a cache grows, as changing them would invalidate the cache too."""
    if batch.cache is None or torch.compiler.is_compiling():
        return InjectionWeights(adapter)
    if not past_length or batch.length > 1 or batch.backbone_options or torch.is_grad_enabled():
        _weights_by_cache.pop(batch.cache, None)
        return InjectionWeights(adapter)
    weights = _weights_by_cache.get(batch.cache)
    if weights is None or weights.adapter is not adapter:
        weights = _weights_by_cache[batch.cache] = DecodingWeights(adapter, batch.cache)
    return weights
