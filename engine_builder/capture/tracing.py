"""Export one call of a block with ``torch.export``, with symbols for its lengths and with its weights as inputs.

Only shapes and types are traced, always as if on the CPU. The graph is thus the same with or without weights or a GPU.
"""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind

from engine_builder.capture.arguments import Entries, Flattened, Structure, unflatten
from engine_builder.capture.attention import AttentionFunction, HostValue, intercepting, usual_attention
from engine_builder.capture.module_state import ModuleState
from engine_builder.capture.operators import is_translatable, operator_name
from engine_builder.capture.stand_in import StandIn
from engine_builder.capture.steps import Submodule
from engine_builder.core.errors import CaptureError

_ATTENTION = "trt_build::attention"


class TensorForm(NamedTuple):
    """The type and shape of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]


LeafForm = TensorForm | int


class Tracing(NamedTuple):
    """What a host has to say about the way in which its blocks are traced."""

    attention: Callable[[], list[AttentionFunction]] = usual_attention
    """This finds the functions at whose calls a block is cut."""
    mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """This makes the context that a block's code is traced in. A host may replace its own operators there."""


class Lent:
    """A traced argument that stands for one of the host's values, which attention is given in its place."""

    @property
    def source(self) -> HostValue:
        raise NotImplementedError


class Cut(NamedTuple):
    """A call of attention that a trace has met."""

    function: AttentionFunction
    structure: Structure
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
    """Each entry that the block sets in an argument, as an index into ``Flattened.mappings`` and a key."""
    overwritten: list[tuple[int, int]] = field(default_factory=list)
    """Each tensor that the block changes in place, as its leaf's index and a source."""
    output_types: list[torch.dtype] = field(default_factory=list)
    """The type of each of the graph's outputs, before a complex one is viewed as real."""


class Trace(NamedTuple):
    """An exported call. Its inputs are the leaves, then the weights that are not None, then the LoRAs' strengths."""

    program: ExportedProgram
    effects: Effects
    settings_read: dict[tuple[str, str], Hashable]
    called_paths: list[str]
    cuts: list[Cut]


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
            if (path := stand_in.path_of(leaf)) is None:
                raise CaptureError(f"it gives its attention a {type(leaf).__name__} that is not one of its layers")
            return Submodule(path)
        return leaf.source if isinstance(leaf, Lent) else torch.Tensor if isinstance(leaf, torch.Tensor) else type(leaf)

    try:
        call = Flattened((args, kwargs), False, lambda value: isinstance(value, torch.SymInt | torch.nn.Module | Lent))
    except CaptureError as error:
        raise CaptureError(f"it gives its attention {error}") from None
    cuts.append(Cut(function, call.structure, list(map(kind_of, call.leaves))))
    tensors = [leaf for leaf in call.leaves if isinstance(leaf, torch.Tensor)]
    lengths = [leaf for leaf in call.leaves if isinstance(leaf, torch.SymInt)]
    _tie_lengths(*tensors)
    return _attention_operator()(tensors, lengths, list(function.result_shape(*args, **kwargs)), len(cuts) - 1)


class _Call(torch.nn.Module):
    """The module that is exported. It holds no parameters, so that each weight is an input."""

    def __init__(self, run: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        """torch.export watches a module's attributes, and puts them back as they were. A closure is safe from that."""
        super().__init__()
        self.run = run

    def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self.run(*tensors)


def _leaf_value(form: LeafForm, tensor: torch.Tensor, symbolic_integers: bool) -> Any:
    """Return what the block is given for a leaf. A tensor is copied, since the block may change it in place."""
    if isinstance(form, int):
        return tensor.shape[0] if symbolic_integers else form
    return (torch.view_as_complex(tensor) if form.dtype.is_complex else tensor).clone()


def _run(stand_in: StandIn, structure: Structure, leaves: list[Any], effects: Effects) -> tuple[torch.Tensor, ...]:
    """Call the block, fill in ``effects``, and return the graph's outputs."""
    mappings: list[Entries] = []
    args, kwargs = unflatten(structure, iter(leaves), mappings)
    mappings_before = [dict(mapping) for mapping in mappings]
    versions = {index: leaf._version for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
    lists = list(_lists_in((args, *(tuple(mapping.values()) for mapping in mappings))))
    lists_before = [list(map(id, items)) for items in lists]
    result = stand_in(*args, **kwargs)

    lists_changed = lists_before != [list(map(id, items)) for items in lists]
    if lists_changed or any(before.keys() - now.keys() for before, now in zip(mappings_before, mappings, strict=True)):
        raise CaptureError("it changes a list that it is given, or removes an entry from an argument")
    stored_values = []
    for index, (before, now) in enumerate(zip(mappings_before, mappings, strict=True)):
        for key, value in now.items():
            if key not in before or before[key] is not value:
                if isinstance(now, Lent):
                    raise CaptureError(f"it changes the entry {key} of its options")
                effects.stores.append((index, key))
                stored_values.append(value)
    try:
        returned = Flattened((result, stored_values), finds_lengths=False)
    except CaptureError as error:
        raise CaptureError(f"its result holds {error}") from None

    changed = [index for index, version in versions.items() if leaves[index]._version != version]
    outputs: list[torch.Tensor] = []

    def add_output(tensor: torch.Tensor) -> int:
        outputs.append(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        effects.output_types.append(tensor.dtype)
        return len(leaves) + len(outputs) - 1

    effects.overwritten = [(index, add_output(leaves[index])) for index in changed]
    sources = {id(leaves[index]): index for index in versions}
    for tensor in returned.leaves:
        if id(tensor) not in sources:
            sources[id(tensor)] = add_output(tensor)
    effects.structure = returned.structure
    effects.sources = [sources[id(tensor)] for tensor in returned.leaves]
    if not outputs:
        raise CaptureError("it computes nothing")
    return tuple(outputs)


def _lists_in(values: Any) -> Iterator[list[Any]]:
    for value in values:
        if isinstance(value, list):
            yield value
        if isinstance(value, tuple | list):
            yield from _lists_in(value)


def trace(
    state: ModuleState,
    weights: Sequence[TensorForm | None],
    structure: Structure,
    leaves: Sequence[LeafForm],
    symbolic_integers: bool,
    tracing: Tracing,
) -> Trace:
    """Export a call with these arguments. An integer becomes the length of an input that holds nothing else."""
    forms = [TensorForm(torch.int32, (form,)) if isinstance(form, int) else form for form in leaves]
    dynamic_shapes: list[Any] = [dict.fromkeys(axes, Dim.AUTO) for axes in _symbolic_axes(state, leaves)]
    forms += [form for form in weights if form is not None]
    if state.lora_scales:
        forms.append(TensorForm(torch.float32, (len(state.lora_scales),)))
    dynamic_shapes += [None] * (len(forms) - len(leaves))
    effects = Effects()
    functions = tracing.attention()
    stand_ins: list[StandIn] = []
    cuts: list[Cut] = []

    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = iter(tensors)
        values = [_leaf_value(form, next(inputs), symbolic_integers) for form in leaves]
        weight_values = [None if form is None else next(inputs) for form in weights]
        scales = next(inputs).unbind() if state.lora_scales else ()
        stand_ins.append(StandIn(state, weight_values, scales))
        with tracing.mode(), intercepting(functions, functools.partial(_cut_at_attention, stand_ins[-1], cuts)):
            return _run(stand_ins[-1], structure, values, effects)

    with _quietly(), torch.inference_mode(False), torch.no_grad():
        with FakeTensorMode():
            examples = [_example(form) for form in forms]
        program = torch.export.export(_Call(run), (examples,), dynamic_shapes=(dynamic_shapes,), strict=False)
        _check_constants(program)
        program = _decompose(program)
    return Trace(program, effects, stand_ins[0].settings_read(), list(stand_ins[0].called_paths), cuts)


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


def _example(form: TensorForm) -> torch.Tensor:
    if form.dtype.is_complex:
        return torch.empty((*form.shape, 2), dtype=form.dtype.to_real(), device="cpu")
    return torch.empty(form.shape, dtype=form.dtype, device="cpu")


def _check_constants(program: ExportedProgram) -> None:
    """Allow only the tensors that the block's code writes out. Any other constant could change unseen."""
    nodes = [node for node in program.graph.nodes if node.op == "placeholder"]
    for node, declared in zip(nodes, program.graph_signature.input_specs, strict=True):
        is_literal = all(operator_name(user.target) == "lift_fresh_copy" for user in node.users)
        if declared.kind != InputKind.USER_INPUT and not is_literal:
            raise CaptureError("it reads a tensor that is neither one of its arguments nor one of its weights")


def _decompose(program: ExportedProgram) -> ExportedProgram:
    """Remove changes in place, and let torch spell out the operators that have no translation of their own."""
    if _is_translatable(program):  # Each pass traces the program again, which takes seconds.
        return program
    program = program.run_decompositions({})
    if _is_translatable(program):
        return program
    table = torch.export.default_decompositions().materialize()
    program = program.run_decompositions({op: rule for op, rule in table.items() if not _stays_whole(op)})
    return program


def _is_translatable(program: ExportedProgram) -> bool:
    targets = {node.target for node in program.graph.nodes if isinstance(node.target, torch._ops.OperatorBase)}
    return all(map(_stays_whole, targets))


def _stays_whole(target: Any) -> bool:
    is_attention = target is _attention_operator() or operator_name(target) == "scaled_dot_product_attention"
    return is_attention or is_translatable(target)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep the exporter's own warnings and logs from the user, who is told the reason if a capture fails."""
    loggers = [logging.getLogger(name) for name in ("torch._subclasses.fake_tensor", "torch._export.non_strict_utils")]
    were_disabled = [logger.disabled for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.disabled = True
            yield
        finally:
            for logger, was_disabled in zip(loggers, were_disabled, strict=True):
                logger.disabled = was_disabled
