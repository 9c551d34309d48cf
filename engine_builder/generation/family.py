"""A model of a named family, or a bundle. Its parts run on whole plans, which are chosen to suit the requests."""

import contextlib
import dataclasses
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path, PurePath
from typing import Any

from engine_builder.builder.memory import has_baked_plan
from engine_builder.builder.resolution import profiles_for, resolve
from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import Reporter
from engine_builder.generation.context import Context
from engine_builder.generation.model import OpenedModel, Placement
from engine_builder.generation.parameters import Parameters
from engine_builder.models.families.prompts import PromptSyntax
from engine_builder.models.families.settings import ASSUMED, Settings
from engine_builder.models.networks.shapes import Profile
from engine_builder.models.opener import spec_parts
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import MAX_RANGES, Spec
from engine_builder.pipelines.bundles.read import BundleSource, open_bundle
from engine_builder.pipelines.engines import Engines
from engine_builder.pipelines.tokenizers import load_tokenizers
from engine_builder.plans.shapes import choose_profile
from engine_builder.runtime.memory_estimate import estimate_memory
from engine_builder.runtime.memory_verdict import MemoryEstimate, Way

_REFINER_STRENGTH = 0.3
"""This is a refiner's default denoising strength, as in diffusers."""
_BUNDLE_OPTIONS = {"loras", "embeddings", "device", "any_driver"}
"""These options can still be chosen when a bundle is opened. The others were fixed when it was made."""
_MAX_DISTILLED_STEPS = 8
"""Sampling with this many steps or fewer, and with no guidance, is taken to mean that the model is distilled."""


class FamilyModel(OpenedModel):
    batches_requests = True

    def __init__(
        self, options: dict[str, Any], context: Context, weights_from: str | None = None, is_bundle: bool = False
    ) -> None:
        super().__init__(options, context, weights_from)
        self.bundle = _open_bundle(options, weights_from, context.cache.store.folder) if is_bundle else None
        if self.bundle:
            self.spec = self.bundle.spec
            self.checkpoint = self.bundle.source.checkpoint
        else:
            self.checkpoint = context.cache.opener.open_with_local_weights(self.spec, context.report)
        self.family = family = self.checkpoint.family
        self.title = family.title
        self.side_step = self.checkpoint.side_step
        self.embeds_guidance = bool(self.checkpoint.networks[family.DENOISER].config().get("guidance_embeds"))

    @property
    def prompt_syntax(self) -> PromptSyntax:
        return self.family.pipeline().prompt_syntax

    @property
    def takes_true_cfg(self) -> bool:
        return self.family.pipeline().takes_true_cfg

    @property
    def default_size(self) -> Size:
        """The size that the plans are tuned for."""
        if self.bundle is None:
            return tuned_size(self._denoiser_profiles(self.spec)[0])
        profiles = (profile for engine in self.bundle.values() for profile in engine.profiles if "width" in profile)
        return next(map(tuned_size, profiles), Size(512, 512))

    def _denoiser_profiles(self, spec: Spec) -> tuple[Profile, ...]:
        return profiles_for(self.checkpoint.networks[self.family.DENOISER], spec, self.family.sides)

    def settings_for(self, params: Parameters, settings: Settings) -> Settings:
        """Where no config says whether the model is distilled, the guidance that the user gave tells."""
        other = self.checkpoint.other_settings
        if other is None or "guidance" not in params.given:
            return settings
        return other if other.distilled != params.uses_guidance else settings

    def defaults(self, params: Parameters) -> dict[str, Any]:
        settings = self.settings_for(params, self.checkpoint.settings)
        defaults: dict[str, Any] = {"steps": settings.steps, "guidance": settings.guidance}
        if "size" not in params.given:
            defaults["size"] = params.image_size(self.side_step) if params.image else self.default_size
        if self.family.refines and params.task == "img2img":
            defaults["strength"] = _REFINER_STRENGTH
        return defaults

    def check(self, params: Parameters) -> None:
        from engine_builder.pipelines.schedulers import check_steps
        from engine_builder.pipelines.stock import check_task

        checkpoint = self.checkpoint
        check_task(checkpoint, "img2img" if params.upscale > 1 else params.task)
        if params.more_images:
            raise InputError(f"{self.title} starts from one image, and was given {len(params.images)}.")
        params.check_strength()
        step = self.side_step
        if any(side % step for side in params.size):
            suggested = Size(*(max(step, side // step * step) for side in params.size))
            raise InputError(f"{self.title} takes sides in multiples of {step}.", f"Use --size {suggested}.")
        check_steps(make_sampler(checkpoint.settings, params), params.steps)
        self.family.pipeline().check_clip_skip(checkpoint, params.clip_skip)
        for text in params.all_prompts(self.prompt_syntax):
            self.prompt_syntax.check_weights(text)
        if params.true_cfg_scale > 1 and not self.takes_true_cfg:
            advice = "" if checkpoint.settings.distilled else "Its --guidance is classifier-free guidance already."
            raise InputError(f"--true-cfg-scale does not apply to {self.title}.", advice)
        if params.ip_image is not None and not checkpoint.image_encoder:
            missing = "its --image-encoder" if checkpoint.image_projection else "an --ip-adapter"
            raise InputError(f"--ip-image needs {missing}.")
        if params.control_images and len(params.control_images) != len(checkpoint.controlnets):
            raise InputError(
                "Give one --control-image for each --controlnet: "
                f"there are {len(params.control_images)} and {len(checkpoint.controlnets)}."
            )

    def _check_nothing_is_missing(self, params: Parameters) -> None:
        """Check for what only the user can supply."""
        if self.spec.controlnets and not params.control_images:
            if not self.bundle:
                raise InputError(
                    "--controlnet does nothing without a --control-image.", "Give one for each, or leave it out."
                )
            self.context.report.warn("The bundle's --controlnet is not used, since there is no --control-image.")
        if self.spec.ip_adapter and params.ip_image is None:
            raise InputError("--ip-adapter does nothing without an --ip-image.", "Give one, or leave it out.")
        if self.checkpoint.other_settings and "guidance" not in params.given:
            raise InputError(
                f"{self.checkpoint.name} does not say whether it is distilled, and its tensors do not tell.",
                "Give --guidance 1 if it is, or --guidance 4 if it is a base model.",
            )
        # Kontext's tensors are those of FLUX.1 dev, so only the name of its file or bundle can give it away.
        is_named_kontext = "kontext" in PurePath(str(self.spec.model)).name.lower()
        if params.image is not None and is_named_kontext and "strength" not in params.given:
            raise InputError(
                f"As {self.title}, this model would repaint the image, and would not follow an instruction.",
                "To edit with FLUX Kontext, name its diffusers folder or Hub id. To repaint, give a --strength.",
            )

    def applies_guidance(self, params: Parameters) -> bool:
        return params.uses_guidance and not self.settings_for(params, self.checkpoint.settings).distilled

    def clip_skip_in_uis(self, clip_skip: int) -> int:
        return self.family.pipeline().clip_skip_in_uis(self.checkpoint, clip_skip)

    def example_fields(self, white: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {"scheduler": "euler", "guidance": self.checkpoint.settings.guidance}
        fields["control_images"] = [white] * len(self.checkpoint.controlnets)
        if self.family.pipeline().needs_mask(self.checkpoint):
            fields |= {"image": white, "mask": white}
        if self.family.refines:
            fields |= {"image": white, "strength": 1.0}
        return fields | ({"ip_image": white} if self.spec.ip_adapter else {})

    def estimate_memory(self, size: Size, images: int, encodes: bool, frames: int) -> MemoryEstimate | None:
        if self.bundle or self.spec.parts:
            return None
        parts = self._parts_without(() if encodes else ["vae_encoder"])
        counted = dataclasses.replace(self.spec, parts=parts, swappable=self.spec.swappable or self._takes_either_kind)
        return estimate_memory(counted, self.checkpoint, size=size, images=images)

    @property
    def _takes_either_kind(self) -> bool:
        return self.context.takes_cached_swappable and "swappable" not in self.options

    def _parts_without(self, left_out: Collection[str]) -> list[str]:
        """Return the value of ``--parts`` that names all the model's other parts."""
        networks = self.checkpoint.networks
        return list(dict.fromkeys(networks[part].KIND or part for part in networks if part not in left_out))

    def tokens_needed(self, requests: Sequence[Parameters]) -> int:
        """Return the value of ``--tokens`` with which the model reads as much of these prompts as it can."""
        texts = [text for params in requests for text in params.all_prompts(self.prompt_syntax)]
        tokenizers = self.context.known_tokenizers(self.spec)
        tokenizers = tokenizers or load_tokenizers(self.spec, self.checkpoint, self.context.report)
        needed = self.family.pipeline().tokens_needed(self.checkpoint, tokenizers, texts)
        return min(needed, self.family.prompt_axis.longest)

    def whole_plans(self, way: Way, requests: Sequence[Parameters]) -> Engines:
        for params in requests:
            self._check_nothing_is_missing(params)
        tokens = self.tokens_needed(requests)
        if self.bundle:
            self._check_bundle_takes(self.bundle, tokens)
            return self.bundle
        spec = self._for_parts_that_stay(way)
        if "tokens" not in self.options:
            spec = dataclasses.replace(spec, tokens=max(tokens, spec.tokens))
        sizes = list(dict.fromkeys(size for params in requests for size in params.sizes(self.side_step)))
        covering = widened = spec
        if spec.ranges or spec.min_size or spec.max_size or spec.opt_size or spec.static or spec.exact:
            denoiser = self.family.DENOISER
            profiles = self._denoiser_profiles(spec)
            for size in sizes:
                choose_profile(denoiser, self.checkpoint.networks[denoiser], profiles, size._asdict(), spec)
        else:
            covering = dataclasses.replace(spec, ranges=_narrowest_ranges(sizes))
            widened = dataclasses.replace(spec, ranges=self._default_ranges(sizes, requests[0].upscale > 1))
        if self._takes_either_kind and not spec.swappable:
            if self.may_have_baked_plans(spec) and (engines := self.find(covering)):
                return engines
            if engines := self.find(dataclasses.replace(covering, swappable=True)):
                self.context.report(
                    "note", message="Cached swappable plans are used. To build baked ones, add --baked."
                )
                return engines
        elif covering is not widened and (engines := self.find(covering)):
            return engines
        return self.context.cache.ensure(widened, Reporter(self.context.report.listener), build=self.context.build)

    def _check_bundle_takes(self, bundle: Engines, tokens: int) -> None:
        denoiser = bundle.get(self.family.DENOISER)
        if denoiser and tokens > (most := denoiser.profiles[0]["tokens"].max):
            raise InputError(
                f"A prompt is longer than the {self.family.pipeline().prompt_capacity(most)} tokens that this bundle "
                "reads.",
                f"Shorten it, or bundle with --tokens {tokens}.",
            )

    def find(self, spec: Spec) -> Engines | None:
        """Return the spec's engines from the cache, or else from the remote. Nothing is built."""
        cache, report = self.context.cache, Reporter(self.context.report.listener)
        engines = cache.find(spec, report)
        if engines is None and spec.remote:
            with contextlib.suppress(CacheMissError):
                return cache.ensure(spec, report, build=False)
        return engines

    def may_have_baked_plans(self, spec: Spec) -> bool:
        """Say whether baked plans are worth looking up. That reads all the weights, and this reads none."""
        parts = spec_parts(spec, self.checkpoint)
        network = self.checkpoint.networks[self.family.DENOISER if self.family.DENOISER in parts else parts[0]]
        return bool(spec.remote) or has_baked_plan(self.context.cache.store, network)

    def _for_parts_that_stay(self, way: Way) -> Spec:
        """Return the spec of the parts that stay on the GPU, since only those get engines."""
        spec = self.spec
        if way == "resident":
            return spec
        leaving = set(self.family.TOKENIZERS)
        if way == "offloaded":
            leaving.add(self.family.DENOISER)
            spec = dataclasses.replace(spec, precision=split_precision(spec.precision).float_type)
            if self.context.stays_loaded and self.context.build:  # No LoRA then loads the transformer a second time.
                spec = dataclasses.replace(spec, swappable=True)
        return dataclasses.replace(spec, parts=self._parts_without(leaving))

    def _default_ranges(self, sizes: Sequence[Size], two_passes: bool) -> list[Any]:
        """Return the family's default range, widened to include the sizes."""
        min_size, max_size = _bounds(sizes)
        sides = self.family.sides
        widened_min = [min(side, sides.min) for side in min_size]
        widened_max = [max(side, sides.max) for side in max_size]
        if not two_passes:
            return [(widened_min, None, widened_max)]
        # The second pass gets a range of its own, which is tuned for the largest size.
        first_pass_max = [max(side, sides.max) for side in sizes[0]]
        return [(widened_min, None, first_pass_max), (min_size, max_size, widened_max)]

    def read_ahead(self) -> None:
        opener, report = self.context.cache.opener, self.context.report
        if self.bundle:
            return
        if self.spec.swappable:
            opener.open(self.spec, with_weights=True, download=True, report=report)
        else:
            resolve(self.spec, opener, download=False, report=report)

    def load_key(self, placement: Placement) -> Hashable:
        engines = placement.engines
        assert engines is not None
        spec, source = engines.spec, engines.source
        # No plan's key tells the parts that have no engine from those of another model.
        others = None if placement.way == "resident" else (self.spec.precision, *self.checkpoint.networks.items())
        bundle = source.folder if isinstance(source, BundleSource) else None
        plans = tuple(engine.key for engine in engines.values())
        return plans, spec.device, bundle, None if spec.swappable else spec.identity, others


def make_sampler(settings: Settings, params: Parameters) -> Any:
    """Create the request's scheduler, with trailing timesteps if the model seems to be distilled.

    A few steps with no guidance suggest a model such as Turbo, which must start from the last timestep. A folder's
    config says so. A single file does not, and with its family's usual spacing a single step would be at timestep 1.
    """
    from engine_builder.pipelines.schedulers import make_scheduler

    is_distilled = params.steps == 1 or (params.steps <= _MAX_DISTILLED_STEPS and not params.uses_guidance)
    if is_distilled and settings.scheduler.get(ASSUMED):
        return make_scheduler(settings, params.scheduler, timestep_spacing="trailing")
    return make_scheduler(settings, params.scheduler)


def _narrowest_ranges(sizes: Sequence[Size]) -> list[tuple[Size, Size, Size]]:
    if len(sizes) <= MAX_RANGES:
        return [(size, size, size) for size in sizes]
    min_size, max_size = _bounds(sizes)
    return [(min_size, sizes[0], max_size)]


def _bounds(sizes: Sequence[Size]) -> tuple[Size, Size]:
    """Return the least width and height among the sizes, and the greatest."""
    widths, heights = zip(*sizes, strict=True)
    return Size(min(widths), min(heights)), Size(max(widths), max(heights))


def tuned_size(profile: Profile) -> Size:
    return Size(profile["width"].opt, profile["height"].opt)


def _open_bundle(options: dict[str, Any], weights_from: str | None, cache_dir: Path) -> Engines:
    allowed = {name: value for name, value in options.items() if name in _BUNDLE_OPTIONS}
    if fixed := sorted(options.keys() - _BUNDLE_OPTIONS - {"model"}):
        raise InputError(
            f"{options['model']} is a bundle, so {', '.join(fixed)} cannot be changed.",
            "Make another: trt-build bundle",
        )
    return open_bundle(options["model"], weights_from, cache_dir=cache_dir, **allowed)
