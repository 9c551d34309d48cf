"""What a user asks for, as people type it. A ``Spec`` that exists is well formed, though no file has been looked at."""

import dataclasses
import itertools
import math
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from engine_builder.core.errors import InputError
from engine_builder.core.files import absolute, as_text
from engine_builder.families.family import AnyLora, Lora, Model, SplitLora
from engine_builder.families.registry import PARTS
from engine_builder.networks.network import CHUNK, LARGEST, MOST_TOKENS
from engine_builder.weights.held import InMemory, in_memory, is_model

LARGEST_SIDE = 2048
LONGEST_NAME = 8192
MOST_RANGES = 4
LARGEST_BATCH = 64
PREDICTION_TYPES = ("epsilon", "v_prediction")
PRECISIONS = ("fp16", "bf16", "fp32", "fp8", "int8")
RUNTIMES = ("tensorrt", "onnx")
BACKENDS = ("auto", "tensorrt", "rtx")
RTX_GPUS = ("sm75", "sm80", "sm86", "sm89", "sm120", "sm121")


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return str(self.width) if self.width == self.height else f"{self.width}x{self.height}"


SizeLike = int | str | Sequence[int]


def parse_size(value: SizeLike, option: str) -> Size:
    """Read 512, "512", "768x512" or (768, 512)."""
    _check_length(value, option)
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:[xX\u00d7]\s*([0-9]{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{option} {value!r} is not a size. Give pixels, as 512 or 768x512 (width x height).")
    size = Size(int(match[1]), int(match[2] or match[1]))
    for side in size:
        if not 8 <= side <= LARGEST_SIDE:
            raise InputError(f"{option} {size}: each side must be from 8 to {LARGEST_SIDE} pixels.")
        if side % 8:
            raise InputError(
                f"{option} {size}: {side} is not a multiple of 8. Use {side // 8 * 8} or {side // 8 * 8 + 8}."
            )
    return size


class SizeRange(NamedTuple):
    """What is left at None comes from the model's family."""

    min: Size | None
    opt: Size | None
    max: Size | None

    def __str__(self) -> str:
        return ":".join(str(size or "") for size in self)


def make_range(values: Sequence[SizeLike | None], options: Sequence[str]) -> SizeRange:
    sizes = [
        None if value is None else parse_size(value, option) for value, option in zip(values, options, strict=True)
    ]
    given = [(option, size) for option, size in zip(options, sizes, strict=True) if size]
    for (lower, small), (upper, large) in itertools.pairwise(given):
        if small.width > large.width or small.height > large.height:
            raise InputError(f"{lower} {small} is above {upper} {large}. Sizes must rise from min to opt to max.")
    return SizeRange(*sizes)


def parse_range(value: Any) -> SizeRange:
    """Read "512" (one size), "512:768" (min and max), "512:640:768", three sizes, or a table of min, opt and max."""
    if isinstance(value, Mapping) and value and value.keys() <= set(SizeRange._fields):
        values = [value.get(which) for which in SizeRange._fields]
    elif isinstance(value, tuple | list):
        values = list(value)
    else:
        values = [piece or None for piece in str(value).replace("..", ":").split(":")]
    values = {1: [*values, *values, *values], 2: [*values[:1], None, *values[1:]]}.get(len(values), values)
    if len(values) != 3 or not any(values):
        raise InputError(f"--range {value!r} is not MIN:OPT:MAX, as in 512:640:768.")
    return make_range(values, ("--range min", "--range opt", "--range max"))


def parse_lora(value: Any) -> AnyLora:
    """Read a path, "path:0.8", "path:0.8:0.5" or a tuple of the same. The second strength is for text encoders.

    A colon that no number follows, as in C:, is part of the path.
    """
    if isinstance(value, tuple | list) and len(value) in (2, 3):
        path, *strengths = value
    else:
        path = _path(value, "--lora")
        strengths = []
        for _ in range(2):
            before, _, after = path.rpartition(":")
            if before and (re.fullmatch(r"[-+]?[0-9.,]+", after.strip()) or before.endswith(".safetensors")):
                path = before
                strengths.insert(0, after)
    numbers = [_strength(path, each) for each in strengths]
    path = _path(path, "--lora")
    return SplitLora(path, *numbers) if len(set(numbers)) > 1 else Lora(path, *numbers[:1])


def _strength(path: object, given: Any) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not -100 <= number <= 100:
        raise InputError(f"--lora {path}: the strength must be a number from -100 to 100, such as 0.8, not {given!r}.")
    return number


def _option(default: Any, *, flag: str = "", most: int = 0, path: bool = False, code: bool = False) -> Any:
    """Declares, once, all that the front ends need to know about a field.

    ``flag`` is its name on the command line, where that differs. ``most`` is how often it may be repeated.
    ``path`` means that it names files. ``code`` means that it decides what code runs, so no client may set it.
    """
    return field(default=default, metadata={"flag": flag, "most": most, "path": path, "code": code})


@dataclass(frozen=True)
class Spec:
    """A model and the shapes that its engines must serve. docs/library.md describes each field."""

    model: str | os.PathLike[str] | Any = field(metadata={"path": True})
    """Anything but a name or a path becomes an ``InMemory``."""
    _: KW_ONLY
    min_size: SizeLike | None = _option(None, flag="min")
    max_size: SizeLike | None = _option(None, flag="max")
    opt_size: SizeLike | None = _option(None, flag="opt")
    ranges: Sequence[Any] = _option((), flag="range", most=MOST_RANGES)
    batch: int = 1
    tokens: int = CHUNK
    static: bool = False
    exact: bool = False
    precision: str | None = None
    swappable: bool = False
    split_weights: bool = False
    parts: str | Sequence[str] = ()
    revision: str | None = None
    vae: str | os.PathLike[str] | None = _option(None, path=True)
    encoders: Sequence[str | os.PathLike[str]] = _option((), flag="text-encoder", most=3, path=True)
    loras: Sequence[Any] = _option((), flag="lora", most=32, path=True)
    embeddings: Sequence[str | os.PathLike[str]] = _option((), flag="embedding", most=64, path=True)
    ip_adapter: str | os.PathLike[str] | None = _option(None, path=True)
    image_encoder: str | os.PathLike[str] | None = _option(None, path=True)
    controlnets: Sequence[str | os.PathLike[str]] = _option((), flag="controlnet", most=4, path=True)
    plugins: Sequence[str | os.PathLike[str]] = _option((), flag="plugin", most=16, path=True, code=True)
    prediction_type: str | None = None
    tokenizer: str | os.PathLike[str] | None = _option(None, path=True)
    backend: str = "auto"
    gpu: str | Sequence[str] = ()
    device: int = 0
    any_driver: bool = False
    optimization_level: int = 3
    remote: str | os.PathLike[str] | None = field(default=None, repr=False, metadata={"path": True, "code": True})
    trust: Sequence[str | os.PathLike[str]] = _option((), most=64, path=True, code=True)
    allow_unsigned: bool = _option(False, code=True)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) and is_model(self.model):
            self._set("model", in_memory(self.model))
        for name, flag in FLAGS.items():
            _check_length(getattr(self, name), "MODEL" if name == "model" else f"--{flag}")
        for name in MOST:
            self._set(name, _several(getattr(self, name), f"--{FLAGS[name]}", MOST[name]))
        self._check_paths()
        self._set("parts", _choices(self.parts, "--parts", PARTS))
        self._set("gpu", _choices(self.gpu, "--gpu", RTX_GPUS))
        self._check_sizes()
        check_number(self.batch, "--batch", 1, LARGEST_BATCH)
        check_number(self.tokens, "--tokens", CHUNK, MOST_TOKENS)
        check_number(self.device, "--device", 0, 1023)
        check_number(self.optimization_level, "--optimization-level", 0, 5)
        if self.tokens % CHUNK:
            raise InputError(
                f"--tokens {self.tokens} is not a multiple of {CHUNK}. Use {-(-self.tokens // CHUNK) * CHUNK}."
            )
        check_choice(self.backend, "--backend", BACKENDS)
        if self.precision is not None:
            check_choice(self.precision, "--precision", PRECISIONS)
        if self.prediction_type is not None:
            check_choice(self.prediction_type, "--prediction-type", PREDICTION_TYPES)
        for flag in ("static", "exact", "swappable", "split_weights", "any_driver", "allow_unsigned"):
            if not isinstance(getattr(self, flag), bool):
                raise InputError(f"{flag} must be true or false, not {getattr(self, flag)!r}.")
        if self.image_encoder and not self.ip_adapter:
            raise InputError("--image-encoder does nothing without an --ip-adapter.")
        if self.split_weights and not self.swappable:
            raise InputError("--split-weights needs --swappable. A baked plan lays its weights out by itself.")
        if self.revision is not None and not (
            isinstance(self.revision, str) and re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", self.revision)
        ):
            raise InputError(f"--revision {self.revision!r} is not the name of a branch, tag or commit.")
        if self.gpu and self.backend == "tensorrt":
            raise InputError(
                "--gpu chooses targets for --backend rtx. The tensorrt backend builds for the GPU that --device names."
            )

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def size_ranges(self) -> tuple[SizeRange, ...]:
        single = make_range((self.min_size, self.opt_size, self.max_size), ("--min", "--opt", "--max"))
        return tuple(self.ranges) or (single,)

    def _check_sizes(self) -> None:
        single = make_range((self.min_size, self.opt_size, self.max_size), ("--min", "--opt", "--max"))
        for which, size in single._asdict().items():
            self._set(f"{which}_size", size)
        self._set("ranges", tuple(map(parse_range, self.ranges)))
        if self.ranges and any(single):
            raise InputError("Give sizes with --range, or with --min, --opt and --max, but not both.")
        if self.static and any(len(set(sizes) - {None}) > 1 for sizes in self.size_ranges):
            raise InputError("--static builds one size. Give it with --opt, and leave out --min and --max.")

    def _check_paths(self) -> None:
        for name in PATHS:
            value = getattr(self, name)
            option = "MODEL" if name == "model" else f"--{FLAGS[name]}"
            if name in MOST:
                self._set(name, tuple(parse_lora(item) if name == "loras" else _path(item, option) for item in value))
            elif (value is not None or name == "model") and not (name == "model" and isinstance(value, InMemory)):
                self._set(name, _path(value, option))

    @property
    def _quantization(self) -> str | None:
        return self.precision if self.precision in LARGEST else None

    @property
    def identity(self) -> Model:
        """Which model this is, apart from how it is built."""
        return Model(**{name: getattr(self, name) for name in Model.__struct_fields__})


FLAGS = {each.name: each.metadata.get("flag") or each.name.replace("_", "-") for each in dataclasses.fields(Spec)}
MOST = {each.name: each.metadata["most"] for each in dataclasses.fields(Spec) if each.metadata.get("most")}
PATHS = tuple(each.name for each in dataclasses.fields(Spec) if each.metadata.get("path"))
CODE = tuple(each.name for each in dataclasses.fields(Spec) if each.metadata.get("code"))


def map_paths(spec: Spec, change: Callable[[str, str], str]) -> Spec:
    """With ``change(field, path)`` in the place of everything that may name a file."""

    def changed(name: str, value: Any) -> Any:
        if isinstance(value, AnyLora):
            return value._replace(path=change(name, value.path))
        if isinstance(value, tuple):
            return [changed(name, item) for item in value]
        return value if isinstance(value, InMemory) else value and change(name, value)

    return dataclasses.replace(spec, **{name: changed(name, getattr(spec, name)) for name in PATHS})


def on_disk(spec: Spec) -> Spec:
    """Less any weights in memory that were laid over a named model."""
    base = isinstance(spec.model, InMemory) and spec.model._base
    return dataclasses.replace(spec, model=base) if base else spec


def is_address(text: str) -> bool:
    """A URL or a public key, which some fields take in place of a path."""
    return "://" in text or text.strip().startswith("ed25519:")


def without_folders(spec: Spec) -> Spec:
    """For what leaves this machine: each file is known by its name alone."""
    return map_paths(spec, lambda name, path: as_text(absolute(path).name or path))


def command_for(spec: Spec) -> str:
    """The command that builds it, for error messages."""
    spec = on_disk(spec)
    if isinstance(spec.model, InMemory):
        options = [f"{name}={_plain(value)!r}" for name, value in _given(spec).items()]
        return f"ensure(Spec({', '.join(['model', *options])}))"
    words = ["trt-build", *command_words(spec)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _given(spec: Spec) -> dict[str, Any]:
    secret = ("remote", "trust", "allow_unsigned")  # a URL may hold a password
    values = {each: getattr(spec, each.name) for each in dataclasses.fields(spec)[1:] if each.name not in secret}
    return {each.name: value for each, value in values.items() if value != each.default}


def _plain(value: Any) -> Any:
    return [str(item) for item in value] if type(value) is tuple else str(value) if isinstance(value, Size) else value


def command_words(spec: Spec) -> list[str]:
    words = [str(spec.model)]
    for name, value in _given(spec).items():
        flag = f"--{FLAGS[name]}"
        if value is True:
            words.append(flag)
        elif name in MOST:
            words += [word for item in value for word in (flag, str(item))]
        else:
            words += [flag, ",".join(value) if type(value) is tuple else str(value)]
    return words


def _several(value: object, option: str, most: int) -> Sequence[Any]:
    items = value if isinstance(value, tuple | list) else () if value is None else (value,)
    if len(items) > most:
        raise InputError(f"{option} may be given {most} times at most.")
    return tuple(items)


def _check_length(value: object, option: str, depth: int = 0) -> None:
    """Before anything else looks at it, so that no later check or message has to bear a huge value."""
    if isinstance(value, str | os.PathLike) and len(os.fspath(value)) > LONGEST_NAME:
        raise InputError(f"{option} may have {LONGEST_NAME} characters at most.")
    if isinstance(value, int) and value.bit_length() > 64:
        raise InputError(f"{option} is far too large.")
    if isinstance(value, tuple | list | dict):
        if len(value) > 64 or depth >= 3:
            raise InputError(f"{option} may list 64 items at most, in lists that are no more than 3 deep.")
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _check_length(item, option, depth + 1)


def check_number(value: object, option: str, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        hint = " Leave out the quotes." if isinstance(value, str) and value.isdigit() else ""
        _check_length(value, option)
        raise InputError(f"{option} must be a whole number from {least} to {most}, not {value!r}.{hint}")


def check_choice(value: object, option: str, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{option} {value!r} is not one of: {', '.join(allowed)}.")


def _choices(value: object, option: str, allowed: tuple[str, ...]) -> tuple[str, ...]:
    items = value if isinstance(value, tuple | list) else str(value).replace(",", " ").lower().split()
    for item in items:
        check_choice(item, option, allowed)
    return tuple(name for name in allowed if name in items)


def _path(value: object, option: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise InputError(f"{option} must be a name or a path, not {value!r}.")
    return text
