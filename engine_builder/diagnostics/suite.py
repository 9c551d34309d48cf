"""Measure engines and PyTorch one after another, in one run, so that their figures can be compared."""

import dataclasses
import functools
import gc
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from engine_builder.core.diffusers_internals import repeated_block_names
from engine_builder.core.errors import CancelledError, Error, InputError, TooLargeError
from engine_builder.core.events import DISCARD
from engine_builder.core.files import as_utf8, no_memo
from engine_builder.diagnostics.measure import Repeats, measure
from engine_builder.diagnostics.records import BLOCKS_VARIANT, TORCH_VARIANTS, Record
from engine_builder.generation.family import FamilyModel
from engine_builder.generation.load import load
from engine_builder.generation.loaded_family import LoadedFamily
from engine_builder.generation.loaded_stock import LoadedStock
from engine_builder.generation.model import LoadedModel, OpenedModel, Placement
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.place import GpuMemory, place
from engine_builder.models.open import open_checkpoint
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.finding import find_denoisers
from engine_builder.plans.fit import gpu_to_run_on
from engine_builder.plans.target import Target, choose_target
from engine_builder.runtime.device import memory_in_use
from engine_builder.runtime.reference import torch_part

_Placed = tuple[OpenedModel, Placement]
_CHANGES: dict[str, dict[str, Any]] = {
    "baked": {"swappable": False, "split_weights": None},
    "swappable": {"swappable": True},
}
"""The changes to the user's options that give each variant of whole plans."""


def hardware_name(gpu: int | None) -> str:
    if gpu is None:
        return f"CPU ({platform.machine()}, {os.cpu_count()} cores)"
    return gpu_to_run_on(gpu).name


def record_labels(spec: Spec, targets: Iterable[Target], runtime: str, gpu: int | None) -> dict[str, Any]:
    """Return the fields that all records of a run share: the model, runtime, hardware and versions."""
    versions = {name: importlib.metadata.version(name) for name in ("trt-build", "torch", "diffusers", "onnxruntime")}
    versions |= {target.product: target.version for target in targets}
    if gpu is not None:
        versions["driver"] = gpu_to_run_on(gpu).driver
    return {
        "model": as_utf8(os.path.basename(str(spec.model))),
        "runtime": runtime,
        "hardware": hardware_name(gpu),
        "versions": versions,
    }


def run_suite(
    model: OpenedModel, cases: Sequence[Parameters], compared: Collection[str], repeats: Repeats
) -> Iterator[Record]:
    """Measure the model on its own plans, and in each variant that is ``compared``. Each is loaded anew."""
    context = model.context
    gpu = model.spec.device if context.runtime == "tensorrt" else None
    on_plans = _whole_plans(model, cases, compared) if isinstance(model, FamilyModel) else _block_plans(model, cases)
    first_model, first_placement = next(iter(on_plans.values()))
    targets = [engine.target for engine in (first_placement.engines or {}).values()] or [choose_target(model.spec)]
    labels = record_labels(model.spec, targets, context.runtime, gpu)
    loaders = {variant: functools.partial(load, *placed, "always") for variant, placed in on_plans.items()}
    for variant in TORCH_VARIANTS:
        if variant in compared:
            loaders[variant] = functools.partial(_load_in_torch, first_model, first_placement, variant == "compile")
    for variant, load_variant in loaders.items():
        record = functools.partial(Record, variant=variant, **labels)
        try:
            # Past this limit on recompilations, torch.compile silently falls back to eager mode.
            with torch._dynamo.config.patch(cache_size_limit=256):
                yield from _measure_variant(variant, load_variant, cases, repeats, gpu, record)
        except (torch._dynamo.exc.TorchDynamoException, torch.OutOfMemoryError, Error) as error:
            if variant in on_plans or isinstance(error, CancelledError):
                raise
            context.report.warn(f"PyTorch could not be measured: {str(error).strip().splitlines()[0]}", variant)


def _whole_plans(model: FamilyModel, cases: Sequence[Parameters], compared: Collection[str]) -> dict[str, _Placed]:
    """Get the engines that the spec asks for, and those of the other variant if it is compared.

    A bundle has only its own variant. Plans that are too large to bake are left out if swappable ones are timed.
    """
    own = "swappable" if model.spec.swappable else "baked"
    if model.bundle:
        return {own: (model, place(model, cases))}
    batch = max(model.spec.batch, *(params.count for params in cases))
    variants: dict[str, _Placed] = {}
    for variant, changes in _CHANGES.items():
        try:
            if variant == own or variant in compared:
                changed = model.with_options(batch=batch, **changes)
                variants[variant] = changed, place(changed, cases)
        except TooLargeError as error:
            if variant == own and "swappable" not in compared:
                raise
            model.context.report.warn(f"Baked plans are left out. {error}")
    return variants


def _block_plans(model: OpenedModel, cases: Sequence[Parameters]) -> dict[str, _Placed]:
    model = model.with_options(batch=max(params.count for params in cases))
    return {BLOCKS_VARIANT: (model, place(model, cases, GpuMemory()))}


def _load_in_torch(model: OpenedModel, placement: Placement, compiled: bool) -> LoadedModel:
    """Load the same pipeline, with a torch module in the place of each plan."""
    loaded = load(model, placement, "never")
    if isinstance(loaded, LoadedFamily):
        _replace_engines(loaded, compiled)
    elif isinstance(loaded, LoadedStock) and compiled:
        for denoiser in find_denoisers(loaded.pipe).values():
            if not repeated_block_names(denoiser) or not hasattr(denoiser, "compile_repeated_blocks"):
                raise InputError(f"diffusers has no compile_repeated_blocks() for {type(denoiser).__name__}.")
            denoiser.compile_repeated_blocks()  # type: ignore[operator]
    return loaded


def _replace_engines(loaded: LoadedFamily, compiled: bool) -> None:
    engines = {name: part.engine for name, part in loaded.engines.items()}
    loaded.engines.release()
    all_parts = dataclasses.replace(loaded.engines.spec, parts=())
    checkpoint = open_checkpoint(all_parts, no_memo, with_weights=True, download=True, report=DISCARD)
    modules = {}
    for part, network in checkpoint.networks.items():
        # torch is far slower on a CPU in fp16. It does not scale a VAE down either, so that one would overflow.
        is_narrow = loaded.gpu is not None and part in engines and not engines[part].scales_residuals
        precision = engines[part].precision if is_narrow else "fp32"
        modules[part] = torch_part(network, checkpoint.weights[part], precision, loaded.parts.device, compiled)
    loaded.parts = dataclasses.replace(loaded.parts, call=lambda part, tensors: modules[part](**tensors))


def _measure_variant(
    variant: str,
    load_variant: Callable[[], LoadedModel],
    cases: Sequence[Parameters],
    repeats: Repeats,
    gpu: int | None,
    record: Callable[..., Record],
) -> Iterator[Record]:
    gc.collect()  # This frees what the last variant has left behind.
    torch.cuda.empty_cache()
    idle_memory = 0 if gpu is None else memory_in_use(gpu)
    started = time.perf_counter()
    with load_variant() as loaded:
        yield record(stage="load", metric="load_time", unit="s", value=time.perf_counter() - started)
        report = loaded.model.context.report
        for params in cases:
            loaded.batch = params.count
            if loaded.batch_for(params) < params.count:
                raise InputError(f"--batches does not apply to {loaded.model.title}, which draws one image at a time.")
            report("started", variant, "bench", f"{params.size} x{params.count}")
            case_record = functools.partial(record, size=str(params.size), frames=params.frames, batch=params.count)
            yield from measure(loaded, params, repeats, idle_memory, case_record)
            report("finished", variant, "bench")
