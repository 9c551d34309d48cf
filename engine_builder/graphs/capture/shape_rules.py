"""Say which calls a captured graph is right for, and choose the ranges that its plan is built for."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.lengths import SymbolicShape, evaluate
from engine_builder.graphs.capture.tracing import LeafForm
from engine_builder.models.networks.network import MAX_TENSOR_ELEMENTS
from engine_builder.models.networks.shapes import BATCH, Profile, Range

_POWERS_OF_TWO = [2**power for power in range(7)]
_SMALL_BATCH = 4
_LONGEST_AXIS = 2**17
_SCRATCH_MARGIN = 1.5
"""A plan also holds its converted activations, and does not reuse every gap in its memory."""
_MOST_HALVINGS = 6
_SHORT_AXIS = 16
"""An axis below this length grows one at a time if it cannot be doubled."""
_TOKENS_BEFORE_BATCH_GROWS = {1: 1024, 2: 4096, 3: 4096}
"""A batch of this size is widened once every other axis takes this many tokens. A larger one waits for 8192 a row."""


class Buffer(NamedTuple):
    """One of the tensors of a piece."""

    shape: SymbolicShape
    item_bytes: int
    """This is 0 if it takes none of the plan's working memory."""
    first_step: int
    last_step: int
    is_input: bool


class Fit(NamedTuple):
    """How one call fits a graph."""

    axes: dict[str, int]
    broadcast_leaves: tuple[int, ...]
    """The tensors that have one row for the whole batch, and must be repeated."""
    short_axes: frozenset[str]
    """The axes that give some tensor a length of 1."""


@dataclass(frozen=True)
class ShapeRules:
    """The shapes that a graph takes, and the conditions that were met while it was traced."""

    leaf_types: list[torch.dtype | None]
    """The type of each tensor, and None for each integer."""
    leaf_shapes: list[SymbolicShape]
    repeatable_leaves: frozenset[int]
    """The tensors that had one row in the captured call, and were traced with two."""
    conditions: set[Any]
    buffers: list[list[Buffer]]
    """The tensors of each piece."""

    @functools.cached_property
    def _lengths(self) -> set[Any]:
        return {length for piece in self.buffers for buffer in piece for length in buffer.shape}

    @functools.cached_property
    def _input_lengths(self) -> set[Any]:
        return {length for piece in self.buffers for buffer in piece if buffer.is_input for length in buffer.shape}

    def fit(self, leaves: Sequence[LeafForm]) -> Fit | None:
        """Return the lengths of the axes in a call with these leaves, or None if the graph is not right for it."""
        shapes = [(leaf,) if isinstance(leaf, int) else leaf.shape for leaf in leaves]
        dtypes = [None if isinstance(leaf, int) else leaf.dtype for leaf in leaves]
        if dtypes != self.leaf_types or list(map(len, shapes)) != list(map(len, self.leaf_shapes)):
            return None
        axes: dict[str, int] = {}
        for shape, symbolic_shape in zip(shapes, self.leaf_shapes, strict=True):
            for length, expression in zip(shape, symbolic_shape, strict=True):
                if expression.is_Symbol:
                    axes.setdefault(expression.name, length)
        broadcast_leaves = []
        for index, (shape, symbolic_shape) in enumerate(zip(shapes, self.leaf_shapes, strict=True)):
            expected = tuple(int(evaluate(expression, axes)) for expression in symbolic_shape)
            if shape == expected:
                continue
            if index in self.repeatable_leaves and str(symbolic_shape[0]) == BATCH and shape == (1, *expected[1:]):
                broadcast_leaves.append(index)
            else:
                return None
        if not self._allows(axes):
            return None
        return Fit(
            axes, tuple(broadcast_leaves), frozenset(axis for axis, _ in self._unfolded(axes).items() - axes.items())
        )

    def _allows(self, axes: Mapping[str, int]) -> bool:
        """Say whether the graph is right at these lengths.

        torch cannot trace a length of 1 as a symbol, so its conditions are tried at 2 as well. The first call with such
        a length is then compared with the block itself.
        """
        varying = [length for length in self._lengths if not length.is_Integer]
        try:
            if any(length < 1 for length in axes.values()) or any(evaluate(each, axes) < 1 for each in varying):
                return False
            at_least_two, unfolded = {axis: max(2, length) for axis, length in axes.items()}, self._unfolded(axes)
            return all(
                evaluate(condition, axes) or evaluate(condition, at_least_two if condition.is_Equality else unfolded)
                for condition in self.conditions
            )
        except ZeroDivisionError:
            return False

    def _unfolded(self, axes: Mapping[str, int]) -> dict[str, int]:
        """Double each axis until no length that follows from it alone is 1, as a small tile's may be in an encoder."""
        longer = {axis: max(2, length) for axis, length in axes.items()}
        for _ in range(_MOST_HALVINGS):
            ones = (each for each in self._lengths if len(each.free_symbols) == 1 and evaluate(each, longer) == 1)
            if not (short := {symbol.name for each in ones for symbol in each.free_symbols}):
                break
            longer |= {axis: 2 * longer[axis] for axis in short}
        return longer

    def _element_counts(self, axes: Mapping[str, int]) -> list[list[int]]:
        lengths = {length: int(evaluate(length, axes)) for length in self._lengths}
        return [[math.prod(lengths[length] for length in buffer.shape) for buffer in piece] for piece in self.buffers]

    def check_fits_tensorrt(self, axes: Mapping[str, int]) -> None:
        if not self._fits_tensorrt(axes):
            raise CaptureError("one of its tensors has more elements than TensorRT can index, which is 2^31")

    def _fits_tensorrt(self, axes: Mapping[str, int]) -> bool:
        """Say whether TensorRT can index every tensor at these lengths."""
        return max(map(max, self._element_counts(axes))) <= MAX_TENSOR_ELEMENTS

    def written_bytes(self, axes: Mapping[str, int]) -> int:
        """Return what the pieces would write if nothing fused."""
        pieces = zip(self.buffers, self._element_counts(axes), strict=True)
        return sum(count * each.item_bytes for piece in pieces for each, count in zip(*piece, strict=True))

    def scratch_bytes(self, axes: Mapping[str, int]) -> int:
        """Estimate from above the working memory of the piece that needs the most."""
        peaks = []
        for piece, counts in zip(self.buffers, self._element_counts(axes), strict=True):
            changes = [0] * (len(piece) + 1)
            for buffer, count in zip(piece, counts, strict=True):
                changes[buffer.first_step] += count * buffer.item_bytes
                changes[buffer.last_step + 1] -= count * buffer.item_bytes
            peaks.append(max(itertools.accumulate(changes)))
        return int(_SCRATCH_MARGIN * max(peaks))

    def wide_profile(self, axes: Mapping[str, int], scratch_bytes: int, has_images: bool) -> Profile:
        """Return ranges that are tuned for these lengths, and are as wide as the graph and this much memory allow."""
        smallest = self._smallest(axes)
        largest = self._largest(axes, scratch_bytes, _a_little_longer if has_images else _longer)
        return {axis: Range(smallest[axis], length, largest[axis]) for axis, length in axes.items()}

    def _are_in_order(self, smaller: Mapping[str, int], larger: Mapping[str, int]) -> bool:
        """Say whether no input shrinks from the first lengths to the second. One may be as long as a difference."""
        return all(evaluate(length, smaller) <= evaluate(length, larger) for length in self._input_lengths)

    def _smallest(self, axes: Mapping[str, int]) -> dict[str, int]:
        smallest = dict(axes)
        for axis in [*axes, *axes]:  # One axis may be able to shrink only after another has.
            lengths = sorted({3, *_POWERS_OF_TWO, *(smallest[axis] >> shift for shift in range(20))} - {0})
            candidates = (smallest | {axis: length} for length in lengths)
            smallest = next(each for each in candidates if self._allows(each) and self._are_in_order(each, axes))
        return smallest

    def _largest(
        self, axes: Mapping[str, int], scratch_bytes: int, longer: Callable[[int], list[int]]
    ) -> dict[str, int]:
        """Grow the shortest axis, again and again, until none can grow."""
        limits = {axis: max(_LONGEST_AXIS, 2 * length) for axis, length in axes.items()}

        def in_tokens(axis: str) -> float:
            """Put the batch on the scale of the other axes, to decide which is the shortest."""
            length = largest[axis]
            if axis != BATCH:
                return length
            if axes[BATCH] > _SMALL_BATCH:  # It may have a row for each frame or token, so it grows in step with them.
                return length / axes[BATCH] * max((axes[other] for other in axes if other != BATCH), default=1)
            return _TOKENS_BEFORE_BATCH_GROWS.get(length, 8192 * length)

        def is_allowed(grown: dict[str, int]) -> bool:
            fits = all(grown[axis] <= limits[axis] for axis in axes) and self.scratch_bytes(grown) <= scratch_bytes
            return fits and self._fits_tensorrt(grown) and self._allows(grown) and self._are_in_order(axes, grown)

        largest = dict(axes)
        while True:
            shortest_first = sorted(axes, key=in_tokens)
            candidates = (largest | {axis: length} for axis in shortest_first for length in longer(largest[axis]))
            grown = next(filter(is_allowed, candidates), None)
            if grown is None:
                return largest
            largest = grown


def _longer(length: int) -> list[int]:
    """The last is for a count of frames, which is often one more than a multiple of 4 or 8."""
    return [
        1 << length.bit_length(),
        2 * length,
        *([length + 1] if length < _SHORT_AXIS else []),
        *([2 * length - 1] if length > 1 else []),
    ]


def _a_little_longer(length: int) -> list[int]:
    """An image's sides grow in small steps, or the first to be doubled would leave no memory for the other."""
    step = 1 << max(0, length.bit_length() - 4)
    return [(length // step + 1) * step, *_longer(length)]
