"""The peak speeds of the GPUs for which times are predicted.

A card's peaks follow from its multiprocessors, its boost clock, and what one such multiprocessor does in a cycle.
"""

import re
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.plans.target import Gpu, Target, detect_gpus

_GEFORCE_AMPERE = {"fp32": 256, "bf16": 512, "fp16 sums": 1024, "int8": 2048}
_GEFORCE_ADA = _GEFORCE_AMPERE | {"fp8": 1024}
_GEFORCE_BLACKWELL = _GEFORCE_ADA | {"nvfp4": 4096}
_FULL_RATE_ADA = {"fp32": 512, "bf16": 1024, "int8": 2048, "fp8": 2048}
_A100 = {"fp32": 1024, "bf16": 2048, "int8": 4096}
_H100 = {"fp32": 2048, "bf16": 4096, "int8": 8192, "fp8": 8192}


class Card(msgspec.Struct, frozen=True):
    name: str
    capability: str
    multiprocessors: int
    megahertz: int
    bandwidth: float
    """In gigabytes a second."""
    operations: Mapping[str, int]
    """The dense operations of one multiprocessor in a cycle, by the factors' type. Sums are in 32 bits unless named."""
    int8_attention: float = 2.1
    """How much faster INT8 attention is than 16-bit attention, according to SageAttention's papers."""

    def peak(self, arithmetic: str) -> float:
        """Return the operations in a second. A type that has no rate of its own runs at that of 16 bits."""
        return self.operations.get(arithmetic, self.operations["bf16"]) * self.multiprocessors * self.megahertz * 1e6

    @property
    def gains_from_fp16_sums(self) -> bool:
        return "fp16 sums" in self.operations


CARDS = {
    card.name: card
    for card in (
        Card("rtx3060", "sm86", 28, 1777, 360, _GEFORCE_AMPERE),
        Card("rtx3060ti", "sm86", 38, 1665, 448, _GEFORCE_AMPERE),
        Card("rtx3070", "sm86", 46, 1725, 448, _GEFORCE_AMPERE),
        Card("rtx3070ti", "sm86", 48, 1770, 608, _GEFORCE_AMPERE),
        Card("rtx3080", "sm86", 68, 1710, 760, _GEFORCE_AMPERE),
        Card("rtx3080ti", "sm86", 80, 1665, 912, _GEFORCE_AMPERE),
        Card("rtx3090", "sm86", 82, 1695, 936, _GEFORCE_AMPERE),
        Card("rtx3090ti", "sm86", 84, 1860, 1008, _GEFORCE_AMPERE),
        Card("rtx4060", "sm89", 24, 2460, 272, _GEFORCE_ADA, 3),
        Card("rtx4060ti", "sm89", 34, 2535, 288, _GEFORCE_ADA, 3),
        Card("rtx4070", "sm89", 46, 2475, 504, _GEFORCE_ADA, 3),
        Card("rtx4070super", "sm89", 56, 2475, 504, _GEFORCE_ADA, 3),
        Card("rtx4070ti", "sm89", 60, 2610, 504, _GEFORCE_ADA, 3),
        Card("rtx4070tisuper", "sm89", 66, 2610, 672, _GEFORCE_ADA, 3),
        Card("rtx4080", "sm89", 76, 2505, 717, _GEFORCE_ADA, 3),
        Card("rtx4080super", "sm89", 80, 2550, 736, _GEFORCE_ADA, 3),
        Card("rtx4090", "sm89", 128, 2520, 1008, _GEFORCE_ADA, 3),
        Card("rtx5060", "sm120", 30, 2497, 448, _GEFORCE_BLACKWELL, 3),
        Card("rtx5060ti", "sm120", 36, 2572, 448, _GEFORCE_BLACKWELL, 3),
        Card("rtx5070", "sm120", 48, 2512, 672, _GEFORCE_BLACKWELL, 3),
        Card("rtx5070ti", "sm120", 70, 2452, 896, _GEFORCE_BLACKWELL, 3),
        Card("rtx5080", "sm120", 84, 2617, 960, _GEFORCE_BLACKWELL, 3),
        Card("rtx5090", "sm120", 170, 2407, 1792, _GEFORCE_BLACKWELL, 3),
        Card("l40s", "sm89", 142, 2520, 864, _FULL_RATE_ADA),
        Card("a100", "sm80", 108, 1410, 2039, _A100),
        Card("h100", "sm90", 132, 1830, 3350, _H100),
    )
}
"""The A100 and the H100 are the SXM models with 80 GB."""
_TYPICAL = {"sm75": "rtx3060", "sm80": "a100", "sm86": "rtx3090", "sm89": "rtx4090", "sm120": "rtx5090"}
"""The card that stands for each compute capability."""


def _short_name(name: str) -> str:
    return re.sub(r"nvidia|geforce|[\W_]", "", name.lower())


def card_named(name: str) -> Card:
    if _short_name(name) not in CARDS:
        raise InputError(f"--card {name!r} is not known. Choose from {', '.join(CARDS)}.")
    return CARDS[_short_name(name)]


def typical_card(capability: str) -> Card:
    return CARDS[_TYPICAL.get(capability, "rtx5090" if capability == "sm121" else "h100")]


def card_of(gpu: Gpu) -> Card:
    """Return a GPU's card. One that is not listed, such as a laptop's, is scaled from a card of its kind."""
    if card := CARDS.get(_short_name(gpu.name)):
        return card
    card = typical_card(gpu.capability)
    operations = dict(card.operations)
    if "GeForce" not in gpu.name and card.gains_from_fp16_sums:  # Only GeForce cards sum floats at half the rate.
        operations = {name: rate * (2 if name in ("fp32", "bf16", "fp8") else 1) for name, rate in operations.items()}
        del operations["fp16 sums"]
    bandwidth = card.bandwidth * gpu.multiprocessors / card.multiprocessors
    scaled = replace(card, multiprocessors=gpu.multiprocessors, bandwidth=bandwidth, operations=operations)
    return replace(scaled, name=_short_name(gpu.name), capability=gpu.capability)


def cards_served_by(target: Target, device: int) -> list[Card]:
    """Return a card of each kind that the target's plans may run on."""
    return [card_for(target, device)] if target.gpu else list(map(typical_card, target.capabilities))


def card_for(target: Target, device: int = 0) -> Card:
    """Return this machine's card if the target serves it, and otherwise a card that is typical of the target."""
    gpus = detect_gpus().devices
    if device < len(gpus) and gpus[device].capability in target.capabilities:
        return card_of(gpus[device])
    return typical_card("sm89" if "sm89" in target.capabilities else target.capabilities[-1])
