"""Check each part's numbers: compare its outputs with the torch original's in fp32, and look for overflow."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from polygraphy.comparator import IterationResult, SnrCompareFunc
from polygraphy.logger import G_LOGGER

from engine_builder.builder.pool import free_memory
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.core.units import format_bytes
from engine_builder.diagnostics.overflow import TensorRanges, measure_ranges
from engine_builder.diagnostics.photograph import vae_inputs
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.axes import SideAxis
from engine_builder.models.networks.shapes import BATCH, shape_at
from engine_builder.pipelines.engines import Engines
from engine_builder.pipelines.loaded import Loaded
from engine_builder.plans.plan import Engine
from engine_builder.runtime.comparison import PART_TOLERANCES
from engine_builder.runtime.reference import example_inputs, output_tensors, torch_part
from engine_builder.runtime.runner import torch_type


class Comparison(msgspec.Struct, frozen=True):
    """How far one output of one part is from the original."""

    part: str
    output: str
    precision: str
    relative_error: float | None
    """The norm of the difference over the norm of the original, or None if the engine gave NaN or infinity."""
    limit: float
    ok: bool


_MAX_WATCHED_SIDE = 512
"""Overflow is looked for at this size at most, since every attention score must then be in memory at once."""


def check_numerics(engines: Engines, loaded: Loaded, report: Reporter) -> tuple[list[Comparison], list[TensorRanges]]:
    """Compare every part with torch, and measure the range of every fp16 part. The VAE gets a photograph."""
    checkpoint = loaded.checkpoint
    if "vae_decoder" in loaded and "vae_encoder" not in checkpoint.weights:
        spec = dataclasses.replace(loaded.spec, parts=(*loaded.spec.parts, "vae_encoder"))
        checkpoint = engines.source.open_with_weights(spec, DISCARD)
    comparisons: list[Comparison] = []
    ranges = []
    for name, part in loaded.items():
        engine = part.engine
        tuned = shape_at(engine.profiles[0], "opt")
        comparisons += _compare(loaded, name, _inputs(checkpoint, engine, tuned, loaded.device))
        if engine.precision == "fp16" and _can_watch(engine, report):
            shape = tuned | {BATCH: 1}
            for axis in engine.network.axes:
                if isinstance(axis, SideAxis):
                    shape[axis.name] = min(tuned[axis.name], _MAX_WATCHED_SIDE)
            inputs = _inputs(checkpoint, engine, shape, torch.device("cpu"))
            measured = measure_ranges(engine, checkpoint.weights[name], inputs)
            ranges.append(
                replace(measured, advice=_advice(checkpoint, engine)) if measured.first_overflow else measured
            )
    return comparisons, ranges


def _inputs(
    checkpoint: Checkpoint, engine: Engine, shape: Mapping[str, int], device: torch.device
) -> dict[str, torch.Tensor]:
    if engine.part not in checkpoint.family.AUTOENCODER:
        return example_inputs(engine.network, engine.precision, shape, device)
    inputs = vae_inputs(checkpoint, engine.part, shape["width"], shape["height"], device)
    return {name: value.to(torch_type(engine.precision)) for name, value in inputs.items()}


def _can_watch(engine: Engine, report: Reporter) -> bool:
    """Say whether the part's graph can run on this machine's CPU, and warn if it cannot."""
    needed = 2 * engine.weight_bytes
    if engine.libraries:
        reason = "it uses TensorRT plugin libraries, which the CPU cannot run"
    elif needed > free_memory():
        reason = f"that takes {format_bytes(needed)} of free RAM"
    else:
        return True
    report.warn(f"its tensors were not checked for overflow, as {reason}.", engine.part)
    return False


def _advice(checkpoint: Checkpoint, engine: Engine) -> str:
    family = checkpoint.family
    if engine.part in family.AUTOENCODER and family.vae_overflows and not checkpoint.vae_overflows:
        return 'This VAE is not safe in plain fp16, so set "force_upcast": true in its config.json.'
    return "Build it with --precision bf16 or fp32, which have more range."


def compare_with_torch(loaded: Loaded) -> Iterator[Comparison]:
    """Compare every part on seeded inputs, at the shape that its plan is tuned for."""
    for name, part in loaded.items():
        yield from compare_part(loaded, name, shape_at(part.engine.profiles[0], "opt"))


def compare_part(loaded: Loaded, name: str, shape: Mapping[str, int], seed: int = 0) -> Iterator[Comparison]:
    """Compare one part on seeded inputs of this shape."""
    engine = loaded[name].engine
    return _compare(loaded, name, example_inputs(engine.network, engine.precision, shape, loaded.device, seed))


def _compare(loaded: Loaded, name: str, inputs: Mapping[str, torch.Tensor]) -> Iterator[Comparison]:
    """Run one part and its torch original on the same inputs, and yield a comparison for each output."""
    part = loaded[name]
    engine = part.engine
    original = torch_part(engine.network, loaded.checkpoint.weights[name], "fp32", loaded.device, streamed=True)
    expected_tensors = output_tensors(original(**inputs))
    precision = engine.quantization or engine.precision
    limit = PART_TOLERANCES[loaded.runtime][precision]
    actual_tensors = output_tensors(part(**inputs))
    output_names = [tensor.name for tensor in engine.outputs]
    expected = _polygraphy_result(output_names, expected_tensors)
    actual = _polygraphy_result(output_names, actual_tensors)
    # Polygraphy compares by signal-to-noise ratio, which is the inverse of the relative error, in decibels.
    min_snr = -20 * math.log10(limit)
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        results = SnrCompareFunc(min_snr)(expected, actual)
    for output, result in results.items():
        error = 10 ** (-result.snr / 20)
        yield Comparison(name, output, precision, error if math.isfinite(error) else None, limit, bool(result))


def _polygraphy_result(names: list[str], tensors: Iterable[Any]) -> IterationResult:
    return IterationResult({name: tensor.double().cpu().numpy() for name, tensor in zip(names, tensors, strict=True)})
