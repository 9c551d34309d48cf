"""Remove nodes that no output needs."""

import onnx_graphsurgeon as gs


def drop_dead_nodes(graph: gs.Graph) -> int:
    before = len(graph.nodes)
    graph.cleanup().toposort()
    return before - len(graph.nodes)
