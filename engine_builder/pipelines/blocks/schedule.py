"""Run the steps of a captured block at one set of lengths. All that its layers have in common is worked out once."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.arguments import unflatten
from engine_builder.graphs.capture.attention import HostValue
from engine_builder.graphs.capture.capture import Capture
from engine_builder.graphs.capture.lengths import SymbolicShape, evaluate
from engine_builder.graphs.capture.steps import Attention, Call, Piece, Register, Submodule
from engine_builder.plans.plan import Engine
from engine_builder.plans.weight_inputs import BLOCK_SCALES_FORM, INPUT_SCALE_FORM, SCALE_FORM
from engine_builder.runtime.block_runners import BlockRunner, BlockShapes
from engine_builder.runtime.runner import torch_type

Attend = Callable[[Attention, tuple[Any, ...], dict[str, Any]], Any]
"""This answers a call of attention."""
_SCALE_ATTRIBUTES = {SCALE_FORM: "scales", INPUT_SCALE_FORM: "input_scale", BLOCK_SCALES_FORM: "block_scales"}
"""Where a quantized weight keeps each of its scales."""


def attend_in_the_host(attention: Attention, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return attention.function.read()(*args, **kwargs)


class _Frame(NamedTuple):
    """One run."""

    registers: list[Any]
    modules: Mapping[str, torch.nn.Module]
    attend: Attend


class Schedule:
    """A capture's steps, with their plans loaded and their shapes known."""

    def __init__(
        self,
        capture: Capture,
        engines: Sequence[Engine],
        runners: Sequence[BlockRunner],
        axes: Mapping[str, int],
        device: torch.device,
    ) -> None:
        self._results = capture.results
        self._registers: list[Any] = [None] * capture.register_count
        self._steps: list[_PieceStep | _CallStep] = []
        plans = zip(engines, runners, strict=True)
        for step in capture.steps:
            if isinstance(step, Piece):
                inputs = [
                    each if isinstance(each, int) else self._add_length(axes[each], device) for each in step.inputs
                ]
                self._steps.append(_PieceStep(step, inputs, *next(plans), axes, device))
            else:
                self._steps.append(_CallStep(step, axes, device))
        read_later = set(capture.results)
        for bound in reversed(self._steps):
            bound.last_reads = [index for index in bound.reads if index not in read_later]
            read_later.update(bound.reads)

    def _add_length(self, length: int, device: torch.device) -> int:
        self._registers.append(torch.empty(length, dtype=torch.int32, device=device))
        return len(self._registers) - 1

    def run(self, inputs: list[Any], modules: Mapping[str, torch.nn.Module], attend: Attend) -> list[torch.Tensor]:
        """Run the steps on the values of the first registers. Each is dropped from that list after its last use."""
        inputs += self._registers[len(inputs) :]
        frame = _Frame(inputs, modules, attend)
        for step in self._steps:
            step.run(frame)
        return [frame.registers[index] for index in self._results]


def _shape_at(shape: SymbolicShape, axes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(int(evaluate(length, axes)) for length in shape)


class _PieceStep:
    def __init__(
        self,
        piece: Piece,
        inputs: list[int],
        engine: Engine,
        runner: BlockRunner,
        axes: Mapping[str, int],
        device: torch.device,
    ) -> None:
        self._runner = runner
        self._device = device
        self._outputs = piece.outputs
        self._inputs = inputs + [piece.weights[weight.sources[0]] for weight in engine.weight_inputs]
        self._first_weight = len(inputs)
        self._quantized_parts = [
            (position, _SCALE_ATTRIBUTES.get(weight.form, "stored_values"))
            for position, weight in enumerate(engine.weight_inputs, len(inputs))
            if weight.form
        ]
        self._narrowed = [position for position, index in enumerate(self._inputs) if index in piece.in_fp64]
        self._widened = [index for index in piece.outputs if index in piece.in_fp64]
        self._shapes = BlockShapes(
            inputs=[tensor.shape(axes) for tensor in engine.inputs],
            declared_outputs=[tensor.shape(axes) for tensor in engine.outputs],
            outputs=[
                (_shape_at(shape, axes), torch_type(tensor.dtype))
                for shape, tensor in zip(piece.output_shapes, engine.outputs, strict=True)
            ],
        )
        self.reads = inputs
        self.last_reads: list[int] = []

    def run(self, frame: _Frame) -> None:
        registers = frame.registers
        tensors = [registers[index] for index in self._inputs]
        for position, part in self._quantized_parts:
            tensors[position] = getattr(tensors[position], part)
        for position in self._narrowed:
            tensors[position] = tensors[position].float()
        weights = tensors[self._first_weight :]
        if [weight.device for weight in weights] != [self._device] * len(weights):
            raise CaptureError(f"some of its weights are not on {self._device}, where its arguments are")
        for index, output in zip(self._outputs, self._runner.run(self._shapes, tensors), strict=True):
            registers[index] = output
        for index in self._widened:
            registers[index] = registers[index].double()
        for index in self.last_reads:
            registers[index] = None


class _CallStep:
    def __init__(self, call: Call, axes: Mapping[str, int], device: torch.device) -> None:
        self._call = call
        self._leaves = [_constant_at(leaf, axes, device) for leaf in call.leaves]
        self._varying = [
            each for each in enumerate(call.leaves) if isinstance(each[1], Register | Submodule | HostValue)
        ]
        callee = call.callee
        self._result_form = (callee.dtype, _shape_at(callee.shape, axes)) if isinstance(callee, Attention) else None
        self.reads = call.inputs
        self.last_reads: list[int] = []

    def _arguments(self, frame: _Frame) -> Any:
        leaves = self._leaves.copy()
        for position, leaf in self._varying:
            if type(leaf) is Register:
                leaves[position] = frame.registers[leaf.index]
            else:
                leaves[position] = frame.modules[leaf.path] if type(leaf) is Submodule else leaf.read()
        return unflatten(self._call.structure, iter(leaves))

    def run(self, frame: _Frame) -> None:
        args, kwargs = self._arguments(frame)
        for index in self.last_reads:  # The host's attention may free Q, K and V as soon as it has converted them.
            frame.registers[index] = None
        callee = self._call.callee
        if not isinstance(callee, Attention):
            frame.registers[self._call.output] = callee(*args, **kwargs)
            return
        result = frame.attend(callee, args, kwargs)
        if not isinstance(result, torch.Tensor) or (result.dtype, result.shape) != self._result_form:
            raise CaptureError("its attention returns another type or shape than is usual")
        frame.registers[self._call.output] = result


def _constant_at(leaf: Any, axes: Mapping[str, int], device: torch.device) -> Any:
    """Return an argument as it is at these lengths. Every block is traced as if on the CPU."""
    if isinstance(leaf, sympy.Basic):
        number = evaluate(leaf, axes)
        return int(number) if number.is_Integer else float(number)
    if isinstance(leaf, torch.Tensor):
        return leaf.to(device)
    return device if isinstance(leaf, torch.device) else leaf
