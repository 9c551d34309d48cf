"""Engines in memory."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import torch

from engine_builder.addons.plugin import check_plugins_reach
from engine_builder.core.errors import Error, InputError, NumericsError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.units import format_bytes
from engine_builder.families.added_tokens import VECTORS
from engine_builder.families.family import Checkpoint
from engine_builder.plans.plan import Engine, Plan
from engine_builder.runtime.borrowed_rows import with_vectors
from engine_builder.runtime.feed import WeightFeed
from engine_builder.runtime.part import Part
from engine_builder.runtime.reference import PartCall, outputs_of, torch_part
from engine_builder.runtime.runner import torch_type
from engine_builder.runtime.runtimes import Runtime
from engine_builder.spec import Spec
from engine_builder.weights.arrays import cause_of_nan
from engine_builder.weights.held import UNNAMED, in_memory

_RELEASED = "has released its memory. Call restore() first."


class Loader(Mapping[str, Part]):
    """Callable parts by name, and the weights that they hold."""

    def __init__(
        self,
        engines: Mapping[str, Engine],
        spec: Spec,
        checkpoint: Checkpoint,
        runtime: Runtime,
        reopen: Callable[[Spec], Checkpoint],
        report: Reporter = SILENT,
    ) -> None:
        self.spec = spec
        self.checkpoint = checkpoint
        self.runtime = runtime.name
        self.device = runtime.device
        _check_serves(engines.values(), checkpoint)
        self._runtime = runtime
        self._reopen = reopen
        self._report = report
        self._lock = threading.RLock()
        self._parts: dict[str, Part] = {}
        self._feeds: dict[str, WeightFeed] = {}
        self._stand_ins: dict[str, PartCall] = {}
        self._kept: dict[str, Any] = {}
        self._torch_results = threading.local()
        self._released = False
        self._closed = False
        try:
            for name, engine in engines.items():
                report("started", name, "load")
                runner = runtime.open(engine)
                self._parts[name] = Part(engine, runner, spec, self._lock)
                if engine.swappable or runtime.name == "onnx":
                    self._feeds[name] = WeightFeed(engine, runner)
                    self._feeds[name].load(checkpoint.weights[name])
                report("finished", name, "load")
            self._warn_of_doubles()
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
            self._closed = True
            self._feeds.clear()
            self._kept.clear()
            self._stand_ins.clear()
            for part in self._parts.values():
                part._close()

    def release(self) -> None:
        """Free the GPU memory of weights and activations, until ``restore``. Tensors that were returned stay valid."""
        with self._lock:
            self._check_open()
            if not self._released:
                self._released = True
                self._stand_ins.clear()
                self._refuse(_RELEASED)
                for feed in self._feeds.values():
                    feed.forget()
                for part in self.values():
                    if part._runner:
                        part._release()

    def restore(self) -> None:
        """Take the memory back, and read the weights again. A failure leaves it released."""
        with self._lock:
            self._check_open()
            if self._released:
                self._released = False
                try:
                    for part in self.values():
                        part._runner = part._runner or self._runtime.open(part.engine)
                    self._feed(self.checkpoint)
                except BaseException:
                    self.release()
                    raise

    def _check_open(self) -> None:
        if self._closed:
            raise Error("These engines have been closed. Load them again.")

    def _refuse(self, reason: str | None) -> None:
        for part in self.values():
            part._refuse(reason)

    def _warn_of_doubles(self) -> None:
        """The layers that a plan joins are always copied, and are under a twentieth of a stock model."""
        for name, feed in self._feeds.items():
            if feed.doubled > self[name].engine.weight_bytes / 20:
                self._report.warn(
                    f"{format_bytes(feed.doubled)} of the weights of {name} are on the GPU twice, as the plan needs "
                    f"them in {self[name].engine.precision} and channels last. Give the module and not its state dict, "
                    "in that precision, or keep your own copy on the CPU.",
                    name,
                )

    def check_finite(self) -> None:
        """Raise ``NumericsError`` if a part's last result on this thread was not finite. This waits for the GPU."""
        checkpoint = self.checkpoint
        latest = {name: part._take_latest() for name, part in self.items()} | vars(self._torch_results)
        vars(self._torch_results).clear()
        for name in sorted(
            latest, key=lambda name: checkpoint.family.DATA_FLOW.index(checkpoint.networks[name].KIND or name)
        ):
            if (result := latest[name]) is not None and not result.isfinite().all():
                precision = self[name].engine.precision if name in self else "fp32"
                weights = checkpoint.weights.get(name, {}) if name in self else self._alone(name).weights[name]
                raise NumericsError(
                    f"{name} returned NaN or infinity in {precision}, which would give a black image. "
                    + cause_of_nan(weights, precision)
                )

    def _swap_to(self, spec: Spec, report: Reporter = SILENT) -> dict[str, int]:
        """Become the model that the spec names. Call it with the lock held."""
        self._check_open()
        for part in self.values():
            if not part.engine.swappable:
                raise InputError(
                    f"{part.engine.part} has its weights baked in. "
                    "To swap the model, loras, vae, revision or prediction_type, build with --swappable."
                )
        checkpoint = self._reopen(spec)
        _check_serves([part.engine for part in self.values()], checkpoint)
        try:
            changed = dict.fromkeys(self._feeds, 0) if self._released else self._feed(checkpoint, report)
        except BaseException:
            with contextlib.suppress(Error):
                self._feed(self.checkpoint)
            raise
        self.spec = spec
        self.checkpoint = checkpoint
        self._stand_ins.clear()
        return changed

    def _feed(self, checkpoint: Checkpoint, report: Reporter = SILENT) -> dict[str, int]:
        """Until every part has these weights, none may run: the old ones' files may be gone, and a mix still draws."""
        self._refuse("holds parts of two models, since a swap failed and the old files had changed. Swap again.")
        changed = {}
        for name, feed in self._feeds.items():
            report("started", name, "swap")
            if name != checkpoint.family.DENOISER:  # which is what another model changes, and is large to compare
                feed.keep_if_equal(checkpoint.weights[name], report.check)
            progress = functools.partial(report, "progress", name, "swap", "")
            changed[name] = feed.load(checkpoint.weights[name], progress)
            report("finished", name, "swap")
        self._refuse(None)
        self._warn_of_doubles()
        return changed

    def _alone(self, part: str) -> Checkpoint:
        return self._reopen(dataclasses.replace(self.spec, parts=self.checkpoint.networks[part].KIND or part))

    def _call_with(self, part: str, ids: torch.Tensor, vectors: Mapping[int, torch.Tensor]) -> Any:
        if reason := self[part]._refusal:
            raise Error(f"{part} {reason}")
        weights = self.checkpoint.weights[part]
        engine = self[part].engine
        ids, table = with_vectors(weights[engine.network.WORDS], engine.precision, ids, vectors)
        try:
            self._feeds[part].load(weights | in_memory({engine.network.WORDS: table})._weights[UNNAMED])
            return self[part](input_ids=ids)
        finally:
            self[part]._refuse("could not put its weights back after a textual inversion. Swap again.")
            self._feeds[part].load(weights)
            self[part]._refuse(None)

    def _call(self, part: str, tensors: Mapping[str, Any]) -> Any:
        """A part that has no engine runs in torch, and is loaded when it is first needed.

        So does a text encoder for what its plan cannot take: a mask, or a textual inversion if its weights are baked.
        """
        if part in self._parts and VECTORS not in tensors and "attention_mask" not in tensors:
            return self._parts[part](**tensors)
        tensors = dict(tensors)
        vectors = tensors.pop(VECTORS, None)
        with self._lock:
            self._check_open()
            if part in self._parts and tensors.keys() == {tensor.name for tensor in self[part].engine.inputs}:
                if not vectors:
                    return self[part](**tensors)
                if self[part].engine.swappable:
                    return self._call_with(part, tensors["input_ids"], vectors)
            if vectors:
                words = self.checkpoint.networks[part].WORDS
                table = self._alone(part).weights[part][words]
                tensors["input_ids"], tensors[words] = with_vectors(table, "fp32", tensors["input_ids"], vectors)
            if part not in self._stand_ins:
                check_plugins_reach(self.spec, self.checkpoint, [part])
                checkpoint = self._alone(part)
                network = checkpoint.networks[part]
                is_lean = network.LARGE and self.device.type == "cuda" and torch.cuda.is_bf16_supported(False)
                once = network.LARGE and part != checkpoint.family.DENOISER  # so it need not take up the GPU
                self._stand_ins[part] = torch_part(
                    network, checkpoint.weights[part], "bf16" if is_lean else "fp32", self.device, streamed=once
                )
            result = self._stand_ins[part](**tensors)
        setattr(self._torch_results, part, outputs_of(result)[0])
        return result


def _check_serves(plans: Iterable[Plan], checkpoint: Checkpoint) -> None:
    for plan in plans:
        overflows = checkpoint.family.precision(checkpoint, plan.part, plan.precision) != plan.precision
        if checkpoint.networks.get(plan.part) != plan.network or overflows:
            raise InputError(
                f"The {plan.part} of {checkpoint.name} needs another architecture or precision than these engines have."
            )
