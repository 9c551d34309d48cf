"""Trace one call of a block, with symbols for its lengths and with its weights as inputs.

Only shapes and types are traced, always as if on the CPU. The graph is thus the same with or without weights or a GPU.
"""

import contextlib
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import sympy
import torch
from torch.fx import Graph, Node

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.arguments import Flattened, Structure, classes_in, entries_of, unflatten
from engine_builder.graphs.capture.attention import AttentionFunction, HostValue, intercepting, usual_attention
from engine_builder.graphs.capture.module_state import ModuleState
from engine_builder.graphs.capture.observer import Observer
from engine_builder.graphs.capture.reading import Reading, Reads
from engine_builder.graphs.capture.recorder import Recorder
from engine_builder.graphs.capture.stand_in import StandIn
from engine_builder.graphs.capture.steps import Submodule

_ATTENTION = "trt_build::attention"
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


class TensorForm(NamedTuple):
    """The type and shape of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]


LeafForm = TensorForm | int


class Lender(Protocol):
    """A host's means of giving a block only the options that it reads, which it learns while the block is traced."""

    @property
    def host_values(self) -> Sequence[HostValue]: ...

    def learned(self) -> Any:
        """Return what has been learned so far, as plain data."""

    def recall(self, learned: Any) -> None:
        """Learn that again, as tracing would."""


class Tracing(NamedTuple):
    """What a host has to say about the way in which its blocks are traced."""

    attention: Callable[[], list[AttentionFunction]] = usual_attention
    """This finds the functions at whose calls a block is cut."""
    mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """This makes the context that a block's code is traced in. A host may replace its own operators there."""
    unwatched_functions: tuple[tuple[str, str], ...] = ()
    """The module and name of each of the host's functions that has no bearing on a result."""
    lender: Lender | None = None
    version: str = ""
    """The version of any package whose code ``mode`` runs."""
    weight_attributes: Mapping[str, Any] = {}
    """A host's layer may ask its weight how it is quantized. These are the answers of a plain one."""


class Lent:
    """A traced argument that stands for one of the host's values, which attention is given in its place."""

    @property
    def source(self) -> HostValue:
        raise NotImplementedError


class Cut(NamedTuple):
    """A call of attention that a trace has met."""

    function: AttentionFunction
    structure: Structure
    rows: Any
    """The length of its queries' first axis."""
    keys: Any
    """The number of keys that each query sees."""
    kinds: list[Any]
    """For each leaf of its arguments: ``torch.Tensor``, ``torch.SymInt``, or else what stands for that leaf."""

    def leaves(self, tensors: Iterator[Any], lengths: Iterator[Any]) -> list[Any]:
        sources = {torch.Tensor: tensors, torch.SymInt: lengths}
        return [next(sources[kind]) if kind in sources else kind for kind in self.kinds]


@dataclass
class Effects:
    """What a block gives back to its caller, in terms of the tensors that its graph returns."""

    structure: Structure = ()
    """The structure of a pair: the block's result, and a list of the values in ``stores``."""
    sources: list[int] = field(default_factory=list)
    """For each leaf of that structure, its index among the call's leaves followed by the graph's outputs."""
    stores: list[tuple[int, Any]] = field(default_factory=list)
    """Each entry that the block sets in an argument, as an index into ``Flattened.objects`` and a key."""
    overwritten: list[tuple[int, int]] = field(default_factory=list)
    """Each tensor that the block changes in place, as its leaf's index and a source."""
    released: list[int] = field(default_factory=list)
    """The leaves that are frame caches and are replaced, so that each may be freed once it has been read."""
    output_types: list[torch.dtype] = field(default_factory=list)
    """The type of each of the graph's outputs, before a complex one is viewed as real."""
    axis_orders: dict[int, list[int]] = field(default_factory=dict)
    """The order in memory of the axes of each output that torch does not give the usual one."""


class Trace(NamedTuple):
    """A traced call."""

    graph: Graph
    inputs: list[Node]
    """The leaves, the weights that are not None, the LoRAs' strengths, and the tensors in ``held``."""
    results: list[Node]
    literals: dict[Node, torch.Tensor]
    held: list[int]
    """The place in ``reading.tensors`` of each tensor that the block has found by itself."""
    effects: Effects
    reading: Reading
    called_paths: list[str]
    cuts: list[Cut]
    is_convolutional: bool
    frame_caches: frozenset[Node]
    """The results that a causal VAE keeps for its next chunk of frames, and does not otherwise look at."""
    old_frame_caches: list[Node]
    """The inputs whose places those take."""
    idle_conditions: set[Any]
    """torch's tests of whether two lengths differ, by which it only works out strides. They would narrow the ranges."""


def is_convolutional(weights: Sequence[TensorForm | None], leaves: Sequence[LeafForm]) -> bool:
    """Say whether this is a network of convolutions, whose tensors are [batch, channel, ..., height, width]."""
    first = next(leaf for leaf in leaves if isinstance(leaf, TensorForm))
    counts = [(len(form.shape), math.prod(form.shape)) for form in weights if form]
    return len(first.shape) >= 4 and sum(count if rank >= 4 else -count for rank, count in counts) > 0


@functools.cache
def _attention_operator() -> Any:
    """Return the operator that takes the place of attention in a trace. It is never run."""
    schema = "(Tensor[] tensors, SymInt[] lengths, SymInt[] shape, int position) -> Tensor"
    torch.library.define(_ATTENTION, schema)
    torch.library.register_fake(_ATTENTION, lambda tensors, lengths, shape, position: tensors[0].new_empty(shape))
    return torch.ops.trt_build.attention.default


def is_attention_call(node: torch.fx.Node) -> bool:
    return node.target is _attention_operator()


def _tie_lengths(query: torch.Tensor, key: torch.Tensor, *others: torch.Tensor) -> None:
    """Tell the tracer which lengths attention needs to be equal: the batches, and the keys of its values and masks."""
    pairs = [(query.shape[0], key.shape[0])]
    for tensor in others:
        pairs += (
            zip(key.shape, tensor.shape, strict=False) if tensor is others[0] else [(key.shape[0], tensor.shape[0])]
        )
        pairs += [(length, tensor.shape[-1]) for length in key.shape[1:-1]]
    for pair in pairs:
        if all(isinstance(length, torch.SymInt) for length in pair) and pair[0].node.hint == pair[1].node.hint:  # type: ignore[attr-defined]
            torch._check(pair[0] == pair[1])


def _cut_at_attention(
    stand_in: StandIn, cuts: list[Cut], function: AttentionFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Note a call of attention, and give the trace a tensor in place of its result."""

    def kind_of(leaf: Any) -> Any:
        if isinstance(leaf, torch.nn.Module):
            if (path := stand_in.paths.get(id(leaf))) is None:
                raise CaptureError(f"it gives its attention a {type(leaf).__name__} that is not one of its layers")
            return Submodule(path)
        return leaf.source if isinstance(leaf, Lent) else torch.Tensor if isinstance(leaf, torch.Tensor) else type(leaf)

    try:
        call = Flattened((args, kwargs), False, lambda value: isinstance(value, torch.SymInt | torch.nn.Module | Lent))
    except CaptureError as error:
        raise CaptureError(f"it gives its attention {error}") from None
    tensors = [leaf for leaf in call.leaves if isinstance(leaf, torch.Tensor)]
    keys = tensors[1].shape[function.token_axis(**kwargs)]
    cuts.append(Cut(function, call.structure, tensors[0].shape[0], keys, list(map(kind_of, call.leaves))))
    lengths = [leaf for leaf in call.leaves if isinstance(leaf, torch.SymInt)]
    _tie_lengths(*tensors)
    return _attention_operator()(tensors, lengths, list(function.result_shape(*args, **kwargs)), len(cuts) - 1)


def _leaf_value(form: LeafForm, tensor: torch.Tensor, symbolic_integers: bool) -> Any:
    """Return what the block is given for a leaf."""
    if isinstance(form, int):
        return tensor.shape[0] if symbolic_integers else form
    return torch.view_as_complex(tensor) if form.dtype.is_complex else tensor


def contents_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, torch.Tensor):
        return vars(value) | {}
    return dict(enumerate(value)) if isinstance(value, list) else dict(entries_of(value))


def _stores(objects: list[Any], before: list[dict[Any, Any]]) -> dict[tuple[int, Any], Any]:
    """Return the entries that a block has set in its arguments."""
    stores: dict[tuple[int, Any], Any] = {}
    for index, (value, earlier) in enumerate(zip(objects, before, strict=True)):
        now = contents_of(value)
        changed = [key for key in now if key not in earlier or earlier[key] is not now[key]]
        if isinstance(value, torch.Tensor):
            if changed := [key for key in changed if not key.startswith("_")]:
                raise CaptureError(f"it sets the attribute {changed[0]} of a tensor that it is given")
        elif earlier.keys() - now.keys() or (isinstance(value, list) and len(now) != len(earlier)):
            raise CaptureError("it changes the length of a list that it is given, or removes an entry from an argument")
        elif changed and isinstance(value, Lent):
            raise CaptureError(f"it changes the entry {changed[0]} of its options")
        stores |= {(index, key): now[key] for key in changed}
    return stores


def traced_length(length: Any) -> int:
    """Return a length as it was in the traced call, without fixing it."""
    return int(length.node.hint if isinstance(length, torch.SymInt) else length)


def _effects_of(
    recorder: Recorder, leaves: list[Any], returned: Flattened, stores: list[tuple[int, Any]], caches: Collection[int]
) -> tuple[Effects, list[Node]]:
    """Return what a call has done, and the nodes of the tensors that its graph must return.

    ``caches`` has the ``id`` of each frame cache. That may be a copy where torch has a view, and in any layout.
    """
    effects = Effects(returned.structure, stores=stores)
    results: list[Node] = []

    def add_result(tensor: torch.Tensor) -> int:
        results.append(recorder.node_of(torch.view_as_real(tensor) if tensor.is_complex() else tensor))
        effects.output_types.append(tensor.dtype)
        long_axes = [
            axis
            for axis, length in enumerate(tensor.shape)
            if traced_length(length) > 1 and traced_length(tensor.stride(axis))
        ]
        order = sorted(range(tensor.ndim), key=lambda axis: -traced_length(tensor.stride(axis)))
        if [axis for axis in order if axis in long_axes] != long_axes and id(tensor) not in caches:
            effects.axis_orders[len(results) - 1] = order
        return len(leaves) + len(results) - 1

    sources = {id(leaf): index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    changed = [index for index in sources.values() if recorder.was_written(leaves[index])]
    effects.overwritten = [(index, add_result(leaves[index])) for index in changed]
    for tensor in returned.leaves:
        if id(tensor) not in sources:
            if recorder.is_view_of_an_input(tensor) and id(tensor) not in caches:
                raise CaptureError("it returns a view of a tensor that is not its own, and a plan would return a copy")
            sources[id(tensor)] = add_result(tensor)
    for first, second in itertools.permutations([each for each in returned.leaves if id(each) not in caches], 2):
        memory = recorder.memory_of(first)
        if (
            first is not second
            and memory is recorder.memory_of(second)
            and traced_length(first.numel()) == traced_length(memory.numel())
        ):
            raise CaptureError("it returns two views of one tensor, and a plan would return two copies")
    effects.sources = [sources[id(tensor)] for tensor in returned.leaves]
    if not results:
        raise CaptureError("it computes nothing")
    return effects, results


def _add_inputs(
    recorder: Recorder,
    state: ModuleState,
    weights: Sequence[TensorForm | None],
    leaves: Sequence[LeafForm],
    varying: Iterable[list[int]],
) -> list[torch.Tensor]:
    """An integer becomes the length of an input that holds nothing else."""
    inputs = []
    for form, axes in zip(leaves, varying, strict=True):
        dtype, shape = TensorForm(torch.int32, (form,)) if isinstance(form, int) else form
        inputs.append(recorder.add_input(dtype.to_real(), (*shape, 2) if dtype.is_complex else shape, axes))
    inputs += [recorder.add_input(*form) for form in weights if form is not None]
    if state.lora_scales:
        inputs.append(recorder.add_input(torch.float32, (len(state.lora_scales),)))
    return inputs


def trace(
    state: ModuleState,
    weights: Sequence[TensorForm | None],
    structure: Structure,
    leaves: Sequence[LeafForm],
    symbolic_integers: bool,
    tracing: Tracing,
    reads: Reads,
    check_cancel: Callable[[], None],
) -> Trace:
    """Trace a call with these arguments, and add to ``reads`` what it reads."""
    recorder = Recorder(check_cancel)
    convolves = is_convolutional(weights, leaves)
    varying = _image_axes(leaves, list in classes_in(structure)) if convolves else _symbolic_axes(state, leaves)
    tensors = _add_inputs(recorder, state, weights, leaves, varying)
    inputs = list(map(recorder.node_of, tensors))
    observer = Observer(state, reads, check_cancel)
    cuts: list[Cut] = []
    with _quietly(), recorder.recording():
        remaining = iter(tensors)
        values = [_leaf_value(form, next(remaining), symbolic_integers) for form in leaves]
        weight_values = [None if form is None else next(remaining) for form in weights]
        scales = next(remaining).unbind() if state.lora_scales else ()
        stand_in = StandIn(state, weight_values, scales, tracing.weight_attributes)
        objects: list[Any] = []
        args, kwargs = unflatten(structure, iter(values), objects)
        before = list(map(contents_of, objects))
        integers = [value for value in values if isinstance(value, torch.SymInt)]
        cut = functools.partial(_cut_at_attention, stand_in, cuts)
        with tracing.mode(), intercepting(tracing.attention(), cut), observer.observing(stand_in.paths, integers):
            result = stand_in(*args, **kwargs)
        stores = _stores(objects, before)
        try:
            returned = Flattened((result, list(stores.values())), is_call=False, known=objects)
        except CaptureError as error:
            raise CaptureError(f"its result holds {error}") from None
        caches = {id(each): each for each in stores.values() if convolves and isinstance(each, torch.Tensor)}
        effects, results = _effects_of(recorder, values, returned, list(stores), caches)
        frame_caches = frozenset(map(recorder.node_of, caches.values())).difference(inputs)
        replaced = {id(before[index].get(key)) for index, key in stores if convolves} - set(map(id, returned.leaves))
        effects.released = [
            index for index, value in enumerate(values) if id(value) in replaced and not effects.overwritten
        ]
    if any(map(recorder.was_written, (*tensors[len(leaves) :], *recorder.held.values()))):
        raise CaptureError("it changes one of its weights, or another tensor that it is not given, as it runs")
    reading = observer.reading()
    places = {id(tensor): place for place, tensor in enumerate(reading.tensors) if type(tensor) in PLAIN_TENSORS}
    if not all(id(tensor) in places and not tensor.is_complex() for tensor in recorder.held.values()):
        raise CaptureError("it reads a tensor that is neither one of its arguments nor one of its weights")
    held = [places[id(tensor)] for tensor in recorder.held.values()]
    idle_conditions = set(filter(_compares_two_formulas, recorder.operators_conditions if convolves else ()))
    recorder.graph.output(results)
    inputs += recorder.held
    called_paths = list(observer.called_paths)
    return Trace(
        recorder.graph,
        inputs,
        results,
        recorder.literals,
        held,
        effects,
        reading,
        called_paths,
        cuts,
        convolves,
        frame_caches,
        [inputs[index] for index in effects.released],
        idle_conditions,
    )


def _compares_two_formulas(condition: Any) -> bool:
    sides = condition.args
    return (
        isinstance(condition, sympy.Ne)
        and all(side.free_symbols for side in sides)
        and not all(side.is_Symbol for side in sides)
    )


def _image_axes(leaves: Sequence[LeafForm], has_frame_caches: bool) -> Iterator[list[int]]:
    """Yield the axes of each input that may vary. A VAE with caches takes chunks of a fixed number of frames."""
    for leaf in leaves:
        shape = () if isinstance(leaf, int) else leaf.shape
        fixed = (1, 2) if has_frame_caches and len(shape) == 5 else (1,)
        yield [axis for axis, length in enumerate(shape) if length > 1 and axis not in fixed]


def _symbolic_axes(state: ModuleState, leaves: Sequence[LeafForm]) -> Iterator[list[int]]:
    """Yield the axes of each input that may vary.

    Each symbol slows tracing, so those that clearly count channels or heads are left out. So is an integer that
    repeats the number of channels of the tensor before it.
    """
    forms = [leaf for leaf in leaves if isinstance(leaf, TensorForm)]
    inner_lengths = {length for form in forms for length in form.shape[1:-1]}
    token_counts = {form.shape[1] for form in forms if len(form.shape) == 3}
    widths = {form.shape[2] for form in forms if len(form.shape) == 3 and 1 < form.shape[1] != form.shape[2]}
    head_counts = {vars(module).get(name) for module in state.modules.values() for name in ("heads", "num_heads")}
    channel_count = None
    for leaf in leaves:
        if isinstance(leaf, int):
            yield [] if leaf == channel_count else [0]
            continue
        dtype, shape = leaf
        fixed = {axis for axis, length in enumerate(shape) if length <= 1}
        is_modulation = len(shape) == 3 and any(width > 1 and shape[2] % width == 0 for width in widths)
        may_be_a_mask = len(shape) < 3 or (1 in shape[1:-1] and not is_modulation) or shape[-1] in inner_lengths
        if dtype.is_floating_point and not may_be_a_mask:
            fixed.add(len(shape) - 1)
        if len(shape) == 4 and shape[1] in head_counts - token_counts:
            fixed.add(1)
        if len(shape) >= 5 and shape[-2:] == (2, 2):  # It holds a rotation matrix for each pair of channels.
            fixed.update(range(len(shape) - 3, len(shape)))
            fixed.update(axis for axis in range(1, len(shape)) if shape[axis] in head_counts - token_counts)
        channel_count = shape[-1] if len(shape) - 1 in fixed else None
        yield [axis for axis in range(len(shape)) if axis not in fixed]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep what torch logs on this thread from the user, who is told the reason if a capture fails."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_from_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_from_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_another_thread)
