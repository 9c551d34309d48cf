"""The text encoder of CLIP, in all the sizes that diffusion models use."""

import inspect
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from engine_builder.core.errors import InputError
from engine_builder.models.networks.layers import Shapes, linear, norm
from engine_builder.models.networks.network import Count, Depth, Network, network_from_config
from engine_builder.models.networks.shapes import Tensor

CLIP_TOKENS = 77
"""CLIP reads this many tokens at once. A longer prompt is encoded as several chunks, whose results are joined."""
MAX_CLIP_CHUNKS = 16


class Clip(Network, frozen=True, tag="clip"):
    """Its plan returns the states after every layer, plain and normed, so that one plan serves any ``clip_skip``."""

    KEY_FIELDS = (
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_hidden_layers",
        "vocab_size",
        "hidden_act",
        "layer_norm_eps",
        "projection_dim",
    )
    LIBRARY = "transformers"
    BLOCKS = ("CLIPEncoderLayer",)
    EMBEDDING_WEIGHT = "text_model.embeddings.token_embedding.weight"

    hidden_size: Count = 512
    intermediate_size: Count = 2048
    num_attention_heads: Count = 8
    num_hidden_layers: Depth = 12
    vocab_size: Count = 49408
    hidden_act: Literal["quick_gelu", "gelu"] = "quick_gelu"
    layer_norm_eps: float = 1e-5
    projection_dim: Annotated[int, Meta(ge=0)] = 0
    """The width of ``text_embeds``. It is 0 for an encoder with no projection."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any], projection: bool = False) -> Self:
        """Read a transformers config. Every one has a ``projection_dim``, which counts only with ``projection``."""
        projection_dim = config.get("projection_dim", 512) if projection else 0
        clip = network_from_config(
            cls,
            {**config, "projection_dim": projection_dim},
            {"max_position_embeddings": CLIP_TOKENS, "model_type": "clip_text_model"},
        )
        if clip.hidden_size % clip.num_attention_heads:
            raise InputError(f"hidden_size {clip.hidden_size} does not divide into {clip.num_attention_heads} heads")
        return clip

    @property
    def class_name(self) -> str:
        return "CLIPTextModelWithProjection" if self.projection_dim else "CLIPTextModel"

    def config(self) -> dict[str, Any]:
        return super().config() | {
            "model_type": "clip_text_model",
            "max_position_embeddings": CLIP_TOKENS,
            "eos_token_id": 2,
        }

    def weights(self) -> Shapes:
        width = self.hidden_size
        shapes: Shapes = {
            "text_model.embeddings.token_embedding.weight": (self.vocab_size, width),
            "text_model.embeddings.position_embedding.weight": (CLIP_TOKENS, width),
        }
        for index in range(self.num_hidden_layers):
            layer = f"text_model.encoder.layers.{index}"
            for projection in ("q", "k", "v", "out"):
                shapes |= linear(f"{layer}.self_attn.{projection}_proj", width, width)
            shapes |= norm(f"{layer}.layer_norm1", width) | norm(f"{layer}.layer_norm2", width)
            shapes |= linear(f"{layer}.mlp.fc1", width, self.intermediate_size)
            shapes |= linear(f"{layer}.mlp.fc2", self.intermediate_size, width)
        shapes |= norm("text_model.final_layer_norm", width)
        if self.projection_dim:
            shapes |= linear("text_projection", width, self.projection_dim, bias=False)
        return shapes

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return (Tensor("input_ids", "int32", ("batch", CLIP_TOKENS)),)

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        all_layers = ("batch", self.num_hidden_layers + 1, CLIP_TOKENS, self.hidden_size)
        outputs = [
            Tensor("last_hidden_state", precision, ("batch", CLIP_TOKENS, self.hidden_size)),
            Tensor("hidden_states", precision, all_layers),
            Tensor("normed_hidden_states", precision, all_layers),
        ]
        if self.projection_dim:
            outputs.append(Tensor("text_embeds", precision, ("batch", self.projection_dim)))
        return tuple(outputs)

    def head_sizes(self) -> set[int]:
        return {self.hidden_size // self.num_attention_heads}

    def module(self) -> Any:
        from transformers import CLIPTextConfig, CLIPTextModelWithProjection

        settings = msgspec.structs.asdict(self) | {"projection_dim": self.projection_dim or 1}
        config = CLIPTextConfig(**settings)
        config._attn_implementation = "sdpa"
        module = CLIPTextModelWithProjection(config)
        if not self.projection_dim:
            del module.text_projection
        return module

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        import torch

        input_ids = inputs["input_ids"]
        model = module.text_model
        # The layers are called directly, so that causality is a flag on the attention and not a mask tensor.
        states = [model.embeddings.token_embedding(input_ids) + model.embeddings.position_embedding.weight]
        for layer in model.encoder.layers:
            states.append(_run_causal_layer(layer, states[-1], inputs.get("attention_mask")))
        hidden_states = torch.stack(states, dim=1)
        normed_hidden_states = model.final_layer_norm(hidden_states)
        last_hidden_state = normed_hidden_states[:, -1]
        if not self.projection_dim:
            return last_hidden_state, hidden_states, normed_hidden_states
        # The pooled prompt is the state at the end token, which has the highest id.
        end_position = input_ids.float().argmax(dim=1)
        is_end = torch.arange(CLIP_TOKENS, device=input_ids.device) == end_position[:, None]
        pooled = (last_hidden_state * is_end.to(last_hidden_state.dtype)[:, :, None]).sum(dim=1)
        return last_hidden_state, hidden_states, normed_hidden_states, module.text_projection(pooled)

    def check_values(self, inputs: Mapping[str, Any]) -> None:
        input_ids = inputs["input_ids"]
        if input_ids.min() < 0 or input_ids.max() >= self.vocab_size:
            raise InputError(f"token ids must be below {self.vocab_size}.")

    def example(self, name: str, noise: Any) -> Any:
        return noise.sigmoid() * min(500, self.vocab_size - 1)


def _run_causal_layer(layer: Any, hidden_states: Any, attention_mask: Any) -> Any:
    """Run one encoder layer with causal attention. Only the torch module is ever given an ``attention_mask``."""
    # A layer of transformers 4 has no is_causal flag. It takes only a mask, and returns a tuple.
    is_transformers_4 = "causal_attention_mask" in inspect.signature(layer.forward).parameters
    if attention_mask is None and not is_transformers_4:
        return layer(hidden_states, None, is_causal=True)
    mask = hidden_states.new_full((CLIP_TOKENS, CLIP_TOKENS), -math.inf).triu(1).expand(len(hidden_states), 1, -1, -1)
    if attention_mask is not None:
        mask = mask.masked_fill(attention_mask[:, None, None] == 0, -math.inf)
    if is_transformers_4:
        return layer(hidden_states, None, mask)[0]
    return layer(hidden_states, mask)
