"""Turn the body of a ``/generate`` request into checked parameters and a choice of engines."""

import concurrent.futures
import dataclasses
from typing import TYPE_CHECKING, Any

from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import Reporter
from engine_builder.engine_cache import EngineCache
from engine_builder.engines import Engines
from engine_builder.generation.choice import select_model
from engine_builder.generation.parameters import PLACEHOLDER_SIZE, Parameters, resolve_seed
from engine_builder.generation.selection import Selection
from engine_builder.generation.tags import resolve_prompt_tags, untagged_embedding_warnings
from engine_builder.options.sizes import parse_size
from engine_builder.resolve.resolution import resolve
from engine_builder.server.bodies import MAX_IMAGES, GenerateBody, SpecBody
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.encoded_images import EncodedImage, convert_images
from engine_builder.server.errors import FieldError
from engine_builder.server.folders import ui_folder
from engine_builder.server.generation_state import Generation
from engine_builder.server.loaded_models import LoadedModels
from engine_builder.server.policy import admit, admitted_options
from engine_builder.server.recipes import Recipe
from engine_builder.spec import Spec

if TYPE_CHECKING:
    from engine_builder.generation.any_model.selection import PipelineSelection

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


class _ServerSelection(Selection):
    """A selection that leaves building to the build queue, and reuses the tokenizers of a model that is loaded."""

    def __init__(
        self,
        options: dict[str, Any],
        config: Configuration,
        cache: EngineCache,
        report: Reporter,
        weights_from: str | None,
        loaded_models: LoadedModels,
    ) -> None:
        super().__init__(options, config.runtime, cache, False, report, weights_from, gpu_memory=loaded_models)
        self._builds_block_plans = not config.no_build  # Only a call of the model shows which of these it needs.
        self._loaded_models = loaded_models
        default_batch = 1 if options.get("static") else config.batch
        self._batch_to_build = options.get("batch", default_batch)

    def ensure(self, spec: Spec) -> Engines:
        if engines := self.find(spec):
            return engines
        raise NeedsBuildError(dataclasses.replace(spec, batch=self._batch_to_build))

    def _with_parts_that_stay(self, spec: Spec) -> Spec:
        """Give an offloaded transformer's VAE swappable plans, so that no LoRA loads the transformer a second time."""
        spec = super()._with_parts_that_stay(spec)
        if self.placement.way == "offloaded" and self._builds_block_plans:
            return dataclasses.replace(spec, swappable=True)
        return spec

    def tokenizers(self) -> dict[str, Any]:
        return self._loaded_models.tokenizers(self.spec) or super().tokenizers()


@dataclasses.dataclass(eq=False)
class GenerationRequest:
    """A request that is ready for the worker thread, which answers it through ``result``."""

    selection: "Selection | PipelineSelection"
    params: Parameters
    report: Reporter
    generation: Generation | None = None
    """A preload has none."""
    result: concurrent.futures.Future[dict[str, Any]] = dataclasses.field(default_factory=concurrent.futures.Future)

    def can_batch_with(self, other: "GenerationRequest") -> bool:
        batch_key = self.params.batch_key
        if batch_key is None or not isinstance(self.selection, Selection):
            return False  # In a stock pipeline, padding one prompt to the length of another may change its image.
        return self.selection.spec == other.selection.spec and batch_key == other.params.batch_key


def parse_parameters(body: GenerateBody) -> Parameters:
    """Check the body's images and parameters. The images stay encoded, and the model is not needed."""
    fields = body.model_dump(exclude={*SpecBody.model_fields, "size", "seed", "weights_from", "id"})
    fields |= convert_images(body, lambda text, field: EncodedImage(text, field, body.MASK_IS_TRANSPARENCY))
    image, mask = fields["image"], fields["mask"]
    if body.MASK_IS_TRANSPARENCY and mask and mask.size != image.size:
        sizes = f"{mask.width}x{mask.height} and the image is {image.width}x{image.height}"
        raise FieldError("mask", f"The mask is {sizes}. They must have the same size.")
    size = PLACEHOLDER_SIZE if body.size is None else parse_size(body.size, "size")
    params = Parameters(size=size, seed=resolve_seed(body.seed), **fields)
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
    cache = EngineCache(config.cache_dir)
    folder = ui_folder(config)
    roots = [folder] if folder else []
    recipe = config.recipes.get(body.model)
    requested_options = recipe.apply_to(body.options()) if recipe else body.options()
    requested_options, params = resolve_prompt_tags(requested_options, params, roots)
    for warning in untagged_embedding_warnings(requested_options, params, roots):
        report.warn(warning)
    options = admitted_options(requested_options, config, recipe, cache.store.memo, report)
    weights_from = _admit_weights_from(body.weights_from, config, recipe)
    selection = select_model(
        lambda: _ServerSelection(options, config, cache, report, weights_from, loaded_models),
        options,
        config.runtime,
        cache,
        build=not config.no_build,
        report=report,
        weights_from=weights_from,
        has_image=params.image is not None,
    )

    set_by_client = [name for name in body.model_fields_set if getattr(body, name) is not None]
    if isinstance(body, PreloadBody) and not isinstance(selection, Selection):
        params = selection.placeholder_parameters(selection.default_size, 1, _WARM_UP_STEPS)
    else:
        params = selection.with_model_defaults(params, set_by_client)
    size_was_pasted = any(name.lower() == "size" for name in params.pasted_settings)
    size_is_fixed = "size" in set_by_client or size_was_pasted or params.image is not None
    if not isinstance(selection, Selection):
        selection.download()
    elif not selection.bundle:
        if cached := catalogue.find_cached_engines(options, cache, selection, params, size_is_fixed):
            selection = _ServerSelection(options | cached.options, config, cache, report, weights_from, loaded_models)
            params = dataclasses.replace(params, size=cached.size)
        elif not config.no_build and _would_bake_a_lora(selection, body, recipe):
            selection = _ServerSelection(options | {"swappable": True}, config, cache, report, None, loaded_models)
        _read_weights_ahead(selection.spec, cache, report)
    cache.store.memo.save()
    return GenerationRequest(selection, params, report)


def _would_bake_a_lora(selection: Selection, body: GenerateBody, recipe: Recipe | None) -> bool:
    """Say whether baked plans would be built for a request's own LoRA, though nobody has asked for baked ones.

    Each strength would then need a build, and a place in memory.
    """
    spec = selection.spec
    operators_options = recipe.options if recipe else {}
    if "swappable" in body.model_fields_set or "swappable" in operators_options:
        return False
    if len(spec.loras) <= len(operators_options.get("loras", ())):
        return False
    return not (selection.may_have_baked_plans(spec) and selection.find(spec))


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


def _read_weights_ahead(spec: Spec, cache: EngineCache, report: Reporter) -> None:
    """Download a swappable model's weights, or digest a baked one's, so that the worker thread never has to."""
    if spec.swappable:
        cache.opener.open(spec, with_weights=True, download=True, report=report)
    else:
        resolve(spec, cache.opener, download=False, report=report)
