"""Choose the engines for a generation request, which says what images to make and not which ranges to build."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_builder.bundle.index import is_bundle
from engine_builder.bundle.read import open_bundle
from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import Reporter
from engine_builder.engine_cache import EngineCache
from engine_builder.engines import Engines
from engine_builder.families.registry import FAMILIES
from engine_builder.generation.origin import Origin
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.placement import GpuMemory, Placement, choose_placement
from engine_builder.model.opener import spec_parts
from engine_builder.networks.shapes import Profile
from engine_builder.options.precision import split_precision
from engine_builder.options.sizes import Size
from engine_builder.pipelines.tokenizers import load_tokenizers
from engine_builder.plans.shapes import choose_profile
from engine_builder.resolve.build_memory import has_baked_plan
from engine_builder.resolve.memory_estimate import estimate_memory
from engine_builder.resolve.resolution import profiles_for
from engine_builder.spec import MAX_RANGES, Spec
from engine_builder.target.fit import gpu_to_run_on

if TYPE_CHECKING:
    from engine_builder.generation.offloaded_denoiser import OffloadedDenoiser
    from engine_builder.pipelines.loaded import Loaded

_REFINER_STRENGTH = 0.3
"""This is a refiner's default denoising strength, as in diffusers."""
_BUNDLE_OPTIONS = {"loras", "embeddings", "device", "any_driver"}
"""These options can still be chosen when a bundle is opened. The others were fixed when it was made."""


class Selection:
    """The model or bundle that a request names. It is opened once, and then finds engines for given parameters."""

    def __init__(
        self,
        options: dict[str, Any],
        runtime: str,
        cache: EngineCache,
        build: bool,
        report: Reporter,
        weights_from: str | None = None,
        *,
        accepts_swappable: bool = False,
        gpu_memory: GpuMemory | None = None,
    ) -> None:
        """With ``accepts_swappable``, cached swappable plans serve if there are no baked ones.

        Without ``gpu_memory``, every part gets an engine, whether or not the GPU has room for them all.
        """
        self._accepts_swappable = accepts_swappable
        self._gpu_memory = gpu_memory if runtime == "tensorrt" else None
        self._builds_block_plans = build
        self.placement = Placement()
        """This is how the engines that ``engines_for`` last returned are to be run."""
        self._cache = cache
        self._runtime = runtime
        self._build = build
        self._report = report
        self._user_set_tokens = "tokens" in options
        self.spec = Spec(**options)
        self._named_spec = self.spec
        self._weights_from = weights_from
        if runtime == "tensorrt":
            gpu_to_run_on(self.spec.device)  # This raises if there is no such GPU.
        model_is_bundle = self.spec.model not in FAMILIES and is_bundle(self.spec.model)
        self.bundle = _open_bundle(options, weights_from, cache.store.folder) if model_is_bundle else None
        if self.bundle:
            self.spec = self.bundle.spec
            self.checkpoint = self.bundle.source.checkpoint
            self.default_size = _default_size_of_bundle(self.bundle)
        else:
            if weights_from:
                raise InputError("--weights-from is for a swappable bundle, and MODEL is not a bundle.")
            self.checkpoint = cache.opener.open_with_local_weights(self.spec, report)
            self.default_size = tuned_size(self._denoiser_profiles(self.spec)[0])

    def _denoiser_profiles(self, spec: Spec) -> tuple[Profile, ...]:
        family = self.checkpoint.family
        return profiles_for(self.checkpoint.networks[family.DENOISER], spec, family.sides)

    def with_model_defaults(self, params: Parameters, set_by_user: Collection[str]) -> Parameters:
        """Fill the fields that the user did not set, from any pasted settings or else from the model's defaults."""
        from engine_builder.generation.images import rounded_size

        settings = self.checkpoint.settings
        defaults: dict[str, Any] = {"steps": settings.steps, "guidance": settings.guidance}
        if "size" not in set_by_user:
            defaults["size"] = (
                rounded_size(params.image, self.checkpoint.side_step) if params.image else self.default_size
            )
        if self.checkpoint.family.refines and params.task == "img2img":
            defaults["strength"] = _REFINER_STRENGTH
        changes = {name: value for name, value in defaults.items() if name not in set_by_user}
        params = dataclasses.replace(params, **changes)
        if params.pasted_settings:
            from engine_builder.generation.pasted_settings import apply_pasted_settings

            params = apply_pasted_settings(self.checkpoint, params, set_by_user, self._report)
        if params.image and params.size == defaults.get("size") and params.size != params.image.size:
            self._report.warn(
                f"The image is {params.image.width}x{params.image.height}, and is scaled to {params.size}, "
                f"as {self.checkpoint.family.title} takes sides in multiples of {self.checkpoint.side_step}."
            )
        return params

    def find(self, spec: Spec) -> Engines | None:
        """Return the spec's engines from the cache, or else from the remote. Nothing is built."""
        engines = self._cache.find(spec, Reporter(self._report.listener))
        if engines is None and spec.remote:
            with contextlib.suppress(CacheMissError):
                return self._cache.ensure(spec, Reporter(self._report.listener), build=False)
        return engines

    def ensure(self, spec: Spec) -> Engines:
        """Return the spec's engines, building them if they are missing and building is allowed."""
        return self._cache.ensure(spec, Reporter(self._report.listener), build=self._build)

    def tokenizers(self) -> dict[str, Any]:
        return load_tokenizers(self.spec, self.checkpoint, self._report)

    def tokens_needed(self, requests: Sequence[Parameters]) -> int:
        """Return the value of ``--tokens`` that the longest of the requests' prompts needs."""
        support = self.checkpoint.family.pipeline()
        texts = [text for params in requests for text in params.all_prompts(support.prompt_syntax)]
        return support.tokens_needed(self.checkpoint, self.tokenizers(), texts)

    def origin(self, engines: Engines, folder: Path | None = None) -> Origin:
        """Describe the model behind these engines, for the metadata of images. Their command runs from ``folder``."""
        return Origin(engines.source.made_from(), self._named_spec, self._weights_from, folder)

    def engines_for(self, requests: Sequence[Parameters], **spec_changes: Any) -> Engines:
        """Return engines that can run all of these requests. A bundle's engines are returned as they are.

        A part that the GPU has no room for gets no engine, and ``load`` provides for it.
        """
        self._check_requests(requests)
        if self.bundle:
            return self.bundle
        needed = self.tokens_needed(requests)
        tokens = self.spec.tokens if self._user_set_tokens else min(needed, self.checkpoint.family.prompt_axis.longest)
        spec = dataclasses.replace(self.spec, **spec_changes)
        all_sizes = [size for params in requests for size in params.sizes(self.checkpoint.side_step)]
        sizes = list(dict.fromkeys(all_sizes))
        has_own_ranges = spec.ranges or spec.min_size or spec.max_size or spec.opt_size or spec.static or spec.exact
        if has_own_ranges:  # The user has chosen the ranges, so the spec is taken as it is.
            self._check_sizes_are_in_range(spec, sizes)
        self.placement = self.placement_for(spec, requests)
        self.placement.explain(self._report)
        spec = self._with_parts_that_stay(spec)

        def find(wanted: Spec) -> Engines | None:
            return self.find(wanted) if has_own_ranges else self._find_covering(wanted, sizes, tokens)

        if self._accepts_swappable and not spec.swappable:
            if self.may_have_baked_plans(spec) and (engines := find(spec)):
                return engines
            if engines := find(dataclasses.replace(spec, swappable=True)):
                self._report("note", message="Cached swappable plans are used. To build baked ones, add --baked.")
                return engines
        elif not has_own_ranges and (engines := find(spec)):
            return engines
        return self.ensure(spec if has_own_ranges else self._widened(spec, sizes, tokens, requests[0].upscale > 1))

    def may_have_baked_plans(self, spec: Spec) -> bool:
        """Say whether baked plans are worth looking up. That reads all the weights, and this reads none."""
        parts = spec_parts(spec, self.checkpoint)
        denoiser = self.checkpoint.family.DENOISER
        network = self.checkpoint.networks[denoiser if denoiser in parts else parts[0]]
        return bool(spec.remote) or has_baked_plan(self._cache.store, network)

    def placement_for(self, spec: Spec, requests: Sequence[Parameters]) -> Placement:
        """Choose the fastest way that fits the GPU. A user who names ``--parts`` has chosen what goes there."""
        if self._gpu_memory is None or spec.parts:
            return Placement()
        available_bytes = self._gpu_memory.available_bytes(spec.device)
        if available_bytes is None:
            return Placement()
        size = max((size for params in requests for size in params.sizes(self.checkpoint.side_step)), key=math.prod)
        # Requests that share a batch are not added up, as they run alone if the batch fails.
        images = min(spec.batch, max(params.image_count for params in requests))
        encodes = any(params.image is not None or params.upscale > 1 for params in requests)
        counted = dataclasses.replace(
            spec,
            parts=self._parts_without(() if encodes else ["vae_encoder"]),
            swappable=spec.swappable or self._accepts_swappable,
        )
        return choose_placement(estimate_memory(counted, self.checkpoint, size=size, images=images), available_bytes)

    def _parts_without(self, left_out: Collection[str]) -> list[str]:
        """Return the value of ``--parts`` that names all the model's other parts."""
        networks = self.checkpoint.networks
        return list(dict.fromkeys(networks[part].KIND or part for part in networks if part not in left_out))

    def _with_parts_that_stay(self, spec: Spec) -> Spec:
        """Return the spec of the parts that stay on the GPU, since only those get engines."""
        if self.placement.way == "resident":
            return spec
        family = self.checkpoint.family
        leaving = set(family.TOKENIZERS)
        if self.placement.way == "offloaded":
            leaving.add(family.DENOISER)
            spec = dataclasses.replace(spec, precision=split_precision(spec.precision).float_type)
        return dataclasses.replace(spec, parts=self._parts_without(leaving))

    def load(self, engines: Engines) -> "Loaded":
        """Load what ``engines_for`` returned, along with whatever runs in place of an engine that does not fit."""
        return self.with_stand_ins(engines.load(self._runtime, on_event=self._report.listener))

    def with_stand_ins(self, loaded: "Loaded") -> "Loaded":
        """Provide for the parts that the GPU has no room for. If that fails, ``loaded`` is closed."""
        way = self.placement.way
        if way != "resident":
            try:
                loaded.loader.save_gpu_memory(self._offloaded_denoiser() if way == "offloaded" else None)
            except BaseException:
                loaded.close()
                raise
        return loaded

    def _offloaded_denoiser(self) -> "OffloadedDenoiser":
        from engine_builder.generation.block_plans import BlockPlans
        from engine_builder.generation.offloaded_denoiser import OffloadedDenoiser

        family = self.checkpoint.family
        part = family.DENOISER
        precision = family.precision(self.checkpoint, part, split_precision(self.spec.precision).float_type)
        plans = BlockPlans(self.spec, self._cache.store, self._runtime, self._builds_block_plans)
        return OffloadedDenoiser(part, self.checkpoint.networks[part], precision, plans, self._report)

    def _check_requests(self, requests: Sequence[Parameters]) -> None:
        """Refuse now whatever would otherwise fail after a long build."""
        from engine_builder.generation.generator import check_parameters

        for params in requests:
            check_parameters(self.checkpoint, params)
        if self.spec.controlnets and not all(params.control_images for params in requests):
            if not self.bundle:
                raise InputError(
                    "--controlnet does nothing without a --control-image. Give one for each, or leave it out."
                )
            self._report.warn("The bundle's --controlnet is not used, since there is no --control-image.")
        if self.spec.ip_adapter and any(params.ip_image is None for params in requests):
            raise InputError("--ip-adapter does nothing without an --ip-image. Give one, or leave it out.")

    def _check_sizes_are_in_range(self, spec: Spec, sizes: Sequence[Size]) -> None:
        denoiser = self.checkpoint.family.DENOISER
        profiles = self._denoiser_profiles(spec)
        for size in sizes:
            choose_profile(denoiser, self.checkpoint.networks[denoiser], profiles, size._asdict(), spec)

    def _tokens_to_ask_for(self, spec: Spec, needed: int) -> int:
        return spec.tokens if spec.tokens > self.checkpoint.family.prompt_axis.shortest else needed

    def _find_covering(self, spec: Spec, sizes: Sequence[Size], tokens: int) -> Engines | None:
        """Return any cached engines that take these sizes, even if a prompt must be cut to fit them."""
        if len(sizes) <= MAX_RANGES:
            narrowest_ranges = [(size, size, size) for size in sizes]
        else:
            min_size, max_size = _bounds(sizes)
            narrowest_ranges = [(min_size, sizes[0], max_size)]
        for length in dict.fromkeys((self._tokens_to_ask_for(spec, tokens), spec.tokens)):
            if engines := self.find(dataclasses.replace(spec, ranges=narrowest_ranges, tokens=length)):
                return engines
        return None

    def _widened(self, spec: Spec, sizes: Sequence[Size], tokens: int, two_passes: bool) -> Spec:
        """Return the spec of the family's default range, widened to include the sizes."""
        min_size, max_size = _bounds(sizes)
        default_sides = self.checkpoint.family.sides
        widened_min = [min(side, default_sides.min) for side in min_size]
        widened_max = [max(side, default_sides.max) for side in max_size]
        ranges: list[Any]
        if two_passes:  # The second pass gets a range of its own, which is tuned for the largest size.
            first_pass_max = [max(side, default_sides.max) for side in sizes[0]]
            ranges = [(widened_min, None, first_pass_max), (min_size, max_size, widened_max)]
        else:
            ranges = [(widened_min, None, widened_max)]
        return dataclasses.replace(spec, ranges=ranges, tokens=self._tokens_to_ask_for(spec, tokens))

    def placeholder_parameters(self, size: Size, count: int, steps: int) -> Parameters:
        """Return parameters for timing or preloading, with a white image for each one that the model requires."""
        from PIL import Image

        white = Image.new("RGB", size, "white")
        required_inputs: dict[str, Any] = {}
        if self.checkpoint.family.pipeline().needs_mask(self.checkpoint):
            required_inputs |= {"image": white, "mask": white}
        if self.checkpoint.family.refines:
            required_inputs |= {"image": white, "strength": 1.0}
        if self.spec.ip_adapter:
            required_inputs["ip_image"] = white
        return Parameters(
            prompts=["a lighthouse at dusk"],
            size=size,
            count=count,
            steps=steps,
            guidance=self.checkpoint.settings.guidance,
            scheduler="euler",
            control_images=[white] * len(self.checkpoint.controlnets),
            **required_inputs,
        )


def _bounds(sizes: Sequence[Size]) -> tuple[Size, Size]:
    """Return the least width and height among the sizes, and the greatest."""
    widths, heights = zip(*sizes, strict=True)
    return Size(min(widths), min(heights)), Size(max(widths), max(heights))


def tuned_size(profile: Profile) -> Size:
    """Return the image size that a profile is tuned for."""
    return Size(profile["width"].opt, profile["height"].opt)


def _default_size_of_bundle(bundle: Engines) -> Size:
    """Return the tuned size of the first profile that has a width, or 512x512 if none has one."""
    for engine in bundle.values():
        for profile in engine.profiles:
            if "width" in profile:
                return tuned_size(profile)
    return Size(512, 512)


def _open_bundle(options: dict[str, Any], weights_from: str | None, cache_dir: Path) -> Engines:
    allowed = {name: value for name, value in options.items() if name in _BUNDLE_OPTIONS}
    if fixed := sorted(options.keys() - _BUNDLE_OPTIONS - {"model"}):
        raise InputError(
            f"{options['model']} is a bundle, so {', '.join(fixed)} cannot be changed. Make another: trt-build bundle"
        )
    return open_bundle(options["model"], weights_from, cache_dir=cache_dir, **allowed)
