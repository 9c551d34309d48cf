"""The operators on complex numbers that rotary embeddings use. Each returns a real part, then any imaginary part."""

from collections.abc import Callable
from typing import Any

from engine_builder.graphs.capture.operators.rearranging import OPERATORS as REARRANGING
from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value

Parts = tuple[Value, ...]


def _parts(writer: Writer, argument: Any) -> tuple[Value, Value]:
    if isinstance(argument, Operand):
        return argument.value.to("fp32"), argument.imaginary or writer.value(0, "fp32")
    return writer.value(complex(argument).real, "fp32"), writer.value(complex(argument).imag, "fp32")


def _view_as_complex(writer: Writer, result: Result, operand: Operand) -> Parts:
    return tuple(REARRANGING["unbind"](writer, result, operand, -1))


def _view_as_real(writer: Writer, result: Result, operand: Operand) -> Parts:
    parts = [Operand(part, operand.shape) for part in _parts(writer, operand)]
    return (REARRANGING["stack"](writer, result, parts, -1),)


def _multiply(writer: Writer, result: Result, left: Any, right: Any) -> Parts:
    left_real, left_imaginary = _parts(writer, left)
    right_real, right_imaginary = _parts(writer, right)
    real = (left_real * right_real).op("Sub", left_imaginary * right_imaginary)
    return real, left_real * right_imaginary + left_imaginary * right_real


def _conjugate(writer: Writer, result: Result, operand: Operand) -> Parts:
    real, imaginary = _parts(writer, operand)
    return real, imaginary.op("Neg")


def _polar(writer: Writer, result: Result, magnitude: Operand, angle: Operand) -> Parts:
    return magnitude.value * angle.value.op("Cos"), magnitude.value * angle.value.op("Sin")


OPERATORS: dict[str, Callable[..., Parts]] = {
    "view_as_complex": _view_as_complex,
    "view_as_real": _view_as_real,
    "mul": _multiply,
    "_conj": _conjugate,
    "polar": _polar,
}
