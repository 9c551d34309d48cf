"""The loader reaches CUDA only through this module. It uses torch, so memory and streams are the application's own."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import cuda

from engine_builder.core.errors import UnsupportedSystemError

ALIGNMENT = 256


def torch_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class Device:
    """One GPU. It orders the work of all parts, whichever threads and streams they are called from.

    The host never waits for that ordering.
    """

    def __init__(self, index: int) -> None:
        if not cuda.is_available():
            raise UnsupportedSystemError(
                f"torch {torch.__version__} cannot use the GPU.",
                "Install a CUDA build of torch, or use --runtime onnx. trt-build doctor gives the command.",
            )
        self.index = index
        self.torch = torch_device(index)
        self.side_stream = cuda.Stream(index)
        """The stream that TensorRT runs on. On the default stream it would synchronize, and could not capture."""
        self._caller = cuda.current_stream(index)
        self._ready = cuda.Event()
        self._done = cuda.Event()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which this GPU is the current one."""
        return cuda.device(self.index)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype, for_inference: bool = False) -> torch.Tensor:
        """Return an uninitialized tensor whose address is aligned as TensorRT requires."""
        size = math.prod(shape) * dtype.itemsize
        try:
            # A tensor that is made in inference mode can be written to only in that mode.
            with torch.inference_mode(for_inference):
                block = torch.empty(size + ALIGNMENT, dtype=torch.uint8, device=self.torch)
                start = -block.data_ptr() % ALIGNMENT
                return block[start : start + size].view(dtype).view(shape)
        except torch.OutOfMemoryError as error:
            raise UnsupportedSystemError(
                f"The GPU is out of memory, with {size / 1e6:.0f} MB more needed. Use a smaller size or batch."
            ) from error

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Do what ``allocate`` does in less time, for a tensor that need not outlive the caller's mode."""
        tensor = torch.empty(shape, dtype=dtype, device=self.torch)
        return self.allocate(shape, dtype) if tensor.data_ptr() % ALIGNMENT else tensor

    def addresses_of(self, tensors: Sequence[torch.Tensor], copies: list[torch.Tensor]) -> list[int]:
        """Return the addresses at which TensorRT can read the caller's tensors.

        A view that is strided or misaligned is copied. Keep ``copies`` until the work has been enqueued.
        """
        addresses = list(map(torch.Tensor.data_ptr, tensors))
        if 0 in addresses:  # An empty tensor has no address, and TensorRT needs one.
            copies.append(self.empty((1,), torch.uint8))
            addresses = [address or copies[-1].data_ptr() for address in addresses]
        if functools.reduce(operator.or_, addresses) % ALIGNMENT or not all(map(torch.Tensor.is_contiguous, tensors)):
            for index, tensor in enumerate(tensors):
                if addresses[index] % ALIGNMENT or not tensor.is_contiguous():
                    copies.append(self.empty(tuple(tensor.shape), tensor.dtype).copy_(tensor))
                    addresses[index] = copies[-1].data_ptr()
        return addresses

    def follow_caller(self) -> None:
        """Make the caller's stream wait for the last caller's, if they differ.

        Call this before touching shared buffers.
        """
        caller = cuda.current_stream(self.index)
        if caller != self._caller:
            caller.wait_stream(self._caller)
            self._caller = caller

    def enqueue(self, launch: Callable[[int], bool]) -> bool:
        """Launch on the side stream, after what the caller has queued and before what it queues next."""
        self._ready.record(self._caller)
        self.side_stream.wait_event(self._ready)
        launched = launch(self.side_stream.cuda_stream)
        self._done.record(self.side_stream)
        self._caller.wait_event(self._done)
        return launched

    def capture(self, launch: Callable[[int], bool]) -> Any:
        """Capture the work as a CUDA graph, or return None if it cannot be captured.

        The graph's ``replay`` runs on the caller's stream. ``torch.cuda.graph`` is avoided, as it would synchronize and
        empty the application's allocator.
        """
        graph = cuda.CUDAGraph()
        try:
            # Under inference mode, torch would make the state of its random numbers read-only for the application.
            with cuda.stream(self.side_stream), torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    launched = launch(self.side_stream.cuda_stream)
                finally:
                    graph.capture_end()
        except RuntimeError:
            return None
        return graph if launched else None

    def drain(self) -> None:
        """Wait for all our work, before freeing what it uses."""
        self._caller.synchronize()
        self.side_stream.synchronize()

    def release_cached(self) -> None:
        """Hand freed blocks back to the driver, where TensorRT and other processes can have them."""
        cuda.empty_cache()


def timing_event() -> Any:
    return cuda.Event(enable_timing=True)


def current_stream(index: int) -> Any:
    return cuda.current_stream(index)


def free_memory(index: int) -> int | None:
    """Return the GPU's free bytes once torch has handed its cache back, or None if torch cannot use the GPU."""
    if not cuda.is_available():
        return None
    cuda.empty_cache()
    return int(cuda.mem_get_info(index)[0])


def memory_in_use(index: int) -> int:
    """Return the GPU's used bytes as the driver sees them, so that TensorRT's own allocations count."""
    free, total = cuda.mem_get_info(index)
    return int(total - free)
