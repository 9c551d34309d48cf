"""Attach engines to a diffusers pipeline that the user made."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import torch
from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.models.families.adapter import TORCH_ADVICE, Adapter, PipelineParts
from engine_builder.models.families.common.torch_modules import module_weights, patches_in
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.settings import Settings
from engine_builder.models.networks.tiny_vae import TinyVae
from engine_builder.pipelines.overrides import watch_pipelines
from engine_builder.pipelines.schedulers import refit_scheduler
from engine_builder.pipelines.textual_inversion import copy_borrowed_tokenizers, link_tokenizers, text_adapters
from engine_builder.pipelines.tokenizers import with_embeddings
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.weight import Weight, Weights


class Attachment:
    """Engines that were put into a pipeline. It keeps the components that they replaced, for ``detach``."""

    def __init__(
        self, pipe: Any, parts: PipelineParts, engines: Collection[str], has_other_vae: bool, report: Reporter
    ) -> None:
        checkpoint = parts.checkpoint
        components = {}
        for part in engines:
            network = checkpoint.networks[part]
            components[part] = network.COMPONENT or network.KIND or part
        self._pipe = pipe
        self._originals: dict[str, Any] = {}
        for name in components.values():
            original = getattr(pipe, name, None)
            if original is not None:
                self._originals[name] = original
        if any(isinstance(module, Adapter) for module in self._originals.values()):
            raise InputError("This pipeline already runs on engines. Detach those first.")
        _check_no_part_is_lacking(checkpoint, engines)
        pipeline_support = checkpoint.family.pipeline()
        self._replacements: dict[str, Any] = pipeline_support.replacements(pipe, self._originals, parts, engines)
        _check_same_images(pipe, checkpoint, components, has_other_vae, report)
        watch_pipelines()
        module: Any
        for name, module in self._replacements.items():
            if getattr(self._originals[name], "use_tiling", False):
                module.use_tiling = True
                module.tile_sample_min_size = self._originals[name].tile_sample_min_size
            setattr(pipe, name, module)
        link_tokenizers(pipe, checkpoint)
        self._text_adapters = text_adapters(pipe, checkpoint)
        if checkpoint.embeddings:
            copy_borrowed_tokenizers(pipe, checkpoint)
            with_embeddings(pipe.components, checkpoint)

    @property
    def attached(self) -> bool:
        """Whether the engines are still in the pipeline."""
        return self._pipe is not None

    def _apply_settings(self, settings: Settings) -> None:
        """Update the scheduler and the modules after a swap that changed the model's sampling settings."""
        self._originals.setdefault("scheduler", self._pipe.scheduler)
        scheduler = refit_scheduler(self._pipe.scheduler, settings)
        self._replacements["scheduler"] = scheduler
        self._pipe.scheduler = scheduler
        for module in self._replacements.values():
            if hasattr(module, "apply_settings"):
                module.apply_settings(settings)

    def detach(self) -> None:
        """Put the pipeline's own components and methods back. A component that was assigned meanwhile stays."""
        for name, encoder in self._text_adapters.items():
            if encoder.borrowed_tokenizer is not None and getattr(self._pipe, name) is encoder.tokenizer:
                vars(self._pipe)[name] = encoder.borrowed_tokenizer
        for name, original in self._originals.items():
            if getattr(self._pipe, name) is self._replacements[name]:
                setattr(self._pipe, name, original)
        self._originals = {}
        self._replacements = {}
        self._text_adapters = {}
        self._pipe = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()


def _check_no_part_is_lacking(checkpoint: Checkpoint, engines: Collection[str]) -> None:
    """Check that the engines include every part that cannot be left to the pipeline's own modules."""
    has_tiny_vae = any(isinstance(network, TinyVae) for network in checkpoint.networks.values())
    attached_halves = set(checkpoint.family.AUTOENCODER).intersection(engines)
    if has_tiny_vae and len(attached_halves) == 1:
        raise InputError("A tiny autoencoder scales its latents in its own way, so attach both halves or neither.")
    for vectors_by_part in checkpoint.embeddings.values():
        if any(part not in engines for part in vectors_by_part):
            raise InputError("The pipeline's own text encoders would not know the embeddings. Build those parts too.")


def _check_same_images(
    pipe: Any, checkpoint: Checkpoint, components: Mapping[str, str], has_other_vae: bool, report: Reporter
) -> None:
    """Refuse a pipeline whose images the engines would change, other than by the add-ons that their spec names."""
    for part, name in components.items():
        module = getattr(pipe, name, None)
        if module is None:
            if checkpoint.networks[part].KIND:
                report.warn(f"The pipeline takes no ControlNet, so {part} is not used.")
            continue
        if hasattr(module, "nets"):
            if len(module.nets) != len(checkpoint.controlnets):
                raise InputError(
                    f"The pipeline has {len(module.nets)} ControlNets, and the engines {len(checkpoint.controlnets)}."
                )
            module = module.nets[checkpoint.controlnets.index(part)]
        if patches := patches_in(module):
            raise InputError(
                f"The pipeline's {name} has {' and '.join(patches)}, which an engine would not run.",
                f"Load any LoRA after attaching, or use accelerate(). {TORCH_ADVICE}",
            )
        if has_other_vae and part in checkpoint.family.AUTOENCODER:
            continue
        state_dict = module_weights(part, module)
        if any(value.is_meta for value in state_dict.values()):  # It has no weights to lose.
            continue
        if part not in checkpoint.weights:
            report.warn(f"The weights of the pipeline's {name} cannot be compared with the engines', which will run.")
        elif differing := _differing_weight(state_dict, checkpoint.weights[part]):
            raise InputError(
                f"The weights of the pipeline's {name} differ from those of {checkpoint.name}, as {differing} shows.",
                "Give swappable engines the pipeline's own with swap(weights=pipe), or build with Spec(pipe).",
            )
    needed = checkpoint.settings.scheduler.get("prediction_type", "epsilon")
    own = pipe.scheduler.config.get("prediction_type", "epsilon")
    if checkpoint.family.DENOISER in components and own != needed and not checkpoint.settings.flow:
        raise InputError(
            f"The pipeline's scheduler has prediction_type {own}, and the engines' model has {needed}.",
            "Correct the scheduler, or give Spec the prediction_type.",
        )


def _differing_weight(state_dict: Mapping[str, torch.Tensor], engine_weights: Weights) -> str | None:
    """Name a weight that the module lacks, or in which it differs by more than rounding. LoRAs may be fused or not."""
    read = WeightReader("fp32")

    def is_close(value: torch.Tensor, name: str, weight: Weight) -> bool:
        expected = torch.from_numpy(read(name, weight))
        tolerance = 2 * max(torch.finfo(value.dtype).eps, torch.finfo(torch.half).eps)
        return value.shape == expected.shape and bool(
            (value.float().cpu() - expected).norm() <= tolerance * expected.norm()
        )

    for name, weight in engine_weights.items():
        if weight.is_unused or "_ip." in name:
            continue
        forms = dict.fromkeys((replace(weight, deltas=()), weight))
        if name not in state_dict or not any(is_close(state_dict[name], name, form) for form in forms):
            return name
    return None
