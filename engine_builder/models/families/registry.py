"""Every family, by its alias."""

import functools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING

from engine_builder.core.errors import UnsupportedModelError
from engine_builder.models.families import stable_diffusion, transformer
from engine_builder.models.families.family import Family
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.tiny_vae import TINY_HALVES

FAMILIES: dict[str, Family] = {family.alias: family for family in (*stable_diffusion.MEMBERS, *transformer.MEMBERS)}
PARTS = tuple(dict.fromkeys(part for family in FAMILIES.values() for part in family.PARTS))

MIN_TOKENS = min(family.prompt_axis.shortest for family in FAMILIES.values())
MAX_TOKENS = max(family.prompt_axis.longest for family in FAMILIES.values())
"""No family takes a value of ``--tokens`` outside these two. Each has its own rule for the values between."""

if TYPE_CHECKING:
    AnyNetwork = Network
else:  # msgspec needs the union of all the classes to read a network back from a manifest.
    _CLASSES = {network_class for family in FAMILIES.values() for network_class in family.PARTS.values()}
    AnyNetwork = functools.reduce(operator.or_, _CLASSES | {*TINY_HALVES.values(), Block})


def family_with_widths(input_widths: Mapping[str, int]) -> Family | None:
    """Return the family whose published denoiser has these input widths. Layers are named as in a LoRA."""
    return next((family for family in FAMILIES.values() if family.detector().claims_lora(input_widths)), None)


def unsupported(subject: str) -> UnsupportedModelError:
    """Make the error for a model of no known family. ``subject`` is the start of a sentence, such as "X is"."""
    titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
    return UnsupportedModelError(
        f"{subject} not supported. trt-build has whole plans for {titles}.",
        "Any other transformer needs its diffusers folder or Hub id, and gets block plans.",
    )
