"""The adapter's part of the key-value cache, kept in extra layers of the backbone's own `DynamicCache`."""

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from ..nn.state_cache import NO_CACHE, SlotName, StateCache

MIN_SPARE_CAPACITY = 64


class HistoryLayer(DynamicLayer):
    """One slot of `StateCache`. Its states are stored as keys, so Transformers reorders and crops them too."""

    def __init__(self, name: SlotName) -> None:
        super().__init__()
        self.name = name
        # Capacity to append without copying. `keys` is its prefix, unless the cache was reordered.
        self._buffer: Tensor | None = None

    def append(self, states: Tensor) -> Tensor:
        new_keys = states[:, None]  # (batch, 1, tokens, width)
        past_length = self.get_seq_length()
        length = past_length + new_keys.shape[2]
        if not past_length or torch.is_grad_enabled():
            return self.update(new_keys, new_keys[..., :0])[0][:, 0]
        buffer = self._buffer
        if (
            buffer is None
            or buffer.data_ptr() != self.keys.data_ptr()
            or buffer.shape[2] < length
            or _is_read_only(buffer)
        ):
            capacity = length + max(MIN_SPARE_CAPACITY, length // 8)
            buffer = self._buffer = new_keys.new_empty(len(new_keys), 1, capacity, new_keys.shape[3])
            buffer[:, :, :past_length] = self.keys
        buffer[:, :, past_length:length] = new_keys
        self.keys: Tensor = buffer[:, :, :length]
        self.values = self.keys[..., :0]
        return self.keys[:, 0]


def _is_read_only(buffer: Tensor) -> bool:
    return buffer.is_inference() and not torch.is_inference_mode_enabled()


def get_past_length(cache: Cache | None, num_steps: int) -> int:
    """The number of tokens in `cache`. Raises unless it can serve a call with `num_steps` thinking steps."""
    if cache is None:
        return 0
    if not isinstance(cache, DynamicCache) or cache.offloading:
        raise ValueError(f"ReLIT needs a DynamicCache that is not offloaded, and got a {type(cache).__name__}.")
    last_layer = cache.layers[-1] if cache.layers else None  # the last thinking step adds its slots last
    if isinstance(last_layer, HistoryLayer) and (past_length := last_layer.get_seq_length()):
        _validate_steps(last_layer.name[0], num_steps)
        return past_length
    if cache.get_seq_length():
        _validate_steps(None, num_steps)
    return 0


def claim_cache(cache: Cache | None, num_steps: int) -> int | None:
    """The number of tokens in `cache`, for an adapter that changes its keys and values and stores nothing else in it.

    It is None in compiled code with a cache of fixed size, whose length is a tensor.
    """
    if cache is None:
        return 0
    past_length = None if cache.is_compileable and torch.compiler.is_compiling() else int(cache.get_seq_length())
    if past_length:
        _validate_steps(getattr(cache, "relit_thinking_steps", None), num_steps)
    cache.relit_thinking_steps = num_steps
    return past_length


def validate_cache_owner(cache: Cache | None, owner_id: str | None) -> None:
    """Raise if another adapter filled `cache`, and record `owner_id`. None stands for the backbone alone."""
    if cache is None:
        return
    if getattr(cache, "relit_owner_id", None) not in (None, owner_id) and cache.get_seq_length():
        raise ValueError("The cache was filled by another adapter than the one in this call. Use a new one.")
    cache.relit_owner_id = owner_id


def is_append_only(cache: Cache) -> bool:
    """Whether `cache` replaces its tensors and never changes one in place."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


def _validate_steps(cached_steps: object, num_steps: int) -> None:
    if cached_steps is None:
        raise ValueError("The cache was filled without the adapter, so it lacks the adapter's states. Use a new one.")
    if cached_steps != num_steps:
        raise ValueError(
            f"The cache was filled with {cached_steps} thinking steps, and this call has {num_steps}. "
            "Keep the number of steps, or use a new cache."
        )


def get_state_cache(cache: Cache | None, past_length: int) -> StateCache:
    """The adapter's slots in `cache`. Call it after the backbone, which may add layers on its first run."""
    if cache is None:
        return NO_CACHE
    if not past_length:
        # Layers above the last feature layer stay empty, and an empty sliding layer cannot be cropped.
        cache.layers[:] = [
            DynamicLayer() if type(layer) is DynamicSlidingWindowLayer and layer.keys is None else layer
            for layer in cache.layers
            if not isinstance(layer, HistoryLayer)
        ]
    slots = {layer.name: layer for layer in cache.layers if isinstance(layer, HistoryLayer)}

    def append_states(name: SlotName, states: Tensor) -> Tensor:
        if name not in slots:
            if past_length:
                raise ValueError("The cache was filled by another kind of adapter. Use a new one.")
            cache.layers.append(slots.setdefault(name, HistoryLayer(name)))
        return slots[name].append(states)

    return StateCache(append_states)


class TokenLayer(DynamicLayer):
    """The token ids so far, for a backbone that cannot use a cache and must run on them all again."""


def append_token_history(cache: Cache, new_ids: Tensor) -> Tensor:
    if not (cache.layers and isinstance(cache.layers[0], TokenLayer)):
        cache.layers[:] = [TokenLayer()]
    keys = new_ids[:, None, :, None]
    return cache.layers[0].update(keys, keys[..., :0])[0][:, 0, :, 0]
