"""Keep a loaded model on block plans, and send what happens to them to whichever request is running."""

import contextlib
import gc
from collections.abc import Sequence

import torch

from engine_builder.cache.store import Store
from engine_builder.core.events import DISCARD, Event, Relay, Reporter
from engine_builder.generation.context import Context
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.acceleration import Acceleration
from engine_builder.pipelines.blocks.jobs import numbered
from engine_builder.pipelines.blocks.loading import OnMiss
from engine_builder.pipelines.blocks.plans import Plans
from engine_builder.runtime.device import Device


class BlockPlans:
    """The block plans of one loaded model. They outlive a request, while a reporter belongs to one."""

    def __init__(self, spec: Spec, context: Context, store: Store | None = None) -> None:
        self.spec = spec
        self.runtime = context.runtime
        self.gpu = spec.device if self.runtime == "tensorrt" else None
        self._gpu_device = None if self.gpu is None else Device(self.gpu)
        self.device = self._gpu_device.torch if self._gpu_device else torch.device("cpu")
        self._store = store or context.cache.store
        self._build = context.build
        self._acceleration: Acceleration | None = None
        self._denoisers: list[torch.nn.Module] = []
        self._relay = Relay(DISCARD)

    def accelerate(
        self, denoisers: dict[str, torch.nn.Module], vaes: dict[str, torch.nn.Module], insist: bool = False
    ) -> None:
        """Do what ``accelerate`` does, with all of the spec's options. Call it before offloading is set up."""
        on_miss: OnMiss = "build" if self._build else "raise"
        plans = Plans(self.spec, self._store, self.runtime, on_miss, self._relay.report, insist)
        self._acceleration = Acceleration(denoisers, vaes, self.spec, plans, self._relay)
        self._denoisers = list(denoisers.values())

    def reporting_to(self, warned: Sequence[Reporter], progress: Reporter) -> contextlib.AbstractContextManager[None]:
        """Send warnings to each of ``warned``, and all other events to ``progress``, which can also cancel a build."""

        def send(event: Event) -> None:
            for report in warned if event.kind == "warning" else [progress]:
                report.send(event)

        return self._relay.to(Reporter(send, progress.cancel))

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
