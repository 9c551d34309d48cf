"""What is known about a built plan. The cache stores this in the plan's manifest."""

import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from engine_builder.families.registry import AnyNetwork
from engine_builder.networks.network import CHUNK, ITEM_BYTES, LARGEST, Network, Profile, Shape, Tensor, corner
from engine_builder.target.machine import Target

_FIXED_BYTES = 100_000_000
"""Working memory that does not shrink with the image."""
SCALE = "scale"


class WeightInput(msgspec.Struct, frozen=True, array_like=True):
    """An input that takes weights: those in ``sources``, joined along their first axis and viewed as ``shape``."""

    name: str
    sources: tuple[str, ...]
    shape: Shape
    channels_last: bool = False

    @property
    def rows(self) -> slice:
        """Those of the joined weights that it takes. Only with ``split_weights`` may they be fewer than all."""
        start, _, stop = self.name.partition("[")[2].partition("]")[0].partition(":")
        return slice(int(start), int(stop)) if stop else slice(None)

    @property
    def form(self) -> str | None:
        """``fp8`` or ``int8`` for a weight's rows in 8 bits, and ``scale`` for what each row is then multiplied by."""
        return form if (form := self.name.rpartition(":")[2]) in (*LARGEST, SCALE) else None

    def dtype(self, precision: str) -> str:
        return "fp32" if self.form == SCALE else self.form or precision


def plain_inputs(network: Network, quantization: str | None) -> list[WeightInput]:
    """The weights as the graph of a baked plan takes them."""
    narrow = set(network.quantized() if quantization else ())
    return [
        WeightInput(name + suffix, (name,), viewed)
        for name, shape in network.weights().items()
        for suffix, viewed in (
            {f":{quantization}": shape, f":{SCALE}": (1, shape[0])} if name in narrow else {"": shape}
        ).items()
    ]


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    part: str
    model: str
    """The name of the model that it was first built for: a label, and no part of the key."""
    network: AnyNetwork
    precision: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    profiles: tuple[Profile, ...]
    target: Target
    weights_digest: str | None
    """None for a swappable plan."""
    weight_inputs: tuple[WeightInput, ...]
    weight_bytes: int
    activation_bytes: int | None
    """At the largest shape, as the builder reported it."""
    versions: dict[str, str]
    quantization: str | None = None
    """``fp8`` or ``int8`` where most linear layers are in 8 bits. The rest, and its tensors, are in ``precision``."""
    loras: tuple[str, ...] = ()
    """Those that are baked in, as ``name:strength``. Like ``model``, a label."""

    @property
    def swappable(self) -> bool:
        return self.weights_digest is None

    def call_bytes(self, width: int, height: int, rows: int = 1, tokens: int = CHUNK) -> int | None:
        """An estimate from above of the GPU memory that one call needs, beside ``weight_bytes``.

        The builder reports it for the largest shape only, and it grows in step with the rows and pixels.
        """
        if self.activation_bytes is None:
            return None
        largest = max((corner(profile, "max") for profile in self.profiles), key=_volume)
        asked = {"batch": min(rows, largest["batch"]), "width": width, "height": height, "tokens": tokens}
        share = _volume({axis: asked[axis] for axis in largest}) / _volume(largest)
        if largest.get("tokens", CHUNK) > CHUNK:  # a long prompt needs memory even for a small image
            share = max(share, asked["batch"] / largest["batch"] * (tokens - CHUNK) / (largest["tokens"] - CHUNK))
        working = min(self.activation_bytes, int(1.25 * share * self.activation_bytes) + _FIXED_BYTES)
        tensors = (*self.inputs, *self.outputs, *self.outputs)  # a result is copied out of its buffer
        return working + sum(math.prod(each.shape(asked)) * ITEM_BYTES[each.dtype] for each in tensors)


def _volume(axes: Mapping[str, int]) -> int:
    return math.prod(value for axis, value in axes.items() if axis != "tokens")


class Engine(Plan, frozen=True, kw_only=True):
    """A plan in a place."""

    key: str
    status: str
    """``built``, ``cached``, ``pulled`` or ``bundled``."""
    path: Path
    size: int
    sha256: str
    graph_path: Path
    graph_sha256: str
    libraries: tuple[tuple[Path, str], ...] = ()
    """The TensorRT plugin libraries to load first, each with its SHA-256."""

    def files(self) -> list[tuple[Path, str]]:
        return [(self.path, self.sha256), (self.graph_path, self.graph_sha256), *self.libraries]

    def __repr__(self) -> str:
        return f"Engine(part={self.part!r}, status={self.status!r}, path={self.path!r})"
