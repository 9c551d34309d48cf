"""One shape of a plan, with its own buffers, on an execution context.

TensorRT gets a context for each shape, as NVIDIA advises where CUDA graphs are captured. TensorRT-RTX compiles kernels
whenever it makes one, and captures by itself, so all shapes of a profile share one. All share weights and activations.
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from engine_builder.core.errors import Error
from engine_builder.plans.plan import Plan
from engine_builder.runtime.activations import Activations
from engine_builder.runtime.device import Device
from engine_builder.runtime.runner import torch_type


@dataclass
class Context:
    inner: Any
    bound: "weakref.ref[Binding] | None" = None
    """Whose shapes and addresses it has now."""
    has_weights: bool = False


class Binding:
    def __init__(
        self,
        plan: Plan,
        context: Context,
        axes: Mapping[str, int],
        check: Any,
        device: Device,
        activations: Activations,
    ) -> None:
        self._plan = plan
        self._context = context
        self._check = check
        self._device = device
        self._activations = activations
        self._inputs, self._outputs = (
            [device.allocate(tensor.shape(axes), torch_type(tensor.dtype)) for tensor in side]
            for side in (plan.inputs, plan.outputs)
        )
        self._need = 0
        self._memory = (0, 0)
        self._graph: Any = None
        self._captures = plan.target.backend == "tensorrt"
        self._runs = 0

    def run(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Call with the device current and after ``follow_caller``."""
        context = self._context
        if context.bound is None or context.bound() is not self:
            self._bind()
        elif self._memory != (self._activations.address, self._activations.size):
            self._point_at_activations()
        for buffer, value in zip(self._inputs, values, strict=True):
            if value.dim():
                buffer.copy_(value)
            else:
                buffer.fill_(value)  # a number on the host travels as a kernel argument, with no wait
        if self._captures and self._runs == 1:  # the first run of a shape does set-up work that cannot be captured
            self._graph = self._device.capture(self._capture)
        if self._graph is not None:
            self._graph.replay()
        else:
            self._check(self._device.enqueue(context.inner.execute_async_v3), "run")
        self._runs += 1
        return [buffer.clone() for buffer in self._outputs]

    def _capture(self, stream: int) -> bool:
        """Work that cannot be captured is launched plainly, so its error is no failure."""
        with contextlib.suppress(Error):
            return bool(self._check(self._context.inner.execute_async_v3(stream), "run"))
        return False

    def _bind(self) -> None:
        plan = self._plan
        context = self._context.inner
        self._context.bound = None
        for tensor, buffer in zip(plan.inputs, self._inputs, strict=True):
            self._check(context.set_input_shape(tensor.name, tuple(buffer.shape)), f"take the shape of {tensor.name}")
        for tensor, buffer in zip((*plan.inputs, *plan.outputs), (*self._inputs, *self._outputs), strict=True):
            self._check(
                context.set_tensor_address(tensor.name, buffer.data_ptr()), f"take the address of {tensor.name}"
            )
        self._need = self._check(context.update_device_memory_size_for_shapes() or None, "size its memory")
        for tensor, buffer in zip(plan.outputs, self._outputs, strict=True):
            agrees = tuple(context.get_tensor_shape(tensor.name)) == tuple(buffer.shape)
            self._check(agrees, f"agree on the shape of {tensor.name}")
        self._point_at_activations()
        self._context.bound = weakref.ref(self)

    def _point_at_activations(self) -> None:
        self._activations.reserve(self, self._need)
        self._graph = None
        self._runs = 0
        self._context.inner.set_device_memory(self._activations.address, self._activations.size)
        self._check(True, "take its memory")
        self._memory = self._activations.address, self._activations.size

    def close(self) -> None:
        self._device.drain()
        del self._graph, self._context, self._inputs, self._outputs
        self._activations.release(self)
