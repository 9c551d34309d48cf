"""Cast a Concat's inputs to its result's type. torch joins SDXL's fp16 and fp32 embeddings, and ONNX cannot."""

import onnx_graphsurgeon as gs
from onnx_graphsurgeon.exporters.onnx_exporter import dtype_to_onnx


def promote_concats(graph: gs.Graph) -> int:
    casts = 0
    for node in [node for node in graph.nodes if node.op == "Concat" and node.outputs[0].dtype is not None]:
        wanted = dtype_to_onnx(node.outputs[0].dtype)
        for index, tensor in enumerate(node.inputs):
            if tensor.dtype is not None and dtype_to_onnx(tensor.dtype) != wanted:
                (node.inputs[index],) = graph.layer(
                    op="Cast", inputs=[tensor], outputs=["promoted"], attrs={"to": wanted}
                )
                casts += 1
    return casts
