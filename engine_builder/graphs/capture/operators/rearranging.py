"""Operators that move, repeat or pick elements without changing them. Their lengths come from their results."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import sympy

from engine_builder.graphs.capture.lengths import Length, fixed
from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value

_END_OF_AXIS = 2**31 - 1
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def _unchanged(writer: Writer, result: Result, operand: Operand, *_: Any) -> Value:
    """Translate a copy or a cast. Every result is given torch's type in any case."""
    return operand.value


def _reshape(writer: Writer, result: Result, operand: Operand, *_: Any) -> Operand:
    return operand.unshaped or operand


def _expand(writer: Writer, result: Result, operand: Operand, *_: Any) -> Value:
    return operand.value if operand.shape == result.shape else writer.expand(operand.value, result.shape)


def _permute(writer: Writer, result: Result, operand: Operand, order: Sequence[int]) -> Value:
    return operand.value.transpose(*(axis % operand.rank for axis in order))


def _transpose(writer: Writer, result: Result, operand: Operand, first: int = 0, second: int = -1) -> Value:
    order = list(range(operand.rank))
    order[first], order[second] = order[second], order[first]
    return operand.value.transpose(*order)


def _move_axes(writer: Writer, result: Result, operand: Operand, sources: Any, destinations: Any) -> Value:
    pairs = [(sources, destinations)] if isinstance(sources, int) else zip(sources, destinations, strict=True)
    moved = {destination % operand.rank: source % operand.rank for source, destination in pairs}
    others = (axis for axis in range(operand.rank) if axis not in moved.values())
    return operand.value.transpose(*(moved[axis] if axis in moved else next(others) for axis in range(operand.rank)))


def _diagonal(writer: Writer, result: Result, operand: Operand, offset: int, first: int, second: int) -> Value:
    """In a flattened matrix, a diagonal is every element that lies one row and one column after the last."""
    matrices = _move_axes(writer, result, operand, (first, second), (-2, -1))
    rows, columns = operand.shape[first], fixed(operand.shape[second])
    flat = writer.reshape(matrices, (*result.shape[:-1], rows * columns))
    start = offset if offset >= 0 else -offset * columns
    stop = start + (result.shape[-1] - 1) * (columns + 1) + 1
    return writer.slice(flat, len(result.shape) - 1, start, stop, columns + 1)


def _from_start(index: Any, length: Length) -> Length:
    """Return an index that may count from the end of an axis as one that counts from its start."""
    index = sympy.sympify(index)
    return length + index if index.is_negative else index


def _slice(writer: Writer, result: Result, operand: Operand, axis: int, start: Any, stop: Any, step: int) -> Value:
    if operand.shape == result.shape:
        return operand.value
    axis %= operand.rank
    start = _from_start(start or 0, operand.shape[axis])
    if start.is_negative:
        start = 0
    return writer.slice(operand.value, axis, start, start + (result.shape[axis] - 1) * step + 1, step)


def _select(writer: Writer, result: Result, operand: Operand, axis: int, index: Any) -> Value:
    axis %= operand.rank
    index = _from_start(index, operand.shape[axis])
    return writer.reshape(writer.slice(operand.value, axis, index, index + 1), result.shape)


def _unbind(writer: Writer, result: Result, operand: Operand, axis: int) -> list[Value]:
    return [_select(writer, result, operand, axis, index) for index in range(fixed(operand.shape[axis]))]


def _split(writer: Writer, result: Result, operand: Operand, sizes: Any, axis: int) -> list[Value]:
    axis %= operand.rank
    length = operand.shape[axis]
    if isinstance(sizes, Sequence):
        bounds = [0, *itertools.accumulate(sizes)]
    else:
        count = fixed(sympy.ceiling(length / sizes))
        bounds = [*(index * sizes for index in range(count)), length]
    return [writer.slice(operand.value, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


def _chunk(writer: Writer, result: Result, operand: Operand, count: int, axis: int) -> list[Value]:
    size = result.shape[axis]
    is_even = size * count == operand.shape[axis]
    return _split(writer, result, operand, [size] * count if is_even else size, axis)


def _join(writer: Writer, values: Sequence[Value], axis: int, dtype: str) -> Value:
    values = [value.to(dtype) for value in values]
    return values[0] if len(values) == 1 else writer.sketch.op("Concat", *values, axis=axis)


def _concatenate(writer: Writer, result: Result, operands: Sequence[Operand], axis: int) -> Value:
    values = [operand.value for operand in operands if 0 not in operand.shape]
    return _join(writer, values, axis % len(result.shape), result.dtype)


def _stack(writer: Writer, result: Result, operands: Sequence[Operand], axis: int) -> Value:
    axis %= len(result.shape)
    return _join(writer, [operand.value.op("Unsqueeze", (axis,)) for operand in operands], axis, result.dtype)


def _repeat(writer: Writer, result: Result, operand: Operand, counts: Sequence[Any]) -> Value:
    shape = (1,) * (len(counts) - operand.rank) + operand.shape
    spread = [length for count, length in zip(counts, shape, strict=True) for length in (1, length)]
    repeated = [length for pair in zip(counts, shape, strict=True) for length in pair]
    kept = [index for index, length in enumerate(repeated) if length != 1] or [0]  # TensorRT takes 8 axes at most.
    value = writer.reshape(operand.value, tuple(spread[index] for index in kept))
    return writer.reshape(writer.expand(value, tuple(repeated[index] for index in kept)), result.shape)


def _repeat_interleave(writer: Writer, result: Result, operand: Operand, count: Any, axis: Any, *_: Any) -> Value:
    if isinstance(count, Operand) or count is None or axis is None:
        raise NotImplementedError("with a tensor of counts, or with no axis")
    axis %= operand.rank
    repeated_shape = (*operand.shape[: axis + 1], count, *operand.shape[axis + 1 :])
    return writer.reshape(writer.expand(operand.value.op("Unsqueeze", (axis + 1,)), repeated_shape), result.shape)


def _index_select(writer: Writer, result: Result, operand: Operand, axis: int, indices: Operand) -> Value:
    positions = indices.value if indices.rank else indices.value.op("Unsqueeze", (0,))
    return operand.value.op("Gather", positions, axis=axis % operand.rank)


def _index(writer: Writer, result: Result, operand: Operand, indices: Sequence[Operand | None]) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    axis, index = given[0]
    if len(given) > 1 or index.value.dtype == "bool":
        raise NotImplementedError("with a mask or with several tensors of indices")
    # A negative index counts from the end.
    is_negative = writer.sketch.op("Less", index.value.to("int64"), 0, dtype="bool").to("int64")
    positions = index.value.to("int64").op("Add", is_negative.op("Mul", writer.value(operand.shape[axis], "int64")))
    return operand.value.op("Gather", positions, axis=axis)


def _gather(writer: Writer, result: Result, operand: Operand, axis: int, indices: Operand, *_: Any) -> Value:
    return operand.value.op("GatherElements", indices.value, axis=axis % operand.rank)


def _flip(writer: Writer, result: Result, operand: Operand, axes: Sequence[int]) -> Value:
    value = operand.value
    for axis in axes:
        value = writer.slice(value, axis % operand.rank, -1, -_END_OF_AXIS, step=-1)
    return value


def _slice_scatter(
    writer: Writer, result: Result, operand: Operand, update: Operand, axis: int, start: Any, stop: Any, step: int
) -> Value:
    axis %= operand.rank
    length = operand.shape[axis]
    start = _from_start(start or 0, length)
    if step != 1:
        order = list(range(fixed(length)))
        for offset in range(fixed(update.shape[axis])):
            order[fixed(start) + offset * step] = len(order) + offset
        return _join(writer, [operand.value, update.value], axis, result.dtype).op("Gather", tuple(order), axis=axis)
    stop = start + update.shape[axis]
    before = [] if start == 0 else [writer.slice(operand.value, axis, 0, start)]
    after = [] if stop == length else [writer.slice(operand.value, axis, stop, length)]
    return _join(writer, [*before, update.value, *after], axis, result.dtype)


def _select_scatter(writer: Writer, result: Result, operand: Operand, update: Operand, axis: int, index: Any) -> Value:
    axis %= operand.rank
    shape = (*update.shape[:axis], sympy.Integer(1), *update.shape[axis:])
    row = Operand(update.value.op("Unsqueeze", (axis,)), shape)
    return _slice_scatter(writer, result, operand, row, axis, index, None, 1)


def _pad(writer: Writer, result: Result, operand: Operand, amounts: Sequence[Any], mode: str, filler: Any) -> Operand:
    if mode not in _PAD_MODES:
        raise NotImplementedError(f"in {mode} mode")
    amounts = [*amounts, *[0] * (2 * operand.rank - len(amounts))]  # torch lists the last axis first.
    pads = [*reversed(amounts[0::2]), *reversed(amounts[1::2])]
    dtype = "int32" if result.dtype == "bool" else result.dtype
    padded = operand.value.to(dtype).op(
        "Pad", writer.lengths_tensor(pads), writer.value(filler or 0, dtype), mode=_PAD_MODES[mode]
    )
    adds_zeros = mode == "constant" and not filler and all(type(pad) is int and pad >= 0 for pad in pads)
    return Operand(padded, result.shape, unpadded=(operand, pads) if adds_zeros else None)


def _upsample_nearest(writer: Writer, result: Result, operand: Operand, *_: Any) -> Value:
    """Both of torch's roundings only repeat each pixel if the factors are whole."""
    factors = [sympy.simplify(new / old) for new, old in zip(result.shape, operand.shape, strict=True)]
    if not all(factor.is_Integer for factor in factors):
        raise NotImplementedError("by a factor that is not whole")
    scales = tuple(map(float, factors))
    settings: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return operand.value.op("Resize", None, scales, mode="nearest", **settings)


UNCHANGING = ("clone", "contiguous", "alias", "detach", "lift_fresh_copy", "_to_copy", "to", "type_as")
RESHAPING = ("view", "_unsafe_view", "reshape", "view_as", "flatten", "unflatten", "squeeze", "unsqueeze")

VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(UNCHANGING, _unchanged),
    **dict.fromkeys(RESHAPING, _reshape),
    "expand": _expand,
    "expand_as": _expand,
    "permute": _permute,
    "transpose": _transpose,
    "swapaxes": _transpose,
    "t": _transpose,
    "movedim": _move_axes,
    "diagonal": _diagonal,
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    "chunk": _chunk,
    "split": _split,
    "split_with_sizes": _split,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **VIEWS,
    "cat": _concatenate,
    "concat": _concatenate,
    "concatenate": _concatenate,
    "stack": _stack,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "index_select": _index_select,
    "index": _index,
    "gather": _gather,
    "embedding": lambda writer, result, table, indices, *_: table.value.op("Gather", indices.value),
    "flip": _flip,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    **{
        form.format(axes): _upsample_nearest
        for form in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
        for axes in (2, 3)
    },
    "pad": _pad,
    "constant_pad_nd": lambda writer, result, operand, amounts, filler: _pad(
        writer, result, operand, amounts, "constant", filler
    ),
}
