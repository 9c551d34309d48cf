"""The ``Spec``, which holds what a user asks for, and functions that derive other things from one.

A ``Spec`` that exists is well formed, though no file has been looked at.
"""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import absolute, as_utf8
from engine_builder.models.families.identity import Lora, Model
from engine_builder.models.families.registry import FAMILIES, MAX_TOKENS, MIN_TOKENS, PARTS
from engine_builder.models.networks.axes import RequestedRange, ShapeRequest
from engine_builder.models.networks.shapes import Range
from engine_builder.models.options.fields import option, options_of
from engine_builder.models.options.loras import parse_lora
from engine_builder.models.options.precision import PRECISIONS, split_precision
from engine_builder.models.options.sizes import (
    JSON_SIZE,
    MAX_SIDE,
    Size,
    SizeLike,
    SizeRange,
    check_not_one_range,
    make_range,
    parse_range,
)
from engine_builder.models.options.values import (
    as_tuple,
    check_choice,
    check_length,
    check_number,
    parse_choices,
    parse_path,
)
from engine_builder.weights.in_memory import InMemory, as_in_memory, is_model

MAX_RANGES = 4
MAX_BATCH = 64
MAX_FRAMES = 1024
MAX_DEVICE = 1023
PREDICTION_TYPES = ("epsilon", "v_prediction")
RUNTIMES = ("tensorrt", "onnx")
BACKENDS = ("auto", "tensorrt", "rtx")
RTX_GPUS = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_UNSHOWN_FIELDS = ("remote", "trust", "allow_unsigned")
"""The fields that are left out of a printed command, because a remote's URL may hold a password."""


_UNET_ONLY = "It is for SD 1, SD 2 and SDXL, and not for FLUX or SD 3.5."


@dataclass(frozen=True)
class Spec:
    """A model and the shapes that its engines must serve. Its fields are the build options."""

    model: str | os.PathLike[str] | Any = option(
        dataclasses.MISSING, "Name an alias, a Hub id, a file or a folder.", path=True
    )
    """Anything but a name or a path becomes an ``InMemory``."""
    _: KW_ONLY
    min_size: SizeLike | None = option(
        None,
        "Set the smallest image, as 512 or 768x512 (width x height). Sides are multiples of 8, or of 16 for FLUX "
        "and SD 3.5. The default depends on the model's family.",
        flag="min",
        metavar="SIZE",
        json=JSON_SIZE,
    )
    max_size: SizeLike | None = option(
        None,
        f"Set the largest image. No side may be over {MAX_SIDE}. The default depends on the model's family.",
        flag="max",
        metavar="SIZE",
        json=JSON_SIZE,
    )
    opt_size: SizeLike | None = option(
        None,
        "Set the size that the plans are tuned for. The default is the family's native size, or the nearest "
        "size between --min and --max.",
        flag="opt",
        metavar="SIZE",
        json=JSON_SIZE,
    )
    ranges: Sequence[Any] = option(
        (),
        "Give a range of sizes, in place of --min, --opt and --max. "
        f"Repeat it for one plan with up to {MAX_RANGES} ranges, each tuned for its own size.",
        flag="range",
        metavar="MIN:OPT:MAX",
        json=list[int | str | list[JSON_SIZE | None] | dict[str, JSON_SIZE | None]],
        repeats=MAX_RANGES,
    )
    batch: int = option(
        1, f"Set the largest number of images in one call, up to {MAX_BATCH}. The default is 1.", type=int
    )
    frames: int | None = option(
        None,
        f"Set the length of a clip, up to {MAX_FRAMES} frames, for a model that makes video. The default is its own.",
        type=int,
    )
    tokens: int = option(
        MIN_TOKENS,
        f"Set the longest prompt, from {MIN_TOKENS} to {MAX_TOKENS} tokens. SD 1, SD 2 and SDXL take multiples "
        f"of {MIN_TOKENS}, and the default is {MIN_TOKENS}, or for generate what the prompts need. Plans for FLUX and "
        "SD 3.5 always take the model's own length, so they do not need this option.",
        type=int,
    )
    static: bool = option(False, "Build for one shape only: the size of --opt, and exactly --batch images.", type=bool)
    exact: bool = option(
        False, "Require plans for exactly these ranges, even if a cached plan for wider ones covers them.", type=bool
    )
    precision: str | None = option(
        None,
        "Set the precision. The default is fp16 for SD 1, SD 2 and SDXL, and bf16 for transformers. The CLIP "
        "encoders of FLUX and SD 3.5 use fp16. A part that would overflow fp16 is scaled down or gets a wider type. "
        "With fp8 or int8, only the linear layers in the denoiser's blocks run in 8 bits. fp8 needs sm89 or later. "
        "With TensorRT-RTX, int8 needs sm80 or later, and NVIDIA does not promise that it runs.",
        metavar="|".join(PRECISIONS),
    )
    swappable: bool = option(
        False,
        "Use plans that take their weights when they are loaded, so that one set serves every fine-tune and LoRA of "
        "an architecture.",
        type=bool,
    )
    split_weights: bool | None = option(
        None,
        "With --swappable, pass the weights of each gated layer as two inputs, so that it fuses and moves fewer bytes. "
        "A new plan does so by default, and a cached one serves either way.",
        type=bool,
    )
    parts: str | Sequence[str] = option(
        (),
        f"Use engines for these parts only, and leave the others to torch. The parts are {', '.join(PARTS)}. "
        "The denoiser is transformer in FLUX and SD 3.5, and unet in the other families.",
        metavar="A,B",
        json=list[str] | str,
    )
    revision: str | None = option(None, "Use this branch, tag or commit of a Hub model.", metavar="NAME")
    config: str | os.PathLike[str] | None = option(
        None,
        "For a transformer's single file, take the configs and all that was not given from this diffusers folder or "
        "Hub id. The default is the repository that diffusers names for the file.",
        metavar="MODEL",
        path=True,
    )
    vae: str | os.PathLike[str] | None = option(
        None, "Use the VAE in this file or folder, in place of the model's own.", metavar="PATH", path=True
    )
    encoders: Sequence[str | os.PathLike[str]] = option(
        (),
        "Use the text encoder in this file or folder, such as clip_l, clip_g or t5xxl. Repeat it for each encoder.",
        flag="text-encoder",
        metavar="PATH",
        repeats=3,
        path=True,
    )
    loras: Sequence[Any] = option(
        (),
        "Apply this LoRA. STRENGTH is 1 by default, and also applies to the text encoders unless you give "
        "TEXT_STRENGTH. Repeat it for several LoRAs.",
        flag="lora",
        metavar="FILE[:STRENGTH[:TEXT_STRENGTH]]",
        json=list[str | list[str | float]],
        repeats=32,
        path=True,
    )
    embeddings: Sequence[str | os.PathLike[str]] = option(
        (),
        f"Add this textual inversion. {_UNET_ONLY} Repeat it for several.",
        flag="embedding",
        metavar="FILE",
        repeats=64,
        path=True,
    )
    ip_adapter: str | os.PathLike[str] | None = option(
        None, f"Add this IP-Adapter, which lets an image be part of the prompt. {_UNET_ONLY}", metavar="FILE", path=True
    )
    image_encoder: str | os.PathLike[str] | None = option(
        None,
        "Use this image encoder for the IP-Adapter. The default is the image_encoder folder beside its file.",
        metavar="DIR",
        path=True,
    )
    controlnets: Sequence[str | os.PathLike[str]] = option(
        (),
        f"Add the ControlNet in this file or folder. {_UNET_ONLY} Repeat it for several.",
        flag="controlnet",
        metavar="PATH",
        repeats=4,
        path=True,
    )
    plugins: Sequence[str | os.PathLike[str]] = option(
        (),
        "Rewrite the graphs with this Python file before they are compiled. Repeat it for several.",
        flag="plugin",
        metavar="FILE",
        repeats=16,
        path=True,
        code=True,
    )
    prediction_type: str | None = option(
        None,
        f"Say what the UNet predicts, if the model's files do not say or are wrong. {_UNET_ONLY}",
        metavar="epsilon|v_prediction",
    )
    tokenizer: str | os.PathLike[str] | None = option(
        None,
        "Read the tokenizers from this folder. The default is the model's own, or its family's from the Hub if "
        "it has none.",
        metavar="DIR",
        path=True,
    )
    backend: str = option(
        "auto",
        "Choose the builder. With tensorrt, plans are tuned on this machine's GPU. With rtx, they are portable "
        "and are built with no GPU. The default, auto, is tensorrt if there is a GPU and a supported version is "
        "installed. Otherwise it uses TensorRT-RTX, and builds for this machine's GPU alone if there is one, unless "
        "the plans are for a bundle or a remote.",
        metavar="|".join(BACKENDS),
    )
    gpu: str | Sequence[str] = option(
        (),
        f"Build rtx plans for these GPUs, out of {', '.join(RTX_GPUS)}. By default, a portable plan is for "
        "sm80 and later, or sm89 and later for fp8. If this machine's GPU is older than that, it is for that type.",
        metavar="sm86,sm89",
        json=list[str] | str,
    )
    device: int = option(0, "Use the GPU that has this index in CUDA's order. The default is 0.", type=int)
    any_driver: bool = option(
        False, "Accept a tensorrt plan that was built under another version of the driver.", type=bool
    )
    optimization_level: int = option(
        3, "Set the optimization level of the tensorrt backend, from 0 to 5. The default is 3.", type=int
    )
    remote: str | os.PathLike[str] | None = option(
        None,
        "Share plans through this remote, which is searched before anything is built. "
        "It is a folder, or an s3://, gs://, az://, http:// or https:// address.",
        metavar="URL",
        path=True,
        code=True,
        secret=True,
    )
    trust: Sequence[str | os.PathLike[str]] = option(
        (),
        "Accept pulled plans that this public key has signed. Repeat it for several keys.",
        metavar="KEY|FILE",
        repeats=64,
        path=True,
        code=True,
    )
    allow_unsigned: bool = option(
        False, "Allow plans to be pulled or pushed when no trusted key has signed them.", type=bool, code=True
    )

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and is_model(self.model):
            self._set("model", as_in_memory(self.model))
        for name in FLAGS:
            check_length(getattr(self, name), _option_name(name))
        for name, max_repeats in MAX_REPEATS.items():
            self._set(name, as_tuple(getattr(self, name), _option_name(name), max_repeats))
        self._parse_paths()
        self._set("parts", parse_choices(self.parts, "--parts", PARTS))
        self._set("gpu", parse_choices(self.gpu, "--gpu", RTX_GPUS))
        self._parse_sizes()
        self._check_values()
        self._check_combinations()

    def _check_values(self) -> None:
        """Check each number, choice and switch by itself."""
        check_number(self.batch, "--batch", 1, MAX_BATCH)
        check_number(self.tokens, "--tokens", MIN_TOKENS, MAX_TOKENS)
        if self.frames is not None:
            check_number(self.frames, "--frames", 1, MAX_FRAMES)
        check_number(self.device, "--device", 0, MAX_DEVICE)
        check_number(self.optimization_level, "--optimization-level", 0, 5)
        if self.model in FAMILIES:  # Any other model's family is known only once it is opened.
            FAMILIES[self.model].prompt_axis.check_option(self.tokens)
        check_choice(self.backend, "--backend", BACKENDS)
        if self.precision is not None:
            check_choice(self.precision, "--precision", PRECISIONS)
        if self.prediction_type is not None:
            check_choice(self.prediction_type, "--prediction-type", PREDICTION_TYPES)
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if declared.type is bool and not isinstance(value, bool) and (name, value) != ("split_weights", None):
                raise InputError(f"{name} must be true or false, not {value!r}.")

    def _check_combinations(self) -> None:
        """Check the options that depend on one another, and the form of the revision."""
        if self.image_encoder and not self.ip_adapter:
            raise InputError("--image-encoder does nothing without an --ip-adapter.")
        if self.split_weights and not self.swappable:
            raise InputError("--split-weights needs --swappable. A baked plan lays its weights out by itself.")
        is_valid_revision = isinstance(self.revision, str) and _REVISION.fullmatch(self.revision)
        if self.revision is not None and not is_valid_revision:
            raise InputError(f"--revision {self.revision!r} is not the name of a branch, tag or commit.")
        if self.gpu and self.backend == "tensorrt":
            raise InputError(
                "--gpu chooses targets for --backend rtx. The tensorrt backend builds for the GPU that --device names."
            )

    def _set(self, name: str, value: Any) -> None:
        """Replace a field with its parsed form, although the dataclass is frozen."""
        object.__setattr__(self, name, value)

    @property
    def size_ranges(self) -> tuple[SizeRange, ...]:
        """The size range of each profile, whether it was given in ``ranges`` or as min, opt and max sizes."""
        return tuple(self.ranges) or (self._single_range(),)

    def _single_range(self) -> SizeRange:
        return make_range((self.min_size, self.opt_size, self.max_size), ("--min", "--opt", "--max"))

    def _parse_sizes(self) -> None:
        single_range = self._single_range()
        self._set("min_size", single_range.min)
        self._set("opt_size", single_range.opt)
        self._set("max_size", single_range.max)
        check_not_one_range(self.ranges)
        self._set("ranges", tuple(parse_range(value) for value in self.ranges))
        if self.ranges and any(single_range):
            raise InputError("Give sizes with --range, or with --min, --opt and --max, but not both.")
        if self.static and any(len(set(sizes) - {None}) > 1 for sizes in self.size_ranges):
            raise InputError("--static builds one size. Give it with --opt, and leave out --min and --max.")

    def _parse_paths(self) -> None:
        for name in PATH_FIELDS:
            value = getattr(self, name)
            option = _option_name(name)
            if name == "model":
                if not isinstance(value, InMemory):
                    self._set(name, parse_path(value, option))
            elif name == "loras":
                self._set(name, tuple(parse_lora(item) for item in value))
            elif name in MAX_REPEATS:
                self._set(name, tuple(parse_path(item, option) for item in value))
            elif value is not None:
                self._set(name, parse_path(value, option))

    @property
    def identity(self) -> Model:
        """The fields that say which model this is, without those that say how it is built."""
        return Model(**{name: getattr(self, name) for name in Model.__struct_fields__})


_FIELDS = dataclasses.fields(Spec)
OPTIONS = options_of(Spec)
FLAGS = {name: each.flag for name, each in OPTIONS.items()}
MAX_REPEATS = {name: each.repeats for name, each in OPTIONS.items() if each.repeats}
PATH_FIELDS = tuple(name for name, each in OPTIONS.items() if each.path)
CODE_FIELDS = tuple(name for name, each in OPTIONS.items() if each.code)


def _option_name(field_name: str) -> str:
    """Return what the command line calls a field, for error messages."""
    return "MODEL" if field_name == "model" else f"--{FLAGS[field_name]}"


def map_paths(spec: Spec, change: Callable[[str, str], str]) -> Spec:
    """Return the spec with ``change(field, path)`` in place of every value that may name a file."""

    def map_value(name: str, value: Any) -> Any:
        if isinstance(value, Lora):
            return value._replace(path=change(name, value.path))
        if isinstance(value, tuple):
            return [map_value(name, item) for item in value]
        if isinstance(value, InMemory) or not value:
            return value
        return change(name, value)

    return dataclasses.replace(spec, **{name: map_value(name, getattr(spec, name)) for name in PATH_FIELDS})


def without_in_memory_weights(spec: Spec) -> Spec:
    """Return the spec of the named model, if weights in memory have been laid over one."""
    base = spec.model.contents.base if isinstance(spec.model, InMemory) else None
    return dataclasses.replace(spec, model=base) if base else spec


def prefers_fp16_files(spec: Spec) -> bool:
    """Say whether a Hub model's smaller ``.fp16`` files are exact enough for the spec."""
    return split_precision(spec.precision).float_type in (None, "fp16")


def shape_requests(spec: Spec, default_sides: Range) -> list[ShapeRequest]:
    """Put the spec's sizes in terms of axes, with one request for each size range."""
    return [
        ShapeRequest(
            ranges={axis: _side_range(size_range, axis) for axis in Size._fields},
            default_range=default_sides,
            images=spec.batch,
            tokens=spec.tokens,
            static=spec.static,
        )
        for size_range in spec.size_ranges
    ]


def _side_range(size_range: SizeRange, axis: str) -> RequestedRange:
    """Return the widths or the heights of a size range."""
    sides = [None if size is None else getattr(size, axis) for size in size_range]
    return RequestedRange(*sides)


def widen_spec(spec: Spec, ranges: Mapping[str, Range], tokens: int) -> Spec:
    """Return a spec whose plans also take these ranges of axes. Raise ``InputError`` if they pass a limit."""
    smallest, tuned, largest = zip(ranges["width"].ends, ranges["height"].ends, strict=True)
    if spec.ranges:
        size_ranges = [*spec.ranges[: MAX_RANGES - 1], (smallest, tuned, largest)]
        return dataclasses.replace(spec, ranges=size_ranges, tokens=tokens, static=False)
    return dataclasses.replace(spec, min_size=smallest, max_size=largest, tokens=tokens, static=False)


def is_url_or_public_key(text: str) -> bool:
    """Say whether the text is a URL or a public key, which some fields take in place of a path."""
    return "://" in text or text.strip().startswith("ed25519:")


def with_bare_file_names(spec: Spec) -> Spec:
    """Return the spec with each path cut down to its file name, for records that leave this machine."""
    return map_paths(spec, lambda name, path: as_utf8(absolute(path).name or path))


def command_for(spec: Spec) -> str:
    """Return the command that builds the spec, for error messages. For a model in memory, it is a line of Python."""
    spec = without_in_memory_weights(spec)
    if isinstance(spec.model, InMemory):
        arguments = ["model"]
        arguments += [f"{name}={_as_literal(value)!r}" for name, value in _non_default_options(spec).items()]
        return f"ensure(Spec({', '.join(arguments)}))"
    words = ["trt-build", *command_words(spec)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _non_default_options(spec: Spec) -> dict[str, Any]:
    """Return the options that differ from their defaults, leaving out those that must not be shown."""
    options = {}
    for field in _FIELDS:
        value = getattr(spec, field.name)
        if field.name not in ("model", *_UNSHOWN_FIELDS) and value != field.default:
            options[field.name] = value
    return options


def _as_literal(value: Any) -> Any:
    """Turn a parsed value back into the text, or list of texts, that a user would pass to ``Spec``."""
    if isinstance(value, Size):
        return str(value)
    if type(value) is tuple:
        return [str(item) for item in value]
    return value


def command_words(spec: Spec) -> list[str]:
    """Return the command-line arguments that describe the spec, starting with the model."""
    words = [str(spec.model)]
    for name, value in _non_default_options(spec).items():
        flag = f"--{FLAGS[name]}"
        if value is True:
            words.append(flag)
        elif name in MAX_REPEATS:
            for item in value:
                words += [flag, str(item)]
        elif type(value) is tuple:  # A ``Size`` is a tuple too, but it is written as 768x512.
            words += [flag, ",".join(value)]
        else:
            words += [flag, str(value)]
    return words
