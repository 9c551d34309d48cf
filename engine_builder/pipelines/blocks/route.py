"""Connect one kind of call of one layer to its plans: which tensors go in, and what becomes of those that come out."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.arguments import Flattened, entries_of, unflatten
from engine_builder.graphs.capture.capture import Capture
from engine_builder.graphs.capture.lengths import evaluate
from engine_builder.graphs.capture.tracing import Effects
from engine_builder.pipelines.blocks.captures import Found
from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.loading import BlockPlan
from engine_builder.pipelines.blocks.plans import Timing
from engine_builder.pipelines.blocks.schedule import Attend, attend_in_the_host


class Route:
    """All that can be worked out once for the calls of one layer that have the same shapes."""

    def __init__(self, block: HostBlock, found: Found, plan: BlockPlan, timing: Timing, call: Flattened) -> None:
        self.capture, fit, reading = found
        self.axes = fit.axes
        self.plan = plan
        self.timing = timing
        self.calls = 0
        self.is_settled = False
        """Whether there is nothing more to compare or to time."""
        self._device = device_of(call)
        self._schedule = plan.schedule_at(fit.axes, self._device)
        self._with_weights = block.weight_access(self.capture)
        self._modules = block.state.modules
        self._scale_places = [(slot.holder, slot.key) for slot in block.state.lora_scales]
        self._held = [reading.tensors[place] for place in self.capture.held]
        self.kind_of_call = (
            fit.short_axes,
            fit.broadcast_leaves,
            tuple(call.leaves[index].is_contiguous() for index, _ in self.capture.effects.overwritten),
            torch.is_grad_enabled(),
            block.has_loras,
        )
        """Tracing does not see what code does in these cases, such as a length of 1. Each of them is compared."""
        for leaf in call.leaves:
            if attributes := self.capture.reads.names.intersection(getattr(leaf, "__dict__", ())):
                raise CaptureError(f"it reads the attribute {min(attributes)} of a tensor that it is given")
        self._special_leaves = [
            (index, fit.axes["batch"] if index in fit.broadcast_leaves else 0)
            for index, leaf in enumerate(call.leaves)
            if not isinstance(leaf, int)
            and (index in fit.broadcast_leaves or leaf.is_complex() or leaf.device != self._device)
        ]
        self._has_complex_outputs = any(dtype.is_complex for dtype in self.capture.effects.output_types)

    def run(self, leaves: Sequence[Any], attend: Attend = attend_in_the_host) -> list[torch.Tensor]:
        """Run the plans on a call's leaves and on the layer's weights as they are now."""
        return self._run_on(list(leaves), attend)

    def run_for_good(self, call: Flattened) -> list[torch.Tensor]:
        """Run the plans for the last time on this call. Frame caches are taken out of it, to be freed on the way."""
        inputs, effects = list(call.leaves), self.capture.effects
        if effects.released:
            call.give_up(effects.released, effects.stores)
        return self._run_on(inputs, attend_in_the_host)

    def _run_on(self, inputs: list[Any], attend: Attend) -> list[torch.Tensor]:
        for index, _ in self.capture.effects.overwritten:
            _check_lies_apart(inputs[index], [*inputs[:index], *inputs[index + 1 :], *self._held])
        for index, rows in self._special_leaves:
            leaf = inputs[index].to(self._device)
            leaf = torch.view_as_real(leaf.resolve_conj()) if leaf.is_complex() else leaf
            inputs[index] = leaf.expand(rows, *leaf.shape[1:]) if rows else leaf
        outputs = self._with_weights(functools.partial(self._run_with, inputs, attend))
        if self._has_complex_outputs:
            pairs = zip(outputs, self.capture.effects.output_types, strict=True)
            outputs = [torch.view_as_complex(output) if dtype.is_complex else output for output, dtype in pairs]
        for index, order in self.capture.effects.axis_orders.items():
            outputs[index] = outputs[index].permute(order).contiguous().movedim(list(range(len(order))), order)
        return outputs

    def _run_with(self, inputs: list[Any], attend: Attend, weights: Sequence[Any]) -> list[torch.Tensor]:
        inputs += weights
        if self._scale_places:
            inputs.append(_lora_scales([holder[key] for holder, key in self._scale_places], self._device))
        inputs += [tensor.to(self._device) for tensor in self._held]
        return self._schedule.run(inputs, self._modules, attend)


def _check_lies_apart(written: torch.Tensor, others: list[Any]) -> None:
    """A plan reads all its inputs before it writes, and torch may not."""
    start, end = _extent(written)
    for other in others:
        if not isinstance(other, int) and other.device == written.device:
            other_start, other_end = _extent(other)
            if start < other_end and other_start < end:
                raise CaptureError("it changes an argument that shares its memory with another")


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def device_of(call: Flattened) -> torch.device:
    """Return where a call's main tensors are. torch lets single numbers stay on the CPU."""
    devices = [leaf.device for leaf in call.leaves if not isinstance(leaf, int)]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _lora_scales(scales: list[Any], device: torch.device) -> torch.Tensor:
    """For hot swapping, PEFT keeps them in tensors that it changes in place."""
    if torch.Tensor in map(type, scales):
        return torch.stack([torch.as_tensor(scale, dtype=torch.float32, device=device) for scale in scales])
    return _fixed_scales(tuple(scales), device)


@functools.lru_cache(16)
def _fixed_scales(scales: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(scales, dtype=torch.float32, device=device)


def deliver(effects: Effects, call: Flattened, outputs: list[torch.Tensor]) -> Any:
    """Do to the call's arguments what the block would have done, and return what it would have returned."""
    tensors = call.leaves + outputs
    for leaf_index, source in effects.overwritten:
        call.leaves[leaf_index].copy_(tensors[source])
    result, stored_values = unflatten(effects.structure, map(tensors.__getitem__, effects.sources), [*call.objects])
    for (index, key), value in zip(effects.stores, stored_values, strict=True):
        entries_of(call.objects[index])[key] = value
    return result


def deliver_zeros(capture: Capture, axes: Mapping[str, int], call: Flattened) -> Any:
    """Answer a call without computing it."""
    outputs = []
    for symbolic_shape, dtype in zip(capture.result_shapes, capture.effects.output_types, strict=True):
        shape = [int(evaluate(length, axes)) for length in symbolic_shape]
        outputs.append(zeros(shape[:-1] if dtype.is_complex else shape, dtype, device_of(call)))
    return deliver(capture.effects, call, outputs)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """numpy's zeros cost nothing until they are touched, and torch's are written at once."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
