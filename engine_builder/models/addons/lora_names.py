"""Read the many ways in which trainers name a LoRA's tensors, and work out the size of the layer that they are for."""

import functools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from engine_builder.models.networks.shapes import Shape

_ROLE_BY_ENDING = {
    r"[._]lora[._](linear_layer\.)?(down|A)((\.\w+)?\.weight)?": "down",
    r"[._]lora[._](linear_layer\.)?(up|B)((\.\w+)?\.weight)?": "up",
    r"\.lora_(up|B)(\.\w+)?\.bias": "up_bias",
    r"\.lora_mid\.weight": "mid",
    r"\.lora_magnitude_vector(\.\w+){0,2}|\.magnitude": "magnitude",
    r"[._]alpha": "alpha",
    r"\.w_norm": "diff",
    r"(?:(?<=norm)|(?<=norm_[qk])|(?<=norm_added_[qk]))\.(weight|scale)": "set_weight",
    r"\.b_norm": "diff_b",
    r"\.(?P<role>(hada|lokr)_[wt][12](_[ab])?|dora_scale|oft_blocks|rescale|diff|diff_b|set_weight)": "",
    r"\.(?P<role>[ab][12])\.weight": "",
}
"""The role of a tensor, by how its key ends. Where the role is empty, the pattern's own group names it."""
_ROLE_PATTERNS = [(re.compile(f"(?:{ending})$"), role) for ending, role in _ROLE_BY_ENDING.items()]
_XLABS_KEY = re.compile(r"processor\.(qkv|proj)_lora([12]?)\.(down|up)\.weight$")
_MAX_KEY_LENGTH = 400
_MAX_CACHED_NAMES = 32_768
"""LoRAs have thousands of keys, and mostly the same ones, so what is worked out from a key is kept."""
BIAS_ROLES = ("up_bias", "diff_b")


class LayerSize(NamedTuple):
    """The size of a layer's weight, seen as a matrix."""

    rows: int
    columns: int | None
    """None means that the LoRA's tensors do not tell."""


INVALID_SIZE = LayerSize(0, 0)
"""The size for tensors that do not fit each other. No layer has it."""


def split_role(key: str) -> tuple[str, str] | None:
    """Split a tensor's key into its layer and its role there, such as "down". Return None if it is no LoRA's key."""
    return _split_short_key(key) if len(key) <= _MAX_KEY_LENGTH else None


@functools.lru_cache(_MAX_CACHED_NAMES)
def _split_short_key(key: str) -> tuple[str, str] | None:
    match = _XLABS_KEY.search(key)
    if match:
        projection, stream, role = match.groups()
        return key[: match.start()] + _xlabs_layer(projection, stream), role
    for pattern, role in _ROLE_PATTERNS:
        match = pattern.search(key)
        if match:
            return key[: match.start()], role or match["role"]
    return None


def _xlabs_layer(projection: str, stream: str) -> str:
    """Name the FLUX layer that an XLabs key is for.

    Stream 1 is the image's and stream 2 is the text's. The key for a single block names no stream.
    """
    if stream == "1":
        return f"img_attn.{projection}"
    if stream == "2":
        return f"txt_attn.{projection}"
    return "linear1_qkv" if projection == "qkv" else "linear2"


@functools.lru_cache(_MAX_CACHED_NAMES)
def normalize_layer_name(layer: str) -> str:
    """Return the form in which layer names are compared.

    kohya writes underscores for dots, which cannot be undone, so every name is put in that form.
    """
    layer = layer.replace(".processor.", ".").replace(".", "_")
    layer = re.sub(r"to_out$", "to_out_0", layer)
    layer = re.sub(r"norm_scale$", "norm", layer)
    return re.sub(r"self_attn_to_([qkv]|out)(_0)?$", r"self_attn_\1_proj", layer)


def layer_size(shapes: Mapping[str, Shape]) -> LayerSize:
    """Work out the size of a layer from the shapes of a LoRA's tensors for it, by role.

    If a tensor is missing, this raises a ``KeyError`` that names its role.
    """
    if shapes.keys() - {"alpha"} == {"down", "up"}:  # The usual case is settled first, as it is met so often.
        return LayerSize(*_product_size(shapes["up"], shapes["down"]))
    for role in ("diff", "set_weight"):
        if role in shapes:
            return LayerSize(*_matrix_size(shapes[role]))
    if "oft_blocks" in shapes:
        return LayerSize(math.prod(shapes["oft_blocks"][-3:-1]), None)
    if shapes.keys() & {"a1", "a2", "b1", "b2"}:
        return _glora_size(shapes)
    if any(role.startswith("hada") for role in shapes):
        first = _factor_size(shapes, "hada", 1)
        second = _factor_size(shapes, "hada", 2)
        return LayerSize(*first) if first == second else INVALID_SIZE
    if any(role.startswith("lokr") for role in shapes):
        first_rows, first_columns = _factor_size(shapes, "lokr", 1)
        second_rows, second_columns = _factor_size(shapes, "lokr", 2)
        return LayerSize(first_rows * second_rows, first_columns * second_columns)
    up = shapes["up"]
    if "mid" in shapes:
        up = up[:2][::-1]  # With a Tucker core, the rank comes first.
    return LayerSize(*_product_size(up, shapes["down"], shapes.get("mid")))


def _glora_size(shapes: Mapping[str, Shape]) -> LayerSize:
    a1, a2, b1, b2 = shapes["a1"], shapes["a2"], shapes["b1"], shapes["b2"]
    if a1[0] < a1[1]:  # The first GLoRA files have each pair the other way round.
        a1, a2, b1, b2 = a2, a1, b2, b1
    a_rows, a_columns = _product_size(a1, a2)
    if not a_rows or a_rows != a_columns:  # This product maps the layer's inputs to themselves.
        return INVALID_SIZE
    return LayerSize(*_product_size(b1, b2))


def _factor_size(shapes: Mapping[str, Shape], prefix: str, number: int) -> tuple[int, int]:
    """Return the size of the first or second factor of a LoHa or a LoKr. A LoKr's may be stored whole."""
    name = f"{prefix}_w{number}"
    if prefix == "lokr" and shapes.get(name):
        return _matrix_size(shapes[name])
    return _product_size(shapes[f"{name}_a"], shapes[f"{name}_b"], shapes.get(f"{prefix}_t{number}"))


def _matrix_size(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _product_size(up: Shape, down: Shape, core: Shape | None = None) -> tuple[int, int]:
    """Return the size of ``up @ down``, through a Tucker core if there is one, or zeros if they do not multiply."""
    if core:
        return up[1], math.prod(down[1:]) * math.prod(core[2:])
    if len(up) < 2 or len(down) < 2:
        return 0, 0
    rank = down[0]
    if rank <= 0 or math.prod(up[1:]) != rank:
        return 0, 0
    return up[0], math.prod(down[1:])
