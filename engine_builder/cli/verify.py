"""``trt-build verify``."""

import functools
from typing import Any

import click

from engine_builder import api
from engine_builder.bundle.index import is_bundle
from engine_builder.bundle.read import check_bundle
from engine_builder.cache.inventory import inventory
from engine_builder.cache.store import Store
from engine_builder.cache.sweep import sweep_blobs
from engine_builder.cli.options import building_options, runtime_option, spec_options
from engine_builder.cli.output import print_json, print_result, print_table, progress, silence_libraries
from engine_builder.core.errors import InputError
from engine_builder.spec import Spec
from engine_builder.target.fit import gpu_to_run_on


@click.command()
@click.option("--repair", is_flag=True, help="Remove damaged entries, so that the next build makes them again.")
@click.option("--numerics", is_flag=True, help="Compare each part of MODEL with the torch original.")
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
    """Check every cached file against its digest, or a model's numbers."""
    if options.keys() == {"model"} and not (numerics or repair) and is_bundle(options["model"]):
        return _bundle(options["model"], as_json)
    if numerics != ("model" in options) or (numerics and repair):
        raise InputError(
            "Use `trt-build verify [--repair]` for the whole cache, `trt-build verify BUNDLE`, "
            "or `trt-build verify MODEL --numerics`."
        )
    if numerics:
        return _numerics(Spec(**options), runtime, cache_dir, no_build, as_json)
    return _files(Store(cache_dir), repair, as_json)


def _bundle(path: str, as_json: bool) -> int:
    count, damaged = check_bundle(path)
    lines = [*damaged.values(), f"{count} files checked, {len(damaged)} damaged."]
    print_result(as_json, {"checked": count, "damaged": damaged, "skipped": {}, "removed": []}, "\n".join(lines))
    return int(bool(damaged))


def _files(store: Store, repair: bool, as_json: bool) -> int:
    items = inventory(store, deep=True)
    damaged = {item.key: item.damage for item in items if item.damage and item.ours}
    skipped = {item.key: item.damage for item in items if not item.ours}
    removed = [item.key for item in items if repair and item.key in damaged and item.remove()]
    if removed:
        sweep_blobs(store)
    if as_json:
        print_json({"checked": len(items) - len(skipped), "damaged": damaged, "skipped": skipped, "removed": removed})
    else:
        for key, reason in (damaged | skipped).items():
            click.echo(
                f"{key[:12]}: {reason} "
                f"({'skipped' if key in skipped else 'removed' if key in removed else 'mend it with --repair'})"
            )
        click.echo(f"{len(items) - len(skipped)} entries checked, {len(damaged)} damaged.")
    return int(len(damaged) > len(removed))


def _numerics(spec: Spec, runtime: str, cache_dir: str | None, no_build: bool, as_json: bool) -> int:
    silence_libraries()
    if runtime == "tensorrt":
        gpu_to_run_on(spec.device)
    with (
        progress() as listener,
        api.ensure(spec, cache_dir, on_event=listener, build=not no_build).load(runtime, on_event=listener) as loaded,
    ):
        from engine_builder.bench.numerics import compare

        results = list(compare(loaded))
    if as_json:
        print_json({"runtime": runtime, "comparisons": results})
    else:
        print_table(("Part", "Output", "Precision", "Error", "Limit", ""), map(_cells, results))
        click.echo(
            "Relative error against torch in fp32."
            + (" The graphs ran on the CPU; the plans did not run." if runtime == "onnx" else "")
        )
    return int(not all(result.ok for result in results))


def _cells(result: Any) -> tuple[str, ...]:
    error = "not finite" if result.relative_error is None else f"{result.relative_error:.1e}"
    return result.part, result.output, result.precision, error, f"{result.limit:.0e}", "ok" if result.ok else "FAILED"
