"""The VAEs of diffusers, small and at full size. The product names none of these."""

from typing import NamedTuple

import diffusers
import torch

from tests.support.other_pipelines import LTX2_VAE
from tests.support.transformers import VAE


class Vae(NamedTuple):
    class_name: str
    small: dict
    pixels: tuple
    """The shape of a small picture or clip, without the batch."""
    latents: tuple
    """The shape of the latents of a usual one, at full size."""
    full: dict = {}

    def make(self):
        torch.manual_seed(0)
        vae = getattr(diffusers, self.class_name)(**self.small).eval().requires_grad_(False)
        for weight in vae.parameters():  # Norms start as ones, which would hide mistakes.
            weight.add_(0.02 * torch.randn_like(weight))
        return vae


WAN = {"base_dim": 8, "z_dim": 8, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "temperal_downsample": [True, True]}
WAN |= {"scale_factor_spatial": 4}
WAN_22 = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
H3 = {"block_out_channels": (8,) * 6, "layers_per_block": 1, "norm_num_groups": 4, "decoder_num_layers": 2}
H3 |= {"decoder_num_attention_heads": 2, "decoder_attention_head_dim": 16}
VAES = {
    "Wan 2.1": Vae("AutoencoderKLWan", WAN, (3, 17, 24, 40), (16, 21, 60, 104)),
    "Wan 2.2": Vae(
        "AutoencoderKLWan",
        WAN | WAN_22 | {"scale_factor_spatial": 8},
        (3, 17, 32, 48),
        (48, 31, 44, 80),
        WAN_22 | {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "scale_factor_spatial": 16},
    ),
    "Qwen-Image": Vae(
        "AutoencoderKLQwenImage",
        {name: value for name, value in WAN.items() if name != "scale_factor_spatial"},
        (3, 1, 24, 40),
        (16, 1, 166, 166),
    ),
    "Qwen-Image 2.1": Vae("AutoencoderKLQwenImage21", WAN | {"decoder_base_dim": 8}, (4, 1, 24, 40), (64, 1, 64, 64)),
    "LTX-2": Vae("AutoencoderKLLTX2Video", LTX2_VAE, (3, 17, 128, 192), (128, 16, 16, 24)),
    "MiniMax H3": Vae("AutoencoderKLMiniMaxH3", H3, (3, 22, 48, 64), (24, 37, 48, 84)),
    "FLUX.2": Vae("AutoencoderKLFlux2", VAE, (3, 48, 64), (32, 128, 128)),
}
