"""Run build tasks in parallel, within the memory and the GPU that all of them share."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from engine_builder.core.events import Event, Reporter

T = TypeVar("T")


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Return the bytes of RAM that are available now."""
    import psutil

    return _cap_at_container_limit(psutil.virtual_memory().available)


def total_memory() -> int:
    """Return the bytes of RAM and swap that this machine has in all."""
    import psutil

    return _cap_at_container_limit(psutil.virtual_memory().total) + int(psutil.swap_memory().total)


def _cap_at_container_limit(memory_bytes: int) -> int:
    """Apply the container's memory limit, if there is one. The machine's figures do not show it."""
    with contextlib.suppress(OSError, ValueError):
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(memory_bytes, container_limit)
    return memory_bytes


class _Reservation(NamedTuple):
    memory_bytes: int
    uses_gpu: bool


class Resources:
    """Admit the stages of builds for as long as their memory fits.

    A stage that is alone always runs. Only one stage at a time uses the GPU, as the builder times kernels on it.
    """

    def __init__(self, memory: int | None = None) -> None:
        self._memory_limit = memory
        self._memory_budget = 0
        self._reservations: list[_Reservation] = []
        self._released = threading.Condition()

    def set_memory_limit(self, memory: int) -> None:
        """Share this many bytes among the stages, instead of the memory that is free."""
        self._memory_limit = memory

    @contextlib.contextmanager
    def reserve(self, memory: int, report: Reporter, gpu: bool = False) -> Iterator[None]:
        """Wait until ``memory`` bytes are free, and the GPU too if ``gpu``. Reserve them while the block runs."""
        reservation = _Reservation(memory, gpu)
        with self._released:
            if not self._reservations:  # Free memory is measured only while no stage is using any.
                self._memory_budget = self._memory_limit or free_memory()
            while not self._can_admit(reservation):
                report.check()
                self._released.wait(0.1)
            self._reservations.append(reservation)
        try:
            yield
        finally:
            with self._released:
                self._reservations.remove(reservation)
                self._released.notify_all()

    def _can_admit(self, reservation: _Reservation) -> bool:
        if not self._reservations:
            return True
        reserved_bytes = sum(other.memory_bytes for other in self._reservations)
        if reserved_bytes + reservation.memory_bytes > self._memory_budget:
            return False
        gpu_is_busy = any(other.uses_gpu for other in self._reservations)
        return not (reservation.uses_gpu and gpu_is_busy)


RESOURCES = Resources()
"""The whole process shares this, so that builds for several threads, requests or models fit in memory together."""


def run_in_parallel(tasks: Sequence[Callable[[Reporter], T]], report: Reporter) -> Generator[tuple[int, T]]:
    """Run tasks on threads, and yield each one's index and result as it finishes.

    Events are delivered on the calling thread. The first failure is raised. That, or closing the generator, stops the
    other tasks.
    """
    # A message is either a task's event, or the index of a task that has finished.
    messages: queue.SimpleQueue[Event | int] = queue.SimpleQueue()
    stop = threading.Event()

    def on_done(index: int, _future: object) -> None:
        messages.put(index)

    with ThreadPoolExecutor(_usable_cores()) as pool:
        try:
            futures = [pool.submit(task, Reporter(messages.put, stop)) for task in tasks]
            for index, future in enumerate(futures):
                future.add_done_callback(functools.partial(on_done, index))
            unfinished = len(futures)
            while unfinished:
                report.check()
                with contextlib.suppress(queue.Empty):
                    message = messages.get(timeout=0.05)
                    if isinstance(message, Event):
                        report.send(message)
                    else:
                        unfinished -= 1
                        yield message, futures[message].result()
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
