"""Make images with a diffusers pipeline, timing each part."""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image

from engine_builder.core.errors import InputError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.families.adapter import PipelineParts
from engine_builder.families.family import Checkpoint
from engine_builder.families.settings import ASSUMED
from engine_builder.generation.ignored_options import ignored_option_warnings, uses_negative_prompt
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.previews import Previews, previewing
from engine_builder.networks.shapes import Range
from engine_builder.options.sizes import Size
from engine_builder.pipelines.flow_scheduler import FlowScheduler
from engine_builder.pipelines.loaded import Loaded
from engine_builder.pipelines.schedulers import check_steps, make_scheduler
from engine_builder.pipelines.stock import check_task, stock_pipeline
from engine_builder.runtime.timeline import Timeline

_MAX_DISTILLED_STEPS = 8
"""Sampling with this many steps or fewer, and with no guidance, is taken to mean that the model is distilled."""


@dataclass(frozen=True)
class Picture:
    """A generated PIL image, with the prompt, seed and scheduler that made it."""

    image: Any
    prompt: str
    seed: int
    scheduler: Any


@dataclass(frozen=True)
class ImageGenerator:
    """A model's parts and tokenizers, with the batch size and the prompt lengths that one denoiser call takes."""

    parts: PipelineParts
    tokenizers: Mapping[str, Any]
    batch: int
    tokens: Range

    @staticmethod
    def from_loaded(loaded: Loaded) -> "ImageGenerator":
        """Create a generator with the limits of the denoiser's plan, or of the spec if the denoiser has no plan."""
        family = loaded.checkpoint.family
        batch = loaded.spec.batch
        axis = family.prompt_axis
        tokens = Range(axis.shortest, axis.usual, max(axis.usual, loaded.spec.tokens))
        if denoiser := loaded.get(family.DENOISER):
            profile = denoiser.engine.profiles[0]
            batch = max(1, profile["batch"].max // denoiser.engine.network.ROWS_PER_IMAGE)
            tokens = profile["tokens"]
        return ImageGenerator(loaded.pipeline_parts(), loaded.tokenizers(), batch, tokens)


class _PendingImage(NamedTuple):
    """One image that is still to be made. ``tokens`` is the length at which its prompt is encoded."""

    request_index: int
    seed: int
    prompt: str
    tokens: int


def generate(
    generator: ImageGenerator, params: Parameters, timeline: Timeline, report: Reporter = SILENT
) -> Iterator[Picture]:
    """Yield one request's pictures as each batch finishes.

    Every call has its own pipeline and scheduler, so threads need no lock.
    """
    for _, picture in generate_together(generator, [(params, report)], timeline, report):
        yield picture


def generate_together(
    generator: ImageGenerator,
    requests: Sequence[tuple[Parameters, Reporter]],
    timeline: Timeline,
    report: Reporter,
    previews: Mapping[int, Previews] | None = None,
) -> Iterator[tuple[int, Picture]]:
    """Run several requests in shared batches, and yield each picture with the index of its request.

    The requests must have the same ``batch_key``. Warnings go to a request's own reporter, and progress to ``report``.
    ``previews`` is keyed by the index of each request that wants them. They show the first pass.
    """

    def timed_call(part: str, tensors: Mapping[str, Any]) -> Any:
        with timeline.span(part):
            return generator.parts.call(part, tensors)

    parts = dataclasses.replace(generator.parts, call=timed_call)
    all_params = [params for params, _ in requests]
    params = all_params[0]
    for request_params in all_params:
        check_parameters(parts.checkpoint, request_params)

    pending: list[_PendingImage] = []
    for request_index, (request_params, request_report) in enumerate(requests):
        pending += _pending_images(generator, request_index, request_params, request_report)
    if len(requests) > 1:
        pending.sort(key=lambda image: image.tokens)

    pipe = _make_pipeline(parts, generator.tokenizers, params, params.task)
    for batch in _batches(pending, generator.batch):
        report("started", stage="generate", message=f"{len(batch)} of {len(pending)} images")
        with timeline.span("total"):
            prompt_arguments = _encode_prompts(parts, generator.tokenizers, all_params, batch)
            noise_generators = [torch.Generator().manual_seed(image.seed) for image in batch]
            rows = [(image.seed, (previews or {}).get(image.request_index)) for image in batch]
            with previewing(pipe, params.size, rows):
                images = _sample(pipe, params, [params.image] * len(batch), prompt_arguments, noise_generators, report)
            if params.upscale > 1:
                hires_params = params.second_pass(images[0], parts.checkpoint.side_step)
                hires_pipe = _make_pipeline(parts, generator.tokenizers, params, "img2img")
                images = _sample(hires_pipe, hires_params, images, prompt_arguments, noise_generators, report)
        report("finished", stage="generate")
        for image, requested in zip(images, batch, strict=True):
            yield requested.request_index, Picture(image, requested.prompt, requested.seed, pipe.scheduler)


def check_parameters(checkpoint: Checkpoint, params: Parameters) -> None:
    """Check that the model can run these parameters, as far as that can be told without its engines."""
    check_task(checkpoint, "img2img" if params.upscale > 1 else params.task)
    params.check_strength()
    step = checkpoint.side_step
    if any(side % step for side in params.size):
        suggested = Size(*(max(step, side // step * step) for side in params.size))
        raise InputError(f"{checkpoint.family.title} takes sides in multiples of {step}. Use --size {suggested}.")
    check_steps(_make_scheduler(checkpoint, params), params.steps)
    support = checkpoint.family.pipeline()
    support.check_clip_skip(checkpoint, params.clip_skip)
    for text in params.all_prompts(support.prompt_syntax):
        support.prompt_syntax.check_weights(text)
    if params.true_cfg_scale > 1 and not support.takes_true_cfg:
        advice = "" if checkpoint.settings.distilled else " Its --guidance is classifier-free guidance already."
        raise InputError(f"--true-cfg-scale does not apply to {checkpoint.family.title}.{advice}")
    if params.ip_image is not None and not checkpoint.image_encoder:
        missing = "its --image-encoder" if checkpoint.image_projection else "an --ip-adapter"
        raise InputError(f"--ip-image needs {missing}.")
    if params.control_images and len(params.control_images) != len(checkpoint.controlnets):
        raise InputError(
            "Give one --control-image for each --controlnet: "
            f"there are {len(params.control_images)} and {len(checkpoint.controlnets)}."
        )


def _pending_images(
    generator: ImageGenerator, request_index: int, params: Parameters, report: Reporter
) -> list[_PendingImage]:
    """List the images that one request asks for, and warn about anything in the request that will be ignored."""
    checkpoint = generator.parts.checkpoint
    support = checkpoint.family.pipeline()
    prompt_warnings = support.prompt_warnings(
        checkpoint, generator.tokenizers, params.all_prompts(support.prompt_syntax)
    )
    for warning in (*ignored_option_warnings(checkpoint, params), *prompt_warnings):
        report.warn(warning)
    if params.mask is not None and "note" in params.mask.info:
        report.warn(params.mask.info["note"])
    images: list[_PendingImage] = []
    for prompt in params.prompts:
        tokens = _encoded_length(generator, params, prompt, report)
        for _ in range(params.count):
            images.append(_PendingImage(request_index, params.seed + len(images), prompt, tokens))
    return images


def _encoded_length(generator: ImageGenerator, params: Parameters, prompt: str, report: Reporter) -> int:
    """Return the length at which a prompt is encoded, with a warning if the engines cannot take all of it."""
    checkpoint = generator.parts.checkpoint
    support = checkpoint.family.pipeline()
    texts = [prompt, params.negative_prompt] if uses_negative_prompt(checkpoint, params) else [prompt]
    texts = [params.escape_if_literal(text, support.prompt_syntax) for text in texts]
    needed = support.tokens_needed(checkpoint, generator.tokenizers, texts)
    available = generator.tokens.max
    if needed > available:
        longest = checkpoint.family.prompt_axis.longest
        if needed > longest:
            advice = f"No engine reads more than {support.prompt_capacity(longest)}, so shorten it."
        else:
            advice = f"To use all of it, build with --tokens {needed}."
        report.warn(f"A prompt was cut to its first {support.prompt_capacity(available)} tokens. {advice}")
    return max(min(needed, available), generator.tokens.min)


def _batches(pending: Sequence[_PendingImage], batch_size: int) -> Iterator[list[_PendingImage]]:
    """Split the images into batches, in order.

    Padding a prompt with empty chunks would change its image, so all the prompts in a batch have the same length.
    """
    for _, group in itertools.groupby(pending, key=lambda image: image.tokens):
        same_length = list(group)
        for start in range(0, len(same_length), batch_size):
            yield same_length[start : start + batch_size]


def _encode_prompts(
    parts: PipelineParts,
    tokenizers: Mapping[str, Any],
    all_params: Sequence[Parameters],
    batch: Sequence[_PendingImage],
) -> dict[str, Any]:
    """Return the pipeline's prompt arguments for a batch. Each request is encoded with its own negative prompt."""
    support = parts.checkpoint.family.pipeline()
    per_request = []
    for request_index, images in itertools.groupby(batch, key=lambda image: image.request_index):
        params = all_params[request_index]
        prompts = [params.escape_if_literal(image.prompt, support.prompt_syntax) for image in images]
        negative_prompt = None
        if uses_negative_prompt(parts.checkpoint, params):
            negative_prompt = params.escape_if_literal(params.negative_prompt, support.prompt_syntax)
        arguments = support.prompt_arguments(
            parts, tokenizers, prompts, negative_prompt, batch[0].tokens, params.clip_skip
        )
        per_request.append(arguments)
    return _concatenate_arguments(per_request)


def _concatenate_arguments(per_request: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join several requests' prompt arguments along the batch axis. Any other value is taken from the first."""
    joined = dict(per_request[0])
    for name, first_value in joined.items():
        if isinstance(first_value, torch.Tensor):
            joined[name] = torch.cat([arguments[name] for arguments in per_request])
        elif isinstance(first_value, list):
            joined[name] = [item for arguments in per_request for item in arguments[name]]
    return joined


def _make_pipeline(parts: PipelineParts, tokenizers: Mapping[str, Any], params: Parameters, task: str) -> Any:
    with_controlnet = bool(params.control_images)
    return stock_pipeline(parts, task, tokenizers, with_controlnet, _make_scheduler(parts.checkpoint, params))


def _make_scheduler(checkpoint: Checkpoint, params: Parameters) -> Any:
    """Create the request's scheduler, with trailing timesteps if the model seems to be distilled.

    A few steps with no guidance suggest a model such as Turbo, which must start from the last timestep. A folder's
    config says so. A single file does not, and with its family's usual spacing a single step would be at timestep 1.
    """
    is_distilled = params.steps == 1 or (params.steps <= _MAX_DISTILLED_STEPS and not params.uses_guidance)
    if is_distilled and checkpoint.settings.scheduler.get(ASSUMED):
        return make_scheduler(checkpoint.settings, params.scheduler, timestep_spacing="trailing")
    return make_scheduler(checkpoint.settings, params.scheduler)


def _sample(
    pipe: Any,
    params: Parameters,
    init_images: Sequence[Any],
    prompt_arguments: dict[str, Any],
    noise_generators: list[torch.Generator],
    report: Reporter,
) -> list[Any]:
    """Run the pipeline on one batch, and return its PIL images."""

    def report_step(pipe: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        report("progress", stage="generate", fraction=min(1, (step + 1) / pipe.num_timesteps))
        return tensors

    arguments = _image_arguments(params, init_images)
    if "width" in inspect.signature(pipe.__call__).parameters:
        arguments |= params.size._asdict()
    if params.ip_image is not None:
        pipe.set_ip_adapter_scale(1.0 if params.ip_scale is None else params.ip_scale)
        arguments["ip_adapter_image"] = params.ip_image
    if params.true_cfg_scale > 1:
        arguments["true_cfg_scale"] = params.true_cfg_scale
    if isinstance(pipe.scheduler, FlowScheduler):
        pipe.scheduler.generator = noise_generators
    output = pipe(
        **prompt_arguments,
        **arguments,
        num_inference_steps=params.steps,
        guidance_scale=params.guidance,
        generator=noise_generators,
        callback_on_step_end=report_step,
    )
    if params.mask is None:
        return list(output.images)
    return restore_unmasked_pixels(output.images, arguments["image"], arguments["mask_image"][0])


def _image_arguments(params: Parameters, init_images: Sequence[Any]) -> dict[str, Any]:
    """Return the pipeline's arguments for the starting images, the mask and the control images, at the output size."""

    def resized(images: Sequence[Any]) -> list[Any]:
        return [image.resize(params.size, Image.Resampling.LANCZOS) for image in images]

    arguments: dict[str, Any] = {}
    if params.image is not None:
        arguments["image"] = resized(init_images)
        arguments["strength"] = params.denoising_strength
    if params.mask is not None:
        arguments["mask_image"] = resized([params.mask] * len(init_images))
    if params.control_images:
        control_images = resized(params.control_images)
        scales = [float(scale) for scale in params.control_scales] or [1.0] * len(control_images)
        # The text-to-image pipelines of diffusers take the control image as ``image``.
        control_argument = "image" if params.image is None else "control_image"
        has_several = len(control_images) > 1
        arguments[control_argument] = control_images if has_several else control_images[0]
        arguments["controlnet_conditioning_scale"] = scales if has_several else scales[0]
    return arguments


def restore_unmasked_pixels(generated: Sequence[Any], originals: Sequence[Any], mask: Any) -> list[Any]:
    """Copy back the original pixels outside the mask, because the VAE changes every pixel a little.

    The mask's edge is at half brightness, which is also where diffusers puts it.
    """
    binary_mask = mask.convert("L").point(lambda value: 255 if value >= 128 else 0)
    return [
        Image.composite(image, original.convert("RGB"), binary_mask)
        for image, original in zip(generated, originals, strict=True)
    ]
