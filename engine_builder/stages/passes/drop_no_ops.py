"""Bypass nodes that return their input: identities, casts to the same type, and division by one."""

import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import dtype_to_onnx

from engine_builder.stages.passes.rewire import feeds_output, replace_uses


def drop_no_ops(graph: gs.Graph) -> int:
    idle = [node for node in graph.nodes if _is_no_op(node) and not feeds_output(graph, node)]
    for node in idle:
        replace_uses(node.outputs[0], node.inputs[0])
    return len(idle)


def _is_no_op(node: gs.Node) -> bool:
    if node.op == "Cast":
        source = node.inputs[0].dtype
        return source is not None and dtype_to_onnx(source) == node.attrs["to"]
    if node.op == "Div":
        divisor = node.inputs[1]
        return isinstance(divisor, gs.Constant) and len(divisor.shape) == 0 and bool(divisor.values == 1)
    return bool(node.op == "Identity")
