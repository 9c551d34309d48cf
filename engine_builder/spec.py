"""The ``Spec``, which holds what a user asks for, and functions that derive other things from one.

A ``Spec`` that exists is well formed, though no file has been looked at.
"""

import dataclasses
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import absolute, as_utf8
from engine_builder.families.identity import Lora, Model
from engine_builder.families.registry import FAMILIES, MAX_TOKENS, MIN_TOKENS, PARTS
from engine_builder.networks.axes import RequestedRange, ShapeRequest
from engine_builder.networks.shapes import Range
from engine_builder.options.loras import parse_lora
from engine_builder.options.precision import PRECISIONS, split_precision
from engine_builder.options.sizes import Size, SizeLike, SizeRange, make_range, parse_range
from engine_builder.options.values import as_tuple, check_choice, check_length, check_number, parse_choices, parse_path
from engine_builder.weights.in_memory import InMemory, as_in_memory, is_model

MAX_RANGES = 4
MAX_BATCH = 64
MAX_DEVICE = 1023
PREDICTION_TYPES = ("epsilon", "v_prediction")
RUNTIMES = ("tensorrt", "onnx")
BACKENDS = ("auto", "tensorrt", "rtx")
RTX_GPUS = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_BOOL_FIELDS = ("static", "exact", "swappable", "split_weights", "any_driver", "allow_unsigned")
_UNSHOWN_FIELDS = ("remote", "trust", "allow_unsigned")
"""The fields that are left out of a printed command, because a remote's URL may hold a password."""


def _option(default: Any, *, flag: str = "", max_repeats: int = 0, path: bool = False, code: bool = False) -> Any:
    """Declare a field of ``Spec``, with all that the front ends need to know about it.

    ``flag`` is its name on the command line, where that differs. ``max_repeats`` is how often it may be given.
    ``path`` means that it names files. ``code`` means that it decides what code runs, so no client may set it.
    """
    return field(default=default, metadata={"flag": flag, "max_repeats": max_repeats, "path": path, "code": code})


@dataclass(frozen=True)
class Spec:
    """A model and the shapes that its engines must serve. docs/library.md describes each field."""

    model: str | os.PathLike[str] | Any = field(metadata={"path": True})
    """Anything but a name or a path becomes an ``InMemory``."""
    _: KW_ONLY
    min_size: SizeLike | None = _option(None, flag="min")
    max_size: SizeLike | None = _option(None, flag="max")
    opt_size: SizeLike | None = _option(None, flag="opt")
    ranges: Sequence[Any] = _option((), flag="range", max_repeats=MAX_RANGES)
    batch: int = 1
    tokens: int = MIN_TOKENS
    static: bool = False
    exact: bool = False
    precision: str | None = None
    swappable: bool = False
    split_weights: bool | None = None
    parts: str | Sequence[str] = ()
    revision: str | None = None
    vae: str | os.PathLike[str] | None = _option(None, path=True)
    encoders: Sequence[str | os.PathLike[str]] = _option((), flag="text-encoder", max_repeats=3, path=True)
    loras: Sequence[Any] = _option((), flag="lora", max_repeats=32, path=True)
    embeddings: Sequence[str | os.PathLike[str]] = _option((), flag="embedding", max_repeats=64, path=True)
    ip_adapter: str | os.PathLike[str] | None = _option(None, path=True)
    image_encoder: str | os.PathLike[str] | None = _option(None, path=True)
    controlnets: Sequence[str | os.PathLike[str]] = _option((), flag="controlnet", max_repeats=4, path=True)
    plugins: Sequence[str | os.PathLike[str]] = _option((), flag="plugin", max_repeats=16, path=True, code=True)
    prediction_type: str | None = None
    tokenizer: str | os.PathLike[str] | None = _option(None, path=True)
    backend: str = "auto"
    gpu: str | Sequence[str] = ()
    device: int = 0
    any_driver: bool = False
    optimization_level: int = 3
    remote: str | os.PathLike[str] | None = field(default=None, repr=False, metadata={"path": True, "code": True})
    trust: Sequence[str | os.PathLike[str]] = _option((), max_repeats=64, path=True, code=True)
    allow_unsigned: bool = _option(False, code=True)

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
        check_number(self.device, "--device", 0, MAX_DEVICE)
        check_number(self.optimization_level, "--optimization-level", 0, 5)
        if self.model in FAMILIES:  # Any other model's family is known only once it is opened.
            FAMILIES[self.model].prompt_axis.check_option(self.tokens)
        check_choice(self.backend, "--backend", BACKENDS)
        if self.precision is not None:
            check_choice(self.precision, "--precision", PRECISIONS)
        if self.prediction_type is not None:
            check_choice(self.prediction_type, "--prediction-type", PREDICTION_TYPES)
        for name in _BOOL_FIELDS:
            value = getattr(self, name)
            if not isinstance(value, bool) and (name, value) != ("split_weights", None):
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
FLAGS = {option.name: option.metadata.get("flag") or option.name.replace("_", "-") for option in _FIELDS}
"""The command-line flag of each field, without its leading dashes."""
MAX_REPEATS = {option.name: option.metadata["max_repeats"] for option in _FIELDS if option.metadata.get("max_repeats")}
"""How often each repeatable field may be given."""
PATH_FIELDS = tuple(option.name for option in _FIELDS if option.metadata.get("path"))
"""The fields that may name files."""
CODE_FIELDS = tuple(option.name for option in _FIELDS if option.metadata.get("code"))
"""The fields that decide what code runs, which no client of the service may set."""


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
    for option in _FIELDS:
        if option.name == "model" or option.name in _UNSHOWN_FIELDS:
            continue
        value = getattr(spec, option.name)
        if value != option.default:
            options[option.name] = value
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
