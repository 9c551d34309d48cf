"""Put linear layers on matrix products in FP8, INT8 or NVFP4, or on ones that sum in fp16. None needs calibration.

TensorRT keeps a product in low precision only if the scales of its Q and DQ nodes are constants. Those nodes therefore
get a constant, and the real scales multiply the result. A stored weight's scales are an input. All other scales are
worked out in the graph.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from msgspec.structs import replace
from onnx import TensorProto
from onnx_graphsurgeon.exporters.onnx_exporter import dtype_to_onnx

from engine_builder.core.errors import BuildError
from engine_builder.graphs.passes.edits import add
from engine_builder.plans.weight_inputs import (
    BLOCK_SCALES_FORM,
    INPUT_SCALE_FORM,
    SCALE_FORM,
    WeightInput,
    quantized_inputs,
)
from engine_builder.weights.arrays import numpy_type
from engine_builder.weights.dtypes import DTYPE_NAMES, QUANT_MAX
from engine_builder.weights.layer_format import (
    FP16_SUMS,
    NVFP4_BLOCK,
    NVFP4_TILE,
    OWN_TYPE,
    LayerFormat,
    rotation_size_for,
)
from engine_builder.weights.rotation import hadamard

_CONSTANT_SCALES = {"fp8": 2.0**-8, "int8": 2.0**-7}
"""These bring both factors of a product near 1, so that its sums fit in fp16."""
_DISTINCT_GAINS = 8
_FP16_LARGEST_INPUT = 8.0
"""Each token is scaled to this. Its small values then stay normal in fp16, and its sums have room for large weights."""
_NVFP4_MAX = 6 * QUANT_MAX["fp8"]
"""The largest FP4 value, times the largest scale of a block."""
_ONNX_TYPES = {
    "fp8": TensorProto.FLOAT8E4M3FN,
    "int8": TensorProto.INT8,
    "nvfp4": TensorProto.FLOAT4E2M1,
    BLOCK_SCALES_FORM: TensorProto.FLOAT8E4M3FN,
}
_FLOAT_NAMES: dict[int, str] = {
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT: "float32",
}


def quantize(graph: gs.Graph, weights: Mapping[str, tuple[WeightInput, LayerFormat]]) -> list[WeightInput]:
    """Replace each of these inputs with those that its format stores. Return the new inputs."""
    quantizer = _Quantizer(graph)
    new_inputs: list[WeightInput] = []
    for tensor in [tensor for tensor in graph.inputs if tensor.name in weights]:
        weight, layer_format = weights[tensor.name]
        inputs = quantized_inputs(replace(weight, shape=tuple(tensor.shape)), layer_format)
        quantizer.add_layers(tensor, layer_format, inputs)
        new_inputs += inputs
    quantizer.rewrite_layers()
    graph.cleanup().toposort()
    return new_inputs


class _StoredLayer(NamedTuple):
    """The graph's inputs for one layer."""

    layer_format: LayerFormat
    float_type: int
    """The type of the layer's input and result."""
    shape: tuple[int, ...]
    values: gs.Variable
    scales: dict[str | None, gs.Variable]
    """Its other inputs, by their forms."""

    @property
    def rotation_size(self) -> int:
        """The size of the groups of channels that are rotated in both factors, so that the rotations cancel."""
        is_converted = self.layer_format.converted_to == "int8"
        return rotation_size_for(self.shape[1]) if is_converted else self.layer_format.rotation_size


class _Factor(NamedTuple):
    """One factor of a product, and what the result must be multiplied by to undo the scaling of its rows."""

    values: gs.Tensor
    scales: list[gs.Tensor]


class _Quantizer:
    def __init__(self, graph: gs.Graph) -> None:
        self._graph = graph
        self._constants: dict[tuple[str, Hashable], gs.Constant] = {}
        self._siblings: dict[Hashable, list[tuple[gs.Node, _StoredLayer]]] = defaultdict(list)
        """Layers that read the same activations, as Q, K and V do, share their converted form."""

    def add_layers(self, weight: gs.Variable, layer_format: LayerFormat, inputs: list[WeightInput]) -> None:
        """Give the graph a weight's new inputs, and note the linear layers that read it."""
        layers = list(weight.outputs)
        if any(layer.op != "Gemm" or layer.attrs != {"transB": 1} for layer in layers):
            raise BuildError(
                f"{weight.name} is not that of a plain linear layer, so it cannot be in {layer_format.arithmetic}."
            )
        values, *others = inputs
        scales = {
            other.form: gs.Variable(other.name, _ONNX_TYPES.get(str(other.form), np.float32), list(other.shape))
            for other in others
        }
        self._graph.inputs.extend(scales.values())
        stored = _StoredLayer(layer_format, dtype_to_onnx(weight.dtype), tuple(weight.shape), weight, scales)
        if layer_format.quantization:
            weight.name = values.name
            weight.dtype = _ONNX_TYPES[layer_format.quantization]
        for layer in layers:
            form = (layer_format.arithmetic, stored.rotation_size, id(scales.get(INPUT_SCALE_FORM)))
            self._siblings[layer.inputs[0].name, form].append((layer, stored))

    def rewrite_layers(self) -> None:
        for siblings in self._siblings.values():
            activations, first = siblings[0][0].inputs[0], siblings[0][1]
            tokens = self._convert_activations(activations, first)
            kinds = {(len(layer.inputs), stored.layer_format.quantization) for layer, stored in siblings}
            if first.layer_format.arithmetic == FP16_SUMS and len(siblings) > 1 and len(kinds) == 1:
                self._rewrite_together(tokens, siblings)
                continue
            for index, (layer, stored) in enumerate(siblings):
                # TensorRT would copy converted weights into one. It leaves products apart if their scales differ.
                gain = 2.0 ** -(index % _DISTINCT_GAINS) if stored.layer_format.converted_to == "int8" else 1.0
                result = self._product(tokens, self._convert_weight(stored), layer.inputs[2:], stored, gain)
                add(self._graph, "Cast", result, to=stored.float_type, into=layer.outputs[0])

    def _rewrite_together(self, tokens: _Factor, siblings: list[tuple[gs.Node, _StoredLayer]]) -> None:
        """Join the weights as they are cast. TensorRT would join them too, but in a kernel of its own."""
        graph = self._graph

        def join(groups: Iterable[Sequence[gs.Tensor]], axis: int) -> list[gs.Tensor]:
            return [add(graph, "Concat", *tensors, axis=axis) for tensors in zip(*groups, strict=True)]

        layers, stored = zip(*siblings, strict=True)
        matrices = list(map(self._convert_weight, stored))
        scales = [
            [add(graph, "Expand", scale, [1, each.shape[0]]) for scale in matrix.scales]
            for matrix, each in zip(matrices, stored, strict=True)
        ]
        (values,) = join(([matrix.values] for matrix in matrices), 0)
        matrix = _Factor(values, join(scales, -1))
        result = self._product(tokens, matrix, join((layer.inputs[2:] for layer in layers), -1), stored[0])
        result = add(graph, "Cast", result, to=stored[0].float_type)
        bounds = itertools.pairwise([0, *itertools.accumulate(each.shape[0] for each in stored)])
        for layer, (start, stop) in zip(layers, bounds, strict=True):
            add(graph, "Slice", result, [start], [stop], [1], into=layer.outputs[0])

    def _product(
        self, tokens: _Factor, matrix: _Factor, biases: Sequence[gs.Tensor], stored: _StoredLayer, gain: float = 1.0
    ) -> gs.Tensor:
        """Return a layer's result, in any float type. ``gain`` scales an 8-bit product, and is undone after it."""
        graph = self._graph
        arithmetic = stored.layer_format.arithmetic
        factors = [tokens.values, matrix.values]
        scales = [*tokens.scales, *matrix.scales]
        if arithmetic in QUANT_MAX:
            factors[0] = self._dequantize(factors[0], arithmetic, stored.float_type, gain)
            factors[1] = self._dequantize(factors[1], arithmetic, stored.float_type)
            if gain != 1:
                scales[-1] = add(graph, "Div", scales[-1], self._number(gain))
        if arithmetic == OWN_TYPE and stored.float_type == TensorProto.FLOAT16:
            # TensorRT takes casts that lie directly around an fp16 product as a request to sum it in fp32.
            factors[1] = add(graph, "Transpose", factors[1], perm=[1, 0])
            product = add(graph, "Cast", add(graph, "MatMul", *map(self._to_fp32, factors)), to=stored.float_type)
            if not scales:
                return add(graph, "Add", product, *biases) if biases else product
        else:
            product = add(graph, "Gemm", *factors, transB=1)
        result = self._to_fp32(product)
        for scale in scales:
            result = add(graph, "Mul", result, scale)
        for bias in biases:
            result = add(graph, "Add", result, self._to_fp32(bias))
        return result

    def _convert_activations(self, activations: gs.Tensor, stored: _StoredLayer) -> _Factor:
        arithmetic = stored.layer_format.arithmetic
        if arithmetic == OWN_TYPE:
            return _Factor(activations, [])
        if arithmetic == "nvfp4":
            return self._to_nvfp4(activations, stored)
        if arithmetic == FP16_SUMS:
            divisor = self._scale_to_reach(_FP16_LARGEST_INPUT, activations, axes=[-1])
            return _Factor(self._divide(activations, divisor, TensorProto.FLOAT16), [divisor])
        constant_scale = _CONSTANT_SCALES[arithmetic]
        if INPUT_SCALE_FORM in stored.scales:
            divisor = add(self._graph, "Div", stored.scales[INPUT_SCALE_FORM], self._number(constant_scale))
            values = self._to_8_bits(activations, divisor, stored)
        else:
            values, divisor = self._quantize_rows(self._rotate(activations, stored), stored)
        return _Factor(values, [add(self._graph, "Div", divisor, self._number(constant_scale))])

    def _convert_weight(self, stored: _StoredLayer) -> _Factor:
        graph = self._graph
        quantization, converted_to = stored.layer_format.quantization, stored.layer_format.converted_to
        scales = [stored.scales[SCALE_FORM]] if quantization else []
        if not converted_to:
            return _Factor(self._nvfp4_matrix(stored) if quantization == "nvfp4" else stored.values, scales)
        float_type = TensorProto.FLOAT16 if converted_to == FP16_SUMS else stored.float_type
        gain = 1.0
        if quantization and converted_to == "int8":
            matrix = self._dequantize(stored.values, quantization, float_type)
            gain /= _CONSTANT_SCALES[quantization]
        elif quantization:  # Only a file with no scales comes here, and its values are small already.
            matrix = self._dequantize(stored.values, quantization, float_type, 1 / _CONSTANT_SCALES[quantization])
        else:
            matrix = add(graph, "Cast", stored.values, to=float_type)
        if converted_to == "int8":
            if quantization:  # TensorRT would run a kernel to reshape this input.
                stored.values.shape = [math.prod(stored.shape) // stored.rotation_size, stored.rotation_size]
            matrix, divisor = self._quantize_rows(self._rotate(matrix, stored), stored)
            scales.append(add(graph, "Reshape", divisor, [1, -1]))
            gain *= _CONSTANT_SCALES["int8"]  # The activations' scale undoes this, as it must for a stored weight.
        if gain != 1:
            scales[0] = add(graph, "Mul", scales[0], self._number(gain))
        return _Factor(matrix, scales)

    def _rotate(self, rows: gs.Tensor, stored: _StoredLayer) -> gs.Tensor:
        size = stored.rotation_size
        if not size:
            return rows
        rotation = self._constant("rotation", size, hadamard(size).astype(numpy_type(_FLOAT_NAMES[stored.float_type])))
        rotated = add(self._graph, "MatMul", add(self._graph, "Reshape", rows, [-1, size]), rotation)
        return add(self._graph, "Reshape", rotated, [-1, stored.shape[1]])

    def _quantize_rows(self, rows: gs.Tensor, stored: _StoredLayer) -> tuple[gs.Tensor, gs.Tensor]:
        """Scale each row to fill the 8-bit range. Return the values, and what each row has been divided by."""
        arithmetic = stored.layer_format.arithmetic
        divisor = self._scale_to_reach(QUANT_MAX[arithmetic] * _CONSTANT_SCALES[arithmetic], rows, axes=[-1])
        return self._to_8_bits(rows, divisor, stored), divisor

    def _to_8_bits(self, rows: gs.Tensor, divisor: gs.Tensor, stored: _StoredLayer) -> gs.Tensor:
        scale_and_zero = self._scale_and_zero(stored.layer_format.arithmetic, stored.float_type)
        return add(self._graph, "QuantizeLinear", self._divide(rows, divisor, stored.float_type), *scale_and_zero)

    def _divide(self, rows: gs.Tensor, divisor: gs.Tensor, float_type: int) -> gs.Tensor:
        return add(self._graph, "Cast", add(self._graph, "Div", self._to_fp32(rows), divisor), to=float_type)

    def _scale_to_reach(self, limit: float, rows: gs.Tensor, axes: list[int]) -> gs.Tensor:
        """Return what the rows must be divided by, for the largest along these axes to reach the limit."""
        graph = self._graph
        largest = self._to_fp32(add(graph, "ReduceMax", add(graph, "Abs", rows), axes))
        largest = add(graph, "Max", largest, self._number(1e-20))
        return add(graph, "Mul", largest, self._number(1 / limit))

    def _dequantize(self, tensor: gs.Tensor, quantization: str, float_type: int, gain: float = 1.0) -> gs.Tensor:
        return add(self._graph, "DequantizeLinear", tensor, *self._scale_and_zero(quantization, float_type, gain))

    def _scale_and_zero(self, quantization: str, float_type: int, gain: float = 1.0) -> tuple[gs.Constant, gs.Constant]:
        scale = np.array(gain * _CONSTANT_SCALES[quantization], numpy_type(_FLOAT_NAMES[float_type]))
        zero = np.zeros((), numpy_type(DTYPE_NAMES[quantization]))
        return self._constant("step", (quantization, gain), scale), self._constant("zero", quantization, zero)

    def _to_nvfp4(self, activations: gs.Tensor, stored: _StoredLayer) -> _Factor:
        """Quantize the activations in blocks, beneath one scale for them all."""
        graph = self._graph
        divisor = stored.scales.get(INPUT_SCALE_FORM) or self._scale_to_reach(_NVFP4_MAX, activations, axes=[0, 1])
        normalized = self._divide(activations, divisor, TensorProto.BFLOAT16)
        # A stored byte has its first value in the high half, and TensorRT reads the low half first. Swapping each pair
        # of channels here gives the same product, and leaves the weight as it is.
        pairs = add(graph, "Reshape", normalized, [0, -1, 2])
        swapped = add(graph, "Reshape", add(graph, "Gather", pairs, [1, 0], axis=2), [0, stored.shape[1]])
        settings = {"axis": -1, "block_size": NVFP4_BLOCK, "scale_type": TensorProto.FLOAT8E4M3FN}
        values = add(graph, "TRT_FP4DynamicQuantize", swapped, self._number(1), **settings)
        node = values.inputs[0]
        node.domain = "trt"
        node.outputs.append(gs.Variable(f"{node.name}_scales"))
        return _Factor(self._dequantize_blocks(*node.outputs), [divisor])

    def _nvfp4_matrix(self, stored: _StoredLayer) -> gs.Tensor:
        """Return the weight. Its block scales are stored tile by tile, in an order that is undone here."""
        graph = self._graph
        rows, columns = stored.shape
        tile_counts = [rows // NVFP4_TILE[0], columns // NVFP4_TILE[1]]
        tiles = add(graph, "Reshape", stored.scales[BLOCK_SCALES_FORM], [*tile_counts, 32, 4, 4])
        in_order = add(graph, "Transpose", tiles, perm=[0, 3, 2, 1, 4])
        return self._dequantize_blocks(stored.values, add(graph, "Reshape", in_order, [rows, columns // NVFP4_BLOCK]))

    def _dequantize_blocks(self, values: gs.Tensor, block_scales: gs.Tensor) -> gs.Tensor:
        """TensorRT has FP4 products in bf16 only."""
        one = self._constant("one", None, np.ones((), numpy_type("bfloat16")))
        scales = add(self._graph, "DequantizeLinear", block_scales, one)
        return add(self._graph, "DequantizeLinear", values, scales, axis=-1, block_size=NVFP4_BLOCK)

    def _constant(self, name: str, variant: Hashable, values: np.typing.NDArray[Any]) -> gs.Constant:
        """Return the one constant that the graph has for this name, variant and type."""
        key = (name, (variant, str(values.dtype)))
        if key not in self._constants:
            count = sum(other == name for other, _ in self._constants)
            self._constants[key] = gs.Constant(f"{name}_{count}" if count else name, values)
        return self._constants[key]

    def _to_fp32(self, tensor: gs.Tensor) -> gs.Tensor:
        return add(self._graph, "Cast", tensor, to=TensorProto.FLOAT)

    def _number(self, value: float) -> gs.Constant:
        return gs.Constant(f"number_{len(self._graph.nodes)}", np.array(value, np.float32))
