"""Tell a plain LoRA's family from its header alone. A UI's folder may hold thousands, each with thousands of tensors.

LoRAs from one trainer mostly have the same keys, so the work on the keys is done once for all of them.
"""

import functools
import math
from collections import defaultdict
from pathlib import Path

from engine_builder.models.addons.lora_names import normalize_layer_name, split_role
from engine_builder.models.families.file_kinds import LORA, identify_tensors
from engine_builder.weights.files import read_outlines

_MAX_CACHED_KEY_SETS = 16
_PLAIN_ROLES = {"down", "up", "alpha", "dora_scale", "magnitude"}


def plain_lora_widths(path: Path) -> dict[str, int] | None:
    """Return the input width of each layer of a plain LoRA, or None for any other file, which must be indexed."""
    outlines = read_outlines(path)
    down_keys = _down_keys(tuple(outlines)) if outlines else None
    if not outlines or not down_keys:
        return None
    return {layer: math.prod(outlines[key].shape[1:]) for layer, key in down_keys.items()}


@functools.lru_cache(_MAX_CACHED_KEY_SETS)
def _down_keys(keys: tuple[str, ...]) -> dict[str, str] | None:
    """Return the key of each layer's down matrix, or None unless these are the keys of a whole, plain LoRA."""
    if identify_tensors(keys) is not LORA:
        return None
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        if layer_and_role := split_role(key):
            layer, role = layer_and_role
            layers[layer][role] = key
    if not all({"down", "up"} <= roles.keys() <= _PLAIN_ROLES for roles in layers.values()):
        return None
    return {normalize_layer_name(layer): roles["down"] for layer, roles in layers.items()}
