"""Learn what a stock pipeline takes, and what its defaults are, before any of its weights are read."""

import contextlib
import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from engine_builder.core.errors import Error, InputError
from engine_builder.models.checkpoints.pipeline_call import FRAME_ARGUMENTS, argument_among, call_defaults
from engine_builder.models.checkpoints.pipeline_index import (
    ComponentClass,
    PipelineIndex,
    library_class,
    pipeline_class,
)

_VIDEO_OR_SOUND = re.compile(r"frame|video|audio|duration")
"""A pipeline that has one of these words in the name of an argument does not make still images."""

ARGUMENT_NAMES = {
    "negative_prompt": "negative_prompt",
    "steps": "num_inference_steps",
    "guidance": "guidance_scale",
    "true_cfg_scale": "true_cfg_scale",
    "clip_skip": "clip_skip",
    "strength": "strength",
    "size": "width",
    "control_images": "control_image",
    "control_scales": "controlnet_conditioning_scale",
}
"""This has diffusers' name for each field of ``Parameters`` that a pipeline may take."""


class Signature(NamedTuple):
    """A class of pipeline, with the arguments of its call."""

    pipeline_class: Any
    name: str
    """This names the pipeline in messages."""
    defaults: Mapping[str, Any]
    """Every argument is here. One that has no default has None."""
    is_modular: bool = False
    required: Collection[str] = ()

    @property
    def makes_video(self) -> bool:
        return argument_among(self.defaults, FRAME_ARGUMENTS) is not None

    def takes(self, argument: str) -> bool:
        return argument in self.defaults

    @property
    def edits(self) -> bool:
        """Whether it reads an image as a reference. A pipeline that adds noise to its image has a ``strength``."""
        return self.takes("image") and not self.takes("strength")


def read_signature(index: PipelineIndex) -> Signature:
    """Return the signature of the folder's own pipeline, having checked that it brings no code of its own."""
    own_class = pipeline_class(index)
    if not index.is_modular:
        return _signature_of(own_class)
    steps = library_class(index, ComponentClass("diffusers", str(index.blocks_class_name)))()
    return Signature(own_class, own_class.__name__, call_defaults(steps), is_modular=True)


def edits_images(index: PipelineIndex) -> bool:
    with contextlib.suppress(Error):
        return bool(index.transformers) and read_signature(index).edits
    return False


def _signature_of(cls: Any) -> Signature:
    return Signature(cls, cls.__name__, call_defaults(cls), required=_required_by(cls.__call__))


def _required_by(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD}


def check_draws(signature: Signature, model: str) -> None:
    """Refuse a pipeline that makes neither images nor clips from a prompt, a seed and perhaps an image."""
    advice = "Load it in Python and call accelerate() on it."
    needs_a_clip = any("video" in argument for argument in signature.required)
    if needs_a_clip or (not signature.makes_video and any(map(_VIDEO_OR_SOUND.search, signature.defaults))):
        raise InputError(f"{model} is a {signature.name}, which makes only sound, or starts from a video. {advice}")
    if not (signature.takes("prompt") and signature.takes("generator")):
        raise InputError(f"{model} is a {signature.name}, which does not draw from a prompt and a seed. {advice}")


def signature_for_task(own: Signature, task: str, option: str = "--image") -> Signature:
    """Return the pipeline for a task: the model's own if that suits, or else the one that diffusers pairs with it."""
    if own.makes_video:
        return _video_signature(own, task)
    relatives = _relatives(own)
    if task == "text2img":
        if "text2img" in relatives and own.takes("strength"):
            return relatives["text2img"]
        if relatives and "text2img" not in relatives:
            raise InputError(f"{own.name} edits an image. Give one with --image.")
        return own
    if task == "img2img":
        if own.takes("mask_image") and "img2img" in relatives:
            return relatives["img2img"]
        if own.takes("image"):
            return own
    elif own.takes("mask_image"):
        return own
    if task not in relatives:
        option = "--mask" if task == "inpaint" else option
        raise InputError(f"{option} does not apply to {own.name}, and diffusers has no {task} pipeline for the model.")
    return relatives[task]


def _video_signature(own: Signature, task: str) -> Signature:
    """diffusers pairs few of its video pipelines in a table, but it names them all alike."""
    import diffusers

    if task == "inpaint":
        raise InputError(f"--mask does not apply to {own.name}.", "Leave it out.")
    if task == "text2img" and "image" in own.required:
        raise InputError(f"{own.name} starts from an image. Give one with --image.")
    if task == "text2img" or own.takes("image"):
        return own
    components = inspect.signature(own.pipeline_class.__init__).parameters.keys()
    for mode in ("ImageToVideo", "Image2Video", "I2V"):
        cls = getattr(diffusers, re.sub(r"(T2V|Video)?Pipeline$", f"{mode}Pipeline", own.name), None)
        cls = cls or getattr(diffusers, own.name.replace("Pipeline", f"{mode}Pipeline"), None)
        if cls and _required_by(cls.__init__) <= components:
            return _signature_of(cls)
    raise InputError(f"--image does not apply to {own.name}, and diffusers cannot start this model from one.")


def _relatives(own: Signature) -> dict[str, Signature]:
    """Return the pipelines that diffusers lists for the same model, by their task."""
    from diffusers.pipelines import auto_pipeline

    classes_by_task = {
        "text2img": auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
        "img2img": auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
        "inpaint": auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING,
    }
    for classes in classes_by_task.values():
        for model, cls in classes.items():
            if cls is own.pipeline_class:
                return {task: _signature_of(known[model]) for task, known in classes_by_task.items() if model in known}
    return {}
