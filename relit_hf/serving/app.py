"""The web application: `POST /predict`, `GET /adapters`, `GET /health` and `GET /metrics`."""

import asyncio
import heapq
import secrets
import warnings
from collections.abc import Coroutine, Mapping
from operator import itemgetter
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from ..data.writers import to_json
from ..inference.records import Record, predict_records
from ..rows import ColumnError, Row, RowError, stream_rows
from ..version import __version__
from .batcher import Batcher, InferenceError, QueueFullError, Rows
from .metrics import Metrics

MAX_BODY_BYTES, MAX_ROWS, MAX_CHOICES = 1_000_000, 1000, 100  # per request
MAX_QUEUED_ROWS = 4096
MAX_DETAIL_LENGTH = 500  # an error message may quote the request
UPLOAD_TIMEOUT = 10  # seconds
CLIENT_CLOSED_REQUEST = 499  # nginx's status code; only the metrics see it
EXAMPLE_ROW = {"context": "All men are mortal. Socrates is a man.", "question": "Is Socrates mortal?"}


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    rows: list[Any] = Field(
        min_length=1, max_length=MAX_ROWS, description="One object for each question.", examples=[[EXAMPLE_ROW]]
    )
    adapter: str | None = Field(None, description="Required if the server has several adapters.", examples=[None])
    choices: list[str] | None = Field(None, max_length=MAX_CHOICES, description="The allowed answers.", examples=[None])
    explain: bool = Field(False, description="Also return the sentences that support each answer.")
    top_k: int | None = Field(None, ge=1, description="Return only the k highest probabilities.", examples=[None])


class PredictResponse(BaseModel):
    predictions: list[dict[str, Any]] = Field(description="The records of `relit predict`, in the order of the rows.")


def create_app(
    model: Any,
    options: Mapping[str, Any] | None = None,
    token: str | None = None,
    max_queued_rows: int = MAX_QUEUED_ROWS,
) -> FastAPI:
    """Create the ASGI application of `relit serve`.

    Args:
        model: A `ReLITForCausalLM` or a `ReLITOnnxModel`, or a mapping from adapter names to such models.
        options: Keyword arguments of `predict`, applied to every request. Invalid ones raise `ValueError` here.
        token: The bearer token that every endpoint but `/health` and `/docs` requires, if any.
        max_queued_rows: The queue size above which a request gets status 503.

    Returns:
        The FastAPI application.
    """
    models, default_options = dict(model) if isinstance(model, Mapping) else {"default": model}, dict(options or {})
    for adapter_model in models.values():
        _validate_options(adapter_model, default_options)

    def predict_batch(rows: Rows, batch_options: dict[str, Any]) -> list[Record]:
        metrics.batch_size.observe(len(rows))
        predict_options = {name: value for name, value in batch_options.items() if name != "adapter"}
        return predict_records(models[batch_options["adapter"]], rows, predict_options)

    async def validate_token(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not (bearer and secrets.compare_digest(bearer.credentials.encode(), (token or "").encode())):
            raise HTTPException(401, "The bearer token is missing or wrong.", {"WWW-Authenticate": "Bearer"})

    app = FastAPI(title="relit-hf", version=__version__, redoc_url=None)
    batcher = Batcher(predict_batch, max_queued_rows)
    metrics = Metrics(batcher.count_queued_rows)
    authentication = [Depends(validate_token)] if token else []

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/adapters", dependencies=authentication)
    async def list_adapters() -> dict[str, list[str]]:
        return {"adapters": list(models)}

    @app.get("/metrics", dependencies=authentication)
    async def get_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # The handler reads the body itself, as FastAPI would buffer a body of any size before validating the token.
    body_schema = {"required": True, "content": {"application/json": {"schema": PredictRequest.model_json_schema()}}}

    @app.post(
        "/predict",
        response_model=PredictResponse,
        dependencies=[Depends(metrics.track_request), *authentication],
        openapi_extra={"requestBody": body_schema},
    )
    async def post_predict(request: Request) -> Response:
        payload = await _read_payload(request)
        request_options = default_options | payload.model_dump(include={"choices", "explain"}, exclude_defaults=True)
        request_options["adapter"] = adapter_name = _resolve_adapter_name(payload.adapter, list(models))
        try:
            models[adapter_name].get_choices(request_options.get("choices"))
            rows = _parse_rows(payload.rows)
        except ValueError as error:
            raise _create_validation_error(error.problem if isinstance(error, ColumnError) else str(error)) from None
        try:
            records = await _cancel_on_disconnect(request, batcher.submit(rows, request_options))
        except QueueFullError:
            raise HTTPException(503, f"The queue is full ({max_queued_rows=}).", {"Retry-After": "1"}) from None
        except InferenceError:
            raise HTTPException(500, "The model failed on this request.") from None
        error_count = sum("error" in record for record in records)
        metrics.rows.labels("error").inc(error_count)
        metrics.rows.labels("answered").inc(len(records) - error_count)
        if error_count == len(records):
            raise _create_validation_error(records[0]["error"])
        for record in records:
            if payload.top_k and "probabilities" in record:
                record["probabilities"] = dict(
                    heapq.nlargest(payload.top_k, record["probabilities"].items(), itemgetter(1))
                )
        return Response(to_json({"predictions": records}), media_type="application/json")

    return app


def _validate_options(model: Any, options: dict[str, Any]) -> None:
    """Predict one row, so that options that the model cannot run fail at startup and not on every request."""
    row = Row(1, "Why?", "So." if model.get_text_format(True).marker else "")
    with warnings.catch_warnings(action="ignore"):
        predict_records(model, [row], options | {"max_new_tokens": 1})


def _resolve_adapter_name(requested_name: str | None, names: list[str]) -> str:
    if requested_name is None:
        if len(names) > 1:
            raise _create_validation_error(f"adapter: Field required. Expected one of {names}.")
        return names[0]
    if requested_name not in names:
        raise HTTPException(404, f"adapter: Expected one of {names}, got {requested_name!r}."[:MAX_DETAIL_LENGTH])
    return requested_name


async def _read_payload(request: Request) -> PredictRequest:
    size_error, body = HTTPException(413, f"A request may have at most {MAX_BODY_BYTES:,} bytes."), bytearray()
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise size_error
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise size_error
        return PredictRequest.model_validate_json(body)
    except TimeoutError:
        detail = f"The body did not arrive within {UPLOAD_TIMEOUT} seconds."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "The body"
        raise _create_validation_error(f"{location}: {first_error['msg']}.") from None


def _parse_rows(records: list[Any]) -> list[Row | RowError]:
    """Return one row or error for each record. An empty record is an error, so that the response stays aligned."""
    rows: list[Row | RowError] = [RowError(index + 1, ": the question is empty.") for index in range(len(records))]
    for row in next(stream_rows(records, None, MAX_ROWS)):
        if isinstance(row, Row) and len(row.choices) > MAX_CHOICES:
            error = RowError(row.number, f" has {len(row.choices)} choices, and the maximum is {MAX_CHOICES}.")
            error.extra_columns = row.extra_columns
            rows[row.number - 1] = error
        else:
            rows[row.number - 1] = row
    return rows


async def _cancel_on_disconnect(request: Request, coroutine: Coroutine[Any, Any, list[Record]]) -> list[Record]:
    # Once the body has been read, the next ASGI message can only be `http.disconnect`.
    prediction, disconnection = asyncio.create_task(coroutine), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([prediction, disconnection], return_when=asyncio.FIRST_COMPLETED)
        if not prediction.done():
            raise HTTPException(CLIENT_CLOSED_REQUEST, "The client disconnected.")
        return prediction.result()
    finally:
        prediction.cancel()
        disconnection.cancel()


def _create_validation_error(detail: str) -> HTTPException:
    return HTTPException(422, detail[:MAX_DETAIL_LENGTH])
