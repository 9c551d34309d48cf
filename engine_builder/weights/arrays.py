"""Read weights as numpy arrays. They are copied only where the type or layout must change or a LoRA is merged."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_builder.core.errors import InputError, NumericsError, Remedy, use_precision
from engine_builder.weights.dtypes import DTYPE_NAMES, ITEM_BYTES
from engine_builder.weights.weight import Delta, Edit, Source, Weight, Weights, check_unchanged, sources_of

Array = NDArray[Any]
_SAFETENSORS_INTEGERS = {"I64": "int64", "I32": "int32"}
"""The integer types that can be read. Only a LoRA's alpha may have one."""
_SAFETENSORS_TYPES = {"fp16": "F16", "bf16": "BF16", "fp32": "F32"}
_MAX_HASH_THREADS = 8
_FP16_MAGNITUDE_BITS = 0x7FFF
_FP16_INFINITY_BITS = 0x7C00


def numpy_type(name: str) -> np.dtype[Any]:
    """Return the numpy type of this name, taking bfloat16 and the FP8 types from ml_dtypes."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # It can take over a second to import.

        scalar: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar)
    return np.dtype(_SAFETENSORS_INTEGERS.get(name, name))


class WeightReader:
    """A function that reads weights as contiguous arrays in one precision, with their LoRAs merged.

    Mapping a file saves a copy, but kills the process if the file is cut short meanwhile. So only child processes map.
    """

    def __init__(self, precision: str, mapped: bool = False) -> None:
        self._precision = precision
        self._mapped = mapped
        self._maps: dict[Source, Any] = {}

    def __call__(self, name: str, weight: Weight) -> Array:
        array = self.read_unmerged(name, weight, self._precision, writable=bool(weight.deltas))
        plain_deltas = [delta for delta in weight.deltas if isinstance(delta, Delta)]
        if len(plain_deltas) < len(weight.deltas):
            self._apply_in_order(name, weight, array)
        elif plain_deltas:
            from engine_builder.weights.merge import merge

            merge(array, self._precision, [self.lora_factors(name, delta) for delta in plain_deltas])
        return array

    def _apply_in_order(self, name: str, weight: Weight, out: Array) -> None:
        """Apply the weight's changes one after another in fp32, and round the result once into ``out``."""
        import torch

        from engine_builder.weights.lycoris import apply_edit
        from engine_builder.weights.merge import as_tensor, merge

        def read_fp32(operand: Weight) -> torch.Tensor:
            return torch.tensor(WeightReader("fp32", self._mapped)(name, operand))

        value = torch.tensor(self.read_unmerged(name, weight, "fp32"))
        for delta in weight.deltas:
            if isinstance(delta, Delta):
                merge(value.numpy(), "fp32", [self.lora_factors(name, delta)])
                continue
            try:
                tensors = [read_fp32(tensor) for tensor in delta.tensors]
                neighbours = [read_fp32(neighbour) for neighbour in delta.neighbours]
                value = apply_edit(value, delta, tensors, neighbours)
            except (RuntimeError, LookupError, ValueError) as error:
                raise InputError(f"{delta.tensors[0].source}: its tensors for {name} do not fit: {error}") from error
        as_tensor(out, self._precision).copy_(value)

    def lora_factors(self, name: str, delta: Delta) -> tuple[Array, Array]:
        """Return a LoRA's up and down matrices in fp32, with its alpha and scale multiplied into the up matrix."""
        alpha = float(self.read_unmerged(name, delta.alpha, "fp32").sum()) if delta.alpha else 1.0
        up = self.read_unmerged(name, delta.up, "fp32") * np.float32(alpha * delta.scale)
        down = self.read_unmerged(name, delta.down, "fp32", writable=True)
        return up, down

    def read_unmerged(self, name: str, weight: Weight, precision: str, writable: bool = False) -> Array:
        """Read a weight in this precision, without its deltas."""
        requirements: list[Any] = ["C_CONTIGUOUS", "ALIGNED"]
        if writable:
            requirements.append("WRITEABLE")
        try:
            with np.errstate(over="raise"):
                return np.require(self._decode(weight), numpy_type(DTYPE_NAMES[precision]), requirements)
        except FloatingPointError as error:
            raise InputError(
                f"{weight.source}: {name} has values too large for {precision}.", use_precision("fp32")
            ) from error
        except (OSError, TypeError, ValueError) as error:
            check_unchanged({name: weight})
            raise InputError(f"Cannot read {name} from {weight.source}: {error}") from error

    def _decode(self, weight: Weight) -> Array:
        """Return ``stored * scale + base``, with its rows in the network's order."""
        values = self._view(weight)
        if weight.scale:
            scale = self._view(weight.scale).astype(np.float32)
            trailing_axes = [1] * (values.ndim - 1)
            values = values.astype(np.float32) * scale.reshape(-1, *trailing_axes)
        if weight.base:
            values = values.astype(np.float32) + self._decode(weight.base).astype(np.float32)
        if weight.is_unused and not is_finite(values):
            values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        if weight.halves_swapped:
            values = np.roll(values, len(values) // 2, 0)
        return values

    def _view(self, weight: Weight) -> Array:
        """Return the tensor just as it is stored."""
        layout = weight.stored
        dtype = numpy_type(layout.dtype)
        strides = layout.element_strides
        if self._mapped:
            if weight.source not in self._maps:
                self._maps[weight.source] = weight.source.mapped()
            data = self._maps[weight.source][layout.offset :]
        else:
            last_index = sum((length - 1) * stride for length, stride in zip(layout.shape, strides, strict=True))
            data = weight.source.read(layout.offset, (last_index + 1) * dtype.itemsize)
        return np.ndarray(layout.shape, dtype, data, strides=[stride * dtype.itemsize for stride in strides])


def save_weights(weights: Weights, precision: str, path: Path) -> None:
    """Write a safetensors file, one tensor at a time. The safetensors library would hold them all in memory."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, weight in weights.items():
        shape = weight.stored.shape
        end = start + math.prod(shape) * ITEM_BYTES[precision]
        header[name] = {"dtype": _SAFETENSORS_TYPES[precision], "shape": shape, "data_offsets": [start, end]}
        start = end
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)  # The data starts at a multiple of 8 bytes.
    read = WeightReader(precision)
    with path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name, weight in weights.items():
            file.write(read(name, weight).view(np.uint8).data)


def hash_weights(weights: Weights, precision: str, check_cancel: Callable[[], None]) -> str:
    """Return a digest of the weights' names, shapes and values in this precision.

    A LoRA is hashed by its scaled factors, because merged values could differ in the last bit between processors.
    """
    reader = WeightReader(precision)

    def describe_weight(name: str) -> str:
        check_cancel()
        weight = weights[name]
        array = reader.read_unmerged(name, weight, precision)
        delta_digests = [_hash_delta(reader, name, delta) for delta in weight.deltas]
        if all(isinstance(delta, Delta) for delta in weight.deltas):  # The order of plain LoRAs does not matter.
            delta_digests.sort()
        return " ".join([name, str(list(array.shape)), _hash_array(array), *delta_digests]) + "\n"

    with ThreadPoolExecutor(min(_MAX_HASH_THREADS, os.cpu_count() or 1)) as pool:
        lines = "".join(pool.map(describe_weight, sorted(weights)))
    check_unchanged(weights)
    return hashlib.sha256(lines.encode()).hexdigest()


def _hash_array(array: Array) -> str:
    return hashlib.sha256(array.view(np.uint8).data).hexdigest()


def _hash_delta(reader: WeightReader, name: str, delta: Delta | Edit) -> str:
    """Return the text that stands for one change to a weight in the digest of the weights."""
    if isinstance(delta, Delta):
        up, down = reader.lora_factors(name, delta)
        return f"{_hash_array(up)} {_hash_array(down)}"
    words = [delta.scale]
    for tensor in delta.tensors:
        array = reader.read_unmerged(name, tensor, "fp32")
        words.append(f"{array.shape}{_hash_array(array.reshape(-1))}")
    return " ".join(words)


def is_finite(array: Array) -> bool:
    """Say whether the array is free of NaN and infinity."""
    if array.dtype == np.float16:  # Its bits are tested, since numpy is many times slower on fp16 itself.
        magnitudes = array.view(np.uint16) & _FP16_MAGNITUDE_BITS
        return bool(magnitudes.max() < _FP16_INFINITY_BITS)
    return bool(np.isfinite(array).all())


def describe_nan_weight(weights: Weights, read: Callable[[str, Weight], Array]) -> str | None:
    """Return a sentence that names the first weight to hold NaN or infinity, or None if none does."""
    for name, weight in weights.items():
        if not is_finite(read(name, weight)):
            sources = " or ".join(str(source) for source in sources_of({name: weight}))
            return f"The tensor {name} in {sources} holds NaN or infinity, so that file is damaged."
    return None


def nan_error(part: str, weights: Weights, precision: str) -> NumericsError:
    """Explain why a part has returned NaN. A type with more range is advised only where it can help."""
    problem = f"{part} returned NaN or infinity in {precision}, which would give a black image."
    with contextlib.suppress(InputError):  # The files may be gone by now.
        if damage := describe_nan_weight(weights, WeightReader(precision)):
            return NumericsError(f"{problem} {damage}")
    if precision == "fp16":
        return NumericsError(problem, Remedy("Build with --precision bf16 or fp32, which have more range.", "bf16"))
    return NumericsError(f"{problem} Its weights or inputs are damaged.")
