"""Measure one variant. Rates are worked out from the same samples as latencies, so they cannot disagree."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from engine_builder.bench.records import Record, latencies
from engine_builder.core.events import Reporter
from engine_builder.generation.generator import ImageGenerator, generate
from engine_builder.generation.parameters import Parameters
from engine_builder.runtime.device import memory_in_use
from engine_builder.runtime.reference import example_inputs
from engine_builder.runtime.timeline import Timeline


@dataclass(frozen=True, kw_only=True)
class Method:
    cases: Sequence[Parameters]
    """One for each size and batch."""
    warmup: int
    iterations: int
    runs: int
    gpu: int | None
    labels: dict[str, Any]
    """The fields that all records share."""

    def memory(self) -> int:
        return 0 if self.gpu is None else memory_in_use(self.gpu)


def measure(
    variant: str,
    generator: ImageGenerator,
    precisions: dict[str, str],
    method: Method,
    idle_memory: int,
    report: Reporter,
) -> Iterator[Record]:
    for params in method.cases:
        record = functools.partial(Record, variant=variant, size=str(params.size), batch=params.count, **method.labels)
        report("started", variant, "bench", f"{params.size} x{params.count}")
        for part, network in generator.parts.checkpoint.networks.items():
            axes = {
                "batch": params.count * max(1, network.ROWS_PER_IMAGE),
                "tokens": generator.tokens.opt,
                **params.size._asdict(),
            }
            inputs = example_inputs(network, precisions.get(part, "fp32"), axes, generator.parts.device)
            seconds = _time(functools.partial(generator.parts.call, part, inputs), method)
            times = latencies(seconds)
            yield from (
                record(stage=part, metric=name, unit="ms", value=value, samples=len(seconds))
                for name, value in times.items()
            )
            if part == generator.parts.checkpoint.family.DENOISER:
                yield record(
                    stage=part, metric="steps_per_second", unit="1/s", value=1000 / times["mean"], samples=len(seconds)
                )
        seconds = _end_to_end(dataclasses.replace(generator, batch=params.count), params, method)
        times = latencies(seconds)
        whole = functools.partial(record, stage="end_to_end", steps=params.steps, samples=len(seconds))
        yield from (whole(metric=name, unit="ms", value=value) for name, value in times.items())
        yield whole(metric="images_per_second", unit="1/s", value=1000 * params.count / times["mean"])
        if method.gpu is not None:
            # torch keeps the blocks that it has freed, so what the driver counts now is the peak so far.
            yield whole(metric="peak_gpu_memory", unit="MB", value=(method.memory() - idle_memory) / 1e6)
        report("finished", variant, "bench")


def _time(call: Callable[[], Any], method: Method) -> list[float]:
    for _ in range(method.warmup):
        call()
    timeline = Timeline(method.gpu)
    for _ in range(method.iterations):
        with timeline.span("call"):
            call()
    return timeline.samples()["call"]


def _end_to_end(generator: ImageGenerator, params: Parameters, method: Method) -> list[float]:
    timeline = Timeline(method.gpu)
    warmup = min(1, method.warmup)
    for _ in range(warmup + method.runs):
        list(generate(generator, params, timeline))
    return timeline.samples()["total"][warmup:]
