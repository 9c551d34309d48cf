"""The transformer families in stock diffusers pipelines."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import diffusers
from transformers import AutoTokenizer

from engine_builder.core.errors import InputError, UnsupportedSystemError
from engine_builder.models.families.adapter import Adapter, PipelineParts
from engine_builder.models.families.common.weighted_tokens import CHUNK_CAPACITY, prompt_chunks, prompt_tokens
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.prompts import PLAIN_SYNTAX, WEIGHTED_SYNTAX
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.transformer import modules
from engine_builder.models.families.transformer.architecture import Architecture
from engine_builder.models.families.transformer.prompt_encoding import encode_for_flux, encode_for_sd3
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.language import T5, Qwen3
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.vae import Vae

_MUST_AGREE = ("in_channels", "joint_attention_dim", "guidance_embeds")
"""A user's pipeline shapes its inputs by these settings, so its transformer and the engine must have the same."""


class TransformerPipelines:
    PIPELINE_CLASSES: ClassVar[dict[str, str]]
    """The name of diffusers' pipeline for each task."""
    TRANSFORMER_ADAPTER: ClassVar[type[modules.TransformerAdapter]] = modules.PackedAdapter
    MAX_SEQUENCE_LENGTH: ClassVar[int] = 512
    """The pipeline cuts or pads a prompt to this many tokens for its last text encoder."""

    prompt_syntax = WEIGHTED_SYNTAX
    takes_true_cfg = False

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.tasks = tuple(self.PIPELINE_CLASSES)

    def load_tokenizer(self, folder: Path, settings: Mapping[str, str]) -> Any:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)

    def needs_mask(self, checkpoint: Checkpoint) -> bool:
        return False

    def _adapter(self, parts: PipelineParts, part: str, network: Network) -> Adapter:
        if isinstance(network, Clip):
            return modules.ClipAdapter(parts, part)
        if isinstance(network, T5):
            return modules.T5Adapter(parts, part)
        if isinstance(network, Qwen3):
            return modules.QwenAdapter(parts, part)
        if isinstance(network, Vae):
            return modules.FlowVaeAdapter(parts, part)
        return self.TRANSFORMER_ADAPTER(parts, part)

    def _adapters(self, parts: PipelineParts) -> dict[str, Adapter]:
        return {
            network.COMPONENT or part: self._adapter(parts, part, network)
            for part, network in parts.checkpoint.networks.items()
        }

    def make_pipeline(
        self, parts: PipelineParts, task: str, tokenizers: Mapping[str, Any], scheduler: Any, with_controlnet: bool
    ) -> Any:
        pipeline_class = getattr(diffusers, self.PIPELINE_CLASSES[task], None)
        if pipeline_class is None:
            title = parts.checkpoint.family.title
            raise UnsupportedSystemError(f"{title} needs a newer diffusers: pip install --upgrade diffusers")
        config = self._architecture.pipeline_config(parts.checkpoint.settings)
        components = {**self._adapters(parts), **tokenizers}
        for part, tokenizer_name in parts.checkpoint.family.TOKENIZERS.items():
            if part not in parts.checkpoint.networks:  # SD 3 runs without its T5.
                components |= {part: None, tokenizer_name: None}
        return pipeline_class(**components, **config, scheduler=scheduler)

    def apply_settings(self, pipe: Any, settings: Settings) -> None:
        if isinstance(pipe.vae, modules.FlowVaeAdapter):
            pipe.vae.apply_settings(settings)
        if "is_distilled" in pipe.config:
            pipe.register_to_config(is_distilled=settings.distilled)

    def replacements(
        self, pipe: Any, originals: Mapping[str, Any], parts: PipelineParts, engines: Collection[str]
    ) -> dict[str, Adapter]:
        checkpoint = parts.checkpoint
        self._check_transformer_matches(pipe, checkpoint, is_replaced="transformer" in originals)
        vae = originals.get("vae")

        def call(part: str, tensors: Mapping[str, Any]) -> Any:
            """Run a part on its engine. A half of the VAE that has none runs on the pipeline's own VAE."""
            if part in engines or vae is None:
                return parts.call(part, tensors)
            inputs = {name: value.to(vae.device, vae.dtype) for name, value in tensors.items()}
            return checkpoint.networks[part].forward(vae, inputs)[0]

        adapters = {}
        for part, network in checkpoint.networks.items():
            component = network.COMPONENT or part
            if component in originals:
                own_parts = dataclasses.replace(parts, call=call, dtype=originals[component].dtype)
                adapters[component] = self._adapter(own_parts, part, network)
        return adapters

    def _check_transformer_matches(self, pipe: Any, checkpoint: Checkpoint, is_replaced: bool) -> None:
        class_name = checkpoint.family.networks["transformer"].class_name
        accepted_classes = (class_name, self.TRANSFORMER_ADAPTER.__name__, "NoneType")
        if not hasattr(pipe, "transformer") or type(pipe.transformer).__name__ not in accepted_classes:
            raise InputError(f"A {type(pipe).__name__} has no {class_name}, so these engines are not for it.")
        if not is_replaced:
            return
        for setting, engine_value in checkpoint.networks["transformer"].config().items():
            if setting not in _MUST_AGREE:
                continue
            pipeline_value = pipe.transformer.config[setting]
            if pipeline_value != engine_value:
                raise InputError(
                    f"The pipeline's transformer has {setting} {pipeline_value}, "
                    f"and {checkpoint.name} has {engine_value}."
                )

    def clip_skip_in_uis(self, checkpoint: Checkpoint, clip_skip: int) -> int:
        """UIs count layers from the last, which is 1. SD 3 starts from the one before it."""
        return clip_skip + 2

    def check_clip_skip(self, checkpoint: Checkpoint, clip_skip: int) -> None:
        if clip_skip:
            raise InputError(f"--clip-skip does not apply to {checkpoint.family.title}.")

    def tokens_needed(self, checkpoint: Checkpoint, tokenizers: Mapping[str, Any], prompts: Sequence[str]) -> int:
        """Prompts are padded to one length, which every plan takes, so the smallest value is always enough."""
        return checkpoint.family.prompt_axis.shortest

    def prompt_capacity(self, tokens: int) -> int:
        return self.MAX_SEQUENCE_LENGTH

    def prompt_warnings(
        self, checkpoint: Checkpoint, tokenizers: Mapping[str, Any], prompts: Sequence[str]
    ) -> Iterator[str]:
        last_tokenizer = tokenizers[max(tokenizers)]
        if max(self._count_tokens(last_tokenizer, prompt) for prompt in prompts) > self.MAX_SEQUENCE_LENGTH:
            yield f"A prompt was cut to its first {self.MAX_SEQUENCE_LENGTH} tokens, which is all that the model reads."

    def _count_tokens(self, tokenizer: Any, prompt: str) -> int:
        """Count the tokens that the last text encoder needs for a prompt, with its end mark."""
        return len(prompt_tokens(tokenizer, prompt, self.prompt_syntax)) + 1


def _as_negative(encoded: Mapping[str, Any], batch_size: int) -> dict[str, Any]:
    """Return the pipeline's arguments that give a whole batch this one encoded prompt as its negative prompt."""
    return {f"negative_{name}": value.expand(batch_size, *value.shape[1:]) for name, value in encoded.items()}


class FluxPipelines(TransformerPipelines):
    PIPELINE_CLASSES = {"text2img": "FluxPipeline", "img2img": "FluxImg2ImgPipeline", "inpaint": "FluxInpaintPipeline"}

    takes_true_cfg = True

    def prompt_arguments(
        self,
        parts: PipelineParts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative_prompt: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        positive = encode_for_flux(parts, tokenizers, prompts, self.MAX_SEQUENCE_LENGTH)
        if negative_prompt is None:
            return positive
        negative = encode_for_flux(parts, tokenizers, [negative_prompt], self.MAX_SEQUENCE_LENGTH)
        return positive | _as_negative(negative, len(prompts))


class KleinPipelines(TransformerPipelines):
    """FLUX.2 klein's other pipelines take an image as a reference, which plans have no input for."""

    PIPELINE_CLASSES = {"text2img": "Flux2KleinPipeline"}

    prompt_syntax = PLAIN_SYNTAX

    def _count_tokens(self, tokenizer: Any, prompt: str) -> int:
        chat = [{"role": "user", "content": self.prompt_syntax.unescape(prompt)}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        return len(tokenizer(text, verbose=False).input_ids)

    def prompt_arguments(
        self,
        parts: PipelineParts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative_prompt: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        positive = {"prompt": [self.prompt_syntax.unescape(prompt) for prompt in prompts]}
        if negative_prompt is None:
            return positive
        # The pipeline takes a negative prompt only as embeddings.
        pipe = self.make_pipeline(parts, "text2img", tokenizers, scheduler=None, with_controlnet=False)
        negative = {"prompt_embeds": pipe.encode_prompt([self.prompt_syntax.unescape(negative_prompt)])[0]}
        return positive | _as_negative(negative, len(prompts))


class Sd3Pipelines(TransformerPipelines):
    PIPELINE_CLASSES = {
        "text2img": "StableDiffusion3Pipeline",
        "img2img": "StableDiffusion3Img2ImgPipeline",
        "inpaint": "StableDiffusion3InpaintPipeline",
    }
    TRANSFORMER_ADAPTER = modules.TransformerAdapter
    MAX_SEQUENCE_LENGTH = 256

    def check_clip_skip(self, checkpoint: Checkpoint, clip_skip: int) -> None:
        for part in ("text_encoder", "text_encoder_2"):
            layers = checkpoint.networks[part].config()["num_hidden_layers"]
            if self.clip_skip_in_uis(checkpoint, clip_skip) > layers:
                raise InputError(f"--clip-skip {clip_skip} leaves none of the {layers} layers of {part}.")

    def prompt_warnings(
        self, checkpoint: Checkpoint, tokenizers: Mapping[str, Any], prompts: Sequence[str]
    ) -> Iterator[str]:
        if "text_encoder_3" in checkpoint.networks:
            yield from super().prompt_warnings(checkpoint, tokenizers, prompts)
        elif any(len(prompt_chunks(tokenizers["tokenizer"], prompt, self.prompt_syntax)) > 1 for prompt in prompts):
            yield f"A prompt was cut to its first {CHUNK_CAPACITY} tokens, which is all that is read without a T5."

    def prompt_arguments(
        self,
        parts: PipelineParts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative_prompt: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        positive = encode_for_sd3(parts, tokenizers, prompts, self.MAX_SEQUENCE_LENGTH, clip_skip)
        if negative_prompt is None:
            return positive
        # diffusers skips no layer for the negative prompt.
        negative = encode_for_sd3(parts, tokenizers, [negative_prompt], self.MAX_SEQUENCE_LENGTH, clip_skip=0)
        return positive | _as_negative(negative, len(prompts))
