"""Print results on standard output, and show progress on standard error."""

import contextlib
import json
import logging
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import click
import msgspec

from engine_builder.core.events import Event, Listener

_SECONDS_BETWEEN_LINES = 10


class _LibraryLog(logging.Handler):
    def __init__(self, listener: Listener) -> None:
        super().__init__(logging.WARNING)
        self._listener = listener

    def emit(self, record: logging.LogRecord) -> None:
        library = record.name.partition(".")[0]
        logging.getLogger(library).handlers[:] = [self]  # As it is imported, a library adds a handler that prints.
        if "requires torchvision" not in (message := record.getMessage()):  # It says so of classes that no one uses.
            self._listener(Event("note", library, message=" ".join(message.split())[:500]))


@contextlib.contextmanager
def libraries_reporting_to(listener: Listener) -> Iterator[None]:
    """Turn what diffusers and its kin log or warn of into events. Deprecations are for their developers."""

    def show_warning(message: Warning | str, *where: Any) -> None:
        listener(Event("warning", message=" ".join(str(message).split())[:500]))

    loggers = [logging.getLogger(name) for name in ("diffusers", "transformers", "peft", "huggingface_hub")]
    handlers = [logger.handlers for logger in loggers]
    with warnings.catch_warnings():
        for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
            warnings.simplefilter("ignore", category)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        for logger in loggers:
            logger.handlers, logger.propagate = [_LibraryLog(listener)], False
        try:
            yield
        finally:
            for logger, own in zip(loggers, handlers, strict=True):
                logger.handlers = own


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str)))


def print_result(as_json: bool, value: object, text: object) -> None:
    """Print ``value`` under ``--json``, and ``text`` otherwise."""
    if as_json:
        print_json(value)
    else:
        click.echo(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    for row in table:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        click.echo("  ".join(padded_cells).rstrip())


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file or a manifest cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextlib.contextmanager
def progress() -> Iterator[Listener]:
    """Yield a listener that shows events as live rows on a terminal, and as plain lines elsewhere.

    It shows each note and warning only once, since a command may resolve its request more than once.
    """
    with contextlib.ExitStack() as stack:
        show: Listener = _LiveProgress(stack) if sys.stderr.isatty() else _LineProgress()
        shown_messages: set[Event] = set()

        def show_unless_repeated(event: Event) -> None:
            if event not in shown_messages:
                show(event)
            if event.kind in ("note", "warning"):
                shown_messages.add(event)

        stack.enter_context(libraries_reporting_to(show_unless_repeated))
        yield show_unless_repeated


def _join_nonempty(*texts: str) -> str:
    return ": ".join(text for text in texts if text)


def _message_line(event: Event) -> str:
    """Return the line that shows a note or a warning."""
    prefix = "warning" if event.kind == "warning" else ""
    return _join_nonempty(prefix, event.part, event.message)


class _LineProgress:
    """A listener that prints a line at the start and end of each stage, and one every ten seconds in between."""

    def __init__(self) -> None:
        self._start_times: dict[tuple[str, str], float] = {}
        self._last_line_times: dict[tuple[str, str], float] = {}

    def __call__(self, event: Event) -> None:
        now = time.monotonic()
        step = (event.part, event.stage)
        label = _join_nonempty(event.part, event.stage)
        if event.kind == "started":
            self._start_times[step] = now
            line = f"{label} {event.message}".rstrip()
        elif event.kind == "finished":
            line = f"{label} done in {now - self._start_times[step]:.1f} s"
        elif event.kind == "progress":
            if now - self._last_line_times[step] < _SECONDS_BETWEEN_LINES:
                return
            line = f"{label} {event.fraction or 0:.0%} {event.message}"
        else:
            line = _message_line(event)
        self._last_line_times[step] = now
        click.echo(line, err=True)


class _LiveProgress:
    """A listener that keeps a live row for each part and stage.

    rich is imported when the first stage starts, so that a cache hit does not pay for it.
    """

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._display: Any = None
        self._rows: dict[tuple[str, str], Any] = {}

    def __call__(self, event: Event) -> None:
        step = (event.part, event.stage)
        if event.kind == "started":
            if self._display is None:
                self._display = self._stack.enter_context(_rich_display())
            self._rows[step] = self._display.add_task(event.part, total=None, stage=event.stage, detail=event.message)
        elif event.kind == "progress":
            fraction = min(event.fraction or 0, 0.99)  # Only a finished stage shows a full bar.
            self._display.update(self._rows[step], total=1, completed=fraction, detail=event.message)
        elif event.kind == "finished":
            self._display.update(self._rows[step], total=1, completed=1, detail="")
        elif self._display:
            self._display.console.print(_message_line(event), markup=False, highlight=False, emoji=False)
        else:
            click.echo(_message_line(event), err=True)


def _rich_display() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        TextColumn("{task.fields[stage]}", markup=False),
        BarColumn(20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[detail]:.36}", markup=False),
        console=Console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=4,
    )
