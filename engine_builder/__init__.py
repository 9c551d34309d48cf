"""Stable Diffusion on TensorRT: build engines once, and find them again. docs/library.md is the guide."""

from engine_builder.api import Engines, ensure, explain, find, push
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
    "write_bundle",
]
