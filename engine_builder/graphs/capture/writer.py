"""What the translations of torch's operators are written with: a sketch, and the values of symbolic lengths."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy

from engine_builder.graphs.capture.lengths import Length, Lengths, SymbolicShape, fixed
from engine_builder.models.networks.sketch import Sketch, Value
from engine_builder.weights.dtypes import FLOAT_TYPES

_LENGTH_OPERATORS = {
    "Add": "Add",
    "Mul": "Mul",
    "FloorDiv": "Div",
    "CleanDiv": "Div",
    "Max": "Max",
    "Min": "Min",
}
"""The ONNX operator for each class of expression that torch makes of lengths."""


@dataclass(frozen=True)
class Operand:
    """One of the program's tensors."""

    value: Value
    """For a complex tensor, this is its real part."""
    shape: SymbolicShape
    imaginary: Value | None = None
    unshaped: "Operand | None" = None
    """The tensor of which it is a reshape. TensorRT fuses little across a reshape, and copies one that it returns."""
    unpadded: "tuple[Operand, list[int]] | None" = None
    """The tensor that it pads with zeros, with the amounts before each axis and then those after."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def with_width(self) -> Value:
        """Return the value, told the length of its last axis, as the sketch's own layers need."""
        return dataclasses.replace(self.value, width=fixed(self.shape[-1]))


class Result(NamedTuple):
    """The shape and type that torch gives an operator's first result."""

    shape: SymbolicShape
    dtype: str

    @property
    def math_type(self) -> str:
        """The type in which torch computes it, which is fp32 for any float."""
        return "fp32" if self.dtype in FLOAT_TYPES else self.dtype


class Writer:
    """A sketch that knows where to read the length of each axis."""

    def __init__(self, sketch: Sketch, lengths: Lengths, input_shapes: Mapping[str, SymbolicShape]) -> None:
        self.sketch = sketch
        self.lengths = lengths
        self.axis_sources: dict[Length, tuple[str, int]] = {}
        """For each axis, the first input that has it, and its place there."""
        for name, shape in input_shapes.items():
            for position, length in enumerate(shape):
                if length.is_Symbol:
                    self.axis_sources.setdefault(length, (name, position))

    def length(self, length: Length) -> int | Value:
        """Return a fixed length as a number, and any other as a tensor of one element."""
        length = sympy.sympify(length)
        if length.is_Integer:
            return int(length)
        if length.is_Symbol:
            name, position = self.axis_sources[length]
            return self.sketch.inputs[name].length(position)
        kind = type(length).__name__
        operands = list(length.args)
        if length.is_Pow and length.exp.is_Integer and length.exp > 0:
            kind, operands = "Mul", [length.base] * int(length.exp)
        elif kind in ("Mod", "PythonMod"):
            dividend, divisor = (self.lengths_tensor([operand]) for operand in operands)
            return dividend.op("Sub", dividend.op("Div", divisor).op("Mul", divisor))
        if kind not in _LENGTH_OPERATORS:
            return int(fixed(length))
        if _LENGTH_OPERATORS[kind] != "Div":
            operands.sort(key=str)
        values = [self.lengths_tensor([operand]) for operand in operands]
        return functools.reduce(lambda left, right: left.op(_LENGTH_OPERATORS[kind], right), values)

    def lengths_tensor(self, lengths: Sequence[Length]) -> Value:
        """Return these lengths as a tensor with one axis."""
        pieces = [self.length(length) for length in lengths]
        if len(pieces) == 1 and isinstance(pieces[0], Value):
            return pieces[0]
        joined = self.sketch.shape(*pieces)
        return joined if isinstance(joined, Value) else self.sketch.constant(joined, "int64")

    def value(self, argument: Any, dtype: str) -> Value:
        """Return a tensor, a number or a length as a value of this type."""
        if isinstance(argument, Operand):
            return argument.value.to(dtype)
        if isinstance(argument, sympy.Basic) and argument.free_symbols:
            return self.lengths_tensor([argument]).op("Squeeze").to(dtype)
        return self.sketch.constant(float(argument) if dtype in FLOAT_TYPES else int(argument), dtype)

    def reshape(self, value: Value, shape: SymbolicShape) -> Value:
        """Give a value this shape. If only one of its lengths varies, TensorRT works that one out."""
        if 0 in shape:
            raise NotImplementedError("on an empty tensor")
        varying = [length for length in shape if not sympy.sympify(length).is_Integer]
        lengths = [-1 if [length] == varying else self.length(length) for length in shape]
        return value.op("Reshape", self.sketch.shape(*lengths))

    def expand(self, value: Value, shape: SymbolicShape) -> Value:
        """Broadcast a value to this shape."""
        return value.op("Expand", self.sketch.shape(*map(self.length, shape))) if shape else value

    def slice(self, value: Value, axis: int, start: Length, stop: Length, step: int = 1) -> Value:
        bounds = [self.sketch.shape(self.length(bound)) for bound in (start, stop)]
        return value.op("Slice", *bounds, (axis,), *([(step,)] if step != 1 else []))

    def arange(self, length: Length) -> Value:
        """Return the integers from 0 to ``length - 1``."""
        return self.sketch.arange(self.lengths_tensor([length]))
