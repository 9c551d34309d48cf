"""Define ``trt-build bench``, which times engines beside PyTorch."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from engine_builder.api import EngineCache
from engine_builder.cli.options import running_options
from engine_builder.cli.output import print_json, print_table, progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.diagnostics.records import (
    BLOCKS_VARIANT,
    ENGINE_VARIANTS,
    TORCH_VARIANTS,
    Record,
    find_regressions,
    read_records,
    write_records,
)
from engine_builder.generation.context import Context
from engine_builder.generation.family import FamilyModel
from engine_builder.generation.model import OpenedModel
from engine_builder.generation.open import example_request, open_model
from engine_builder.models.options.sizes import parse_size
from engine_builder.models.options.values import check_choice
from engine_builder.models.spec import MAX_BATCH

_VARIANTS = (*ENGINE_VARIANTS, *TORCH_VARIANTS)
_GPU_COUNTS = {"warmup": 20, "iterations": 100, "runs": 10}
_CPU_COUNTS = {"warmup": 1, "iterations": 3, "runs": 1}
_POSITIVE_COUNT = click.IntRange(1, 10_000)
_METRIC_HEADINGS = {
    "mean": "Mean ms",
    "p50": "P50",
    "p95": "P95",
    "p99": "P99",
    "steps_per_second": "Steps/s",
    "images_per_second": "Images/s",
    "peak_gpu_memory": "GPU MB",
}


class _Sweep(NamedTuple):
    """The options that say what to time and how often, as they were typed."""

    sizes: str | None
    batches: str
    compare: str
    steps: int
    warmup: int | None
    iterations: int | None
    runs: int | None


@click.command()
@click.option(
    "--sizes",
    metavar="512,768x512",
    help="Time these image sizes. The default is the size that the engines are tuned for.",
)
@click.option("--batches", metavar="1,4", default="1", help="Time these numbers of images in a call. The default is 1.")
@click.option(
    "--compare",
    metavar="A,B",
    default=",".join(_VARIANTS),
    help="Also time these variants, or give none. The plans are baked or swappable, and PyTorch runs as eager or "
    "under compile. The default is all of them. A model that runs on block plans has only eager and compile, which is "
    "then compile_repeated_blocks().",
)
@click.option("--steps", default=20, show_default=True, help="Take this many denoising steps in each end-to-end run.")
@click.option(
    "--warmup",
    type=click.IntRange(0, 10_000),
    help="Call each part this many times before timing it. The default is 20, or 1 on the CPU.",
)
@click.option(
    "--iterations",
    type=_POSITIVE_COUNT,
    help="Time this many calls of each part. The default is 100, or 3 on the CPU.",
)
@click.option(
    "--runs", type=_POSITIVE_COUNT, help="Time this many end-to-end runs. The default is 10, or 1 on the CPU."
)
@click.option(
    "--out",
    type=click.Path(path_type=Path, dir_okay=False),
    default="bench.json",
    show_default=True,
    help="Write the records to this .json file, and a chart to a .png file beside it.",
)
@click.option(
    "--against",
    type=click.Path(path_type=Path),
    help="Compare with the records of an earlier run, and exit with status 1 if the engines have regressed.",
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    default=10.0,
    show_default=True,
    help="With --against, let median latency and peak memory rise by this many percent.",
)
@running_options
def bench(
    options: dict[str, Any],
    runtime: str,
    weights_from: str | None,
    cache_dir: str | None,
    no_build: bool,
    as_json: bool,
    out: Path,
    against: Path | None,
    tolerance: float,
    **sweep_options: Any,
) -> int:
    """Time each part and whole images, with engines and with PyTorch."""
    old_records = read_records(against) if against else None
    if out.suffix != ".json" or not os.access(out.parent, os.W_OK):
        raise InputError(f"--out {out} must be a .json file in a folder that you can write to.")
    if against and out.exists() and out.samefile(against):
        raise InputError(f"This run would overwrite {against}. Name another file with --out.")
    with progress() as listener:
        context = Context(EngineCache(cache_dir), runtime, Reporter(listener), build=not no_build, stays_loaded=True)
        records = _run_sweep(open_model(options, context, weights_from), _Sweep(**sweep_options), old_records)

    from engine_builder.diagnostics.chart import draw_chart

    chart_path = out.with_suffix(".png")
    write_records(records, out)
    draw_chart(records, chart_path)
    regressed = [] if old_records is None else find_regressions(old_records, records, tolerance)
    if as_json:
        print_json({"records": records, "regressions": regressed})
    else:
        print_records(records)
        click.echo(f"Wrote {out} and {chart_path}.")
        for regression in regressed:
            click.echo(f"Regression: {regression}")
    return 1 if regressed else 0


def _run_sweep(model: OpenedModel, sweep: _Sweep, old_records: list[Record] | None) -> list[Record]:
    """Check the options, and time every size at every batch."""
    sizes = [parse_size(size, "--sizes") for size in _split_commas(sweep.sizes or str(model.default_size))]
    parse_batch = click.IntRange(1, MAX_BATCH)
    batches = [parse_batch(batch) for batch in _split_commas(sweep.batches)]
    variant_names = _VARIANTS if isinstance(model, FamilyModel) else (BLOCKS_VARIANT, *TORCH_VARIANTS)
    compares_all = click.get_current_context().get_parameter_source("compare") is ParameterSource.DEFAULT
    compared = list(variant_names) if compares_all else _split_commas(sweep.compare)
    for variant in compared:
        check_choice(variant, "--compare", (*variant_names, "none"))

    from engine_builder.diagnostics.measure import Repeats
    from engine_builder.diagnostics.suite import hardware_name, run_suite

    gpu = model.spec.device if model.context.runtime == "tensorrt" else None
    if old_records and old_records[0].hardware != hardware_name(gpu):
        raise InputError(f"--against was measured on {old_records[0].hardware}, and this is {hardware_name(gpu)}.")
    if gpu is None:
        note = "The onnx runtime runs on the CPU. These figures say nothing of TensorRT's speed."
        model.context.report("note", message=note)
    cases = [
        example_request(model, size, batch, sweep.steps)
        for size in dict.fromkeys(sizes)
        for batch in dict.fromkeys(batches)
    ]
    counts = _CPU_COUNTS if gpu is None else _GPU_COUNTS
    counts = counts | {name: getattr(sweep, name) for name in counts if getattr(sweep, name) is not None}
    return list(run_suite(model, cases, compared, Repeats(**counts)))


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.strip(", ").split(",")]


def print_records(records: list[Record]) -> None:
    """Print a table with a row for each size, batch, stage and variant, and then the load times."""
    values_by_case: dict[tuple[object, ...], dict[str, float]] = {}
    load_times = []
    for record in records:
        if record.stage == "load":
            load_times.append(f"{record.variant} {record.value:.2f} s")
        else:
            row_key = (
                record.size + (f"x{record.frames}" if record.frames else ""),
                record.batch,
                record.stage,
                record.variant,
            )
            values_by_case.setdefault(row_key, {})[record.metric] = record.value
    rows = []
    # The variant is left out of the sort key, so that variants stay in the order in which they were measured.
    for case in sorted(values_by_case, key=lambda case: str(case[:3])):
        values = values_by_case[case]
        cells = [f"{values[metric]:.2f}" if metric in values else "" for metric in _METRIC_HEADINGS]
        rows.append((*case, *cells))
    click.echo(f"{records[0].model} on {records[0].hardware}, {records[0].runtime} runtime")
    print_table(("Size", "Batch", "Stage", "Variant", *_METRIC_HEADINGS.values()), rows)
    click.echo(f"Load: {', '.join(load_times)}")
