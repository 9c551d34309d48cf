"""A weight is a place in a source of bytes, with the changes that LoRAs make to it. No tensor's data is read here."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.files import FileState

SAFETENSORS_FLOATS = {
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}
"""For each float type in a safetensors header, its name in torch and its size in bytes."""
FLOAT_BYTES = dict(SAFETENSORS_FLOATS.values())
UNQUANTIZED_ADVICE = (
    "Use the model's 16-bit or plain FP8 file. For FLUX and SD 3.5, --precision fp8 or int8 saves memory."
)


class Source(Protocol):
    """Bytes that hold tensors, such as a file's. Equal sources hold equal bytes."""

    @property
    def state(self) -> FileState | None:
        """The file state under which a digest of these bytes may be remembered, or None if it may not be."""

    def read(self, offset: int, size: int) -> Any:
        """Return a buffer with ``size`` bytes from ``offset``."""

    def mapped(self) -> Any:
        """Return a buffer of all the bytes, without copying them."""

    def check_unchanged(self) -> None:
        """Raise ``InputError`` if the bytes may have changed since they were indexed."""


class WeightsFile(msgspec.Struct, frozen=True):
    """A file as a ``Source``, with the state that it had when it was indexed."""

    path: Path
    state: FileState

    def __str__(self) -> str:
        return str(self.path)

    def read(self, offset: int, size: int) -> Any:
        import numpy as np

        return np.fromfile(self.path, np.uint8, size, offset=offset)

    def mapped(self) -> Any:
        import numpy as np

        return np.memmap(self.path, np.uint8, "r")

    def check_unchanged(self) -> None:
        with contextlib.suppress(OSError):
            if FileState.of(self.path) == self.state:
                return
        raise InputError(f"{self.path} changed while it was in use. Run again once it is complete.")


class TensorLayout(msgspec.Struct, frozen=True, array_like=True):
    """Where a tensor lies in its source. ``offset`` is in bytes. ``strides`` is in elements, or None for row-major."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None

    @property
    def element_strides(self) -> tuple[int, ...]:
        """The stride of each axis in elements, worked out for a row-major tensor that states none."""
        if self.strides:
            return self.strides
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class Weight(msgspec.Struct, frozen=True):
    """A tensor that has not been read yet. Its value is ``stored * scale + base``, with its deltas then applied."""

    source: Source
    stored: TensorLayout
    deltas: "tuple[Delta | Edit, ...]" = ()
    scale: "Weight | None" = None
    """The factor that a scaled FP8 file keeps beside the weight."""
    base: "Weight | None" = None
    """The denoiser's weight that a difference ControlNet's is added to."""
    is_unused: bool = False
    """Whether no image depends on the weight. If so, NaN in it, which some published files have, is read as zero."""
    halves_swapped: bool = False
    """Whether the first and second halves of its rows are stored the other way round."""

    def rows(self, start: int, count: int) -> "Weight":
        """Return a view of some of the rows. The weight must have no deltas yet."""
        layout = self.stored
        offset = layout.offset + start * layout.element_strides[0] * FLOAT_BYTES.get(layout.dtype, 0)
        scale = self.scale
        if scale and math.prod(scale.stored.shape) > 1:  # It has a factor for each row.
            scale = scale.rows(start, count)
        return replace(self, stored=replace(layout, shape=(count, *layout.shape[1:]), offset=offset), scale=scale)

    def tensors(self) -> "list[Weight]":
        """List every stored tensor that the weight's value depends on, starting with itself."""
        operands = [operand for delta in self.deltas for operand in delta.operands]
        tensors = [self]
        for operand in (*operands, self.scale, self.base):
            if operand:
                tensors += operand.tensors()
        return tensors


class Delta(msgspec.Struct, frozen=True):
    """A plain LoRA's change to one weight, which adds ``scale * alpha * up @ down``."""

    down: Weight
    up: Weight
    alpha: Weight | None
    scale: float

    @property
    def operands(self) -> tuple[Weight | None, ...]:
        return self.down, self.up, self.alpha


class Edit(msgspec.Struct, frozen=True, kw_only=True):
    """Any change to a weight other than a plain LoRA's, such as LoHa, LoKr, OFT or DoRA. The order of edits matters.

    The edit is for a whole layer. If the trainer joined several weights into one layer, as with q, k and v, then the
    weight is only some of that layer's rows.
    """

    roles: tuple[str, ...]
    """What each of the tensors is, such as ``hada_w1_a`` or ``dora_scale``."""
    tensors: tuple[Weight, ...]
    strength: float
    alpha_over_rank: float | None = None
    """The scale of the change, if a config gives it and no tensor does."""
    rows_around: tuple[int, int] = (0, 0)
    """How many of the layer's rows come before this weight, and how many after it."""
    neighbours: tuple[Weight, ...] = ()
    """The weights that hold those other rows, if the change depends on their values."""
    channels: int | None = None
    """How many input channels the edit is for, if the layer has more than that."""
    halves_swapped: bool = False
    """Whether the trainer had the two halves of the layer's rows the other way round."""

    @property
    def operands(self) -> tuple[Weight | None, ...]:
        return *self.tensors, *self.neighbours

    @property
    def scale(self) -> str:
        """Everything but its tensors that decides the edit's result. It stands in digests as ``Delta.scale`` does."""
        return repr(
            (self.roles, self.strength, self.alpha_over_rank, self.rows_around, self.channels, self.halves_swapped)
        )


Weights = dict[str, Weight]


def select_weights(available: Mapping[str, Weight], shapes: Mapping[str, tuple[int, ...]], source: object) -> Weights:
    """Return the weights that ``shapes`` lists, in its order, after checking their shapes and types.

    ``source`` names their file in error messages.
    """
    missing = [name for name in shapes if name not in available]
    if missing:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{source} lacks the tensor {missing[0]}{more}. It is incomplete, or does not match its architecture."
        )
    available = dict(available)
    for name, shape in shapes.items():
        if name.endswith("position_embedding.weight") and available[name].stored.shape[:1] > shape[:1]:
            available[name] = available[name].rows(0, shape[0])  # Long-CLIP reads a short prompt with its first rows.
        layout = available[name].stored
        if layout.shape != shape:
            raise InputError(
                f"{source}: {name} has shape {list(layout.shape)}, and its architecture needs {list(shape)}."
            )
        if layout.dtype not in FLOAT_BYTES:
            raise UnsupportedModelError(
                f"{source}: {name} has type {layout.dtype}. Quantized weights are not supported. {UNQUANTIZED_ADVICE}"
            )
    return {name: available[name] for name in shapes}


def strip_prefix(weights: Mapping[str, Weight], *prefixes: str) -> Weights:
    """Return the weights under the first prefix that has any, with that prefix taken off their names."""
    for prefix in prefixes:
        stripped = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
        if stripped:
            return stripped
    return {}


def unused_tensor_names(state_dict: Weights, used: Iterable[Weight], harmless: re.Pattern[str]) -> list[str]:
    """List the tensors that none of the ``used`` weights reads, except those whose names match ``harmless``."""
    used_locations = {(weight.source, weight.stored.offset) for weight in used}
    unused = []
    for name, weight in state_dict.items():
        is_empty = 0 in weight.stored.shape  # An empty tensor may share its offset with one that is used.
        is_used = (weight.source, weight.stored.offset) in used_locations and not is_empty
        if not is_used and not harmless.search(name):
            unused.append(name)
    return unused


def sources_of(weights: Weights) -> list[Source]:
    """List every source that the weights are read from, their LoRAs' included, once each."""
    sources = [tensor.source for weight in weights.values() for tensor in weight.tensors()]
    return list(dict.fromkeys(sources))


def check_unchanged(weights: Weights) -> None:
    """Raise ``InputError`` if any source of the weights has changed since it was indexed."""
    for source in sources_of(weights):
        source.check_unchanged()
