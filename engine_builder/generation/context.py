"""What a request has in common with others: its cache, its runtime and its listener."""

import dataclasses
from collections.abc import Callable
from typing import Any

from engine_builder.api import EngineCache
from engine_builder.core.events import Reporter
from engine_builder.models.spec import Spec


@dataclasses.dataclass(frozen=True)
class Context:
    """Where a request's model runs, and where its plans come from."""

    cache: EngineCache
    runtime: str
    report: Reporter
    build: bool = True
    takes_cached_swappable: bool = False
    """Whether cached swappable plans serve if there are no baked ones, and the options ask for neither."""
    stays_loaded: bool = False
    """Whether the loaded model will draw many times, and perhaps with other LoRAs."""
    known_tokenizers: Callable[[Spec], dict[str, Any] | None] = lambda spec: None
