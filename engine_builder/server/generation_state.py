"""The state of one generation, as its clients see it."""

import asyncio
import base64
import collections
import contextlib
import io
import threading
from typing import Any, NamedTuple

from engine_builder.core.errors import CancelledError
from engine_builder.core.events import Event, EventKind
from engine_builder.server.errors import Failure, failure_of
from engine_builder.server.operation import Operation

_MAX_CHECK_SECONDS = 10
"""An answer waits this long at most for its request to be checked, since that can include a download."""


class ClipForm(NamedTuple):
    size: str
    frames: int
    fps: float
    seed: int


class Generation(Operation):
    """A generation's status, events and outcome."""

    def __init__(self, generation_id: str, previews_per_image: int = 0) -> None:
        super().__init__(generation_id)
        self.previews_per_image = previews_per_image
        self.previews: collections.deque[dict[str, Any]] = collections.deque()
        """These have not been sent yet. Each has a ``png``, its image's ``seed``, and its ``index`` for that image."""
        self.fraction = 0.0
        self.result: dict[str, Any] | None = None
        """This is the JSON that ``Images`` describes."""
        self.clip: ClipForm | None = None
        """What a request for video is expected to make, and then what it has made."""
        self.mp4: bytes | None = None
        self.failure: Failure | None = None
        self.checked = asyncio.Event()
        """This is set once the request has been found good, or has ended."""
        self.ended = asyncio.Event()
        self._status_lock = threading.Lock()

    def start(self) -> None:
        """Note that the worker thread has taken the generation up."""
        with self._status_lock:
            if self.active:
                self.status = "running"

    def record(self, event: Event) -> None:
        """Keep an event for the generation's clients, and note how far the sampler has come."""
        if not self.active:  # It was cancelled, and the rest of its batch goes on.
            return
        if event.stage == "generate" and event.fraction is not None:
            self.fraction = event.fraction
        super().record(event)

    def add_preview(self, seed: int, index: int, image: Any) -> None:
        if not self.cancel.is_set():
            buffer = io.BytesIO()
            image.save(buffer, "PNG", compress_level=1)  # The sampler waits for this.
            self.previews.append({"png": base64.b64encode(buffer.getvalue()).decode(), "seed": seed, "index": index})

    def messages(self, kind: EventKind) -> list[str]:
        """Return the distinct messages of the events of one kind."""
        return list(dict.fromkeys(event.message for event in self._events if event.kind == kind))

    def end(self, outcome: dict[str, Any] | Exception) -> None:
        """Record the generation's images or its error, and set the final status. Call it from the event loop."""
        with self._status_lock:
            if isinstance(outcome, Exception):
                self.failure = failure_of(outcome)
                self.status = "cancelled" if isinstance(outcome, CancelledError) else "failed"
            else:
                self.clip, self.mp4 = outcome.pop("clip", (None, None))
                self.result = outcome
                self.status = "done"
        self.checked.set()
        self.ended.set()

    async def wait_until_checked(self) -> None:
        """Wait until a bad request would have been refused, so that it can get an error's status."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.checked.wait(), _MAX_CHECK_SECONDS)

    async def wait_until_ended(self) -> None:
        await self.ended.wait()

    def take_result(self) -> dict[str, Any]:
        """Return the images of a generation that is done, and stop keeping them."""
        result, self.result = self.result, None
        assert result is not None
        return result

    def state(self) -> dict[str, Any]:
        """Return the JSON that ``GenerationState`` describes."""
        error = {"message": self.failure.message} if self.failure else None
        return {"id": self.id, "status": self.status, "fraction": self.fraction, "result": self.result, "error": error}
