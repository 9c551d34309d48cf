"""Measure a stock pipeline on block plans, then in eager PyTorch, then under ``compile_repeated_blocks()``."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from engine_builder.bench.measure import BenchSettings, end_to_end_records, measure_part
from engine_builder.bench.records import BLOCKS_VARIANT, Record
from engine_builder.bench.suite import load_time_record, settled_memory
from engine_builder.blocks.finding import is_denoiser_name
from engine_builder.core.errors import CancelledError, Error, InputError
from engine_builder.core.events import DISCARD, Event, Reporter
from engine_builder.generation.any_model.loaded import LoadedPipeline
from engine_builder.generation.any_model.selection import PipelineSelection
from engine_builder.generation.any_model.watching import timed_parts
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.placement import GpuMemory
from engine_builder.runtime.timeline import Timeline


def run_pipeline_suite(
    selection: PipelineSelection, baselines: Collection[str], settings: BenchSettings, report: Reporter
) -> Iterator[Record]:
    """Load the model anew for each variant. A baseline that cannot run is left out, with a warning."""
    if any(params.count > 1 for params in settings.cases) and not selection.signature.takes("num_images_per_prompt"):
        raise InputError(f"--batches does not apply to {selection.signature.name}, which draws one image at a time.")
    yield from _measure_variant(BLOCKS_VARIANT, selection, settings, report)
    for variant in baselines:
        try:
            # Past this limit on recompilations, torch.compile silently falls back to eager mode.
            with torch._dynamo.config.patch(cache_size_limit=256):
                yield from _measure_variant(variant, selection, settings, report)
        except CancelledError:
            raise
        except (torch._dynamo.exc.TorchDynamoException, torch.OutOfMemoryError, Error) as error:
            first_line = str(error).strip().splitlines()[0]
            report("warning", variant, message=f"PyTorch could not be measured: {first_line}")


def _measure_variant(
    variant: str, selection: PipelineSelection, settings: BenchSettings, report: Reporter
) -> Iterator[Record]:
    idle_memory = settled_memory(settings)
    started = time.perf_counter()
    largest = max(settings.cases, key=lambda params: math.prod(params.size) * params.count)
    with selection.load(largest, GpuMemory(), on_plans=variant == BLOCKS_VARIANT, insist=True) as loaded:
        if variant == "compile":
            _compile_blocks(loaded)
        yield load_time_record(variant, started, settings)
        for params in settings.cases:
            record = functools.partial(
                Record, variant=variant, size=str(params.size), batch=params.count, **settings.labels
            )
            report("started", variant, "bench", f"{params.size} x{params.count}")
            loaded.batch = params.count
            calls = _first_calls(loaded, params, report)
            with torch.no_grad(), loaded.plans.reporting_to([report], report):
                for part, call in calls.items():
                    yield from measure_part(part, call, part == next(iter(loaded.denoisers)), settings, record)
            calls.clear()
            timeline = Timeline(settings.gpu)
            for _ in range(settings.runs):
                list(loaded.draw(params, timeline, report, DISCARD))
            yield from end_to_end_records(timeline.samples()["total"], params, settings, idle_memory, record)
            report("finished", variant, "bench")


def _compile_blocks(loaded: LoadedPipeline) -> None:
    for denoiser in loaded.denoisers.values():
        if not getattr(denoiser, "_repeated_blocks", None) or not hasattr(denoiser, "compile_repeated_blocks"):
            raise InputError(f"diffusers has no compile_repeated_blocks() for {type(denoiser).__name__}.")
        denoiser.compile_repeated_blocks()  # type: ignore[operator]


def _first_calls(loaded: LoadedPipeline, params: Parameters, report: Reporter) -> dict[str, Callable[[], Any]]:
    """Draw once, untimed, which builds the plans or compiles the blocks. Return each denoiser's first call.

    The other parts run in torch in every variant, so they are timed only as part of a whole image.
    """
    calls: dict[str, Callable[[], Any]] = {}

    def remember(part: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(part, functools.partial(module, *args, **kwargs))

    def relay_all_but_steps(event: Event) -> None:
        if event.stage != "generate":
            report.relay(event)

    with contextlib.ExitStack() as hooks:
        for part, module in timed_parts(loaded.pipe).items():
            if is_denoiser_name(part):
                hook = functools.partial(remember, part)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        list(loaded.draw(params, Timeline(None), report, Reporter(relay_all_but_steps, report.cancel)))
    return calls
