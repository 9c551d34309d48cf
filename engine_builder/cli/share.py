"""Define the commands that take engines to other machines: ``bundle``, ``push``, ``pull`` and ``keygen``."""

import dataclasses
from pathlib import Path
from typing import Any

import click

from engine_builder import api
from engine_builder.api import EngineCache
from engine_builder.cache.block_bundle import CACHE_FOLDER, with_bundle
from engine_builder.cache.remote.sharing import Pusher
from engine_builder.cache.store import Store
from engine_builder.cli.blocks import blocks_option, refuse_blocks_for_several
from engine_builder.cli.build import folders_of_models, print_engines
from engine_builder.cli.matrix import run_matrix
from engine_builder.cli.options import (
    building_options,
    common_options,
    json_option,
    matrix_options,
    sign_option,
    spec_options,
)
from engine_builder.cli.output import print_json, print_result, progress
from engine_builder.core.errors import InputError, explaining_missing_packages
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute
from engine_builder.matrix.distinct import Actions
from engine_builder.models.any_transformer import gets_block_plans, stock_pipeline_index
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.jobs import ensure_blocks
from engine_builder.pipelines.bundles.write import check_bundling, needs_weights, write_bundle
from engine_builder.pipelines.bundles.write_blocks import check_has_weights, write_block_bundle
from engine_builder.plans.plan import Engine
from engine_builder.plans.target import portable_spec


@click.command()
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), help="Write the bundle to this new or empty folder."
)
@click.option(
    "--no-weights",
    is_flag=True,
    help="Leave out the model's weight files. Baked plans need none on a GPU, and swappable plans then need "
    "--weights-from when they run.",
)
@click.option(
    "--weights-if-needed",
    is_flag=True,
    help="Include the model's weight files only if a GPU needs them: when the plans are swappable, or a part has none.",
)
@spec_options
@building_options
def bundle(
    options: dict[str, Any],
    out: Path,
    no_weights: bool,
    weights_if_needed: bool,
    cache_dir: str | None,
    no_build: bool,
    as_json: bool,
) -> None:
    """Write a model and its engines to one self-contained folder.

    The bundle can generate images with no cache, checkpoint or network.
    """
    spec = Spec(**options)
    if no_weights and weights_if_needed:
        raise InputError("Give --no-weights or --weights-if-needed, but not both.")
    folder = absolute(out)
    check_bundling(spec, folder, not no_weights)
    spec = portable_spec(spec)
    with progress() as listener:
        cache = EngineCache(cache_dir)
        if index := stock_pipeline_index(spec, cache.store.memo, Reporter(listener)):
            if no_weights:
                raise InputError(f"{spec.model} runs on block plans, which hold no weights.", "Leave out --no-weights.")
            parts = _bundle_blocks(spec, index, folder, cache, not no_build, Reporter(listener))
        else:
            engines = api.ensure(spec, cache_dir, on_event=listener, build=not no_build)
            weights = needs_weights(engines) if weights_if_needed else not no_weights
            write_bundle(engines, folder, weights=weights, on_event=listener)
            parts = {part: _bundled(engine, folder / f"{part}.plan") for part, engine in engines.items()}
    print_result(as_json, {"bundle": folder, "engines": parts}, folder)


def _bundle_blocks(
    spec: Spec, index: PipelineIndex, folder: Path, cache: EngineCache, build: bool, report: Reporter
) -> dict[str, Any]:
    spec, store = with_bundle(spec, cache.store)
    found = cache.prebuild(spec, report)
    check_has_weights(spec, index, store.memo, report)
    engines = ensure_blocks(store, spec, found.jobs, build, report)
    write_block_bundle(spec, index, store, found, folder, report)
    blobs = Store(folder / CACHE_FOLDER).blobs
    return {part: _bundled(engine, blobs / engine.path.name) for part, engine in engines.items()}


def _bundled(engine: Engine, path: Path) -> dict[str, Any]:
    return {"key": engine.key, "path": path, "status": engine.status}


@click.command()
@sign_option
@click.option("--force", is_flag=True, help="Also send files that the remote seems to have, to repair damaged copies.")
@blocks_option
@matrix_options
@building_options
def push(
    options: dict[str, Any],
    sign_key: str | None,
    force: bool,
    blocks: bool,
    cache_dir: str | None,
    no_build: bool,
    as_json: bool,
) -> int:
    """Send a model's engines to --remote. Any that are missing are built first."""
    names = folders_of_models(options)
    if names or "matrix" in options:
        refuse_blocks_for_several(blocks)
        actions = Actions(build=not no_build, push=True, force=force, sign_key=sign_key)
        return run_matrix(options, actions, cache_dir, as_json, names=names)
    spec = Spec(**options)
    pusher = Pusher(spec, sign_key, force)  # Making one checks the remote and the key, before anything is built.
    local_spec = portable_spec(dataclasses.replace(spec, remote=None))
    with progress() as listener:
        cache, report = EngineCache(cache_dir), Reporter(listener)
        if gets_block_plans(spec, blocks, cache.store.memo, report):
            local_spec, store = with_bundle(local_spec, cache.store)
            jobs, _, entries = cache.prebuild(local_spec, report)
            ensure_blocks(store, local_spec, jobs, not no_build, report)
            was_pushed = pusher.push_plans(store, jobs, report)
            for key in entries:
                pusher.push_entry(store, key, report, key.kind)
        else:
            api.ensure(local_spec, cache_dir, on_event=listener, build=not no_build)
            was_pushed = api.push(spec, cache_dir, sign_key=sign_key, force=force, on_event=listener)
    statuses = {part: "pushed" if pushed else "present" for part, pushed in was_pushed.items()}
    if as_json:
        print_json({"engines": {part: {"status": status} for part, status in statuses.items()}})
    else:
        click.echo("\n".join(f"{part}: {status}" for part, status in statuses.items()))
    return 0


@click.command()
@blocks_option
@matrix_options
@common_options
def pull(options: dict[str, Any], blocks: bool, cache_dir: str | None, as_json: bool) -> int:
    """Fetch a model's engines from --remote. This never builds."""
    if not options.get("remote"):
        raise InputError("Name where to pull from, with --remote URL.")
    names = folders_of_models(options)
    if names or "matrix" in options:
        refuse_blocks_for_several(blocks)
        return run_matrix(options, Actions(build=False, pull=True), cache_dir, as_json, names=names)
    spec = Spec(**options)
    with progress() as listener:
        engines = EngineCache(cache_dir).ensure_plans(spec, Reporter(listener), False, blocks)
    print_engines(engines, as_json)
    return 0


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@json_option
def keygen(file: Path, as_json: bool) -> None:
    """Make a key for signing plans. The private key goes in FILE, and the public key in FILE.pub."""
    with explaining_missing_packages("remote"):
        from engine_builder.cache.remote.signing import generate_key
    public_key = generate_key(file)
    print_result(as_json, {"public_key": public_key}, public_key)
