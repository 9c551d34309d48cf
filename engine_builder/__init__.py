"""Diffusion models on TensorRT: build engines once, and find them again. docs/python.md is the guide."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine_builder.api import ensure, explain, find, push, refresh
    from engine_builder.cache.explanation import Explanation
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
    from engine_builder.models.spec import Spec
    from engine_builder.pipelines.blocks.acceleration import Acceleration, accelerate
    from engine_builder.pipelines.bundles.read import open_bundle
    from engine_builder.pipelines.bundles.write import write_bundle
    from engine_builder.pipelines.engines import Engines
    from engine_builder.plans.plan import Engine
    from engine_builder.weights.in_memory import InMemory

# ONNX Runtime otherwise stores an identifier of this machine, and reports on each model that it runs.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "Acceleration",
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
    "accelerate",
    "ensure",
    "explain",
    "find",
    "open_bundle",
    "push",
    "refresh",
    "write_bundle",
]
_NAMES_BY_MODULE = {
    "api": ("ensure", "explain", "find", "push", "refresh"),
    "pipelines.blocks.acceleration": ("Acceleration", "accelerate"),
    "pipelines.bundles.read": ("open_bundle",),
    "pipelines.bundles.write": ("write_bundle",),
    "core.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "core.events": ("Event",),
    "pipelines.engines": ("Engines",),
    "plans.plan": ("Engine",),
    "cache.explanation": ("Explanation",),
    "models.spec": ("Spec",),
    "weights.in_memory": ("InMemory",),
}


def __getattr__(name: str) -> Any:
    """Import each name on first use, so that the command can take care of Ctrl-C before any slow import."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
