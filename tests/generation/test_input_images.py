"""Images and masks as cameras and editors write them."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageChops, PngImagePlugin

import engine_builder as eb
from engine_builder.generation.images import read_image
from tests.support.command import run
from tests.support.stock import mask, picture


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def with_alpha(image, alpha):
    image = image.convert("RGB")
    image.putalpha(alpha)
    return image


def flat(colour):
    return Image.new("RGB", mask().size, colour)


def exif_turned_with_text_resolution(text):
    """Return EXIF with Orientation 6, and with an XResolution that is text where it should be a fraction."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, len(text) + 1, text)
    entries += struct.pack("<HHII", 0x0128, 3, 1, 2)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 3) + entries + bytes(4)


@pytest.mark.parametrize(
    ("image", "note"),
    [
        (with_alpha(picture(), ImageChops.invert(mask())), "as in ComfyUI"),
        (with_alpha(picture().convert("L"), ImageChops.invert(mask())), "as in ComfyUI"),
        (with_alpha(flat("lime"), ImageChops.invert(mask())), "as in ComfyUI"),
        (with_alpha(flat("red"), mask()), "The strokes are repainted"),
        (with_alpha(flat("white"), mask()), None),
        (mask().convert("RGBA"), None),
    ],
)
def test_the_area_that_a_mask_marks(image, note):
    read = read_image(Path("mask"), mask=True, data=encoded(image))
    assert read.tobytes() == mask().tobytes()
    assert note in read.info["note"] if note else "note" not in read.info


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_tag_of_the_wrong_type_does_not_stop_the_rotation(kind):
    expected = Image.open(io.BytesIO(encoded(picture(), kind))).rotate(-90, expand=True)
    data = encoded(picture(), kind, exif=exif_turned_with_text_resolution(b"72"))
    assert read_image(Path("image"), data=data).tobytes() == expected.tobytes()


def test_a_png_with_bad_metadata_gives_its_pixels(tmp_path):
    long_text, bad_profile = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    long_text.add_text("workflow", "a" * 1_200_000, zip=True)
    bad_profile.add_text("Raw profile type exif", "\nexif\n3\nnot hex")
    turned = picture().rotate(90, expand=True)
    for data in (
        encoded(turned, pnginfo=long_text, exif=exif_turned_with_text_resolution(b"72")),
        encoded(picture(), pnginfo=bad_profile),
        encoded(picture(), exif=b"Exif\0\0nonsense"),
        encoded(picture(), icc_profile=bytes(1_200_000)),
    ):
        (tmp_path / "a.png").write_bytes(data)
        for read in (read_image(tmp_path / "a.png"), read_image(Path("image"), data=data)):
            assert np.array_equal(read, picture())


@pytest.mark.parametrize(
    ("data", "description"),
    [
        (encoded(picture(), "GIF"), "a GIF"),
        (encoded(picture(), "TIFF"), "a TIFF"),
        (encoded(picture())[:20], "a damaged PNG|Truncated"),
        (b"", "empty"),
        (b"hello", "not in a known format"),
    ],
    ids=["gif", "tiff", "cut", "empty", "text"],
)
def test_a_refusal_says_what_the_upload_is(data, description):
    with pytest.raises(eb.InputError, match=f"^Cannot read the image image: (it is )?({description})"):
        read_image(Path("image"), data=data)


def test_the_command_notes_a_changed_size_and_an_alpha_mask(built, model, shared, tmp_path):
    built()
    with_alpha(picture(), ImageChops.invert(mask())).resize((150, 100)).save(tmp_path / "a.png")
    words = (model, "--runtime=onnx", "--gpu=sm89", "--cache-dir", shared / "cache", "--no-build", "--steps=1")
    notes = run("generate", *words, "--prompt=a", "--image=a.png", "--mask=a.png", cwd=tmp_path).stderr
    assert "150x100, and is scaled to 144x96" in notes and "The mask a.png is a picture" in notes
