"""Cooperative cancellation of inference, checked before each batch and each generated token."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_predicate: ContextVar[Callable[[], bool] | None] = ContextVar("cancellation_predicate", default=None)


@contextmanager
def cancel_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Make inference in this thread raise `concurrent.futures.CancelledError` once `is_cancelled()` is true."""
    token = _predicate.set(is_cancelled)
    try:
        yield
    finally:
        _predicate.reset(token)


def raise_if_cancelled() -> None:
    if (is_cancelled := _predicate.get()) is not None and is_cancelled():
        raise CancelledError
