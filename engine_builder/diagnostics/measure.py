"""Time one loaded model. Rates are worked out from the same samples as latencies, so the two cannot disagree."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from engine_builder.core.events import DISCARD, Event, Reporter
from engine_builder.diagnostics.records import Record, latency_statistics
from engine_builder.generation.draw import draw
from engine_builder.generation.loaded_family import LoadedFamily
from engine_builder.generation.loaded_stock import LoadedStock
from engine_builder.generation.model import LoadedModel
from engine_builder.generation.parameters import Parameters
from engine_builder.pipelines.blocks.finding import find_denoisers, is_denoiser_name
from engine_builder.runtime.device import memory_in_use
from engine_builder.runtime.reference import example_inputs
from engine_builder.runtime.timeline import Timeline


class Repeats(NamedTuple):
    warmup: int
    """The number of untimed calls of each part."""
    iterations: int
    """The number of timed calls of each part."""
    runs: int
    """The number of timed end-to-end runs."""


def measure(
    loaded: LoadedModel, params: Parameters, repeats: Repeats, idle_memory: int, record: Callable[..., Record]
) -> Iterator[Record]:
    """Yield the records of each part alone, and then those of whole images.

    ``idle_memory`` is the GPU memory that was in use before the model was loaded.
    """
    report = loaded.model.context.report
    calls = _draw_untimed(loaded, params, repeats)
    plans = loaded.block_plans
    with torch.no_grad(), plans.reporting_to([report], report) if plans else contextlib.nullcontext():
        while calls:
            part = next(iter(calls))
            seconds = _time_calls(calls.pop(part), repeats, loaded.gpu)
            rate = "steps_per_second" if is_denoiser_name(part) else None
            yield from _latency_records(seconds, functools.partial(record, stage=part), rate)
    timeline = Timeline(loaded.gpu)
    for _ in range(repeats.runs):
        list(draw(loaded, [(params, report)], timeline, DISCARD))
    run_record = functools.partial(record, stage="end_to_end", steps=params.steps)
    yield from _latency_records(timeline.samples()["total"], run_record, "images_per_second", params.count)
    if loaded.gpu is not None:
        # torch keeps the blocks that it has freed, so what the driver counts at this point is the peak so far.
        peak_bytes = memory_in_use(loaded.gpu) - idle_memory
        yield run_record(metric="peak_gpu_memory", unit="MB", value=peak_bytes / 1e6, samples=repeats.runs)


def _draw_untimed(loaded: LoadedModel, params: Parameters, repeats: Repeats) -> dict[str, Callable[[], Any]]:
    """Warm up, which builds any block plans, and return a call of each part that is to be timed alone.

    In a stock pipeline those are the denoisers, since its other parts run in torch in every variant.
    """
    report = loaded.model.context.report
    calls: dict[str, Callable[[], Any]] = {}

    def remember(part: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        calls.setdefault(part, functools.partial(module, *args, **kwargs))

    def send_all_but_steps(event: Event) -> None:
        if event.stage != "generate":
            report.send(event)

    with contextlib.ExitStack() as hooks:
        for part, module in find_denoisers(loaded.pipe).items() if isinstance(loaded, LoadedStock) else ():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(remember, part), with_kwargs=True))
        if repeats.warmup or isinstance(loaded, LoadedStock):
            list(draw(loaded, [(params, report)], Timeline(None), Reporter(send_all_but_steps, report.cancel)))
    if isinstance(loaded, LoadedFamily):
        for part, network in loaded.parts.checkpoint.networks.items():
            rows = params.count * max(1, network.ROWS_PER_IMAGE)
            shape = {"batch": rows, "tokens": loaded.tokens.opt, **params.size._asdict()}
            precision = loaded.engines[part].engine.precision if part in loaded.engines else "fp32"
            inputs = example_inputs(network, precision, shape, loaded.parts.device)
            calls[part] = functools.partial(loaded.parts.call, part, inputs)
    return calls


def _time_calls(call: Callable[[], Any], repeats: Repeats, gpu: int | None) -> list[float]:
    """Warm up, and return the seconds that each timed call took."""
    for _ in range(repeats.warmup):
        call()
    timeline = Timeline(gpu)
    for _ in range(repeats.iterations):
        with timeline.span("call"):
            call()
    return timeline.samples()["call"]


def _latency_records(
    seconds: list[float], record: Callable[..., Record], rate: str | None, count: int = 1
) -> Iterator[Record]:
    milliseconds = latency_statistics(seconds)
    for metric, value in milliseconds.items():
        yield record(metric=metric, unit="ms", value=value, samples=len(seconds))
    if rate:
        yield record(metric=rate, unit="1/s", value=1000 * count / milliseconds["mean"], samples=len(seconds))
