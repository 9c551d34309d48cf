"""What every kind of network says about itself: its tensors, the ranges of their axes, and its weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import msgspec

from engine_builder.core.errors import InputError

Shape = tuple[int, ...]
ITEM_BYTES = {"fp16": 2, "bf16": 2, "fp32": 4, "int32": 4, "fp8": 1, "int8": 1}
DTYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "int32": "int32",
    "fp8": "float8_e4m3fn",
    "int8": "int8",
}
"""What numpy and torch call each type."""
LARGEST = {"fp8": 448.0, "int8": 127.0}
"""The largest value of each 8-bit type."""
MOST_ELEMENTS = 2**31 - 1
"""TensorRT's kernels index tensors with 32 bits."""


class Range(msgspec.Struct, frozen=True, array_like=True):
    min: int
    opt: int
    max: int

    def __contains__(self, value: int) -> bool:
        return self.min <= value <= self.max

    @property
    def ends(self) -> tuple[int, int, int]:
        return self.min, self.opt, self.max

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.max}"


Profile = dict[str, Range]
"""Ranges by axis: ``batch`` in rows, ``width`` and ``height`` in pixels, and ``tokens``."""


CHUNK = 77
"""Tokens that CLIP reads at once. A longer prompt is encoded as several chunks."""
MOST_TOKENS = 16 * CHUNK


class Tensor(msgspec.Struct, frozen=True):
    """An input or output. A dimension is a number, an axis, or an axis over a divisor (``height/8``), rounded up."""

    name: str
    dtype: str
    dims: tuple[int | str, ...]

    def shape(self, axes: Mapping[str, int]) -> Shape:
        return tuple(dim if isinstance(dim, int) else _length(dim, axes) for dim in self.dims)


def split_dim(dim: str) -> tuple[str, int]:
    axis, _, divisor = dim.partition("/")
    return axis, int(divisor or 1)


def _length(dim: str, axes: Mapping[str, int]) -> int:
    axis, divisor = split_dim(dim)
    return -(-axes[axis] // divisor)


def corner(profile: Profile, which: str) -> dict[str, int]:
    """Every axis at its ``min``, ``opt`` or ``max``."""
    return {axis: getattr(bounds, which) for axis, bounds in profile.items()}


def describe(profile: Profile) -> str:
    return ", ".join(f"{axis} {bounds}" for axis, bounds in profile.items())


def _side(given: Sequence[int | None], defaults: Range, static: bool, step: int) -> Range:
    """Fill in what was left out with the family's default, moved just enough to keep the order."""
    least, best, most = given
    if odd := next((side for side in given if side and side % step), None):
        near = odd // step * step
        raise InputError(f"This model takes sides in multiples of {step}, and {odd} is not one. Use {near or step}.")
    if static:
        only = best or least or most or defaults.opt
        return Range(only, only, only)
    best = best or min(max(defaults.opt, least or 0), most or max(defaults.opt, least or 0))
    return Range(least or min(defaults.min, best), best, most or max(defaults.max, best))


def distance(have: Sequence[Profile], want: Sequence[Profile]) -> tuple[float, float] | None:
    """How far the tuning is from the one wanted, then how much range is spare. None if ``have`` does not cover
    ``want``.
    """
    tuning = spare = 0.0
    for wanted in want:
        covering = [p for p in have if all(r.min in p[axis] and r.max in p[axis] for axis, r in wanted.items())]
        if not covering:
            return None
        off, extra = min(
            (_apart(p, wanted, "opt"), _apart(p, wanted, "min") + _apart(p, wanted, "max")) for p in covering
        )
        tuning = tuning + off
        spare = spare + extra
    return tuning, spare


def _apart(one: Profile, other: Profile, which: str) -> float:
    return sum(abs(math.log(getattr(one[axis], which) / getattr(other[axis], which))) for axis in other)


Shapes = dict[str, Shape]


def linear(name: str, inputs: int, outputs: int, bias: bool = True) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def conv(name: str, inputs: int, outputs: int, kernel: int = 3) -> Shapes:
    return {f"{name}.weight": (outputs, inputs, kernel, kernel), f"{name}.bias": (outputs,)}


def norm(name: str, width: int) -> Shapes:
    return {f"{name}.weight": (width,), f"{name}.bias": (width,)}


def resnet(name: str, inputs: int, outputs: int, time_width: int = 0) -> Shapes:
    shapes = norm(f"{name}.norm1", inputs) | conv(f"{name}.conv1", inputs, outputs)
    shapes |= norm(f"{name}.norm2", outputs) | conv(f"{name}.conv2", outputs, outputs)
    if time_width:
        shapes |= linear(f"{name}.time_emb_proj", time_width, outputs)
    if inputs != outputs:
        shapes |= conv(f"{name}.conv_shortcut", inputs, outputs, 1)
    return shapes


def attention(name: str, width: int, context: int, bias: bool) -> Shapes:
    shapes = linear(f"{name}.to_q", width, width, bias) | linear(f"{name}.to_out.0", width, width)
    return shapes | linear(f"{name}.to_k", context, width, bias) | linear(f"{name}.to_v", context, width, bias)


Count = Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=64)]


class Network(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """The settings that decide a graph, and no others: equal networks share one export."""

    KEY_FIELDS: ClassVar[tuple[str, ...]]
    """The fields that this kind was released with. Never add to them: see ``key``."""
    AXES: ClassVar[tuple[str, ...]] = ("batch", "width", "height")
    LIBRARY: ClassVar[str] = "diffusers"
    CLASS: ClassVar[str]
    SKETCHED: ClassVar[bool] = False
    """Whether its graph is written down, and not traced."""
    LARGE: ClassVar[bool] = False
    """Whether it is too large to hold in fp32 beside its engine."""
    TOKENS: ClassVar[int] = CHUNK
    """The usual length of a prompt."""
    COMPONENT: ClassVar[str | None] = None
    """Its name in a diffusers pipeline and folder, where that is not the part's own."""
    KIND: ClassVar[str | None] = None
    """What ``--parts`` calls it, where a model may have any number."""
    ROWS_PER_IMAGE: ClassVar[int] = 2
    """Guidance needs two. Zero for a network that takes one image a call."""
    SHARED_INPUTS: ClassVar[tuple[str, ...]] = ()
    """Inputs for which one number may stand for all rows."""
    WORDS: ClassVar[str] = ""
    """The weight that has a row for each token, if it takes textual inversions."""
    GATED: ClassVar[bool] = False
    """Whether it has layers that multiply one half of their result by the other."""
    BLOCKS: ClassVar[tuple[str, ...]] = ()
    """Classes of block that its module has many of. Each distinct one is traced once."""

    def weights(self) -> Shapes:
        raise NotImplementedError

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        raise NotImplementedError

    def head_sizes(self) -> set[int]:
        raise NotImplementedError

    def module(self) -> Any:
        """The torch module, which has the names of ``weights``."""
        raise NotImplementedError

    def forward(self, module: Any, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Call the module with the inputs by name, and return the outputs in order."""
        raise NotImplementedError

    @property
    def side_step(self) -> int:
        """What the sides of an image must be multiples of."""
        return 8

    @property
    def class_name(self) -> str:
        """What its library calls it."""
        return self.CLASS

    def config(self) -> dict[str, Any]:
        """As its library takes it."""
        return msgspec.structs.asdict(self)

    def quantized(self) -> list[str]:
        """The weights that ``fp8`` and ``int8`` hold in 8 bits."""
        return []

    def _matrices(self) -> list[str]:
        """Those that 8-bit kernels can take."""
        return [name for name, shape in self.weights().items() if len(shape) == 2 and not math.gcd(*shape) % 16]

    def check_values(self, inputs: Mapping[str, Any]) -> None:
        """Raise ``InputError`` for values that the graph cannot take. Reading them would make a GPU wait."""

    def example(self, name: str, noise: Any) -> Any:
        """From standard normal noise, an input on the scale of real ones."""
        return noise

    def key(self) -> dict[str, Any]:
        """A later field counts only once it leaves its default, so that adding one keeps every released key."""
        later = (name for name in self.__struct_fields__ if name not in self.KEY_FIELDS)
        names = [*self.KEY_FIELDS, *(name for name in later if getattr(self, name) != getattr(type(self)(), name))]
        fields = msgspec.to_builtins(self)
        return {name: fields[name] for name in ("kind", *names)}

    def rows(self, images: int, width: int, height: int) -> int:
        """The most rows that one call should take."""
        return max(1, self.ROWS_PER_IMAGE * images)

    def profile(self, sizes: Sequence[Any], defaults: Range, images: int, tokens: int, static: bool) -> Profile:
        """``sizes`` are the least, best and largest width and height. Any may be None, for the default."""
        width, height = (
            _side([size and size[axis] for size in sizes], defaults, static, self.side_step) for axis in (0, 1)
        )
        rows = self.rows(images, width.max, height.max)
        tokens = max(tokens, self.TOKENS)
        everything = {
            "batch": Range(rows, rows, rows) if static else Range(1, min(self.ROWS_PER_IMAGE or 1, rows), rows),
            "width": width,
            "height": height,
            "tokens": Range(tokens, tokens, tokens) if static else Range(CHUNK, self.TOKENS, tokens),
        }
        return {axis: everything[axis] for axis in self.AXES}

    def weight_bytes(self, precision: str, quantization: str | None = None) -> int:
        """An 8-bit weight has a scale in fp32 for each row."""
        narrow = set(self.quantized() if quantization else ())
        return sum(
            math.prod(shape) + 4 * shape[0] if name in narrow else math.prod(shape) * ITEM_BYTES[precision]
            for name, shape in self.weights().items()
        )

    @classmethod
    def _convert(cls, config: Mapping[str, Any], fixed: Mapping[str, Any]) -> Self:
        """Take this class's fields from a config, refusing any setting in ``fixed`` that has another value."""
        for name, supported in fixed.items():
            if config.get(name) not in (None, supported):
                raise InputError(f"{name} = {config[name]!r} is not supported, only {supported!r}")
        fields = {name: config[name] for name in cls.__struct_fields__ if config.get(name) is not None}
        return msgspec.convert(fields, cls)
