"""Operators that make a tensor from its shape."""

from collections.abc import Callable
from typing import Any

from engine_builder.graphs.capture.operators.arithmetic import where
from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value


def _filled(writer: Writer, result: Result, filler: Any) -> Value:
    return writer.expand(writer.value(filler, result.dtype), result.shape)


def _filled_with(number: int) -> Callable[..., Value]:
    return lambda writer, result, *_: _filled(writer, result, number)


def _filled_with_argument(position: int) -> Callable[..., Value]:
    return lambda writer, result, *arguments: _filled(writer, result, arguments[position])


def _arange(writer: Writer, result: Result, *arguments: Any) -> Value:
    numbers = arguments[:-4]  # The type, layout, device and pinning come last.
    start = numbers[0] if len(numbers) > 1 else 0
    step = numbers[2] if len(numbers) > 2 else 1
    dtype = result.math_type
    steps = writer.arange(result.shape[0]).to(dtype).op("Mul", writer.value(step, dtype))
    return steps.op("Add", writer.value(start, dtype))


def _is_in_triangle(writer: Writer, rows: Any, columns: Any, diagonal: Any, upper: bool) -> Value:
    """Return a mask of the elements on and below a diagonal of a matrix, or on and above it."""
    row_indices = writer.arange(rows).op("Unsqueeze", (1,)).op("Add", writer.value(diagonal, "int64"))
    op_type = "GreaterOrEqual" if upper else "LessOrEqual"
    return writer.sketch.op(op_type, writer.arange(columns), row_indices, dtype="bool")


def _triangle(upper: bool) -> Callable[..., Value]:
    def translate(writer: Writer, result: Result, operand: Operand, diagonal: Any) -> Value:
        mask = _is_in_triangle(writer, operand.shape[-2], operand.shape[-1], diagonal, upper)
        return where(writer, result, Operand(mask, operand.shape[-2:]), operand, 0)

    return translate


OPERATORS: dict[str, Callable[..., Any]] = {
    **{form.format(name): _filled_with(0) for name in ("zeros", "empty") for form in ("{}", "{}_like", "new_{}")},
    **{name: _filled_with(1) for name in ("ones", "ones_like", "new_ones")},
    "empty_strided": _filled_with(0),
    "empty_permuted": _filled_with(0),
    "scalar_tensor": _filled_with_argument(0),
    "full": _filled_with_argument(1),
    "full_like": _filled_with_argument(1),
    "fill": _filled_with_argument(1),
    "copy": _filled_with_argument(1),
    "new_full": _filled_with_argument(2),
    "arange": _arange,
    "tril": _triangle(upper=False),
    "triu": _triangle(upper=True),
}
