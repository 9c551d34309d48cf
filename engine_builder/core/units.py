"""Format and parse sizes and ages, as people read and type them."""

import re

from engine_builder.core.errors import InputError

_BYTES_PER_UNIT = {
    "b": 1,
    "k": 1000,
    "kb": 1000,
    "kib": 1024,
    "m": 1000**2,
    "mb": 1000**2,
    "mib": 1024**2,
    "g": 1000**3,
    "gb": 1000**3,
    "gib": 1024**3,
    "t": 1000**4,
    "tb": 1000**4,
    "tib": 1024**4,
}
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "d": 86400, "day": 86400, "days": 86400, "w": 604800}


def format_bytes(count: float) -> str:
    """Format a size in decimal units, as disks and downloads are quoted."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB"


def parse_bytes(text: str, option: str) -> int:
    error_message = f"{option} {text!r} is not a size. Write it as 50GB, 500MB or 1.5GiB."
    return int(_parse_quantity(text, _BYTES_PER_UNIT, error_message))


def parse_seconds(text: str, option: str) -> float:
    error_message = f"{option} {text!r} is not an age. Write it as 30d, 12h or 45min."
    return _parse_quantity(text, _SECONDS_PER_UNIT, error_message)


def _parse_quantity(text: str, units: dict[str, int], error_message: str) -> float:
    """Parse a number and its unit. Only 0 may have no unit, since someone who types 50 does not mean 50 bytes."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", text.strip().lower())
    if not match:
        raise InputError(error_message)
    number, unit = float(match[1]), match[2]
    if number == 0 and not unit:
        return 0
    if unit not in units:
        raise InputError(error_message)
    return number * units[unit]


def describe_times(
    plan_ms: float | None, torch_ms: float | None, predicted_plan_ms: float, predicted_torch_ms: float, card: str
) -> str:
    """Set the measured times of a block's call, if there are any, beside the predicted ones."""
    predicted = (
        f"predicted for the {card}: {predicted_plan_ms:.3g} ms on the plan, {predicted_torch_ms:.3g} ms in torch"
    )
    if plan_ms is None or torch_ms is None:
        return predicted
    return f"{plan_ms:.3g} ms on the plan, {torch_ms:.3g} ms in torch ({predicted})"
