"""Stable Diffusion's VAE as ComfyUI has it."""

from typing import Any


class StableDiffusionInComfy:
    pixels_per_latent = 8

    def autoencoder_config(self, module: Any) -> dict[str, Any] | None:
        if type(module).__name__ != "AutoencoderKL" or getattr(module, "bn", None) is not None:
            return None
        return {"norm_num_groups": module.decoder.norm_out.num_groups}
