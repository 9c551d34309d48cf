"""Tell the code and the objects that a capture must watch from those of libraries that only compute."""

import functools
import types
from typing import Any

_COMPUTING = frozenset(
    {
        *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg", "dataclasses"),
        *("decimal", "enum", "fractions", "functools", "heapq", "inspect", "itertools", "math", "numbers", "operator"),
        *("re", "sre", "statistics", "string", "types", "typing", "typing_extensions", "weakref", "weakrefset"),
        *("einops", "mpmath", "numpy", "packaging", "sympy", "torch", "pybind11_builtins", "engine_builder"),
    }
)
_MUTED = frozenset({"importlib", "frozen_importlib", "inspect", "logging", "re", "sympy", "warnings"})
_MUTED_PARTS = ("torch.fx.", "torch._subclasses.", "torch._guards", "torch._logging")
"""None of the code that these call is the block's."""
_WATCHED_PARTS = ("torch.nn.modules.", "torch.nn.utils.", "numpy.random")
_WATCHED_BUILTINS = frozenset({"breakpoint", "eval", "exec", "globals", "input", "open", "print"})


def _package(module_name: str) -> str:
    return module_name.partition(".")[0].lstrip("_")


@functools.cache
def only_computes(module_name: str) -> bool:
    """Say whether a module's functions can be trusted to depend on their arguments alone."""
    if module_name.startswith(_WATCHED_PARTS) and module_name != "torch.nn.modules.module":
        return False
    return _package(module_name) in _COMPUTING | _MUTED or module_name.startswith("namedtuple_")


@functools.cache
def is_muted(module_name: str) -> bool:
    return _package(module_name) in _MUTED or module_name.startswith(_MUTED_PARTS)


def builtin_only_computes(function: Any) -> bool:
    """The same for a function that is written in C, whose work cannot be seen."""
    module_name = str(getattr(function.__self__, "__name__", None) or function.__module__ or "builtins")
    if isinstance(function.__self__, type):
        module_name = function.__self__.__module__
    return only_computes(module_name) and not (module_name == "builtins" and function.__name__ in _WATCHED_BUILTINS)


@functools.lru_cache(1024)
def has_hidden_state(cls: type) -> bool:
    """Say whether an instance holds more than its attributes and its items, as a file or a generator does."""
    if cls is object:
        return False
    known = ("object", "dict", "list", "tuple", "set", "frozenset", "deque", "OrderedDict", "defaultdict", "Generic")
    bases = [base for base in cls.__mro__ if base.__name__ not in (*known, "SimpleNamespace", "partial")]
    is_in_c = (isinstance(vars(base).get("__new__"), types.BuiltinFunctionType) for base in bases)
    is_in_python = (base.__flags__ & (1 << 9) and not base.__flags__ & (1 << 8) for base in bases)  # Heap, mutable.
    return any(is_in_c) or not all(is_in_python)
