"""Read the images that a user supplies: starting images, masks, control images and image prompts."""

import io
import re
from pathlib import Path

from PIL import ExifTags, Image, ImageChops, ImageOps, PngImagePlugin, UnidentifiedImageError

from engine_builder.core.errors import InputError
from engine_builder.core.files import as_utf8

MAX_PIXELS = 64_000_000
_WEB_FORMATS = ("PNG", "JPEG", "WEBP")
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # A ComfyUI workflow can pass the usual megabyte.
_DESCRIPTIONS = {
    rb"\x89PNG": "a damaged PNG",
    rb"\xff\xd8\xff": "a damaged JPEG",
    rb"RIFF....WEBP": "a damaged WebP",
    rb"GIF8": "a GIF",
    rb"BM": "a BMP",
    rb"II\*\x00|MM\x00\*": "a TIFF",
    rb"....ftypavi[fs]": "an AVIF",
    rb"....ftyp(hei[cx]|mif1)": "a HEIC",
    rb"%PDF": "a PDF",
    rb"\s*<": "an SVG or a web page",
    rb"\Z": "empty",
}
"""These say what a file that cannot be opened is, by its first bytes."""
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def read_image(path: Path, mask: bool = False, data: bytes | None = None, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return the image as a viewer shows it: upright, 8 bits deep, and on a white background.

    A mask comes back white where it is to be repainted. ``data`` is an image that came over the network. It is read in
    place of the file at ``path``, and must be a PNG, JPEG or WebP. The result's ``info`` has the ``path``, and may have
    a ``note`` for the user.
    """
    image = _open_upright(path, data, max_pixels)
    if image.mode.startswith("I;16"):
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    note = ""
    if mask:
        result, note = read_mask(image.convert("RGBA"))
        if not any(result.histogram()[128:]):
            raise InputError(
                f"{path} marks nothing. A mask is white where it is to be repainted, or is the picture itself with "
                "that area transparent."
            )
    else:
        result = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    result.info = {"path": str(path)}
    if note:
        result.info["note"] = f"The mask {as_utf8(path.name)} {note}"
    return result


def read_transparent_area(path: Path, data: bytes | None = None, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Return a mask that is white where the image is fully transparent, whatever colours it has."""
    alpha = _open_upright(path, data, max_pixels).convert("RGBA").getchannel("A")
    if not alpha.histogram()[0]:
        raise InputError(f"{path} marks nothing. Make it fully transparent where the image is to be repainted.")
    result = alpha.point(lambda value: 0 if value else 255)
    result.info = {"path": str(path)}
    return result


def _open_upright(path: Path, data: bytes | None, max_pixels: int) -> Image.Image:
    """Decode the image and apply its EXIF rotation."""
    formats = None if data is None else _WEB_FORMATS
    try:
        return _decode(path, data, formats, max_pixels)
    except UnidentifiedImageError as error:
        first_bytes = _first_bytes(path, data)
        matches = [text for pattern, text in _DESCRIPTIONS.items() if re.match(pattern, first_bytes, re.DOTALL)]
        description = matches[0] if matches else "not in a known format"
        raise InputError(f"Cannot read the image {path}: it is {description}. Use a PNG, JPEG or WebP.") from error
    except _DECODING_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {path}: {reason}.") from error


def _first_bytes(path: Path, data: bytes | None) -> bytes:
    if data is not None:
        return data[:64]
    if not path.is_file():  # A pipe cannot be read again.
        return b"?"
    with path.open("rb") as file:
        return file.read(64)


def _decode(path: Path, data: bytes | None, formats: tuple[str, ...] | None, max_pixels: int) -> Image.Image:
    """Return the upright pixels. An image that is too large is refused before it is decoded."""
    with Image.open(path if data is None else io.BytesIO(data), formats=formats) as file:
        if file.width * file.height > max_pixels:
            raise InputError(
                f"{path} is {file.width}x{file.height}, and the limit is {max_pixels // 10**6} megapixels."
            )
        image = file.copy()
        orientation = _orientation(file)
    # Pillow writes the EXIF again when it turns an image, and fails on any tag of the wrong type. So it gets only one.
    image.info = {name: value for name, value in image.info.items() if name == "transparency"}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _orientation(file: Image.Image) -> int:
    try:
        return int(file.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises errors of many types for damaged EXIF, which viewers ignore.
        return 1


_TOLERANCE = 32
"""Values that differ by less than this count as the same colour."""


def read_mask(image: Image.Image) -> tuple[Image.Image, str]:
    """Return a mask that is white where an RGBA image asks to be repainted, and a note if that was open to doubt."""
    alpha = image.getchannel("A")
    brightness = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("L")
    alpha_counts = alpha.histogram()
    transparent_count = sum(alpha_counts[:128])
    opaque_count = alpha_counts[255]
    if not transparent_count or not opaque_count:
        return brightness, ""

    opaque = alpha.point(lambda value: 255 if value == 255 else 0)
    bands = [image.getchannel(name).histogram(opaque) for name in "RGB"]
    black_count = min(sum(counts[:_TOLERANCE]) for counts in bands)
    white_count = min(sum(counts[-_TOLERANCE:]) for counts in bands)
    if white_count >= 0.99 * opaque_count or black_count == opaque_count:
        return brightness, ""
    if black_count + white_count >= 0.95 * opaque_count and white_count:
        return brightness, "is black, white and transparent. Its white area is repainted."
    if opaque_count < transparent_count and all(_is_flat(counts) for counts in bands):
        return alpha, "has strokes of one colour on transparency. The strokes are repainted."
    return ImageChops.invert(alpha), "is a picture with a transparent area. That area is repainted, as in ComfyUI."


def _is_flat(histogram: list[int]) -> bool:
    values = [value for value, count in enumerate(histogram) if count]
    return values[-1] - values[0] < _TOLERANCE
