"""What every request passes through: who may ask, how much they may send, and a line in the log."""

import asyncio
import contextlib
import hmac
import re
import time
import traceback
from collections.abc import Callable

from fastapi import HTTPException, Response
from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine_builder.core.errors import OUT_OF_MEMORY, is_out_of_memory
from engine_builder.server.configuration import Configuration, is_loopback
from engine_builder.server.metrics import Metrics
from engine_builder.server.refusals import StoppingError, refusal

LARGEST_BODY = 1_000_000
LARGEST_WITH_IMAGES = 24_000_000
SLOWEST_BODY = 10
"""Seconds in which all of it must arrive."""
_FAILED = "The server failed. Its log has the cause."
_OPEN = ("/health", "/ready", "/docs", "/openapi.json")
"""These hold no data, and neither a health probe nor a browser's address bar sends a token."""


class Guard:
    def __init__(self, app: ASGIApp, settings: Configuration, metrics: Metrics, stopping: Callable[[], bool]) -> None:
        self._apps = {most: RequestBodyLimitMiddleware(app, most) for most in (LARGEST_BODY, LARGEST_WITH_IMAGES)}
        self._metrics = metrics
        self._stopping = stopping
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        line = scope["log"] = {"method": scope["method"], "path": scope["path"][:300]}

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                line["status"] = message["status"]
            await send(message)

        deadline: float | None = asyncio.get_running_loop().time() + SLOWEST_BODY

        marks = 0

        async def in_time() -> Message:
            nonlocal deadline, marks
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(
                    408, f"A body must arrive within {SLOWEST_BODY} s.", {"Connection": "close"}
                ) from None
            marks += sum(map(message.get("body", b"").count, (b",", b"[", b"{")))
            if marks > LARGEST_BODY:  # parsed, they would take far more memory than an image of their size
                raise HTTPException(413, "A body may be this large only for its images.")
            if not message.get("more_body"):
                deadline = None
            return message

        try:
            refused = self._refusal(scope)
            with contextlib.suppress(HTTPException):  # closing on an unread body would reset the answer away
                while refused and refused.status_code == 503 and (await in_time()).get("more_body"):
                    pass
            await (refused or self._apps[_largest(scope)])(scope, in_time, noting)
        except Exception as error:
            line["traceback"] = traceback.format_exc()
            if "status" not in line:
                await refusal(*((409, OUT_OF_MEMORY) if is_out_of_memory(error) else (500, _FAILED)))(
                    scope, receive, noting
                )
        seconds = time.perf_counter() - started
        self._metrics.answered(getattr(scope.get("route"), "path", "other"), line.get("status", 499), seconds)
        self._settings.log(line | {"request_seconds": round(seconds, 4)})

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        token = self._settings.token
        if is_loopback(self._settings.host):
            # A web page can reach loopback: by pointing its own name here, or by posting across sites.
            port = _local_port(headers.get("host", ""))
            if port is None:
                return refusal(403, "The Host header must name this machine, as localhost or 127.0.0.1.")
            if "origin" in headers and _local_port(headers["origin"].removeprefix("http://")) != port:
                return refusal(403, "Requests from another Origin are refused.")
        scheme, _, offered = headers.get("authorization", "").partition(" ")
        knows = token and scheme.lower() == "bearer" and hmac.compare_digest(offered.encode(), token.encode())
        if token and not knows and scope["path"] not in _OPEN:
            return refusal(401, "Send the header Authorization: Bearer TOKEN", {"WWW-Authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > (most := _largest(scope)):
            return refusal(413, f"A body may have {most:,} bytes at most.")
        if self._stopping() and scope["method"] == "POST":
            return refusal(503, str(StoppingError()), {"Retry-After": "10", "Connection": "close"})
        return None


def _largest(scope: Scope) -> int:
    return LARGEST_WITH_IMAGES if scope["path"] == "/generate" else LARGEST_BODY


def _local_port(authority: str) -> str | None:
    match = re.fullmatch(r"(?:\[([0-9a-f:]+)\]|([a-z0-9.]+))(?::([0-9]{1,5}))?", authority.lower())
    return (match[3] or "80") if match and is_loopback(match[1] or match[2]) else None
