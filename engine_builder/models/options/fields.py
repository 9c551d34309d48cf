"""Declare an option once, as a dataclass's field. The command, recipes and the service all read these."""

import dataclasses
from typing import Any, NamedTuple


class Option(NamedTuple):
    name: str
    help: str
    flag: str
    """Its name on the command line, without the dashes."""
    metavar: str | None
    type: Any
    """The type of one value on the command line."""
    json: Any
    """The type of the whole field in a request."""
    repeats: int
    """How often it may be given, or 0 if it is no list."""
    path: bool
    """Whether it names files."""
    code: bool
    """Whether it decides what code runs, so that no client of the service may set it."""


def option(
    default: Any,
    help: str,
    *,
    flag: str = "",
    metavar: str | None = None,
    type: Any = str,
    json: Any = None,
    repeats: int = 0,
    path: bool = False,
    code: bool = False,
    secret: bool = False,
) -> Any:
    """Return a field. ``secret`` keeps it out of ``repr``."""
    json = json or (list[type] if repeats else type)
    declared = Option("", help, flag, metavar, type, json, repeats, path, code)
    return dataclasses.field(default=default, repr=not secret, metadata={"option": declared})


def options_of(cls: Any) -> dict[str, Option]:
    declared = {field.name: field.metadata["option"] for field in dataclasses.fields(cls) if "option" in field.metadata}
    return {name: each._replace(name=name, flag=each.flag or name.replace("_", "-")) for name, each in declared.items()}
