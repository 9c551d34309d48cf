"""Keep a loaded model's denoisers on block plans, and send what happens to them to whichever request is running."""

import contextlib
import gc
from collections.abc import Iterator, Sequence

import torch

from engine_builder.core.events import SILENT, Event, Reporter
from engine_builder.generation.context import Context
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.acceleration import Acceleration
from engine_builder.pipelines.blocks.jobs import numbered
from engine_builder.pipelines.blocks.plans import Plans
from engine_builder.runtime.device import Device


class BlockPlans:
    """The block plans of one loaded model. They outlive a request, while a reporter belongs to one."""

    def __init__(self, spec: Spec, context: Context) -> None:
        self.spec = spec
        self.runtime = context.runtime
        self.gpu = spec.device if self.runtime == "tensorrt" else None
        self._gpu_device = None if self.gpu is None else Device(self.gpu)
        self.device = self._gpu_device.torch if self._gpu_device else torch.device("cpu")
        self._store = context.cache.store
        self._build = context.build
        self._acceleration: Acceleration | None = None
        self._denoisers: list[torch.nn.Module] = []
        self._warned: Sequence[Reporter] = ()
        self._progress = SILENT

    def accelerate(self, denoisers: dict[str, torch.nn.Module], insist: bool = False) -> None:
        """Do what ``accelerate`` does, with all of the spec's options. Call it before offloading is set up."""
        report = Reporter(self._relay, cancel=self)
        plans = Plans(self.spec, self._store, self.runtime, "build" if self._build else "raise", report, insist)
        self._acceleration = Acceleration(denoisers, self.spec, plans, report)
        self._denoisers = list(denoisers.values())

    @contextlib.contextmanager
    def reporting_to(self, warned: Sequence[Reporter], progress: Reporter) -> Iterator[None]:
        """Send warnings to each of ``warned``, and all other events to ``progress``, which can also cancel a build."""
        self._warned, self._progress = warned, progress
        try:
            yield
        finally:
            self._warned, self._progress = (), SILENT

    def is_set(self) -> bool:
        """Say whether the running request has been cancelled. This makes the object a ``CancelFlag``."""
        return self._progress.cancel is not None and self._progress.cancel.is_set()

    def _relay(self, event: Event) -> None:
        if event.kind != "warning":
            self._progress.send(event)
        else:
            for report in self._warned:
                report.send(event)

    def keys(self) -> dict[str, str]:
        """Return the key of each plan that has run, by the name of its kind of block."""
        keys: dict[str, str] = {}
        for block in self._acceleration.report().blocks if self._acceleration else ():
            for key in block.keys if block.runs_on == self.runtime else ():
                if key not in keys.values():
                    keys[numbered(block.block, sum(name.partition("#")[0] == block.block for name in keys))] = key
        return keys

    def close(self) -> None:
        """Free the plans and the denoisers' weights, and whatever else of the model nothing refers to any more."""
        while self._denoisers:
            _drop_weights(self._denoisers.pop())
        if self._acceleration is not None:
            self._acceleration.remove()
            self._acceleration = None
        gc.collect()  # Hooks tie a module into cycles.
        if self._gpu_device:
            self._gpu_device.release_cached()


def _drop_weights(denoiser: torch.nn.Module) -> None:
    """Removing the plans would widen 8-bit weights again, for which the GPU may have no room."""
    for layer in denoiser.modules():
        layer._parameters.clear()
