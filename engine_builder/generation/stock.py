"""A transformer of no named family. It runs in its stock diffusers pipeline, with its blocks on plans."""

import contextlib
import dataclasses
import functools
import math
import types
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from engine_builder.cache.block_bundle import is_block_bundle, with_bundle
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import FileState, absolute, read_json
from engine_builder.generation.context import Context
from engine_builder.generation.model import OpenedModel, Placement
from engine_builder.generation.parameters import Parameters, flag_of
from engine_builder.generation.signature import (
    ARGUMENT_NAMES,
    Signature,
    check_draws,
    read_signature,
    signature_for_task,
)
from engine_builder.models.addons.lora_files import lora_files
from engine_builder.models.any_transformer import (
    NOISE_LEVEL,
    check_block_options,
    config_source,
    fetch_pipeline_weights,
)
from engine_builder.models.checkpoints.pipeline_call import clip_length, own_fps, own_size
from engine_builder.models.checkpoints.pipeline_index import INDEX_FILES, PipelineIndex
from engine_builder.models.families.prompts import PLAIN_SYNTAX, PromptSyntax
from engine_builder.models.families.settings import SCHEDULER, Settings
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.jobs import ensure_blocks
from engine_builder.plans.fit import check_plan_runs_on, gpu_to_run_on
from engine_builder.plans.target import choose_target, stock_float_type
from engine_builder.runtime.memory_verdict import MemoryEstimate
from engine_builder.weights.files import read_index, read_outlines

_OFF = {"negative_prompt": "", "true_cfg_scale": 1.0, "clip_skip": 0}
"""At these values an option asks for nothing, so a pipeline that lacks it loses nothing."""
_CLIP_SIDE_STEP = 32
_Files = tuple[Path, tuple[tuple[str, Path], ...], Hashable]
"""A model's folder, its single files by their components, and the states of all their files."""


class StockModel(OpenedModel):
    side_step = 16

    def __init__(self, options: dict[str, Any], context: Context, index: PipelineIndex) -> None:
        super().__init__(options, context)
        self.spec, self.store = with_bundle(self.spec, context.cache.store)
        if is_block_bundle(self.spec.model) and context.runtime == "tensorrt":
            check_plan_runs_on(choose_target(self.spec), gpu_to_run_on(self.spec.device), any_driver=True)
        self.index = index
        self.signature = read_signature(index)
        check_draws(self.signature, str(self.spec.model))
        self.title = self.signature.name
        self.edits = self.signature.edits or self.signature.makes_video
        self.makes_video = clip_length(self.signature.defaults, self.spec.frames, self.title) is not None
        self.side_step = _CLIP_SIDE_STEP if self.makes_video else self.side_step
        check_block_options(self.spec, also=["loras"])
        if options.get("swappable") is False:
            raise InputError(f"--baked does not apply to {self.title}, which runs on block plans.", "Leave it out.")
        for lora in self.spec.loras:
            for path in lora_files(absolute(lora.path)):
                read_index(path, context.cache.store.memo)  # A bad file is refused before the model is loaded.
        if source := config_source(self.spec, context.cache.store.memo):
            _say_what_completes(self.spec, str(source.model), index, context.report)
        configs = [read_json(index.folder / name / "config.json") for name in index.transformers]
        self.embeds_guidance = any(config.get("guidance_embeds") for config in configs)

    @property
    def prompt_syntax(self) -> PromptSyntax:
        return PLAIN_SYNTAX

    @property
    def takes_true_cfg(self) -> bool:
        return self.signature.takes("true_cfg_scale")

    @property
    def default_size(self) -> Size:
        return self.spec.size_ranges[0].opt or own_size(self.signature.defaults)

    def signature_for(self, params: Parameters) -> Signature:
        return signature_for_task(self.signature, params.task)

    def _size_to_pass(self, params: Parameters) -> Size | None:
        """Return the size for a request that names none, or None if the pipeline's own choice is right."""
        signature = self.signature_for(params)
        if params.image is not None and (params.mask is not None or not signature.edits):
            return params.image_size(self.side_step)
        if self.spec.opt_size or params.upscale > 1:
            return self.default_size
        sides = [signature.defaults.get(side) or 0 for side in Size._fields]
        area = math.prod(sides) if self.makes_video else signature.defaults.get("max_area")
        if params.image is not None and area:  # The pipeline would stretch the image to a shape of its own.
            scale = math.sqrt(area / math.prod(params.image.size))
            return Size(*(max(1, round(side * scale) // self.side_step) * self.side_step for side in params.image.size))
        return None

    def defaults(self, params: Parameters) -> dict[str, Any]:
        own = self.signature_for(params).defaults
        fields = ["steps", "guidance"]
        fields += ["strength"] * (params.image is not None)
        fields += ["true_cfg_scale"] * bool(params.negative_prompt)  # diffusers uses it only with one.
        defaults = {field: own[name] for field in fields if own.get(name := ARGUMENT_NAMES[field]) is not None}
        if "size" not in params.given:
            defaults["size"] = self._size_to_pass(params) or self.default_size
        return defaults | (self._clip_defaults(params) if self.makes_video else {})

    def _clip_defaults(self, params: Parameters) -> dict[str, Any]:
        """A clip's first frame is at time 0, so that whole seconds give the 4n + 1 or 8n + 1 that VAEs work in."""
        signature = self.signature_for(params)
        fps = params.fps or own_fps(signature.pipeline_class, signature.defaults)
        seconds = params.seconds
        if not seconds and not self.spec.frames and any("duration" in name for name in self.index.components):
            seconds = signature.defaults.get("max_seconds")  # It chooses a length as it runs, of at most this.
        frames = round(seconds * fps) + 1 if seconds else self.spec.frames
        return {"fps": fps, "frames": clip_length(signature.defaults, frames, self.title)}

    def passes(self, field: str, params: Parameters) -> bool:
        signature = self.signature_for(params)
        if field == "frames":
            return bool(self.spec.frames or params.seconds)
        if field not in ARGUMENT_NAMES:
            return field in params.given
        if not signature.takes(ARGUMENT_NAMES[field]):
            return False
        if field in params.given:
            return True
        if field == "size":
            return self._size_to_pass(params) is not None
        return signature.defaults[ARGUMENT_NAMES[field]] is not None

    def check(self, params: Parameters) -> None:
        signature = self.signature_for(params)
        for field in params.given & {*ARGUMENT_NAMES, "ip_image", "ip_scale"}:
            value = getattr(params, field)
            asks_for_nothing = value in (None, (), []) or (field in _OFF and value == _OFF[field])
            if not asks_for_nothing and not signature.takes(ARGUMENT_NAMES.get(field, "")):
                raise InputError(f"{flag_of(field)} does not apply to {signature.name}.", "Leave it out.")
        if params.more_images and (not signature.edits or params.mask is not None or self.makes_video):
            raise InputError(f"{signature.name} starts from one image, and was given {len(params.images)}.")
        if params.upscale > 1 and (
            self.edits or not signature_for_task(signature, "img2img", "--upscale").takes("strength")
        ):
            raise InputError(f"--upscale does not apply to {signature.name}, which has no pass that repaints.")
        self.make_sampler(params)

    def make_sampler(self, params: Parameters) -> Any:
        """Return the scheduler that the request names, on the model's noise schedule, or None if it names none."""
        from engine_builder.pipelines.schedulers import make_scheduler

        if params.scheduler is None:
            return None
        config = read_json(self.index.folder / SCHEDULER) if "scheduler" in self.index.components else {}
        is_flow = config.get("_class_name") == "FlowMatchEulerDiscreteScheduler"
        is_diffusion = "beta_schedule" in config and not config.get("use_flow_sigmas")
        if self.signature.is_modular or not (is_flow or is_diffusion):
            raise InputError(f"--scheduler does not apply to {self.title}, which samples in a way of its own.")
        return make_scheduler(Settings(scheduler=config, latent_scale=1.0, flow=is_flow), params.scheduler)

    def applies_guidance(self, params: Parameters) -> bool:
        """Pipelines differ in the scale from which guidance is on, so each class is asked."""
        signature = self.signature_for(params)
        if not signature.is_modular:
            config = types.SimpleNamespace(**read_json(self.index.folder / INDEX_FILES[0]))
            pipe = types.SimpleNamespace(_guidance_scale=params.guidance, guidance_scale=params.guidance, config=config)
            with contextlib.suppress(AttributeError):
                return bool(signature.pipeline_class.do_classifier_free_guidance.fget(pipe))
        return not self.takes_true_cfg and (params.uses_guidance or not signature.takes("guidance_scale"))

    def example_fields(self, white: Any) -> dict[str, Any]:
        needs_image = "image" in self.signature.required if self.makes_video else self.signature.takes("image")
        if not needs_image or self.signature.is_modular:
            return {}
        return {"image": white} | ({"mask": white} if self.signature.takes("mask_image") else {})

    def estimate_memory(self, size: Size, images: int, encodes: bool, frames: int) -> MemoryEstimate:
        from engine_builder.pipelines.blocks.memory import estimate_pipeline_memory

        folder, files, states = self._files()
        counted = (folder, () if self.spec.loras else files, states)  # A LoRA turns a file's weights into floats.
        components = _weightless_components(counted, stock_float_type(self.spec))
        return estimate_pipeline_memory(components, self.spec, size, 1 if frames else images, frames or None)

    def read_ahead(self) -> None:
        fetch_pipeline_weights(self.spec, self.index, self.context.cache.store.memo, self.context.report)

    def ensure_usual_plans(self) -> None:
        spec, report = dataclasses.replace(self.spec, loras=()), self.context.report
        try:
            jobs = self.context.cache.prebuild(spec, report).jobs
        except InputError as error:  # The pipeline may yet run with a request's own arguments.
            report.warn(f"Some requests may wait for a build. {error}")
        else:
            ensure_blocks(self.store, spec, jobs, self.context.build, report)

    def _files(self) -> _Files:
        folder = self.index.folder
        paths = [*folder.glob("*.json"), *(path for name in self.index.components for path in folder.glob(f"{name}/*"))]
        states = frozenset(
            (path, FileState.of(path)) for path in (*paths, *self.index.files.values()) if path.is_file()
        )
        return folder, tuple(self.index.files.items()), states

    def load_key(self, placement: Placement) -> Hashable:
        return dataclasses.replace(self.spec, loras=(), opt_size=None, frames=None, swappable=False), self._files()


def _say_what_completes(spec: Spec, source: str, index: PipelineIndex, report: Reporter) -> None:
    """Tensors do not tell a distilled model from its base, nor one of two denoisers from the other."""
    if not spec.config:
        path = absolute(str(spec.model))
        signs = [f"has the marker {name}" for name in read_outlines(path) or () if name.endswith("__")]
        if len(index.transformers) == 1 and NOISE_LEVEL.search(path.name):
            signs.append("is named as one of two denoisers")
        if signs:
            raise InputError(
                f"diffusers takes {spec.model} for {source}, but it {signs[0]}.",
                "Name its own repository with --config.",
            )
        report("note", message=f"The file is taken to be {source}. If it is a relative of that, give --config.")
    if others := sorted(index.transformers.keys() - index.files.keys()):
        report.warn(f"The file replaces only one of the denoisers. {others[0]} comes from {source}.")


@functools.lru_cache(4)
def _weightless_components(files: _Files, float_type: str) -> dict[str, Any]:
    """A service asks at each request. The states of the files keep an answer from going stale."""
    from engine_builder.models.checkpoints.pipeline_index import read_pipeline_index
    from engine_builder.pipelines.blocks.weightless import weightless_pipeline
    from engine_builder.runtime.runner import torch_type

    index = read_pipeline_index(files[0])
    assert index is not None
    return dict(weightless_pipeline(index._replace(files=dict(files[1])), torch_type(float_type)).components)
