"""``Loaded`` is what the library hands out for loaded engines. diffusers is imported only when a pipeline is wanted."""

import dataclasses
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from msgspec.structs import replace

from engine_builder.core.errors import InputError, explaining_missing_packages
from engine_builder.core.events import CancelFlag, Listener, Reporter
from engine_builder.models.addons.in_memory import with_weights_overlaid
from engine_builder.models.families.added_tokens import add_token, inversions_of
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.spec import Spec, without_in_memory_weights
from engine_builder.pipelines.tokenizers import load_tokenizers
from engine_builder.runtime.loader import Loader
from engine_builder.runtime.part import Part

if TYPE_CHECKING:
    from engine_builder.models.families.adapter import PipelineParts
    from engine_builder.pipelines.attachment import Attachment
    from engine_builder.pipelines.lora_methods import LoraMethods

_KEEP: Any = object()
"""The default of an argument of ``swap`` for which None has a meaning of its own."""


class Loaded(Mapping[str, Part]):
    """Callable parts by name. Get them from ``Engines.load``. Close them, or use ``with``, to free their memory."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader
        self._tokenizers: dict[str, Any] = {}
        self._pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
        """The pipelines that were made here, and those that were made from their components."""
        self._users_pipelines: weakref.WeakSet[Any] = weakref.WeakSet()
        """The pipelines that are attached, and those that were made from their components."""
        self._default_schedulers: weakref.WeakSet[Any] = weakref.WeakSet()
        """The schedulers that were made here. Any other is its user's choice."""
        self._attachments: list[Attachment] = []
        self._lora_methods: LoraMethods | None = None

    def __getitem__(self, part: str) -> Part:
        return self.loader.parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.loader.parts)

    def __len__(self) -> int:
        return len(self.loader.parts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def spec(self) -> Spec:
        """The model that is in use, as it was named."""
        return self.loader.spec

    @property
    def checkpoint(self) -> Checkpoint:
        """The model that is in use, as it was opened."""
        return self.loader.checkpoint

    @property
    def runtime(self) -> str:
        return self.loader.runtime.name

    @property
    def gpu(self) -> int | None:
        """The index of the GPU that the parts run on, or None for the CPU."""
        return self.loader.runtime.gpu

    @property
    def device(self) -> torch.device:
        return self.loader.runtime.device

    @property
    def dtype(self) -> torch.dtype:
        """The type in which a pipeline keeps its latents."""
        return self.loader.latent_dtype

    @property
    def activation_bytes(self) -> int:
        """The GPU memory that the parts now share for activations."""
        return self.loader.runtime.activation_bytes

    def check_finite(self) -> None:
        """Raise ``NumericsError`` if a part's last result on this thread was not finite. This waits for the GPU."""
        self.loader.check_finite()

    def release(self) -> None:
        """Free the GPU memory of weights and activations, until ``restore``. Tensors that were returned stay valid."""
        self.loader.release()

    def restore(self) -> None:
        """Take the memory back, and read the weights again. If that fails, the engines stay released."""
        self.loader.restore()

    def close(self) -> None:
        """Detach from any pipelines and free everything. Tensors that were returned stay valid."""
        with self.loader.lock:
            while self._attachments:
                self._attachments.pop().detach()
            self.loader.close()

    def swap(
        self,
        model: str | os.PathLike[str] | None = None,
        loras: Sequence[Any] | None = _KEEP,
        *,
        revision: str | None = None,
        prediction_type: str | None = None,
        weights: Any = None,
        vae: str | os.PathLike[str] | None = _KEEP,
        embeddings: Sequence[Any] | None = _KEEP,
        on_event: Listener | None = None,
        cancel: CancelFlag | None = None,
    ) -> dict[str, int]:
        """Give swappable plans another model, LoRAs, VAE or weights, and return how many inputs changed in each part.

        What is left out stays, though another model brings its own revision and prediction type. ``loras=[]`` removes
        all LoRAs, and ``vae=None`` goes back to the model's own. A failure or ``cancel`` leaves the old weights in use
        or, if their files are gone, parts that refuse to run.
        """
        add_ons = {"loras": loras, "vae": vae, "embeddings": embeddings}
        changes: dict[str, Any] = {name: value for name, value in add_ons.items() if value is not _KEEP}
        for name, value in {"model": model, "revision": revision, "prediction_type": prediction_type}.items():
            if value is not None or model is not None:
                changes[name] = value
        with self.loader.lock:
            spec = dataclasses.replace(self.spec, **changes)
            if weights is not None:
                spec = with_weights_overlaid(spec, self.checkpoint.family, weights)
            return self.swap_to(spec, None, Reporter(on_event, cancel))

    def swap_to(self, spec: Spec, checkpoint: Checkpoint | None, report: Reporter) -> dict[str, int]:
        """Swap in the model of a whole spec. ``checkpoint`` is that model, if the caller has opened it already."""
        with self.loader.lock:
            self.loader.check_can_swap()
            return self._swap_in(spec, checkpoint or self.loader.reopen(spec), report)

    def _swap_in(self, spec: Spec, checkpoint: Checkpoint, report: Reporter) -> dict[str, int]:
        """Swap in an opened model, and bring every pipeline that uses these engines up to date."""
        old = without_in_memory_weights(self.spec).identity
        new = without_in_memory_weights(spec).identity
        old_settings = self.checkpoint.settings
        # Whatever can fail comes before the weights change.
        same_inversions = checkpoint.embeddings == self.checkpoint.embeddings  # A LoRA's file may hold some.
        only_loras_differ = replace(old, loras=new.loras) == new and same_inversions
        tokenizers = self._tokenizers if only_loras_differ else self._tokenizers_for(spec, checkpoint)
        attachments = [attachment for attachment in self._attachments if attachment.attached]
        if attachments and old.embeddings != new.embeddings:
            raise InputError("An attached pipeline keeps its tokenizers. Use its load_textual_inversion().")
        if attachments and (added := checkpoint.embeddings.keys() - self.checkpoint.embeddings.keys()):
            report.warn(
                f"A LoRA holds the textual inversions {', '.join(sorted(added))}, and an attached pipeline keeps its "
                "tokenizers. To use them, attach the pipeline again."
            )

        changed_inputs = self.loader.swap_to(spec, checkpoint, report)
        self._tokenizers = tokenizers
        if not only_loras_differ:
            for pipe in list(self._pipelines):
                self._give_tokenizers(pipe)
        if checkpoint.settings != old_settings:
            for attachment in attachments:
                attachment._apply_settings(checkpoint.settings)
            attached = {attachment._pipe for attachment in attachments}
            for pipe in {*self._pipelines, *self._users_pipelines} - attached:
                self._give_settings(pipe)
        return changed_inputs

    def _tokenizers_for(self, spec: Spec, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load the next model's tokenizers, if a pipeline needs them, with what ``load_textual_inversion`` added."""
        if not self._pipelines:
            return {}
        tokenizers = load_tokenizers(spec, checkpoint, self.loader.report)
        for name, tokenizer in tokenizers.items():
            for token, vectors in inversions_of(self._tokenizers.get(name, tokenizer)).items():
                if token not in self.checkpoint.embeddings:
                    add_token(tokenizer, token, vectors)
        return tokenizers

    def _give_tokenizers(self, pipe: Any) -> None:
        """Give a pipeline the tokenizers of the model that was swapped in, for those text encoders that run here."""
        from engine_builder.pipelines.textual_inversion import text_adapters

        for name, encoder in text_adapters(pipe, self.checkpoint).items():
            if encoder.parts.pipelines is self._pipelines:
                setattr(pipe, name, self._tokenizers[name])
                encoder.tokenizer = self._tokenizers[name]

    def _give_settings(self, pipe: Any) -> None:
        """Give a pipeline the settings of the model that was swapped in. A sampler that its user chose is kept."""
        from engine_builder.models.families.adapter import adapter_in
        from engine_builder.pipelines.schedulers import make_scheduler, refit_scheduler

        family = self.checkpoint.family
        settings = self.checkpoint.settings
        denoiser = adapter_in(getattr(pipe, family.DENOISER, None))
        if denoiser is None or denoiser.parts.loras is not self._lora_methods:
            # The pipeline samples with another model, and has at most our VAE to bring up to date.
            vae: Any = adapter_in(getattr(pipe, "vae", None))
            if vae is not None and vae.parts.loras is self._lora_methods:
                vae.apply_settings(settings)
            return
        if pipe.scheduler in self._default_schedulers:
            pipe.scheduler = make_scheduler(settings)
            self._default_schedulers.add(pipe.scheduler)
        else:
            pipe.scheduler = refit_scheduler(pipe.scheduler, settings)
        family.pipeline().apply_settings(pipe, settings)

    @explaining_missing_packages()
    def pipeline(self, task: str = "text2img", *, controlnet: bool = True) -> Any:
        """Return a stock diffusers pipeline that runs on the engines. ``task`` is text2img, img2img or inpaint.

        Engines that have ControlNets give that task's ControlNet pipeline, unless ``controlnet`` is false.
        """
        from engine_builder.pipelines.stock import check_task, stock_pipeline

        check_task(self.checkpoint, task)  # This comes before any tokenizer is fetched.
        with_controlnet = controlnet and bool(self.checkpoint.controlnets)
        parts = dataclasses.replace(self.pipeline_parts(), pipelines=self._pipelines)
        pipe = stock_pipeline(parts, task, self.tokenizers(), with_controlnet)
        self._default_schedulers.add(pipe.scheduler)
        return pipe

    @explaining_missing_packages()
    def attach(self, pipe: Any) -> "Attachment":
        """Put the engines into a diffusers pipeline. ``detach()`` on the result, or leaving its ``with``, undoes it."""
        from engine_builder.pipelines.attachment import Attachment

        self._attachments = [attachment for attachment in self._attachments if attachment.attached]
        parts = dataclasses.replace(self.pipeline_parts(), pipelines=self._users_pipelines, borrows_tokenizers=True)
        attachment = Attachment(pipe, parts, self.keys(), bool(self.spec.vae), self.loader.report)
        self._attachments.append(attachment)
        return attachment

    def tokenizers(self) -> dict[str, Any]:
        """Return the model's tokenizers, under diffusers' names for them."""
        if tokenizers := self._tokenizers:  # The lock is held for as long as an image takes.
            return dict(tokenizers)
        with self.loader.lock:
            self._tokenizers = self._tokenizers or load_tokenizers(self.spec, self.checkpoint, self.loader.report)
            return dict(self._tokenizers)

    def pipeline_parts(self) -> "PipelineParts":
        """Return the parts in the form from which a family makes its pipelines."""
        from engine_builder.models.families.adapter import PipelineParts
        from engine_builder.pipelines.lora_methods import LoraMethods

        loader = self.loader
        with loader.lock:
            self._lora_methods = self._lora_methods or LoraMethods(loader, self.swap)
        return PipelineParts(
            call=loader.call_part,
            check_finite=loader.check_finite,
            checkpoint=loader.checkpoint,
            device=self.device,
            dtype=self.dtype,
            profiles={name: part.engine.profiles for name, part in self.items()},
            cached_modules=loader.cached_modules,
            loras=self._lora_methods,
            lock=loader.lock,
        )
