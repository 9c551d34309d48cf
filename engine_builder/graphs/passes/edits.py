"""The small edits that passes are made of."""

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs


def replace_uses(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every node that reads the old tensor read the new one."""
    for node in list(old.outputs):
        for index, tensor in enumerate(node.inputs):
            if tensor is old:
                node.inputs[index] = new


def feeds_output(graph: gs.Graph, node: gs.Node) -> bool:
    return any(tensor is output for tensor in node.outputs for output in graph.outputs)


def add(graph: gs.Graph, op: str, *inputs: gs.Tensor | list[int], into: gs.Tensor | None = None, **attrs: Any) -> Any:
    """Add a node and return its result. With ``into``, the node takes over that tensor from the one that made it.

    An input that is a list becomes a constant of integers.
    """
    graph.name_idx += 1
    name = f"{op}_{graph.name_idx}_of_{len(graph.nodes)}"
    tensors = [
        gs.Constant(f"{name}_{index}", np.array(operand, np.int64)) if isinstance(operand, list) else operand
        for index, operand in enumerate(inputs)
    ]
    result = gs.Variable(f"{name}_out") if into is None else into
    result.inputs.clear()
    graph.nodes.append(gs.Node(op, name, attrs, tensors, [result]))
    return result


def producer(tensor: gs.Tensor, op: str, **attrs: Any) -> Any:
    """Return the node that makes the tensor, or None unless it has this operator and these attributes."""
    return next((node for node in tensor.inputs if _matches(node, op, attrs)), None)


def only_consumer(tensor: gs.Tensor, op: str, **attrs: Any) -> Any:
    """Return the tensor's only reader, or None unless it has this operator and these attributes."""
    return tensor.outputs[0] if len(tensor.outputs) == 1 and _matches(tensor.outputs[0], op, attrs) else None


def _matches(node: gs.Node, op: str, attrs: dict[str, Any]) -> bool:
    return node.op == op and all(node.attrs.get(name) == value for name, value in attrs.items())


def weight_shape(tensor: gs.Tensor) -> tuple[int, ...]:
    """Return the shape of a weight or of a view of one. For any other tensor, return an empty tuple."""
    reshape = producer(tensor, "Reshape")
    if reshape and isinstance(reshape.inputs[1], gs.Constant) and weight_shape(reshape.inputs[0]):
        return tuple(reshape.inputs[1].values.tolist())
    # Weights are the graph's inputs that have dotted names.
    is_weight = isinstance(tensor, gs.Variable) and not tensor.inputs and "." in tensor.name
    return tuple(tensor.shape) if is_weight else ()


def lengths_of(reshape: gs.Node) -> list[gs.Tensor]:
    """Return the pieces that a Reshape's dynamic target is joined from, which the exporter writes one for each axis."""
    concat = producer(reshape.inputs[1], "Concat")
    return list(concat.inputs) if concat else []
