"""Turn ``SplitToSequence`` and the ``SequenceAt`` nodes that read it into one ``Split``. TensorRT has no sequences."""

import numpy as np
import onnx_graphsurgeon as gs


def split_sequences(graph: gs.Graph) -> int:
    splits = [node for node in graph.nodes if node.op == "SplitToSequence"]
    for node in splits:
        readers = sorted(node.outputs[0].outputs, key=lambda reader: int(reader.inputs[1].values))
        if [int(reader.inputs[1].values) for reader in readers] != list(range(len(readers))):
            raise ValueError(f"{node.name}: each piece of the sequence must be read exactly once")
        sizes = np.broadcast_to(node.inputs[1].values, len(readers)).astype(np.int64)
        pieces = [reader.outputs.pop() for reader in readers]
        node.op = "Split"
        node.attrs = {"axis": node.attrs.get("axis", 0)}
        node.inputs[1] = gs.Constant(f"{node.name}_sizes", sizes)
        node.outputs = pieces
    return len(splits)
