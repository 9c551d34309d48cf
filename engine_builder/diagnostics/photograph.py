"""Inputs for a VAE that come from a real photograph. Noise does not reach the large activations that pictures do."""

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image, ImageOps

from engine_builder.models.families.family import Checkpoint
from engine_builder.runtime.reference import torch_part


def photograph(width: int, height: int) -> torch.Tensor:
    """Return the portrait that matplotlib ships, cropped to this size, as a batch of one with values from -1 to 1."""
    with Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))) as image:
        pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (width, height)), np.float32)
    return torch.from_numpy(pixels / 127.5 - 1).permute(2, 0, 1)[None]


def vae_inputs(
    checkpoint: Checkpoint, part: str, width: int, height: int, device: torch.device
) -> dict[str, torch.Tensor]:
    """Return the photograph for the encoder. For the decoder, return what the encoder makes of it in torch.

    The checkpoint must have the encoder's weights.
    """
    image = photograph(width, height).to(device)
    if part == "vae_encoder":
        return {"image": image}
    encode = torch_part(checkpoint.networks["vae_encoder"], checkpoint.weights["vae_encoder"], "fp32", device)
    mean, _log_variance = encode(image=image).chunk(2, dim=1)
    return {"latent": mean}
