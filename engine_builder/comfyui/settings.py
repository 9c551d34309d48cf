"""The settings that a user chose on a node, and what they mean for a model that a plan cannot run."""

import contextlib
import dataclasses
import importlib.util
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from comfy.model_management import InterruptProcessingException

from engine_builder.comfyui.status import Status, describe_error, log, status_of
from engine_builder.core.errors import BuildError, DamagedEngineError, InputError, UnsupportedSystemError
from engine_builder.models.families.registry import MAX_TOKENS
from engine_builder.models.spec import Spec

KEY = "trt_build"
"""ComfyUI keeps our attachments, wrappers and callbacks under this key."""
BUILD_WIDER_PLAN = "build a wider plan"
RUN_IN_TORCH = "run in torch"
STOP = "stop"
IF_OUTSIDE_CHOICES = (BUILD_WIDER_PLAN, STOP)
IF_UNSUPPORTED_CHOICES = (RUN_IN_TORCH, STOP)


class CannotRunError(InputError):
    """A plan cannot reproduce something that this model does. The message names it."""


class TorchIsFasterError(CannotRunError):
    """A plan is right, but slower than torch. That never stops a run."""


class StoppedError(Exception):
    """The node's settings say to stop. Nothing falls back to torch after this."""


_CHANGED_NAMES = (ImportError, AttributeError, TypeError)
"""The nodes use private names of ComfyUI's. One that has gone, or takes other arguments, raises one of these."""
OBSTACLES = (InputError, UnsupportedSystemError, BuildError, DamagedEngineError, *_CHANGED_NAMES)
"""After any of these, torch can still do the work."""


@dataclass(frozen=True)
class NodeSettings:
    """The inputs of one node, and the node's id. A size of 0 means the family's default."""

    min_size: int = 0
    opt_size: int = 0
    max_size: int = 0
    batch: int = 4
    precision: str = "auto"
    if_outside: str = BUILD_WIDER_PLAN
    if_unsupported: str = RUN_IN_TORCH
    node: str | None = dataclasses.field(default=None, compare=False)

    @property
    def status(self) -> Status:
        return status_of(self.node)

    def spec(self, model: Any, default_precision: str | None = None, **fields: Any) -> Spec:
        """Return a spec for swappable plans. ``default_precision`` is used if the node's precision is ``auto``."""
        return Spec(
            model,
            min_size=self.min_size or None,
            opt_size=self.opt_size or None,
            max_size=self.max_size or None,
            batch=self.batch,
            tokens=MAX_TOKENS,
            precision=default_precision if self.precision == "auto" else self.precision,
            swappable=True,
            **fields,
        )

    def fall_back_or_stop(self, subject: str, error: Exception) -> None:
        """Say that the model or VAE runs in torch, or raise if the user chose to stop instead."""
        reason = describe_error(error)
        if isinstance(error, _CHANGED_NAMES):
            log.info("trt-build: this is where ComfyUI differs", exc_info=error)
            reason = f"this version of ComfyUI has changed something that the node uses ({reason}). Update the node"
        if isinstance(error, TorchIsFasterError):
            self.status.add_result(f"This {subject} runs in torch, because {reason}.")
            return
        self.stop_if_chosen(f"this {subject}", reason)
        self.status.add_result(f"This {subject} runs in torch, because {reason}.", logging.WARNING)

    def stop_if_chosen(self, subject: str, reason: str) -> None:
        """Raise ``StoppedError`` if the user would rather stop than have this run in torch."""
        if self.if_unsupported == STOP:
            raise StoppedError(
                f"TensorRT cannot run {subject}, because {reason}. To go on, set if_unsupported to '{RUN_IN_TORCH}'."
            )

    def show_ending(self, error: BaseException) -> None:
        """Say on our node why the work ended early, since ComfyUI marks only the node that was running."""
        if isinstance(error, InterruptProcessingException):
            self.status.add_result("The run was cancelled.", leads=True)
        elif isinstance(error, StoppedError):
            self.status.add_result(f"Stopped. {error}", logging.WARNING, leads=True)
        else:
            self.status.add_result(f"The run failed: {describe_error(error)[:300]}.", logging.WARNING, leads=True)

    @contextlib.contextmanager
    def showing_ending(self) -> Iterator[None]:
        """Call ``show_ending`` for any exception that passes through."""
        try:
            yield
        except BaseException as error:
            self.show_ending(error)
            raise


def runtime_for(device: torch.device) -> str:
    """Return the runtime that runs plans on ComfyUI's device."""
    if device.type == "cpu":
        if not importlib.util.find_spec("onnxruntime"):
            raise CannotRunError("ComfyUI runs it on the CPU. To try the node there, install onnxruntime")
        return "onnx"
    if device.type == "cuda" and torch.version.cuda:
        return "tensorrt"
    raise CannotRunError(f"ComfyUI runs it on {device}, which is not an NVIDIA GPU")
