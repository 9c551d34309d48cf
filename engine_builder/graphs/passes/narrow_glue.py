"""Compute the steps between products in 16 bits, where a graph has them in fp32.

TensorRT writes fp32 results to memory, at twice the size, and fuses nothing into a 16-bit product across a cast. Only
the statistics of a norm stay in fp32, along with whatever leads to a step that needs its range or its digits.
"""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto
from onnx_graphsurgeon.exporters.onnx_exporter import dtype_to_onnx

from engine_builder.graphs.passes.edits import add, producer, replace_uses

_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Concat"})
"""Every input of these is data."""
_OF_ONE_TENSOR = frozenset(
    {
        "Neg",
        "Relu",
        "Sigmoid",
        "Tanh",
        "Gelu",
        "Reshape",
        "Transpose",
        "Slice",
        "Unsqueeze",
        "Expand",
        "Gather",
        "Resize",
    }
)
"""The first input of these is data, and any others are lengths or indices."""
_STATISTICS = frozenset({"ReduceMean", "ReduceSum"})
_FP16_CONSTANTS = (1e-4, 6e4)
"""A constant outside this range would lose its value in fp16."""


def narrow_glue(graph: gs.Graph, float_type: int) -> None:
    """Rewrite the graph, whose products are in this 16-bit type."""
    for node in [node for node in graph.nodes if node.op == "LayerNormalization"]:
        _spell_out_layer_norm(graph, node)
    graph.cleanup().toposort()
    types = element_types(graph)
    stays_wide = _nodes_that_need_fp32(graph, types, float_type)
    narrow: dict[str, gs.Tensor] = {}
    """For each fp32 tensor that only widens a 16-bit one, that 16-bit tensor."""
    for node in list(graph.nodes):
        source, result = node.inputs[0], node.outputs[0]
        if node.op == "Cast":
            if types.get(source.name, float_type) == float_type and node.attrs["to"] == TensorProto.FLOAT:
                narrow[result.name] = source
            elif source.name in narrow and node.attrs["to"] == float_type:
                if any(result is output for output in graph.outputs):
                    add(graph, "Identity", narrow[source.name], into=result)
                else:
                    replace_uses(result, narrow[source.name])
            continue
        data = _data_inputs(node)
        if id(node) in stays_wide or _is_square(node) or not any(tensor.name in narrow for tensor in data):
            continue
        inputs = [narrow.get(tensor.name) or add(graph, "Cast", tensor, to=float_type) for tensor in data]
        narrow[result.name] = add(graph, node.op, *inputs, *node.inputs[len(data) :], **node.attrs)
        add(graph, "Cast", narrow[result.name], to=TensorProto.FLOAT, into=result)
    graph.cleanup().toposort()


def _spell_out_layer_norm(graph: gs.Graph, node: gs.Node) -> None:
    """Replace a sketch's layer norm, which has no weights. TensorRT would keep the centred tokens in fp32."""
    states = node.inputs[0]
    centered = add(graph, "Sub", states, add(graph, "ReduceMean", states, [-1]))
    variance = add(graph, "ReduceMean", add(graph, "Mul", centered, centered), [-1])
    epsilon = gs.Constant(f"{node.name}_epsilon", np.array(node.attrs["epsilon"], np.float32))
    factor = add(graph, "Reciprocal", add(graph, "Sqrt", add(graph, "Add", variance, epsilon)))
    add(graph, "Mul", centered, factor, into=node.outputs[0])


def element_types(graph: gs.Graph) -> dict[str, int]:
    """Return the type of each tensor of a sketch, which is right for floats. Only a cast changes one of those."""
    types = {name: dtype_to_onnx(tensor.dtype) for name, tensor in graph.tensors().items() if not tensor.inputs}
    for node in graph.nodes:
        inherited = types[node.inputs[1 if node.op == "Where" else 0].name]
        for result in node.outputs:
            types[result.name] = TensorProto.INT64 if node.op == "Shape" else node.attrs.get("to", inherited)
    return types


def _data_inputs(node: gs.Node) -> list[gs.Tensor]:
    return list(node.inputs) if node.op in _ARITHMETIC else node.inputs[:1] if node.op in _OF_ONE_TENSOR else []


def _is_square(node: gs.Node) -> bool:
    return bool(node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _nodes_that_need_fp32(graph: gs.Graph, types: dict[str, int], float_type: int) -> set[int]:
    """Return the ids of the fp32 nodes whose results are not simply on their way to being rounded, or to a mean."""
    needed = {tensor.name for tensor in graph.outputs}
    nodes = set()
    for node in reversed(graph.nodes):
        rounds = node.op == "Cast" and node.attrs["to"] == float_type
        if rounds or node.op in (*_STATISTICS, "Shape"):
            continue
        overflows = float_type == TensorProto.FLOAT16 and any(map(_is_outside_fp16, _data_inputs(node)))
        if overflows or not _data_inputs(node) or node.outputs[0].name in needed:
            nodes.add(id(node))
            needed.update(tensor.name for tensor in node.inputs if types[tensor.name] == TensorProto.FLOAT)
    return nodes


def _is_outside_fp16(tensor: gs.Tensor) -> bool:
    cast = producer(tensor, "Cast")
    constant = cast.inputs[0] if cast else tensor
    if not isinstance(constant, gs.Constant):
        return False
    sizes = np.abs(constant.values[constant.values != 0])
    return bool(np.any((sizes < _FP16_CONSTANTS[0]) | (sizes > _FP16_CONSTANTS[1])))
