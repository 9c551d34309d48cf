"""The transformer of FLUX.1."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from engine_builder.core.errors import UnsupportedModelError
from engine_builder.models.networks.mmdit import MMDiT, Rope, check_rope_axes, flux_arguments, unpack_latents
from engine_builder.models.networks.network import Count, Depth, network_from_config
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, Value

_FIXED_SETTINGS = {"patch_size": 1, "in_channels": 64, "out_channels": 64}
_VARIANTS_BY_IN_CHANNELS = {128: "FLUX Canny or Depth", 384: "FLUX Fill"}
_ROPE_THETA = 10000


class Flux(MMDiT, frozen=True, tag="flux"):
    """Double-stream blocks are followed by single-stream blocks, which treat prompt and image as one sequence."""

    KEY_FIELDS = (
        "num_layers",
        "num_single_layers",
        "num_attention_heads",
        "attention_head_dim",
        "joint_attention_dim",
        "pooled_projection_dim",
        "guidance_embeds",
        "axes_dims_rope",
    )
    CLASS = "FluxTransformer2DModel"
    ROWS_PER_IMAGE = 1
    USUAL_TOKENS = 512

    num_single_layers: Depth = 38
    pooled_projection_dim: Count = 768
    guidance_embeds: bool = False
    axes_dims_rope: tuple[Count, Count, Count] = (16, 56, 56)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        if variant := _VARIANTS_BY_IN_CHANNELS.get(config.get("in_channels", 0)):
            raise UnsupportedModelError(f"it is {variant}, which is not supported")
        flux = network_from_config(cls, config, {"_class_name": cls.CLASS, **_FIXED_SETTINGS})
        check_rope_axes(flux.axes_dims_rope, flux.attention_head_dim)
        return flux

    def config(self) -> dict[str, Any]:
        return super().config() | {"in_channels": 64}

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return self._input_tensors(precision, self.pooled_projection_dim, self.guidance_embeds)

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        text = self._embed_prompt(sketch)
        image = sketch.linear(self._patchify(sketch), "x_embedder", self.width)
        temb = self._embed_conditions(sketch, "time_text_embed")
        rope = self._rope(sketch, self.axes_dims_rope, _ROPE_THETA)
        for index in range(self.num_layers):
            name = f"transformer_blocks.{index}"
            text_modulation = self._block_modulation(sketch, temb, f"{name}.norm1_context")
            image_modulation = self._block_modulation(sketch, temb, f"{name}.norm1")
            text, image = self._double_stream_block(sketch, name, text, image, text_modulation, image_modulation, rope)
        hidden_states = sketch.concat(0, text, image)
        for index in range(self.num_single_layers):
            name = f"single_transformer_blocks.{index}"
            hidden_states = self._single_stream_block(sketch, name, hidden_states, temb, rope)
        image = hidden_states.slice(0, self._prompt_length(sketch))
        return [self._final_layer(sketch, image, temb)]

    def _single_stream_block(self, sketch: Sketch, name: str, hidden_states: Value, temb: Value, rope: Rope) -> Value:
        """Apply attention and an MLP side by side, and project their joined results."""
        modulation = self._modulation(sketch, temb, f"{name}.norm")
        normed = self._adaptive_norm(sketch, hidden_states, modulation)
        attended = self._attention(sketch, self._project_qkv(sketch, normed, f"{name}.attn"), rope)
        mlp_states = sketch.linear(normed, f"{name}.proj_mlp", 4 * self.width).gelu()
        update = sketch.linear(sketch.concat(-1, attended, mlp_states), f"{name}.proj_out", self.width)
        return self._gated_residual(sketch, hidden_states, modulation.gate, update)

    def module(self) -> Any:
        from diffusers import FluxTransformer2DModel

        return FluxTransformer2DModel(**self.config())

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        patches = module(**flux_arguments(inputs, self.patch_size, len(self.axes_dims_rope)))[0]
        grid_height = inputs["sample"].shape[2] // self.patch_size
        return (unpack_latents(patches, grid_height, self.patch_size),)
