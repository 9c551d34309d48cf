"""Time a plan against the host's own code, and remember the verdict."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import torch

from engine_builder.cache.hints import HintFile
from engine_builder.cache.store import Key, Store
from engine_builder.plans.target import Gpu
from engine_builder.runtime import device as cuda_device

_TIMED_RUNS = 3
_MARGIN = 1.03
"""A plan loses only if it is slower by more than the noise of a timing."""


class Times(msgspec.Struct, frozen=True):
    """The time of one call of a block, in milliseconds."""

    plan_ms: float
    torch_ms: float

    @property
    def torch_is_faster(self) -> bool:
        return _MARGIN * self.torch_ms < self.plan_ms

    def describe_loss(self) -> str:
        return f"torch is faster on this GPU ({self.torch_ms:.3g} ms against {self.plan_ms:.3g} ms)"


def time_both(run_plan: Callable[[], object], run_torch: Callable[[], object], device_index: int) -> Times:
    """Time both with CUDA events, after a run to warm each up. They take turns, and the best run of each counts."""
    runs = range(1 + _TIMED_RUNS)
    _warm_up, *rounds = [(_time(run_plan, device_index), _time(run_torch, device_index)) for _ in runs]
    return Times(*map(min, zip(*rounds, strict=True)))


def best_time(run: Callable[[], object], device_index: int) -> float:
    """Return the least time of a few runs, in milliseconds, for work that cannot share the GPU with its rival."""
    _warm_up, *times = [_time(run, device_index) for _ in range(1 + _TIMED_RUNS)]
    return min(times)


class Stopwatch:
    """This adds up the GPU's time for stretches of work on the current stream."""

    def __init__(self, device_index: int) -> None:
        self._stream = cuda_device.current_stream(device_index)
        self._stretches: list[tuple[Any, Any]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        start, end = cuda_device.timing_event(), cuda_device.timing_event()
        start.record(self._stream)
        yield
        end.record(self._stream)
        self._stretches.append((start, end))

    def milliseconds(self) -> float:
        for _, end in self._stretches:
            end.synchronize()
        return sum(float(start.elapsed_time(end)) for start, end in self._stretches)


def _time(run: Callable[[], object], device_index: int) -> float:
    stopwatch = Stopwatch(device_index)
    with stopwatch.running():
        run()
    return stopwatch.milliseconds()


class Verdict(msgspec.Struct, frozen=True):
    error: float
    times: Times


class VerdictFile:
    """The verdict on one plan. It holds for one model of GPU, one driver, and one version of TensorRT and of torch."""

    def __init__(self, store: Store, gpu: Gpu, subject: Mapping[str, Any]) -> None:
        """``subject`` says which plan was timed, and on what."""
        identity = {**subject, "gpu": gpu.name, "driver": gpu.driver, "torch": str(torch.__version__)}
        self._file = HintFile(store, Key("verdict", identity))

    def read(self) -> Verdict | None:
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(self._file.read(), type=Verdict)
        return None

    def write(self, verdict: Verdict) -> None:
        self._file.merge(lambda _: msgspec.json.encode(verdict))
