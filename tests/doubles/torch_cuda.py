"""torch.cuda on the CPU. Work runs at once, and vector clocks show whether real streams would have been ordered."""

import collections
import contextlib
import itertools
import sys
import threading
import time
import weakref

import torch

from tests.doubles.machine import state

counts = collections.Counter()
launches = []
"""The stream of each run of a plan."""
_streams, _blocks, _local, _handles = {}, {}, threading.local(), itertools.count(1)
_latest = [None]
activation_blocks, stranded = set(), []
"""Addresses that a context was given to work in, and those of them that are freed but still in torch's cache."""
for_one_call = set()
"""Allocations that are meant to go back to torch's cache after one call."""


class Stream:
    def __init__(self, device=None, default=False):
        self.cuda_stream = 0 if default else next(_handles)
        self.clock, self.capturing = collections.Counter(), None
        _streams[self.cuda_stream] = self

    def now(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event.clock

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        assert self.capturing is None, "a capturing stream cannot be synchronized"
        counts["synchronize"] += 1


_default = Stream(default=True)


def work(stream):
    """All work touches shared buffers, so it must be ordered after the work before it."""
    assert _latest[0] is None or _latest[0] <= (stream.clock | _settled), "this stream has not waited for earlier work"
    stream.clock[stream.cuda_stream] += 1
    _latest[0] = stream.now()


_settled = collections.Counter()


class Event:
    def __init__(self, enable_timing=False):
        self.timing, self.passed = enable_timing, False

    def record(self, stream):
        self.clock, self.time, self.launches = stream.now(), time.perf_counter(), len(launches)

    def synchronize(self):
        self.passed = True

    def elapsed_time(self, end):
        assert self.timing and end.timing and end.passed, "events must be timed, and synchronized before they are read"
        if pretended := state().get("milliseconds"):
            return pretended["plan" if end.launches > self.launches else "torch"]
        return 1000 * (end.time - self.time)


class CUDAGraph:
    def capture_begin(self, capture_error_mode):
        assert current_stream().cuda_stream, "the default stream cannot be captured"
        self.launches = current_stream().capturing = []

    def capture_end(self):
        current_stream().capturing = None
        counts["capture"] += 1

    def replay(self):
        counts["replay"] += 1
        for launch in self.launches:
            launch(current_stream())


def is_available():
    return state()["fault"] != "cpu torch"


def current_stream(device=None):
    return getattr(_local, "stream", _default)


@contextlib.contextmanager
def stream(chosen):
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


@contextlib.contextmanager
def device(index):
    before, _local.device = current_device(), index
    try:
        yield
    finally:
        _local.device = before


def current_device():
    return getattr(_local, "device", None)


def empty_cache():
    stranded.clear()


def _freed(address):
    _blocks.pop(address, None)
    for_one_call.discard(address)
    if address in activation_blocks:
        activation_blocks.remove(address)
        stranded.append(address)


def allocated():
    return sum(size for size, _ in _blocks.values())


def mem_get_info(index):
    return 24 * 2**30 - allocated(), 24 * 2**30


def stream_of(handle):
    return _streams[handle]


def owns(address, size):
    if address in _blocks and size <= _blocks[address][0]:
        return True
    return any(start <= address and address + size <= start + length for start, (length, _) in list(_blocks.items()))


def block_of(address):
    """Return the start of the allocation that holds this address."""
    return next((start for start, (length, _) in list(_blocks.items()) if start <= address < start + length), address)


def track(tensor):
    """Count a tensor that was made by torch itself as being on the GPU, for as long as it lives."""
    storage = tensor.untyped_storage()
    if not owns(tensor.data_ptr(), tensor.nbytes):
        _blocks[storage.data_ptr()] = (storage.nbytes(), weakref.finalize(storage, _freed, storage.data_ptr()))


def install(module, assign):
    allocate, drain, addresses_of = module.Device.allocate, module.Device.drain, module.Device.addresses_of

    def tracked(self, shape, dtype, for_inference=False):
        tensor = allocate(self, shape, dtype, for_inference)
        with torch.inference_mode(for_inference):
            tensor.view(torch.uint8).fill_(255)  # NaN, until it is written
        address = tensor.data_ptr()
        _blocks[address] = (tensor.nbytes, weakref.finalize(tensor.untyped_storage(), _freed, address))
        return tensor

    def for_a_call(self, shape, dtype):
        if state()["fault"] == "no working memory":
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        tensor = tracked(self, shape, dtype)
        for_one_call.add(tensor.data_ptr())
        return tensor

    def on_the_gpu(self, tensors, copies):
        for tensor in tensors:
            track(tensor)
        return addresses_of(self, tensors, copies)

    def drained(self):
        drain(self)
        _settled.update((self._caller.clock | self.side_stream.clock) - _settled)

    _latest[0] = None
    counts.clear()
    activation_blocks.clear()
    stranded.clear()
    assign(module, "cuda", sys.modules[__name__])
    assign(module, "torch_device", lambda index: torch.device("cpu"))
    assign(module.Device, "allocate", tracked)
    assign(module.Device, "empty", for_a_call)
    assign(module.Device, "addresses_of", on_the_gpu)
    assign(module.Device, "drain", drained)
