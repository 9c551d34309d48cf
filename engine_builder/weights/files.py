"""Index the tensors in a safetensors file or a pickle. No tensor's data is read."""

import math
import re
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.files import FileState, Memo, check_is_not_special, nearest_path
from engine_builder.weights.weight import (
    SAFETENSORS_FLOATS,
    UNQUANTIZED_ADVICE,
    TensorLayout,
    Weight,
    Weights,
    WeightsFile,
)

MAX_HEADER_BYTES = 16_000_000
_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]
_ZIP_MAGIC = b"PK\3\4"
_OLD_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""A file in the format that torch had before version 1.6 starts with a pickle of this number."""
_MAX_AXES = 64
_SCALE_SUFFIXES = ("scale_weight", "weight_scale", "weight_scale_inv")
_FP8_COMPUTE_SUFFIXES = ("scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant")
"""Tensors with these endings say how to compute in FP8. They do not matter once the weights are multiplied out."""
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the real file with: git lfs pull",
    b"<": "a web page, which a failed download leaves. Download it again",
    b"{": "JSON text",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"\x80": "a pickle that torch did not save",
    b"ftrt": "a TensorRT plan",
    b"vtrt": "a TensorRT-RTX plan",
}
"""The files that are most often mistaken for weights, by their first bytes."""


class TensorIndex(msgspec.Struct, frozen=True):
    """The tensors and the metadata of one file."""

    weights: Weights
    metadata: dict[str, str]


class _HeaderEntry(msgspec.Struct):
    """One tensor in a safetensors header."""

    dtype: str
    shape: Annotated[tuple[_NonNegativeInt, ...], msgspec.Meta(max_length=_MAX_AXES)]
    data_offsets: tuple[_NonNegativeInt, _NonNegativeInt]


class HeaderOutline(msgspec.Struct, gc=False):
    """A tensor's shape and place in a safetensors header. The defaults let the header's metadata pass as one too."""

    shape: Annotated[tuple[int, ...], msgspec.Meta(max_length=_MAX_AXES)] = ()
    data_offsets: tuple[int, int] = (0, 0)


def read_outlines(path: Path) -> dict[str, HeaderOutline] | None:
    """Read the header of a whole safetensors file, many times faster than ``read_index`` and with fewer checks.

    Return None for any other file. ``read_index`` then reads it, or says what is wrong with it.
    """
    check_is_not_special(path)
    try:
        with path.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if length > MAX_HEADER_BYTES:
                return None
            outlines = msgspec.json.decode(stream.read(length), type=dict[str, HeaderOutline])
        data_bytes = path.stat().st_size - 8 - length
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
    outlines.pop("__metadata__", None)
    is_whole = max([outline.data_offsets[1] for outline in outlines.values()], default=0) == data_bytes
    return outlines if is_whole else None


def read_index(path: Path, memo: Memo) -> TensorIndex:
    """Index a weights file, whose format is told from its first bytes and not from its name."""
    check_is_not_special(path)
    try:
        file = WeightsFile(path.absolute(), FileState.of(path))
        with path.open("rb") as stream:
            first_bytes = stream.read(64)
            # A safetensors file starts with the length of its JSON header, in 8 bytes.
            if first_bytes[8:9] == b"{" and not first_bytes.startswith(_ZIP_MAGIC):
                length = int.from_bytes(first_bytes[:8], "little")
                if length > MAX_HEADER_BYTES:
                    raise InputError(f"{path} claims a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}.")
                stream.seek(8)
                return _index_safetensors(file, stream.read(length), data_start=8 + length)
    except OSError as error:
        suggestion = nearest_path(str(path)) if isinstance(error, FileNotFoundError) else None
        hint = f" Did you mean {suggestion}?" if suggestion else ""
        raise InputError(f"Cannot read {path}: {error.strerror}.{hint}") from error
    if first_bytes.startswith(b"GGUF"):
        raise UnsupportedModelError(
            f"{path} is not a weights file: it is a GGUF file, which is not supported. "
            "Use the model's 16-bit or FP8 file."
        )
    is_zip = first_bytes.startswith(_ZIP_MAGIC)
    if not is_zip and _OLD_TORCH_MAGIC not in first_bytes:
        raise InputError(f"{path} is not a weights file: it is {_describe_format(first_bytes)}.")
    return _index_pickle(file, path, memo)


def _index_pickle(file: WeightsFile, path: Path, memo: Memo) -> TensorIndex:
    from engine_builder.weights.torch_file import TorchFile, index_with_torch

    layouts = memo("torch index", [file.state], dict[str, TensorLayout], lambda: index_with_torch(path))
    source = TorchFile(file)
    return TensorIndex(with_scales({name: Weight(source, layout) for name, layout in layouts.items()}), metadata={})


def _index_safetensors(file: WeightsFile, header: bytes, data_start: int) -> TensorIndex:
    tensors = {}
    expected_size = data_start
    try:
        entries = {}
        if data_start <= file.state.size:  # A file that ends inside its header is reported below as cut off.
            entries = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        metadata = msgspec.json.decode(entries.pop("__metadata__", b"{}"), type=dict[str, str] | None) or {}
        decoder = msgspec.json.Decoder(_HeaderEntry)
        for name, raw_entry in entries.items():
            entry = decoder.decode(raw_entry)
            start, end = entry.data_offsets
            dtype = entry.dtype
            if dtype in SAFETENSORS_FLOATS:
                dtype, item_bytes = SAFETENSORS_FLOATS[dtype]
                if end - start != item_bytes * math.prod(entry.shape):
                    raise ValueError(f"the size of {name} does not match its shape")
            tensors[name] = Weight(file, TensorLayout(dtype, entry.shape, data_start + start))
            expected_size = max(expected_size, data_start + end)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{file.path} has a damaged header ({error}). Download or copy it again.") from error
    if expected_size > file.state.size:
        raise InputError(
            f"{file.path} is cut off: it has {file.state.size} of {expected_size} bytes. Download or copy it again."
        )
    return TensorIndex(with_scales(tensors), metadata)


def with_scales(tensors: Weights) -> Weights:
    """Attach each factor of a scaled FP8 file to its weight, and refuse any other quantization.

    A weight has either one factor for all of it or one for each row. ``tensors`` itself is changed too.
    """
    _check_not_bitsandbytes(tensors)
    scale_names = [name for name in tensors if name.endswith(_SCALE_SUFFIXES)]
    for scale_name in scale_names:
        weight_name = re.sub(r"scale_weight$|weight_scale(_inv)?$", "weight", scale_name)
        if weight_name not in tensors:
            continue
        weight = tensors[weight_name]
        scale = tensors.pop(scale_name)
        scale_shape = scale.stored.shape
        is_per_tensor = math.prod(scale_shape) == 1
        is_per_row = scale_shape[:1] == weight.stored.shape[:1] and math.prod(scale_shape[1:]) == 1
        if not is_per_tensor and not is_per_row:
            scheme = _describe_block_scheme(weight, scale, has_second_scale=f"{scale_name}_2" in tensors)
            raise UnsupportedModelError(
                f"{scale.source} is quantized in blocks{scheme}, which is not supported. {UNQUANTIZED_ADVICE}"
            )
        tensors[weight_name] = replace(weight, scale=scale)
    return {name: weight for name, weight in tensors.items() if not name.endswith(_FP8_COMPUTE_SUFFIXES)}


def _describe_block_scheme(weight: Weight, scale: Weight, has_second_scale: bool) -> str:
    """Name the scheme of a weight that has a factor for each block, as the end of a phrase, if it is a known one."""
    is_packed = weight.stored.dtype in ("U8", "uint8", "F4")  # Each byte holds two values.
    if is_packed and (has_second_scale or scale.stored.dtype == "float8_e4m3fn"):
        return " as NVFP4"
    if scale.stored.dtype in ("U8", "uint8", "F8_E8M0"):  # Each factor is a bare exponent.
        return " as MXFP4" if is_packed else " as MXFP8"
    return " of FP8" if weight.stored.dtype.startswith("float8") else ""


def _check_not_bitsandbytes(tensors: Weights) -> None:
    for name, weight in tensors.items():
        if ".quant_state.bitsandbytes__" in name:
            quantization = name.rpartition("__")[2].upper()[:8]
            raise UnsupportedModelError(
                f"{weight.source} is quantized as {quantization} by bitsandbytes, "
                f"which is not supported. {UNQUANTIZED_ADVICE}"
            )


def _describe_format(first_bytes: bytes) -> str:
    """Say what a file is, given that it holds no weights."""
    for magic, description in _OTHER_FORMATS.items():
        if first_bytes.lstrip().startswith(magic):
            return description
    if len(first_bytes) > 8:
        return "neither safetensors nor a torch checkpoint"
    return "empty or cut off. Download or copy it again"
