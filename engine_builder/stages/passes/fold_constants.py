"""Compute what depends on no input. Weights are inputs, so they are never folded or renamed."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs


def fold_constants(graph: gs.Graph) -> int:
    before = len(graph.nodes)
    for node in graph.nodes:
        if node.op == "Constant" and node.attrs.keys() & {"value_float", "value_floats"}:
            (values,) = node.attrs.values()  # graphsurgeon would read these as float64
            node.attrs = {"value": gs.Constant(node.outputs[0].name, np.array(values, np.float32))}
    graph.fold_constants(fold_shapes=False, error_ok=False, should_exclude_node=_makes_bf16).cleanup()
    return before - len(graph.nodes)


def _makes_bf16(node: gs.Node) -> bool:
    """ONNX Runtime does the folding, and cannot hand back bf16."""
    return any(tensor.dtype == onnx.TensorProto.BFLOAT16 for tensor in node.outputs)
