"""A transformer family in stock diffusers pipelines, which encode its prompts too."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

import diffusers
import torch
from transformers import AutoTokenizer

from engine_builder.core.errors import InputError, UnsupportedSystemError
from engine_builder.families.adapter import Parts
from engine_builder.families.family import Checkpoint, Settings
from engine_builder.families.stable_diffusion import pipeline as stable_diffusion
from engine_builder.families.transformer import modules
from engine_builder.families.transformer.definition import Transformer
from engine_builder.networks.clip import Clip
from engine_builder.networks.language import T5, Qwen3
from engine_builder.networks.network import CHUNK, Network
from engine_builder.networks.tiny_vae import TINY

_MUST_AGREE = ("in_channels", "joint_attention_dim", "guidance_embeds")
_ADAPTERS: dict[type[Network], Any] = {
    Clip: modules.ClipAdapter,
    T5: modules.T5Adapter,
    Qwen3: modules.QwenAdapter,
    **dict.fromkeys((*TINY, *TINY.values()), modules.VaeAdapter),
}


class Pipeline:
    TASKS: ClassVar[dict[str, str]]
    """The class of diffusers for each."""
    ADAPTER: ClassVar[type[modules.TransformerAdapter]] = modules.PackedAdapter
    LONGEST: ClassVar[int] = 512
    """Tokens of a prompt that its last text encoder is given."""

    WEIGHS = False

    patches_in = staticmethod(stable_diffusion.patches_in)

    def load_tokenizer(self, folder: Path, **settings: str) -> Any:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **settings)

    def needs_mask(self, checkpoint: Checkpoint) -> bool:
        return False

    def _adapters(self, parts: Parts, components: Collection[str] | None = None) -> dict[str, Any]:
        return {
            name: _ADAPTERS.get(type(network), self.ADAPTER)(parts, part)
            for part, network in parts.checkpoint.networks.items()
            if (name := network.COMPONENT or part) in (components or [name])
        }

    def make_pipeline(
        self, parts: Parts, task: str, tokenizers: Mapping[str, Any], scheduler: Any, controlled: bool
    ) -> Any:
        family = cast(Transformer, parts.checkpoint.family)
        if not hasattr(diffusers, self.TASKS[task]):
            raise UnsupportedSystemError(f"{family.title} needs a newer diffusers: pip install --upgrade diffusers")
        config = family.pipeline_config(parts.checkpoint.settings)
        return getattr(diffusers, self.TASKS[task])(
            **self._adapters(parts), **tokenizers, **config, scheduler=scheduler
        )

    def follow_settings(self, pipe: Any, settings: Settings) -> None:
        if isinstance(pipe.vae, modules.VaeAdapter):
            pipe.vae.follow(settings)
        if "is_distilled" in pipe.config:
            pipe.register_to_config(is_distilled=settings.distilled)

    def own_weights(self, part: str, module: Any) -> dict[str, torch.Tensor]:
        own = {name.replace(".base_layer", ""): value for name, value in module.state_dict().items()}
        return stable_diffusion.own_weights(part, module) | own

    def clip_skip_in_uis(self, checkpoint: Checkpoint, clip_skip: int) -> int:
        return clip_skip + 2

    def stand_ins(
        self, pipe: Any, originals: Mapping[str, Any], parts: Parts, engines: Collection[str]
    ) -> dict[str, Any]:
        checkpoint = parts.checkpoint
        kind = checkpoint.family.networks["transformer"].class_name
        if type(getattr(pipe, "transformer", ...)).__name__ not in (kind, "NoneType", self.ADAPTER.__name__):
            raise InputError(f"A {type(pipe).__name__} has no {kind}, so these engines are not for it.")
        if pipe.transformer is not None and "transformer" in originals:
            for name, ours in checkpoint.networks["transformer"].config().items():
                if name in _MUST_AGREE and (theirs := pipe.transformer.config[name]) != ours:
                    raise InputError(
                        f"The pipeline's transformer has {name} {theirs}, and {checkpoint.name} has {ours}."
                    )
        vae = originals.get("vae")

        def call(part: str, tensors: Mapping[str, Any]) -> Any:
            if part in engines or vae is None:
                return parts.call(part, tensors)
            given = {name: value.to(vae.device, vae.dtype) for name, value in tensors.items()}
            return checkpoint.networks[part].forward(vae, given)[0]  # the half of the VAE that has no engine

        placed: dict[str, Any] = {}
        for name, original in originals.items():
            placed |= self._adapters(dataclasses.replace(parts, call=call, dtype=original.dtype), [name])
        return placed

    def tokens_needed(self, tokenizers: Mapping[str, Any], texts: Sequence[str]) -> int:
        """Every plan takes the one length that prompts are padded to."""
        return CHUNK

    def unheeded(
        self,
        checkpoint: Checkpoint,
        tokenizers: Mapping[str, Any],
        texts: Sequence[str],
        negative: str,
        guidance: float,
    ) -> Iterator[str]:
        """What the model will not take notice of."""
        if checkpoint.settings.distilled:
            if negative:
                yield f"--negative-prompt does nothing, as {checkpoint.name} is distilled to run without one."
            if guidance > 1 and not checkpoint.networks["transformer"].config()["guidance_embeds"]:
                yield f"--guidance does nothing, as {checkpoint.name} is distilled to run without it."
        if any(self._length(tokenizers[max(tokenizers)], text) > self.LONGEST for text in (*texts, negative)):
            yield f"A prompt was cut to its first {self.LONGEST} tokens, which is all that the model reads."

    def _length(self, tokenizer: Any, text: str) -> int:
        return len(tokenizer(text, verbose=False).input_ids)

    def conditions(
        self,
        parts: Parts,
        tokenizers: Mapping[str, Any],
        prompts: Sequence[str],
        negative: str | None,
        tokens: int,
        clip_skip: int,
    ) -> dict[str, Any]:
        """The pipeline's arguments for these prompts. ``negative`` is None without guidance."""
        if clip_skip:
            raise InputError(f"--clip-skip does not apply to {parts.checkpoint.family.title}.")
        return {"prompt": list(prompts)}
