"""A thread-local variable with the interface of `ContextVar`, which `torch.compile` cannot trace."""

import threading
from typing import Generic, TypeVar

Value = TypeVar("Value")


class ThreadLocalVariable(Generic[Value]):
    def __init__(self, default: Value) -> None:
        self._default, self._storage = default, threading.local()

    def get(self) -> Value:
        return getattr(self._storage, "value", self._default)

    def set(self, value: Value) -> Value:
        """Returns the previous value, for `reset`."""
        previous_value = self.get()
        self._storage.value = value
        return previous_value

    def reset(self, previous_value: Value) -> None:
        self._storage.value = previous_value
