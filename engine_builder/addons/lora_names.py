"""The many ways in which trainers name a LoRA's tensors."""

import re

UNSUPPORTED = {
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "dora_scale": "DoRA",
    "lora_magnitude_vector": "DoRA",
    "oft_": "OFT",
    "lora_mid": "Tucker-decomposed LoCon",
    ".diff": "full-difference LyCORIS",
}
_ROLE = re.compile(r"(.+?)[._](?:lora[._](?:linear_layer\.)?(down|up|A|B)(?:\.\w+)?\.weight|(alpha))")


def split_role(key: str) -> tuple[str, str] | None:
    """A tensor's layer, and whether it is the ``down`` matrix, the ``up`` matrix or ``alpha``."""
    match = _ROLE.fullmatch(key) if len(key) < 400 else None
    return match and (match[1], match[3] or {"A": "down", "B": "up"}.get(match[2], match[2]))


def flatten(layer: str) -> str:
    """kohya writes underscores for dots, which cannot be undone. So all names are compared in that form."""
    layer = re.sub(r"to_out$", "to_out_0", layer.replace(".processor.", ".").replace(".", "_"))
    return re.sub(r"self_attn_to_([qkv]|out)(_0)?$", r"self_attn_\1_proj", layer)
