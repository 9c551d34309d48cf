"""Give linear layers that read the same tensor one weight and a Split.

TensorRT joins such layers itself. When their weights are inputs, it would copy them together on every call.
"""

from collections import defaultdict

import numpy as np
import onnx_graphsurgeon as gs

Sources = dict[str, tuple[str, ...]]


def join_siblings(graph: gs.Graph) -> Sources:
    """Returns each new input's name, with the weights to join into it."""
    groups: dict[tuple[str, str], list[gs.Node]] = defaultdict(list)
    for node in graph.nodes:
        if _linear_weight(node) is not None:
            groups[node.op, node.inputs[0].name].append(node)
    joined: Sources = {}

    def join(tensors: list[gs.Variable]) -> gs.Variable:
        shape = [sum(tensor.shape[0] for tensor in tensors), *tensors[0].shape[1:]]
        graph.inputs.append(gs.Variable(f"{tensors[0].name}+{len(tensors) - 1}", tensors[0].dtype, shape))
        joined[graph.inputs[-1].name] = tuple(tensor.name for tensor in tensors)
        return graph.inputs[-1]

    for (op, _), nodes in groups.items():
        if len(nodes) < 2:
            continue
        first = nodes[0]
        weights = [weight for node in nodes if (weight := _linear_weight(node)) is not None]
        if op == "Gemm":
            first.inputs[1] = join(weights)
            first.inputs[2] = join([node.inputs[2] for node in nodes])
        else:
            first.i(1).inputs[0] = join(weights)
        pieces = [node.outputs.pop() for node in nodes]
        first.outputs = [gs.Variable(f"{pieces[0].name}_joined")]
        sizes = np.array([weight.shape[0] for weight in weights], np.int64)
        graph.layer(op="Split", inputs=[first.outputs[0], sizes], outputs=pieces, attrs={"axis": -1})
    replaced = {name for names in joined.values() for name in names}
    graph.cleanup().toposort()
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name not in replaced]
    return joined


def _linear_weight(node: gs.Node) -> gs.Variable | None:
    """The weight input of a linear layer, in either form that the exporter writes."""
    if node.op == "Gemm" and len(node.inputs) == 3 and node.attrs.get("transB") == 1:
        weight = node.inputs[1]
    elif node.op == "MatMul" and node.inputs[1].inputs and node.i(1).op == "Transpose":
        weight = node.i(1).inputs[0]
    else:
        return None
    return weight if isinstance(weight, gs.Variable) and not weight.inputs and len(weight.shape) == 2 else None
