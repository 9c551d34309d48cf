"""Errors as JSON, with the library's messages."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from engine_builder.core.errors import CacheMissError, CancelledError, Error, InputError, UnsupportedSystemError

_RETRY_AFTER = 10


class BusyError(Error):
    """A queue is full."""


class StoppingError(Error):
    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class Json(Response):
    """ASCII only, so that a file's name need not be valid Unicode."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(msgspec.to_builtins(content, enc_hook=str)).encode()


def refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return Json({"error": {"message": message}}, status, headers)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(Error)
    async def from_library(request: Request, error: Error) -> Response:
        if isinstance(error, BusyError | StoppingError):
            return refusal(429 if isinstance(error, BusyError) else 503, str(error), {"Retry-After": str(_RETRY_AFTER)})
        if isinstance(error, CacheMissError | UnsupportedSystemError | CancelledError):
            return refusal(409, str(error))
        return refusal(400 if isinstance(error, InputError) else 424, str(error))

    @app.exception_handler(RequestValidationError)
    async def from_schema(request: Request, error: RequestValidationError) -> Response:
        if request.method == "POST" and "json" not in request.headers.get("content-type", ""):
            return refusal(415, "Send a JSON object, with the header Content-Type: application/json")
        problems = (f"{'.'.join(map(str, each['loc']))[:200]}: {each['msg']}" for each in error.errors()[:5])
        return refusal(422, "; ".join(problems))

    @app.exception_handler(HTTPException)
    async def from_routing(request: Request, error: HTTPException) -> Response:
        return refusal(error.status_code, error.detail, error.headers)
