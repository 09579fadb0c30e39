"""The HTTP interface of a deployed model: routes, authentication, limits and status codes."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from http import HTTPStatus
from typing import Annotated, Any, Literal, Protocol

from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from ticrl.data.files import ReadErrorCode, UnreadableFileError
from ticrl.serving.deployment_config import DeploymentConfig

type FileResult = list[dict[str, Any]] | UnreadableFileError
"""A file's rows of `predict` without `path`, or the reason that it cannot be read."""

_STATUS_BY_ERROR_CODE = {
    ReadErrorCode.EMPTY: HTTPStatus.BAD_REQUEST,
    ReadErrorCode.TOO_LARGE: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    ReadErrorCode.TOO_MANY_PAGES: HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    ReadErrorCode.UNSUPPORTED: HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
}
_ERROR_DESCRIPTIONS = {
    400: "The request has no file, an empty file or several files.",
    401: "The token is missing or incorrect.",
    408: "The upload timed out.",
    413: "The file has too many bytes, pages or pixels.",
    415: "The file's format is not supported.",
    422: "The file is damaged or encrypted.",
    503: "No replica returned a result.",
}
# The route reads the body itself, so that the token and the size are checked first.
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_REQUEST_BODY = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}, "required": ["file"]}
        },
        "application/octet-stream": {"schema": _FILE_SCHEMA},
    },
}


class BackendError(RuntimeError):
    """The backend has no result for a request. The message is sent to the client."""


class Backend(Protocol):
    """Runs the model for the routes."""

    async def predict_file(self, content: bytes) -> FileResult:
        """Return the result for the file `content`, or raise `BackendError`."""

    def count_replicas(self) -> int:
        """Return the number of running replicas. May block."""


class Prediction(BaseModel):
    """One row of `ticrl predict`. With `--top-k`, it also has the columns of the runners-up."""

    model_config = ConfigDict(extra="allow")

    page: int | None = Field(description="The page number, from 1. Null with `--per-file`.")
    label: str | None = Field(description="Null unless `status` is `ok`.")
    confidence: float
    status: Literal["ok", "uncertain", "unknown", "blank"]
    top_label: str = Field(description="The most probable class, whatever the status.")


class PredictionResponse(BaseModel):
    predictions: list[Prediction]


class HealthResponse(BaseModel):
    status: Literal["ok"] = "ok"
    replicas: int = Field(description="The number of running replicas.")


class ErrorResponse(BaseModel):
    detail: str


def create_app(backend: Backend, config: DeploymentConfig) -> FastAPI:
    """Return the ASGI application that serves `backend`."""
    app = FastAPI(title="TiCRL", summary="Classifies scanned documents.", redoc_url=None)
    # Bounds the memory of uploads. Further requests wait, with their bodies unread.
    request_slots = asyncio.Semaphore(2 * config.replicas * config.max_requests_per_replica)

    async def validate_token(
        credentials: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
    ) -> None:
        assert config.token is not None
        expected = config.token.get_secret_value()
        if not secrets.compare_digest(credentials.credentials.encode(), expected.encode()):
            raise HTTPException(401, "The token is incorrect.", {"WWW-Authenticate": "Bearer"})

    @app.post(
        "/predict",
        dependencies=[Depends(validate_token)] if config.token else [],
        openapi_extra={"requestBody": _REQUEST_BODY},
        responses={
            status: {"model": ErrorResponse, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
    )
    async def predict_file(request: Request) -> PredictionResponse:
        """Predict the label of each page of one image or PDF."""
        async with request_slots:
            content = await _read_upload(request, config)
            try:
                result = await asyncio.wait_for(backend.predict_file(content), config.timeout)
            except TimeoutError:
                raise HTTPException(503, f"No result after {config.timeout:g} s.") from None
            except BackendError as error:
                raise HTTPException(503, str(error)) from None
        if isinstance(result, UnreadableFileError):
            status = _STATUS_BY_ERROR_CODE.get(result.code, HTTPStatus.UNPROCESSABLE_ENTITY)
            raise HTTPException(status, f"Cannot read the file: {result.reason}.")
        return PredictionResponse.model_validate({"predictions": result})

    @app.get("/health", responses={503: {"model": ErrorResponse}})
    def get_health() -> HealthResponse:
        """Succeed if at least one replica is running. Requires no token."""
        if not (replica_count := backend.count_replicas()):
            raise HTTPException(503, "No replica is running.")
        return HealthResponse(replicas=replica_count)

    return app


async def _read_upload(request: Request, config: DeploymentConfig) -> bytes:
    """Return the one file of a multipart form, or the body for any other content type."""
    chunks = _stream_body(request, config.max_upload_mb)
    try:
        async with asyncio.timeout(config.timeout):
            if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
                return await _read_form_file(MultiPartParser(request.headers, chunks, max_files=1))
            return b"".join([chunk async for chunk in chunks])
    except TimeoutError:
        raise HTTPException(408, f"The upload timed out after {config.timeout:g} s.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The client disconnected during the upload.") from None
    except MultiPartException as error:
        raise HTTPException(400, f"Invalid form: {error.message}") from None


async def _stream_body(request: Request, max_upload_mb: float) -> AsyncGenerator[bytes, None]:
    """Yield the body's chunks. Unlike Starlette's own limit, the error names its value."""

    def validate_size(byte_count: int) -> None:
        if byte_count > max_upload_mb * 10**6:
            raise HTTPException(413, f"The upload is over the limit of {max_upload_mb:g} MB.")

    validate_size(int(request.headers.get("content-length", 0)))
    received_count = 0
    async for chunk in request.stream():
        received_count += len(chunk)
        validate_size(received_count)
        yield chunk


async def _read_form_file(parser: MultiPartParser) -> bytes:
    form = await parser.parse()
    try:
        for _, value in form.multi_items():
            if isinstance(value, UploadFile):
                return await value.read()
        raise HTTPException(400, "The form has no file. With curl, use -F file=@PATH.")
    finally:
        await form.close()
