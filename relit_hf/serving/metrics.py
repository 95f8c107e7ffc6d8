"""The Prometheus metrics of one application."""

from collections.abc import AsyncIterator, Callable

from fastapi import HTTPException
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

BATCH_SIZE_BUCKETS = [4**exponent for exponent in range(6)]


class Metrics:
    def __init__(self, count_queued_rows: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "relit_requests", "Requests to /predict, by HTTP status.", ["status"], registry=registry
        )
        self.request_duration = Histogram("relit_request_duration_seconds", "Latency of /predict.", registry=registry)
        self.rows = Counter("relit_rows", "Rows processed, by outcome.", ["outcome"], registry=registry)
        self.batch_size = Histogram(
            "relit_batch_rows", "Rows per batch.", buckets=BATCH_SIZE_BUCKETS, registry=registry
        )
        Gauge("relit_queued_rows", "Rows waiting for the model.", registry=registry).set_function(count_queued_rows)
        ProcessCollector(registry=registry)

    async def track_request(self) -> AsyncIterator[None]:
        """A FastAPI dependency that records the status and the duration of a request."""
        status = 500
        try:
            with self.request_duration.time():
                yield
            status = 200
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            self.requests.labels(status).inc()
