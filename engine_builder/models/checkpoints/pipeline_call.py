"""Learn from the arguments of a pipeline's call what it makes by default: the size, and for video the length."""

import contextlib
import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.models.options.sizes import Size

FRAME_ARGUMENTS = ("num_frames", "video_length", "frames")
FPS_ARGUMENTS = ("frame_rate", "fps", "target_fps")
USUAL_FRAMES = 121
"""This is assumed for a pipeline that chooses its length only as it runs."""
_USUAL_FPS = 24.0
_USUAL_SIDE = 1024


def call_defaults(pipeline: Any) -> dict[str, Any]:
    """Return each argument of a pipeline, or of its class, with its default or None. A modular one has ``inputs``."""
    steps = pipeline.blocks if hasattr(type(pipeline), "blocks") else pipeline
    if hasattr(type(steps), "inputs"):
        return {parameter.name: parameter.default for parameter in steps.inputs if parameter.name}
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    return {each.name: None if each.default is each.empty else each.default for each in parameters}


def own_size(defaults: Mapping[str, Any]) -> Size:
    """A pipeline that states no size chooses one as it runs, so this may be only an estimate."""
    return Size(*(defaults.get(side) or _USUAL_SIDE for side in Size._fields))


def argument_among(names: Collection[str], spellings: tuple[str, ...]) -> str | None:
    return next((name for name in spellings if name in names), None)


def clip_length(defaults: Mapping[str, Any], frames: int | None, model: object) -> int | None:
    """Return the frames to reckon with, given those that the user asked for. A still image has None."""
    if name := argument_among(defaults, FRAME_ARGUMENTS):
        return frames or defaults[name] or USUAL_FRAMES
    refuse_frames(frames, model)
    return None


def refuse_frames(frames: int | None, model: object) -> None:
    if frames is not None:
        raise InputError(f"--frames does not apply to {model}, which makes still images.", "Leave it out.")


def own_fps(pipeline_class: Any, defaults: Mapping[str, Any]) -> float:
    """No config holds the frame rate. If it is no argument, it is a constant or stands in the example."""
    if stated := defaults.get(argument_among(defaults, FPS_ARGUMENTS) or ""):
        return float(stated)
    with contextlib.suppress(AttributeError, TypeError):
        return float(pipeline_class.fps.fget(None))
    example = re.search(r"\bfps=(\d+)", pipeline_class.__call__.__doc__ or "")
    return float(example[1]) if example else _USUAL_FPS
