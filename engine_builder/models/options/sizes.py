"""Read image sizes and ranges of them."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine_builder.core.errors import InputError
from engine_builder.models.options.values import check_length

JSON_SIZE = int | str | list[int]
MAX_SIDE = 2048


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return str(self.width) if self.width == self.height else f"{self.width}x{self.height}"


SizeLike = int | str | Sequence[int]


def parse_size(value: SizeLike, option: str) -> Size:
    """Read 512, "512", "768x512" or (768, 512)."""
    check_length(value, option)
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[xX\u00d7]\s*([0-9]{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{option} {value!r} is not a size. Give pixels, as 512 or 768x512 (width x height).")
    size = Size(int(match[1]), int(match[2] or match[1]))
    for side in size:
        if not 8 <= side <= MAX_SIDE:
            raise InputError(f"{option} {size}: each side must be from 8 to {MAX_SIDE} pixels.")
        if side % 8:
            below = side // 8 * 8
            raise InputError(f"{option} {size}: {side} is not a multiple of 8. Use {below} or {below + 8}.")
    return size


class SizeRange(NamedTuple):
    """The smallest, tuned and largest size of one profile. An end that is None comes from the model's family."""

    min: Size | None
    opt: Size | None
    max: Size | None

    def __str__(self) -> str:
        return ":".join(str(size or "") for size in self)


def make_range(values: Sequence[SizeLike | None], options: Sequence[str]) -> SizeRange:
    """Parse the min, opt and max sizes, and check that they rise. ``options`` has their names, for error messages."""
    sizes: list[Size | None] = []
    for value, option in zip(values, options, strict=True):
        sizes.append(None if value is None else parse_size(value, option))
    stated = [(option, size) for option, size in zip(options, sizes, strict=True) if size]
    for (lower_option, lower), (upper_option, upper) in itertools.pairwise(stated):
        if lower.width > upper.width or lower.height > upper.height:
            raise InputError(
                f"{lower_option} {lower} is above {upper_option} {upper}. Sizes must rise from min to opt to max."
            )
    return SizeRange(*sizes)


def check_not_one_range(ranges: Sequence[Any]) -> None:
    """Refuse a list such as ``[256, 512, 768]``, which could be one range or several fixed sizes."""
    if len(ranges) in (2, 3) and all(isinstance(size, int) for size in ranges):
        sizes = list(map(str, ranges))
        raise InputError(
            f"ranges = {list(ranges)} could be one range, or {len(ranges)} fixed sizes.",
            f"For one range, write {json.dumps([':'.join(sizes)])}. For fixed sizes, write {json.dumps(sizes)}.",
        )


def parse_range(value: Any) -> SizeRange:
    """Read "512" (one size), "512:768" (min and max), "512:640:768", three sizes, or a table of min, opt and max."""
    if isinstance(value, Mapping) and value and value.keys() <= set(SizeRange._fields):
        values = [value.get(end) for end in SizeRange._fields]
    elif isinstance(value, tuple | list):
        values = list(value)
    else:
        values = [piece or None for piece in str(value).replace("..", ":").split(":")]
    if len(values) == 1:
        values = values * 3
    elif len(values) == 2:
        values = [values[0], None, values[1]]
    if len(values) != 3 or not any(values):
        raise InputError(f"--range {value!r} is not MIN:OPT:MAX, as in 512:640:768.")
    return make_range(values, ("--range min", "--range opt", "--range max"))
