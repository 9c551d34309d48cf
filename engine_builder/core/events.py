"""How slow work reports progress and learns that it should stop."""

import warnings
from collections.abc import Callable
from typing import Literal, Protocol

import msgspec

from engine_builder.core.errors import CancelledError

Kind = Literal["started", "progress", "finished", "note", "warning"]


class Event(msgspec.Struct, frozen=True):
    """One step of a request. ``part`` is empty where it concerns the whole request."""

    kind: Kind
    part: str = ""
    stage: str = ""
    message: str = ""
    fraction: float | None = None


Listener = Callable[[Event], None]


class Flag(Protocol):
    """Anything that can be asked whether to stop, such as a ``threading.Event``."""

    def is_set(self) -> bool: ...


class Reporter(msgspec.Struct, frozen=True):
    """A listener and a cancel flag, passed down together. Each report is a point of cancellation."""

    listener: Listener | None = None
    cancel: Flag | None = None

    def check(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise CancelledError("Cancelled.")

    def send(self, event: Event) -> None:
        self.check()
        if self.listener is not None:
            self.listener(event)

    def warn(self, message: str, part: str = "") -> None:
        """What may give a wrong image never passes in silence, even with nobody listening for events."""
        if self.listener:
            self.send(Event("warning", part, message=message))
        else:
            warnings.warn(message, stacklevel=2)

    def __call__(
        self, kind: Kind, part: str = "", stage: str = "", message: str = "", fraction: float | None = None
    ) -> None:
        self.send(Event(kind, part, stage, message, fraction))


SILENT = Reporter()
