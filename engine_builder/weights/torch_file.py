"""Read a ``.bin`` or ``.ckpt`` file through ``torch.load``, which lets it run no code.

The file is seen as the bytes of its tensors, one after another. torch is imported only to index it or to read it.
"""

import bisect
import math
import os
import pickle
import threading
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engine_builder.core.errors import (
    InputError,
    PickledObjectsError,
    UnsupportedModelError,
    explaining_missing_packages,
    is_out_of_memory,
)
from engine_builder.core.units import format_bytes
from engine_builder.weights.weight import TensorLayout, WeightsFile

_TRAINING_STATE = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)
"""Published files hold objects of these names beside their weights."""
_LOADING = threading.Lock()


class _Ignored:
    """A stand-in for an object that is not needed. It accepts whatever the pickle gives it."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _ParameterDict(dict[str, Any]):
    """A stand-in for torch's ``ParameterDict``, which the first textual inversions use."""

    def __setstate__(self, state: Any) -> None:
        self.update(state["_parameters"])


class TorchFile:
    """A pickle as a ``Source``. The first read maps it, or loads all of it if it is compressed or very old."""

    def __init__(self, file: WeightsFile) -> None:
        self._file = file
        self.state = file.state
        self._lock = threading.Lock()
        self._tensors: list[Any] = []
        self._offsets: list[int] = []

    def __str__(self) -> str:
        return str(self._file)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchFile) and other._file == self._file

    def __hash__(self) -> int:
        return hash(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process is sent only the file's name, and loads the tensors itself."""
        return TorchFile, (self._file,)

    def __getitem__(self, span: slice) -> Any:
        """Return the bytes from the start of the span to the end of the tensor that it starts in."""
        import torch

        self.check_unchanged()  # Reading a mapped file that has been cut short would kill the process.
        with self._lock:
            if not self._tensors:
                tensors = _load_tensors(self._file.path)
                self._offsets = [layout.offset for layout in _layouts(tensors).values()]
                self._tensors = list(tensors.values())
        position = bisect.bisect_right(self._offsets, span.start) - 1
        tensor = self._tensors[position].detach()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        # The copy applies a view's negative bit, and keeps a LoRA from being merged into the loaded tensor.
        plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        return plain.reshape(-1).view(torch.uint8).numpy()[span.start - self._offsets[position] :]

    def read(self, offset: int, size: int) -> Any:
        return self[offset:][:size]

    def mapped(self) -> Any:
        return self

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


def index_with_torch(path: Path) -> dict[str, TensorLayout]:
    """Return where each tensor lies in the file's ``TorchFile``."""
    return _layouts(_load_tensors(path))


def pickled_objects_error(path: Path) -> PickledObjectsError:
    return PickledObjectsError(
        f"{path} holds Python objects besides weights, and loading those can run code. Use a safetensors copy."
    )


def _layouts(tensors: dict[str, Any]) -> dict[str, TensorLayout]:
    import torch

    layouts = {}
    offset = 0
    for name, tensor in tensors.items():
        dtype = torch.float32 if tensor.is_quantized else tensor.dtype
        layouts[name] = TensorLayout(str(dtype).removeprefix("torch."), tuple(tensor.shape), offset)
        offset += max(1, math.prod(tensor.shape) * dtype.itemsize)  # Even an empty tensor gets an offset of its own.
    return layouts


def _load_tensors(path: Path) -> dict[str, Any]:
    """Load the file's weights by name. Tensors on the meta device have no values, and so are left out."""
    with explaining_missing_packages():
        import torch

    try:
        size, mapped = _size_when_loaded(path)
        if not mapped:
            _check_fits_in_memory(path, size)
        stand_ins: list[Any] = [(_Ignored, name) for name in _TRAINING_STATE]
        stand_ins.append((_ParameterDict, "torch.nn.modules.container.ParameterDict"))
        # torch warns of its own deprecated and beta features, and its list of allowed names is the whole process's.
        with _LOADING, warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(stand_ins):
            if mapped:
                contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            else:
                with path.open("rb") as stream:  # Given a name, torch may choose the format by its suffix.
                    contents = torch.load(stream, map_location="cpu", weights_only=True, mmap=False)
    except InputError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise UnsupportedModelError(f"{path} does not fit in memory. Use a safetensors copy.") from error
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise pickled_objects_error(path) from error
        raise InputError(
            f"{path} is cut off or damaged, and torch cannot load it. Download or copy it again."
        ) from error

    def has_values(value: object) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_meta and not value.is_nested

    return find_state_dict(contents, has_values, path)


def _size_when_loaded(path: Path) -> tuple[int, bool]:
    """Return the bytes that torch would read, and whether the file is an uncompressed zip, which it can map."""
    with path.open("rb") as stream:
        if stream.read(2) != b"PK":
            return os.path.getsize(path), False
        with zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise InputError(f"{path} is a zip archive, not a checkpoint.", "Unpack it first.")
    is_stored = all(member.compress_type == zipfile.ZIP_STORED for member in members)
    return sum(member.file_size for member in members), is_stored and path.suffix != ".safetensors"


def _check_fits_in_memory(path: Path, size: int) -> None:
    import psutil

    if size > psutil.virtual_memory().available:
        raise UnsupportedModelError(
            f"{path} must be loaded whole, and its {format_bytes(size)} do not fit in memory. Use a safetensors copy."
        )


_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module", "params_ema", "params")
"""Training scripts keep the weights under one of these keys. The first that a file has is taken."""


def find_state_dict(contents: Any, is_tensor: Callable[[object], bool], path: Path) -> dict[str, Any]:
    """Return the file's weights by name. They may lie one level down, beside a step count or other training state.

    Other groups of tensors get their key as a prefix, as those of textual inversions and IP-Adapters need.
    """

    def tensors_in(group: dict[Any, Any]) -> dict[str, Any]:
        return {name: value for name, value in group.items() if isinstance(name, str) and is_tensor(value)}

    state_dict = contents.get("state_dict", contents) if isinstance(contents, dict) else None
    if not isinstance(state_dict, dict):
        raise UnsupportedModelError(f"{path} holds no weights by name.")
    top_level = tensors_in(state_dict)
    if any(len(tensor.shape) > 1 for tensor in top_level.values()):
        return top_level
    distinct_groups = {id(value): key for key, value in reversed(state_dict.items()) if isinstance(value, dict)}
    groups = {key: tensors for key in reversed(distinct_groups.values()) if (tensors := tensors_in(state_dict[key]))}
    if not groups:
        return top_level

    wrapper = next((key for key in _WRAPPER_KEYS if key in groups), None)
    if wrapper is None and len(groups) == 1:
        wrapper = next((key for key, tensors in groups.items() if len(tensors) > 1), None)
    weights = {name: tensor for name, tensor in top_level.items() if tensor.shape}  # A scalar is a step or a loss.
    for key, tensors in groups.items():
        prefix = "" if key == wrapper else f"{key}."
        weights |= {prefix + name: tensor for name, tensor in tensors.items()}
    return weights
