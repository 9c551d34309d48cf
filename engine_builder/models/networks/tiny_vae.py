"""Tiny autoencoders (TAESD and its kin). They work on latents as the denoiser has them, so their scale is 1."""

from collections.abc import Mapping
from typing import Any, ClassVar

from engine_builder.models.networks.layers import Shapes, conv
from engine_builder.models.networks.network import network_from_config
from engine_builder.models.networks.vae import Vae, VaeDecoder, VaeEncoder

TINY_VAE_CLASS = "AutoencoderTiny"
_LOG_VARIANCE_LIMIT = 30
"""diffusers lets a log variance go no further below zero than this."""
_WIDTH = 64
_FIXED_SETTINGS = {
    "encoder_block_out_channels": [_WIDTH] * 4,
    "decoder_block_out_channels": [_WIDTH] * 4,
    "num_encoder_blocks": [1, 3, 3, 3],
    "num_decoder_blocks": [3, 3, 3, 1],
    "act_fn": "relu",
    "upsample_fn": "nearest",
    "upsampling_scaling_factor": 2,
    "in_channels": 3,
    "out_channels": 3,
}


class TinyVae(Vae, frozen=True):
    """One half of a tiny autoencoder, which is a plain sequence of layers."""

    HALF: ClassVar[str]
    """It is ``encoder`` or ``decoder``."""
    LAYERS: ClassVar[tuple[str, ...]]
    """The type of each layer, in order.

    A ``block`` is three convolutions, a ``plain_conv`` has no bias, and ``relu`` and ``upsample`` have no weights.
    """

    @property
    def class_name(self) -> str:
        return TINY_VAE_CLASS

    def config(self) -> dict[str, Any]:
        return _FIXED_SETTINGS | {"_class_name": TINY_VAE_CLASS, "latent_channels": self.latent_channels}

    def head_sizes(self) -> set[int]:
        return set()

    def weights(self) -> Shapes:
        if self.HALF == "encoder":
            in_channels, out_channels = 3, int(self.latent_channels)
        else:
            in_channels, out_channels = self.latent_channels, 3
        shapes: Shapes = {}
        for index, layer in enumerate(self.LAYERS):
            name = f"{self.HALF}.layers.{index}"
            if layer == "conv_in":
                shapes |= conv(name, in_channels, _WIDTH)
            elif layer == "conv_out":
                shapes |= conv(name, _WIDTH, out_channels)
            elif layer == "plain_conv":
                shapes[f"{name}.weight"] = (_WIDTH, _WIDTH, 3, 3)
            elif layer == "block":
                for position in (0, 2, 4):
                    shapes |= conv(f"{name}.conv.{position}", _WIDTH, _WIDTH)
        return shapes

    def module(self) -> Any:
        import torch
        from diffusers import AutoencoderTiny

        autoencoder = AutoencoderTiny(latent_channels=self.latent_channels)
        return torch.nn.ModuleDict({self.HALF: getattr(autoencoder, self.HALF)})


class TinyDecoder(TinyVae, frozen=True, tag="tiny_decoder"):
    HALF = "decoder"
    LAYERS = ("conv_in", "relu", *("block", "block", "block", "upsample", "plain_conv") * 3, "block", "conv_out")
    inputs = VaeDecoder.inputs
    outputs = VaeDecoder.outputs

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (module.decoder(inputs["latent"]),)


class TinyEncoder(TinyVae, frozen=True, tag="tiny_encoder"):
    HALF = "encoder"
    LAYERS = ("conv_in", "block", *("plain_conv", "block", "block", "block") * 3, "conv_out")
    inputs = VaeEncoder.inputs
    outputs = VaeEncoder.outputs
    example = VaeEncoder.example

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return moments as a full encoder does. This one has no variance, so it gives the smallest possible."""
        import torch

        mean = module.encoder(inputs["image"])
        log_variance = mean * 0 - _LOG_VARIANCE_LIMIT
        return (torch.cat([mean, log_variance], dim=1),)


TINY_HALVES: dict[type[Vae], type[TinyVae]] = {VaeDecoder: TinyDecoder, VaeEncoder: TinyEncoder}
"""It maps each half of a full autoencoder to its tiny counterpart."""


def vae_from_config(half: type[Vae], config: Mapping[str, Any], channels: int = 4) -> Vae:
    """Return this half of the autoencoder that the config describes, whether that is tiny or not.

    ``channels`` is the number of latent channels that the model needs. No tiny autoencoder is supported for FLUX.2's.
    """
    if config.get("_class_name") != TINY_VAE_CLASS or channels == 32:
        return half.from_config(config, channels)
    settings = {name: list(value) if isinstance(value, tuple) else value for name, value in config.items()}
    # The first call only refuses unsupported settings. A tiny autoencoder has no field but its channels to take.
    network_from_config(
        TINY_HALVES[half], {"latent_channels": 4} | settings, _FIXED_SETTINGS | {"latent_channels": channels}
    )
    return network_from_config(TINY_HALVES[half], {"latent_channels": channels}, {})
