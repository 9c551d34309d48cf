"""Run a block's plan on tensors that belong to the host. Its weights are bound anew on every call."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from engine_builder.cache.hints import HintFile
from engine_builder.models.networks.block import Block
from engine_builder.plans.plan import Engine
from engine_builder.runtime.device import Device
from engine_builder.runtime.loaded_plan import LoadedPlan


@dataclass(eq=False)
class BlockShapes:
    """The shapes of a plan's inputs and outputs in one kind of call."""

    inputs: list[tuple[int, ...]]
    declared_outputs: list[tuple[int, ...]]
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    """The shape in which each output is returned, which has the same elements as the declared one, and its type."""


class BlockRunner(Protocol):
    """One block's plan, loaded by a runtime."""

    def run(self, shapes: BlockShapes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the plan on its inputs followed by its weights, and return new tensors. None of them is kept."""

    def compiling_at_once(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which a new shape waits for its fast kernels, so that it can be timed."""

    def close(self) -> None:
        """Free everything. The runner cannot be used again."""


def _input_names(engine: Engine) -> list[str]:
    return [tensor.name for tensor in engine.inputs] + [weight.name for weight in engine.weight_inputs]


def _as_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """Read the same memory as if its second axis were its last."""
    rows, channels, *others = tensor.shape
    return tensor.view(rows, *others, channels).movedim(-1, 1)


def _channels_last(engine: Engine) -> tuple[list[int], list[int]]:
    """Return the positions of the inputs, and those of the outputs, that the plan has in that layout."""
    assert isinstance(engine.network, Block)
    names = engine.network.channels_last
    inputs, outputs = (
        [at for at, each in enumerate(side) if each.name in names] for side in (engine.inputs, engine.outputs)
    )
    return inputs, outputs


class TensorRtBlockRunner:
    """A ``BlockRunner`` on a GPU.

    Working memory comes from torch's allocator for one call at a time, so the host's other layers can use it too.
    Addresses thus change between calls, which is why there are no CUDA graphs here.
    """

    def __init__(self, engine: Engine, device: Device, kernels: HintFile, lock: threading.Lock) -> None:
        """``lock`` is shared by all the runners of the device."""
        self._engine = engine
        self._device = device
        self._lock = lock
        self._names = [*_input_names(engine), *(tensor.name for tensor in engine.outputs)]
        self._moved_inputs, self._moved_outputs = _channels_last(engine)
        self._shapes: BlockShapes | None = None
        self._activation_bytes = 0
        self._run_count = 0
        with lock, device.current():
            self._loaded = LoadedPlan(engine, device, kernels, eager=False, cuda_graphs=False)
            self._context = self._loaded.new_context(0)

    @contextlib.contextmanager
    def compiling_at_once(self) -> Iterator[None]:
        """TensorRT-RTX otherwise compiles in the background. It takes that choice only when it makes a context."""
        if self._engine.target.backend != "rtx":
            yield
            return
        with self._lock, self._device.current():
            usual, self._context, self._shapes = self._context, self._loaded.new_eager_context(), None
        try:
            yield
        finally:
            with self._lock, self._device.current():
                self._device.drain()
                self._context, self._shapes = usual, None
                self._loaded.save_kernels()

    def run(self, shapes: BlockShapes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self._device
        check = self._loaded.check
        with self._lock, device.current():
            context = self._context
            device.follow_caller()
            if shapes is not self._shapes:
                self._set_shapes(shapes)
            outputs = [device.empty(shape, dtype) for shape, dtype in shapes.outputs]
            activations = device.empty((self._activation_bytes,), torch.uint8)
            copies: list[torch.Tensor] = []
            in_memory = [*tensors, *outputs]
            for position in self._moved_inputs:
                in_memory[position] = tensors[position].movedim(1, -1)
            addresses = device.addresses_of(in_memory, copies)
            check(all(map(context.set_tensor_address, self._names, addresses)), "take the address of a tensor")
            context.set_device_memory(activations.data_ptr(), self._activation_bytes)
            check(True, "take its memory")  # That call returns nothing, so a failure shows only in the log.
            # The caller's stream waits for this work, so torch may hand out the memory again as soon as it is freed.
            check(device.enqueue(context.execute_async_v3), "run")
            for position in self._moved_outputs:
                outputs[position] = _as_channels_last(outputs[position])
            self._run_count += 1
            self._loaded.save_kernels_if_due(self._run_count)
        return outputs

    def _set_shapes(self, shapes: BlockShapes) -> None:
        check = self._loaded.check
        self._shapes = None
        for tensor, shape in zip(self._engine.inputs, shapes.inputs, strict=True):
            check(self._context.set_input_shape(tensor.name, shape), f"take the shape of {tensor.name}")
        activation_bytes = check(self._context.update_device_memory_size_for_shapes(), "size its memory")
        for tensor, shape in zip(self._engine.outputs, shapes.declared_outputs, strict=True):
            check(tuple(self._context.get_tensor_shape(tensor.name)) == shape, f"agree on the shape of {tensor.name}")
        self._activation_bytes = max(1, activation_bytes)  # An empty tensor has no address.
        self._shapes = shapes

    def close(self) -> None:
        with self._lock, self._device.current():
            self._device.drain()
            del self._context
            self._loaded.close()


class OnnxBlockRunner:
    """A ``BlockRunner`` that runs the plan's graph on the CPU, wherever the tensors are."""

    def __init__(self, engine: Engine) -> None:
        from engine_builder.runtime.onnx_runner import load_onnx_session

        self._engine = engine
        self._session = load_onnx_session(engine)

    def run(self, shapes: BlockShapes, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        from engine_builder.runtime.onnx_runner import as_onnx_input

        engine = self._engine
        # An NVFP4 matrix has two values in each byte.
        weight_shapes = [(weight.shape[0], -1) if weight.form else weight.shape for weight in engine.weight_inputs]
        declared_shapes = [*shapes.inputs, *weight_shapes]
        feeds = {
            name: as_onnx_input(tensor.detach().reshape(shape))
            for name, tensor, shape in zip(_input_names(engine), tensors, declared_shapes, strict=True)
        }
        results = self._session.run([tensor.name for tensor in engine.outputs], feeds)
        outputs = [
            torch.from_numpy(result).to(tensors[0].device, dtype).reshape(shape)
            for result, (shape, dtype) in zip(results, shapes.outputs, strict=True)
        ]
        for position in _channels_last(engine)[1]:  # The host then meets the strides that it would on a GPU.
            outputs[position] = outputs[position].contiguous(memory_format=torch.channels_last_3d)
        return outputs

    def compiling_at_once(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self) -> None:
        del self._session
