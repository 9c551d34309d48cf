"""Events and reporters, through which slow work reports its progress and learns that it should stop."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Literal, Protocol

import msgspec

from engine_builder.core.errors import CancelledError

EventKind = Literal["started", "progress", "finished", "note", "warning"]


class Event(msgspec.Struct, frozen=True):
    """One step of a request. ``part`` is empty where it concerns the whole request."""

    kind: EventKind
    """One of ``started``, ``progress``, ``finished``, ``note`` and ``warning``."""
    part: str = ""
    stage: str = ""
    """The step of the work, such as ``hash``, ``export`` or ``compile``."""
    message: str = ""
    fraction: float | None = None
    """How much of the stage is done, from 0 to 1, if that is known."""
    differences: tuple[str, ...] = ()
    """The note that starts a build names the fields in which the nearest cached plan differs."""


Listener = Callable[[Event], None]


class CancelFlag(Protocol):
    """Anything that can be asked whether to stop, such as a ``threading.Event``."""

    def is_set(self) -> bool: ...


class Reporter(msgspec.Struct, frozen=True):
    """A listener and a cancel flag, which are passed down together. The flag is checked at every report."""

    listener: Listener | None = None
    cancel: CancelFlag | None = None

    def check(self) -> None:
        """Raise ``CancelledError`` if the caller has asked to stop."""
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError("Cancelled.")

    def send(self, event: Event) -> None:
        """Give the event to the listener, unless the caller has asked to stop. A warning never goes unheard."""
        self.check()
        if self.listener is not None:
            self.listener(event)
        elif event.kind == "warning":
            warnings.warn(event.message, stacklevel=3)

    def warn(self, message: str, part: str = "") -> None:
        self.send(Event("warning", part, message=message))

    def __call__(
        self, kind: EventKind, part: str = "", stage: str = "", message: str = "", fraction: float | None = None
    ) -> None:
        self.send(Event(kind, part, stage, message, fraction))


SILENT = Reporter()
"""This reports no progress, but still gives warnings through Python's ``warnings``."""
DISCARD = Reporter(lambda event: None)
"""This drops warnings too, for work whose warnings are given elsewhere."""


class Relay:
    """Send events to a reporter that can be changed, for objects that outlive the request that made them."""

    def __init__(self, default: Reporter) -> None:
        self._current = default
        self.report = Reporter(lambda event: self._current.send(event), cancel=self)

    def is_set(self) -> bool:
        return self._current.cancel is not None and self._current.cancel.is_set()

    @contextlib.contextmanager
    def to(self, reporter: Reporter) -> Iterator[None]:
        before, self._current = self._current, reporter
        try:
            yield
        finally:
            self._current = before
