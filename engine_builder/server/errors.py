"""Turn errors into JSON responses that carry the library's messages. OpenAI's routes get OpenAI's form of them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from engine_builder.core.errors import (
    OUT_OF_MEMORY_MESSAGE,
    CacheMissError,
    CancelledError,
    Error,
    InputError,
    Remedy,
    UnsupportedSystemError,
    is_out_of_memory,
)

_RETRY_AFTER_SECONDS = 10
_MAX_REPORTED_PROBLEMS = 5
_REMOTE_PATHS = ("/v1/entries/", "/v1/blobs/")
"""These are a remote's, and every other path under ``/v1`` is OpenAI's."""
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_NOT_JSON_MESSAGE = "Send a JSON object, with the header Content-Type: application/json"


class BusyError(Error):
    """A queue is full."""


class StoppingError(Error):
    """The server is shutting down, and takes no more work."""

    def __init__(self, problem: str = "The server is stopping.", remedy: Remedy | str = "") -> None:
        super().__init__(problem, remedy)


class UnknownModelError(InputError):
    """A request names a model that the server does not have, or does not allow."""


class FieldError(InputError):
    """One field of a request is wrong."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def as_ascii_json(content: Any) -> str:
    """Write JSON that escapes all but ASCII, so that a file's name need not be valid Unicode."""
    return json.dumps(msgspec.to_builtins(content, enc_hook=str))


class AsciiJsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return as_ascii_json(content).encode()


class Failure(NamedTuple):
    """What a client is told about an error. Unlike the error, it has no traceback to keep a request in memory."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    """Only OpenAI's form has these two, which are the field at fault and a name for programs to test."""

    def response(self, scope: Scope, headers: Mapping[str, str] | None = None) -> Response:
        """Return the response, in the form that the request's route gives its errors."""
        headers = dict(headers or {})
        if self.status in (429, 503):
            headers["Retry-After"] = str(_RETRY_AFTER_SECONDS)
        path = scope["path"]
        if not path.startswith("/v1/") or path.startswith(_REMOTE_PATHS):
            return AsciiJsonResponse({"error": {"message": self.message}}, self.status, headers)
        if self.status == 409:
            # OpenAI's clients would send the request again, and so restart a generation that has been cancelled.
            headers["X-Should-Retry"] = "false"
        return AsciiJsonResponse(self.openai_body(), self._openai_status(), headers)

    def openai_body(self) -> dict[str, Any]:
        if self.status == 429:
            error_type = "rate_limit_error"
        elif self.status == 424 or self.status >= 500:
            error_type = "server_error"
        else:
            error_type = "invalid_request_error"
        code = self.code or _OPENAI_CODES.get(self.status)
        return {"error": {"message": self.message, "type": error_type, "param": self.param, "code": code}}

    def _openai_status(self) -> int:
        if self.code == "model_not_found":
            return 404
        return 400 if self.status == 422 else self.status


def failure_of(error: Exception) -> Failure:
    """Return what a client is told about an error. The text of an unexpected one is for the log alone."""
    if not isinstance(error, Error):
        if is_out_of_memory(error):
            return Failure(409, OUT_OF_MEMORY_MESSAGE)
        return Failure(500, "The server failed. Its log has the cause.")
    message = str(error)
    if isinstance(error, BusyError):
        return Failure(429, message)
    if isinstance(error, StoppingError):
        return Failure(503, message)
    if isinstance(error, CancelledError):
        return Failure(409, message, code="cancelled")
    if isinstance(error, CacheMissError | UnsupportedSystemError):
        return Failure(409, message)
    if isinstance(error, UnknownModelError):
        return Failure(400, message, "model", "model_not_found")
    if isinstance(error, FieldError):
        return Failure(400, message, error.field)
    if isinstance(error, InputError):
        return Failure(400, message)
    return Failure(424, message)


def _validation_failure(problems: Sequence[Any]) -> Failure:
    """Describe the first few problems that pydantic found. A location starts with ``body``, ``path`` or the like."""
    messages = []
    for problem in problems[:_MAX_REPORTED_PROBLEMS]:
        location = ".".join(str(step) for step in problem["loc"])
        messages.append(f"{location[:200]}: {problem['msg']}")
    _, *steps = problems[0]["loc"]
    field = steps[0][:200] if steps and isinstance(steps[0], str) else None
    return Failure(422, "; ".join(messages), field)


def add_error_handlers(app: FastAPI) -> None:
    """Make the app answer the library's errors, and its own, with the JSON that ``Refusal`` describes."""

    @app.exception_handler(Error)
    async def handle_library_error(request: Request, error: Error) -> Response:
        return failure_of(error).response(request.scope)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        was_parsed = isinstance(error.body, dict) or "json" in request.headers.get("content-type", "")
        if request.method == "POST" and not was_parsed:
            return Failure(415, _NOT_JSON_MESSAGE).response(request.scope)
        return _validation_failure(error.errors()).response(request.scope)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return Failure(error.status_code, error.detail).response(request.scope, error.headers)
