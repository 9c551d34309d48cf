"""The large text encoders: T5, and the first layers of Qwen3. Both pass the range of fp16."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from engine_builder.core.errors import InputError
from engine_builder.models.networks.axes import Axis, FixedPromptAxis
from engine_builder.models.networks.clip import CLIP_TOKENS
from engine_builder.models.networks.mmdit import Rope, apply_rope
from engine_builder.models.networks.network import Count, Depth, network_from_config
from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Sketch, SketchedNetwork, Value

MAX_PROMPT_TOKENS = 512
"""No model that uses these encoders was trained on a longer prompt."""
_T5_BUCKETS = 32
"""T5 learns one attention bias for each of this many ranges of distance between a query and a key."""


class LanguageModel(SketchedNetwork, frozen=True):
    """A text encoder that takes one prompt a call."""

    LIBRARY = "transformers"
    ROWS_PER_IMAGE = 0
    LARGE = True

    vocab_size: Count = 32128

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (
            FixedPromptAxis(
                shortest=CLIP_TOKENS, usual=MAX_PROMPT_TOKENS, longest=MAX_PROMPT_TOKENS, takes_any_length=True
            ),
        )

    def check_values(self, inputs: Mapping[str, Any]) -> None:
        input_ids = inputs["input_ids"]
        if input_ids.min() < 0 or input_ids.max() >= self.vocab_size:
            raise InputError(f"token ids must be below {self.vocab_size}.")

    def example(self, name: str, noise: Any) -> Any:
        if name == "input_ids":
            return noise.sigmoid() * (self.vocab_size - 1)
        return noise.new_ones(noise.shape)

    def _embed_tokens(self, sketch: Sketch, name: str, width: int) -> Value:
        table = sketch.weight(name, self.vocab_size, width)
        return table.op("Gather", sketch.inputs["input_ids"].transpose(1, 0))

    def _relative_positions(self, sketch: Sketch) -> Value:
        """Return how far each key comes after each query, as a matrix of the shape [query, key]."""
        positions = sketch.arange(sketch.inputs["input_ids"].length(1))
        return positions.op("Sub", positions.view(-1, 1))


class T5(LanguageModel, frozen=True, tag="t5"):
    """The encoder of T5 1.1, which FLUX.1 and SD3 use."""

    KEY_FIELDS = ("vocab_size", "d_model", "d_ff", "d_kv", "num_heads", "num_layers", "layer_norm_epsilon")
    CLASS = "T5EncoderModel"

    d_model: Count = 512
    d_ff: Count = 2048
    d_kv: Count = 64
    num_heads: Count = 8
    num_layers: Depth = 6
    layer_norm_epsilon: float = 1e-6

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        activation = config.get("dense_act_fn", "gelu_new")
        is_gated = config.get("is_gated_act") or config.get("feed_forward_proj") == "gated-gelu"
        if not is_gated or activation not in ("gelu_new", "gelu_pytorch_tanh"):
            raise InputError("only T5 1.1 is supported, whose feed_forward_proj is gated-gelu")
        fixed = {
            "model_type": "t5",
            "relative_attention_num_buckets": _T5_BUCKETS,
            "relative_attention_max_distance": 128,
        }
        return network_from_config(cls, config, fixed)

    def config(self) -> dict[str, Any]:
        return super().config() | {"model_type": "t5", "feed_forward_proj": "gated-gelu"}

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("input_ids", "int32", ("batch", "tokens")),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("last_hidden_state", precision, ("batch", "tokens", self.d_model)),)

    def head_sizes(self) -> set[int]:
        return {self.d_kv}

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        hidden_states = self._embed_tokens(sketch, "shared.weight", self.d_model)
        position_bias = self._position_bias(sketch)
        for index in range(self.num_layers):
            name = f"encoder.block.{index}.layer"
            normed = sketch.rms_norm(hidden_states, f"{name}.0.layer_norm", self.layer_norm_epsilon)
            hidden_states += self._self_attention(sketch, normed, f"{name}.0.SelfAttention", position_bias)
            normed = sketch.rms_norm(hidden_states, f"{name}.1.layer_norm", self.layer_norm_epsilon)
            hidden_states += self._feed_forward(sketch, normed, f"{name}.1.DenseReluDense")
        normed = sketch.rms_norm(hidden_states, "encoder.final_layer_norm", self.layer_norm_epsilon)
        return [normed.transpose(1, 0, 2)]

    def _position_bias(self, sketch: Sketch) -> Value:
        """Return the bias that every layer adds to its attention scores, in the shape [1, head, query, key]."""
        distances = range(-MAX_PROMPT_TOKENS, MAX_PROMPT_TOKENS)
        bucket_table = tuple(_relative_position_bucket(distance) for distance in distances)
        buckets = sketch.op("Gather", bucket_table, self._relative_positions(sketch) + MAX_PROMPT_TOKENS)
        name = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        bias_table = sketch.weight(name, _T5_BUCKETS, self.num_heads)
        return bias_table.op("Gather", buckets).transpose(2, 0, 1).op("Unsqueeze", (0,))

    def _self_attention(self, sketch: Sketch, states: Value, name: str, position_bias: Value) -> Value:
        inner_width = self.num_heads * self.d_kv

        def project(layer: str) -> Value:
            projected = sketch.linear(states, f"{name}.{layer}", inner_width, bias=False)
            return projected.view(0, 0, self.num_heads, self.d_kv)

        attended = sketch.attention(project("q"), project("k"), project("v"), position_bias, scale=1.0)
        return sketch.linear(attended.view(0, 0, inner_width), f"{name}.o", self.d_model, bias=False)

    def _feed_forward(self, sketch: Sketch, states: Value, name: str) -> Value:
        gate = sketch.linear(states, f"{name}.wi_0", self.d_ff, bias=False)
        value = sketch.linear(states, f"{name}.wi_1", self.d_ff, bias=False)
        return sketch.linear(gate.gelu() * value, f"{name}.wo", self.d_model, bias=False)

    def module(self) -> Any:
        from transformers import T5Config, T5EncoderModel

        module = T5EncoderModel(T5Config.from_dict(self.config()))
        del module.encoder.embed_tokens  # It is only another name for the weight called shared.
        return module

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        embeddings = module.shared(inputs["input_ids"])
        outputs = module.encoder(inputs_embeds=embeddings, attention_mask=inputs.get("attention_mask"))
        return (outputs[0],)


def _relative_position_bucket(relative_position: int) -> int:
    """Return T5's bucket for a key that comes this far after its query.

    There are sixteen in each direction: one for each distance below 8, and then two for each doubling.
    """
    distance = abs(relative_position)
    bucket = distance if distance < 8 else min(15, (distance * distance).bit_length() + 1)
    return bucket + 16 if relative_position > 0 else bucket


class Qwen3(LanguageModel, frozen=True, tag="qwen3"):
    """The text encoder of FLUX.2 klein, which joins the states after three of its layers. Later ones never run."""

    KEY_FIELDS = (
        "vocab_size",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "rms_norm_eps",
        "rope_theta",
    )
    CLASS = "Qwen3ForCausalLM"
    OUTPUT_LAYERS = (9, 18, 27)
    """The output joins the hidden states after each of these numbers of layers."""

    vocab_size: Count = 151936
    hidden_size: Count = 4096
    intermediate_size: Count = 22016
    num_attention_heads: Count = 32
    num_key_value_heads: Count = 32
    head_dim: Count = 128
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        fixed = {
            "model_type": "qwen3",
            "hidden_act": "silu",
            "attention_bias": False,
            "use_sliding_window": False,
            "rope_scaling": None,
            "rope_type": "default",
        }
        rope_parameters = dict(config.get("rope_parameters") or {})
        qwen = network_from_config(cls, {**config, **rope_parameters}, fixed)
        is_too_shallow = config.get("num_hidden_layers", 32) <= cls.OUTPUT_LAYERS[-1]
        if is_too_shallow or qwen.num_attention_heads % qwen.num_key_value_heads:
            raise InputError(f"it needs more than {cls.OUTPUT_LAYERS[-1]} layers, and heads that share keys evenly")
        return qwen

    def config(self) -> dict[str, Any]:
        """Return a config with one more layer than is read, since transformers norms the state of the last."""
        settings = {"model_type": "qwen3", "num_hidden_layers": self.OUTPUT_LAYERS[-1] + 1, "tie_word_embeddings": True}
        return super().config() | settings

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return tuple(Tensor(name, "int32", ("batch", "tokens")) for name in ("input_ids", "attention_mask"))

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("hidden_states", precision, ("batch", "tokens", len(self.OUTPUT_LAYERS) * self.hidden_size)),)

    def head_sizes(self) -> set[int]:
        return {self.head_dim}

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        rope = self._rope(sketch)
        mask = self._causal_mask(sketch)
        hidden_states = self._embed_tokens(sketch, "model.embed_tokens.weight", self.hidden_size)
        all_hidden_states = [hidden_states]
        for index in range(self.OUTPUT_LAYERS[-1]):
            name = f"model.layers.{index}"
            normed = sketch.rms_norm(hidden_states, f"{name}.input_layernorm", self.rms_norm_eps)
            hidden_states += self._self_attention(sketch, normed, f"{name}.self_attn", rope, mask)
            normed = sketch.rms_norm(hidden_states, f"{name}.post_attention_layernorm", self.rms_norm_eps)
            hidden_states += self._feed_forward(sketch, normed, f"{name}.mlp")
            all_hidden_states.append(hidden_states)
        output_states = [all_hidden_states[index] for index in self.OUTPUT_LAYERS]
        return [sketch.concat(-1, *output_states).transpose(1, 0, 2)]

    def _rope(self, sketch: Sketch) -> Rope:
        """Compute rotary embeddings that pair the first half of a head's channels with the second half."""
        half = self.head_dim // 2
        frequencies = tuple(math.pow(self.rope_theta, -(channel % half) / half) for channel in range(self.head_dim))
        positions = sketch.arange(sketch.inputs["input_ids"].length(1))
        angles = positions.to("fp32").view(-1, 1, 1, 1) * frequencies
        return Rope(
            cosines=angles.op("Cos"),
            sines=angles.op("Sin") * ((-1.0,) * half + (1.0,) * half),
            partners=(*range(half, self.head_dim), *range(half)),
        )

    def _causal_mask(self, sketch: Sketch) -> Value:
        """Return a mask to add to the attention scores. It hides padding, and every key that follows its query."""
        is_padding = sketch.inputs["attention_mask"].to("fp32").view(0, 1, 1, -1) * -1.0 + 1.0
        is_future = self._relative_positions(sketch).to("fp32").op("Clip", 0.0, 1.0)
        return (is_future + is_padding) * -1e30

    def _self_attention(self, sketch: Sketch, states: Value, name: str, rope: Rope, mask: Value) -> Value:
        """Apply grouped-query attention, in which several heads of queries share one head of keys and values."""

        def project(layer: str, heads: int) -> Value:
            projected = sketch.linear(states, f"{name}.{layer}", heads * self.head_dim, bias=False)
            return projected.view(0, 0, heads, self.head_dim)

        def repeat_kv(heads: Value) -> Value:
            group_size = self.num_attention_heads // self.num_key_value_heads
            return heads.op("Gather", tuple(head // group_size for head in range(self.num_attention_heads)), axis=2)

        query = project("q_proj", self.num_attention_heads)
        query = apply_rope(sketch.rms_norm(query, f"{name}.q_norm", self.rms_norm_eps), rope)
        key = project("k_proj", self.num_key_value_heads)
        key = repeat_kv(apply_rope(sketch.rms_norm(key, f"{name}.k_norm", self.rms_norm_eps), rope))
        value = repeat_kv(project("v_proj", self.num_key_value_heads))
        attended = sketch.attention(query, key, value, mask).view(0, 0, self.num_attention_heads * self.head_dim)
        return sketch.linear(attended, f"{name}.o_proj", self.hidden_size, bias=False)

    def _feed_forward(self, sketch: Sketch, states: Value, name: str) -> Value:
        gate = sketch.linear(states, f"{name}.gate_proj", self.intermediate_size, bias=False)
        value = sketch.linear(states, f"{name}.up_proj", self.intermediate_size, bias=False)
        return sketch.linear(gate.silu() * value, f"{name}.down_proj", self.hidden_size, bias=False)

    def module(self) -> Any:
        import torch
        from transformers import Qwen3Config, Qwen3Model

        model = Qwen3Model(Qwen3Config.from_dict(self.config() | {"num_hidden_layers": self.OUTPUT_LAYERS[-1]}))
        model.norm = torch.nn.Identity()
        # The rotary frequencies are not weights that are loaded later, so they cannot be left on the meta device.
        with torch.device("cpu"):
            model.rotary_emb = type(model.rotary_emb)(model.config)
        return torch.nn.ModuleDict({"model": model})

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        import torch

        states = module.model(**inputs, output_hidden_states=True, use_cache=False).hidden_states
        return (torch.cat([states[index] for index in self.OUTPUT_LAYERS], dim=-1),)
