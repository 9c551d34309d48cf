"""The transformer of FLUX.2. Its latents are patches already, and its blocks share their modulations."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from msgspec import Meta

from engine_builder.models.networks.mmdit import (
    MMDiT,
    Modulation,
    Rope,
    check_rope_axes,
    flux_arguments,
    unpack_latents,
)
from engine_builder.models.networks.network import Count, Depth, network_from_config
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, Value

_FIXED_SETTINGS = {
    "patch_size": 1,
    "in_channels": 128,
    "out_channels": 128,
    "timestep_guidance_channels": 256,
    "eps": 1e-6,
}


class Flux2(MMDiT, frozen=True, tag="flux2"):
    """It is laid out as FLUX.1 is, but has SwiGLU feed-forward layers, no biases and no pooled prompt."""

    KEY_FIELDS = (
        "num_layers",
        "num_single_layers",
        "num_attention_heads",
        "attention_head_dim",
        "joint_attention_dim",
        "guidance_embeds",
        "axes_dims_rope",
        "rope_theta",
        "mlp_ratio",
    )
    CLASS = "Flux2Transformer2DModel"
    ROWS_PER_IMAGE = 1
    USUAL_TOKENS = 512
    PIXELS_PER_LATENT = 16
    BIAS = False

    num_layers: Depth = 8
    num_single_layers: Depth = 48
    num_attention_heads: Count = 48
    joint_attention_dim: Count = 15360
    guidance_embeds: bool = True
    axes_dims_rope: tuple[Count, Count, Count, Count] = (32, 32, 32, 32)
    rope_theta: Count = 2000
    mlp_ratio: Annotated[float, Meta(ge=1, le=16)] = 3.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        flux = network_from_config(cls, config, {"_class_name": cls.CLASS, **_FIXED_SETTINGS})
        check_rope_axes(flux.axes_dims_rope, flux.attention_head_dim)
        return flux

    @property
    def channels(self) -> int:
        return 128

    @property
    def mlp_width(self) -> int:
        """The number of channels inside a feed-forward layer."""
        return int(self.mlp_ratio * self.width)

    def config(self) -> dict[str, Any]:
        return super().config() | _FIXED_SETTINGS

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return self._input_tensors(precision, pooled_width=0, takes_guidance=self.guidance_embeds)

    def _feed_forward(self, sketch: Sketch, states: Value, name: str) -> Value:
        projected = sketch.linear(states, f"{name}.linear_in", 2 * self.mlp_width, bias=False)
        gate, value = projected.split(self.mlp_width, self.mlp_width)
        return sketch.linear(gate.silu() * value, f"{name}.linear_out", self.width, bias=False)

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        text = self._embed_prompt(sketch)
        image = sketch.linear(self._patchify(sketch), "x_embedder", self.width, bias=False)
        temb = self._embed_conditions(sketch, "time_guidance_embed")
        rope = self._rope(sketch, self.axes_dims_rope, self.rope_theta)
        text_modulation = self._block_modulation(sketch, temb, "double_stream_modulation_txt")
        image_modulation = self._block_modulation(sketch, temb, "double_stream_modulation_img")
        for index in range(self.num_layers):
            name = f"transformer_blocks.{index}"
            text, image = self._double_stream_block(sketch, name, text, image, text_modulation, image_modulation, rope)
        hidden_states = sketch.concat(0, text, image)
        modulation = self._modulation(sketch, temb, "single_stream_modulation")
        for index in range(self.num_single_layers):
            name = f"single_transformer_blocks.{index}"
            hidden_states = self._single_stream_block(sketch, name, hidden_states, modulation, rope)
        image = hidden_states.slice(0, self._prompt_length(sketch))
        return [self._final_layer(sketch, image, temb)]

    def _single_stream_block(
        self, sketch: Sketch, name: str, hidden_states: Value, modulation: Modulation, rope: Rope
    ) -> Value:
        """Apply attention and an MLP side by side. One layer projects to both, and one projects back from both."""
        widths = (self.width, self.width, self.width, self.mlp_width, self.mlp_width)
        normed = self._adaptive_norm(sketch, hidden_states, modulation)
        projected = sketch.linear(normed, f"{name}.attn.to_qkv_mlp_proj", sum(widths), bias=False)
        *qkv, mlp_gate, mlp_value = projected.split(*widths)
        attended = self._attention(sketch, self._split_heads(sketch, qkv, f"{name}.attn.norm_"), rope)
        joined = sketch.concat(-1, attended, mlp_gate.silu() * mlp_value)
        update = sketch.linear(joined, f"{name}.attn.to_out", self.width, bias=False)
        return self._gated_residual(sketch, hidden_states, modulation.gate, update)

    def module(self) -> Any:
        from diffusers import Flux2Transformer2DModel

        return Flux2Transformer2DModel(**self.config())

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        patches = module(**flux_arguments(inputs, self.patch_size, len(self.axes_dims_rope)))[0]
        grid_height = inputs["sample"].shape[2]
        return (unpack_latents(patches, grid_height, self.patch_size),)
