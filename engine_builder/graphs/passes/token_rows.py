"""Hold tokens as the rows of one matrix, ordered by token and then by image.

The fused attention kernel takes batch and heads as one axis. In this order they lie side by side, so it reads Q, K
and V where they were written. With two axes, TensorRT also folds each bias and residual into its matrix product.
"""

import math
from typing import Any, NamedTuple

import onnx_graphsurgeon as gs

from engine_builder.graphs.passes.edits import add, lengths_of, only_consumer, producer, weight_shape

TO_TOKENS = [0, 2, 3, 1]
TO_IMAGE = [0, 3, 1, 2]
SWAP_HEADS = [0, 2, 1, 3]
_PERMUTATION_INTO_ROWS = {tuple(TO_TOKENS): [2, 3, 0, 1], tuple(SWAP_HEADS): [2, 0, 1, 3]}
"""For each transpose that is followed by a reshape to tokens, this is the one that leads to rows instead."""


class _Exit(NamedTuple):
    """How to get from rows to the result of a reshape of tokens and the transpose after it."""

    axis_order: list[int]
    """The order in which the reshape's axes lie in the rows."""
    permutation: list[int]


_EXITS = {
    tuple(TO_IMAGE): _Exit(axis_order=[1, 2, 0, 3], permutation=[2, 3, 0, 1]),
    tuple(SWAP_HEADS): _Exit(axis_order=[1, 0, 2, 3], permutation=[1, 2, 0, 3]),
}


class _Rows(NamedTuple):
    tensor: Any
    width: int


def tokens_as_rows(graph: gs.Graph, copy_prompt_per_width: bool) -> None:
    """Make each linear layer work on rows, along with every operator that works on one token at a time.

    Each tensor of the old graph keeps its value, as it is converted back from its rows. The conversions that nothing
    reads are then dropped.
    """
    rewriter = _Rewriter(graph, copy_prompt_per_width)
    for node in list(graph.nodes):
        if not node.outputs:
            continue
        if node.op == "MatMul":
            rewriter.rewrite_linear(node)
        elif node.op == "Transpose":
            rewriter.rewrite_exit(node)
        else:
            rewriter.rewrite_tokenwise(node)
    graph.cleanup().toposort()


def _token_inputs(node: gs.Node) -> list[gs.Tensor]:
    """Return the inputs that hold tokens, if the node works on one token at a time. Otherwise return none."""
    if node.op in ("Add", "Mul"):
        return [tensor for tensor in node.inputs if not isinstance(tensor, gs.Constant) or tensor.shape]
    works_on_channels = node.op in ("Split", "LayerNormalization") and node.attrs.get("axis") == -1
    if works_on_channels or node.op in ("Gelu", "Sigmoid"):
        return [node.inputs[0]]
    return []


class _Rewriter:
    def __init__(self, graph: gs.Graph, copy_prompt_per_width: bool) -> None:
        self._graph = graph
        self._copy_prompt_per_width = copy_prompt_per_width
        self._batch = add(graph, "Shape", graph.inputs[0], end=1)
        self._rows: dict[str, _Rows] = {}
        """The rows that hold each tensor of tokens, by that tensor's name."""
        self._prompt_copies: dict[str, dict[int, gs.Tensor]] = {}

    def rewrite_linear(self, matmul: gs.Node) -> None:
        """Replace a product with a weight, and the addition of its bias, with one ``Gemm`` on rows."""
        transpose = producer(matmul.inputs[1], "Transpose", perm=[1, 0])
        shape = weight_shape(transpose.inputs[0]) if transpose else ()
        if len(shape) != 2:
            return
        out_features, in_features = shape
        tokens = matmul.inputs[0]
        (result,) = matmul.outputs
        weights = [transpose.inputs[0]]
        add_bias = only_consumer(result, "Add")
        if add_bias and weight_shape(add_bias.inputs[1]) == (out_features,):
            weights.append(add_bias.inputs[1])
            (result,) = add_bias.outputs
        is_prompt = not tokens.inputs  # No other tokens are an input of the graph.
        if is_prompt and self._copy_prompt_per_width:
            rows = self._prompt_rows(tokens, out_features, in_features)
        else:
            rows = self._rows_of(tokens, in_features)
        self._define(result, _Rows(add(self._graph, "Gemm", rows, *weights, transB=1), out_features))

    def rewrite_tokenwise(self, node: gs.Node) -> None:
        """Move a node that works on one token at a time to rows, if all its tokens are in rows already."""
        token_inputs = _token_inputs(node)
        if not token_inputs or not all(tensor.name in self._rows for tensor in token_inputs):
            return
        if node.op != "Split":
            widths = [max(self._rows[tensor.name].width for tensor in token_inputs)] * len(node.outputs)
        elif isinstance(node.inputs[-1], gs.Constant):
            widths = node.inputs[1].values.tolist()
        else:
            return
        results = list(node.outputs)
        node.inputs = [
            self._rows[tensor.name].tensor if tensor.name in self._rows else tensor for tensor in node.inputs
        ]
        node.outputs = [gs.Variable(f"{result.name}_rows") for result in results]
        for result, rows, width in zip(results, list(node.outputs), widths, strict=True):
            self._define(result, _Rows(rows, width))

    def rewrite_exit(self, transpose: gs.Node) -> None:
        """Make a transpose into an image, or into attention heads, read straight from the rows."""
        reshape = producer(transpose.inputs[0], "Reshape")
        way_out = _EXITS.get(tuple(transpose.attrs.get("perm", ())))
        if reshape is None or way_out is None or reshape.inputs[0].name not in self._rows:
            return
        lengths = lengths_of(reshape)
        if len(lengths) == 4:
            shape = add(self._graph, "Concat", *(lengths[axis] for axis in way_out.axis_order), axis=0)
            transpose.inputs[0] = add(self._graph, "Reshape", self._rows[reshape.inputs[0].name].tensor, shape)
            transpose.attrs["perm"] = way_out.permutation

    def _rows_of(self, tokens: gs.Tensor, width: int) -> gs.Tensor:
        if tokens.name not in self._rows:
            self._rows[tokens.name] = _Rows(self._convert_to_rows(tokens, width), width)
        return self._rows[tokens.name].tensor

    def _convert_to_rows(self, tokens: gs.Tensor, width: int) -> gs.Tensor:
        """Convert as early as possible: before a layer norm, or in the same transpose that made the tokens."""
        graph = self._graph
        if norm := producer(tokens, "LayerNormalization", axis=-1):
            return add(graph, norm.op, self._rows_of(norm.inputs[0], width), *norm.inputs[1:], **norm.attrs)
        source, permutation = tokens, [1, 0, 2]
        reshape = producer(tokens, "Reshape")
        if reshape and len(lengths_of(reshape)) == 3 and (transpose := producer(reshape.inputs[0], "Transpose")):
            original = tuple(transpose.attrs.get("perm", ()))
            if original in _PERMUTATION_INTO_ROWS:
                source, permutation = transpose.inputs[0], _PERMUTATION_INTO_ROWS[original]
        return add(graph, "Reshape", add(graph, "Transpose", source, perm=permutation), [-1, width])

    def _prompt_rows(self, prompt: gs.Tensor, out_features: int, width: int) -> gs.Tensor:
        """Return the prompt as rows, with a separate copy for the layers of each width.

        TensorRT joins all baked layers that read one tensor. If their widths differ, it then copies each K and V out.
        Each copy is made by way of another shape, so that TensorRT does not see that they are equal.
        """
        copies = self._prompt_copies.setdefault(prompt.name, {})
        if out_features not in copies:
            groups = math.gcd(width, 2 ** (len(copies) + 1))
            grouped = add(self._graph, "Reshape", prompt, [0, 0, groups, width // groups])
            transposed = add(self._graph, "Transpose", grouped, perm=[1, 0, 2, 3])
            copies[out_features] = add(self._graph, "Reshape", transposed, [-1, width])
        return copies[out_features]

    def _define(self, tokens: gs.Tensor, rows: _Rows) -> None:
        """Record the rows that hold these tokens, and compute the tokens from them for any node that needs those."""
        self._rows[tokens.name] = rows
        shape = add(self._graph, "Concat", [-1], self._batch, [rows.width], axis=0)
        add(self._graph, "Transpose", add(self._graph, "Reshape", rows.tensor, shape), perm=[1, 0, 2], into=tokens)
