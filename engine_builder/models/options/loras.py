"""Read a LoRA's path and strengths."""

import math
import re
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.models.families.identity import Lora
from engine_builder.models.options.values import parse_path

_MAX_STRENGTHS = 2


def parse_lora(value: Any) -> Lora:
    """Read a path, "path:0.8", "path:0.8:0.5" or a tuple of the same. The second strength is for text encoders.

    A colon that no number follows, as in C:, is part of the path.
    """
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        path, *strengths = value
    else:
        path, strengths = _split_strengths(parse_path(value, "--lora"))
    numbers = [_parse_strength(path, strength) for strength in strengths] or [1.0]
    return Lora(parse_path(path, "--lora"), numbers[0], numbers[-1])


def _split_strengths(text: str) -> tuple[str, list[str]]:
    """Split "path:0.8:0.5" into the path and its strengths, which are not checked yet."""
    path = text
    strengths: list[str] = []
    for _ in range(_MAX_STRENGTHS):
        before, _, after = path.rpartition(":")
        looks_like_number = re.fullmatch(r"[-+]?[0-9.,]+", after.strip())
        if before and (looks_like_number or before.endswith(".safetensors")):
            path = before
            strengths.insert(0, after)
    return path, strengths


def _parse_strength(path: object, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not -100 <= number <= 100:
        raise InputError(f"--lora {path}: the strength must be a number from -100 to 100, such as 0.8, not {value!r}.")
    return number
