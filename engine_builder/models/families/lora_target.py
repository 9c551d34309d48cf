"""The weights that one entry of a LoRA changes."""

from typing import NamedTuple

_DENOISER_PREFIXES = (
    "transformer_",
    "lora_transformer_",
    "lora_unet_",
    "diffusion_model_",
    "lycoris_",
    "base_model_model_",
    "unet_",
    "transformer_base_model_model_",
    "",
)


class LoraTarget(NamedTuple):
    """One layer as a LoRA sees it: these weights of a part, joined along their first axis."""

    part: str
    names: tuple[str, ...]
    halves_swapped: bool = False
    """Whether the LoRA has the layer's two halves in the other order."""


def denoiser_spellings(layer: str) -> list[str]:
    """Return the names that trainers give to a transformer's layer, with underscores for dots."""
    return [prefix + layer.replace(".", "_") for prefix in _DENOISER_PREFIXES]
