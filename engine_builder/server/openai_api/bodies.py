"""The bodies of OpenAI's requests and responses, with the service's own fields as extra ones."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

from engine_builder.server.bodies import MAX_IMAGES, GenerationOptions

_NO_EFFECT = "This has no effect, and any value but `auto` gets a warning."
_User = Annotated[str | None, Field(max_length=256, description="This goes into the request's line of the log.")]


class OpenAIRequest(GenerationOptions):
    prompt: str
    model: str = Field("", description="Name a model of `/v1/models`. The default is the first `--preload` model.")
    size: str = Field("auto", description="Write it as \"768x512\". With `auto` it is the model's, or the image's.")
    user: _User = None
    safety_identifier: _User = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        """In OpenAI's API, a field that is null has its default."""
        if isinstance(body, dict):
            return {name: value for name, value in body.items() if value is not None}
        return body


class CreateImageRequest(OpenAIRequest):
    """A request for images, as OpenAI's clients send it."""

    n: int = Field(1, ge=1, le=MAX_IMAGES, description="This many images are made.")
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100, description="This is the quality of a JPEG or a WebP.")
    response_format: Literal["b64_json", "url"] = Field("b64_json", description="A `url` is a data URL.")
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3, description="A stream shows each image this often before it is done.")
    background: Literal["auto", "opaque"] = "auto"
    quality: Literal["auto", "low", "medium", "high", "xhigh", "max", "standard", "hd"] = Field(
        "auto", description=_NO_EFFECT
    )
    complexity: Literal["auto", "low", "medium", "high"] = Field("auto", description=_NO_EFFECT)
    style: Literal["auto", "vivid", "natural"] = Field("auto", description=_NO_EFFECT)
    moderation: Literal["auto", "low"] = Field("auto", description="The service filters nothing, whatever this is.")


class ImageReference(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    image_url: str = Field(description="This must be a data URL, since the service fetches nothing.")


class EditImageRequest(CreateImageRequest):
    """A request to edit an image. A form has the files `image` and `mask` in place of the references to them."""

    images: list[ImageReference] = Field(min_length=1)
    mask: ImageReference | None = Field(None, description="The image is repainted where this is fully transparent.")
    strength: float | None = None
    input_fidelity: Literal["auto", "high", "low"] = Field("auto", description=_NO_EFFECT)
    store: Literal[False] = False


class CreateVideoRequest(OpenAIRequest):
    """A request for a clip, with the fields that vLLM-Omni and SGLang add to OpenAI's."""

    input_reference: ImageReference | None = Field(
        None, description="The clip starts from this. In a form it is a file."
    )
    seconds: float | None = Field(None, strict=False, description="This is used if there is no `num_frames`.")
    frames: int | None = Field(None, validation_alias=AliasChoices("num_frames", "frames"))
    steps: int | None = Field(None, validation_alias=AliasChoices("num_inference_steps", "steps"))
    guidance: float | None = Field(None, validation_alias=AliasChoices("guidance_scale", "guidance"))
    fps: float | None = None
    width: int | None = Field(None, description="With `height`, this takes the place of `size`.")
    height: int | None = None
    lossless: bool = False


class VideoProblem(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    """A clip that is being made, or waits to be fetched. The fields from `num_frames` on are the service's own."""

    id: str
    object: Literal["video"] = "video"
    model: str
    prompt: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int
    created_at: int
    completed_at: int | None
    error: VideoProblem | None
    size: str = "auto"
    seconds: str = "auto"
    num_frames: int | None = None
    fps: float | None = None
    seed: int | None = None
    warnings: list[str]
    notes: list[str]


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class DeletedVideo(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True


class OpenAIImage(BaseModel):
    b64_json: str | None = None
    url: str | None = None
    seed: int


class ImagesResponse(BaseModel):
    """The images of one request. The fields from `id` on are the service's own."""

    created: int
    data: list[OpenAIImage]
    model: str
    size: str
    output_format: str
    background: str
    id: str
    warnings: list[str]
    notes: list[str]
    runtime: str
    seconds: dict[str, float]
    images_per_second: float
    batched: int


class OpenAIModel(BaseModel):
    id: str
    object: Literal["model"]
    created: int = Field(description="This is when the service started.")
    owned_by: str
    family: str


class OpenAIModels(BaseModel):
    object: Literal["list"]
    data: list[OpenAIModel]


class OpenAIProblem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIRefusal(BaseModel):
    """The body of every error response from OpenAI's routes."""

    error: OpenAIProblem
