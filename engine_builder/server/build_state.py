"""The state of one build, as its clients see it."""

import time
from collections.abc import Mapping
from typing import Any

from engine_builder.cache.listing import engine_json
from engine_builder.core.errors import CancelledError, Error
from engine_builder.core.events import Event
from engine_builder.plans.plan import Engine
from engine_builder.server.operation import Operation


class Build(Operation):
    """A build's status, events and outcome."""

    def __init__(self, build_id: str) -> None:
        super().__init__(build_id)
        self.engines: dict[str, dict[str, Any]] = {}
        self.error: Error | None = None
        # These two are keyed by part and stage.
        self.stage_seconds: dict[tuple[str, str], float] = {}
        self._started_at: dict[tuple[str, str], float] = {}

    def record(self, event: Event) -> None:
        """Keep an event for the build's clients, and time its stage."""
        now = time.monotonic()
        stage = (event.part, event.stage)
        if event.kind == "started":
            self._started_at[stage] = now
        elif event.kind == "finished":
            self.stage_seconds[stage] = now - self._started_at[stage]
        super().record(event)

    def end(self, outcome: Mapping[str, Engine] | Error) -> None:
        """Record the build's engines or its error, and set the final status."""
        if isinstance(outcome, Error):
            self.error = outcome.without_traceback()
            self.status = "cancelled" if isinstance(outcome, CancelledError) else "failed"
        else:
            self.engines = {part: engine_json(engine) for part, engine in outcome.items()}
            self.status = "done"

    def state(self) -> dict[str, Any]:
        """Return the JSON that ``BuildState`` describes."""
        status = self.status  # ``end`` sets the status last, so a final status that is read first has its outcome.
        error = {"message": str(self.error)} if self.error else None
        return {"id": self.id, "status": status, "engines": self.engines, "error": error}
