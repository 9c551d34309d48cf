"""A transformer family's VAE as ComfyUI has it. Its denoiser runs on block plans there, which need no description."""

from typing import Any

from engine_builder.models.networks.mmdit import PATCH_PIXELS, MMDiT


class TransformerInComfy:
    def __init__(self, published: MMDiT) -> None:
        self.pixels_per_latent = published.PIXELS_PER_LATENT

    def autoencoder_config(self, module: Any) -> dict[str, Any] | None:
        """FLUX.2's VAE gives latents that are patches already, and is known by its batch norm."""
        gives_patches = getattr(module, "bn", None) is not None
        if gives_patches != (self.pixels_per_latent == PATCH_PIXELS):
            return None
        expected = ["AutoencoderKL" if gives_patches else "AutoencodingEngine", "Encoder", "Decoder"]
        layers = (module, getattr(module, "encoder", None), getattr(module, "decoder", None))
        if [type(layer).__name__ for layer in layers] != expected:
            return None
        return {"norm_num_groups": module.decoder.norm_out.num_groups}
