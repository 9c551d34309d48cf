"""A ControlNet is a UNet's down path, steered by an image. Its outputs are added to the UNet's skip connections."""

import itertools
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.models.networks.layers import Shapes, conv
from engine_builder.models.networks.network import Count
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.unet import LATENT_CHANNELS, UNetBase

_FIXED_SETTINGS = {
    "_class_name": "ControlNetModel",
    "conditioning_channels": 3,
    "controlnet_conditioning_channel_order": "rgb",
    "mid_block_type": "UNetMidBlock2DCrossAttn",
}


class ControlNet(UNetBase, frozen=True, tag="controlnet"):
    """Its outputs are unscaled, so that strength and guess mode need no engine of their own."""

    KEY_FIELDS = (*UNetBase.KEY_FIELDS, "conditioning_embedding_out_channels", "global_pool_conditions")
    KIND = "controlnet"

    conditioning_embedding_out_channels: tuple[Count, Count, Count, Count] = (16, 32, 96, 256)
    global_pool_conditions: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        if "mid_block_type" in config and config["mid_block_type"] is None:
            raise InputError("it is a reduced ControlNet with no middle block")
        return cls._read_config(config, _FIXED_SETTINGS)

    @classmethod
    def like(cls, unet: UNetBase) -> Self:
        """Return the usual ControlNet for this UNet. It reads plain latents, even beside an inpainting UNet."""
        shared = {name: getattr(unet, name) for name in UNetBase.__struct_fields__}
        shared["in_channels"] = LATENT_CHANNELS
        return cls(**shared)

    def weights(self) -> Shapes:
        widths = self.conditioning_embedding_out_channels
        name = "controlnet_cond_embedding"
        shapes = self._down_and_middle_weights() | conv(f"{name}.conv_in", 3, widths[0])
        for index, (in_channels, out_channels) in enumerate(itertools.pairwise(widths)):
            shapes |= conv(f"{name}.blocks.{2 * index}", in_channels, in_channels)
            shapes |= conv(f"{name}.blocks.{2 * index + 1}", in_channels, out_channels)
        shapes |= conv(f"{name}.conv_out", widths[-1], self.block_out_channels[0])
        for index, skip in enumerate(self.skips()):
            shapes |= conv(f"controlnet_down_blocks.{index}", skip.channels, skip.channels, kernel=1)
        middle_width = self.block_out_channels[-1]
        return shapes | conv("controlnet_mid_block", middle_width, middle_width, kernel=1)

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        control_image = Tensor("controlnet_cond", precision, ("batch", 3, "height", "width"))
        return (*self._denoiser_inputs(precision), control_image)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return self.residual_tensors(precision)

    def module(self) -> Any:
        from diffusers.models.controlnets.controlnet import ControlNetModel

        settings = msgspec.structs.asdict(self) | {"global_pool_conditions": False}
        return ControlNetModel(**settings)

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        down, middle = module(**self._diffusers_arguments(inputs), controlnet_cond=inputs["controlnet_cond"])
        return (*down, middle)
