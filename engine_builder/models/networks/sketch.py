"""Write a graph down step by step, with no tracing. This needs neither torch nor onnx, and takes milliseconds.

Hidden states are held as [token, row, channel], where a row is one item of the batch. In that order TensorRT's
attention reads them with no copy. Matrix products take the plan's precision. Everything between them is computed in
fp32, which TensorRT fuses into single kernels.

Nodes are numbered in the order in which they are added, so to reorder the calls is to change the graph's bytes.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from engine_builder.models.networks.layers import Shapes
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Shape, Tensor

_END_OF_AXIS = 2**31 - 1


@dataclass(frozen=True)
class Value:
    """A tensor in a sketch. Each method adds nodes to the sketch and returns their result."""

    sketch: "Sketch"
    name: str
    dtype: str
    width: int
    """The length of its last axis."""

    def __add__(self, other: Any) -> "Value":
        return self.sketch.arithmetic("Add", self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.sketch.arithmetic("Mul", self, other)

    def op(self, op_type: str, *other_inputs: Any, width: int = 0, **attrs: Any) -> "Value":
        """Apply an ONNX operator that takes this value as its first input."""
        return self.sketch.op(op_type, self, *other_inputs, width=width, **attrs)

    def to(self, dtype: str) -> "Value":
        """Cast the value, unless it has this type already."""
        if dtype == self.dtype:
            return self
        return self.sketch.op("Cast", self, dtype=dtype, to=dtype)

    def view(self, *lengths: "int | Value") -> "Value":
        """Reshape the value. A length of 0 keeps that axis as it is, and -1 takes what is left."""
        return self.op("Reshape", self.sketch.shape(*lengths), width=_static_length(lengths[-1]))

    def transpose(self, *order: int) -> "Value":
        """Put the axes in this order."""
        return self.op("Transpose", perm=order)

    def slice(self, axis: int, start: "int | Value", stop: "int | Value" = _END_OF_AXIS) -> "Value":
        """Take ``start:stop`` along one axis."""
        starts = self.sketch.shape(start)
        stops = self.sketch.shape(stop)
        width = _static_length(stop) - _static_length(start) if axis == -1 else 0
        return self.op("Slice", starts, stops, (axis,), width=width)

    def split(self, *widths: int) -> list["Value"]:
        """Split the last axis into pieces of these widths."""
        pieces = []
        start = 0
        for width in widths:
            pieces.append(self.slice(-1, start, start + width))
            start += width
        return pieces

    def length(self, axis: int) -> "Value":
        """Return the length that an axis has at run time, as a tensor of one element."""
        return self.sketch.op("Shape", self, dtype="int64", start=axis, end=axis + 1)

    def silu(self) -> "Value":
        return self * self.to("fp32").op("Sigmoid")

    def gelu(self) -> "Value":
        return self.to("fp32").op("Gelu", approximate="tanh")


def _static_length(length: int | Value) -> int:
    """Return the length if it is a plain number, and 0 if it is known only at run time."""
    return length if isinstance(length, int) else 0


class Constant(NamedTuple):
    """A number, or a tuple of numbers, that is written into the graph."""

    dtype: str
    """It is fp32 or int64. This also keeps 1 and 1.0 apart, which Python holds equal."""
    values: Any


def _constant(values: Any) -> Constant:
    first = values[0] if isinstance(values, tuple) and values else values
    return Constant("fp32" if isinstance(first, float) else "int64", values)


def _as_input(operand: Any) -> str | Constant:
    """ONNX writes an optional input that is left out as an empty name."""
    return operand.name if isinstance(operand, Value) else "" if operand is None else _constant(operand)


class Step(NamedTuple):
    """One node of the graph. Each input is the name of a value, or a constant."""

    op_type: str
    inputs: tuple[str | Constant, ...]
    attrs: tuple[tuple[str, Any], ...]


class Sketch:
    """A graph that is being written. A step that equals an earlier one is kept only once."""

    def __init__(self, tensors: Sequence[Tensor], precision: str) -> None:
        self.precision = precision
        self.steps: dict[Step, str] = {}
        """It maps each step, in order, to the name of its result."""
        self.weights: Shapes = {}
        self.inputs: dict[str, Value] = {}
        for tensor in tensors:
            last_dim = tensor.dims[-1] if tensor.dims else 1
            width = last_dim if isinstance(last_dim, int) else 0
            self.inputs[tensor.name] = Value(self, tensor.name, tensor.dtype, width)

    @property
    def batch_size(self) -> Value:
        """The length of the first input's first axis."""
        return next(iter(self.inputs.values())).length(0)

    def op(self, op_type: str, *inputs: Any, dtype: str = "", width: int = 0, **attrs: Any) -> Value:
        """Add an ONNX node. Its result has the type and width of the first ``Value`` input, unless others are given."""
        first = next(operand for operand in inputs if isinstance(operand, Value))
        step_inputs = tuple(map(_as_input, inputs))
        step = Step(op_type, step_inputs, tuple(attrs.items()))
        name = self.steps.setdefault(step, f"{op_type}_{len(self.steps)}")
        return Value(self, name, dtype or first.dtype, width or first.width)

    def constant(self, values: Any, dtype: str) -> Value:
        """Return a number, or a tuple of numbers, as a value of this type."""
        step = Step("Cast", (_constant(values),), (("to", dtype),))
        return Value(self, self.steps.setdefault(step, f"Cast_{len(self.steps)}"), dtype, 0)

    def drop_unused_steps(self, outputs: Iterable[Value]) -> None:
        """Keep only the steps that these values need. No step may be added afterwards."""
        needed: set[str | Constant] = {value.name for value in outputs}
        for step, name in reversed(self.steps.items()):
            if name in needed:
                needed.update(step.inputs)
        self.steps = {step: name for step, name in self.steps.items() if name in needed}

    def arithmetic(self, op_type: str, left: Value, right: Any) -> Value:
        """Apply a binary operator in fp32, or in int64 if it works on lengths."""
        if left.dtype == "int64":
            return self.op(op_type, left, right)
        left = left.to("fp32")
        if isinstance(right, Value):
            right = right.to("fp32")
        return self.op(op_type, left, right)

    def shape(self, *lengths: int | Value) -> Any:
        """Join lengths into a shape. It is a constant, unless some length is known only at run time."""
        if not any(isinstance(length, Value) for length in lengths):
            return lengths
        pieces = [length if isinstance(length, Value) else (length,) for length in lengths]
        return self.op("Concat", *pieces, axis=0)

    def arange(self, length: Value) -> Value:
        """Return the integers from 0 to ``length - 1``."""
        return self.op("Range", 0, length.op("Squeeze"), 1)

    def concat(self, axis: int, *values: Value) -> Value:
        """Join values along an axis, in the plan's precision."""
        width = sum(value.width for value in values) if axis == -1 else 0
        pieces = [value.to(self.precision) for value in values]
        return self.op("Concat", *pieces, axis=axis, width=width)

    def weight(self, name: str, *shape: int) -> Value:
        """Declare a weight, which becomes an input of the graph."""
        self.weights[name] = shape
        return Value(self, name, self.precision, shape[-1])

    def linear(self, states: Value, name: str, width: int, bias: bool = True, stored_shape: Shape = ()) -> Value:
        """Apply the named linear layer, which has ``width`` outputs.

        ``stored_shape`` is the shape of a weight that is a matrix only once it is flattened.
        """
        if stored_shape:
            matrix = self.weight(f"{name}.weight", *stored_shape).view(width, states.width)
        else:
            matrix = self.weight(f"{name}.weight", width, states.width)
        bias_vector = self.weight(f"{name}.bias", width) if bias else None
        return self.project(states.to(self.precision), matrix, bias_vector).view(-1, self.batch_size, width)

    def project(self, states: Value, matrix: Value, bias: Value | None) -> Value:
        """Multiply every token by a linear layer's matrix, and return one row for each.

        This is the form that TensorRT fuses best, and the one that the ``quantize`` pass rewrites.
        """
        weights = [matrix] if bias is None else [matrix, bias]
        return states.view(-1, states.width).op("Gemm", *weights, transB=1)

    def layer_norm(self, states: Value, epsilon: float = 1e-6) -> Value:
        """Apply a layer norm that has no weights to the last axis."""
        ones = (1.0,) * states.width
        return states.to("fp32").op("LayerNormalization", ones, axis=-1, epsilon=epsilon)

    def normalize_rms(self, states: Value, epsilon: float) -> Value:
        """Apply an RMS norm that has no weights to the last axis."""
        mean_square = (states * states).op("ReduceMean", (-1,))
        return states * (mean_square + epsilon).op("Sqrt").op("Reciprocal")

    def rms_norm(self, states: Value, name: str, epsilon: float = 1e-6) -> Value:
        """Apply the named RMS norm to the last axis."""
        return self.normalize_rms(states, epsilon) * self.weight(f"{name}.weight", states.width)

    def attention(self, query: Value, key: Value, value: Value, mask: Value | None = None, scale: float = 0) -> Value:
        """Apply scaled dot-product attention to tensors of the shape [token, row, head, channel].

        The result has that shape too. The caller merges its heads with ``view``, which gives it its width.
        """
        query, key, value = [heads.to(self.precision).transpose(1, 2, 0, 3) for heads in (query, key, value)]
        return self.attend(query, key, value, mask, scale or query.width**-0.5).transpose(2, 0, 1, 3)

    def attend(self, query: Value, key: Value, value: Value, mask: Value | None, scale: float) -> Value:
        """Apply attention to tensors of the shape [row, head, token, channel]. The mask is added to the scores."""
        masks = [] if mask is None else [mask.to(query.dtype)]
        return self.op("Attention", query, key, value, *masks, scale=scale)


class SketchedNetwork(Network, frozen=True):
    """A network whose graph is written by ``draw``. Its torch module is only what that graph is checked against."""

    SKETCHED = True

    def draw(self, sketch: Sketch) -> Sequence[Value]:
        """Add the network's steps to the sketch, and return its outputs in order."""
        raise NotImplementedError

    def weights(self) -> Shapes:
        return dict(_declared_weights(self))


@functools.lru_cache(32)
def _declared_weights(network: SketchedNetwork) -> Shapes:
    sketch = Sketch(network.inputs("fp32"), "fp32")
    network.draw(sketch)
    return sketch.weights
