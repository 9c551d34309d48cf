"""Turn a traced call into the steps that compute it."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.arguments import Flattened
from engine_builder.graphs.capture.graph import write_piece
from engine_builder.graphs.capture.lengths import Lengths, SymbolicShape, VaryingLengthError
from engine_builder.graphs.capture.operators import RESHAPING, operator_name
from engine_builder.graphs.capture.partition import Stage, holds_tensors, is_view, partition, tensor_inputs
from engine_builder.graphs.capture.shape_rules import Buffer
from engine_builder.graphs.capture.steps import Attention, Call, Linear, Register, Step
from engine_builder.graphs.capture.tracing import Trace, is_attention_call
from engine_builder.graphs.capture.translation import UntranslatedError, number_of


class Program(NamedTuple):
    steps: list[Step]
    results: list[int]
    """The registers of the traced call's outputs."""
    result_shapes: list[SymbolicShape]
    register_count: int
    lengths: Lengths
    buffers: list[list[Buffer]]
    """The tensors that each piece works with."""
    linears: dict[str, Linear]
    weights_read: frozenset[str]


def write_program(
    traced: Trace, leaf_ranks: Sequence[int], input_names: Sequence[str | None], check_cancel: Callable[[], None]
) -> Program:
    """``input_names`` has a name for each of the first registers, and None for a weight that a layer does not have."""
    graph, input_nodes, results, literals = traced.graph, traced.inputs, traced.results, traced.literals
    named = [(index, name) for index, name in enumerate(input_names) if name]
    names = {node: name for node, (_, name) in zip(input_nodes, named, strict=True)}
    registers = {node: index for node, (index, _) in zip(input_nodes, named, strict=True)}
    computed = [node for node in graph.nodes if node.op == "call_function"]
    registers |= {node: index for index, node in enumerate(computed, len(input_names))}
    leaves = {names[node]: node.meta["val"] for node in input_nodes[: len(leaf_ranks)]}
    lengths = Lengths(
        leaves, leaf_ranks, [cut.rows for cut in traced.cuts], traced.is_convolutional, traced.idle_conditions
    )
    write_call = functools.partial(_write_call, traced, lengths, literals, registers)
    returned = set(results) - traced.frame_caches

    def channels_last(node: Node) -> bool:
        """Convolutions want that layout, so frame caches and whatever passes between pieces stay in it."""
        is_weight = node in names and node not in input_nodes[: len(leaf_ranks)]
        value = node.meta["val"]
        needs_no_padding = value.ndim == 5 and value.dtype.itemsize == 2 and lengths.of(value.shape[1]) % 8 == 0
        return traced.is_convolutional and needs_no_padding and not is_weight and node not in returned

    untranslated: set[Node] = set()
    while True:
        stages = partition(traced, untranslated)
        steps: list[Step] = []
        try:
            for stage in stages:
                check_cancel()
                if stage.is_piece:
                    steps.append(write_piece(stage, lengths, names, literals, registers, channels_last))
                else:
                    steps += map(write_call, stage.nodes)
            break
        except VaryingLengthError as error:
            lengths.fix(error.axes)
        except UntranslatedError as error:
            untranslated.add(error.node)
    pieces = [stage for stage in stages if stage.is_piece]
    if not pieces:
        raise CaptureError("it has no matrix product that a plan could compute")
    weights = {node: name for node, name in names.items() if "." in name}
    nodes = [node for stage in stages for node in stage.nodes]
    return Program(
        steps=steps,
        results=[registers[node] for node in results],
        result_shapes=[lengths.shape_of(node.meta["val"]) for node in results],
        register_count=len(input_names) + len(computed),
        lengths=lengths,
        buffers=[list(_buffers(piece, lengths)) for piece in pieces],
        linears=_linears(stages, weights, lengths),
        weights_read=frozenset(
            weights[source] for node in nodes for source in node.all_input_nodes if source in weights
        ),
    )


def _write_call(
    traced: Trace, lengths: Lengths, literals: dict[Node, torch.Tensor], registers: dict[Node, int], node: Node
) -> Call:
    def as_leaf(argument: Any) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument in literals:
            return literals[argument]
        return Register(registers[argument]) if holds_tensors(argument) else number_of(argument, lengths)

    if is_attention_call(node):
        tensors, numbers, _, position = node.args
        cut = traced.cuts[position]  # type: ignore[index]
        value = node.meta["val"]
        shape, keys = lengths.shape_of(value), lengths.of(cut.keys)
        attention = Attention(cut.function, position, value.dtype, shape, keys)  # type: ignore[arg-type]
        leaves = cut.leaves(iter(tensors), iter(numbers))  # type: ignore[arg-type]
        return Call(attention, cut.structure, list(map(as_leaf, leaves)), registers[node])
    _check_runs_alone(node)
    callee: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if operator_name(callee) in RESHAPING:  # A view may fail, as a plan's results have other strides than torch's.
        callee, args, kwargs = torch.reshape, (args[0], lengths.shape_of(node.meta["val"])), {}
    flattened = Flattened((args, kwargs), False, lambda value: not isinstance(value, tuple | list | dict))
    return Call(callee, flattened.structure, list(map(as_leaf, flattened.leaves)), registers[node])


def _check_runs_alone(node: Node) -> None:
    """Raise ``CaptureError`` unless an operator gives the same result when it is called apart from its block."""
    if node.target is operator.getitem:
        return
    name = operator_name(node.target)
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable or "as_strided" in name:
        raise CaptureError(f"it uses the operator {node.target}, which cannot run between two plans")
    if torch.Tag.nondeterministic_seeded in node.target.tags:
        given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        is_off = not given.get("dropout_p") if name == "scaled_dot_product_attention" else given.get("train") is False
        if not is_off:
            raise CaptureError(f"it draws random numbers, with the operator {node.target}")


def _buffers(piece: Stage, lengths: Lengths) -> Iterator[Buffer]:
    """Yield a piece's tensors, with the steps during which each would take up its working memory if nothing fused."""
    last_read: dict[Node, int] = {}
    for index, node in reversed(list(enumerate(piece.nodes))):
        read_until = last_read.setdefault(node, index) if is_view(node) else index
        for source in tensor_inputs(node):
            last_read[source] = max(last_read.get(source, 0), read_until)
    for index, node in (*((0, node) for node in piece.inputs), *enumerate(piece.nodes)):
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            is_scratch = node not in piece.inputs and not is_view(node)
            item_bytes = value.dtype.itemsize if is_scratch else 0
            yield Buffer(lengths.shape_of(value), item_bytes, index, last_read.get(node, index), node in piece.inputs)


def _linears(stages: Sequence[Stage], weights: dict[Node, str], lengths: Lengths) -> dict[str, Linear]:
    linears: dict[str, Linear] = {}
    read_otherwise = set()
    for stage in stages:
        for node in stage.nodes:
            for weight in filter(weights.__contains__, node.all_input_nodes):
                name = weights[weight]
                if stage.is_piece and operator_name(node.target) == "linear" and node.args.index(weight) == 1:
                    rows = sympy.sympify(math.prod(lengths.shape_of(node.meta["val"])[:-1]))
                    linears[name] = Linear(rows + linears[name].rows if name in linears else rows, str(node.args[0]))
                else:
                    read_otherwise.add(name)
    return {name: linear for name, linear in linears.items() if name not in read_otherwise}
