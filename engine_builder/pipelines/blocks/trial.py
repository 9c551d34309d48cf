"""Set a block's plans beside the host's own code: in each layer for their numbers, and once for their time.

Attention runs only once in such a call, for the plans. The host's code is given its results, and what the two sides
pass to it is compared. A trial is thus quick, is not blurred by an inexact attention, and is not seen by one that
counts its calls.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from engine_builder.graphs.capture.arguments import Flattened, unflatten
from engine_builder.graphs.capture.attention import AttentionFunction, intercepting
from engine_builder.graphs.capture.steps import Attention
from engine_builder.graphs.capture.tracing import contents_of
from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.route import Route
from engine_builder.pipelines.blocks.schedule import attend_in_the_host
from engine_builder.pipelines.blocks.verdicts import Stopwatch, Times, Verdict, time_both
from engine_builder.runtime.comparison import PART_TOLERANCES, TOLERANCES, Comparison, compare

_SAMPLED_TOKENS = 256
"""Only about this many tokens of attention's arguments are kept and compared."""
_FLOAT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def run_on_trial(block: HostBlock, route: Route, call: Flattened) -> list[torch.Tensor] | None:
    """Run the plans, and compare or time them if that is due. Return their outputs, unless those cannot be trusted."""
    plan = route.plan
    layers = plan.checked_layers[route.kind_of_call]
    is_checked = route.kind_of_call in plan.checked and block.module in layers
    route.is_settled = is_checked and not route.timing.is_due
    # A layer whose calls have shown nothing so far is compared less and less often.
    if not is_checked and (route.kind_of_call not in plan.checked or route.calls.bit_count() <= 1):
        return _run_and_compare(block, route, call)
    # A host may prefetch its weights only from its second pass on. A VAE may have only one pass in a run.
    if route.timing.is_due and (route.calls or route.capture.is_convolutional):
        return _run_and_time(block, route, call)
    return route.run(call.leaves)


class _Recording:
    """The calls of attention in one run of the plans, by their positions."""

    def __init__(self, route: Route) -> None:
        self._functions = list(dict.fromkeys(attention.function for attention, _ in route.capture.attention_calls))
        self.results: dict[int, torch.Tensor] = {}
        self.our_arguments: dict[int, list[torch.Tensor]] = {}
        self.their_arguments: dict[int, list[torch.Tensor]] = {}

    def record(self, attention: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        self.our_arguments[attention.position] = list(_samples(args, kwargs))
        self.results[attention.position] = attend_in_the_host(attention, args, kwargs)
        return self.results[attention.position]

    def replay(self, attention: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        return self.results[attention.position]

    def replaying_to_the_host(self, keeps_samples: bool) -> AbstractContextManager[None]:
        positions = itertools.count()

        def attend(function: AttentionFunction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
            position = next(positions)
            if position not in self.results:  # Nothing reads its result, or else the comparison will fail.
                return next(_tensors_in(args, kwargs)).new_zeros(function.result_shape(*args, **kwargs))
            if keeps_samples:
                self.their_arguments[position] = list(_samples(args, kwargs))
            return self.results[position]

        return intercepting(self._functions, attend)


def _tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    values = (*args, *kwargs.values())
    leaves = Flattened(values, False, lambda value: isinstance(value, dict) or callable(value)).leaves
    return (leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def _samples(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for tensor in _tensors_in(args, kwargs):
        steps = [slice(None, None, 1 + length // _SAMPLED_TOKENS) for length in tensor.shape[:-1]]
        yield tensor[tuple(steps)].clone()


def _run_and_compare(block: HostBlock, route: Route, call: Flattened) -> list[torch.Tensor] | None:
    plan = route.plan
    effects = route.capture.effects
    recording = _Recording(route)
    outputs = route.run(call.leaves, recording.record)
    with recording.replaying_to_the_host(keeps_samples=True):
        theirs = _run_block_on_copies(block, route, call)
    comparison = Comparison(float("inf"), matches=False)
    if theirs is not None and recording.their_arguments.keys() == recording.our_arguments.keys():
        tensors = call.leaves + outputs
        new_values = dict(effects.overwritten)
        ours = [tensors[new_values.get(source, source)] for source in (*effects.sources, *new_values)]
        tolerance = _tolerance(route, ours)
        comparison = compare(ours, theirs, [leaf for leaf in call.leaves if not isinstance(leaf, int)], tolerance)
        for position, samples in recording.our_arguments.items():
            their_samples = recording.their_arguments[position]
            of_arguments = compare(
                list(map(_first_row_if_broadcast, samples, their_samples)), their_samples, [], tolerance
            )
            if not of_arguments.matches:
                comparison = of_arguments
                break
    if not comparison.matches:
        plan.error = max(plan.error or 0.0, comparison.error)
        plan.fault = f"its plan does not match it (the relative error is {comparison.error:.2g})"
        return None
    if not comparison.is_finite:  # Only torch can say what a block makes of NaN or infinity.
        return None
    plan.error = max(plan.error or 0.0, comparison.error)
    if comparison.is_conclusive:
        plan.checked.add(route.kind_of_call)
        plan.checked_layers[route.kind_of_call].add(block.module)
    return outputs


def _first_row_if_broadcast(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """A route repeats an argument that has one row for the whole batch."""
    return ours[:1] if theirs.shape[:1] == (1,) else ours


def _tolerance(route: Route, outputs: list[torch.Tensor]) -> float:
    """Return the tolerance of the least exact type that the plans multiply in or return."""
    form = route.plan.form
    names = form.arithmetics | {piece.precision for piece in route.capture.pieces}
    names |= {_FLOAT_NAMES.get(output.dtype, "fp32") for output in outputs}
    # Errors add up through a VAE, which is one block.
    tolerances = PART_TOLERANCES["tensorrt"] if route.capture.is_convolutional else TOLERANCES
    return max(tolerances.get(name, 0.0) for name in names)


def _copies(route: Route, call: Flattened) -> list[Any]:
    """Frame caches are too large to copy, and the block only reads them."""
    shared = route.capture.effects.released
    return [
        leaf if isinstance(leaf, int) or index in shared else _copy_with_its_strides(leaf)
        for index, leaf in enumerate(call.leaves)
    ]


def _copy_with_its_strides(tensor: torch.Tensor) -> torch.Tensor:
    return (
        tensor.clone()
        if 0 in tensor.stride()
        else tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
    )


def _run_block_on_copies(block: HostBlock, route: Route, call: Flattened) -> list[torch.Tensor] | None:
    """Return all that the block gives back, in the order of the plan's effects, or None if it has another structure."""
    effects = route.capture.effects
    leaves = _copies(route, call)
    objects: list[Any] = []
    args, kwargs = unflatten(call.structure, iter(leaves), objects)
    result = block.forward(*args, **kwargs)
    stored = [contents_of(objects[index]).get(key) for index, key in effects.stores]
    returned = Flattened((result, stored), is_call=False, known=objects)
    if returned.structure != effects.structure:
        return None
    return returned.leaves + [leaves[index] for index, _ in effects.overwritten]


def _run_and_time(block: HostBlock, route: Route, call: Flattened) -> list[torch.Tensor]:
    timing = route.timing
    assert timing.device is not None and timing.file is not None
    recording = _Recording(route)
    attention_time = Stopwatch(timing.device)

    def attend(attention: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
        with attention_time.running():
            recording.results[attention.position] = attend_in_the_host(attention, args, kwargs)
        return recording.results[attention.position]

    def run_torch() -> None:
        args, kwargs = unflatten(call.structure, iter(leaves))  # The block may change its lists.
        with recording.replaying_to_the_host(keeps_samples=False):
            block.forward(*args, **kwargs)

    with route.plan.compiling_at_once():
        outputs = route.run(call.leaves, attend)
        leaves = _copies(route, call)
        times = time_both(lambda: route.run(call.leaves, recording.replay), run_torch, timing.device)
    attention_ms = attention_time.milliseconds()
    timing.measured = Times(times.plan_ms + attention_ms, times.torch_ms + attention_ms)
    if not block.streams_weights:
        timing.file.write(Verdict(route.plan.error or 0.0, timing.measured))
    return outputs
