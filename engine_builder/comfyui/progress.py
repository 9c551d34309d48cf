"""Connect a build to ComfyUI's progress bar, its Cancel button and our node's status."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.utils
from comfy import model_management

from engine_builder.comfyui.status import Status, log
from engine_builder.core.errors import CancelledError
from engine_builder.core.events import Event

_STAGES = {
    "export": ("reading the model's layers", 5, 30),
    "clean": ("tidying the graph", 30, 40),
    "compile": ("compiling", 40, 90),
    "trial": ("trying the plan", 90, 95),
    "publish": ("saving the plan", 95, 100),
}
"""Each stage's description, and the percentages at which it starts and ends."""
_REASONS = {
    "TensorRT": "TensorRT has been updated",
    "plan revision": "the node has been updated",
    "driver": "the GPU's driver has changed",
    **dict.fromkeys(("gpu", "GPUs"), "the stored one is for another GPU"),
    "residuals": "ControlNets need one of their own",
    **dict.fromkeys(("precision", "quantization"), "none has been built in this precision yet"),
}
"""A user's words for a difference between the plan that is needed and a stored one."""


class BuildProgress:
    """A listener and a cancel flag for builds. It reports to whichever node it is following."""

    def __init__(self) -> None:
        self._status = Status(None)
        self._headline = ""
        self._reason = ""
        self._bar: Any = None

    @contextlib.contextmanager
    def following(self, status: Status, reason: str = "") -> Iterator[None]:
        """Report to this node. ``reason`` says why a build is needed, where the node knows better than the cache."""
        self._status, self._reason, self._headline, self._bar = status, reason, "", None
        try:
            yield
        except CancelledError:
            model_management.throw_exception_if_processing_interrupted()
            raise
        finally:
            if self._bar:
                status.show_for_now("")

    def __call__(self, event: Event) -> None:
        if event.kind == "warning":
            log.warning("trt-build: %s", event.message)
        elif event.kind == "note" and event.stage == "build":
            self._start_build(event.part, self._reason or _plain_reason(event.differences))
        elif event.stage in _STAGES:
            description, start, end = _STAGES[event.stage]
            fraction = 1 if event.kind == "finished" else event.fraction or 0
            self._status.show_for_now(f"{self._headline or f'Looking for a plan for {event.part}.'} Now {description}.")
            self._bar = self._bar or comfy.utils.ProgressBar(100)
            self._bar.update_absolute(max(self._bar.current, int(start + fraction * (end - start))))

    def _start_build(self, part: str, reason: str) -> None:
        self._headline = f"Building a plan for {part}, because {reason}."
        log.info("trt-build: %s", self._headline)
        self._status.show_for_now(self._headline)

    def is_set(self) -> bool:
        return bool(model_management.processing_interrupted())


def _plain_reason(differences: tuple[str, ...]) -> str:
    reasons = (why for name, why in _REASONS.items() if name in differences)
    return next(reasons, "none has been built for this kind of model yet")
