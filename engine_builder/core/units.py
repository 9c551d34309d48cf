"""Quantities as people read and type them."""

import re

from engine_builder.core.errors import InputError


def format_bytes(count: float) -> str:
    """Decimal units, as disks and downloads are quoted."""
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"


_BYTES = {"b": 1} | {
    f"{prefix}{end}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for end, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "day": 86400, "days": 86400, "w": 604800}


def parse_bytes(text: str, option: str) -> int:
    return int(_quantity(text, _BYTES, f"{option} {text!r} is not a size. Write it as 50GB, 500MB or 1.5GiB."))


def parse_seconds(text: str, option: str) -> float:
    return _quantity(text, _SECONDS, f"{option} {text!r} is not an age. Write it as 30d, 12h or 45min.")


def _quantity(text: str, units: dict[str, int], complaint: str) -> float:
    """A number with no unit is refused, unless it is 0: someone who types 50 does not mean 50 bytes."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *([a-z]*)", text.strip().lower())
    if match and float(match[1]) == 0 and not match[2]:
        return 0
    if not match or match[2] not in units:
        raise InputError(complaint)
    return float(match[1]) * units[match[2]]
