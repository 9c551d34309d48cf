"""Engines in memory."""

import dataclasses
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from engine_builder.core.errors import InputError, NumericsError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.files import Remember
from engine_builder.families.family import Checkpoint
from engine_builder.model import open_model
from engine_builder.plans.plan import Engine, Plan
from engine_builder.runtime.feed import WeightFeed
from engine_builder.runtime.part import Part
from engine_builder.runtime.reference import PartCall, torch_part
from engine_builder.runtime.runner import torch_type
from engine_builder.runtime.runtimes import Runtime
from engine_builder.spec import Spec


class Loader(Mapping[str, Part]):
    """Callable parts by name, and the weights that they hold."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        spec: Spec,
        checkpoint: Checkpoint,
        runtime: Runtime,
        remember: Remember,
        report: Reporter = SILENT,
    ) -> None:
        self.spec = spec
        self.checkpoint = checkpoint
        self.runtime = runtime.name
        self.device = runtime.device
        _check_serves(engines.values(), checkpoint)
        self._runtime = runtime
        self._remember = remember
        self._report = report
        self._lock = threading.RLock()
        self._parts: dict[str, Part] = {}
        self._feeds: dict[str, WeightFeed] = {}
        self._stand_ins: dict[str, PartCall] = {}
        try:
            for name, engine in engines.items():
                report("started", name, "load")
                runner = runtime.open(engine)
                self._parts[name] = Part(engine, runner, spec, self._lock)
                if engine.swappable or runtime.name == "onnx":
                    self._feeds[name] = WeightFeed(engine, runner)
                    self._feeds[name].load(checkpoint.weights[name])
                report("finished", name, "load")
        except BaseException:
            self.close()
            raise

    def __getitem__(self, part: str) -> Part:
        return self._parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def activation_bytes(self) -> int:
        """The GPU memory that the parts now share for activations."""
        return self._runtime.activation_bytes

    @property
    def dtype(self) -> torch.dtype:
        """The type in which a pipeline keeps its latents."""
        denoiser = self.get(self.checkpoint.family.DENOISER)
        return torch_type(denoiser.engine.precision if denoiser and self.runtime == "tensorrt" else "fp32")

    def close(self) -> None:
        """Free everything. Tensors that were returned stay valid."""
        with self._lock:
            self._feeds.clear()
            self._stand_ins.clear()
            for part in self._parts.values():
                part._close()

    def check_finite(self) -> None:
        """Raise ``NumericsError`` if a part's last result on this thread was not finite. This waits for the GPU."""
        flow = self.checkpoint.family.DATA_FLOW
        in_order = sorted(self, key=lambda name: flow.index(self[name].engine.network.KIND or name))
        latest = {name: self[name]._take_latest() for name in in_order}
        for name, result in latest.items():
            if result is not None and not result.isfinite().all():
                precision = self[name].engine.precision
                advice = (
                    "Build with --precision bf16 or fp32, which have more range."
                    if precision == "fp16"
                    else "Its weights or inputs are damaged."
                )
                raise NumericsError(
                    f"{name} returned NaN or infinity in {precision}, which would give a black image. {advice}"
                )

    def _swap_to(self, spec: Spec) -> dict[str, int]:
        """Become the model that the spec names. Call it with the lock held."""
        for part in self.values():
            part._open_runner()
            if not part.engine.swappable:
                raise InputError(
                    f"{part.engine.part} has its weights baked in. To swap weights, build with --swappable."
                )
        checkpoint = open_model(spec, self._remember, with_weights=True, download=True, report=self._report)
        _check_serves([part.engine for part in self.values()], checkpoint)
        try:
            changed = {name: feed.load(checkpoint.weights[name]) for name, feed in self._feeds.items()}
        except BaseException:
            for name, feed in self._feeds.items():
                feed.load(self.checkpoint.weights[name])
            raise
        self.spec = spec
        self.checkpoint = checkpoint
        self._stand_ins.clear()
        return changed

    def _call(self, part: str, tensors: Mapping[str, Any]) -> Any:
        """A part that has no engine runs in torch, and is loaded when it is first needed."""
        if part in self._parts:
            return self._parts[part](**tensors)
        with self._lock:
            if part not in self._stand_ins:
                alone = dataclasses.replace(self.spec, parts=self.checkpoint.networks[part].KIND or part)
                checkpoint = open_model(alone, self._remember, with_weights=True, download=True)
                self._stand_ins[part] = torch_part(
                    checkpoint.networks[part], checkpoint.weights[part], "fp32", self.device
                )
            return self._stand_ins[part](**tensors)


def _check_serves(plans: Iterable[Plan], checkpoint: Checkpoint) -> None:
    for plan in plans:
        overflows = checkpoint.family.precision(checkpoint, plan.part, plan.precision) != plan.precision
        if checkpoint.networks.get(plan.part) != plan.network or overflows:
            raise InputError(
                f"The {plan.part} of {checkpoint.name} needs another architecture or precision than these engines have."
            )
