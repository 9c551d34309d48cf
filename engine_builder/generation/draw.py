"""Draw the images of some requests with a loaded model."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image

from engine_builder.core.errors import Error, InputError, is_out_of_memory
from engine_builder.core.events import SILENT, Reporter
from engine_builder.generation.clips import Clip, clip_from
from engine_builder.generation.ignored_options import ignored_option_warnings
from engine_builder.generation.model import LoadedModel, OpenedModel, Prompt
from engine_builder.generation.parameters import Parameters, flag_of
from engine_builder.generation.previews import Previews, show_previews
from engine_builder.generation.signature import ARGUMENT_NAMES
from engine_builder.models.checkpoints.pipeline_call import (
    FPS_ARGUMENTS,
    FRAME_ARGUMENTS,
    argument_among,
    call_defaults,
)
from engine_builder.models.options.sizes import Size
from engine_builder.pipelines.flow_scheduler import FlowScheduler
from engine_builder.runtime.timeline import Timeline


class Picture(NamedTuple):
    """A PIL image or a ``Clip``, with the request, the prompt and the seed that it was drawn from."""

    image: Any
    request_index: int
    params: Parameters
    prompt: str
    seed: int
    scheduler: Any
    pipeline: str
    """The name of the pipeline's class."""


def draw(
    loaded: LoadedModel,
    requests: Sequence[tuple[Parameters, Reporter]],
    timeline: Timeline,
    progress: Reporter = SILENT,
    previews: Mapping[int, Previews] | None = None,
) -> Iterator[Picture]:
    """Yield the pictures as each batch is finished. The requests must have the same ``batch_key``.

    Warnings go to a request's own reporter. ``previews`` is keyed by the index of each request that wants them, and
    they show the first pass.
    """
    model, params = loaded.model, requests[0][0]
    pending = [prompt for index, request in enumerate(requests) for prompt in _prompts_of(loaded, index, *request)]
    if len(requests) > 1:
        pending.sort(key=lambda prompt: prompt.group)
    reports = [report for _, report in requests]
    for batch in _batches(pending, loaded.batch_for(params)):
        progress("started", stage="generate", message=f"{len(batch)} of {len(pending)} images")
        plans = loaded.block_plans
        with plans.reporting_to(reports, progress) if plans else contextlib.nullcontext(), timeline.span("total"):
            shared = loaded.prompt_arguments(batch, timeline)
            generators = [torch.Generator().manual_seed(prompt.seed) for prompt in batch]
            shared["generator"] = generators if len(batch) > 1 else generators[0]
            wishes = [(prompt.seed, (previews or {}).get(prompt.request_index)) for prompt in batch]
            with loaded.pipeline(params, timeline) as pipe:
                images = _sample(model, pipe, params, [params.image] * len(batch), shared, progress, wishes)
            if "size" in params.given and images[0].size != params.size and batch[0] is pending[0]:
                reports[0].warn(f"{model.title} drew {Size(*images[0].size)} in place of {params.size}.")
            if model.spec.frames and not params.seconds and len(images[0].frames) != params.frames:
                reports[0].warn(f"{model.title} made {len(images[0].frames)} frames in place of {params.frames}.")
            if params.upscale > 1:
                second_pass = params.second_pass(images[0], model.side_step)
                with loaded.pipeline(second_pass, timeline) as second_pipe:
                    images = _sample(model, second_pipe, second_pass, images, shared, progress)
        progress("finished", stage="generate")
        scheduler, name = getattr(pipe, "scheduler", None), type(pipe).__name__
        for image, prompt in zip(images, batch, strict=True):
            yield Picture(image, prompt.request_index, prompt.params, prompt.text, prompt.seed, scheduler, name)


def timing_summary(timeline: Timeline, image_count: int, runtime: str) -> dict[str, Any]:
    """Return the seconds for each part and the images per second. ``total`` is what ``bench`` calls end to end."""
    seconds = {stage: sum(times) for stage, times in timeline.samples().items()}
    return {"runtime": runtime, "seconds": seconds, "images_per_second": image_count / seconds["total"]}


def _prompts_of(loaded: LoadedModel, request_index: int, params: Parameters, report: Reporter) -> list[Prompt]:
    """List the images that one request asks for, and warn of anything in it that will be ignored."""
    loaded.model.check(params)
    for warning in (*ignored_option_warnings(loaded.model, params), *loaded.prompt_warnings(params)):
        report.warn(warning)
    prompts: list[Prompt] = []
    for text in params.prompts:
        group = loaded.prompt_group(params, text)
        for _ in range(params.count):
            prompts.append(Prompt(request_index, params, text, params.seed + len(prompts), group))
    return prompts


def _batches(pending: Sequence[Prompt], batch_size: int) -> Iterator[list[Prompt]]:
    for _, grouped in itertools.groupby(pending, key=lambda prompt: prompt.group):
        group = list(grouped)
        for start in range(0, len(group), batch_size):
            yield group[start : start + batch_size]


def _sample(
    model: OpenedModel,
    pipe: Any,
    params: Parameters,
    starts: Sequence[Any],
    shared: dict[str, Any],
    progress: Reporter,
    wishes: Sequence[tuple[int, Previews | None]] = (),
) -> list[Any]:
    """Run the pipeline once, and return its PIL images or its clip. ``starts`` has each one's image, or None."""
    is_modular = hasattr(pipe, "blocks")
    takes = call_defaults(pipe)
    arguments = shared | _image_arguments(model, params, starts, "control_image" in takes)
    for field in ("steps", "guidance", "true_cfg_scale"):
        if ARGUMENT_NAMES[field] in takes and model.passes(field, params):
            arguments[ARGUMENT_NAMES[field]] = getattr(params, field)
    if params.image is not None and "strength" in takes and model.passes("strength", params):
        arguments["strength"] = params.denoising_strength
    if "width" in takes and model.passes("size", params):
        arguments |= params.size._asdict()
    if params.ip_image is not None:
        pipe.set_ip_adapter_scale(1.0 if params.ip_scale is None else params.ip_scale)
        arguments["ip_adapter_image"] = params.ip_image
    if isinstance(getattr(pipe, "scheduler", None), FlowScheduler):
        pipe.scheduler.generator = shared["generator"]

    def before_step(step: int, total: int, *step_arguments: Any) -> None:
        show_previews(pipe, params.size, wishes, step, total, *step_arguments)
        progress("progress", stage="generate", fraction=min(1, step / total))

    lacking = [field for field, name in _IMAGE_ARGUMENTS.items() if name in takes and name not in arguments]
    with watching_steps(pipe, before_step), _explaining_failure(type(pipe).__name__, lacking):
        if params.frames:
            return [_sample_clip(model, pipe, params, arguments, takes)]
        images = list(pipe(**arguments, output="images") if is_modular else pipe(**arguments)[0])
    if len(images) != len(starts) or not all(hasattr(image, "save") for image in images):
        raise InputError(f"{type(pipe).__name__} does not give one image for a prompt.", "Call it from Python.")
    if params.mask is None or images[0].size != params.size:
        return images
    # The VAE changes every pixel a little. The mask's edge is at half brightness, which is where diffusers puts it.
    mask = _resized(params.mask, params).convert("L").point(lambda value: 255 if value >= 128 else 0)
    return [Image.composite(image, _resized(params.image, params).convert("RGB"), mask) for image in images]


def _sample_clip(
    model: OpenedModel, pipe: Any, params: Parameters, arguments: dict[str, Any], takes: Collection[str]
) -> Clip:
    assert params.fps
    for field, spellings in (("frames", FRAME_ARGUMENTS), ("fps", FPS_ARGUMENTS)):
        if (name := argument_among(takes, spellings)) and model.passes(field, params):
            value = getattr(params, field)
            arguments[name] = int(value) if value == int(value) else value
    try:
        outputs = pipe(**arguments, output_type="pil")
    except RuntimeError as error:
        if type(pipe).__name__ == model.title or is_out_of_memory(error):
            raise
        raise ValueError(f"its denoiser does not start from an --image ({error})") from error
    return clip_from(outputs.values if hasattr(pipe, "blocks") else outputs, pipe, params.fps)


_IMAGE_ARGUMENTS = {"image": "image", "mask": "mask_image", "control_images": "control_image"}


def _resized(image: Any, params: Parameters) -> Any:
    return image.resize(params.size, Image.Resampling.LANCZOS)


def _image_arguments(
    model: OpenedModel, params: Parameters, starts: Sequence[Any], takes_control_image: bool
) -> dict[str, Any]:
    """A reference keeps its own size. An image that is repainted must have the size of the result."""
    lists: dict[str, Sequence[Any]] = {}
    if params.image is not None:
        keeps_size = model.edits and params.mask is None
        lists["image"] = params.images if keeps_size else [_resized(image, params) for image in starts]
    if params.mask is not None:
        lists["mask_image"] = [_resized(params.mask, params)] * len(starts)
    if params.control_images:
        keeps_size = not model.passes("size", params)
        # Stable Diffusion's text-to-image pipelines take the control image as ``image``.
        lists["control_image" if takes_control_image else "image"] = [
            image if keeps_size else _resized(image, params) for image in params.control_images
        ]
        if model.passes("control_scales", params):
            scales = [float(scale) for scale in params.control_scales]
            lists["controlnet_conditioning_scale"] = scales or [1.0] * len(params.control_images)
    return {name: list(values) if len(values) > 1 else values[0] for name, values in lists.items()}


@contextlib.contextmanager
def watching_steps(pipe: Any, before_step: Callable[..., None]) -> Iterator[None]:
    """Call ``before_step`` with each step's number, their total, the denoiser's result, the timestep and the latents.

    Not every pipeline has a callback, and those that do give it only the noisy latents. So this watches the scheduler.
    """
    scheduler = getattr(pipe, "scheduler", None)
    if scheduler is None:
        yield
        return
    numbers = itertools.count(1)
    own_step = type(scheduler).step

    @functools.wraps(own_step)
    def step(self: Any, *args: Any, **options: Any) -> Any:
        if self is scheduler:  # A pipeline may step its sound with a deep copy, to which this is then bound.
            before_step(next(numbers), getattr(pipe, "num_timesteps", None) or len(scheduler.timesteps), *args[:3])
        return own_step(self, *args, **options)

    scheduler.step = types.MethodType(step, scheduler)
    try:
        yield
    finally:
        del scheduler.step


@contextlib.contextmanager
def _explaining_failure(pipeline: str, lacking: Sequence[str]) -> Iterator[None]:
    """``lacking`` has the images that the pipeline takes and was not given."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:500]
        if isinstance(error, ValueError):  # This is how a pipeline refuses its arguments.
            raise InputError(f"{pipeline} refused the request: {cause}") from error
        if lacking:
            raise InputError(f"{pipeline} failed, perhaps because it needs {flag_of(lacking[0])}: {cause}") from error
        raise Error(f"{pipeline} failed with {type(error).__name__}: {cause}") from error
