"""Operators that work element by element, and reductions.

As in torch, floats are computed in fp32 and then rounded. The pass ``narrow_glue`` takes most such casts out again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value
from engine_builder.weights.dtypes import FLOAT_TYPES

_UNARY = {
    "abs": "Abs",
    "atan": "Atan",
    "ceil": "Ceil",
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "log": "Log",
    "neg": "Neg",
    "reciprocal": "Reciprocal",
    "relu": "Relu",
    "round": "Round",
    "sigmoid": "Sigmoid",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
}
_COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
_LOGICAL = {"and": "And", "or": "Or", "xor": "Xor"}
ELEMENTWISE = (*_UNARY, "add", "sub", "mul", "div", "silu", "gelu", "pow", "clamp")
"""The operators that commonly lie between two linear layers, and work in the same way on tensors of any shape."""
_REDUCTIONS = {"mean": "ReduceMean", "sum": "ReduceSum", "amax": "ReduceMax", "amin": "ReduceMin"}


def _unary(op_type: str, writer: Writer, result: Result, operand: Operand, *options: Any) -> Value:
    if options:
        raise NotImplementedError("with options")
    return operand.value.to(result.math_type).op(op_type)


def _binary(op_type: str, writer: Writer, result: Result, left: Any, right: Any) -> Value:
    dtype = "int32" if result.dtype == "bool" else result.math_type  # Masks are often multiplied together.
    return writer.value(left, dtype).op(op_type, writer.value(right, dtype))


def _add_or_subtract(op_type: str, writer: Writer, result: Result, left: Any, right: Any, alpha: Any = 1) -> Value:
    if alpha != 1:
        right = Operand(_binary("Mul", writer, result, right, alpha), result.shape)
    return _binary(op_type, writer, result, left, right)


def _divide(writer: Writer, result: Result, left: Any, right: Any, rounding_mode: str | None = None) -> Value:
    quotient = _binary("Div", writer, result, left, right)
    if rounding_mode is None:
        return quotient
    if result.dtype in FLOAT_TYPES:
        return quotient.op("Floor") if rounding_mode == "floor" else quotient.to("int64")
    if rounding_mode == "trunc":
        return quotient
    # ONNX rounds a quotient of integers towards zero, which is one too high if it is negative and inexact.
    divisor = writer.value(right, result.dtype)
    remainder = writer.value(left, result.dtype).op("Sub", quotient.op("Mul", divisor))
    is_too_high = _test("Less", remainder.op("Mul", divisor), writer.value(0, result.dtype))
    return quotient.op("Sub", is_too_high.to(result.dtype))


def _remainder(rounding_mode: str, writer: Writer, result: Result, left: Any, right: Any) -> Value:
    quotient = _divide(writer, result, left, right, rounding_mode).to(result.math_type)
    multiple = quotient.op("Mul", writer.value(right, result.math_type))
    return writer.value(left, result.math_type).op("Sub", multiple)


def _power(writer: Writer, result: Result, base: Any, exponent: Any) -> Value:
    value = writer.value(base, "fp32")
    return value * value if exponent == 2 else value.op("Pow", writer.value(exponent, "fp32"))


def _add_product(writer: Writer, result: Result, addend: Operand, left: Operand, right: Operand, factor: Any) -> Value:
    product = Operand(_binary("Mul", writer, result, left, right), result.shape)
    return _add_or_subtract("Add", writer, result, addend, product, factor)


def _clamp(writer: Writer, result: Result, operand: Operand, lowest: Any = None, highest: Any = None) -> Value:
    value = operand.value.to(result.math_type)
    for op_type, bound in (("Max", lowest), ("Min", highest)):
        if bound is not None:
            value = value.op(op_type, writer.value(bound, result.math_type))
    return value


def _elu(writer: Writer, result: Result, operand: Operand, alpha: float, scale: float, input_scale: float) -> Value:
    if input_scale != 1:
        raise NotImplementedError("with a scale on its input")
    return operand.value.to("fp32").op("Elu", alpha=float(alpha)) * float(scale)


def _test(op_type: str, *values: Value) -> Value:
    return values[0].sketch.op(op_type, *values, dtype="bool")


def _compare(op_type: str, writer: Writer, result: Result, left: Operand, right: Any) -> Value:
    right_is_float = right.value.dtype in FLOAT_TYPES if isinstance(right, Operand) else isinstance(right, float)
    dtype = "fp32" if right_is_float or left.value.dtype in FLOAT_TYPES else "int64"
    if left.value.dtype in FLOAT_TYPES and not isinstance(right, Operand):  # torch first rounds the number.
        right = Operand(writer.value(right, left.value.dtype), ())
    return _test(op_type, writer.value(left, dtype), writer.value(right, dtype))


def _logical(op_type: str, writer: Writer, result: Result, *operands: Any) -> Value:
    if result.dtype != "bool":
        raise NotImplementedError("on integers")
    return _test(op_type, *(writer.value(operand, "bool") for operand in operands))


def where(writer: Writer, result: Result, condition: Operand, chosen: Any, other: Any) -> Value:
    dtype = "int32" if result.dtype == "bool" else result.math_type
    branches = [writer.value(branch, dtype) for branch in (chosen, other)]
    return writer.sketch.op("Where", condition.value.to("bool"), *branches, dtype=dtype)


def _reduce(
    op_type: str, writer: Writer, result: Result, operand: Operand, axes: Any = None, keepdim: bool = False, *_: Any
) -> Value:
    if not isinstance(axes, Sequence):  # This is one axis, or else the whole tensor, with or without a type.
        axes = [axes] if isinstance(axes, int) else []
    axes = tuple(axis % operand.rank for axis in axes) or tuple(range(operand.rank))
    dtype = "fp32" if result.dtype == "bool" else result.math_type
    value = operand.value.to("bool") if result.dtype == "bool" else operand.value
    return value.to(dtype).op(op_type, axes, keepdims=int(keepdim))


def _variance(writer: Writer, result: Result, operand: Operand, *arguments: Any) -> Value:
    """Translate ``var``. Its overloads give the correction as a number or as a flag, and both count the same."""
    given: Any = arguments if len(arguments) == 3 else (None, *arguments, False)
    axes, correction, keepdim = given
    deviation = operand.value.to("fp32").op("Sub", _reduce("ReduceMean", writer, result, operand, axes, True))
    squares = _reduce("ReduceSum", writer, result, Operand(deviation * deviation, operand.shape), axes, keepdim)
    count = math.prod(operand.shape[axis] for axis in axes or range(operand.rank))
    return squares.op("Div", writer.value(count - (1 if correction is None else int(correction)), "fp32"))


def _vector_norm(writer: Writer, result: Result, operand: Operand, order: float, *arguments: Any) -> Value:
    if order != 2:
        raise NotImplementedError(f"of order {order}")
    squares = Operand(operand.value * operand.value, operand.shape)
    return _reduce("ReduceSum", writer, result, squares, *arguments).op("Sqrt")


def _softmax(op_type: str, writer: Writer, result: Result, operand: Operand, axis: int, *_: Any) -> Value:
    return operand.value.to("fp32").op(op_type, axis=axis)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_unary, op_type) for name, op_type in _UNARY.items()},
    **{name: functools.partial(_compare, op_type) for name, op_type in _COMPARISONS.items()},
    **{name: functools.partial(_reduce, op_type) for name, op_type in _REDUCTIONS.items()},
    **{
        spelling.format(name): functools.partial(_logical, op_type)
        for name, op_type in _LOGICAL.items()
        for spelling in ("logical_{}", "bitwise_{}", "__{}__")
    },
    "logical_not": functools.partial(_logical, "Not"),
    "bitwise_not": functools.partial(_logical, "Not"),
    "ne": lambda *arguments: _compare("Equal", *arguments).op("Not"),
    "isnan": lambda writer, result, operand: _test("IsNaN", operand.value.to("fp32")),
    "isinf": lambda writer, result, operand: _test("IsInf", operand.value.to("fp32")),
    "add": functools.partial(_add_or_subtract, "Add"),
    "sub": functools.partial(_add_or_subtract, "Sub"),
    "rsub": lambda writer, result, left, right, alpha: _add_or_subtract("Sub", writer, result, right, left, alpha),
    "mul": functools.partial(_binary, "Mul"),
    "maximum": functools.partial(_binary, "Max"),
    "minimum": functools.partial(_binary, "Min"),
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "remainder": functools.partial(_remainder, "floor"),
    "fmod": functools.partial(_remainder, "trunc"),
    "elu": _elu,
    "pow": _power,
    "addcmul": _add_product,
    "clamp": _clamp,
    "clip": _clamp,
    "hardtanh": _clamp,
    "where": where,
    "masked_fill": lambda writer, result, operand, mask, filler: where(writer, result, mask, filler, operand),
    "rsqrt": lambda writer, result, operand: operand.value.to("fp32").op("Sqrt").op("Reciprocal"),
    "log1p": lambda writer, result, operand: (operand.value.to("fp32") + 1.0).op("Log"),
    "expm1": lambda writer, result, operand: operand.value.to("fp32").op("Exp") + -1.0,
    "silu": lambda writer, result, operand: operand.value.silu(),
    "gelu": lambda writer, result, operand, approximate: operand.value.to("fp32").op("Gelu", approximate=approximate),
    "leaky_relu": lambda writer, result, operand, slope: operand.value.to("fp32").op("LeakyRelu", alpha=float(slope)),
    "softmax": functools.partial(_softmax, "Softmax"),
    "_softmax": functools.partial(_softmax, "Softmax"),
    "_log_softmax": functools.partial(_softmax, "LogSoftmax"),
    "any": functools.partial(_reduce, "ReduceMax"),
    "all": functools.partial(_reduce, "ReduceMin"),
    "var": _variance,
    "linalg_vector_norm": _vector_norm,
    "cumsum": lambda writer, result, operand, axis, dtype: operand.value.to(result.math_type).op("CumSum", axis),
}
