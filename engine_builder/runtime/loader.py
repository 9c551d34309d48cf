"""Load a set of engines into memory, and manage the weights that they hold."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from engine_builder.core.errors import Error, InputError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.units import format_bytes
from engine_builder.models.addons.plugin import check_plugins_have_engines
from engine_builder.models.families.added_tokens import ADDED_VECTORS_INPUT
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine, Plan, is_safe_for
from engine_builder.runtime.feed import WeightFeed
from engine_builder.runtime.part import Part
from engine_builder.runtime.reference import PartCall, output_tensors, torch_part
from engine_builder.runtime.runner import torch_type
from engine_builder.runtime.runtimes import Runtime
from engine_builder.runtime.textual_inversion import with_vectors
from engine_builder.weights.arrays import nan_error
from engine_builder.weights.in_memory import state_dict_weights
from engine_builder.weights.weight import Weights

_RELEASED = "has released its memory. Call restore() first."
_MIXED_WEIGHTS = "holds parts of two models, since a swap failed and the old files had changed. Swap again."
_INVERSION_NOT_UNDONE = "could not put its weights back after a textual inversion. Swap again."


class DenoiserStandIn(Protocol):
    """A denoiser that runs in place of an engine, and outlives a swap of its weights."""

    precision: str

    def load(self, weights: Weights) -> None: ...

    def __call__(self, **tensors: Any) -> Any: ...

    def close(self) -> None: ...


class Loader:
    """The callable parts of one model, by name. It feeds, swaps, releases and restores their weights."""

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
        _check_plans_fit(engines.values(), checkpoint)
        self.runtime = runtime
        self.reopen = reopen
        self.report = report
        self.lock = threading.RLock()
        self.parts: dict[str, Part] = {}
        self._feeds: dict[str, WeightFeed] = {}
        self._stand_ins: dict[str, PartCall] = {}
        self.offloaded_denoiser: DenoiserStandIn | None = None
        self._encoders_leave = False
        self.cached_modules: dict[str, Any] = {}
        self._last_torch_results = threading.local()
        self._released = False
        self._closed = False
        try:
            for name, engine in engines.items():
                report("started", name, "load")
                runner = runtime.open(engine)
                self.parts[name] = Part(engine, runner, spec, self.lock)
                if engine.swappable or runtime.name == "onnx":
                    self._feeds[name] = WeightFeed(engine, runner)
                    self._feeds[name].load(checkpoint.weights[name])
                report("finished", name, "load")
            self._warn_of_duplicated_weights()
        except BaseException:
            self.close()
            raise

    @property
    def latent_dtype(self) -> torch.dtype:
        """The type in which a pipeline keeps its latents."""
        denoiser = self.parts.get(self.checkpoint.family.DENOISER)
        if denoiser and self.runtime.name == "tensorrt":
            return torch_type(denoiser.engine.precision)
        return torch_type(self.offloaded_denoiser.precision) if self.offloaded_denoiser else torch.float32

    def save_gpu_memory(self, denoiser: DenoiserStandIn | None) -> None:
        """Have text encoders that lack an engine leave the GPU after each call, and load any given denoiser."""
        with self.lock:
            self._encoders_leave = True
            self.offloaded_denoiser = denoiser
            if denoiser:
                part = self.checkpoint.family.DENOISER
                self._stand_ins[part] = self._load_stand_in(part)

    def close(self) -> None:
        """Free everything. Tensors that were returned stay valid."""
        with self.lock:
            self._closed = True
            self._feeds.clear()
            self.cached_modules.clear()
            self._stand_ins.clear()
            for part in self.parts.values():
                part._close()
            if self.offloaded_denoiser:
                self.offloaded_denoiser.close()
                self.offloaded_denoiser = None

    def release(self) -> None:
        """Free the GPU memory of weights and activations, until ``restore``. Tensors that were returned stay valid."""
        with self.lock:
            self._check_open()
            if not self._released:
                self._released = True
                self._stand_ins.clear()
                self._set_refusal(_RELEASED)
                for feed in self._feeds.values():
                    feed.clear()
                for part in self.parts.values():
                    if part._runner:
                        part._release()

    def restore(self) -> None:
        """Take the memory back, and read the weights again. A failure leaves it released."""
        with self.lock:
            self._check_open()
            if self._released:
                self._released = False
                try:
                    for part in self.parts.values():
                        part._runner = part._runner or self.runtime.open(part.engine)
                    self._feed_weights(self.checkpoint)
                except BaseException:
                    self.release()
                    raise

    def _check_open(self) -> None:
        if self._closed:
            raise Error("These engines have been closed. Load them again.")

    def _set_refusal(self, reason: str | None) -> None:
        for part in self.parts.values():
            part._set_refusal(reason)

    def _warn_of_duplicated_weights(self) -> None:
        """Warn if much of a part was copied from the caller's tensors on the same GPU.

        The layers that a plan joins are always copied, but they are under a twentieth of a stock model.
        """
        for name, feed in self._feeds.items():
            engine = self.parts[name].engine
            if feed.duplicated_bytes > engine.weight_bytes / 20:
                self.report.warn(
                    f"{format_bytes(feed.duplicated_bytes)} of the weights of {name} are on the GPU twice, "
                    f"as the plan needs them in {engine.precision} and channels last. "
                    "Give the module and not its state dict, in that precision, or keep your own copy on the CPU.",
                    name,
                )

    def check_finite(self) -> None:
        """Raise ``NumericsError`` if a part's last result on this thread was not finite. This waits for the GPU."""
        checkpoint = self.checkpoint
        results = {name: part._take_last_result() for name, part in self.parts.items()}
        results |= vars(self._last_torch_results)
        vars(self._last_torch_results).clear()

        def place_in_data_flow(name: str) -> int:
            return checkpoint.family.DATA_FLOW.index(checkpoint.networks[name].KIND or name)

        # NaN spreads to the parts that follow, so the earliest one is blamed.
        for name in sorted(results, key=place_in_data_flow):
            result = results[name]
            if result is None or result.isfinite().all():
                continue
            if name in self.parts:
                precision = self.parts[name].engine.precision
                weights = checkpoint.weights.get(name, {})
            else:
                offloaded = self.offloaded_denoiser if name == checkpoint.family.DENOISER else None
                precision = offloaded.precision if offloaded else "fp32"
                weights = self._reopen_part(name).weights[name]
            raise nan_error(name, weights, precision)

    def check_can_swap(self) -> None:
        """Check that the engines are open, and that every one of them is swappable."""
        self._check_open()
        for part in self.parts.values():
            if not part.engine.swappable:
                raise InputError(
                    f"{part.engine.part} has its weights baked in. "
                    "To swap the model, loras, vae, revision or prediction_type, build with --swappable."
                )

    def swap_to(self, spec: Spec, checkpoint: Checkpoint, report: Reporter) -> dict[str, int]:
        """Take this model's weights, and return how many inputs changed in each part. Call it with the lock held."""
        _check_plans_fit([part.engine for part in self.parts.values()], checkpoint)
        try:
            changed = dict.fromkeys(self._feeds, 0) if self._released else self._feed_weights(checkpoint, report)
        except BaseException:
            with contextlib.suppress(Error):
                self._feed_weights(self.checkpoint)
            raise
        self.spec = spec
        self.checkpoint = checkpoint
        self._stand_ins.clear()
        return changed

    def _feed_weights(self, checkpoint: Checkpoint, report: Reporter = SILENT) -> dict[str, int]:
        """Give every part this model's weights, and return how many inputs changed in each.

        No part may run until all have them. After a failure the old weights' files may be gone, and a mix of two models
        would still draw an image.
        """
        self._set_refusal(_MIXED_WEIGHTS)
        changed = {}
        for name, feed in self._feeds.items():
            report("started", name, "swap")
            # The denoiser is not compared: it is large, and it is what another model changes.
            if name != checkpoint.family.DENOISER:
                feed.keep_if_equal(checkpoint.weights[name], report.check)
            progress = functools.partial(report, "progress", name, "swap", "")
            changed[name] = feed.load(checkpoint.weights[name], progress)
            report("finished", name, "swap")
        self._set_refusal(None)
        self._warn_of_duplicated_weights()
        return changed

    def _reopen_part(self, part: str) -> Checkpoint:
        """Open the model again for the weights of this one part, which the spec may have left out."""
        part_kind = self.checkpoint.networks[part].KIND or part
        return self.reopen(dataclasses.replace(self.spec, parts=part_kind))

    def call_part(self, part: str, tensors: Mapping[str, Any]) -> Any:
        """Run a part on its engine if possible, and otherwise in torch.

        Torch runs a part that has no engine. It also runs a text encoder for what its plan cannot take: an attention
        mask, or a textual inversion if its weights are baked.
        """
        if part in self.parts and ADDED_VECTORS_INPUT not in tensors and "attention_mask" not in tensors:
            return self.parts[part](**tensors)
        tensors = dict(tensors)
        vectors = tensors.pop(ADDED_VECTORS_INPUT, None)
        with self.lock:
            self._check_open()
            if part in self.parts and tensors.keys() == {tensor.name for tensor in self.parts[part].engine.inputs}:
                if not vectors:
                    return self.parts[part](**tensors)
                if self.parts[part].engine.swappable:
                    return self._call_with_vectors(part, tensors["input_ids"], vectors)
            if vectors:
                table_name = self.checkpoint.networks[part].EMBEDDING_WEIGHT
                stored_table = self._reopen_part(part).weights[part][table_name]
                input_ids, table = with_vectors(stored_table, "fp32", tensors["input_ids"], vectors)
                tensors |= {"input_ids": input_ids, table_name: table}
            stand_in = self._stand_ins.get(part) or self._load_stand_in(part)
            if not self._leaves_gpu(part):
                self._stand_ins[part] = stand_in
            result = stand_in(**tensors)
        setattr(self._last_torch_results, part, output_tensors(result)[0])
        return result

    def _call_with_vectors(self, name: str, input_ids: torch.Tensor, vectors: Mapping[int, torch.Tensor]) -> Any:
        """Call a swappable text encoder with textual inversions in its embedding table, then put the table back."""
        part = self.parts[name]
        if part._refusal:
            raise Error(f"{name} {part._refusal}")
        weights = self.checkpoint.weights[name]
        table_name = part.engine.network.EMBEDDING_WEIGHT
        input_ids, table = with_vectors(weights[table_name], part.engine.precision, input_ids, vectors)
        try:
            self._feeds[name].load(weights | state_dict_weights({table_name: table}))
            return part(input_ids=input_ids)
        finally:
            part._set_refusal(_INVERSION_NOT_UNDONE)
            self._feeds[name].load(weights)
            part._set_refusal(None)

    def _leaves_gpu(self, part: str) -> bool:
        return self._encoders_leave and part in self.checkpoint.family.TOKENIZERS

    def _load_stand_in(self, part: str) -> PartCall:
        """Load the torch module that stands in for a part's engine."""
        check_plugins_have_engines(self.spec, self.checkpoint, [part])
        checkpoint = self._reopen_part(part)
        if self.offloaded_denoiser and part == checkpoint.family.DENOISER:
            self.offloaded_denoiser.load(checkpoint.weights[part])
            return self.offloaded_denoiser
        network = checkpoint.networks[part]
        device = self.runtime.device
        use_bf16 = network.LARGE and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        # Only the denoiser runs at every step. Any other large network runs once, so it need not take up the GPU.
        streamed = (network.LARGE and part != checkpoint.family.DENOISER) or self._leaves_gpu(part)
        return torch_part(network, checkpoint.weights[part], "bf16" if use_bf16 else "fp32", device, streamed=streamed)


def _check_plans_fit(plans: Iterable[Plan], checkpoint: Checkpoint) -> None:
    """Check that the plans were built for this model's architecture, in a precision that it can run in."""
    for plan in plans:
        if checkpoint.networks.get(plan.part) != plan.network or not is_safe_for(plan, checkpoint):
            raise InputError(
                f"The {plan.part} of {checkpoint.name} needs another architecture or precision than these engines have."
            )
