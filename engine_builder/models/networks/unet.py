"""The UNet of SD 1.x, SD 2.x and SDXL. ``UNetBase`` is the half of it that a ControlNet has too."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from msgspec import Meta
from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.models.networks.axes import Axis, PromptAxis, image_axes
from engine_builder.models.networks.clip import CLIP_TOKENS, MAX_CLIP_CHUNKS
from engine_builder.models.networks.layers import Shapes, attention, conv, linear, norm, resnet
from engine_builder.models.networks.network import MAX_TENSOR_ELEMENTS, Count, Depth, Network, network_from_config
from engine_builder.models.networks.shapes import Tensor

LATENT_CHANNELS = 4
INPAINTING_CHANNELS = 9
"""An inpainting UNet also reads a mask and the latents of the masked image."""
_DownBlockType = Literal["CrossAttnDownBlock2D", "DownBlock2D"]
_ATTENDING_MID_BLOCK = "UNetMidBlock2DCrossAttn"
_MAX_TRANSFORMERS_PER_BLOCK = 65
"""An up block has one more than ``layers_per_block``, which ``Depth`` limits to 64."""
_FIXED_SETTINGS = {
    "act_fn": "silu",
    "attention_type": "default",
    "center_input_sample": False,
    "conv_in_kernel": 3,
    "conv_out_kernel": 3,
    "cross_attention_norm": None,
    "downsample_padding": 1,
    "dual_cross_attention": False,
    "encoder_hid_dim": None,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "mid_block_scale_factor": 1,
    "num_attention_heads": None,
    "only_cross_attention": False,
    "out_channels": 4,
    "resnet_out_scale_factor": 1,
    "resnet_skip_time_act": False,
    "resnet_time_scale_shift": "default",
    "time_embedding_act_fn": None,
    "time_embedding_dim": None,
    "time_embedding_type": "positional",
    "timestep_post_act": None,
}
_VARIANTS_BY_SETTING = {
    "time_cond_proj_dim": "a latent consistency model (LCM)",
    "class_embed_type": "an unCLIP or other class-conditioned model",
    "num_class_embeds": "an upscaler",
    "num_control_type": "a Union ControlNet",
}
"""A config that has one of these settings is that of an unsupported variant."""


class SkipConnection(NamedTuple):
    """A tensor that the down path hands to the up path."""

    channels: int
    downscale: int
    """The image's side is this many times the tensor's."""


class UNetBase(Network, frozen=True):
    """The down path and the middle block. A level is one resolution, and level 0 is that of the latents."""

    KEY_FIELDS: ClassVar[tuple[str, ...]] = (
        "block_out_channels",
        "down_block_types",
        "attention_head_dim",
        "transformer_layers_per_block",
        "layers_per_block",
        "cross_attention_dim",
        "in_channels",
        "norm_num_groups",
        "norm_eps",
        "use_linear_projection",
        "addition_embed_type",
        "addition_time_embed_dim",
        "projection_class_embeddings_input_dim",
    )
    SHARED_INPUTS = ("timestep", "image_scale")
    HAS_GEGLU = True
    BLOCKS = ("BasicTransformerBlock",)

    block_out_channels: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=4)] = (320, 640, 1280, 1280)
    down_block_types: tuple[_DownBlockType, ...] = ("CrossAttnDownBlock2D",) * 3 + ("DownBlock2D",)
    attention_head_dim: tuple[Count, ...] = (8, 8, 8, 8)
    """The number of heads at each level, under the name that diffusers gives it."""
    transformer_layers_per_block: tuple[Depth, ...] = (1, 1, 1, 1)
    layers_per_block: Depth = 2
    cross_attention_dim: Count = 1280
    in_channels: Count = 4
    norm_num_groups: Count = 32
    norm_eps: float = 1e-5
    use_linear_projection: bool = False
    addition_embed_type: Literal["text_time"] | None = None
    addition_time_embed_dim: Count | None = None
    projection_class_embeddings_input_dim: Count | None = None

    @classmethod
    def _read_config(cls, config: Mapping[str, Any], fixed: Mapping[str, Any]) -> Self:
        """Read and check a diffusers config, in which one number may stand for the same number at every level."""
        levels = len(config.get("block_out_channels") or cls().block_out_channels)
        per_level = {}
        for name, default in (("attention_head_dim", 8), ("transformer_layers_per_block", 1)):
            value = config.get(name, default)
            per_level[name] = [value] * levels if isinstance(value, int) else value
        for setting, variant in _VARIANTS_BY_SETTING.items():
            if config.get(setting):
                raise UnsupportedModelError(f"it is {variant}, and {setting} = {config[setting]!r} is not supported")
        network = network_from_config(cls, {**config, **per_level}, {**fixed, **_FIXED_SETTINGS})
        for name in ("down_block_types", *per_level):
            if len(getattr(network, name)) != levels:
                raise InputError(f"{name} must have {levels} values, as block_out_channels does")
        for width, heads in zip(network.block_out_channels, network.attention_head_dim, strict=True):
            if width % heads or width % network.norm_num_groups:
                raise InputError(
                    f"{width} channels do not divide into {heads} heads and {network.norm_num_groups} groups"
                )
        if network.addition_embed_type and network.pooled_width <= 0:
            raise InputError("text_time needs addition_time_embed_dim and projection_class_embeddings_input_dim")
        return network

    @property
    def pooled_width(self) -> int:
        """The width of SDXL's pooled prompt, which is what is left beside the embedded size and crop numbers."""
        if not (self.projection_class_embeddings_input_dim and self.addition_time_embed_dim):
            return 0
        return self.projection_class_embeddings_input_dim - self.time_ids * self.addition_time_embed_dim

    @property
    def time_ids(self) -> int:
        """The count of size and crop numbers that SDXL is conditioned on."""
        return 6

    @property
    def middle_resnets(self) -> int:
        """The number of resnets in the middle block. It has a transformer only if there are two to put it between."""
        return 2

    def transformer_depth(self, name: str, level: int) -> int:
        """Return the number of blocks in the named transformer, which is at this level."""
        return self.transformer_layers_per_block[level]

    @property
    def time_width(self) -> int:
        """The width of the time embedding."""
        return 4 * self.block_out_channels[0]

    def attends(self, level: int) -> bool:
        """Return whether the down and up blocks at this level have transformers."""
        return self.down_block_types[level] == "CrossAttnDownBlock2D"

    def head_sizes(self) -> set[int]:
        return {width // heads for width, heads in zip(self.block_out_channels, self.attention_head_dim, strict=True)}

    @property
    def needs_fp32_attention(self) -> bool:
        """SD 2 does, and ComfyUI forces it too. It alone has linear projections but no added conditions."""
        return self.use_linear_projection and not self.addition_embed_type

    @property
    def axes(self) -> tuple[Axis, ...]:
        longest = MAX_CLIP_CHUNKS * CLIP_TOKENS
        return (*image_axes(8), PromptAxis(shortest=CLIP_TOKENS, usual=CLIP_TOKENS, longest=longest, chunk=CLIP_TOKENS))

    def max_rows(self, images: int, largest: Mapping[str, int]) -> int:
        """Keep the largest tensor within TensorRT's limit.

        At a level with attention that is the gated feed-forward layer's, which is 8 times as wide as the level. At
        any other it is a joined skip connection.
        """
        widths = self.block_out_channels
        elements_per_row = 0
        for level, width in enumerate(widths):
            channels = 8 * width if self.attends(level) else width + max(widths[level : level + 2])
            downscale = 8 * 2**level
            positions = math.ceil(largest["width"] / downscale) * math.ceil(largest["height"] / downscale)
            elements_per_row = max(elements_per_row, channels * positions)
        return max(1, min(self.ROWS_PER_IMAGE * images, MAX_TENSOR_ELEMENTS // elements_per_row))

    def skips(self) -> list[SkipConnection]:
        """Return the skip connections, in the order in which the down path makes them."""
        skips = [SkipConnection(self.block_out_channels[0], 8)]
        for level, width in enumerate(self.block_out_channels):
            downscale = 8 * 2**level
            skips += [SkipConnection(width, downscale)] * self.layers_per_block
            if level < len(self.block_out_channels) - 1:
                skips.append(SkipConnection(width, 2 * downscale))
        return skips

    def residual_tensors(self, precision: str) -> tuple[Tensor, ...]:
        """Return the tensors that a ControlNet hands to a UNet."""
        skips = self.skips()
        residuals = {f"down_residual_{index}": skip for index, skip in enumerate(skips)}
        residuals["mid_residual"] = skips[-1]
        return tuple(
            Tensor(name, precision, ("batch", skip.channels, f"height/{skip.downscale}", f"width/{skip.downscale}"))
            for name, skip in residuals.items()
        )

    def _denoiser_inputs(self, precision: str) -> tuple[Tensor, ...]:
        """Return the inputs that a UNet and a ControlNet both take."""
        inputs = (
            Tensor("sample", precision, ("batch", self.in_channels, "height/8", "width/8")),
            Tensor("timestep", "fp32", ("batch",)),
            Tensor("encoder_hidden_states", precision, ("batch", "tokens", self.cross_attention_dim)),
        )
        if not self.addition_embed_type:
            return inputs
        return (
            *inputs,
            Tensor("text_embeds", precision, ("batch", self.pooled_width)),
            Tensor("time_ids", "fp32", ("batch", self.time_ids)),
        )

    def _diffusers_arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Turn the inputs that a UNet and a ControlNet both take into the arguments of diffusers' ``forward``."""
        arguments = {name: inputs[name] for name in ("sample", "timestep", "encoder_hidden_states")}
        if self.addition_embed_type:
            added = ("conditions",) if "conditions" in inputs else ("text_embeds", "time_ids")
            arguments["added_cond_kwargs"] = {name: inputs[name] for name in added}
        return arguments | {"return_dict": False}

    def example(self, name: str, noise: Any) -> Any:
        if name in ("timestep", "time_ids"):
            return (noise.sigmoid() * 500).ceil()
        return noise.tanh() if name == "controlnet_cond" else noise

    def _transformer_weights(self, name: str, level: int) -> Shapes:
        width = self.block_out_channels[level]
        shapes = norm(f"{name}.norm", width)
        for projection in (f"{name}.proj_in", f"{name}.proj_out"):
            if self.use_linear_projection:
                shapes |= linear(projection, width, width)
            else:
                shapes |= conv(projection, width, width, kernel=1)
        for index in range(self.transformer_depth(name, level)):
            block = f"{name}.transformer_blocks.{index}"
            shapes |= norm(f"{block}.norm1", width) | norm(f"{block}.norm2", width) | norm(f"{block}.norm3", width)
            shapes |= attention(f"{block}.attn1", width, width, bias=False)
            shapes |= attention(f"{block}.attn2", width, self.cross_attention_dim, bias=False)
            shapes |= linear(f"{block}.ff.net.0.proj", width, 8 * width)
            shapes |= linear(f"{block}.ff.net.2", 4 * width, width)
        return shapes

    def _down_and_middle_weights(self) -> Shapes:
        channels = self.block_out_channels[0]
        time_width = self.time_width
        last_level = len(self.block_out_channels) - 1
        shapes = conv("conv_in", self.in_channels, channels)
        shapes |= linear("time_embedding.linear_1", channels, time_width)
        shapes |= linear("time_embedding.linear_2", time_width, time_width)
        if self.addition_embed_type and self.projection_class_embeddings_input_dim:
            shapes |= linear("add_embedding.linear_1", self.projection_class_embeddings_input_dim, time_width)
            shapes |= linear("add_embedding.linear_2", time_width, time_width)
        for level, width in enumerate(self.block_out_channels):
            for index in range(self.layers_per_block):
                shapes |= resnet(f"down_blocks.{level}.resnets.{index}", channels, width, time_width)
                channels = width
                if self.attends(level):
                    shapes |= self._transformer_weights(f"down_blocks.{level}.attentions.{index}", level)
            if level < last_level:
                shapes |= conv(f"down_blocks.{level}.downsamplers.0.conv", width, width)
        for index in range(self.middle_resnets):
            shapes |= resnet(f"mid_block.resnets.{index}", channels, channels, time_width)
        if self.middle_resnets == 2:
            shapes |= self._transformer_weights("mid_block.attentions.0", last_level)
        return shapes


class UNet(UNetBase, frozen=True, tag="unet"):
    """diffusers' ``UNet2DConditionModel``, with optional inputs for ControlNets and an IP-Adapter."""

    KEY_FIELDS = (*UNetBase.KEY_FIELDS, "residuals")

    residuals: bool = False
    """Whether it takes a ControlNet's outputs."""
    embedded_conditions: bool = False
    """Whether SDXL's pooled prompt and sizes come embedded and joined, as ``conditions``. ComfyUI has them so."""
    aesthetic: bool = False
    """Whether it takes an aesthetic score in place of a target size, as SDXL's refiner does."""
    middle: Literal["UNetMidBlock2DCrossAttn", "UNetMidBlock2D", "none"] = "UNetMidBlock2DCrossAttn"
    """The type of its middle block. A distilled model may have one with no transformer, or none at all."""
    depths: tuple[tuple[str, Depth], ...] = ()
    """The name and depth of each transformer of a distilled model that is not as deep as the first of its level."""
    image_tokens: int = 0
    """The number of tokens that an IP-Adapter makes of an image. It is 0 for a UNet that has no IP-Adapter."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        levels = len(config.get("block_out_channels") or cls().block_out_channels)
        middle = config.get("mid_block_type", _ATTENDING_MID_BLOCK) or "none"
        settings = {**config, "middle": middle, **_read_depths(config, levels)}
        unet = cls._read_config(settings, {"_class_name": "UNet2DConditionModel"})
        if unet.depths:
            # A config also gives depths for blocks that have no transformers.
            transformers = unet._transformer_names()
            unet = replace(unet, depths=tuple((name, depth) for name, depth in unet.depths if name in transformers))
        if list(config.get("up_block_types") or unet.up_block_types) != unet.up_block_types:
            raise UnsupportedModelError("up_block_types that do not mirror down_block_types are not supported")
        if unet.embedded_conditions and not unet.addition_embed_type:
            raise InputError("embedded_conditions is for a UNet that takes added conditions")
        return unet

    @property
    def time_ids(self) -> int:
        return 5 if self.aesthetic else 6

    @property
    def middle_resnets(self) -> int:
        return {_ATTENDING_MID_BLOCK: 2, "none": 0}.get(self.middle, 1)

    def transformer_depth(self, name: str, level: int) -> int:
        return dict(self.depths).get(name, self.transformer_layers_per_block[level])

    def _transformer_names(self) -> list[str]:
        return [name.removesuffix(".proj_in.weight") for name in self.weights() if name.endswith(".proj_in.weight")]

    def cross_attentions(self) -> list[str]:
        """Return the names of its cross-attention layers as an IP-Adapter numbers them: down, up, and then middle."""
        layers = [name.removesuffix(".to_k.weight") for name in self.weights() if name.endswith("attn2.to_k.weight")]
        return sorted(layers, key=lambda name: name.startswith("mid"))

    @property
    def up_block_types(self) -> list[str]:
        return [block.replace("Down", "Up") for block in reversed(self.down_block_types)]

    def weights(self) -> Shapes:
        shapes = self._down_and_middle_weights() | self._up_weights()
        if self.image_tokens:
            shapes |= _ip_adapter_weights(shapes)
        width = self.block_out_channels[0]
        return shapes | norm("conv_norm_out", width) | conv("conv_out", width, LATENT_CHANNELS)

    def _up_weights(self) -> Shapes:
        shapes: Shapes = {}
        skips = self.skips()
        channels = self.block_out_channels[-1]
        levels = range(len(self.block_out_channels))
        for block, level in enumerate(reversed(levels)):
            width = self.block_out_channels[level]
            for index in range(self.layers_per_block + 1):
                in_channels = channels + skips.pop().channels
                shapes |= resnet(f"up_blocks.{block}.resnets.{index}", in_channels, width, self.time_width)
                channels = width
                if self.attends(level):
                    shapes |= self._transformer_weights(f"up_blocks.{block}.attentions.{index}", level)
            if level > 0:
                shapes |= conv(f"up_blocks.{block}.upsamplers.0.conv", width, width)
        return shapes

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        inputs = list(self._denoiser_inputs(precision))
        if self.embedded_conditions:
            inputs = [tensor for tensor in inputs if tensor.name not in ("text_embeds", "time_ids")]
            width = self.projection_class_embeddings_input_dim or 0
            inputs.append(Tensor("conditions", precision, ("batch", width)))
        if self.image_tokens:
            inputs.append(Tensor("image_tokens", precision, ("batch", self.image_tokens, self.cross_attention_dim)))
            inputs.append(Tensor("image_scale", "fp32", ("batch",)))
        if self.residuals:
            inputs += self.residual_tensors(precision)
        return tuple(inputs)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("out_sample", precision, ("batch", LATENT_CHANNELS, "height/8", "width/8")),)

    def quantized(self) -> list[str]:
        """Return the matrices inside the transformer blocks, apart from an IP-Adapter's.

        Convolutions, embeddings, and the projections into and out of each transformer stay in 16 bits.
        """
        return [name for name in self._quantizable_matrices() if ".transformer_blocks." in name and "_ip." not in name]

    def module(self) -> Any:
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionModel

        class Embedded(UNet2DConditionModel):
            """This UNet takes SDXL's added conditions already embedded and joined."""

            def get_aug_embed(self, added_cond_kwargs: Mapping[str, Any], **_: Any) -> Any:
                return self.add_embedding(added_cond_kwargs["conditions"])

        module_class = Embedded if self.embedded_conditions else UNet2DConditionModel
        module = module_class(**self.config())
        if self.image_tokens:
            from engine_builder.models.networks.image_attention import ImageAttention

            for name in self.cross_attentions():
                layer = module.get_submodule(name)
                layer.set_processor(ImageAttention(self.cross_attention_dim, layer.inner_dim, self.image_tokens))
        return module

    def config(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in UNetBase.__struct_fields__}
        if self.middle != _ATTENDING_MID_BLOCK:
            settings["mid_block_type"] = None if self.middle == "none" else self.middle
        if self.depths:
            levels = range(len(self.block_out_channels))
            settings["transformer_layers_per_block"] = [
                self._block_depths(f"down_blocks.{level}", level, self.layers_per_block) for level in levels
            ]
            settings["reverse_transformer_layers_per_block"] = [
                self._block_depths(f"up_blocks.{block}", level, self.layers_per_block + 1)
                for block, level in enumerate(reversed(levels))
            ]
        return settings | {"up_block_types": tuple(self.up_block_types)}

    def _block_depths(self, block: str, level: int, transformers: int) -> list[int]:
        return [self.transformer_depth(f"{block}.attentions.{index}", level) for index in range(transformers)]

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        arguments = self._diffusers_arguments(inputs)
        if self.image_tokens:
            import torch

            image = inputs["image_tokens"]
            scaled = image * inputs["image_scale"].to(image.dtype)[:, None, None]
            arguments["encoder_hidden_states"] = torch.cat([inputs["encoder_hidden_states"], image, scaled], dim=1)
        if self.residuals:
            down = [inputs[f"down_residual_{index}"] for index in range(len(self.skips()))]
            arguments["down_block_additional_residuals"] = down
            arguments["mid_block_additional_residual"] = inputs["mid_residual"]
        return tuple(module(**arguments))


def _ip_adapter_weights(unet_shapes: Shapes) -> Shapes:
    """Return the key and value projections that an IP-Adapter adds to each cross-attention layer."""
    shapes: Shapes = {}
    for name, shape in unet_shapes.items():
        if name.endswith("attn2.to_k.weight"):
            shapes[name.replace("to_k", "processor.to_k_ip")] = shape
            shapes[name.replace("to_k", "processor.to_v_ip")] = shape
    return shapes


def _read_depths(config: Mapping[str, Any], levels: int) -> dict[str, Any]:
    """Return the fields ``transformer_layers_per_block`` and ``depths`` for a config.

    A config may give one depth for all, one for each block, or for each block a list with one for each transformer.
    A level's depth is that of its first transformer, and ``depths`` lists the transformers that differ from it.
    """
    down_blocks = config.get("transformer_layers_per_block") or 1
    if not isinstance(down_blocks, list | tuple):
        down_blocks = [down_blocks] * levels
    up_blocks = config.get("reverse_transformer_layers_per_block")
    if not isinstance(up_blocks, list | tuple):
        up_blocks = []
    level_depths = [block[0] if isinstance(block, list | tuple) and block else block for block in down_blocks]
    transformers_per_block = config.get("layers_per_block", 2) + 1

    exceptions = []
    for direction, blocks, usual_depths in (("down", down_blocks, level_depths), ("up", up_blocks, level_depths[::-1])):
        for block, (block_depths, usual_depth) in enumerate(zip(blocks, usual_depths, strict=False)):
            if not isinstance(block_depths, list | tuple):
                block_depths = [block_depths] * min(transformers_per_block, _MAX_TRANSFORMERS_PER_BLOCK)
            for index, depth in enumerate(block_depths):
                if depth != usual_depth:
                    exceptions.append((f"{direction}_blocks.{block}.attentions.{index}", depth))
    return {"transformer_layers_per_block": level_depths, "depths": exceptions}
