"""Weights by name: where each lies in its source, and indexing a file as one. No tensor data is read here."""

import contextlib
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import FileState, Remember, nearest_path
from engine_builder.networks.network import Network

LONGEST_HEADER = 16_000_000
_DTYPES = {
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
}
FLOAT_BYTES = dict(_DTYPES.values())
_Natural = Annotated[int, msgspec.Meta(ge=0)]


_QUANTIZER_NOTES = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant")
"""How to compute in FP8. They do not matter once the weights are multiplied out."""


class Source(Protocol):
    """Bytes that hold tensors, such as a file's. Equal sources hold equal bytes."""

    @property
    def state(self) -> FileState | None:
        """What a digest of these bytes may be remembered by, if anything."""

    def read(self, offset: int, size: int) -> Any:
        """A buffer of these bytes."""

    def mapped(self) -> Any:
        """A buffer of all the bytes, with no copy."""

    def check_unchanged(self) -> None:
        """Raise ``InputError`` if they may no longer be the bytes that were indexed."""


class WeightsFile(msgspec.Struct, frozen=True):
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


class Stored(msgspec.Struct, frozen=True, array_like=True):
    """A view of a source. ``offset`` is in bytes and ``strides`` in elements; no strides means row-major."""

    dtype: str
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...] | None = None

    @property
    def steps(self) -> tuple[int, ...]:
        return self.strides or tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class Weight(msgspec.Struct, frozen=True):
    """Its value is ``stored * scale + base``, plus its deltas."""

    source: Source
    stored: Stored
    deltas: "tuple[Delta | Edit, ...]" = ()
    scale: "Weight | None" = None
    base: "Weight | None" = None
    unread: bool = False
    """Whether no image depends on it. Then NaN in it, which some published files have, is read as zero."""
    rolled: bool = False
    """Whether its two halves are stored in the other order."""

    def rows(self, start: int, count: int) -> "Weight":
        """A view of a weight that has no deltas yet."""
        whole = self.stored
        offset = whole.offset + start * whole.steps[0] * FLOAT_BYTES.get(whole.dtype, 0)
        scale = self.scale.rows(start, count) if self.scale and math.prod(self.scale.stored.shape) > 1 else self.scale
        return replace(self, stored=replace(whole, shape=(count, *whole.shape[1:]), offset=offset), scale=scale)

    def tensors(self) -> "list[Weight]":
        """Every stored tensor that its value depends on."""
        factors = [factor for delta in self.deltas for factor in delta.factors]
        return [self, *(tensor for other in (*factors, self.scale, self.base) if other for tensor in other.tensors())]


class Delta(msgspec.Struct, frozen=True):
    """A LoRA's change to one weight: ``scale * alpha * up @ down``."""

    down: Weight
    up: Weight
    alpha: Weight | None
    scale: float

    @property
    def factors(self) -> tuple[Weight | None, ...]:
        return self.down, self.up, self.alpha


class Edit(msgspec.Struct, frozen=True, kw_only=True):
    """A change of any other kind, to a layer of which this weight may be only some rows. Their order matters."""

    roles: tuple[str, ...]
    given: tuple[Weight, ...]
    """A tensor for each role."""
    strength: float
    ratio: float | None = None
    """alpha over rank, where a config gives it."""
    around: tuple[int, int] = (0, 0)
    """The layer's rows before this weight, and after it."""
    others: tuple[Weight, ...] = ()
    """Those rows, if the change depends on them."""
    channels: int | None = None
    """The inputs that it is for, where the layer has more."""
    rolled: bool = False

    @property
    def factors(self) -> tuple[Weight | None, ...]:
        return *self.given, *self.others

    @property
    def scale(self) -> str:
        """All that decides it, beside its tensors."""
        return repr((self.roles, self.strength, self.ratio, self.around, self.channels, self.rolled))


Weights = dict[str, Weight]


def select(available: Mapping[str, Weight], network: Network, where: object) -> Weights:
    """The weights that the network needs, in its order."""
    shapes = network.weights()
    if missing := [name for name in shapes if name not in available]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InputError(
            f"{where} lacks the tensor {missing[0]}{more}. It is incomplete, or does not match its architecture."
        )
    for name, shape in shapes.items():
        stored = available[name].stored
        if stored.shape != shape:
            raise InputError(
                f"{where}: {name} has shape {list(stored.shape)}, and its architecture needs {list(shape)}."
            )
        if stored.dtype not in FLOAT_BYTES:
            raise InputError(f"{where}: {name} has type {stored.dtype}. Quantized weights are not supported.")
    return {name: available[name] for name in shapes}


def under(weights: Mapping[str, Weight], *prefixes: str) -> Weights:
    """The weights under the first prefix that has any, without it."""
    for prefix in prefixes:
        if found := {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}:
            return found
    return {}


def left_over(stored: Weights, used: Iterable[Weight], harmless: re.Pattern[str]) -> list[str]:
    """The names of tensors that no weight reads, and that are not known to be harmless."""
    read = {(weight.source, weight.stored.offset) for weight in used}
    return [
        name
        for name, weight in stored.items()
        if ((weight.source, weight.stored.offset) not in read or 0 in weight.stored.shape) and not harmless.search(name)
    ]


def sources_of(weights: Weights) -> list[Source]:
    return list(dict.fromkeys(tensor.source for weight in weights.values() for tensor in weight.tensors()))


def check_unchanged(weights: Weights) -> None:
    for source in sources_of(weights):
        source.check_unchanged()


class Index(msgspec.Struct, frozen=True):
    """All that a file holds."""

    weights: Weights
    metadata: dict[str, str]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[_Natural, ...]
    data_offsets: tuple[_Natural, _Natural]


def read_index(path: Path, remember: Remember) -> Index:
    try:
        file = WeightsFile(path.absolute(), FileState.of(path))
        with path.open("rb") as stream:
            start = stream.read(64)
            if start[8:9] == b"{" and not start.startswith(b"PK\3\4"):
                length = int.from_bytes(start[:8], "little")
                if length > LONGEST_HEADER:
                    raise InputError(f"{path} claims a header of {length} bytes, and the limit is {LONGEST_HEADER}.")
                stream.seek(8)
                return _safetensors(file, stream.read(length), 8 + length)
    except OSError as error:
        near = nearest_path(str(path)) if isinstance(error, FileNotFoundError) else None
        raise InputError(
            f"Cannot read {path}: {error.strerror}." + (f" Did you mean {near}?" if near else "")
        ) from error
    if not start.startswith(b"PK\3\4"):
        raise InputError(f"{path} is not a weights file: it is {_what_is(start)}.")
    from engine_builder.weights.pickles import index_pickle

    views = remember("tensors", [file.state], dict[str, Any], lambda: index_pickle(path))
    return Index(with_scales({name: Weight(file, msgspec.convert(view, Stored)) for name, view in views.items()}), {})


def _safetensors(file: WeightsFile, header: bytes, data_start: int) -> Index:
    tensors = {}
    end = data_start
    try:
        table = msgspec.json.decode(header, type=dict[str, msgspec.Raw]) if data_start <= file.state.size else {}
        metadata = msgspec.json.decode(table.pop("__metadata__", b"{}"), type=dict[str, str] | None) or {}
        decoder = msgspec.json.Decoder(_Entry)
        for name, raw in table.items():
            entry = decoder.decode(raw)
            first, last = entry.data_offsets
            dtype, item = _DTYPES.get(entry.dtype, (entry.dtype, 0))
            if item and last - first != item * math.prod(entry.shape):
                raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = Weight(file, Stored(dtype, entry.shape, data_start + first))
            end = max(end, data_start + last)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{file.path} has a damaged header ({error}). Download or copy it again.") from error
    if end > file.state.size:
        raise InputError(f"{file.path} is cut off: it has {file.state.size} of {end} bytes. Download or copy it again.")
    return Index(with_scales(tensors), metadata)


def with_scales(tensors: Weights) -> Weights:
    """Scaled FP8 files keep a factor beside each weight: one for all of it, or one for each row."""
    if packed := next((name for name in tensors if ".quant_state.bitsandbytes__" in name), None):
        raise InputError(
            f"{tensors[packed].source} is quantized as {packed.rpartition('__')[2].upper()[:8]} by bitsandbytes, "
            "which is not supported. Use the model's 16-bit or FP8 file, with --precision fp8 or int8."
        )
    for name in [name for name in tensors if name.endswith(("scale_weight", "weight_scale", "weight_scale_inv"))]:
        owner = re.sub(r"scale_weight$|weight_scale(_inv)?$", "weight", name)
        if owner in tensors:
            scale = tensors.pop(name)
            rows = tensors[owner].stored.shape[:1]
            if math.prod(scale.stored.shape) != 1 and (scale.stored.shape[:1], math.prod(scale.stored.shape[1:])) != (
                rows,
                1,
            ):
                raise InputError(f"{scale.source}: {owner} is quantized in blocks, which is not supported.")
            tensors[owner] = replace(tensors[owner], scale=scale)
    return {name: weight for name, weight in tensors.items() if not name.endswith(_QUANTIZER_NOTES)}


def _what_is(start: bytes) -> str:
    known = {
        b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
        b"<": "a web page, which a failed download leaves. Download it again",
        b"{": "JSON text",
        b"\x89PNG": "a PNG image",
        b"\xff\xd8\xff": "a JPEG image",
        b"GGUF": "a GGUF file, which is not supported. Use the model's 16-bit or FP8 file",
        b"\x80\x02": "a pickle from before torch 1.6. Convert it to safetensors",
        b"ftrt": "a TensorRT plan",
        b"vtrt": "a TensorRT-RTX plan",
    }
    other = (
        "neither safetensors nor a torch checkpoint"
        if len(start) > 8
        else "empty or cut off. Download or copy it again"
    )
    return next((kind for magic, kind in known.items() if start.lstrip().startswith(magic)), other)
