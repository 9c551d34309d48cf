"""The shapes of a plan's inputs and outputs, and the ranges in which their dynamic axes may lie."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import msgspec

Shape = tuple[int, ...]
BATCH = "batch"
"""Every network has this axis. It counts rows, and an image drawn with guidance takes two."""


class Range(msgspec.Struct, frozen=True, array_like=True):
    """The smallest length that an axis may have, the length that is tuned for, and the largest."""

    min: int
    opt: int
    max: int

    def __contains__(self, value: int) -> bool:
        return self.min <= value <= self.max

    @property
    def ends(self) -> tuple[int, int, int]:
        """The three lengths, in the order in which TensorRT takes them."""
        return self.min, self.opt, self.max

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.max}"


Profile = dict[str, Range]
"""A profile gives a range for each of a network's axes, by the axis's name."""


class Tensor(msgspec.Struct, frozen=True):
    """An input or output of a plan.

    Each dimension is a number, the name of an axis, or an axis over a divisor (``height/8``), which is rounded up.
    In a block's plan it may also be a formula of several axes, such as ``text + image``.
    """

    name: str
    dtype: str
    dims: tuple[int | str, ...]

    def shape(self, axes: Mapping[str, int]) -> Shape:
        """Return the tensor's shape when the axes have these lengths."""
        return tuple(dim if isinstance(dim, int) else _length(dim, axes) for dim in self.dims)


def parse_dimension(dim: str) -> tuple[str, int]:
    """Split a dynamic dimension such as ``height/8`` into its axis and its divisor."""
    axis, _, divisor = dim.partition("/")
    return axis, int(divisor or 1)


_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda length, divisor: math.ceil(length / divisor),
    ast.FloorDiv: operator.floordiv,
}


def _length(dim: str, axes: Mapping[str, int]) -> int:
    return _evaluate(_parse_formula(dim), axes)


@functools.lru_cache(1024)
def _parse_formula(dim: str) -> ast.expr:
    return ast.parse(dim, mode="eval").body


def _evaluate(formula: ast.expr, axes: Mapping[str, int]) -> int:
    """Work out a dimension. Formulas come from manifests, so they are never given to ``eval``."""
    match formula:
        case ast.Name(id=axis):
            return axes[axis]
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_evaluate(operand, axes)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, axes), _evaluate(right, axes))
    raise ValueError(f"{ast.unparse(formula)} is not a formula for a length")


def shape_at(profile: Profile, end: str) -> dict[str, int]:
    """Return the length of every axis at the profile's ``min``, ``opt`` or ``max``."""
    return {axis: getattr(bounds, end) for axis, bounds in profile.items()}


def takes_lengths(profile: Profile, axes: Mapping[str, int]) -> bool:
    """Say whether each of the profile's axes has a length within its range."""
    return all(axes[axis] in bounds for axis, bounds in profile.items())


def describe_profile(profile: Profile) -> str:
    """Return a line such as ``batch 1..2, width 256..1024, height 512``."""
    return ", ".join(f"{axis} {bounds}" for axis, bounds in profile.items())


def profile_distance(built: Sequence[Profile], wanted: Sequence[Profile]) -> tuple[float, float] | None:
    """Rank a plan's profiles for a request, or return None if they do not cover it.

    The first number says how far the tuned shapes are from those wanted. The second, which breaks ties, says how much
    wider the ranges are than they need to be.
    """
    tuning_gap = 0.0
    spare_range = 0.0
    for request in wanted:
        distances = [
            (_log_gap(profile, request, "opt"), _log_gap(profile, request, "min") + _log_gap(profile, request, "max"))
            for profile in built
            if _covers(profile, request)
        ]
        if not distances:
            return None
        nearest_gap, nearest_spare = min(distances)
        tuning_gap += nearest_gap
        spare_range += nearest_spare
    return tuning_gap, spare_range


def _covers(profile: Profile, request: Profile) -> bool:
    return all(bounds.min in profile[axis] and bounds.max in profile[axis] for axis, bounds in request.items())


def _log_gap(profile: Profile, request: Profile, end: str) -> float:
    """Return how far apart two profiles are at ``min``, ``opt`` or ``max``, as a sum of log ratios over the axes."""
    return sum(abs(math.log(getattr(profile[axis], end) / getattr(request[axis], end))) for axis in request)
