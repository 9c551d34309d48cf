"""What is known about a built plan. The cache stores this in the plan's manifest."""

from pathlib import Path

import msgspec

from engine_builder.families.registry import AnyNetwork
from engine_builder.networks.network import Profile, Shape, Tensor
from engine_builder.target.machine import Target


class WeightInput(msgspec.Struct, frozen=True, array_like=True):
    """An input that takes weights: those in ``sources``, joined along their first axis and viewed as ``shape``."""

    name: str
    sources: tuple[str, ...]
    shape: Shape
    channels_last: bool = False

    @property
    def rows(self) -> slice:
        """Those of the joined weights that it takes. Only with ``split_weights`` may they be fewer than all."""
        start, _, stop = self.name.partition("[")[2].removesuffix("]").partition(":")
        return slice(int(start), int(stop)) if stop else slice(None)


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

    @property
    def swappable(self) -> bool:
        return self.weights_digest is None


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
