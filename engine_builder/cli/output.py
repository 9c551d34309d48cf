"""What the command shows: results on standard output, and progress on standard error."""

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


def silence_libraries() -> None:
    """Commands that run torch and diffusers in their own process keep those libraries' chatter from the user."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value, enc_hook=str)))


def print_result(as_json: bool, value: object, text: object) -> None:
    if as_json:
        print_json(value)
    else:
        click.echo(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    combinations = [[printable(str(combination)) for combination in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*combinations, strict=True)]
    for row in combinations:
        click.echo("  ".join(combination.ljust(width) for combination, width in zip(row, widths, strict=True)).rstrip())


def printable(text: str) -> str:
    """A name from a file or a manifest must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@contextlib.contextmanager
def progress() -> Iterator[Listener]:
    with contextlib.ExitStack() as stack:
        show: Listener = _Live(stack) if sys.stderr.isatty() else _Lines()
        said: set[Event] = set()

        def once(event: Event) -> None:
            """A command may resolve its request more than once, and should not repeat itself."""
            if event not in said:
                show(event)
            if event.kind in ("note", "warning"):
                said.add(event)

        yield once


def _text(event: Event) -> str:
    return ": ".join(filter(None, ["warning" if event.kind == "warning" else "", event.part, event.message]))


class _Lines:
    """A line at the start and end of each stage, and one every ten seconds in between."""

    def __init__(self) -> None:
        self._started: dict[tuple[str, str], float] = {}
        self._shown: dict[tuple[str, str], float] = {}

    def __call__(self, event: Event) -> None:
        now = time.monotonic()
        step = (event.part, event.stage)
        label = ": ".join(filter(None, (event.part, event.stage)))
        if event.kind == "started":
            self._started[step] = now
            line = f"{label} {event.message}".rstrip()
        elif event.kind == "finished":
            line = f"{label} done in {now - self._started[step]:.1f} s"
        elif event.kind == "progress":
            if now - self._shown[step] < 10:
                return
            line = f"{label} {event.fraction or 0:.0%} {event.message}"
        else:
            line = _text(event)
        self._shown[step] = now
        click.echo(line, err=True)


class _Live:
    """A row for each part and stage. rich is imported at the first one, so a cache hit does not pay for it."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._display: Any = None
        self._rows: dict[tuple[str, str], Any] = {}

    def __call__(self, event: Event) -> None:
        step = (event.part, event.stage)
        if event.kind == "started":
            self._display = self._display or self._stack.enter_context(_display())
            self._rows[step] = self._display.add_task(event.part, total=None, stage=event.stage, detail=event.message)
        elif event.kind == "progress":
            self._display.update(
                self._rows[step], total=1, completed=min(event.fraction or 0, 0.99), detail=event.message
            )
        elif event.kind == "finished":
            self._display.update(self._rows[step], total=1, completed=1, detail="")
        elif self._display:
            self._display.console.print(_text(event), markup=False, highlight=False, emoji=False)
        else:
            click.echo(_text(event), err=True)


def _display() -> Any:
    from rich import progress as rich
    from rich.console import Console

    part, stage, detail = (
        rich.TextColumn(text, markup=False)
        for text in ("{task.description}", "{task.fields[stage]}", "{task.fields[detail]:.36}")
    )
    columns = (part, stage, rich.BarColumn(20), rich.TaskProgressColumn(), rich.TimeElapsedColumn(), detail)
    return rich.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)
