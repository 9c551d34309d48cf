"""Image files in and out."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageOps, PngImagePlugin

from engine_builder.core.errors import InputError
from engine_builder.generation.parameters import Parameters

if TYPE_CHECKING:
    from engine_builder.generation.generator import Picture

MOST_PIXELS = 64_000_000


def read_image(path: Path, mask: bool = False) -> Image.Image:
    """The image as a viewer shows it: upright, 8 bits deep, and on white. A mask is on black, where nothing is
    repainted.
    """
    try:
        with Image.open(path) as file:
            if file.width * file.height > MOST_PIXELS:
                raise InputError(
                    f"{path} is {file.width}x{file.height}, and the limit is {MOST_PIXELS // 10**6} megapixels."
                )
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {getattr(error, 'strerror', None) or error}.") from error
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "black" if mask else "white"), image.convert("RGBA"))
    if mask and not flat.convert("L").point(lambda value: value >= 128).getbbox():
        raise InputError(f"{path} marks nothing. In a mask, white is repainted, and black or transparent is kept.")
    return flat.convert("L" if mask else "RGB")


def png_bytes(picture: "Picture", params: Parameters, extra: Mapping[str, Any]) -> bytes:
    """``parameters`` is the text that Stable Diffusion UIs read. ``trt-build`` has the same and more, as JSON."""
    settings = {
        "prompt": picture.prompt,
        "negative_prompt": params.negative_prompt,
        "seed": picture.seed,
        "size": f"{picture.image.width}x{picture.image.height}",
        "steps": params.steps,
        "guidance": params.guidance,
        "scheduler": params.scheduler or picture.scheduler,
        "clip_skip": params.clip_skip,
        "task": params.task,
        "strength": params.noise_share,
        "upscale": params.upscale,
        "upscale_strength": params.upscale_strength,
        "control_scales": list(params.control_scales),
        **extra,
    }
    labels = {"Steps": "steps", "Sampler": "scheduler", "CFG scale": "guidance", "Seed": "seed", "Size": "size"}
    summary = ", ".join(f"{label}: {settings[name]}" for label, name in labels.items())
    info = PngImagePlugin.PngInfo()
    buffer = io.BytesIO()
    info.add_text("parameters", f"{picture.prompt}\nNegative prompt: {params.negative_prompt}\n{summary}")
    info.add_text("trt-build", json.dumps(settings))
    picture.image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()
