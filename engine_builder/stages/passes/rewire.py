"""The edit that most passes end with."""

import onnx_graphsurgeon as gs


def replace_uses(old: gs.Tensor, new: gs.Tensor) -> None:
    for reader in list(old.outputs):
        for index, tensor in enumerate(reader.inputs):
            if tensor is old:
                reader.inputs[index] = new


def feeds_output(graph: gs.Graph, node: gs.Node) -> bool:
    return any(tensor is output for tensor in node.outputs for output in graph.outputs)
