"""The middleware that every request passes through. It checks who is asking, limits the body, and logs a line."""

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

from engine_builder.server.configuration import Configuration, is_loopback
from engine_builder.server.errors import Failure, StoppingError, failure_of
from engine_builder.server.metrics import Metrics

MAX_BODY_BYTES = 1_000_000
MAX_BODY_BYTES_WITH_IMAGES = 24_000_000
BODY_TIMEOUT_SECONDS = 10
"""The whole body must arrive within this time."""
_CLIENT_CLOSED_REQUEST = 499
"""A request that got no response is counted under this status."""
_PUBLIC_PATHS = ("/health", "/ready", "/docs", "/openapi.json")
"""These need no token. They hold no data, and neither a health probe nor a browser's address bar sends one."""
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via"})
_FORM_PATHS = ("/v1/images/edits", "/v1/videos")
_PATHS_WITH_IMAGES = ("/generate", "/generations", "/v1/images/generations", *_FORM_PATHS)
_AUTHORITY = re.compile(r"(?:\[(?P<ipv6>[0-9a-f:]+)\]|(?P<host>[a-z0-9.]+))(?::(?P<port>[0-9]{1,5}))?")


class Guard:
    """ASGI middleware that refuses requests which are not allowed, and times and logs all requests."""

    def __init__(self, app: ASGIApp, config: Configuration, metrics: Metrics, is_stopping: Callable[[], bool]) -> None:
        self._app_by_body_limit = {
            limit: RequestBodyLimitMiddleware(app, limit) for limit in (MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES)
        }
        self._metrics = metrics
        self._is_stopping = is_stopping
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        log_line = {"method": scope["method"], "path": scope["path"][:300]}
        scope["log"] = log_line  # A route may add fields to it.

        async def send_and_record_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                log_line["status"] = message["status"]
            await send(message)

        try:
            await self._respond(scope, _BodyReader(scope, receive), send_and_record_status)
        except Exception as error:
            log_line["traceback"] = traceback.format_exc()
            if "status" not in log_line:
                await failure_of(error).response(scope)(scope, receive, send_and_record_status)
        seconds = time.perf_counter() - started
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.record_request(route, log_line.get("status", _CLIENT_CLOSED_REQUEST), seconds)
        self._config.log(log_line | {"request_seconds": round(seconds, 4)})

    async def _respond(self, scope: Scope, body: "_BodyReader", send: Send) -> None:
        """Refuse the request, or else pass it on to the app."""
        refusal = self._refusal(scope)
        if refusal is None:
            app = self._app_by_body_limit[_body_limit(scope)]
            await app(scope, body.receive, send)
            return
        if refusal.status_code == 503:
            # Closing the connection with the body unread would reset it, and the client would lose the answer.
            await body.discard()
        await refusal(scope, body.receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        """Return the error response for a request that may not go on, or None if it may."""
        headers = Headers(scope=scope)
        if is_loopback(self._config.host):
            # A web page can reach loopback, by pointing its own domain name here or by posting across sites.
            port = _loopback_port(headers.get("host", ""))
            if port is None:
                failure = Failure(403, "The Host header must name this machine, as localhost or 127.0.0.1.")
                return failure.response(scope)
            if "origin" in headers and _loopback_port(headers["origin"].removeprefix("http://")) != port:
                return Failure(403, "Requests from another Origin are refused.").response(scope)
        token = self._config.token
        if not token and not _PROXY_HEADERS.isdisjoint(headers.keys()) and scope["path"] not in _PUBLIC_PATHS:
            return Failure(403, "A request through a proxy needs a token, and this server has none.").response(scope)
        if token and not _has_token(headers, token) and scope["path"] not in _PUBLIC_PATHS:
            failure = Failure(401, "Send the header Authorization: Bearer TOKEN")
            return failure.response(scope, {"WWW-Authenticate": "Bearer"})
        limit = _body_limit(scope)
        if int(headers.get("content-length", 0)) > limit:
            return Failure(413, f"A body may have {limit:,} bytes at most.").response(scope)
        if self._is_stopping() and scope["method"] == "POST":
            return failure_of(StoppingError()).response(scope, {"Connection": "close"})
        return None


class _BodyReader:
    """Receives one request's messages, and refuses a body that comes too slowly or has too many JSON values."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        # A form's files may hold any bytes, and its parser limits the number of its values.
        self._is_form = scope["path"] in _FORM_PATHS and is_form(Headers(scope=scope))
        self._deadline: float | None = asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS
        self._delimiter_count = 0

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout_at(self._deadline):
                message = await self._receive()
        except TimeoutError:
            problem = f"A body must arrive within {BODY_TIMEOUT_SECONDS} s."
            raise HTTPException(408, problem, {"Connection": "close"}) from None
        # Once parsed, many small values take far more memory than an image of the same length.
        chunk = message.get("body", b"")
        self._delimiter_count += chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
        if self._delimiter_count > MAX_BODY_BYTES and not self._is_form:
            raise HTTPException(413, "A body may be this large only for its images.")
        if not message.get("more_body"):
            self._deadline = None  # Only a disconnect can follow the body, and it may come at any time.
        return message

    async def discard(self) -> None:
        """Read the body and drop it. Give up silently if it breaks a limit."""
        with contextlib.suppress(HTTPException):
            message = await self.receive()
            while message.get("more_body"):
                message = await self.receive()


def is_form(headers: Headers) -> bool:
    media_type, _, _ = headers.get("content-type", "").partition(";")
    return media_type.strip().lower() == "multipart/form-data"


def _has_token(headers: Headers, token: str) -> bool:
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(offered.encode(), token.encode())


def _body_limit(scope: Scope) -> int:
    return MAX_BODY_BYTES_WITH_IMAGES if scope["path"] in _PATHS_WITH_IMAGES else MAX_BODY_BYTES


def _loopback_port(authority: str) -> str | None:
    """Return the port in a ``host[:port]`` text, or None unless the host is a loopback address or ``localhost``."""
    match = _AUTHORITY.fullmatch(authority.lower())
    if not match or not is_loopback(match["ipv6"] or match["host"]):
        return None
    return match["port"] or "80"
