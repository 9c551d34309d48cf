"""Turn the body of a ``/generate`` request into checked parameters and a choice of engines."""

import concurrent.futures
import contextlib
import dataclasses
import math
from typing import Any

from engine_builder.api import EngineCache
from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import Reporter
from engine_builder.generation.context import Context
from engine_builder.generation.family import FamilyModel
from engine_builder.generation.model import OpenedModel
from engine_builder.generation.open import example_request, open_model, with_defaults
from engine_builder.generation.parameters import (
    DRAWING_OPTIONS,
    Parameters,
    parameters_from,
)
from engine_builder.generation.tags import resolve_prompt_tags, untagged_embedding_warnings
from engine_builder.models.spec import Spec
from engine_builder.pipelines.engines import Engines
from engine_builder.server.bodies import MAX_CLIP_PIXELS, MAX_IMAGES, GenerateBody
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.encoded_images import EncodedImage
from engine_builder.server.errors import FieldError
from engine_builder.server.folders import ui_folder
from engine_builder.server.generation_state import Generation
from engine_builder.server.loaded_models import LoadedModels
from engine_builder.server.policy import admit, admitted_options, has_room
from engine_builder.server.recipes import Recipe

_WARM_UP_STEPS = 2
"""Some models call their blocks in one way in the first step, and in another afterwards."""


class PreloadBody(GenerateBody):
    """The request that loads a model at the start. It has no image, even if the model needs one."""


class NeedsBuildError(CacheMissError):
    """The engines for ``spec`` are not in the cache.

    The queue catches this and builds them. A client sees the message only if they are missing again after the build.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(f"The engines of {spec.model} left the cache before they were loaded. Try again.")
        self.spec = spec


class _QueuedBuilds(EngineCache):
    """A cache that leaves building whole plans to the build queue."""

    def __init__(self, folder: str | None, batch: int | None) -> None:
        """``batch`` replaces a spec's own in the plans that are built."""
        super().__init__(folder)
        self._batch = batch

    def ensure(self, spec: Spec, report: Reporter, build: bool = True) -> Engines:
        with contextlib.suppress(CacheMissError):
            return super().ensure(spec, report, build=False)
        raise NeedsBuildError(dataclasses.replace(spec, batch=self._batch or spec.batch))


@dataclasses.dataclass(eq=False)
class GenerationRequest:
    """A request that is ready for the worker thread, which answers it through ``result``."""

    model: OpenedModel
    params: Parameters
    report: Reporter
    generation: Generation | None = None
    """A preload has none."""
    result: concurrent.futures.Future[dict[str, Any]] = dataclasses.field(default_factory=concurrent.futures.Future)

    def can_batch_with(self, other: "GenerationRequest") -> bool:
        batch_key = self.params.batch_key
        if batch_key is None or not self.model.batches_requests:
            return False
        return self.model.spec == other.model.spec and batch_key == other.params.batch_key


def parse_parameters(body: GenerateBody) -> Parameters:
    """Check the body's images and parameters. The images stay encoded, and the model is not needed."""
    params = parameters_from(
        body.model_dump(include=set(DRAWING_OPTIONS)),
        lambda text, field: EncodedImage(text, field, body.MASK_IS_TRANSPARENCY),
    )
    image, mask = params.image, params.mask
    if body.MASK_IS_TRANSPARENCY and mask and mask.size != image.size:
        sizes = f"{mask.width}x{mask.height} and the image is {image.width}x{image.height}"
        raise FieldError("mask", f"The mask is {sizes}. They must have the same size.")
    if params.image_count > MAX_IMAGES:
        raise InputError(f"A request may make {MAX_IMAGES} images at most, not {params.image_count}.")
    return params


def prepare_request(
    body: GenerateBody,
    params: Parameters,
    config: Configuration,
    loaded_models: LoadedModels,
    catalogue: Catalogue,
    report: Reporter,
) -> GenerationRequest:
    """Check what the request names, open its model, fill in the defaults, and prefer engines that are cached."""
    report.check()
    folder = ui_folder(config)
    roots = [folder] if folder else []
    recipe = config.recipes.get(body.model)
    requested = recipe.apply_to(body.options()) if recipe else body.options()
    requested, params = resolve_prompt_tags(requested, params, roots)
    for warning in untagged_embedding_warnings(requested, params, roots):
        report.warn(warning)
    cache = _QueuedBuilds(config.cache_dir, None if "batch" in requested or requested.get("static") else config.batch)
    options = admitted_options(requested, config, recipe, cache.store.memo, report)
    may_build = not config.no_build and has_room(cache.store, config)
    context = Context(
        cache, config.runtime, report, may_build, stays_loaded=True, known_tokenizers=loaded_models.tokenizers
    )
    weights_from = _admit_weights_from(body.weights_from, config, recipe)
    model = open_model(options, context, weights_from, has_image=params.image is not None)
    if body.MASK_IS_TRANSPARENCY and params.image and not params.mask and not model.edits:
        params = dataclasses.replace(params, mask=params.image.transparent_area())
    if isinstance(body, PreloadBody):
        params = example_request(model, model.default_size, 1, _WARM_UP_STEPS)
    else:
        params = with_defaults(model, params)
        _check_medium(body, model, params)
    if isinstance(model, FamilyModel) and not model.bundle:
        size_is_fixed = not isinstance(body, PreloadBody) and bool(params.given & {"size", "image"})
        if cached := catalogue.find_cached_engines(model, params, size_is_fixed):
            model, params = model.with_options(**cached.options), dataclasses.replace(params, size=cached.size)
        elif not config.no_build and _would_bake_a_lora(model, recipe):
            model = model.with_options(swappable=True)
    model.read_ahead()
    cache.store.memo.save()
    return GenerationRequest(model, params, report)


def _check_medium(body: GenerateBody, model: OpenedModel, params: Parameters) -> None:
    if model.makes_video and not body.MAKES_VIDEO:
        raise FieldError("model", f"{body.model} makes video. Send the request to /v1/videos.")
    if body.MAKES_VIDEO and not model.makes_video:
        raise FieldError("model", f"{body.model} makes still images. Send the request to /v1/images/generations.")
    if params.frames * math.prod(params.size) > MAX_CLIP_PIXELS:
        raise InputError(
            f"A clip may have {MAX_CLIP_PIXELS // 10**6} megapixels in all its frames, "
            f"and {params.frames} frames of {params.size} have more."
        )


def _would_bake_a_lora(model: FamilyModel, recipe: Recipe | None) -> bool:
    """Say whether baked plans would be built for a request's own LoRA, though nobody has asked for baked ones.

    Each strength would then need a build, and a place in memory.
    """
    spec = model.spec
    operators_options = recipe.options if recipe else {}
    if "swappable" in model.options:
        return False
    if len(spec.loras) <= len(operators_options.get("loras", ())):
        return False
    return not (model.may_have_baked_plans(spec) and model.find(spec))


def _admit_weights_from(model: str | None, config: Configuration, recipe: Recipe | None) -> str | None:
    if recipe and recipe.weights_from:
        if model:
            raise recipe.fixed_option_error("weights_from")
        return recipe.weights_from
    if not model:
        return None
    spec = admit({"model": model}, config)
    if spec.revision:
        raise InputError(f"This server pins the revision of {spec.model}, which weights_from cannot name.")
    return str(spec.model)
