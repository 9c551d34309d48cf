"""Say where each kind of block runs and why, as text for a person or as JSON for a bug report."""

import importlib.metadata
import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_builder.core.units import describe_times
from engine_builder.models.networks.shapes import describe_profile
from engine_builder.pipelines.blocks.kinds import Kind, Outcome
from engine_builder.pipelines.blocks.plans import Plans
from engine_builder.plans.target import detect_gpus
from engine_builder.weights.layer_format import most_demanding

_PACKAGES = ("trt-build", "torch", "diffusers", "peft")
NOT_CALLED = "it has not been called yet"


class BlockReport(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of block and one way in which it has run. A kind has several if its calls differ."""

    denoiser: str
    block: str
    """The name of the block's class."""
    layers: int
    calls: int = 0
    served_last_call: bool = False
    """Whether the latest call of any of these layers went this way."""
    runs_on: str | None = None
    """This is ``tensorrt``, ``onnx`` or ``torch``, or None before the first call."""
    reason: str
    error: float | None = None
    """The plan's relative error against the block itself."""
    plan_ms: float | None = None
    torch_ms: float | None = None
    predicted_plan_ms: float | None = None
    predicted_torch_ms: float | None = None
    predicted_for: str | None = None
    """The card that the predicted times are for."""
    keys: tuple[str, ...] = ()
    """The key of each piece's plan."""
    key: str | None = None
    """The first of those."""
    status: str | None = None
    """This says where the plan came from: ``built``, ``cached`` or ``pulled``."""
    precision: str | None = None
    arithmetic: str | None = None
    attention: str | None = None
    """The host's attention that runs between the plans."""
    ranges: str | None = None
    passed_over: tuple[str, ...] = ()
    """The arithmetics that were tried first, each with what was wrong with it."""

    def __str__(self) -> str:
        layers = "1 layer" if self.layers == 1 else f"{self.layers} layers"
        place = f"on {self.runs_on}, because " if self.runs_on else ""
        lines = [f"{self.denoiser}: {self.block}, {layers}: {place}{self.reason}"]
        if self.served_last_call:
            lines.append(f"  calls    {self.calls}, including the last")
        if self.keys:
            lines.append(f"  plans    {' '.join(key[:12] for key in self.keys)}, {self.status}")
            lines.append(
                f"  runs     {self.arithmetic}" + (f", with {self.attention} attention" if self.attention else "")
            )
            lines.append(f"  ranges   {self.ranges}")
        if self.error is not None:
            lines.append(f"  error    {self.error:.2g}")
        if self.predicted_plan_ms and self.predicted_torch_ms:
            predicted = (self.predicted_plan_ms, self.predicted_torch_ms, str(self.predicted_for))
            lines.append(f"  time     {describe_times(self.plan_ms, self.torch_ms, *predicted)}")
        lines += [f"  not in   {form}" for form in self.passed_over]
        return "\n".join(lines)


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """The state of an accelerated model. Print it, or attach ``to_json()`` to a bug report."""

    blocks: list[BlockReport]
    runtime: str
    target: str
    gpus: list[str]
    versions: dict[str, str]

    def __str__(self) -> str:
        return "\n".join(map(str, self.blocks))

    def to_dict(self) -> dict[str, Any]:
        as_dict: dict[str, Any] = msgspec.json.decode(self.to_json())
        return as_dict

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


def make_report(kinds: Iterable[Kind], plans: Plans) -> Report:
    blocks = []
    for kind in kinds:
        blocks += [_describe(kind, outcome, plans.runtime) for outcome in list(kind.outcomes.values())]
        if not kind.outcomes:
            blocks.append(
                BlockReport(denoiser=kind.denoiser, block=kind.name, layers=kind.layer_count, reason=NOT_CALLED)
            )
    installed = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return Report(
        blocks=blocks,
        runtime=plans.runtime,
        target=str(plans.target),
        gpus=[f"{gpu.name} ({gpu.capability}), driver {gpu.driver}" for gpu in detect_gpus().devices],
        versions={name: package.version for name, package in installed.items() if package},
    )


def _describe(kind: Kind, outcome: Outcome, runtime: str) -> BlockReport:
    plan, timing = outcome.choice.plan, outcome.choice.timing
    measured = timing.measured if timing else None
    is_faster = measured is not None and measured.plan_ms < measured.torch_ms
    row = BlockReport(
        denoiser=kind.denoiser,
        block=kind.name,
        layers=len(outcome.layer_ids),
        calls=outcome.calls,
        served_last_call=outcome in list(kind.last_outcomes.values()),
        runs_on="torch" if outcome.why_in_torch else runtime,
        reason=outcome.why_in_torch or ("its plan matches it and is faster" if is_faster else "its plan matches it"),
        plan_ms=measured.plan_ms if measured else None,
        torch_ms=measured.torch_ms if measured else None,
        passed_over=outcome.choice.passed_over,
    )
    if not outcome.calls and not outcome.choice.reason:
        row = replace(row, runs_on=None, reason=f"its plans are loaded, and {NOT_CALLED}")
    if timing:
        predicted = timing.predicted
        row = replace(row, predicted_plan_ms=predicted.plan_ms, predicted_torch_ms=predicted.torch_ms)
        row = replace(row, predicted_for=timing.card, attention=timing.attention or None)
    if plan is None:
        return row
    statuses = {engine.status for engine in plan.engines}
    return replace(
        row,
        error=plan.error if plan.error is not None and math.isfinite(plan.error) else None,
        keys=tuple(engine.key for engine in plan.engines),
        key=plan.engines[0].key,
        status=next(status for status in ("built", "pulled", "cached") if status in statuses),
        precision=most_demanding(plan.form.formats.values()) or plan.engines[0].precision,
        arithmetic=str(plan.form),
        ranges=describe_profile(plan.profile) or "one shape",
    )
