"""`StateCache`: the adapter's slots in a key-value cache, independent of Transformers' cache classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

# Appends the new tokens' states (batch, new, width) to those of earlier calls, and returns them all.
CacheAppender = Callable[[Tensor], Tensor]
SlotName = tuple[str | int, ...]


@dataclass(frozen=True)
class StateCache:
    """Named slots of a cache, in nested scopes. It is falsy when the call has no cache."""

    append: Callable[[SlotName, Tensor], Tensor] | None = None
    path: SlotName = ()

    def __bool__(self) -> bool:
        return self.append is not None

    def get_scope(self, name: str | int) -> "StateCache":
        """The nested scope of one step, ensemble member or layer."""
        return StateCache(self.append, (*self.path, name)) if self else self

    def get_appender(self, name: str) -> CacheAppender | None:
        """The function that appends to the slot `name`, or None if the call has no cache."""
        return None if self.append is None else partial(self.append, (*self.path, name))


NO_CACHE = StateCache()
