"""Open the model that a request names, and complete the request from it."""

import dataclasses
from typing import Any

from engine_builder.cache.bundle_index import is_bundle
from engine_builder.core.errors import InputError
from engine_builder.generation.context import Context
from engine_builder.generation.family import FamilyModel
from engine_builder.generation.model import OpenedModel
from engine_builder.generation.parameters import CLIP_FIELDS, Parameters, flag_of
from engine_builder.generation.pasted_settings import apply_pasted_settings
from engine_builder.generation.signature import edits_images
from engine_builder.generation.stock import StockModel
from engine_builder.models.any_transformer import local_pipeline_index, stock_pipeline_index, with_given_files
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.plans.fit import gpu_to_run_on


def open_model(
    options: dict[str, Any], context: Context, weights_from: str | None = None, has_image: bool = False
) -> OpenedModel:
    """Open a model or a bundle. ``options`` are the fields of a ``Spec`` that the user has set.

    Whole plans take no reference image. So with ``has_image``, a family's pipeline that edits runs as it is.
    """
    spec = Spec(**options)
    if context.runtime == "tensorrt":
        gpu_to_run_on(spec.device)  # This raises if there is no such GPU.
    if spec.model not in FAMILIES and is_bundle(spec.model):
        return FamilyModel(options, context, weights_from, is_bundle=True)
    if weights_from:
        raise InputError("--weights-from is for a swappable bundle, and MODEL is not a bundle.")
    index = stock_pipeline_index(spec, context.cache.store.memo, context.report)
    if index is None and has_image and (own := local_pipeline_index(spec)) and edits_images(own):
        index = with_given_files(own, spec, context.cache.store.memo)
    return StockModel(options, context, index) if index else FamilyModel(options, context)


def with_defaults(model: OpenedModel, params: Parameters) -> Parameters:
    """Fill the fields that the user did not set, from any pasted settings or else from the model's own."""
    report = model.context.report
    for field in () if model.makes_video else CLIP_FIELDS:
        if getattr(params, field):
            raise InputError(
                f"{flag_of(field)} does not apply to {model.title}, which makes still images.", "Leave it out."
            )
    params = _filled(model, params)
    if params.pasted_settings:
        params = _filled(model, apply_pasted_settings(model, params, report))
    image = params.image
    if image and "size" not in params.given and not model.edits and params.size != image.size:
        report.warn(
            f"The image is {image.width}x{image.height}, and is scaled to {params.size}, "
            f"as {model.title} takes sides in multiples of {model.side_step}."
        )
    return params


def _filled(model: OpenedModel, params: Parameters) -> Parameters:
    unset = {name: value for name, value in model.defaults(params).items() if name not in params.given}
    return dataclasses.replace(params, **unset)


def example_request(model: OpenedModel, size: Size, count: int, steps: int) -> Parameters:
    """Return parameters for timing or preloading, with a white picture for each image that the model requires."""
    from PIL import Image

    fields = model.example_fields(Image.new("RGB", size, "white"))
    fields |= {"size": size, "count": count, "steps": steps}
    return with_defaults(model, Parameters(prompts=["a lighthouse at dusk"], given=frozenset(fields), **fields))
