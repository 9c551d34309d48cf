"""The JSON bodies of requests and responses.

These classes give OpenAPI its types. The values are checked by ``Spec`` and ``Parameters``.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from engine_builder.generation.parameters import MAX_PROMPTS, MAX_STEPS, Parameters
from engine_builder.options.sizes import MAX_SIDE
from engine_builder.spec import MAX_BATCH, Spec

MAX_IMAGES = 16
MAX_PIXELS = 17_000_000
MAX_JSON_VALUES = 500
Status = Literal["queued", "running", "done", "failed", "cancelled"]
_SIZE_DESCRIPTION = f'A size is written as 512, "768x512" or [768, 512]. Sides are multiples of 8, up to {MAX_SIDE}.'
_Size = Annotated[int | str | list[int] | None, Field(description=_SIZE_DESCRIPTION)]
_IMAGE_DESCRIPTION = (
    f"An image is a PNG, JPEG or WebP of up to {MAX_PIXELS // 10**6} megapixels, in base64 or as a data URL."
)
_Image = Annotated[str, Field(description=_IMAGE_DESCRIPTION)]
_MUST_BE_EMPTY = "The request is refused unless this is empty."


class SpecBody(BaseModel):
    """A model, and the options of the engines to build for it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str = Field(description="Name an alias, a recipe, a model inside the models folder, or an allowed Hub id.")
    min_size: _Size = None
    max_size: _Size = None
    opt_size: _Size = None
    ranges: list[int | str | list[_Size] | dict[str, _Size]] = []
    batch: int = Field(
        Spec.batch, description=f"The engines take this many images in one call. The limit is {MAX_BATCH}."
    )
    tokens: int = Spec.tokens
    static: bool = False
    exact: bool = False
    precision: str | None = None
    swappable: bool = False
    split_weights: bool | None = None
    parts: list[str] | str = []
    revision: str | None = None
    vae: str | None = None
    loras: list[str | list[str | float]] = Field(
        [], description='Each LoRA is written as "name", "name:0.8", "name:0.8:0.5" or ["name", 0.8].'
    )
    encoders: list[str] = []
    embeddings: list[str] = []
    ip_adapter: str | None = None
    image_encoder: str | None = None
    controlnets: list[str] = []
    prediction_type: str | None = None
    tokenizer: str | None = None
    backend: str = Spec.backend
    gpu: list[str] | str = []
    device: int = Spec.device
    any_driver: bool = False
    optimization_level: int = Spec.optimization_level
    plugins: list[str] = Field([], description=_MUST_BE_EMPTY)
    remote: str | None = Field(None, description=_MUST_BE_EMPTY)
    trust: list[str] = Field([], description=_MUST_BE_EMPTY)
    allow_unsigned: bool = Field(False, description="The request is refused if this is true.")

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
        stated = self.model_dump(include=set(SpecBody.model_fields), exclude_unset=True)
        return {name: value for name, value in stated.items() if value not in (None, [])}


class GenerationOptions(SpecBody):
    """The fields that ``/generate`` and OpenAI's routes both take."""

    id: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$",
        description="The generation can be followed and cancelled by this id. If it is absent, it is random.",
    )
    negative_prompt: str = ""
    steps: int = Field(Parameters.steps, description=f"A request may ask for up to {MAX_STEPS} sampling steps.")
    guidance: float = Parameters.guidance
    true_cfg_scale: float = Field(
        Parameters.true_cfg_scale, description="Above 1, FLUX.1 makes a second pass with the negative prompt."
    )
    seed: int | None = Field(
        None, description="The first image has this seed, and the others count up. If it is -1 or absent, it is random."
    )
    scheduler: str | None = None
    clip_skip: int = Parameters.clip_skip
    upscale: float = Parameters.upscale
    upscale_strength: float = Parameters.upscale_strength
    literal: bool = Field(False, description="Read the prompts as plain text, with no weights, tags or settings.")
    control_images: list[_Image] = Field([], max_length=4)
    control_scales: list[float] = []
    ip_image: _Image | None = None
    ip_scale: float | None = None
    weights_from: str | None = Field(None, description="A swappable bundle takes its weights from this model.")


class GenerateBody(GenerationOptions):
    """A generation request: a model, the options of its engines, and the images to make."""

    MASK_IS_TRANSPARENCY: ClassVar[bool] = False
    """If true, the mask marks what is fully transparent, whatever its colours. That is OpenAI's rule."""

    prompts: list[str] = Field(
        description=f"A request may have up to {MAX_PROMPTS} prompts, and make up to {MAX_IMAGES} images in all."
    )
    size: _Size = None
    count: int = Field(Parameters.count, description="This many images are made for each prompt.")
    image: _Image | None = None
    mask: _Image | None = None
    strength: float | None = None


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


class GenerationList(BaseModel):
    generations: list[GenerationState]


class Model(BaseModel):
    """A model or add-on that a request may name."""

    name: str
    kind: str = Field(
        description="This says what the file is, such as `model`, `recipe`, `bundle`, `LoRA`, `VAE` or `ControlNet`."
    )
    family: str


class Models(BaseModel):
    models: list[Model]
