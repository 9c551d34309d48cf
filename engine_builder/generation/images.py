"""Reading the images that a user gives."""

from pathlib import Path

from PIL import Image, ImageOps

from engine_builder.core.errors import InputError
from engine_builder.core.files import as_text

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
    flat = flat.convert("L" if mask else "RGB")
    flat.info = {"name": as_text(path.name)}
    return flat
