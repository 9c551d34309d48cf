"""The JSON bodies of requests and responses.

These classes give OpenAPI its types. The values are checked by ``Spec`` and ``Parameters``.
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from engine_builder.generation.parameters import CLIP_FIELDS, DRAWING_OPTIONS, MAX_PROMPTS
from engine_builder.models.options.fields import Option
from engine_builder.models.spec import OPTIONS

MAX_IMAGES = 16
MAX_PIXELS = 17_000_000
MAX_CLIP_PIXELS = 500_000_000
"""This counts all frames. It is ten seconds of 1920x1080, at 24 frames a second."""
MAX_JSON_VALUES = 500
Status = Literal["queued", "running", "done", "failed", "cancelled"]
_IMAGE_FORM = f" Send a PNG, JPEG or WebP of up to {MAX_PIXELS // 10**6} megapixels, in base64 or as a data URL."
_NOT_IN_OPENAIS_REQUESTS = ("prompts", "size", "count", "image", "mask", "strength", *CLIP_FIELDS)


def _with_fields(base: Any, options: Iterable[Option], paths_are_images: bool = False) -> Any:
    """Return a subclass that has a field for each option. A field that is null or absent is not set."""
    fields: dict[str, Any] = {}
    for each in options:
        description = (
            "No request may set this." if each.code else each.help + _IMAGE_FORM * (each.path and paths_are_images)
        )
        fields[each.name] = (each.json | None, Field(None, description=description))
    return create_model(base.__name__, __base__=base, **fields)


class SpecBody(_with_fields(BaseModel, OPTIONS.values())):  # type: ignore[misc]
    """A model, and the options of the engines to build for it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str = Field(description="Name an alias, a recipe, a model inside the models folder, or an allowed Hub id.")

    @model_validator(mode="before")
    @classmethod
    def _check_value_count(cls, body: Any) -> Any:
        """Refuse a body with too many values. This runs first, as validation makes a large error for each bad value."""
        values = [body]
        for value in values:  # The list grows as nested values are found.
            if isinstance(value, list | dict):
                if len(values) + len(value) > MAX_JSON_VALUES:
                    raise ValueError(f"a body may have {MAX_JSON_VALUES} values at most")
                values.extend(value.values() if isinstance(value, dict) else value)
        return body

    def options(self) -> dict[str, Any]:
        """Return the fields that the client has set, as keyword arguments for ``Spec``. Null and [] set nothing."""
        stated = self.model_dump(include=set(OPTIONS), exclude_unset=True)
        return {name: value for name, value in stated.items() if value not in (None, [])}


_SHARED = [each for name, each in DRAWING_OPTIONS.items() if name not in _NOT_IN_OPENAIS_REQUESTS]


class GenerationOptions(_with_fields(SpecBody, _SHARED, paths_are_images=True)):  # type: ignore[misc]
    """The fields that ``/generate`` and OpenAI's routes both take."""

    id: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$",
        description="The generation can be followed and cancelled by this id. If it is absent, it is random.",
    )
    weights_from: str | None = Field(None, description="A swappable bundle takes its weights from this model.")


class GenerateBody(_with_fields(GenerationOptions, DRAWING_OPTIONS.values(), paths_are_images=True)):  # type: ignore[misc]
    """A generation request: a model, the options of its engines, and the images to make."""

    MASK_IS_TRANSPARENCY: ClassVar[bool] = False
    """If true, the mask marks what is fully transparent, whatever its colours. That is OpenAI's rule."""

    MAKES_VIDEO: ClassVar[bool] = False

    prompts: list[str] = Field(
        description=f"A request may have up to {MAX_PROMPTS} prompts, and make up to {MAX_IMAGES} images in all."
    )


class Problem(BaseModel):
    """A description of what went wrong."""

    message: str


class Refusal(BaseModel):
    """The body of every error response."""

    error: Problem


class BuildState(BaseModel):
    """The status of a build, with its engines or its error once it has ended."""

    id: str
    status: Status
    engines: dict[str, dict[str, Any]] = Field(
        description="Once the build is done, this has each part's engine, as `trt-build --json` prints it."
    )
    error: Problem | None


class Image(BaseModel):
    png: str = Field(description="The PNG file is encoded in base64.")
    prompt: str
    seed: int


class Images(BaseModel):
    """The images of one generation request, and the time that they took."""

    images: list[Image]
    runtime: str
    seconds: dict[str, float] = Field(description="This has the time spent in each part, and the `total`.")
    images_per_second: float
    warnings: list[str]
    notes: list[str] = Field(description="These say what the service chose, such as files that a model lacked.")
    batched: int = Field(description="This many requests ran together. The times are for all of them.")


class GenerationState(BaseModel):
    """The status and progress of a generation, with its images or its error once it has ended."""

    id: str
    status: Status
    fraction: float = Field(description="This much of the sampler's current pass is done, from 0 to 1.")
    result: Images | None = Field(description="Only a generation that `POST /generations` started keeps its images.")
    error: Problem | None


class Model(BaseModel):
    """A model or add-on that a request may name."""

    name: str
    kind: str = Field(
        description="This says what the file is, such as `model`, `recipe`, `bundle`, `LoRA`, `VAE` or `ControlNet`."
    )
    family: str


class Models(BaseModel):
    models: list[Model]
