"""Cut a traced graph into the pieces that plans compute, and the calls that are left to torch between them.

Stages are numbered in the order in which they run. torch has the even ones, and each odd one is a piece. A call runs as
early as it can, so that independent calls share a cut. Everything else runs as late as it can, so that few tensors
have to be carried across one. A VAE's tensors are so large that its steps keep the order in which torch runs them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import torch
from torch.fx import Node

from engine_builder.graphs.capture.dtypes import can_cross_a_cut
from engine_builder.graphs.capture.operators import PRODUCTS, VIEWS, is_translatable, operator_name
from engine_builder.graphs.capture.tracing import Trace, is_attention_call, traced_length

_PERMUTATIONS = frozenset({"permute", "transpose", "swapaxes", "t", "movedim"})
_CASTS = frozenset({"to", "_to_copy", "type_as"})
_CACHE_SHARE = 0.15
"""A piece ends once it has read this much of the frame caches."""


class Stage(NamedTuple):
    """Some nodes in the graph's order. For a piece, also those that it is given and those that it gives."""

    nodes: list[Node]
    is_piece: bool
    inputs: list[Node] = []
    outputs: list[Node] = []


def holds_tensors(node: Node) -> bool:
    return not isinstance(node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(holds_tensors, node.all_input_nodes))


def is_view(node: Node) -> bool:
    """Say whether a node costs a plan nothing, so that each piece that needs it may compute it again."""
    name = operator_name(node.target)
    if name in _CASTS:
        return bool(node.meta["val"].dtype.itemsize >= node.all_input_nodes[0].meta["val"].dtype.itemsize)
    return name in VIEWS and len(tensor_inputs(node)) == 1


def partition(traced: Trace, untranslated: Collection[Node]) -> list[Stage]:
    """Return the stages that compute the results. ``untranslated`` are the nodes that have proved to need torch."""
    graph, results = traced.graph, traced.results
    needed = {*results, *filter(is_attention_call, graph.nodes)}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(tensor_inputs(node))
    nodes = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
    in_torch = {node for node in nodes if node in untranslated or not _has_translation(node)}
    seams = _seams(nodes, traced.old_frame_caches)
    while True:
        _add_adjoining_views(nodes, in_torch)
        stages = _stages(nodes, results, in_torch, _stage_numbers(nodes, traced, in_torch, seams))
        unfit = {node for stage in stages if stage.is_piece for node in _unfit_nodes(stage)}
        if not unfit:
            return stages
        in_torch |= unfit


def _seams(nodes: list[Node], old_frame_caches: Collection[Node]) -> set[Node]:
    """Return the residual sums at which pieces end, so that the old and the new caches are never all in memory.

    A call that works through several chunks also reads the caches that it has made itself.
    """
    limit = _CACHE_SHARE * sum(traced_length(node.meta["val"].numel()) for node in old_frame_caches)
    seams, read = set(), 0
    since_the_last_product: set[Node] = set()
    for node in nodes if limit else ():
        name, sources = operator_name(node.target), tensor_inputs(node)
        if name == "cat":
            read += sum(
                traced_length(each.meta["val"].numel()) for each in sources if each not in since_the_last_product
            )
        elif name == "add" and read > limit and len(sources) == 2 and all(each.op != "placeholder" for each in sources):
            seams.add(node)
            read = 0
        since_the_last_product = {node} if name in PRODUCTS else since_the_last_product | {node}
    return seams


def _has_translation(node: Node) -> bool:
    return operator_name(node.target) == "getitem" or (is_translatable(node.target) and not is_attention_call(node))


def _add_adjoining_views(nodes: list[Node], in_torch: set[Node]) -> None:
    """Leave to torch the views on either side of its calls, for which a plan would have to copy.

    Attention's Q, K and V thus leave a plan as [batch, token, head, channel], and its result returns in that order.
    """
    outside_plans: set[Node] = set()
    for node in nodes:
        sources = tensor_inputs(node)
        name = operator_name(node.target)
        if name in (*_PERMUTATIONS, "getitem") and sources[0] in in_torch:
            in_torch.add(node)
        if is_view(node) and (sources[0].op == "placeholder" or sources[0] in in_torch or sources[0] in outside_plans):
            outside_plans.add(node)
    for node in reversed(nodes):
        users = [user in in_torch for user in node.users if user.op == "output" or _is_tensor_operator(user)]
        only_feeds_torch = operator_name(node.target) in (*_PERMUTATIONS, "expand") and all(users)
        if only_feeds_torch or (node in outside_plans and any(users)):
            in_torch.add(node)


def _is_tensor_operator(node: Node) -> bool:
    return holds_tensors(node) and node.meta.get("val") is not None


def _stages(nodes: list[Node], results: list[Node], in_torch: set[Node], numbers: dict[Node, int]) -> list[Stage]:
    members = defaultdict(list)
    for node in nodes:
        if node in in_torch or not is_view(node):
            members[numbers[node]].append(node)

    def source_of(node: Node) -> Node:
        while node in numbers and node not in in_torch and is_view(node):
            node = node.all_input_nodes[0]
        return node

    # A view that torch reads, or that the block returns, is an output of the piece that has its source.
    wanted = [*(source for node in nodes if node in in_torch for source in tensor_inputs(node)), *results]
    for node in wanted:
        if node in numbers and node not in in_torch and is_view(node):
            source = source_of(node)
            is_in_a_piece = source in numbers and source not in in_torch
            members[numbers[source if is_in_a_piece else node]].append(node)

    stages: list[Stage] = []
    for number in sorted(members, reverse=True):
        if number % 2 == 0:
            stages.append(Stage(members[number], is_piece=False))
            continue
        own = set(members[number])
        inside = _with_their_views(own, lambda node: node in numbers and node not in in_torch)
        ordered = [node for node in nodes if node in inside]
        inputs = [source for node in ordered for source in tensor_inputs(node) if source not in inside]
        outputs = [node for node in ordered if node in own and node in wanted]
        stages.append(Stage(ordered, True, list(dict.fromkeys(inputs)), outputs))
        wanted += inputs
    return stages[::-1]


def _with_their_views(nodes: Iterable[Node], is_in_a_plan: Callable[[Node], bool]) -> set[Node]:
    found = set(nodes)
    unexplored = list(found)
    while unexplored:
        for source in tensor_inputs(unexplored.pop()):
            if source not in found and is_in_a_plan(source) and is_view(source):
                found.add(source)
                unexplored.append(source)
    return found


def _stage_numbers(nodes: list[Node], traced: Trace, in_torch: set[Node], seams: set[Node]) -> dict[Node, int]:
    earliest: dict[Node, int] = {}
    last_attention = current_piece = 0
    for node in nodes:
        stage = max((earliest.get(source, 0) for source in tensor_inputs(node)), default=0)
        stage = stage + stage % 2 if node in in_torch else stage | 1
        if is_attention_call(node):  # The host's function may count its calls, so they keep their order.
            stage = last_attention = max(stage, last_attention)
        elif traced.is_convolutional and node not in in_torch:
            stage = max(stage, current_piece)
            current_piece = stage + 2 * (node in seams)
        earliest[node] = stage
    if traced.is_convolutional:
        return earliest
    numbers = dict.fromkeys(traced.results, max(earliest.values(), default=0) | 1)
    for node in reversed(nodes):
        if node in in_torch:
            numbers[node] = earliest[node]
        for source in tensor_inputs(node):
            latest = numbers[node] - (node in in_torch)
            numbers[source] = min(numbers.get(source, latest), latest)
    return {node: numbers[node] for node in nodes}


def _unfit_nodes(piece: Stage) -> list[Node]:
    """Return those of a piece's nodes that torch must run after all. A piece with no product is not worth a plan."""
    if not any(operator_name(node.target) in PRODUCTS for node in piece.nodes):
        return piece.nodes
    unfit_inputs = {node for node in piece.inputs if not can_cross_a_cut(node.meta["val"])}
    readers = [node for node in piece.nodes if unfit_inputs.intersection(node.all_input_nodes)]
    return readers + [node for node in piece.outputs if not can_cross_a_cut(node.meta["val"])]
