"""Declare the options that several commands share, and merge those of a ``Spec`` with a recipe's."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from engine_builder.cli.output import progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Event, Reporter
from engine_builder.families.registry import MAX_TOKENS, MIN_TOKENS, PARTS
from engine_builder.options.precision import PRECISIONS
from engine_builder.options.sizes import MAX_SIDE
from engine_builder.spec import BACKENDS, MAX_BATCH, MAX_RANGES, RTX_GPUS, RUNTIMES, Spec

Command = Callable[..., Any]

cache_option = click.option(
    "--cache-dir",
    metavar="DIR",
    help="Keep the cache in this folder. The default is TRT_BUILD_CACHE, or else trt-build in your cache folder.",
)
no_build_option = click.option(
    "--no-build", is_flag=True, help="Never build. Exit with status 3 if a plan is neither cached nor in --remote."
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


def _flag(name: str, help_text: str) -> Callable[[Command], Command]:
    """Declare a flag whose value is None when it is left out, so that it does not override a recipe."""
    return click.option(name, is_flag=True, default=None, help=help_text)


_UNET_ONLY = "It is for SD 1, SD 2 and SDXL, and not for FLUX or SD 3.5."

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
    click.option(
        "--min",
        "min_size",
        metavar="SIZE",
        help="Set the smallest image, as 512 or 768x512 (width x height). Sides are multiples of 8, or of 16 for FLUX "
        "and SD 3.5. The default depends on the model's family.",
    ),
    click.option(
        "--max",
        "max_size",
        metavar="SIZE",
        help=f"Set the largest image. No side may be over {MAX_SIDE}. The default depends on the model's family.",
    ),
    click.option(
        "--opt",
        "opt_size",
        metavar="SIZE",
        help="Set the size that the plans are tuned for. The default is the family's native size, or the nearest "
        "size between --min and --max.",
    ),
    click.option(
        "--range",
        "ranges",
        multiple=True,
        metavar="MIN:OPT:MAX",
        help="Give a range of sizes, in place of --min, --opt and --max. "
        f"Repeat it for one plan with up to {MAX_RANGES} ranges, each tuned for its own size.",
    ),
    click.option(
        "--batch",
        type=int,
        help=f"Set the largest number of images in one call, up to {MAX_BATCH}. The default is 1.",
    ),
    click.option(
        "--tokens",
        type=int,
        help=f"Set the longest prompt, from {MIN_TOKENS} to {MAX_TOKENS} tokens. SD 1, SD 2 and SDXL take multiples "
        f"of {MIN_TOKENS}, and the default is {MIN_TOKENS}, or for generate what the prompts need. Plans for FLUX and "
        "SD 3.5 always take the model's own length, so they do not need this option.",
    ),
    _flag("--static", "Build for one shape only: the size of --opt, and exactly --batch images."),
    _flag("--exact", "Require plans for exactly these ranges, even if a cached plan for wider ones covers them."),
    click.option(
        "--precision",
        metavar="|".join(PRECISIONS),
        help="Set the precision. The default is fp16 for SD 1, SD 2 and SDXL, and bf16 for transformers. The CLIP "
        "encoders of FLUX and SD 3.5 use fp16. A part that would overflow fp16 is scaled down or gets a wider type. "
        "With fp8 or int8, only the linear layers in the denoiser's blocks run in 8 bits. fp8 needs sm89 or later. "
        "With TensorRT-RTX, int8 needs sm80 or later, and NVIDIA does not promise that it runs.",
    ),
    _flag(
        "--swappable",
        "Use plans that take their weights when they are loaded, so that one set serves every fine-tune and LoRA of "
        "an architecture.",
    ),
    _flag(
        "--baked",
        "Use plans that contain their weights. This is the default, unless TRT_BUILD_SWAPPABLE=1 or you name several "
        "models or a folder of them. Without it, generate takes cached swappable plans if it finds no baked ones.",
    ),
    _flag(
        "--split-weights/--no-split-weights",
        "With --swappable, pass the weights of each gated layer as two inputs, so that it fuses and moves fewer bytes. "
        "A new plan does so by default, and a cached one serves either way.",
    ),
    click.option(
        "--parts",
        metavar="A,B",
        help=f"Use engines for these parts only, and leave the others to torch. The parts are {', '.join(PARTS)}. "
        "The denoiser is transformer in FLUX and SD 3.5, and unet in the other families.",
    ),
    click.option("--revision", metavar="NAME", help="Use this branch, tag or commit of a Hub model."),
    _flag("--refresh", "First bring this machine's copy of a Hub model up to date."),
    click.option("--vae", metavar="PATH", help="Use the VAE in this file or folder, in place of the model's own."),
    click.option(
        "--text-encoder",
        "encoders",
        multiple=True,
        metavar="PATH",
        help="Use the text encoder in this file or folder, such as clip_l, clip_g or t5xxl. "
        "Repeat it for each encoder.",
    ),
    click.option(
        "--lora",
        "loras",
        multiple=True,
        metavar="FILE[:STRENGTH[:TEXT_STRENGTH]]",
        help="Apply this LoRA. STRENGTH is 1 by default, and also applies to the text encoders unless you give "
        "TEXT_STRENGTH. Repeat it for several LoRAs.",
    ),
    click.option(
        "--embedding",
        "embeddings",
        multiple=True,
        metavar="FILE",
        help=f"Add this textual inversion. {_UNET_ONLY} Repeat it for several.",
    ),
    click.option(
        "--ip-adapter",
        metavar="FILE",
        help=f"Add this IP-Adapter, which lets an image be part of the prompt. {_UNET_ONLY}",
    ),
    click.option(
        "--image-encoder",
        metavar="DIR",
        help="Use this image encoder for the IP-Adapter. The default is the image_encoder folder beside its file.",
    ),
    click.option(
        "--controlnet",
        "controlnets",
        multiple=True,
        metavar="PATH",
        help=f"Add the ControlNet in this file or folder. {_UNET_ONLY} Repeat it for several.",
    ),
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="FILE",
        help="Rewrite the graphs with this Python file before they are compiled. Repeat it for several.",
    ),
    click.option(
        "--prediction-type",
        metavar="epsilon|v_prediction",
        help=f"Say what the UNet predicts, if the model's files do not say or are wrong. {_UNET_ONLY}",
    ),
    click.option(
        "--tokenizer",
        metavar="DIR",
        help="Read the tokenizers from this folder. The default is the model's own, or its family's from the Hub if "
        "it has none.",
    ),
    click.option(
        "--backend",
        metavar="|".join(BACKENDS),
        help="Choose the builder. With tensorrt, plans are tuned on this machine's GPU. With rtx, they are portable "
        "and are built with no GPU. The default, auto, is tensorrt if there is a GPU and a supported version is "
        "installed. Otherwise it uses TensorRT-RTX, and builds for this machine's GPU alone if there is one, unless "
        "the plans are for a bundle or a remote.",
    ),
    click.option(
        "--gpu",
        metavar="sm86,sm89",
        help=f"Build rtx plans for these GPUs, out of {', '.join(RTX_GPUS)}. By default, a portable plan is for "
        "sm80 and later, or sm89 and later for fp8. If this machine's GPU is older than that, it is for that type.",
    ),
    click.option("--device", type=int, help="Use the GPU that has this index in CUDA's order. The default is 0."),
    _flag("--any-driver", "Accept a tensorrt plan that was built under another version of the driver."),
    click.option(
        "--optimization-level",
        type=int,
        help="Set the optimization level of the tensorrt backend, from 0 to 5. The default is 3.",
    ),
    click.option(
        "--remote",
        metavar="URL",
        help="Share plans through this remote, which is searched before anything is built. "
        "It is a folder, or an s3://, gs://, az://, http:// or https:// address.",
    ),
    click.option(
        "--trust",
        multiple=True,
        metavar="KEY|FILE",
        help="Accept pulled plans that this public key has signed. Repeat it for several keys.",
    ),
    _flag("--allow-unsigned", "Allow plans to be pulled or pushed when no trusted key has signed them."),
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

    options = read_recipe(recipe, Reporter(_print_warning))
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
    from engine_builder.model.short_names import full_path, with_full_paths, with_missing_files
    from engine_builder.model.ui_folder import UiFolder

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
    with progress() as listener:
        return with_missing_files(options, folder, Store(arguments["cache_dir"]).memo, Reporter(listener))


def given_models_dir() -> Path | None:
    """Return the running command's ``--models-dir``, for a command that has more to look for there."""
    models_dir: Path | None = click.get_current_context().params["models_dir"]
    return models_dir


def _print_warning(event: Event) -> None:
    click.echo(f"warning: {event.message}", err=True)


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
    from engine_builder.bundle.index import is_bundle

    return not is_bundle(options.get("model", ""))


def _refresh_hub_model(options: dict[str, Any], dry_run: bool) -> None:
    from engine_builder import api

    if dry_run or "matrix" in options or "model" not in options:
        raise InputError("--refresh downloads one model, so it goes with neither --dry-run nor a matrix.")
    with progress() as listener:
        api.refresh(Spec(**options), on_event=listener)
