"""A request queue with dynamic batching on one inference thread."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..inference.cancellation import cancel_when
from ..inference.records import Record
from ..rows import Row, RowError

logger = logging.getLogger(__name__)

Rows = Sequence[Row | RowError]
CHARACTERS_PER_QUEUED_ROW = 1000  # a long row counts as several, which bounds the queue's memory and latency
MAX_BATCH_CHARACTERS = 100_000  # a larger batch would only delay small requests


class QueueFullError(Exception):
    """A request would exceed `max_queued_rows`."""


class InferenceError(Exception):
    """The model raised on a request. The cause is omitted, as its message may quote the user's text."""


@dataclass
class _Chunk:
    """Rows of one request that are always in the same batch."""

    rows: list[Row | RowError] = field(default_factory=list)
    character_count: int = 0

    @property
    def weight(self) -> int:
        return max(len(self.rows), self.character_count // CHARACTERS_PER_QUEUED_ROW)


@dataclass(eq=False)
class _Request:
    pending_chunks: deque[_Chunk]
    options: dict[str, Any]
    weight: int  # of `pending_chunks`
    future: asyncio.Future[list[Record]]
    records: list[Record] = field(default_factory=list)


class Batcher:
    """Batches the requests that arrive while the model is busy, so that none waits for a timer.

    Requests are served round-robin, one chunk at a time, so a large one does not starve the others.
    """

    def __init__(self, predict_rows: Callable[[Rows, dict[str, Any]], list[Record]], max_queued_rows: int) -> None:
        self.predict_rows, self.max_queued_rows = predict_rows, max_queued_rows
        self._queue: deque[_Request] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._executor = ThreadPoolExecutor(1)

    def count_queued_rows(self) -> int:
        return sum(request.weight for request in self._queue)

    async def submit(self, rows: Rows, options: dict[str, Any]) -> list[Record]:
        """Return the records of `rows`. Cancelling this coroutine dequeues them and stops their computation."""
        chunks = deque(_split_into_chunks(rows, one_row_each=bool(options.get("explain"))))
        weight = sum(chunk.weight for chunk in chunks)
        if self._queue and self.count_queued_rows() + weight > self.max_queued_rows:
            raise QueueFullError
        request = _Request(chunks, options, weight, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        try:
            return await request.future
        except asyncio.CancelledError:
            if request in self._queue:
                self._queue.remove(request)
            raise

    async def _process_queue(self) -> None:
        while self._queue:
            batch = self._dequeue_batch()
            results = await asyncio.get_running_loop().run_in_executor(self._executor, self._predict_batch, batch)
            for request, records in zip(batch, results, strict=True):
                if request.future.cancelled():
                    continue
                if records is None:
                    request.future.set_exception(InferenceError())
                    continue
                request.records += records
                request.weight -= request.pending_chunks.popleft().weight
                if request.pending_chunks:
                    self._queue.append(request)
                else:
                    request.future.set_result(request.records)

    def _dequeue_batch(self) -> list[_Request]:
        """Dequeue the first request, and the next ones with its options, such as the adapter.

        An `explain` request runs alone, so that it can be canceled alone.
        """
        batch = [self._queue.popleft()]
        options, character_count = batch[0].options, batch[0].pending_chunks[0].character_count
        for request in [request for request in self._queue if request.options == options]:
            character_count += request.pending_chunks[0].character_count
            if character_count > MAX_BATCH_CHARACTERS or options.get("explain"):
                break
            self._queue.remove(request)
            batch.append(request)
        return batch

    def _predict_batch(self, batch: list[_Request]) -> list[list[Record] | None]:
        """Return the records of each request's next chunk, or None for a request that fails or is cancelled."""
        chunks = [request.pending_chunks[0] for request in batch]
        try:
            with cancel_when(lambda: all(request.future.cancelled() for request in batch)):
                records = iter(self.predict_rows([row for chunk in chunks for row in chunk.rows], batch[0].options))
        except CancelledError:
            return [None] * len(batch)
        except Exception as error:
            if len(batch) > 1:
                return [result for request in batch for result in self._predict_batch([request])]
            logger.error("A request failed with %s.", type(error).__name__)
            return [None]
        return [[next(records) for _ in chunk.rows] for chunk in chunks]


def _split_into_chunks(rows: Rows, one_row_each: bool) -> Iterator[_Chunk]:
    chunk = _Chunk()
    for row in rows:
        character_count = _count_characters(row)
        if chunk.rows and (one_row_each or chunk.character_count + character_count > MAX_BATCH_CHARACTERS):
            yield chunk
            chunk = _Chunk()
        chunk.rows.append(row)
        chunk.character_count += character_count
    yield chunk


def _count_characters(row: Row | RowError) -> int:
    if isinstance(row, RowError):
        return 0
    texts = [message["content"] for message in row.messages] if row.messages else [row.context, row.question]
    return sum(map(len, [*texts, *row.choices]))
