"""Run the steps of a build that belong in child processes: exporting a graph and compiling it.

The heavy libraries are imported inside these functions, so that the parent process never loads them.
"""

import functools
import gc
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_builder.cache.hints import HintFile
from engine_builder.cache.jobs import Job
from engine_builder.cache.store import Key, Store
from engine_builder.core.errors import UnsupportedSystemError, install_with
from engine_builder.core.events import Reporter
from engine_builder.models.networks.sketch import SketchedNetwork
from engine_builder.plans.bindings import import_builder, load_library, use_device
from engine_builder.plans.plan import Plan
from engine_builder.plans.weight_inputs import SCALE_FORM, WeightInput, baked_weight_inputs
from engine_builder.weights.layer_format import LayerFormat

GRAPH_FILE = "graph.onnx"
"""The name of the graph's file in a build's scratch folder."""
PLAN_FILE = "engine.plan"
"""The name of the plan's file in a build's scratch folder."""
_LIBRARY_SUFFIX = ".dll" if os.name == "nt" else ".so"
MIN_EXPORTER_VERSIONS = {
    "torch": "2.13",
    "diffusers": "0.43",
    "transformers": "5.27",
    "onnxscript": "0.7",
    "onnx-ir": "1.2",
    "onnx": "1.24",
    "onnx-graphsurgeon": "0.6.1",
    "onnxruntime": "1.32",
}
"""These are the oldest versions known to give the graph of ``GRAPH_REVISION``. The ``export`` extra has the same."""


def export_graph(report: Reporter, job: Job, scratch: Path) -> dict[str, str]:
    """Write the cleaned graph into ``scratch``, and return the versions that made it."""
    # Tracing makes millions of objects that stay alive, and collecting garbage would take a sixth of its time.
    gc.disable()
    report("started", job.part, "export")
    import_builder(job.target)  # A broken install should be found before a whole export is spent.
    if isinstance(job.network, SketchedNetwork):
        from engine_builder.graphs.export_sketch import draw

        draw(job.network, job.precision, scratch / GRAPH_FILE)
        report("finished", job.part, "export")
        return {}
    versions = exporter_versions(job.part)
    from engine_builder.graphs.export import export
    from engine_builder.graphs.passes.clean import clean

    export(job.network, job.precision, scratch / "raw.onnx")
    report("finished", job.part, "export")
    report("started", job.part, "clean")
    changes = clean(scratch / "raw.onnx", scratch / GRAPH_FILE)
    print(changes)  # A child's output goes to the build's log.
    report("finished", job.part, "clean")
    return versions


def exporter_versions(part: str = "a part") -> dict[str, str]:
    """Return the installed version of every package that exporting needs, after checking that none is too old."""
    versions = {name: _installed_version(name) for name in MIN_EXPORTER_VERSIONS}
    upgrades = []
    for name, min_version in MIN_EXPORTER_VERSIONS.items():
        if _version_numbers(versions[name]) < _version_numbers(min_version):
            upgrades.append(f'"{name}>={min_version}"')
    if upgrades:
        raise UnsupportedSystemError(
            f"The graph of {part} is not in the cache, and exporting it needs newer packages.",
            install_with(
                f"pip install {' '.join(upgrades)}",
                "To leave this environment as it is, build once from another with the same --cache-dir.",
            ),
        )
    return versions


def _installed_version(package: str) -> str:
    """Return a package's version without importing it, or "0" if it is not installed."""
    for distribution in importlib.metadata.distributions(name=package):
        return distribution.version
    return "0"


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def library_path(scratch: Path, role: str) -> Path:
    """Return the path of a plugin library's copy in a build's scratch folder."""
    return scratch / f"{role}{_LIBRARY_SUFFIX}"


def load_plugin_libraries(job: Job, scratch: Path) -> None:
    for role, library in job.libraries.items():
        load_library(import_builder(job.target), library_path(scratch, role), library.sha256)


def prepare_graph(job: Job, scratch: Path, versions: dict[str, str]) -> Plan:
    """Rewrite the graph in ``scratch`` with the plugins, tune it, and describe the plan that it will give."""
    from engine_builder.graphs.passes.residual_scale import scale_residual_stream
    from engine_builder.graphs.passes.tune import tune

    if job.target.gpu:
        use_device(job.device)
    if job.scales_residuals:  # This comes before plugins, as it must recognize every step of the stream.
        scale_residual_stream(scratch / GRAPH_FILE)
    if job.plugins:
        from engine_builder.graphs.passes.plugins import apply_plugins

        apply_plugins(scratch / GRAPH_FILE, job.network.KIND or job.part, job.plugins)
    load_plugin_libraries(job, scratch)
    # Channels-last weights of any width have not been tried with the "tensorrt" backend.
    channels_last = job.target.backend == "rtx" and job.precision != "bf16"
    narrows_to = job.precision if job.narrows_glue else None
    weight_inputs = tune(
        scratch / GRAPH_FILE, job.network, job.swappable, channels_last, job.split_weights, job.quantization, narrows_to
    )
    return Plan(
        part=job.part,
        model=job.model,
        network=job.network,
        precision=job.precision,
        inputs=job.network.inputs(job.precision),
        outputs=job.network.outputs(job.precision),
        profiles=job.profiles,
        target=job.target,
        weights_digest=job.weights_digest,
        weight_inputs=weight_inputs,
        weight_bytes=job.weight_bytes,
        quantization=job.quantization,
        rotated=job.quantization == "int8",
        scales_residuals=job.scales_residuals,
        loras=job.loras,
        activation_bytes=None,
        versions=versions,
    )


def compile_graph(report: Reporter, job: Job, scratch: Path, cache_folder: Path, versions: dict[str, str]) -> Plan:
    """Compile the graph in ``scratch`` to a plan beside it."""
    report("started", job.part, "compile")
    from engine_builder.builder.compile import Compilation, compile_plan
    from engine_builder.weights.arrays import describe_nan_weight

    timing_cache = None
    if job.target.backend == "tensorrt":
        timing_cache = HintFile(Store(cache_folder), Key("timings", msgspec.to_builtins(job.target)))
    plan = prepare_graph(job, scratch, versions)
    baked_inputs = [] if job.swappable else baked_weight_inputs(job.network, job.quantization)
    baked_arrays = _baked_arrays(job, baked_inputs)
    # Where a weight is in 8 bits, NaN or infinity shows in its scales. They come after its values, and so replace them.
    float_arrays = {weight.sources[0]: baked_arrays[weight.name] for weight in baked_inputs}
    if warning := describe_nan_weight(job.weights, lambda name, _: float_arrays[name]):
        report.warn(warning, job.part)
    compilation = Compilation(plan, scratch / GRAPH_FILE, baked_arrays, job.optimization_level, job.workspace_limit)
    compiled = compile_plan(compilation, scratch / PLAN_FILE, report, timing_cache)
    report("finished", job.part, "compile")
    return replace(plan, activation_bytes=compiled.activation_bytes)


def _baked_arrays(job: Job, inputs: Sequence[WeightInput]) -> dict[str, Any]:
    """Return the value of each input that is to be baked in. Plain weights are views of the mapped file."""
    from engine_builder.weights.arrays import WeightReader

    read_weight = WeightReader(job.precision, mapped=True)
    formats = job.network.layer_formats(job.quantization)
    # A weight's values and scales are neighbours, so remembering the last result quantizes every weight only once.
    quantize_weight = functools.lru_cache(maxsize=1)(functools.partial(_quantize_weight, job, formats))
    arrays = {}
    for weight in inputs:
        (name,) = weight.sources
        if weight.form is None:
            arrays[weight.name] = read_weight(name, job.weights[name])
        else:
            values, scales = quantize_weight(name)
            arrays[weight.name] = scales if weight.form == SCALE_FORM else values
    return arrays


def _quantize_weight(job: Job, formats: Mapping[str, LayerFormat], name: str) -> tuple[Any, Any]:
    """Return a weight's 8-bit values, viewed as bytes, and the scales of its rows, both as numpy arrays."""
    import torch

    from engine_builder.weights.quantize import quantize_rows

    values, scales = quantize_rows(name, job.weights[name], formats[name])
    return values.view(torch.uint8).numpy(), scales.numpy()
