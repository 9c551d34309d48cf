"""Engines in memory, as the library hands them out. diffusers is imported only when a pipeline is asked for."""

import dataclasses
import os
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from engine_builder.addons.overlay import laid_over
from engine_builder.core.errors import InputError, needing_packages
from engine_builder.core.events import SILENT, Flag, Listener, Reporter
from engine_builder.families.added_tokens import add_token, added_to, spelled_out
from engine_builder.pipelines.tokenizers import load_tokenizers
from engine_builder.runtime.loader import Loader
from engine_builder.spec import Spec, on_disk

if TYPE_CHECKING:
    from engine_builder.families.adapter import Parts
    from engine_builder.pipelines.attachment import Attachment
    from engine_builder.pipelines.lora_methods import LoraMethods

_KEEP: Any = object()


class Loaded(Loader):
    """Callable parts by name. Get one from ``Engines.load``, and close it, or use ``with``, to free its memory."""

    def __init__(self, *args: Any) -> None:
        self._tokenizers: dict[str, Any] = {}
        self._pipelines: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """Each with the scheduler that it was given."""
        self._attachments: list[Attachment] = []
        self._loras: LoraMethods | None = None
        super().__init__(*args)

    def close(self) -> None:
        """Detach from any pipelines and free everything. Tensors that were returned stay valid."""
        with self._lock:
            while self._attachments:
                self._attachments.pop().detach()
            super().close()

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
        cancel: Flag | None = None,
    ) -> dict[str, int]:
        """Give swappable plans another model, LoRAs, VAE or weights, and return how many inputs changed in each part.

        What is left out stays, though another model brings its own revision and prediction type. ``loras=[]`` removes
        all, and ``vae=None`` goes back to the model's own. A failure or ``cancel`` leaves the old weights in use or, if
        their files are gone, parts that refuse to run.
        """
        given = {"loras": loras, "vae": vae, "embeddings": embeddings}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not _KEEP}
        for name, value in {"model": model, "revision": revision, "prediction_type": prediction_type}.items():
            if value is not None or model is not None:
                changes[name] = value
        with self._lock:
            spec = dataclasses.replace(self.spec, **changes)
            spec = spec if weights is None else laid_over(spec, self.checkpoint.family, weights)
            return self._swap_to(spec, Reporter(on_event, cancel))

    def _swap_to(self, spec: Spec, report: Reporter = SILENT) -> dict[str, int]:
        before = self.checkpoint.settings
        old, new = (on_disk(each).identity for each in (self.spec, spec))
        is_other = replace(old, loras=new.loras) != new
        # Whatever can fail comes before the weights change.
        tokenizers = self._tokenizers
        if is_other:
            tokenizers = load_tokenizers(spec, self._reopen(spec), self._report) if self._pipelines else {}
            for name, tokenizer in tokenizers.items():  # what load_textual_inversion added stays
                for token, vectors in added_to(self._tokenizers.get(name, tokenizer)).items():
                    if token not in self.checkpoint.embeddings:
                        add_token(tokenizer, token, vectors)
        if old.embeddings != new.embeddings and any(each.attached for each in self._attachments):
            raise InputError("An attached pipeline keeps its tokenizers. Use its load_textual_inversion().")
        changed = super()._swap_to(spec, report)
        self._tokenizers = tokenizers
        settings = self.checkpoint.settings
        for pipe, given in list(self._pipelines.items()):
            from engine_builder.pipelines.schedulers import make_scheduler, refit
            from engine_builder.pipelines.stock import link_tokenizers

            if pipe.scheduler is given:
                self._pipelines[pipe] = pipe.scheduler = make_scheduler(settings)
            elif settings != before:
                pipe.scheduler = refit(pipe.scheduler, settings)
            for name, tokenizer in tokenizers.items() if is_other else ():
                setattr(pipe, name, tokenizer)
            link_tokenizers(pipe, self.checkpoint)
            self.checkpoint.family.pipeline().follow_settings(pipe, settings)
        for attachment in self._attachments:
            if attachment.attached and settings != before:
                attachment._follow(settings)
        return changed

    @needing_packages()
    def pipeline(self, task: str = "text2img", *, controlnet: bool = True) -> Any:
        """A stock diffusers pipeline that runs on the engines. ``task`` is text2img, img2img or inpaint.

        Engines that have ControlNets give that task's ControlNet pipeline, unless ``controlnet`` is false.
        """
        from engine_builder.pipelines.stock import check_task, stock_pipeline

        check_task(self.checkpoint, task)  # before any tokenizer is fetched
        pipe = stock_pipeline(
            self._as_parts(), task, self.tokenizers(), controlnet and bool(self.checkpoint.controlnets)
        )
        self._pipelines[pipe] = pipe.scheduler
        self._serve_methods(pipe, self.checkpoint.networks)
        return pipe

    @needing_packages()
    def attach(self, pipe: Any) -> "Attachment":
        """Put the engines into a diffusers pipeline. ``detach()`` on the result, or leaving its ``with``, undoes it."""
        from engine_builder.pipelines.attachment import Attachment

        self._attachments = [attachment for attachment in self._attachments if attachment.attached]
        attachment = Attachment(pipe, self._as_parts(), self.keys(), self._report)
        self._attachments.append(attachment)
        attachment._guarded = list({*attachment._guarded, *self._serve_methods(pipe, self.keys(), attachment)})
        return attachment

    def _serve_methods(self, pipe: Any, ours: Collection[str], attachment: "Attachment | None" = None) -> list[str]:
        """Those that can be honoured, since all the parts that they reach are ``ours``. Returns their names."""
        from engine_builder.pipelines.inversion_method import load_textual_inversion
        from engine_builder.pipelines.lora_methods import METHODS, LoraMethods

        def load_inversion(
            pretrained_model_name_or_path: Any, token: Any = None, tokenizer: Any = None, **options: Any
        ) -> None:
            if attachment:
                attachment._own_tokenizers(self.checkpoint)
                copies = {id(each): attachment._placed[name] for name, each in attachment._originals.items()}
                tokenizer = copies.get(id(tokenizer), tokenizer)
            load_textual_inversion(pipe, self.checkpoint, pretrained_model_name_or_path, token, tokenizer, **options)

        family = self.checkpoint.family
        methods: dict[str, Any] = {}
        if family.TOKENIZERS.keys() & self.checkpoint.networks.keys() <= set(ours):
            methods["load_textual_inversion"] = load_inversion
            methods["_maybe_convert_prompt"] = spelled_out
            if self.spec.swappable and family.DENOISER in ours:
                self._loras = self._loras or LoraMethods(family, lambda: self.spec.loras, self.swap)
                methods |= {name: getattr(self._loras, name) for name in METHODS}
        vars(pipe).update(methods)
        return list(methods)

    def tokenizers(self) -> dict[str, Any]:
        """The model's tokenizers, under diffusers' names for them."""
        with self._lock:
            self._tokenizers = self._tokenizers or load_tokenizers(self.spec, self.checkpoint, self._report)
            return dict(self._tokenizers)

    def _as_parts(self) -> "Parts":
        from engine_builder.families.adapter import Parts

        profiles = {name: part.engine.profiles for name, part in self.items()}
        return Parts(self._call, self.check_finite, self.checkpoint, self.device, self.dtype, profiles, self._kept)
