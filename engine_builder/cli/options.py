"""Declare the options that several commands share, and merge those of a ``Spec`` with a recipe's."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from engine_builder.cli.output import progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.models.options.fields import Option
from engine_builder.models.spec import OPTIONS, RUNTIMES, Spec

Command = Callable[..., Any]

cache_option = click.option(
    "--cache-dir",
    metavar="DIR",
    help="Keep the cache in this folder. The default is TRT_BUILD_CACHE, or else trt-build in your cache folder.",
)
no_build_option = click.option(
    "--no-build",
    is_flag=True,
    help="Never build. Exit with status 3 if a plan is neither cached nor in --remote. Beside a transformer's block "
    "plans, a VAE with no plan runs in torch.",
)
runtime_option = click.option(
    "--runtime",
    type=click.Choice(RUNTIMES),
    default="tensorrt",
    help="Choose what runs the model. The default, tensorrt, runs the plans on the GPU. "
    "With onnx, ONNX Runtime runs the same graphs on the CPU.",
)
sign_option = click.option(
    "--sign-key",
    metavar="FILE",
    envvar="TRT_BUILD_SIGN_KEY",
    help="Sign the plans that leave this machine with this private key from trt-build keygen. "
    "The default is TRT_BUILD_SIGN_KEY.",
)
weights_option = click.option(
    "--weights-from", metavar="MODEL", help="When MODEL is a swappable bundle, run it with the weights of this model."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on standard output, and nothing else there."
)


def common_options(command: Command) -> Command:
    """Add ``--cache-dir`` and ``--json``."""
    return cache_option(json_option(command))


def building_options(command: Command) -> Command:
    """Add ``--no-build`` and the common options, for a command that may build."""
    return no_build_option(common_options(command))


def running_options(command: Command) -> Command:
    """Add all the options of a command that builds a model's engines and runs them."""
    return runtime_option(weights_option(spec_options(building_options(command))))


def click_options(declared: Iterable[Option]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command these options. One that is left out has the value None or ()."""

    def add(command: Command) -> Command:
        for each in reversed(list(declared)):
            flag = f"--{each.flag}/--no-{each.flag}" if each.name == "split_weights" else f"--{each.flag}"
            kind = {"is_flag": True} if each.type is bool else {"type": each.type, "multiple": bool(each.repeats)}
            decorator = click.option(flag, each.name, default=None, metavar=each.metavar, help=each.help, **kind)
            command = decorator(command)
        return command

    return add


_SPEC_OPTIONS: list[Callable[[Command], Command]] = [
    click.argument("model", required=False),
    click.option(
        "-f",
        "--file",
        "recipe",
        type=click.Path(path_type=Path),
        help="Read options from this TOML recipe. Options on the command line override it.",
    ),
    click.option(
        "--models-dir",
        type=click.Path(path_type=Path),
        envvar="TRT_BUILD_MODELS",
        help="Find files by their short names in this ComfyUI or A1111 folder, together with the text encoders, VAE "
        "and tokenizers that a model lacks. The default is TRT_BUILD_MODELS.",
    ),
    click_options([each for each in OPTIONS.values() if each.name != "model"]),
    click.option(
        "--baked",
        is_flag=True,
        help="Use plans that contain their weights. This is the default, unless TRT_BUILD_SWAPPABLE=1 or you name "
        "several models or a folder of them. Without it, generate takes cached swappable plans if none are baked.",
    ),
    click.option("--refresh", is_flag=True, help="First bring this machine's copy of a Hub model up to date."),
]


def spec_options(command: Command, model_required: bool = True, allow_matrix: bool = False) -> Command:
    """Give a command the MODEL argument and every option of a ``Spec``.

    The command receives them as one dict, ``options``. It holds only what was set, on the command line or in a recipe.
    """

    @functools.wraps(command)
    def collect_options(
        recipe: Path | None, models_dir: Path | None, baked: bool | None, refresh: bool | None, **arguments: Any
    ) -> Any:
        command_line = _pop_spec_options(arguments)
        options = _recipe_options(recipe, command_line, allow_matrix) if recipe else {}
        options |= command_line
        recipe_cache_dir = options.pop("cache_dir", None)
        if not arguments["cache_dir"]:
            arguments["cache_dir"] = str(recipe_cache_dir) if recipe_cache_dir else recipe_cache_dir
        if model_required:
            _check_model_is_named(options, recipe)
        if models_dir:
            options = _with_ui_files(options, arguments, models_dir, recipe)
        if baked and command_line.get("swappable"):
            raise InputError("Give --baked or --swappable, but not both.")
        if baked:
            options["swappable"] = False
        elif options and "swappable" not in options and _swappable_by_default(options):
            options["swappable"] = True
        if refresh:
            _refresh_hub_model(options, arguments.get("dry_run", False))
        return command(options=options, **arguments)

    decorated: Command = collect_options
    for option in reversed(_SPEC_OPTIONS):
        decorated = option(decorated)
    return decorated


def matrix_options(command: Command) -> Command:
    """Add the options of a ``Spec``, for a command that also takes a recipe with a ``[matrix]``."""
    return spec_options(command, allow_matrix=True)


def _pop_spec_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the fields of a ``Spec`` from click's arguments, and return those that the user set."""
    options = {}
    for field in dataclasses.fields(Spec):
        value = arguments.pop(field.name)
        if value not in (None, ()):
            options[field.name] = value
    return options


def _recipe_options(recipe: Path, command_line: dict[str, Any], allow_matrix: bool) -> dict[str, Any]:
    """Read a recipe, and drop the settings that would conflict with the options on the command line."""
    from engine_builder.cli.recipe import MATRIX_AXES, read_recipe

    options = read_recipe(recipe)
    if "matrix" in options:
        if not allow_matrix:
            raise InputError(f"{recipe} is a matrix, which can be built, pushed or pulled. Name one model here.")
        for axis, fields in MATRIX_AXES.items():
            if fields & command_line.keys():
                options["matrix"].pop(axis, None)
    # The two ways of giving sizes do not mix, so the one on the command line wins.
    size_fields = ("min_size", "opt_size", "max_size")
    if "ranges" in command_line:
        for field in size_fields:
            options.pop(field, None)
    elif any(field in command_line for field in size_fields):
        options.pop("ranges", None)
    return options


def _with_ui_files(
    options: dict[str, Any], arguments: dict[str, Any], models_dir: Path, recipe: Path | None
) -> dict[str, Any]:
    """Return the options as completed from a UI's folder. Short names among the ``arguments`` are replaced in place."""
    from engine_builder.cache.store import Store
    from engine_builder.models.ui.folder import UiFolder
    from engine_builder.models.ui.short_names import full_path, with_full_paths, with_missing_files

    folder = UiFolder(models_dir)

    def model_path(name: Any) -> Any:
        return full_path("model", name, folder) if isinstance(name, str) else name

    options = with_full_paths(options, folder, recipe)
    if "models" in options.get("matrix", ()):
        options["matrix"]["models"] = [model_path(name) for name in options["matrix"]["models"]]
    if arguments.get("weights_from"):
        arguments["weights_from"] = model_path(arguments["weights_from"])
    if arguments.get("more_models"):
        arguments["more_models"] = tuple(model_path(name) for name in arguments["more_models"])
    # Several models share their options, so no file can be added for one of them. Block plans need no such files.
    if "model" not in options or "matrix" in options or arguments.get("more_models") or arguments.get("blocks"):
        return options
    memo = Store(arguments["cache_dir"]).memo
    with progress() as listener:
        options = with_missing_files(options, folder, memo, Reporter(listener))
    if not arguments.get("dry_run"):
        memo.save()
    return options


def given_models_dir() -> Path | None:
    """Return the running command's ``--models-dir``, for a command that has more to look for there."""
    models_dir: Path | None = click.get_current_context().params["models_dir"]
    return models_dir


def _check_model_is_named(options: dict[str, Any], recipe: Path | None) -> None:
    if "model" in options or "models" in options.get("matrix", ()):
        return
    if recipe:
        raise InputError(f'{recipe} names no model. Add a line such as: model = "sd15"')
    raise InputError("Name a model, as in: trt-build sd15")


def _swappable_by_default(options: dict[str, Any]) -> bool:
    """Say whether TRT_BUILD_SWAPPABLE asks for swappable plans. It does not apply to a bundle, which has its plans."""
    value = os.environ.get("TRT_BUILD_SWAPPABLE", "").strip().lower()
    if value in ("", "0", "false", "no"):
        return False
    if value not in ("1", "true", "yes"):
        raise InputError(f"TRT_BUILD_SWAPPABLE must be 1 or 0, not {value[:80]!r}.")
    from engine_builder.cache.bundle_index import is_bundle

    return not is_bundle(options.get("model", ""))


def _refresh_hub_model(options: dict[str, Any], dry_run: bool) -> None:
    from engine_builder import api

    if dry_run or "matrix" in options or "model" not in options:
        raise InputError("--refresh downloads one model, so it goes with neither --dry-run nor a matrix.")
    with progress() as listener:
        api.refresh(Spec(**options), on_event=listener)
