"""All that the loader asks of CUDA, through torch, so that its memory and streams are the application's own."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import cuda

from engine_builder.core.errors import UnsupportedSystemError

ALIGNMENT = 256


def torch_device(index: int) -> torch.device:
    return torch.device("cuda", index)


class Device:
    """Orders the work of all parts, whichever threads and streams they are called from. The host never waits for it."""

    def __init__(self, index: int) -> None:
        if not cuda.is_available():
            raise UnsupportedSystemError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build of torch, or use --runtime onnx."
            )
        self.index = index
        self.torch = torch_device(index)
        self.side = cuda.Stream(index)
        """TensorRT synchronizes when it is given the default stream, and cannot capture on it, so it gets this one."""
        self._caller = cuda.current_stream(index)
        self._ready = cuda.Event()
        self._done = cuda.Event()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return cuda.device(self.index)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        try:
            with torch.inference_mode(False):  # or it could be written to only in inference mode
                block = torch.empty(size + ALIGNMENT, dtype=torch.uint8, device=self.torch)
                start = -block.data_ptr() % ALIGNMENT
                return block[start : start + size].view(dtype).view(shape)
        except torch.OutOfMemoryError as error:
            raise UnsupportedSystemError(
                f"The GPU is out of memory, with {size / 1e6:.0f} MB more needed. Use a smaller size or batch."
            ) from error

    def follow_caller(self) -> None:
        """Call before touching shared buffers. If the last caller used another stream, this one waits for it."""
        caller = cuda.current_stream(self.index)
        if caller != self._caller:
            caller.wait_stream(self._caller)
            self._caller = caller

    def enqueue(self, launch: Callable[[int], bool]) -> bool:
        """Launch on the side stream, after what the caller has queued and before what it queues next."""
        self._ready.record(self._caller)
        self.side.wait_event(self._ready)
        launched = launch(self.side.cuda_stream)
        self._done.record(self.side)
        self._caller.wait_event(self._done)
        return launched

    def capture(self, launch: Callable[[int], bool]) -> Any:
        """A graph whose ``replay`` runs on the caller's stream, or None if this work cannot be captured.

        ``torch.cuda.graph`` is avoided, as it would synchronize and empty the application's allocator.
        """
        graph = cuda.CUDAGraph()
        try:
            # Under inference mode, torch would make the state of its random numbers read-only for the application.
            with cuda.stream(self.side), torch.inference_mode(False):
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    launched = launch(self.side.cuda_stream)
                finally:
                    graph.capture_end()
        except RuntimeError:
            return None
        return graph if launched else None

    def drain(self) -> None:
        """Wait for all our work, before freeing what it uses."""
        self._caller.synchronize()
        self.side.synchronize()

    def release_cached(self) -> None:
        """Hand freed blocks back to the driver, where TensorRT and other processes can have them."""
        cuda.empty_cache()


def timing_event() -> Any:
    return cuda.Event(enable_timing=True)


def current_stream(index: int) -> Any:
    return cuda.current_stream(index)


def memory_in_use(index: int) -> int:
    """As the driver sees it, so that TensorRT's own allocations count."""
    free, total = cuda.mem_get_info(index)
    return int(total - free)
