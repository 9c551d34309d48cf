"""The layers that the transformers of FLUX and SD3 share. In both, image patches and prompt attend to each other."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from engine_builder.core.errors import InputError
from engine_builder.models.networks.axes import Axis, PromptAxis, image_axes
from engine_builder.models.networks.clip import CLIP_TOKENS, MAX_CLIP_CHUNKS
from engine_builder.models.networks.network import MAX_TENSOR_ELEMENTS, Count, Depth
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, SketchedNetwork, Value

PATCH_PIXELS = 16
"""The side of the square of pixels that becomes one token."""
_FP16_MAX = 65504.0
_PROMPT_ALLOWANCE = 2048
"""This many tokens leave room for any prompt."""
_TIMESTEP_FREQUENCIES = 128
_EXAMPLE_MAX = {"timestep": 1000, "guidance": 7}


class Modulation(NamedTuple):
    """The vectors of one adaptive layer norm: a shift and scale for a layer's input, and a gate for its output."""

    shift: Value
    scale: Value
    gate: Value


class FinalModulation(NamedTuple):
    """The vectors of a stream's last adaptive layer norm. It has no gate, and diffusers stores its scale first."""

    scale: Value
    shift: Value


class BlockModulation(NamedTuple):
    """The modulations of one stream in one double-stream block."""

    attention: Modulation
    feed_forward: Modulation
    dual_attention: Modulation | None = None
    """In some blocks of SD 3.5, the image also attends to itself alone."""


class Rope(NamedTuple):
    """Rotary position embeddings, for every token and every channel of a head."""

    cosines: Value
    sines: Value
    """The sine is negated for the first channel of each pair."""
    partners: tuple[int, ...]
    """It gives, for each channel, the other channel of its pair."""


def apply_rope(heads: Value, rope: Rope) -> Value:
    """Rotate each pair of channels of a query or key by the angle for its token's position."""
    return heads * rope.cosines + heads.op("Gather", rope.partners, axis=3) * rope.sines


def check_rope_axes(axes_dims_rope: Sequence[int], head_size: int) -> None:
    """Check that the position axes share out a head's channels in whole pairs."""
    if sum(axes_dims_rope) != head_size or any(size % 2 for size in axes_dims_rope):
        raise InputError(f"axes_dims_rope must be even numbers that add up to {head_size}")


class MMDiT(SketchedNetwork, frozen=True):
    """A multimodal diffusion transformer. Its fields have the names that diffusers' configs give them.

    A plan takes whole latents, not patches, and timesteps from 0 to 1000.
    """

    SHARED_INPUTS = ("timestep", "guidance")
    LARGE = True
    USUAL_TOKENS: ClassVar[int]
    """The length that the model's own pipeline pads a prompt to."""
    PIXELS_PER_LATENT: ClassVar[int] = 8
    """The side of the square of pixels that one latent stands for."""
    BIAS: ClassVar[bool] = True
    """Whether its linear layers have biases."""

    num_layers: Depth = 19
    num_attention_heads: Count = 24
    attention_head_dim: Count = 128
    joint_attention_dim: Count = 4096

    @property
    def width(self) -> int:
        """The number of channels in its hidden states."""
        return self.num_attention_heads * self.attention_head_dim

    @property
    def longest_side(self) -> int | None:
        """The longest side that it has learned positions for. Rotary positions have no such limit."""
        return None

    @property
    def axes(self) -> tuple[Axis, ...]:
        """A prompt may have any length up to a UNet's longest, since hosts join several prompts or cut them short."""
        prompt = PromptAxis(
            shortest=CLIP_TOKENS, usual=self.USUAL_TOKENS, longest=MAX_CLIP_CHUNKS * CLIP_TOKENS, takes_any_length=True
        )
        return (*image_axes(PATCH_PIXELS, self.longest_side), prompt)

    @property
    def channels(self) -> int:
        """The number of channels in its latents."""
        return 16

    @property
    def patch_size(self) -> int:
        """The side of the square of latents that becomes one token."""
        return PATCH_PIXELS // self.PIXELS_PER_LATENT

    @property
    def has_qk_norm(self) -> bool:
        """Whether each head's queries and keys go through an RMS norm."""
        return True

    def head_sizes(self) -> set[int]:
        return {self.attention_head_dim}

    def max_rows(self, images: int, largest: Mapping[str, int]) -> int:
        """Keep the largest tensor, which is the widest layer's output for every token, within TensorRT's limit."""
        tokens = largest["width"] * largest["height"] // PATCH_PIXELS**2 + _PROMPT_ALLOWANCE
        widest = max(shape[0] for name, shape in self.weights().items() if "norm" not in name and "mod" not in name)
        return max(1, min(self.ROWS_PER_IMAGE * images, MAX_TENSOR_ELEMENTS // (tokens * widest)))

    def quantized(self) -> list[str]:
        """Return the matrices inside the blocks.

        The layers that lead into the blocks and out of them stay in 16 bits: they are few, and every token passes
        through them.
        """
        return [name for name in self._quantizable_matrices() if "transformer_blocks." in name]

    def _latent_tensor(self, name: str, precision: str) -> Tensor:
        return Tensor(
            name,
            precision,
            ("batch", self.channels, f"height/{self.PIXELS_PER_LATENT}", f"width/{self.PIXELS_PER_LATENT}"),
        )

    def _input_tensors(self, precision: str, pooled_width: int, takes_guidance: bool) -> tuple[Tensor, ...]:
        """Return the plan's inputs. ``pooled_width`` is 0 for a network that takes no pooled prompt."""
        tensors = [
            self._latent_tensor("sample", precision),
            Tensor("timestep", "fp32", ("batch",)),
            Tensor("encoder_hidden_states", precision, ("batch", "tokens", self.joint_attention_dim)),
        ]
        if pooled_width:
            tensors.append(Tensor("pooled_projections", precision, ("batch", pooled_width)))
        if takes_guidance:
            tensors.append(Tensor("guidance", "fp32", ("batch",)))
        return tuple(tensors)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (self._latent_tensor("out_sample", precision),)

    def example(self, name: str, noise: Any) -> Any:
        if noise.ndim == 1:
            return (noise.sigmoid() * _EXAMPLE_MAX[name]).ceil()
        return noise

    def _patch_grid(self, sketch: Sketch) -> tuple[Value, Value]:
        """Return the image's height and width, in patches."""
        sample = sketch.inputs["sample"]
        grid_height = sample.length(2).op("Div", (self.patch_size,))
        grid_width = sample.length(3).op("Div", (self.patch_size,))
        return grid_height, grid_width

    def _prompt_length(self, sketch: Sketch) -> Value:
        return sketch.inputs["encoder_hidden_states"].length(1)

    def _patchify(self, sketch: Sketch) -> Value:
        """Turn the latents into one token for each patch."""
        size = self.patch_size
        grid_height, grid_width = self._patch_grid(sketch)
        latents = sketch.inputs["sample"].view(0, 0, grid_height, size, grid_width, size)
        return latents.transpose(2, 4, 0, 1, 3, 5).view(-1, sketch.batch_size, self.channels * size * size)

    def _embed_prompt(self, sketch: Sketch) -> Value:
        prompt = sketch.inputs["encoder_hidden_states"].transpose(1, 0, 2)
        return sketch.linear(prompt, "context_embedder", self.width, self.BIAS)

    def _embed_conditions(self, sketch: Sketch, name: str) -> Value:
        """Embed the timestep, the guidance and the pooled prompt as the one vector that modulates every block.

        This is diffusers' ``temb``, after the SiLU that each of its readers applies.
        """

        def embed(condition: Value, embedder: str) -> Value:
            hidden_states = sketch.linear(condition, f"{name}.{embedder}.linear_1", self.width, self.BIAS)
            return sketch.linear(hidden_states.silu(), f"{name}.{embedder}.linear_2", self.width, self.BIAS)

        temb = embed(_sinusoidal_embedding(sketch, sketch.inputs["timestep"]), "timestep_embedder")
        if guidance := sketch.inputs.get("guidance"):
            temb += embed(_sinusoidal_embedding(sketch, guidance * 1000.0), "guidance_embedder")
        if pooled_prompt := sketch.inputs.get("pooled_projections"):
            temb += embed(pooled_prompt, "text_embedder")
        return temb.silu()

    def _rope(self, sketch: Sketch, axes_dims: Sequence[int], theta: float) -> Rope:
        """Compute the rotary embeddings of the prompt's tokens followed by the image's.

        ``axes_dims`` shares a head's channels among the position axes. Axis 0 never rotates, axis 1 is a patch's row,
        axis 2 is its column, and axis 3, if there is one, is a token's place in the prompt.
        """

        def angles_along(axis: int, length: Value) -> Value:
            frequencies = []
            for index, size in enumerate(axes_dims):
                for channel in range(size):
                    frequencies.append(math.pow(theta, -2 * (channel // 2) / size) if index == axis else 0.0)
            return sketch.arange(length).to("fp32").view(-1, 1) * tuple(frequencies)

        head_size = self.attention_head_dim
        grid_height, grid_width = self._patch_grid(sketch)
        row_angles = angles_along(1, grid_height).view(-1, 1, head_size)
        column_angles = angles_along(2, grid_width)
        image_angles = (row_angles + column_angles).view(-1, head_size)
        text_angles = angles_along(3, self._prompt_length(sketch))
        angles = sketch.op("Concat", text_angles, image_angles, axis=0).view(-1, 1, 1, head_size)
        return Rope(
            cosines=angles.op("Cos"),
            sines=angles.op("Sin") * ((-1.0, 1.0) * (head_size // 2)),
            partners=tuple(channel ^ 1 for channel in range(head_size)),
        )

    def _modulation_vectors(self, sketch: Sketch, temb: Value, name: str, count: int) -> list[Value]:
        """Project ``temb`` to so many vectors, each as wide as the hidden states."""
        widths = [self.width] * count
        return sketch.linear(temb, f"{name}.linear", sum(widths), self.BIAS).split(*widths)

    def _modulation(self, sketch: Sketch, temb: Value, name: str) -> Modulation:
        return Modulation(*self._modulation_vectors(sketch, temb, name, 3))

    def _final_modulation(self, sketch: Sketch, temb: Value, name: str) -> FinalModulation:
        return FinalModulation(*self._modulation_vectors(sketch, temb, name, 2))

    def _block_modulation(
        self, sketch: Sketch, temb: Value, name: str, dual_attention: bool = False
    ) -> BlockModulation:
        vectors = self._modulation_vectors(sketch, temb, name, 9 if dual_attention else 6)
        return BlockModulation(
            attention=Modulation(*vectors[:3]),
            feed_forward=Modulation(*vectors[3:6]),
            dual_attention=Modulation(*vectors[6:]) if dual_attention else None,
        )

    def _adaptive_norm(self, sketch: Sketch, states: Value, modulation: Modulation | FinalModulation) -> Value:
        return sketch.layer_norm(states) * (modulation.scale + 1.0) + modulation.shift

    def _gated_residual(self, sketch: Sketch, states: Value, gate: Value, update: Value) -> Value:
        """Add a layer's gated output to the residual stream.

        FLUX's stream passes the range of fp16. Its publishers and diffusers clip it there, and so does this.
        """
        states = states + update * gate
        if sketch.precision == "fp16":
            states = states.op("Clip", -_FP16_MAX, _FP16_MAX)
        return states.to(sketch.precision)

    def _split_heads(self, sketch: Sketch, qkv: Sequence[Value], norm_prefix: str) -> list[Value]:
        """Split Q, K and V into heads. The norms of Q and K are named ``norm_prefix`` and then ``q`` or ``k``."""
        query, key, value = [states.view(0, 0, self.num_attention_heads, self.attention_head_dim) for states in qkv]
        if self.has_qk_norm:
            query = sketch.rms_norm(query, f"{norm_prefix}q")
            key = sketch.rms_norm(key, f"{norm_prefix}k")
        return [query, key, value]

    def _project_qkv(self, sketch: Sketch, states: Value, name: str, is_text: bool = False) -> list[Value]:
        """Return Q, K and V by head. ``is_text`` chooses the weights that a double-stream block has for the prompt."""
        if is_text:
            layers = ("add_q_proj", "add_k_proj", "add_v_proj")
            norm_prefix = f"{name}.norm_added_"
        else:
            layers = ("to_q", "to_k", "to_v")
            norm_prefix = f"{name}.norm_"
        qkv = [sketch.linear(states, f"{name}.{layer}", self.width, self.BIAS) for layer in layers]
        return self._split_heads(sketch, qkv, norm_prefix)

    def _attention(self, sketch: Sketch, qkv: Sequence[Value], rope: Rope | None) -> Value:
        """Attend, and merge the heads of the result."""
        query, key, value = qkv
        if rope is not None:
            query = apply_rope(query, rope)
            key = apply_rope(key, rope)
        return sketch.attention(query, key, value).view(0, 0, self.width)

    def _feed_forward(self, sketch: Sketch, states: Value, name: str) -> Value:
        inner_states = sketch.linear(states, f"{name}.net.0.proj", 4 * self.width).gelu()
        return sketch.linear(inner_states, f"{name}.net.2", self.width)

    def _double_stream_block(
        self,
        sketch: Sketch,
        name: str,
        text: Value,
        image: Value,
        text_modulation: BlockModulation | FinalModulation,
        image_modulation: BlockModulation,
        rope: Rope | None = None,
    ) -> tuple[Value, Value]:
        """Apply a block that has one set of weights for the prompt and another for the image. Return both streams.

        A prompt with a ``FinalModulation`` ends here: the image attends to it, and it is returned unchanged.
        """
        text_norm = text_modulation if isinstance(text_modulation, FinalModulation) else text_modulation.attention
        normed_text = self._adaptive_norm(sketch, text, text_norm)
        text_qkv = self._project_qkv(sketch, normed_text, f"{name}.attn", is_text=True)
        normed_image = self._adaptive_norm(sketch, image, image_modulation.attention)
        image_qkv = self._project_qkv(sketch, normed_image, f"{name}.attn")

        joint_qkv = [sketch.concat(0, *pair) for pair in zip(text_qkv, image_qkv, strict=True)]
        attended = self._attention(sketch, joint_qkv, rope)
        prompt_length = self._prompt_length(sketch)
        attended_text = attended.slice(0, 0, prompt_length)
        attended_image = attended.slice(0, prompt_length)

        if isinstance(text_modulation, BlockModulation):
            text_update = sketch.linear(attended_text, f"{name}.attn.to_add_out", self.width, self.BIAS)
            text = self._gated_residual(sketch, text, text_modulation.attention.gate, text_update)
            text = self._add_feed_forward(sketch, text, text_modulation.feed_forward, f"{name}.ff_context")

        image_update = sketch.linear(attended_image, f"{name}.attn.to_out.0", self.width, self.BIAS)
        new_image = self._gated_residual(sketch, image, image_modulation.attention.gate, image_update)
        if image_modulation.dual_attention is not None:
            # The second attention reads the block's input, and not the result of the first.
            dual_update = self._self_attention(sketch, image, image_modulation.dual_attention, f"{name}.attn2")
            new_image = self._gated_residual(sketch, new_image, image_modulation.dual_attention.gate, dual_update)
        return text, self._add_feed_forward(sketch, new_image, image_modulation.feed_forward, f"{name}.ff")

    def _self_attention(self, sketch: Sketch, states: Value, modulation: Modulation, name: str) -> Value:
        qkv = self._project_qkv(sketch, self._adaptive_norm(sketch, states, modulation), name)
        return sketch.linear(self._attention(sketch, qkv, rope=None), f"{name}.to_out.0", self.width)

    def _add_feed_forward(self, sketch: Sketch, states: Value, modulation: Modulation, name: str) -> Value:
        update = self._feed_forward(sketch, self._adaptive_norm(sketch, states, modulation), name)
        return self._gated_residual(sketch, states, modulation.gate, update)

    def _final_layer(self, sketch: Sketch, image: Value, temb: Value, channels_last: bool = False) -> Value:
        """Project the image's tokens to patches, and put those together as latents.

        ``channels_last`` says that a patch is stored as [height, width, channel], and not [channel, height, width].
        """
        size = self.patch_size
        normed = self._adaptive_norm(sketch, image, self._final_modulation(sketch, temb, "norm_out"))
        patches = sketch.linear(normed, "proj_out", self.channels * size * size, self.BIAS)
        grid = self._patch_grid(sketch)
        if channels_last:
            latents = patches.view(*grid, sketch.batch_size, size, size, self.channels).transpose(2, 5, 0, 3, 1, 4)
        else:
            latents = patches.view(*grid, sketch.batch_size, self.channels, size, size).transpose(2, 3, 0, 4, 1, 5)
        sample = sketch.inputs["sample"]
        return latents.view(0, 0, sample.length(2), sample.length(3))


def _sinusoidal_embedding(sketch: Sketch, timesteps: Value) -> Value:
    frequencies = tuple(math.pow(10000, -index / _TIMESTEP_FREQUENCIES) for index in range(_TIMESTEP_FREQUENCIES))
    angles = timesteps.view(1, -1, 1).op("Mul", frequencies, width=_TIMESTEP_FREQUENCIES)
    return sketch.concat(-1, angles.op("Cos"), angles.op("Sin"))


def _image_ids(grid_height: int, grid_width: int, position_axes: int, device: Any) -> Any:
    """Return each patch's row and column, as diffusers gives them to FLUX."""
    import torch

    ids = torch.zeros(grid_height, grid_width, position_axes, device=device)
    ids[..., 1] = torch.arange(grid_height, device=device)[:, None]
    ids[..., 2] = torch.arange(grid_width, device=device)
    return ids.flatten(0, 1)


def flux_arguments(inputs: Mapping[str, Any], patch_size: int, position_axes: int) -> dict[str, Any]:
    """Turn a plan's inputs into the arguments that diffusers' FLUX transformers take."""
    import torch

    packed = torch.pixel_unshuffle(inputs["sample"], patch_size)
    text_ids = torch.zeros(inputs["encoder_hidden_states"].shape[1], position_axes, device=packed.device)
    text_ids[:, 3:] = torch.arange(len(text_ids), device=packed.device)[:, None]
    conditions = {name: value for name, value in inputs.items() if name != "sample"}
    return conditions | {
        "hidden_states": packed.flatten(2).transpose(1, 2),
        "timestep": inputs["timestep"] / 1000,
        "img_ids": _image_ids(packed.shape[2], packed.shape[3], position_axes, packed.device),
        "txt_ids": text_ids,
        "return_dict": False,
    }


def unpack_latents(patches: Any, grid_height: int, patch_size: int) -> Any:
    """Turn FLUX's packed tokens back into latents of the shape [batch, channel, height, width]."""
    import torch

    return torch.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (grid_height, -1)), patch_size)
