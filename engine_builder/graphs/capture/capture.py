"""Capture one call of a block: trace it, translate it, and describe the calls that its steps can serve."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engine_builder.core.errors import CancelledError, CaptureError
from engine_builder.core.events import SILENT
from engine_builder.graphs.capture.arguments import Structure, classes_in, leaf_names
from engine_builder.graphs.capture.lengths import SymbolicShape
from engine_builder.graphs.capture.module_state import ModuleState, weight_name
from engine_builder.graphs.capture.program import write_program
from engine_builder.graphs.capture.reading import Reads
from engine_builder.graphs.capture.shape_rules import ShapeRules
from engine_builder.graphs.capture.steps import Attention, Call, Linear, Piece, Step
from engine_builder.graphs.capture.tracing import Effects, LeafForm, TensorForm, Trace, Tracing, is_convolutional, trace
from engine_builder.plans.roofline import Work
from engine_builder.weights.layer_format import LayerFormat

LORA_SCALES = "lora_scales"
"""The name of the input that holds the strength of every LoRA layer in the block."""


class BlockCall(NamedTuple):
    """A block and one call of it, without the values of any tensor."""

    state: ModuleState
    weights: list[TensorForm | None]
    """The form of each weight in ``state.weights`` while the block runs. A layer with no bias has None for it."""
    formats: dict[str, LayerFormat]
    """The format of each weight that is held in fewer than 16 bits, by its name, and what the host multiplies it in."""
    parameter_names: list[str]
    structure: Structure
    leaves: list[LeafForm]
    tracing: Tracing = Tracing()
    allows_int8: bool = False
    """Whether the user has asked for INT8 products on weights that are held in another type."""
    lora_ranks: Mapping[str, int] = {}
    """The rank of the LoRAs that are merged into a weight at each call, by the weight's name."""
    widened: Collection[str] = ()
    """The weights that are held in 8 bits, and turned into floats at each call."""


class EagerWork(NamedTuple):
    """The kernels that torch runs for a block at some lengths, apart from the products of ``Capture.linears``."""

    axes: dict[str, int]
    kernels: list[Work]


@dataclass(frozen=True, eq=False)
class Capture:
    """A block's steps, and all that was baked into them."""

    steps: list[Step]
    results: list[int]
    """The registers of the outputs that ``effects`` speaks of."""
    result_shapes: list[SymbolicShape]
    register_count: int
    effects: Effects
    linears: dict[str, Linear]
    """The weights that are only ever a linear layer's matrix in a plan, by their names."""
    weights_read: frozenset[str]
    called_paths: list[str]
    """The paths of the submodules that run, in order."""
    shape_rules: ShapeRules
    baked: Hashable
    reads: Reads
    values_read: list[tuple[Any, Hashable]]
    """The capture stands for a layer only while a ``Reading`` of it has these values."""
    held: list[int]
    """The places in ``Reading.tensors`` of its last inputs."""
    is_convolutional: bool
    eager_work: EagerWork | None = None

    @property
    def pieces(self) -> list[Piece]:
        return [step for step in self.steps if isinstance(step, Piece)]

    @property
    def attention_calls(self) -> list[tuple[Attention, Call]]:
        calls = [step for step in self.steps if isinstance(step, Call)]
        return [(call.callee, call) for call in calls if isinstance(call.callee, Attention)]


def baked_into_graph(call: BlockCall) -> Hashable:
    """Return what any graph of this call depends on, apart from what its code reads and the leaves' shapes."""
    return call.state.skeleton, tuple(call.weights), call.structure, torch.get_default_dtype()


def new_reads(call: BlockCall) -> Reads:
    attention = frozenset((id(function.namespace), function.name) for function in call.tracing.attention())
    return Reads(list(dict.fromkeys(classes_in(call.structure))), attention, call.tracing.unwatched_functions)


def capture(call: BlockCall, reads: Reads | None = None, check_cancel: Callable[[], None] = SILENT.check) -> Capture:
    """Return the most general graph that is right for the call. Raise ``CaptureError`` if there is none.

    ``reads`` then holds what the attempts have read.
    """
    reads = reads or new_reads(call)
    if not any(isinstance(leaf, TensorForm) for leaf in call.leaves):
        raise CaptureError("none of its arguments is a tensor")
    reason = "the traced graph does not take the shapes that it was traced with"
    for leaves, symbolic in _attempts(call.leaves, is_convolutional(call.weights, call.leaves)):
        try:
            traced = trace(
                call.state, call.weights, call.structure, leaves, symbolic, call.tracing, reads, check_cancel
            )
        except (CaptureError, CancelledError):
            raise
        except Exception as error:  # The block's own code runs, and may raise anything.
            reason = _explain_failed_trace(error)
            continue
        try:
            captured = _translate(call, traced, leaves, symbolic, reads, check_cancel)
        except (CaptureError, CancelledError):
            raise
        except Exception as error:  # torch can still run the block.
            raise CaptureError(f"its graph cannot be translated ({type(error).__name__}: {error})") from error
        if captured.shape_rules.fit(call.leaves):
            return captured
    raise CaptureError(reason)


def _attempts(leaves: list[LeafForm], convolves: bool) -> Iterator[tuple[list[LeafForm], bool]]:
    """Yield the leaves to trace with, and whether integers are symbols, from the most general to the least.

    torch fixes every length of 1, so a batch of one is traced as a batch of two. A VAE's plans have no room for two.
    """
    for widened in () if convolves else _with_two_rows(leaves):
        if widened != leaves:
            yield widened, True
    yield leaves, True
    if any(isinstance(leaf, int) for leaf in leaves):
        yield leaves, False


def _with_two_rows(leaves: list[LeafForm]) -> Iterator[list[LeafForm]]:
    """Yield the leaves of the same call with a larger batch, for each place where the batch may lie."""

    def widened(is_row: Callable[[tuple[int, ...], int], bool], rows: int = 2) -> list[LeafForm]:
        def shape_of(shape: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(length + (rows - 1) * is_row(shape, axis) for axis, length in enumerate(shape))

        return [leaf if isinstance(leaf, int) else TensorForm(leaf.dtype, shape_of(leaf.shape)) for leaf in leaves]

    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, TensorForm)]
    first, second, *_ = next((shape for shape in shapes if len(shape) >= 3), (1, 1))
    if first > 1 and second == 1:  # The tokens may come first.
        yield widened(lambda shape, axis: shape[: axis + 1] in ((1,), (first, 1)))
    if first == 1 and any(shape[:-1] == (2,) for shape in shapes):  # A table may have one row more than the batch.
        yield widened(lambda shape, axis: axis == 0 and (shape[0] == 1 or shape[:-1] == (2,)))
    yield widened(lambda shape, axis: axis == 0 and shape[0] == 1, max(2, first))


def _explain_failed_trace(error: Exception) -> str:
    first_line = next(iter(str(error).strip().splitlines()), "")[:200]
    return f"torch cannot trace it ({type(error).__name__}: {first_line})"


def _translate(
    call: BlockCall,
    traced: Trace,
    leaves: list[LeafForm],
    symbolic_integers: bool,
    reads: Reads,
    check_cancel: Callable[[], None],
) -> Capture:
    weights = [weight_name(slot) if form else None for slot, form in zip(call.state.weights, call.weights, strict=True)]
    names = [
        *leaf_names(call.parameter_names, call.structure),
        *weights,
        *([LORA_SCALES] if call.state.lora_scales else []),
        *(f"held.{index}" for index in range(len(traced.held))),
    ]
    ranks = [1 if isinstance(leaf, int) else len(leaf.shape) for leaf in leaves]
    program = write_program(traced, ranks, names, check_cancel)
    leaf_shapes = [shape[:rank] for shape, rank in zip(program.lengths.shapes, ranks, strict=True)]
    if not symbolic_integers:
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, int):
                leaf_shapes[index] = (program.lengths.of(leaf),)
    shape_rules = ShapeRules(
        leaf_types=[None if isinstance(leaf, int) else leaf.dtype for leaf in leaves],
        leaf_shapes=leaf_shapes,
        repeatable_leaves=frozenset(index for index, leaf in enumerate(leaves) if leaf != call.leaves[index]),
        conditions=program.lengths.conditions,
        buffers=program.buffers,
    )
    return Capture(
        steps=program.steps,
        results=program.results,
        result_shapes=program.result_shapes,
        register_count=program.register_count,
        effects=traced.effects,
        linears=program.linears,
        weights_read=program.weights_read,
        called_paths=traced.called_paths,
        shape_rules=shape_rules,
        baked=baked_into_graph(call),
        reads=reads,
        values_read=traced.reading.values,
        held=traced.held,
        is_convolutional=traced.is_convolutional,
    )
