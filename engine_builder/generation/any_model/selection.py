"""The model that a request names, when it runs in its stock pipeline. It is checked before any weights are read."""

import dataclasses
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_builder.checkpoints.pipeline_index import PipelineIndex
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import FileState
from engine_builder.engine_cache import EngineCache
from engine_builder.generation.any_model.arguments import ARGUMENT_NAMES, chosen_fields, with_pasted_settings
from engine_builder.generation.any_model.signature import check_draws_images, read_signature, signature_for_task
from engine_builder.generation.images import rounded_size
from engine_builder.generation.origin import Origin
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.placement import GpuMemory, Placement, choose_placement
from engine_builder.model.any_transformer import fetch_pipeline_weights
from engine_builder.options.precision import split_precision
from engine_builder.options.sizes import Size
from engine_builder.resolve.memory_estimate import suggested_quantization
from engine_builder.spec import FLAGS, Spec, with_bare_file_names
from engine_builder.target.fit import gpu_to_run_on
from engine_builder.target.machine import choose_target

if TYPE_CHECKING:
    from engine_builder.generation.any_model.loaded import LoadedPipeline

_USED_OPTIONS = {
    *("model", "revision", "precision", "loras", "batch", "opt_size", "swappable"),
    *("backend", "gpu", "device", "any_driver", "optimization_level", "remote", "trust", "allow_unsigned"),
}
_OPTIONS_OF_BUILDS = ("min_size", "max_size", "ranges")
"""A recipe may have these for building ahead, so they are not refused."""
_USUAL_SIDE = 1024
_SIDE_STEP = 16


class PipelineSelection:
    """A diffusers folder or Hub model that gets block plans. It answers the same questions as a ``Selection``."""

    bundle = None

    def __init__(
        self,
        index: PipelineIndex,
        options: dict[str, Any],
        runtime: str,
        cache: EngineCache,
        build: bool,
        report: Reporter,
    ) -> None:
        self.spec = Spec(**options)
        self._index = index
        self._runtime = runtime
        self._store = cache.store
        self._build = build
        self._report = report
        self.signature = read_signature(index)
        check_draws_images(self.signature, str(self.spec.model))
        self._check_options(options)
        if runtime == "tensorrt":
            gpu_to_run_on(self.spec.device)  # This raises if there is no such GPU.
        sides = [self.signature.defaults.get(side) or _USUAL_SIDE for side in Size._fields]
        self.default_size: Size = self.spec.size_ranges[0].opt or Size(*sides)
        """A pipeline that states no size chooses one as it runs, so this may be only an estimate."""

    def _check_options(self, options: dict[str, Any]) -> None:
        from engine_builder.generation.any_model.loras import lora_file

        name = self.signature.name
        for option in dataclasses.fields(self.spec):
            if option.name in _USED_OPTIONS or getattr(self.spec, option.name) == option.default:
                continue
            flag = f"--{FLAGS[option.name]}"
            if option.name not in _OPTIONS_OF_BUILDS:
                raise InputError(f"{flag} does not apply to {name}, which runs on block plans. Leave it out.")
            self._report.warn(f"{flag} limits nothing here, as block plans are found or built for each image's size.")
        if options.get("swappable") is False:
            raise InputError(f"--baked does not apply to {name}, which runs on block plans. Leave it out.")
        if self.spec.loras and not hasattr(self.signature.pipeline_class, "load_lora_weights"):
            raise InputError(f"--lora does not apply to {name}, for which diffusers loads no LoRAs. Leave it out.")
        for lora in self.spec.loras:
            lora_file(lora)

    def with_model_defaults(self, params: Parameters, set_by_user: Collection[str]) -> Parameters:
        """Refuse what the pipeline lacks, mark what it is to be given, and fill the rest with its own defaults."""
        signature = signature_for_task(self.signature, params.task)
        chosen = chosen_fields(signature, params, set_by_user)
        defaults: dict[str, Any] = {}
        for field in {"steps", "guidance", "true_cfg_scale", "strength"} - chosen:
            value = signature.defaults.get(ARGUMENT_NAMES[field])
            if value is not None and (field != "strength" or params.image is not None):
                defaults[field] = value
        if "size" not in chosen:
            is_repainted = params.image is not None and (params.mask is not None or not signature.edits)
            defaults["size"] = rounded_size(params.image, _SIDE_STEP) if is_repainted else self.default_size
            if (is_repainted or self.spec.opt_size) and signature.takes("width"):
                chosen |= {"size"}
        params = dataclasses.replace(params, chosen=chosen, **defaults)
        params = with_pasted_settings(signature, params, set_by_user, self._report)
        if params.image and not signature.edits and params.size == defaults.get("size", ()) != params.image.size:
            self._report.warn(
                f"The image is {params.image.width}x{params.image.height}, and is scaled to {params.size}, "
                f"so that its sides are multiples of {_SIDE_STEP}."
            )
        return params

    def placeholder_parameters(self, size: Size, count: int, steps: int) -> Parameters:
        """Return parameters for timing or preloading, with a white image if the pipeline is one that edits."""
        from PIL import Image

        inputs: dict[str, Any] = {}
        white = Image.new("RGB", size, "white")
        if self.signature.takes("image") and not self.signature.is_modular:
            inputs["image"] = white
            if self.signature.takes("mask_image"):
                inputs["mask"] = white
        params = Parameters(prompts=["a lighthouse at dusk"], size=size, count=count, steps=steps, **inputs)
        return self.with_model_defaults(params, ["steps", "size"] if self.signature.takes("width") else ["steps"])

    def origin(self, folder: Path | None = None) -> Origin:
        """Describe the model, for the metadata of images. Their command runs from ``folder``."""
        return Origin(with_bare_file_names(self.spec).identity, self.spec, None, folder)

    def download(self) -> None:
        """Download whichever of a Hub model's weights are missing. ``load`` does this too, if it has not been done."""
        fetch_pipeline_weights(self.spec, self._index, self._report)

    @property
    def load_key(self) -> Hashable:
        """Two selections with the same key can share one loaded pipeline. It changes if a file of the model does."""
        folder = self._index.folder
        files = sorted(path for path in (*folder.glob("*.json"), *folder.glob("*/*")) if path.is_file())
        own_files = [path for path in files if path.parent == folder or path.parent.name in self._index.components]
        spec = dataclasses.replace(self.spec, loras=(), opt_size=None, swappable=False)
        return spec, tuple((path, FileState.of(path)) for path in own_files)

    def load(
        self, params: Parameters, gpu_memory: GpuMemory, on_plans: bool = True, insist: bool = False
    ) -> "LoadedPipeline":
        """Load the pipeline with the spec's LoRAs. Its plans are found or built while it draws its first image.

        The GPU is left room to draw what ``params`` asks for. Without ``on_plans``, the blocks stay in torch, as a
        benchmark's baseline needs. With ``insist``, they run on plans even where torch is faster.
        """
        from engine_builder.blocks.finding import find_denoisers
        from engine_builder.generation.any_model.components import load_pipeline
        from engine_builder.generation.any_model.loaded import LoadedPipeline
        from engine_builder.generation.block_plans import BlockPlans
        from engine_builder.generation.offloading import place_components
        from engine_builder.runtime.runner import torch_type

        plans = BlockPlans(self.spec, self._store, self._runtime, self._build)
        self.download()
        pipe = load_pipeline(self._index, torch_type(self._float_type()), self._report)
        loaded = LoadedPipeline(pipe, self.signature, plans, self.spec.batch)
        try:
            loaded.placement = self.placement_for(pipe, params, gpu_memory, on_plans)
            loaded.placement.explain(self._report)
            gpu_memory.make_room(self.spec.device, loaded.placement.needed_bytes)
            if on_plans:  # Weights must be put in 8 bits before they are offloaded.
                with plans.reporting_to([self._report], self._report):
                    plans.accelerate(find_denoisers(pipe), insist)
            place_components(pipe.components, loaded.placement.way, plans.device)
            loaded.use_loras(self.spec.loras, self._report)
        except BaseException:
            loaded.close()
            raise
        return loaded

    def placement_for(self, pipe: Any, params: Parameters, gpu_memory: GpuMemory, on_plans: bool = True) -> Placement:
        """Choose the fastest way in which the pipeline fits the GPU while it draws what ``params`` asks for."""
        from engine_builder.blocks.memory import estimate_pipeline_memory

        available_bytes = gpu_memory.available_bytes(self.spec.device) if self._runtime == "tensorrt" else None
        if available_bytes is None:
            return Placement()
        estimate = estimate_pipeline_memory(
            pipe.components,
            size=params.size,
            images=min(self.spec.batch, params.count),
            quantization=split_precision(self.spec.precision).quantization if on_plans else None,
            suggested_quantization=suggested_quantization(choose_target(self.spec)) if on_plans else None,
        )
        return choose_placement(estimate, available_bytes)

    def _float_type(self) -> str:
        """Return the type that plans are built ahead in, so that those plans serve."""
        default = "fp16" if "sm75" in choose_target(self.spec).capabilities else "bf16"
        return split_precision(self.spec.precision).float_type or default
