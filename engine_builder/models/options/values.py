"""Check the plain values of options: numbers, choices, lists and paths."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from engine_builder.core.errors import InputError

MAX_NAME_LENGTH = 8192
_MAX_ITEMS = 64
_MAX_DEPTH = 3


def as_tuple(value: object, option: str, max_count: int) -> Sequence[Any]:
    """Return the values of a repeatable option, which may be given as None, as one value or as a list."""
    if value is None:
        return ()
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(items) > max_count:
        raise InputError(f"{option} may be given {max_count} times at most.")
    return items


def check_length(value: object, option: str, depth: int = 0) -> None:
    """Refuse a huge value. Call this first, so that no later check or message has to cope with one."""
    if isinstance(value, str | os.PathLike) and len(os.fspath(value)) > MAX_NAME_LENGTH:
        raise InputError(f"{option} may have {MAX_NAME_LENGTH} characters at most.")
    if isinstance(value, int) and value.bit_length() > 64:
        raise InputError(f"{option} is far too large.")
    if isinstance(value, tuple | list | dict):
        if len(value) > _MAX_ITEMS or depth >= _MAX_DEPTH:
            raise InputError(
                f"{option} may list {_MAX_ITEMS} items at most, in lists that are no more than {_MAX_DEPTH} deep."
            )
        items = [*value.keys(), *value.values()] if isinstance(value, dict) else value
        for item in items:
            check_length(item, option, depth + 1)


def check_number(value: object, option: str, minimum: int, maximum: int) -> None:
    """Check that the value is a whole number within these limits. A bool does not count as one."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        hint = " Leave out the quotes." if isinstance(value, str) and value.isdigit() else ""
        check_length(value, option)
        raise InputError(f"{option} must be a whole number from {minimum} to {maximum}, not {value!r}.{hint}")


def check_choice(value: object, option: str, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{option} {value!r} is not one of: {', '.join(allowed)}.")


def parse_choices(value: object, option: str, allowed: tuple[str, ...]) -> tuple[str, ...]:
    """Read a list of choices, or text with commas or spaces between them. Return them in the order of ``allowed``."""
    items = value if isinstance(value, tuple | list) else str(value).replace(",", " ").lower().split()
    for item in items:
        check_choice(item, option, allowed)
    return tuple(name for name in allowed if name in items)


def parse_path(value: object, option: str) -> str:
    """Return a name or path as text, without looking for the file."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InputError(f"{option} must be a name or a path, not {value!r}.")
    return text
