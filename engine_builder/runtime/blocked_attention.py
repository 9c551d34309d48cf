"""Attention for the CPU in memory that grows with the image, and not with its square.

ONNX Runtime's ``Attention`` holds every score at once, which is 17 GB for SD 1.5 at 1024 px. Its ``MultiHeadAttention``
computes the same in blocks, for fp32 with no mask.
"""

import onnx.parser

_FUNCTION = """
<domain: "trt_build", opset_import: ["": 23, "com.microsoft": 1]>
BlockedAttention <scale> (q, k, v) => (out) {
    fold = Constant <value_ints = [-1]> ()
    %s
    folded = com.microsoft.MultiHeadAttention <num_heads = 1, scale: float = @scale> (q3, k3, v3)
    shape = Shape (q)
    wide = Reshape (folded, shape)
    out = CastLike (wide, q)
}
"""
_HEADS_AS_ROWS = """
    {0}_tail = Shape <start = 2> ({0})
    {0}_shape = Concat <axis = 0> (fold, {0}_tail)
    {0}_wide = Cast <to = 1> ({0})
    {0}3 = Reshape ({0}_wide, {0}_shape)
"""


def attend_in_blocks(model: onnx.ModelProto) -> onnx.ModelProto:
    for node in model.graph.node:
        settings = {attribute.name: attribute for attribute in node.attribute if attribute.i or attribute.f}
        if node.op_type == "Attention" and len(list(filter(None, node.input))) == 3 and settings.keys() <= {"scale"}:
            scale = settings["scale"].f if settings else 0.0  # zero is that operator's word for the usual scale
            del node.attribute[:], node.input[3:], node.output[1:]
            node.attribute.append(onnx.helper.make_attribute("scale", scale))
            node.op_type = "BlockedAttention"
            node.domain = "trt_build"
    model.functions.append(onnx.parser.parse_function(_FUNCTION % "".join(map(_HEADS_AS_ROWS.format, "qkv"))))
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in ("trt_build", "com.microsoft"))
    return model
