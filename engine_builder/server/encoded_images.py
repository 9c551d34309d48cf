"""Keep a request's images compressed while it waits, since a photograph is many times larger once it is decoded."""

import base64
import dataclasses
from pathlib import Path
from typing import Any

from PIL import Image

from engine_builder.core.errors import InputError
from engine_builder.generation.images import read_image, read_transparent_area
from engine_builder.generation.parameters import Parameters
from engine_builder.server.bodies import MAX_PIXELS


class EncodedImage:
    """An image as a client sent it, in base64 or as a data URL. It describes itself as a PIL image does.

    Creating one decodes it and drops the pixels, so that a bad image is refused before anything is built for it.
    """

    def __init__(self, text: str, field: str, mask_is_transparency: bool = False) -> None:
        self._text = text
        self._mask_is_transparency = mask_is_transparency
        self._field = field
        image = self.decode()
        self.size = image.size
        self.width, self.height = image.size
        self.info = image.info

    def transparent_area(self) -> "EncodedImage | None":
        """Return a mask of the pixels that are fully transparent, or None if there are none."""
        try:
            return EncodedImage(self._text, "mask", mask_is_transparency=True)
        except InputError:
            return None

    def decode(self) -> Image.Image:
        text = self._text
        if text.startswith("data:"):
            _, _, text = text.partition(",")
        try:
            data = base64.b64decode(text)
        except ValueError as error:
            raise InputError(f"{self._field} must be base64: {error}.") from error
        if self._field == "mask" and self._mask_is_transparency:
            return read_transparent_area(Path(self._field), data, MAX_PIXELS)
        return read_image(Path(self._field), mask=self._field == "mask", data=data, max_pixels=MAX_PIXELS)


def with_images_decoded(params: Parameters) -> Parameters:
    """Return the parameters with a PIL image in the place of each encoded one."""

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(decode, value))
        return value.decode() if isinstance(value, EncodedImage) else value

    return dataclasses.replace(params, **{name: decode(value) for name, value in vars(params).items()})
