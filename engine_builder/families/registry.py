"""Every family, found by looking in this package: each folder lists its own as ``MEMBERS``."""

import functools
import importlib
import operator
import pkgutil
from typing import TYPE_CHECKING

from engine_builder import families
from engine_builder.core.errors import InputError
from engine_builder.families.family import Family
from engine_builder.networks.network import Network
from engine_builder.networks.tiny_vae import TINY

FAMILIES: dict[str, Family] = {
    family.alias: family
    for module in pkgutil.iter_modules(families.__path__)
    if module.ispkg
    for family in importlib.import_module(f"{families.__name__}.{module.name}").MEMBERS
}
PARTS = tuple(dict.fromkeys(part for family in FAMILIES.values() for part in family.PARTS))
if TYPE_CHECKING:
    AnyNetwork = Network
else:  # what msgspec needs to read one back
    _KINDS = {kind for each in FAMILIES.values() for kind in each.PARTS.values()} | set(TINY.values())
    AnyNetwork = functools.reduce(operator.or_, _KINDS)


def unsupported(subject: str) -> InputError:
    titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
    return InputError(f"{subject} not supported. trt-build takes {titles}.")
