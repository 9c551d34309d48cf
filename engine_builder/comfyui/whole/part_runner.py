"""Run one part of one ComfyUI model on the resident for its architecture: find or build its plan, and load it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from comfy import model_management

from engine_builder.api import ensure, find
from engine_builder.builder.resolution import profiles_for
from engine_builder.comfyui.progress import BuildProgress
from engine_builder.comfyui.settings import BUILD_WIDER_PLAN, CannotRunError, NodeSettings, StoppedError, runtime_for
from engine_builder.comfyui.status import describe_error, describe_gain, log, runtime_name
from engine_builder.comfyui.whole.check import PlanCheck
from engine_builder.comfyui.whole.patched import Snapshot
from engine_builder.comfyui.whole.resident import SIDES, resident_for, unload_other_copies
from engine_builder.core.errors import BuildError, NumericsError
from engine_builder.core.events import DISCARD, Event
from engine_builder.core.files import no_memo
from engine_builder.graphs.passes.attention import expects_fused_attention
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.shapes import BATCH
from engine_builder.models.networks.working_memory import PlanKind, activation_bytes
from engine_builder.models.open import open_checkpoint
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import MAX_SIDE
from engine_builder.models.spec import Spec
from engine_builder.pipelines.engines import Engines
from engine_builder.plans.plan import estimate_call_bytes
from engine_builder.runtime.part import Part
from engine_builder.runtime.runner import torch_type
from engine_builder.weights.in_memory import InMemory

_MAX_SIZE_STEP = 512


class PartRunner:
    """Call ``prepare_plan``, then have the memory manager make room, then call ``load_weights``.

    ``ready_part`` does all three when they are needed. The snapshot holds the diffusers ``component`` that contains the
    part, and ``config`` has the settings of that component which its tensors do not tell.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        part: str,
        *,
        component: str,
        config: dict[str, Any],
        node_settings: NodeSettings,
        default_precision: str,
    ) -> None:
        device = snapshot.device
        self._runtime = runtime_for(device)
        self._snapshot = snapshot
        self._checks: dict[str, PlanCheck] = {}
        self._node_settings = node_settings
        try:
            model = InMemory({component: snapshot.tensors()}, {component: config})
        finally:
            snapshot.release_tensors()
        self._spec = node_settings.spec(model, default_precision, parts=part, device=device.index or 0)
        checkpoint = self._open_checkpoint()
        network = checkpoint.networks[part]
        self.side_step = next(axis.step for axis in network.axes if axis.name == "width")
        requested = split_precision(self._spec.precision)
        self._precision = checkpoint.family.precision(checkpoint, part, requested.float_type)
        if not expects_fused_attention(self._precision, network.head_sizes()):
            # Unfused attention holds every score, and those of several large images are more than TensorRT builds.
            self._spec = dataclasses.replace(self._spec, batch=1)
        self._requested_profile = profiles_for(network, self._spec, checkpoint.family.sides)[0]
        self._weight_bytes = network.weight_bytes(self._precision, requested.quantization)
        if not requested.quantization:
            self._weight_bytes -= min(self._weight_bytes, snapshot.bytes_on_device(torch_type(self._precision)))
        key = (network, str(self._requested_profile), self._precision, requested.quantization, device)
        self.resident = resident_for(key, part, network, device)

    @property
    def check(self) -> PlanCheck:
        """What is known about the resident's plan."""
        engine = self.resident.engine
        if engine.key not in self._checks:
            self._checks[engine.key] = PlanCheck(engine, self._snapshot.device, self._snapshot.model_id)
        return self._checks[engine.key]

    def _open_checkpoint(self) -> Checkpoint:
        """Open the model, and refuse it if it has a tensor that no layer of ours takes.

        Reported warnings are dropped, because they concern sampling settings, which ComfyUI handles itself.
        """
        checkpoint = open_checkpoint(self._spec, no_memo, with_weights=True, download=False, report=DISCARD)
        if checkpoint.warnings:
            raise CannotRunError(checkpoint.warnings[0])
        return checkpoint

    def stop_if_outside(self, sides: Mapping[str, int], is_tiled: bool = False) -> None:
        """Raise ``StoppedError`` if the node's settings forbid an image of this size.

        ComfyUI cuts tiles and conditioning areas out of the image by itself, so their sizes are never held against it.
        """
        settings = self._node_settings
        if settings.if_outside == BUILD_WIDER_PLAN:
            return
        if not is_tiled:  # No setting would help with a size that no plan takes.
            self._check_limits(sides)
        for axis in SIDES:
            allowed = self._requested_profile[axis]
            least = settings.min_size and allowed.min
            if sides[axis] < least or (sides[axis] > allowed.max and not is_tiled):
                raise StoppedError(
                    f"The {axis} {sides[axis]} is outside {least or self.side_step}..{allowed.max}. Change min_size or "
                    f"max_size on the TensorRT node, or set if_outside to '{BUILD_WIDER_PLAN}'."
                )

    def check_room(self, axes: Mapping[str, int]) -> None:
        """Raise ``CannotRunError`` if no plan would serve this shape on this GPU. Nothing is built or unloaded."""
        resident = self.resident
        self._check_limits(axes)
        plan_bytes = resident.engine.size if resident.engines else 0
        resident.room.check_before_loading(self._weight_bytes + plan_bytes + self._call_bytes(axes))
        if resident.covers(axes):
            self.check.raise_if_lost()

    def _call_bytes(self, axes: Mapping[str, int]) -> int:
        """Return the memory for one call, from the builder's figure if there is a plan, and else by estimate."""
        resident = self.resident
        prompt_axis = resident.network.prompt_axis
        lengths = {**({prompt_axis.name: prompt_axis.shortest} if prompt_axis else {}), **axes}
        if resident.covers(axes) and (call_bytes := estimate_call_bytes(resident.engine, lengths)):
            return call_bytes
        lengths[BATCH] = min(axes[BATCH], self._requested_profile[BATCH].max)
        return activation_bytes(resident.network, lengths, PlanKind(self._precision, swappable=True, portable=False))

    def prepare_plan(self, axes: Mapping[str, int], in_pieces: bool = False, keep_loaded: Sequence[Any] = ()) -> None:
        """Find or build a plan for this shape, and record how much memory the manager must find for it.

        With ``in_pieces``, smaller tiles or areas will follow. The models in ``keep_loaded`` stay through a build.
        """
        resident = self.resident
        self.check_room(axes)
        sides = [axes[axis] for axis in SIDES] + [self.side_step] * in_pieces
        if not all(resident.covers(dict.fromkeys(SIDES, side)) for side in sides):
            engines = self._find_or_build(min(sides), max(sides), keep_loaded)
            resident.close()
            resident.engines = engines
        engine = resident.engine
        self.check.raise_if_lost()
        resident.patcher.size = self._weight_bytes + engine.size
        resident.patcher.model.call_bytes = self._call_bytes(axes)
        unload_other_copies(resident, self._snapshot)

    def _check_limits(self, axes: Mapping[str, int]) -> None:
        """Raise ``CannotRunError`` if no plan takes this shape."""
        profile = self._requested_profile
        if "tokens" in axes and axes["tokens"] not in profile["tokens"]:
            allowed = profile["tokens"]
            raise CannotRunError(
                f"its prompts come to {axes['tokens']} tokens, and plans take {allowed.min} to {allowed.max}"
            )
        for axis in SIDES:
            if axes[axis] > MAX_SIDE:
                raise CannotRunError(f"its {axis} is {axes[axis]}, and plans go up to {MAX_SIDE}")

    def _find_or_build(self, shortest_side: int, longest_side: int, keep_loaded: Sequence[Any]) -> Engines:
        """Return a plan that takes these sides. Its range grows in large steps, so that few plans serve all sizes."""
        resident = self.resident
        requested = self._requested_profile["width"]
        current = resident.engine.profiles[0]["width"] if resident.engines else requested
        min_size = current.min if shortest_side >= current.min else self.side_step
        max_size = current.max
        if longest_side > max_size:
            max_size = math.ceil(longest_side / _MAX_SIZE_STEP) * _MAX_SIZE_STEP
        spec = dataclasses.replace(self._spec, min_size=min_size, opt_size=requested.opt, max_size=max_size)
        if engines := find(spec, on_event=lambda event: None):
            return engines
        if not self._node_settings.min_size:  # A new plan then takes every tile and conditioning area too.
            spec = dataclasses.replace(spec, min_size=self.side_step)
        reason = ""
        has_lower_limit = resident.engines or self._node_settings.min_size
        if longest_side > current.max or (shortest_side < current.min and has_lower_limit):
            side = longest_side if longest_side > current.max else shortest_side
            reason = (
                f"a side of {side} is outside {current.min}..{current.max}. "
                f"The new plan takes {spec.min_size}..{max_size}"
            )
        return self._build(spec, reason, longest_side, keep_loaded)

    def _build(self, spec: Spec, reason: str, longest_side: int, keep_loaded: Sequence[Any]) -> Engines:
        failed_builds = self.resident.failed_builds
        sizes = (spec.min_size, spec.max_size)
        if sizes not in failed_builds:
            device = self._snapshot.device
            if device.type != "cpu":  # A new plan is tried on the GPU, and may be timed there, so it needs room.
                protected = [entry for entry in model_management.current_loaded_models if entry.model in keep_loaded]
                model_management.free_memory(2 * self.resident.network.weight_bytes("fp16"), device, protected)
            progress = BuildProgress()
            try:
                with progress.following(self._node_settings.status, reason):
                    return ensure(spec, on_event=progress, cancel=progress)
            except BuildError as error:
                log.warning("trt-build: %s", error)
                failed_builds[sizes] = error.problem.partition("\n")[0].rstrip(".")
        advice = self._advice_after_failure(longest_side)
        raise CannotRunError(f"its plan could not be built ({failed_builds[sizes]}). {advice} The log tells more")

    def _advice_after_failure(self, longest_side: int) -> str:
        """A plan must take the image, so a lower ``max_size`` helps only down to that."""
        largest = self._requested_profile["width"].max
        if longest_side < largest:
            advice = [f"Lower max_size on this node, to as little as {longest_side}"]
        else:
            advice = [
                f"Make the image smaller than {largest if longest_side > largest else longest_side} pixels a side"
            ]
        if self._precision == "fp32":
            advice.append("set precision to fp16 or bf16")
        elif self._requested_profile[BATCH].max > 2:
            advice.append("lower batch")
        return f"{', or '.join(advice)}."

    def load_weights(self) -> None:
        """Put this model's weights on the device. Those that are there already are not written again."""
        resident = self.resident
        assert resident.engines
        if not resident.ready:
            resident.room.check_after_unloading(resident.patcher.size + resident.patcher.model.call_bytes)
        resident.ready = False
        resident.snapshot = None
        try:
            if resident.loaded is None:
                # A plan that is about to be timed must have its fast kernels from the start.
                resident.loaded = resident.engines.load(
                    self._runtime, weights=self._spec.model, on_event=_log_warnings, eager=self.check.is_due
                )
            else:
                resident.loaded.swap(weights=self._spec.model)
                resident.loaded.restore()
        finally:
            self._snapshot.release_tensors()
        resident.snapshot = self._snapshot
        resident.ready = True
        resident.patcher.model.model_loaded_weight_memory = resident.patcher.size

    def ready_part(self, axes: Mapping[str, int]) -> Part:
        """Return the part, ready for a call of this shape, even if it was unloaded or used by another model since."""
        resident = self.resident
        self._check_limits(axes)
        if not (resident.ready and resident.snapshot is self._snapshot and resident.covers(axes)):
            other_models = self.other_models_in_use()
            self.prepare_plan(axes, keep_loaded=other_models)
            call_bytes = resident.patcher.model.call_bytes
            model_management.load_models_gpu([resident.patcher, *other_models], memory_required=call_bytes)
            self.load_weights()
        assert resident.loaded is not None
        return resident.loaded[resident.part]

    def other_models_in_use(self) -> list[Any]:
        """Return the models that must stay loaded beside this one, such as ControlNets."""
        models_in_use = model_management.loaded_models(only_currently_used=True)
        return [model for model in models_in_use if model is not self.resident.patcher]

    def check_finite(self) -> None:
        """Raise if the plan has produced NaN or infinity. Any tensors that the check fetched are released again."""
        try:
            if self.resident.loaded is not None:
                self.resident.loaded.check_finite()
        except NumericsError as error:
            raise NumericsError(f"{describe_error(error)}.") from None
        finally:
            self._snapshot.release_tensors()

    def describe_place(self, attention: str = "") -> str:
        """Say what runs the plan, in what type, and how much faster than torch it has proved."""
        engine = self.resident.engine
        times = self.check.times
        gain = describe_gain(times.plan_ms, times.torch_ms) if times else ""
        if self.check.was_skipped:
            gain = ", but torch gave no result to compare it with"
        return f"on {runtime_name(self._runtime)} in {engine.quantization or engine.precision}{attention}{gain}"


def _log_warnings(event: Event) -> None:
    """Log the warnings about a part. The others are about sampling settings, which ComfyUI handles itself."""
    if event.kind == "warning" and event.part:
        log.warning("trt-build: %s", event.message)
