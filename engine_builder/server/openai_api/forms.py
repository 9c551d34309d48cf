"""Read the body of an edit or of a request for video, which OpenAI's clients send as a form of files or as JSON."""

import base64
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import FormData, UploadFile

from engine_builder.core.errors import InputError
from engine_builder.generation.parameters import DRAWING_OPTIONS
from engine_builder.models.spec import OPTIONS
from engine_builder.server.bodies import MAX_JSON_VALUES
from engine_builder.server.errors import FieldError
from engine_builder.server.guard import MAX_BODY_BYTES_WITH_IMAGES, is_form
from engine_builder.server.openai_api.bodies import CreateVideoRequest, EditImageRequest

_MAX_FILES = 32
_IMAGE_FIELDS = ("image", "mask", "ip_image", "control_images", "input_reference")
_LIST_FIELDS = {name for name, each in (OPTIONS | DRAWING_OPTIONS).items() if each.repeats} | {"parts", "gpu"}
_REFERENCE_FIELDS = ("mask", "input_reference")
Body = TypeVar("Body", bound=BaseModel)


async def read_edit_request(request: Request) -> EditImageRequest:
    return await _read(request, EditImageRequest)


async def read_video_request(request: Request) -> CreateVideoRequest:
    return await _read(request, CreateVideoRequest)


async def _read(request: Request, cls: type[Body]) -> Body:
    if is_form(request.headers):
        limits = {"max_files": _MAX_FILES, "max_fields": MAX_JSON_VALUES, "max_part_size": MAX_BODY_BYTES_WITH_IMAGES}
        _check_is_whole(await request.body(), request.headers["content-type"])
        async with request.form(**limits) as form:
            fields = await _fields_of(form)
        if cls is EditImageRequest and "images" not in fields:
            raise FieldError("image", "The form has no image to edit.")
        # Every value in a form is text, so pydantic has to convert numbers and switches.
        return _validate(cls, fields, strict=False)
    if "json" not in request.headers.get("content-type", ""):
        raise HTTPException(415, "Send a form, as multipart/form-data, or JSON with any image as a data URL.")
    try:
        fields = await request.json()
    except (ValueError, RecursionError) as error:
        raise InputError("The body is not valid JSON.") from error
    return _validate(cls, fields, strict=None)


def _check_is_whole(form: bytes, content_type: str) -> None:
    """The parser drops a part that is cut off, and says nothing."""
    boundary = parse_options_header(content_type)[1].get(b"boundary", b"")
    if b"--%b--" % boundary not in form:
        raise InputError("The form is cut off before its last boundary. Send it again.")


def _validate(cls: type[Body], fields: Any, strict: bool | None) -> Body:
    try:
        return cls.model_validate(fields, strict=strict)
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems, body=fields) from None


async def _fields_of(form: FormData) -> dict[str, Any]:
    """Return the JSON that a form stands for. The items of a list come under one name, which may end in ``[]``."""
    fields: dict[str, Any] = {}
    for key, part in form.multi_items():
        name = key.removesuffix("[]").removesuffix("[image_url]")
        value = await _text_of(name, part)
        if name == "image":
            fields.setdefault("images", []).append({"image_url": value})
        elif name in _LIST_FIELDS:
            fields.setdefault(name, []).append(value)
        elif name == "images":
            raise FieldError(name, "In a form, the field is called image.")
        elif name in fields:
            raise FieldError(name[:200], f"The form has {name[:200]} more than once.")
        else:
            fields[name] = {"image_url": value} if name in _REFERENCE_FIELDS else value
    return fields


async def _text_of(name: str, part: UploadFile | str) -> str:
    """Return the text of a part, or a data URL if it is an image file."""
    if isinstance(part, str):
        return part
    if name not in _IMAGE_FIELDS:
        raise FieldError(name[:200], f"{name[:200]} is a file, and only these may be: {', '.join(_IMAGE_FIELDS)}.")
    return "data:;base64," + base64.b64encode(await part.read()).decode()
