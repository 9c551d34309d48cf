"""Define ``trt-build verify``, which checks the files of a cache or a bundle, or the outputs of a model's engines."""

import functools
from typing import TYPE_CHECKING, Any

import click

from engine_builder import api
from engine_builder.cache.block_bundle import is_block_bundle
from engine_builder.cache.bundle_index import is_bundle
from engine_builder.cache.inventory import inventory
from engine_builder.cache.store import Store
from engine_builder.cache.sweep import sweep_blobs
from engine_builder.cli.options import building_options, runtime_option, spec_options
from engine_builder.cli.output import print_json, print_result, print_table, progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.models.spec import Spec
from engine_builder.pipelines.bundles.read import check_bundle
from engine_builder.plans.fit import gpu_to_run_on

if TYPE_CHECKING:
    from engine_builder.diagnostics.numerics import Comparison
    from engine_builder.diagnostics.overflow import Peak, TensorRanges


@click.command()
@click.option(
    "--repair", is_flag=True, help="Remove the cache's damaged entries, so that the next build makes them again."
)
@click.option(
    "--numerics",
    is_flag=True,
    help="Compare each part of MODEL with torch in fp32, and look for tensors that would overflow in fp16.",
)
@runtime_option
@functools.partial(spec_options, model_required=False)
@building_options
def verify(
    options: dict[str, Any],
    repair: bool,
    numerics: bool,
    runtime: str,
    cache_dir: str | None,
    no_build: bool,
    as_json: bool,
) -> int:
    """Check the cache, a bundle, or the outputs of a model's engines.

    With no MODEL, it checks every cached file against its digest. If MODEL is a bundle, it checks the bundle's files.
    With MODEL and --numerics, it runs each part and compares the outputs with torch's.
    """
    has_only_model = options.keys() == {"model"} and not numerics and not repair
    if has_only_model and (is_bundle(options["model"]) or is_block_bundle(options["model"])):
        return _verify_bundle(options["model"], as_json)
    checks_cache = "model" not in options and not numerics
    checks_numerics = "model" in options and numerics and not repair
    if not checks_cache and not checks_numerics:
        raise InputError(
            "Use `trt-build verify [--repair]` for the whole cache, `trt-build verify BUNDLE`, "
            "or `trt-build verify MODEL --numerics`."
        )
    if numerics:
        return _verify_numerics(Spec(**options), runtime, cache_dir, no_build, as_json)
    return _verify_cache(Store(cache_dir), repair, as_json)


def _verify_bundle(path: str, as_json: bool) -> int:
    checked_count, damaged = check_bundle(path)
    lines = [*damaged.values(), f"{checked_count} files checked, {len(damaged)} damaged."]
    result = {"checked": checked_count, "damaged": damaged, "skipped": {}, "removed": []}
    print_result(as_json, result, "\n".join(lines))
    return 1 if damaged else 0


def _verify_cache(store: Store, repair: bool, as_json: bool) -> int:
    """Check every entry's digest, and return 1 if a damaged one remains. Entries of other formats are skipped."""
    items = inventory(store, deep=True)
    damaged = {item.key: item.damage for item in items if item.damage and item.is_ours}
    skipped = {item.key: item.damage for item in items if not item.is_ours}
    removed = []
    if repair:
        for item in items:
            if item.key in damaged and item.remove():
                removed.append(item.key)
    if removed:
        sweep_blobs(store)
    checked_count = len(items) - len(skipped)
    if as_json:
        print_json({"checked": checked_count, "damaged": damaged, "skipped": skipped, "removed": removed})
    else:
        for key, reason in (damaged | skipped).items():
            if key in skipped:
                outcome = "skipped"
            elif key in removed:
                outcome = "removed"
            else:
                outcome = "mend it with --repair"
            click.echo(f"{key[:12]}: {reason} ({outcome})")
        click.echo(f"{checked_count} entries checked, {len(damaged)} damaged.")
    return 1 if len(damaged) > len(removed) else 0


def _verify_numerics(spec: Spec, runtime: str, cache_dir: str | None, no_build: bool, as_json: bool) -> int:
    if runtime == "tensorrt":
        gpu_to_run_on(spec.device)  # Fail before building anything if there is no such GPU.
    with progress() as listener:
        engines = api.ensure(spec, cache_dir, on_event=listener, build=not no_build)
        with engines.load(runtime, on_event=listener) as loaded:
            from engine_builder.diagnostics.numerics import check_numerics

            comparisons, ranges = check_numerics(engines, loaded, Reporter(listener))
    if as_json:
        print_json({"runtime": runtime, "comparisons": comparisons, "ranges": ranges})
    else:
        rows = [_comparison_row(comparison) for comparison in comparisons]
        print_table(("Part", "Output", "Precision", "Error", "Limit", ""), rows)
        cpu_note = " The graphs ran on the CPU; the plans did not run." if runtime == "onnx" else ""
        click.echo(f"Relative error against torch in fp32.{cpu_note}")
        _print_ranges(ranges)
    overflows = any(part.first_overflow for part in ranges)
    return 0 if all(comparison.ok for comparison in comparisons) and not overflows else 1


def _print_ranges(ranges: "list[TensorRanges]") -> None:
    if not ranges:
        return
    rows = [
        (part.part, _magnitude(part.largest), f"{part.headroom:.3g}x", "FAILED" if part.first_overflow else "ok")
        for part in ranges
    ]
    print_table(("Part", "Largest fp16 value", "Headroom", ""), rows)
    tightest = min(ranges, key=lambda part: part.headroom)
    click.echo(f"The least headroom is {tightest.headroom:.3g}x, in {tightest.part}: {tightest.largest}.")
    for part in ranges:
        if peak := part.first_overflow:
            click.echo(
                f"{part.part} would overflow on a GPU. The first tensor to pass fp16's 65,504 is {peak}, "
                f"which reaches {_magnitude(peak)}. {part.advice}"
            )


def _magnitude(peak: "Peak") -> str:
    return "NaN or infinity" if peak.value is None else f"{peak.value:,.0f}"


def _comparison_row(comparison: "Comparison") -> tuple[str, ...]:
    error = "not finite" if comparison.relative_error is None else f"{comparison.relative_error:.1e}"
    verdict = "ok" if comparison.ok else "FAILED"
    return comparison.part, comparison.output, comparison.precision, error, f"{comparison.limit:.0e}", verdict
