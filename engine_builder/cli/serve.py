"""Define ``trt-build serve``, which starts the HTTP service."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from engine_builder.cli.options import cache_option, runtime_option, sign_option
from engine_builder.cli.output import libraries_reporting_to
from engine_builder.core.errors import InputError, explaining_missing_packages
from engine_builder.core.events import Event, Reporter
from engine_builder.core.files import absolute
from engine_builder.server.configuration import Configuration
from engine_builder.server.recipes import Recipe


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="Listen on this address. Any but a loopback address needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Listen on this port. Give 0 for a free one.")
@click.option(
    "--token",
    envvar="TRT_BUILD_TOKEN",
    help="Require clients to send this token. It is safer to set TRT_BUILD_TOKEN, since other users of the machine "
    "can see a command line.",
)
@click.option(
    "--models-dir",
    type=click.Path(path_type=Path),
    help="Serve the models, LoRAs and bundles in this folder. It may be that of ComfyUI or A1111.",
)
@click.option(
    "--allow-dir",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Serve this folder too, so that a symlink or extra_model_paths.yaml in --models-dir may lead to it. "
    "Repeat it for several.",
)
@click.option(
    "--allow-hub",
    multiple=True,
    metavar="OWNER/NAME[@REVISION]",
    help="Let clients name this Hub model. A * is a wildcard. Repeat it for several.",
)
@click.option(
    "--preload",
    multiple=True,
    metavar="MODEL|RECIPE",
    help="Load this model at start-up, building its engines if they are missing, and exit if that fails. "
    "A recipe such as flux.toml is served under the name flux. Repeat it for several.",
)
@click.option(
    "--batch",
    type=click.IntRange(1, 64),
    default=Configuration.batch,
    help="Set the largest number of images in one call, for the plans that /generate builds.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0, 3600),
    default=Configuration.grace,
    help="After SIGTERM, give generations this many seconds to finish, and clips to be fetched.",
)
@click.option(
    "--build-memory",
    metavar="16GB",
    help="Limit the RAM that all builds may take together. The default is the RAM that is free.",
)
@click.option(
    "--max-cache",
    metavar="SIZE",
    default=Configuration.max_cache,
    help="Build nothing once the cache is this large. A cache that gc --set-limit keeps in bounds has no such stop.",
)
@click.option(
    "--max-clips",
    metavar="SIZE",
    default=Configuration.max_clips,
    help="Keep this much of finished clips in the folder for temporary files. The oldest go first.",
)
@click.option("--max-builds", type=click.IntRange(1, 64), default=1, help="Run at most this many builds at once.")
@click.option(
    "--max-queue",
    type=click.IntRange(0),
    default=32,
    help="Let at most this many builds wait, and as many generations.",
)
@click.option(
    "--max-loaded", type=click.IntRange(1), default=2, help="Keep at most this many sets of engines in memory."
)
@click.option("--no-build", is_flag=True, help="Never build, and serve only the plans that are in the cache.")
@runtime_option
@sign_option
@cache_option
def serve(preload: tuple[str, ...], **options: Any) -> None:
    """Build engines, hand them out and generate images and clips over HTTP."""
    models_dir = options["models_dir"]
    names = []
    recipes: dict[str, Recipe] = {}
    for name in preload:
        if name.lower().endswith(".toml"):
            recipe = _read_recipe(_find_recipe(name, models_dir), models_dir, options["cache_dir"])
            if recipe.name in recipes:
                raise InputError(f"Two recipes would be served as {recipe.name}. Rename one of the files.")
            recipes[recipe.name] = recipe
            name = recipe.name
        names.append(name)
    configuration = Configuration(log=_log, preload=names, recipes=recipes, **options)
    with explaining_missing_packages("serve"):
        from engine_builder.server.app import Service
    with libraries_reporting_to(lambda event: _log({event.kind: event.message, "from": event.part})):
        Service(configuration).listen()


def _find_recipe(name: str, models_dir: Path | None) -> Path:
    """Look for a recipe where its path leads, and then in the models folder, where other ``--preload`` names are."""
    if models_dir and not os.path.lexists(absolute(name)) and os.path.lexists(models_dir / name):
        return absolute(models_dir / name)
    return absolute(name)


def _read_recipe(path: Path, models_dir: Path | None, cache_dir: str | None) -> Recipe:
    """Read a recipe to serve. Besides build options, it may say where a bundle gets its weights."""
    from engine_builder.cache.store import Store
    from engine_builder.cli.recipe import read_recipe
    from engine_builder.models.ui.folder import UiFolder
    from engine_builder.models.ui.short_names import full_path, with_full_paths, with_missing_files

    messages: list[Event] = []
    report = Reporter(messages.append)
    options = read_recipe(path, model_keys=["weights_from"])
    weights_from = options.pop("weights_from", None)
    if "matrix" in options:
        raise InputError(f"{path} is a matrix, and a name can stand for only one model. Write a recipe for each.")
    if "cache_dir" in options:
        raise InputError(f"{path} sets cache-dir, and the service has one cache. Give it to serve as --cache-dir.")
    if "model" not in options:
        raise InputError(f'{path} names no model. Add a line such as: model = "sd15"')
    if not isinstance(weights_from, str | None):
        raise InputError(f"{path}: weights-from must be the name of a model, in quotes.")
    try:
        if models_dir:  # The recipe means what it does in any other command that has this --models-dir.
            folder = UiFolder(models_dir)
            options = with_missing_files(with_full_paths(options, folder, path), folder, Store(cache_dir).memo, report)
            weights_from = weights_from and full_path("model", weights_from, folder, path)
        return Recipe(path.stem, options, weights_from, messages)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _log(fields: dict[str, Any]) -> None:
    """Write one line of the service's log to standard error, as JSON with the time."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    click.echo(json.dumps({"time": now, **fields}), err=True)
