"""Define ``trt-build MODEL``, the default command, which builds engines or finds them in the cache."""

import os
from collections.abc import Mapping
from typing import Any

import click
import msgspec

from engine_builder.api import EngineCache
from engine_builder.cache.listing import engine_json
from engine_builder.cli.blocks import blocks_option, refuse_blocks_for_several
from engine_builder.cli.options import building_options, matrix_options, sign_option
from engine_builder.cli.output import print_json, print_table, progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute
from engine_builder.core.units import format_bytes
from engine_builder.models.checkpoints.pipeline_index import INDEX_FILES
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import Tensor, describe_profile
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine
from engine_builder.runtime.memory_verdict import parse_vram


@click.command()
@matrix_options
@click.argument("more_models", nargs=-1, metavar="[MODEL...]")
@click.option(
    "--ray",
    "ray_address",
    metavar="ADDRESS",
    help="Build on the Ray cluster at this address, and push the plans to --remote.",
)
@click.option(
    "--ray-wait",
    default=600.0,
    metavar="SECONDS",
    help="Wait this long for a Ray node that can build a part, before that part fails. The default is 600.",
)
@sign_option
@click.option("--dry-run", is_flag=True, help="Show what would be built and its disk and GPU memory. Build nothing.")
@click.option(
    "--vram",
    metavar="12GB",
    help="In a dry run or for a folder of models, say what fits in this much GPU memory. The default is that of this "
    "machine's GPU.",
)
@blocks_option
@building_options
def build(
    options: dict[str, Any],
    more_models: tuple[str, ...],
    ray_address: str | None,
    ray_wait: float,
    sign_key: str | None,
    cache_dir: str | None,
    no_build: bool,
    dry_run: bool,
    vram: str | None,
    blocks: bool,
    as_json: bool,
) -> int | None:
    """Build engines, or find them in the cache. This is the default command."""
    names = [options["model"], *more_models] if more_models else folders_of_models(options)
    vram_bytes = parse_vram(vram)
    if vram_bytes and not dry_run and not names:
        raise InputError("--vram only says what would fit, and changes no plan. Add --dry-run, or leave it out.")
    if "matrix" in options or ray_address or names:
        refuse_blocks_for_several(blocks)
        from engine_builder.cli.matrix import run_matrix
        from engine_builder.matrix.distinct import Actions

        # Models that are named on the command line are for use on this machine, so their plans are pulled.
        pull = bool(names and options.get("remote")) and not ray_address and not dry_run
        actions = Actions(build=not no_build, dry_run=dry_run, push=bool(ray_address), pull=pull, sign_key=sign_key)
        return run_matrix(options, actions, cache_dir, as_json, ray_address, ray_wait, names, vram_bytes)
    spec = Spec(**options)
    if dry_run:
        _print_dry_run(spec, blocks, cache_dir, vram_bytes, as_json)
        return None
    with progress() as listener:
        engines = EngineCache(cache_dir).ensure_plans(spec, Reporter(listener), not no_build, blocks)
    print_engines(engines, as_json)
    return None


def folders_of_models(options: dict[str, Any]) -> list[str]:
    """Return a list of MODEL alone if it is a folder of models, and otherwise an empty list."""
    model = options.get("model")
    # These two checks settle the usual cases without the cost of importing the scanner.
    if not isinstance(model, str) or not os.path.isdir(absolute(model)):
        return []
    if any(os.path.isfile(absolute(model) / name) for name in INDEX_FILES):
        return []
    from engine_builder.matrix.scan import is_collection

    return [model] if is_collection(model) else []


def _print_dry_run(spec: Spec, blocks: bool, cache_dir: str | None, vram_bytes: int | None, as_json: bool) -> None:
    with progress() as listener:
        explanations = EngineCache(cache_dir).explain_plans(spec, Reporter(listener), vram_bytes, blocks)
    total_bytes = sum(explanation.disk_bytes for explanation in explanations.values())
    if as_json:
        engines = {
            part: {"status": "cached" if explanation.hit else "missing", **msgspec.to_builtins(explanation)}
            for part, explanation in explanations.items()
        }
        print_json({"engines": engines, "disk_bytes": total_bytes, "memory": explanations.memory})
        return
    rows = []
    for part, explanation in explanations.items():
        if explanation.hit:
            rows.append((part, "reuse", "", explanation.reason))
        else:
            action = "pull" if explanation.remote else "build"
            rows.append((part, action, format_bytes(explanation.disk_bytes), explanation.reason))
    print_table(("Part", "Would", "Disk", "Why"), rows)
    if total_bytes:
        click.echo(f"The cache would grow by about {format_bytes(total_bytes)}.")
    else:
        click.echo("There is nothing to build.")
    click.echo(f"\n{explanations.memory}")


def print_engines(engines: Mapping[str, Engine], as_json: bool) -> None:
    """Print each engine's status, ranges, inputs, outputs, GPU memory and path."""
    if as_json:
        print_json({"engines": {part: engine_json(engine) for part, engine in engines.items()}})
        return
    for part, engine in engines.items():
        precision = engine.quantization or engine.precision
        variant = "swappable" if engine.swappable else "baked"
        if isinstance(engine.network, Block):
            precision, variant = " and ".join(sorted(engine.network.arithmetics)) or precision, "for a piece of a block"
        if engine.activation_bytes is None:
            activations = "unreported activations"
        else:
            activations = f"up to {format_bytes(engine.activation_bytes)} of activations"
        click.echo(f"{part}: {engine.status}, {precision}, {variant}, {format_bytes(engine.size)}")
        for profile in engine.profiles:
            click.echo(f"  ranges   {describe_profile(profile)}")
        click.echo(f"  inputs   {_describe_tensors(engine.inputs)}")
        click.echo(f"  outputs  {_describe_tensors(engine.outputs)}")
        click.echo(f"  on GPU   {format_bytes(engine.weight_bytes)} of weights, {activations}")
        click.echo(f"  plan     {engine.path}")


def _describe_tensors(tensors: tuple[Tensor, ...]) -> str:
    descriptions = []
    for tensor in tensors:
        dims = ",".join(str(dim) for dim in tensor.dims)
        descriptions.append(f"{tensor.name}[{dims}]")
    return " ".join(descriptions)
