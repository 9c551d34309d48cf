"""Stable Diffusion on TensorRT: build engines once, and find them again. docs/library.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine_builder.api import Engines, ensure, explain, find, push, refresh
    from engine_builder.bundle.read import open_bundle
    from engine_builder.bundle.write import write_bundle
    from engine_builder.core.errors import (
        BuildError,
        CacheMissError,
        CancelledError,
        DamagedEngineError,
        Error,
        InputError,
        NumericsError,
        RemoteError,
        ShapeError,
        UnsupportedSystemError,
    )
    from engine_builder.core.events import Event
    from engine_builder.plans.plan import Engine
    from engine_builder.resolve.explanation import Explanation
    from engine_builder.spec import Spec
    from engine_builder.weights.held import InMemory

__all__ = [
    "BuildError",
    "CacheMissError",
    "CancelledError",
    "DamagedEngineError",
    "Engine",
    "Engines",
    "Error",
    "Event",
    "Explanation",
    "InMemory",
    "InputError",
    "NumericsError",
    "RemoteError",
    "ShapeError",
    "Spec",
    "UnsupportedSystemError",
    "ensure",
    "explain",
    "find",
    "open_bundle",
    "push",
    "refresh",
    "write_bundle",
]
_MODULES = (
    "core.errors",
    "core.events",
    "spec",
    "plans.plan",
    "api",
    "resolve.explanation",
    "bundle.read",
    "bundle.write",
)


def __getattr__(name: str) -> Any:
    """Names are imported on use, so that the command can take care of Ctrl-C first."""
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := importlib.import_module(f"{__name__}.{module}"), name):
            return globals().setdefault(name, getattr(found, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
