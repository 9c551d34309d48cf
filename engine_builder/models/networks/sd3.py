"""The transformer of SD 3 and 3.5."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from msgspec import Meta

from engine_builder.models.networks.clip import CLIP_TOKENS
from engine_builder.models.networks.mmdit import PATCH_PIXELS, BlockModulation, FinalModulation, MMDiT
from engine_builder.models.networks.network import Count, Depth, network_from_config
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, Value

_FIXED_SETTINGS = {"patch_size": 2, "in_channels": 16, "out_channels": 16}


class Sd3(MMDiT, frozen=True, tag="sd3"):
    """It has only double-stream blocks, and a table of positions in place of rotary embeddings."""

    KEY_FIELDS = (
        "num_layers",
        "num_attention_heads",
        "attention_head_dim",
        "joint_attention_dim",
        "pooled_projection_dim",
        "pos_embed_max_size",
        "dual_attention_layers",
        "qk_norm",
    )
    CLASS = "SD3Transformer2DModel"
    USUAL_TOKENS = CLIP_TOKENS + 256

    num_layers: Depth = 18
    num_attention_heads: Count = 18
    attention_head_dim: Count = 64
    pooled_projection_dim: Count = 2048
    pos_embed_max_size: Count = 96
    dual_attention_layers: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    qk_norm: Literal["rms_norm"] | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return network_from_config(cls, config, {"_class_name": cls.CLASS, **_FIXED_SETTINGS})

    @property
    def has_qk_norm(self) -> bool:
        return bool(self.qk_norm)

    def config(self) -> dict[str, Any]:
        return super().config() | _FIXED_SETTINGS | {"caption_projection_dim": self.width, "sample_size": 128}

    @property
    def longest_side(self) -> int:
        return PATCH_PIXELS * self.pos_embed_max_size

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return self._input_tensors(precision, self.pooled_projection_dim, takes_guidance=False)

    def _position_embedding(self, sketch: Sketch) -> Value:
        """Crop the middle of the learned grid of positions to the size of the image."""
        size = self.pos_embed_max_size

        def centered_indices(length: Value) -> Value:
            indices = sketch.arange(length)
            margin = sketch.op("Sub", (size,), length).op("Div", (2,))
            return indices + margin

        grid_height, grid_width = self._patch_grid(sketch)
        rows = centered_indices(grid_height)
        columns = centered_indices(grid_width)
        table = sketch.weight("pos_embed.pos_embed", 1, size * size, self.width).view(size * size, self.width)
        return table.op("Gather", (rows.view(-1, 1) * size + columns).view(-1, 1))

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        conv_shape = (self.width, self.channels, self.patch_size, self.patch_size)
        image = sketch.linear(self._patchify(sketch), "pos_embed.proj", self.width, stored_shape=conv_shape)
        text = self._embed_prompt(sketch)
        image = (image + self._position_embedding(sketch)).to(sketch.precision)
        temb = self._embed_conditions(sketch, "time_text_embed")
        for index in range(self.num_layers):
            name = f"transformer_blocks.{index}"
            text_modulation: BlockModulation | FinalModulation
            if index == self.num_layers - 1:
                text_modulation = self._final_modulation(sketch, temb, f"{name}.norm1_context")
            else:
                text_modulation = self._block_modulation(sketch, temb, f"{name}.norm1_context")
            dual_attention = index in self.dual_attention_layers
            image_modulation = self._block_modulation(sketch, temb, f"{name}.norm1", dual_attention)
            text, image = self._double_stream_block(sketch, name, text, image, text_modulation, image_modulation)
        return [self._final_layer(sketch, image, temb, channels_last=True)]

    def module(self) -> Any:
        from diffusers import SD3Transformer2DModel

        return SD3Transformer2DModel(**self.config())

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        conditions = {name: value for name, value in inputs.items() if name != "sample"}
        return tuple(module(inputs["sample"], **conditions, return_dict=False))
