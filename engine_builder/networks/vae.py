"""The two halves of the autoencoder. Each takes one image a call, which bounds its memory."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.networks.network import Count, Depth, Network, Shapes, Tensor, attention, conv, norm, resnet

BLOCK_TYPES = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
_FIXED = {
    "_class_name": "AutoencoderKL",
    "act_fn": "silu",
    "in_channels": 3,
    "out_channels": 3,
    "latent_channels": 4,
    **BLOCK_TYPES,
    "use_quant_conv": True,
    "use_post_quant_conv": True,
    "mid_block_add_attention": True,
}
_IMAGE = ("batch", 3, "height", "width")


class Vae(Network, frozen=True):
    KEY_FIELDS = ("block_out_channels", "layers_per_block", "norm_num_groups")
    COMPONENT = "vae"
    ROWS_PER_IMAGE = 0

    block_out_channels: tuple[Count, Count, Count, Count] = (128, 256, 512, 512)
    layers_per_block: Depth = 1
    norm_num_groups: Count = 32

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        vae = cls._convert(config, _FIXED)
        if any(width % vae.norm_num_groups for width in vae.block_out_channels):
            raise InputError(f"block_out_channels do not divide into {vae.norm_num_groups} groups")
        return vae

    def module(self) -> Any:
        from diffusers.models.autoencoders.autoencoder_kl import AutoencoderKL

        module = AutoencoderKL(**msgspec.structs.asdict(self), **BLOCK_TYPES)
        for name in dict(module.named_children()).keys() - {weight.partition(".")[0] for weight in self.weights()}:
            delattr(module, name)  # the other half
        return module

    def head_sizes(self) -> set[int]:
        return {self.block_out_channels[-1]}

    def _half(self, name: str, way: str, widths: tuple[int, ...], layers: int, ends: tuple[int, int]) -> Shapes:
        deepest = self.block_out_channels[-1]
        previous = widths[0]
        shapes = conv(f"{name}.conv_in", ends[0], previous)
        for level, width in enumerate(widths):
            for index in range(layers):
                shapes |= resnet(f"{name}.{way}_blocks.{level}.resnets.{index}", previous, width)
                previous = width
            if level < len(widths) - 1:
                shapes |= conv(f"{name}.{way}_blocks.{level}.{way}samplers.0.conv", width, width)
        for index in range(2):
            shapes |= resnet(f"{name}.mid_block.resnets.{index}", deepest, deepest)
        middle = f"{name}.mid_block.attentions.0"
        shapes |= attention(middle, deepest, deepest, bias=True) | norm(f"{middle}.group_norm", deepest)
        return shapes | norm(f"{name}.conv_norm_out", previous) | conv(f"{name}.conv_out", previous, ends[1])


class VaeDecoder(Vae, frozen=True, tag="vae_decoder"):
    def weights(self) -> Shapes:
        decoder = self._half("decoder", "up", self.block_out_channels[::-1], self.layers_per_block + 1, (4, 3))
        return conv("post_quant_conv", 4, 4, 1) | decoder

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("latent", precision, ("batch", 4, "height/8", "width/8")),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("image", precision, _IMAGE),)

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (module.decoder(module.post_quant_conv(inputs["latent"])),)


class VaeEncoder(Vae, frozen=True, tag="vae_encoder"):
    def weights(self) -> Shapes:
        return self._half("encoder", "down", self.block_out_channels, self.layers_per_block, (3, 8)) | conv(
            "quant_conv", 8, 8, 1
        )

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("image", precision, _IMAGE),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("moments", precision, ("batch", 8, "height/8", "width/8")),)

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        return (module.quant_conv(module.encoder(inputs["image"])),)

    def example(self, name: str, noise: Any) -> Any:
        return noise.tanh()
