"""Describe what a capture has read in terms that mean the same in another process.

Within a process, classes and functions are compared by identity. Here they are known by their names and their code.
"""

import enum
import functools
import hashlib
import logging
import re
import sys
import types
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_DEPTH = 32


class UnportableError(Exception):
    """A value has no description that another process could check."""


class Identical:
    """This is equal only to another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(16384)
def code_digest(code: types.CodeType) -> str:
    """The digest leaves out the file and the lines, so it is the same wherever the package is installed."""
    signature = (code.co_qualname, code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags)
    names = (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
    return fingerprint((signature, names, code.co_code, code.co_exceptiontable, code.co_consts))[:16]


def fingerprint(value: Any) -> str:
    return hashlib.sha256(ascii(_describe(value, 0)).encode()).hexdigest()


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def module_of(namespace: dict[str, Any]) -> str | None:
    """Return the name of the module whose globals these are."""
    name = namespace.get("__name__")
    return name if isinstance(name, str) and getattr(sys.modules.get(name), "__dict__", None) is namespace else None


def _describe(value: Any, depth: int) -> Any:
    if type(value) in (str, int, bool, float, bytes, type(None)):
        return value
    if depth > _MAX_DEPTH:
        raise UnportableError
    describe = functools.partial(_describe, depth=depth + 1)
    if isinstance(value, Identical):
        return describe(value.value)
    if isinstance(value, tuple | list):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(ascii(describe(item)) for item in value)
    if isinstance(value, dict):
        return module_of(value) or describe(list(value.items()))
    if isinstance(value, type):
        return list(map(class_name, value.__mro__))
    if isinstance(value, types.CodeType):
        return code_digest(value)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, logging.Logger):  # Its text has its level, and it does not work out a result.
        return value.name
    if isinstance(value, enum.Enum):
        return [value.name, describe(value.value)]
    if isinstance(value, re.Pattern):  # Its text is cut short.
        return [value.pattern, value.flags]
    text, has_address = _ADDRESS.subn("", repr(value))
    is_ours = type(value).__module__.startswith("engine_builder.")  # A call's options are checked by their own means.
    state = getattr(value, "__dict__", None) if has_address and not is_ours else None
    return [class_name(type(value)), getattr(value, "__module__", None), text, describe(state)]
