"""The parameters of a generation request. They are checked against their limits when they are created."""

import dataclasses
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import as_utf8
from engine_builder.models.families.prompts import PromptSyntax
from engine_builder.models.options.fields import option, options_of
from engine_builder.models.options.sizes import JSON_SIZE, MAX_SIDE, Size, parse_size
from engine_builder.models.options.values import check_number
from engine_builder.models.spec import MAX_BATCH, MAX_FRAMES, MAX_REPEATS

MAX_PROMPTS = 16
MAX_IMAGES_GIVEN = 16
MAX_CONTROLNETS = MAX_REPEATS["controlnets"]
MAX_PROMPT_LENGTH = 10_000
MAX_SCHEDULER_NAME_LENGTH = 100
MAX_STEPS = 500
MAX_FPS = 240
CLIP_FIELDS = ("fps", "seconds", "lossless")
MAX_SEED = 2**63 - 2048
PLACEHOLDER_SIZE = Size(8, 8)
"""A request that names no size has this one until its model decides on its default or the image's size."""
_DEFAULT_IMG2IMG_STRENGTH = 0.8


def flag_of(field: str) -> str:
    return "--" + DRAWING_OPTIONS["image" if field == "more_images" else field].flag


def parameters_from(values: Mapping[str, Any], read_image: Callable[[Any, str], Any]) -> "Parameters":
    """Make parameters from what a user has given. ``read_image`` gets each image's source and its field's name."""
    fields = {name: value for name, value in values.items() if value not in (None, (), [])}
    given = frozenset(fields)
    for name in given:
        if DRAWING_OPTIONS[name].path:
            sources = fields[name] if isinstance(fields[name], list | tuple) else [fields[name]]
            check_number(len(sources), f"The number of {flag_of(name)}", 1, DRAWING_OPTIONS[name].repeats or 1)
            images = [read_image(source, name) for source in sources]
            fields[name] = images if name == "control_images" else images[0]
            fields |= {"more_images": images[1:]} if name == "image" else {}
    if "size" in given:
        fields["size"] = parse_size(fields["size"], "--size")
    return Parameters(**{"prompts": (), **fields, "seed": resolve_seed(fields.get("seed"))}, given=given)


def resolve_seed(seed: int | None) -> int:
    """Return the seed, or a random one if it is None or -1, which is how UIs ask for a random seed."""
    if seed is None or seed == -1:
        return secrets.randbelow(2**32)
    return seed


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """What to generate, and how to sample it."""

    prompts: Sequence[str] = option(
        dataclasses.MISSING,
        f"Describe the image. Repeat it for up to {MAX_PROMPTS} prompts. Lines that you paste with it from a UI, "
        'such as "Negative prompt: blurry" and "Steps: 20, Seed: 42", set whichever options you do not give.',
        flag="prompt",
        repeats=MAX_PROMPTS,
    )
    size: Size = option(
        PLACEHOLDER_SIZE,
        "Set the size of the image. Sides are multiples of 8, or of 16 for FLUX and SD 3.5. The default is the size "
        "of --image, or else the size that the engines are tuned for, or else the pipeline's own.",
        metavar="WxH",
        json=JSON_SIZE,
    )
    negative_prompt: str = option(
        "",
        "Describe what to keep out of the image. It needs a --guidance above 1, or for FLUX.1 a "
        "--true-cfg-scale above 1. The distilled FLUX.2 klein ignores it.",
    )
    steps: int = option(
        25,
        "Take this many denoising steps. The default is 25 for SD 1, SD 2 and SDXL, and the model's own for any "
        "other, such as 28 for FLUX.1 dev and 4 for schnell.",
        type=int,
    )
    guidance: float = option(
        7.5,
        "Set the guidance scale. The default is 7.5 for SD 1, SD 2 and SDXL, and the model's own for any other. "
        "FLUX.1 dev takes it as an input, and other distilled models ignore it. For the rest it is classifier-free "
        "guidance, which 1 or less turns off.",
        type=float,
    )
    true_cfg_scale: float = option(
        1.0,
        "Give FLUX.1 or Qwen-Image classifier-free guidance of this scale, with a second pass for the negative "
        "prompt at every step. The default for FLUX.1 is 1, which makes no such pass.",
        type=float,
    )
    seed: int = option(
        0,
        "Set the seed of the first image. Each further image takes the next seed. The default, or -1, is random.",
        type=int,
    )
    scheduler: str | None = option(
        None,
        'Choose the sampler, by its name in UIs ("DPM++ 2M Karras", "Euler a") or by its diffusers class. The '
        "default is the model's own. A flow-matching model takes those that diffusers has for flow matching.",
        metavar="NAME",
    )
    count: int = option(1, "Make this many images for each prompt. The default is 1.", type=int)
    clip_skip: int = option(
        0,
        "Skip this many more of CLIP's last layers, counted as in diffusers. The default, 0, is what UIs call 1 for "
        "SD 1 and SD 2, and what they call 2 for SDXL and SD 3.5. FLUX refuses any other value.",
        type=int,
    )
    image: Any = option(
        None,
        "Start from this image, in place of pure noise, or give it to a model that edits images or makes video. "
        "Repeat it for a model that takes several.",
        metavar="FILE",
        repeats=MAX_IMAGES_GIVEN,
        path=True,
        json=str | list[str],
    )
    more_images: Sequence[Any] = ()
    """A model that edits may take further references."""
    mask: Any = option(
        None,
        "Repaint --image only where this mask is white. If the mask is a picture with a transparent area, as "
        "ComfyUI's editor saves it, that area is repainted.",
        metavar="FILE",
        path=True,
    )
    strength: float | None = option(
        None,
        "Set how much of --image to replace, up to 1. The default is 1 with --mask. Otherwise it is 0.8, or 0.3 for "
        "the SDXL refiner. A model in its stock pipeline has that pipeline's default.",
        type=float,
    )
    control_images: Sequence[Any] = option(
        (),
        "Give a ControlNet this image. Repeat it for each --controlnet, in the same order.",
        flag="control-image",
        metavar="FILE",
        repeats=MAX_CONTROLNETS,
        path=True,
    )
    control_scales: Sequence[float] = option(
        (),
        "Set the strength of a ControlNet. Repeat it for each --control-image. The default is 1.",
        flag="control-scale",
        type=float,
        repeats=MAX_CONTROLNETS,
    )
    upscale: float = option(
        1.0,
        "Enlarge each image by this factor, up to 4, and denoise it again, as the hires fix of UIs does. The "
        "default, 1, makes no second pass. FLUX.2 klein cannot make one.",
        type=float,
    )
    upscale_strength: float = option(0.5, "Set how much of the enlarged image the second pass replaces.", type=float)
    literal: bool = option(
        False,
        "Read prompts as plain text. Otherwise <lora:name:0.8> loads a LoRA, and (word:1.2) weights a word in "
        "every model but FLUX.2 klein.",
        type=bool,
    )
    ip_image: Any = option(None, "Give the --ip-adapter this image as part of the prompt.", metavar="FILE", path=True)
    ip_scale: float | None = option(None, "Set the strength of --ip-image. The default is 1.", type=float)
    fps: float | None = option(
        None,
        "Set the frames per second of a clip. A model that is conditioned on it also moves to suit it. The default is "
        "the pipeline's own.",
        type=float,
    )
    seconds: float | None = option(None, "Set the length of a clip in seconds, in place of --frames.", type=float)
    lossless: bool = option(
        False, "Keep every pixel of a clip, in a much larger MP4 that editors read and browsers do not.", type=bool
    )
    frames: int = 0
    """The length of a clip, which ``with_defaults`` works out. It is 0 for a still image."""
    pasted_settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """These came with a prompt, under the names that UIs give them. ``with_defaults`` applies them."""
    given: frozenset[str] = frozenset()
    """The fields that the user has set. ``with_defaults`` gives the others the model's own values."""

    def __post_init__(self) -> None:
        self._check_prompts()
        self._check_sampling()
        self._check_images()
        self._check_upscale()
        self._check_clip()

    def _check_clip(self) -> None:
        if self.fps is not None and not 1 <= self.fps <= MAX_FPS:
            raise InputError(f"--fps must be from 1 to {MAX_FPS}, not {self.fps}.")
        if self.seconds is not None and not 0 < self.seconds <= MAX_FRAMES:
            raise InputError(f"--seconds must be above 0 and at most {MAX_FRAMES}, not {self.seconds}.")
        if self.frames > MAX_FRAMES:
            raise InputError(f"A clip may have {MAX_FRAMES} frames at most, and this would have {self.frames}.")

    def _check_prompts(self) -> None:
        if not 1 <= len(self.prompts) <= MAX_PROMPTS:
            raise InputError(f"Give from 1 to {MAX_PROMPTS} prompts, not {len(self.prompts)}.")
        for text in (*self.prompts, self.negative_prompt):
            if len(text) > MAX_PROMPT_LENGTH:
                raise InputError(f"A prompt may have {MAX_PROMPT_LENGTH} characters at most.")
            if as_utf8(text) != text:
                raise InputError("A prompt holds bytes that are not text. Give it as UTF-8.")

    def _check_sampling(self) -> None:
        if len(self.scheduler or "") > MAX_SCHEDULER_NAME_LENGTH:
            raise InputError(f"--scheduler may have {MAX_SCHEDULER_NAME_LENGTH} characters at most.")
        check_number(self.steps, "--steps", 1, MAX_STEPS)
        check_number(self.count, "--count", 1, MAX_BATCH)
        check_number(self.seed, "--seed", 0, MAX_SEED)
        check_number(self.clip_skip, "--clip-skip", 0, 63)
        if not (math.isfinite(self.guidance) and 0 <= self.guidance <= 100):
            raise InputError(f"--guidance must be from 0 to 100, not {self.guidance}.")
        if not 1 <= self.true_cfg_scale <= 100:
            raise InputError(f"--true-cfg-scale must be from 1 to 100, not {self.true_cfg_scale}.")

    def _check_images(self) -> None:
        if self.image is None and (self.mask is not None or self.strength is not None):
            raise InputError("--mask and --strength need an --image to start from.")
        if self.strength is not None:  # A model that edits has no strength, so the default is checked later.
            self.check_strength()
        if self.control_scales and len(self.control_scales) != len(self.control_images):
            raise InputError("Give one --control-scale for each --control-image, or none.")
        if not all(0 <= scale <= 10 for scale in self.control_scales):
            raise InputError("--control-scale must be from 0 to 10.")
        if self.ip_scale is not None and (self.ip_image is None or not -10 <= self.ip_scale <= 10):
            raise InputError("--ip-scale must be from -10 to 10, and needs an --ip-image.")

    def check_strength(self) -> None:
        """Check that the strength, or its default, leaves something to sample."""
        strength = self.denoising_strength
        if not (0 < strength <= 1 and int(self.steps * strength) >= 1):
            raise InputError(
                f"--strength must be at most 1, and leave at least one of the {self.steps} steps, not {strength}."
            )

    def _check_upscale(self) -> None:
        if not 1 <= self.upscale <= 4:
            raise InputError(f"--upscale must be from 1 to 4, not {self.upscale}.")
        if self.upscale > 1:
            if self.mask is not None:
                raise InputError("--upscale would repaint the whole image, so it does not go with --mask.")
            self.second_pass(self.size)  # Creating the second pass's parameters checks them.

    def second_pass(self, image: Any, side_step: int = 8) -> "Parameters":
        """Return the parameters of the hires fix, which is img2img on the first pass's ``image`` at a larger size.

        The new sides are rounded to multiples of ``side_step``.
        """
        sides = [round(side * self.upscale / side_step) * side_step for side in self.size]
        size = parse_size(sides, "The upscaled size")
        given = self.given | {"size", "strength"}
        return dataclasses.replace(
            self, size=size, image=image, strength=self.upscale_strength, upscale=1.0, given=given
        )

    @property
    def images(self) -> list[Any]:
        return [] if self.image is None else [self.image, *self.more_images]

    def image_size(self, step: int) -> Size:
        """Return the size of ``image``, with both sides rounded down to a multiple of ``step``."""
        width, height = self.image.size
        if min(width, height) < step or max(width, height) > MAX_SIDE:
            raise InputError(
                f"The image is {width}x{height}, and sides are from {step} to {MAX_SIDE}.", "Scale it with --size."
            )
        return Size(width // step * step, height // step * step)

    def escape_if_literal(self, text: str, syntax: PromptSyntax) -> str:
        """Return a prompt in a family's syntax, which means escaping it if the prompts are plain text."""
        return syntax.escape(text) if self.literal else text

    def all_prompts(self, syntax: PromptSyntax) -> list[str]:
        """Return the prompts and the negative prompt, in a family's syntax."""
        return [self.escape_if_literal(text, syntax) for text in (*self.prompts, self.negative_prompt)]

    def sizes(self, side_step: int) -> list[Size]:
        """Return the image size of each pass."""
        if self.upscale > 1:
            return [self.size, self.second_pass(self.size, side_step).size]
        return [self.size]

    @property
    def batch_key(self) -> "Parameters | None":
        """The parameters that requests must have in common to run in one batch.

        This is None for a request that has input images, because such a request always runs alone.
        """
        if self.image is not None or self.ip_image is not None or self.control_images:
            return None
        return dataclasses.replace(
            self,
            prompts=("",),
            negative_prompt="",
            seed=0,
            count=1,
            literal=False,
            pasted_settings={},
            given=frozenset(),
        )

    @property
    def image_count(self) -> int:
        """The number of images for all the prompts together."""
        return len(self.prompts) * self.count

    @property
    def task(self) -> str:
        if self.image is None:
            return "text2img"
        return "img2img" if self.mask is None else "inpaint"

    @property
    def denoising_strength(self) -> float:
        """The value of ``strength``, or the task's default if there is none."""
        if self.strength is not None:
            return self.strength
        return _DEFAULT_IMG2IMG_STRENGTH if self.task == "img2img" else 1.0

    @property
    def uses_guidance(self) -> bool:
        return self.guidance > 1


DRAWING_OPTIONS = options_of(Parameters)
