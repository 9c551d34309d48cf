"""Turn one of OpenAI's requests into the service's own."""

from typing import Any, ClassVar

from engine_builder.server.bodies import GenerateBody, GenerationOptions
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import FieldError
from engine_builder.server.openai_api.bodies import (
    CreateImageRequest,
    CreateVideoRequest,
    EditImageRequest,
    ImageReference,
)

_ADVICE_FOR_IGNORED = {
    "quality": "Set steps instead.",
    "complexity": "Set steps instead.",
    "style": "Describe the style in the prompt instead.",
    "input_fidelity": "Set strength instead.",
}


class _TranslatedBody(GenerateBody):
    MASK_IS_TRANSPARENCY: ClassVar[bool] = True


class _ClipBody(GenerateBody):
    MAKES_VIDEO: ClassVar[bool] = True


def as_generate_body(request: CreateImageRequest | CreateVideoRequest, config: Configuration) -> GenerateBody:
    """Return the ``/generate`` body that asks for the same thing. What the client left out stays unset."""
    fields = request.model_dump(include=set(GenerationOptions.model_fields), exclude_unset=True)
    fields |= {"model": request.model or _default_model(config), "prompts": [request.prompt]}
    if request.size != "auto":
        fields["size"] = request.size
    if isinstance(request, CreateVideoRequest):
        return _ClipBody(**fields | _clip_fields(request))
    if isinstance(request, EditImageRequest):
        fields |= _edit_fields(request)
    return _TranslatedBody(**fields, count=request.n)


def _clip_fields(request: CreateVideoRequest) -> dict[str, Any]:
    fields = {"fps": request.fps, "seconds": None if request.frames else request.seconds, "lossless": request.lossless}
    if (request.width is None) != (request.height is None):
        raise FieldError("size", "Give both width and height, or neither.")
    size = {} if request.width is None else {"size": f"{request.width}x{request.height}"}
    image = {"image": _data_url(request.input_reference, "input_reference")} if request.input_reference else {}
    return {**fields, **size, **image}


def _default_model(config: Configuration) -> str:
    if not config.preload:
        raise FieldError("model", "Name a model. There is no default, as the server was started with no --preload.")
    return config.preload[0]


def _edit_fields(request: EditImageRequest) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "image": [_data_url(image, "image") for image in request.images],
        "strength": request.strength,
    }
    if request.mask:
        fields["mask"] = _data_url(request.mask, "mask")
    return fields


def _data_url(reference: ImageReference, field: str) -> str:
    if not reference.image_url.startswith("data:"):
        raise FieldError(field, f"The server fetches nothing, so send the {field} as a file or as a data URL.")
    return reference.image_url


def ignored_field_warnings(request: CreateImageRequest) -> list[str]:
    """Return a warning for each of OpenAI's fields that the request sets, and that will have no effect."""
    warnings = [
        f"{name} does nothing on this server. {advice}"
        for name, advice in _ADVICE_FOR_IGNORED.items()
        if getattr(request, name, "auto") != "auto"
    ]
    if request.output_format == "png" and request.output_compression != 100:
        warnings.append("output_compression does nothing for a PNG. Set output_format to jpeg or webp.")
    if request.stream and request.response_format == "url":
        warnings.append("response_format does nothing for a stream, whose events always have b64_json.")
    if request.partial_images and not request.stream:
        warnings.append("partial_images does nothing without stream.")
    return warnings
