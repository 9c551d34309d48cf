"""Write a sketch as ONNX, with each weight as a named input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from engine_builder.models.networks.shapes import Tensor
from engine_builder.models.networks.sketch import Constant, Sketch, SketchedNetwork, Value

_OPSET = 23
_IR_VERSION = 11
ONNX_TYPES = {
    "fp16": TensorProto.FLOAT16,
    "bf16": TensorProto.BFLOAT16,
    "fp32": TensorProto.FLOAT,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "bool": TensorProto.BOOL,
}


def draw(network: SketchedNetwork, precision: str, out: Path) -> None:
    """Sketch the network, and save its graph at ``out``."""
    inputs = network.inputs(precision)
    sketch = Sketch(inputs, precision)
    results = [value.to(precision) for value in network.draw(sketch)]
    outputs = dict(zip(network.outputs(precision), results, strict=True))
    weights = [Tensor(name, precision, shape) for name, shape in sketch.weights.items()]
    onnx.save(sketch_to_onnx(sketch, type(network).__name__, [*inputs, *weights], outputs), out)


def sketch_to_onnx(
    sketch: Sketch, graph_name: str, inputs: Sequence[Tensor], outputs: Mapping[Tensor, Value]
) -> onnx.ModelProto:
    """Return the sketch's steps as a graph with these inputs. Each output must be the result of a step of its own."""
    output_names = {value.name: tensor.name for tensor, value in outputs.items()}
    constant_names: dict[Constant, str] = {}

    def onnx_name(operand: str | Constant) -> str:
        if isinstance(operand, str):
            return output_names.get(operand, operand)
        return constant_names.setdefault(operand, f"constant_{len(constant_names)}")

    nodes = []
    for step, name in sketch.steps.items():
        attrs: dict[str, Any] = {key: ONNX_TYPES[value] if key == "to" else value for key, value in step.attrs}
        input_names = [onnx_name(operand) for operand in step.inputs]
        nodes.append(helper.make_node(step.op_type, input_names, [onnx_name(name)], name, **attrs))
    graph = helper.make_graph(
        nodes,
        name=graph_name,
        inputs=[_value_info(tensor) for tensor in inputs],
        outputs=[_value_info(tensor) for tensor in outputs],
        initializer=[_initializer(constant, name) for constant, name in constant_names.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)


def _value_info(tensor: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, ONNX_TYPES[tensor.dtype], tensor.dims)


def _initializer(constant: Constant, name: str) -> TensorProto:
    dtype = np.float32 if constant.dtype == "fp32" else np.int64
    return onnx.numpy_helper.from_array(np.array(constant.values, dtype), name)
