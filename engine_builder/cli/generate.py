"""Define ``trt-build generate``, which makes images and clips from the command line."""

import contextlib
import itertools
import os
from pathlib import Path
from typing import Any

import click

from engine_builder.api import EngineCache
from engine_builder.cli.options import click_options, given_models_dir, running_options
from engine_builder.cli.output import print_json, print_table, progress
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.writing import write_atomically
from engine_builder.generation.context import Context
from engine_builder.generation.load import load
from engine_builder.generation.open import open_model, with_defaults
from engine_builder.generation.parameters import (
    DRAWING_OPTIONS,
    parameters_from,
)
from engine_builder.generation.place import GpuMemory, place
from engine_builder.generation.tags import resolve_prompt_tags, tag_search_roots, untagged_embedding_warnings


@click.command()
@click_options(DRAWING_OPTIONS.values())
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="out",
    show_default=True,
    help="Write to this folder, or under this .png or .mp4 name. No file is overwritten.",
)
@running_options
def generate(
    options: dict[str, Any],
    runtime: str,
    weights_from: str | None,
    cache_dir: str | None,
    no_build: bool,
    as_json: bool,
    out: Path,
    **arguments: Any,
) -> None:
    """Make images or clips, first building any engines that are missing.

    MODEL may also be the diffusers folder or Hub id of any transformer that makes images or video. It then runs in its
    stock pipeline, on block plans, and an option that the pipeline lacks is refused. If a model does not fit in the
    GPU's memory, its text encoders leave the GPU, and then its transformer is offloaded.
    """
    if not arguments["prompts"]:
        raise InputError("Say what to draw, with --prompt.")
    params = parameters_from(arguments, _read_image)  # Bad input is refused before any slow work.
    search_folders = tag_search_roots(options["model"], given_models_dir())
    options, params = resolve_prompt_tags(options, params, search_folders)
    stem = _output_stem(out)
    with progress() as listener:
        report = Reporter(listener)
        for warning in untagged_embedding_warnings(options, params, search_folders):
            report.warn(warning)
        context = Context(EngineCache(cache_dir), runtime, report, build=not no_build, takes_cached_swappable=True)
        model = open_model(options, context, weights_from, has_image=params.image is not None)
        params = with_defaults(model, params)
        suffix = ".mp4" if model.makes_video else ".png"
        if stem.suffix not in ("", suffix):
            raise InputError(f"--out {out}: {model.title} makes {suffix} files. Name one of those, or a folder.")
        placement = place(model, [params], GpuMemory())
        from engine_builder.generation.draw import draw, timing_summary
        from engine_builder.generation.metadata import file_bytes
        from engine_builder.runtime.timeline import Timeline

        images = []
        with load(model, placement) as loaded:
            timeline = Timeline(loaded.gpu)
            for picture in draw(loaded, [(params, report)], timeline, report):
                path = _save(file_bytes(picture, loaded), stem, suffix, picture.seed)
                images.append({"path": path, "prompt": picture.prompt, "seed": picture.seed})
            stage_seconds = timeline.samples()
            timing = timing_summary(timeline, len(images), runtime)
    if as_json:
        print_json({"images": images, **timing})
        return
    _print_stage_times(stage_seconds)
    on_cpu = ", on the CPU" if runtime == "onnx" else ""
    click.echo(f"{timing['images_per_second']:.3g} {'clips' if model.makes_video else 'images'} a second{on_cpu}")
    click.echo("\n".join(str(image["path"]) for image in images))


def _read_image(path: str, field: str) -> Any:
    from engine_builder.generation.images import read_image

    return read_image(Path(os.path.expanduser(path)), mask=field == "mask")


def _print_stage_times(stage_seconds: dict[str, list[float]]) -> None:
    rows = []
    for stage, seconds in stage_seconds.items():
        total = sum(seconds)
        rows.append((stage, len(seconds), f"{total:.3f} s", f"{1000 * total / len(seconds):.1f} ms"))
    print_table(("Stage", "Calls", "Total", "Each"), rows)


def _output_stem(out: Path) -> Path:
    """Check ``--out``, and return what files are named after: ``NAME.png``, ``NAME.mp4`` or ``FOLDER/image``."""
    suffix = out.suffix.lower()
    if suffix in (".jpg", ".jpeg", ".webp", ".gif", ".webm", ".mov", ".mkv"):
        raise InputError(f"--out {out}: images are written as PNG, and clips as MP4. Name a folder or such a file.")
    stem = out.with_suffix(suffix) if suffix in (".png", ".mp4") else out / "image"
    nearest_existing = next(folder for folder in stem.absolute().parents if os.path.exists(folder))
    if not (nearest_existing.is_dir() and os.access(nearest_existing, os.W_OK)):
        raise InputError(f"--out {out}: {nearest_existing} is not a folder that you can write to.")
    return stem


def _save(data: bytes, stem: Path, suffix: str, seed: int) -> Path:
    """Write a file under the first free name, and return its path.

    The name includes the seed, unless the user chose it. A name that is taken gets -2, -3 and so on.
    """
    name = stem.stem if stem.suffix else f"{'clip' if suffix == '.mp4' else 'image'}-{seed}"
    for number in itertools.count(1):
        path = stem.with_name(f"{name}{suffix}" if number == 1 else f"{name}-{number}{suffix}")
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError):  # Another process may take the name first.
                write_atomically(path, data, overwrite=False)
                break
    return path
