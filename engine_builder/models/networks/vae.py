"""The two halves of the autoencoder. Each takes one image a call, which bounds its memory."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.models.networks.axes import Axis, image_axes
from engine_builder.models.networks.layers import Shapes, attention, conv, norm, resnet
from engine_builder.models.networks.network import Count, Depth, Network, network_from_config
from engine_builder.models.networks.shapes import Tensor

BLOCK_TYPES = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
_FIXED_SETTINGS = {
    "_class_name": "AutoencoderKL",
    "act_fn": "silu",
    "in_channels": 3,
    "out_channels": 3,
    **BLOCK_TYPES,
    "mid_block_add_attention": True,
}
_FLUX2_NORM_EPS = 1e-4
_FLUX2_PATCH_CHANNELS = 128
_FIXED_BY_CHANNELS: dict[int, dict[str, Any]] = {
    4: {"use_quant_conv": True, "use_post_quant_conv": True},
    16: {"use_quant_conv": False, "use_post_quant_conv": False},
    32: {
        "use_quant_conv": True,
        "use_post_quant_conv": True,
        "_class_name": "AutoencoderKLFlux2",
        "batch_norm_eps": _FLUX2_NORM_EPS,
        "patch_size": [2, 2],
    },
}
"""These settings follow from the latent channels: 4 for Stable Diffusion, 16 for FLUX.1 and SD3, and 32 for FLUX.2."""
_IMAGE_DIMS = ("batch", 3, "height", "width")


class Vae(Network, frozen=True):
    """One half of an ``AutoencoderKL``. Both halves have the same fields, but a decoder may have widths of its own."""

    KEY_FIELDS = ("block_out_channels", "layers_per_block", "norm_num_groups")
    COMPONENT = "vae"
    ROWS_PER_IMAGE = 0

    block_out_channels: tuple[Count, Count, Count, Count] = (128, 256, 512, 512)
    layers_per_block: Depth = 1
    norm_num_groups: Count = 32
    latent_channels: Literal[4, 16, 32] = 4

    @classmethod
    def from_config(cls, config: Mapping[str, Any], channels: int = 4) -> Self:
        """Read a diffusers config. ``channels`` is the number of latent channels that the model needs."""
        fixed = {"latent_channels": channels} | _FIXED_SETTINGS | _FIXED_BY_CHANNELS[channels]
        # The config of a module in memory may have tuples where JSON has lists.
        settings = {name: list(value) if isinstance(value, tuple) else value for name, value in config.items()}
        if issubclass(cls, VaeDecoder) and settings.get("decoder_block_out_channels"):
            settings["block_out_channels"] = settings["decoder_block_out_channels"]
        vae = network_from_config(cls, {"latent_channels": channels, **settings}, fixed)
        if any(width % vae.norm_num_groups for width in vae.block_out_channels):
            raise InputError(f"block_out_channels do not divide into {vae.norm_num_groups} groups")
        return vae

    @property
    def patched(self) -> bool:
        """Whether its latents are 2x2 patches, normalized by statistics among its weights, as FLUX.2's are.

        The plans do both the patching and the normalizing.
        """
        return self.latent_channels == 32

    @property
    def class_name(self) -> str:
        return "AutoencoderKLFlux2" if self.patched else "AutoencoderKL"

    def config(self) -> dict[str, Any]:
        return super().config() | BLOCK_TYPES | _FIXED_BY_CHANNELS[self.latent_channels]

    @property
    def pixels_per_latent(self) -> int:
        """The side of the square of pixels that one latent stands for."""
        return 16 if self.patched else 8

    @property
    def axes(self) -> tuple[Axis, ...]:
        return image_axes(self.pixels_per_latent)

    @property
    def _has_quant_convs(self) -> bool:
        return bool(_FIXED_BY_CHANNELS[self.latent_channels]["use_quant_conv"])

    def _latent_tensor(self, name: str, precision: str, values_per_channel: int = 1) -> Tensor:
        channels = _FLUX2_PATCH_CHANNELS if self.patched else self.latent_channels
        scale = self.pixels_per_latent
        return Tensor(name, precision, ("batch", values_per_channel * channels, f"height/{scale}", f"width/{scale}"))

    def _latent_side_weights(self, quant_conv: str, channels: int) -> Shapes:
        """Return the weights between this half and the latents: a 1x1 convolution and FLUX.2's statistics, if any."""
        shapes: Shapes = {}
        if self._has_quant_convs:
            shapes |= conv(quant_conv, channels, channels, kernel=1)
        if self.patched:
            shapes["bn.running_mean"] = (_FLUX2_PATCH_CHANNELS,)
            shapes["bn.running_var"] = (_FLUX2_PATCH_CHANNELS,)
        return shapes

    def _latent_mean_and_std(self, module: Any) -> tuple[Any, Any]:
        mean = module.bn.running_mean[:, None, None]
        std = (module.bn.running_var + _FLUX2_NORM_EPS).sqrt()[:, None, None]
        return mean, std

    def module(self) -> Any:
        import torch
        from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL

        module = AutoencoderKL(
            **msgspec.structs.asdict(self),
            **BLOCK_TYPES,
            use_quant_conv=self._has_quant_convs,
            use_post_quant_conv=self._has_quant_convs,
        )
        statistics = {name: torch.empty(_FLUX2_PATCH_CHANNELS) for name in ("running_mean", "running_var")}
        module.bn = torch.nn.ParameterDict(statistics)
        # Drop the other half, and whatever else this half has no weights for.
        used_children = {name.partition(".")[0] for name in self.weights()}
        for name in dict(module.named_children()).keys() - used_children:
            delattr(module, name)
        return module

    def head_sizes(self) -> set[int]:
        return {self.block_out_channels[-1]}

    def _half_weights(
        self, name: str, direction: str, widths: tuple[int, ...], layers: int, in_channels: int, out_channels: int
    ) -> Shapes:
        """Return the weights of the encoder, whose direction is ``down``, or of the decoder, whose is ``up``."""
        channels = widths[0]
        shapes = conv(f"{name}.conv_in", in_channels, channels)
        for level, width in enumerate(widths):
            block = f"{name}.{direction}_blocks.{level}"
            for index in range(layers):
                shapes |= resnet(f"{block}.resnets.{index}", channels, width)
                channels = width
            if level < len(widths) - 1:
                shapes |= conv(f"{block}.{direction}samplers.0.conv", width, width)
        middle_width = self.block_out_channels[-1]
        for index in range(2):
            shapes |= resnet(f"{name}.mid_block.resnets.{index}", middle_width, middle_width)
        shapes |= attention(f"{name}.mid_block.attentions.0", middle_width, middle_width, bias=True)
        shapes |= norm(f"{name}.mid_block.attentions.0.group_norm", middle_width)
        return shapes | norm(f"{name}.conv_norm_out", channels) | conv(f"{name}.conv_out", channels, out_channels)


class VaeDecoder(Vae, frozen=True, tag="vae_decoder"):
    """It turns latents into an image."""

    def weights(self) -> Shapes:
        widths = self.block_out_channels[::-1]
        layers = self.layers_per_block + 1
        decoder = self._half_weights("decoder", "up", widths, layers, in_channels=self.latent_channels, out_channels=3)
        return self._latent_side_weights("post_quant_conv", self.latent_channels) | decoder

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (self._latent_tensor("latent", precision),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("image", precision, _IMAGE_DIMS),)

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        latent = inputs["latent"]
        if self.patched:
            mean, std = self._latent_mean_and_std(module)
            patches = (latent * std + mean).unflatten(1, (-1, 2, 2))
            latent = patches.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)
        if module.post_quant_conv:
            latent = module.post_quant_conv(latent)
        return (module.decoder(latent),)


class VaeEncoder(Vae, frozen=True, tag="vae_encoder"):
    """It turns an image into moments: the mean of the latents, followed on the channel axis by their log variance."""

    def weights(self) -> Shapes:
        moment_channels = 2 * self.latent_channels
        widths = self.block_out_channels
        layers = self.layers_per_block
        encoder = self._half_weights("encoder", "down", widths, layers, in_channels=3, out_channels=moment_channels)
        return encoder | self._latent_side_weights("quant_conv", moment_channels)

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("image", precision, _IMAGE_DIMS),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (self._latent_tensor("moments", precision, values_per_channel=2),)

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        import torch

        moments = module.encoder(inputs["image"])
        if module.quant_conv:
            moments = module.quant_conv(moments)
        if not self.patched:
            return (moments,)
        mean, std = self._latent_mean_and_std(module)
        patches = torch.pixel_unshuffle(moments, 2)
        normalized_mean = (patches[:, :_FLUX2_PATCH_CHANNELS] - mean) / std
        normalized_log_variance = patches[:, _FLUX2_PATCH_CHANNELS:] - 2 * std.log()
        return (torch.cat([normalized_mean, normalized_log_variance], dim=1),)

    def example(self, name: str, noise: Any) -> Any:
        return noise.tanh()
