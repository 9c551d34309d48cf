"""Keep one of each set of nodes that compute the same thing, such as the shapes that every block works out again."""

from collections.abc import Hashable

import onnx_graphsurgeon as gs

from engine_builder.stages.passes.rewire import feeds_output, replace_uses


def merge_duplicates(graph: gs.Graph) -> int:
    first: dict[Hashable, gs.Node] = {}
    merged = 0
    for node in graph.toposort().nodes:
        signature = (node.op, repr(sorted(node.attrs.items())), len(node.outputs), tuple(map(_identity, node.inputs)))
        twin = first.setdefault(signature, node)
        if twin is not node and not feeds_output(graph, node):
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                replace_uses(old, new)
            merged += 1
    return merged


def _identity(tensor: gs.Tensor) -> Hashable:
    if isinstance(tensor, gs.Constant):
        return str(tensor.dtype), tuple(tensor.shape), tensor.values.tobytes()
    return str(tensor.name)
