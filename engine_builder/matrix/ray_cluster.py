"""Hand the missing parts of a matrix to a Ray cluster, and collect their outcomes."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import ray

from engine_builder.builder.build import EXPORT_MEMORY_BYTES
from engine_builder.core.errors import Error, InputError, UnsupportedSystemError
from engine_builder.core.units import format_bytes
from engine_builder.matrix import ray_tasks
from engine_builder.matrix.combinations import Combination
from engine_builder.matrix.distinct import Actions, DistinctPart, Outcome
from engine_builder.models.spec import Spec
from engine_builder.plans.target import PORTABLE_GPUS, Target

_RETRIES = 3
"""How often Ray retries a task whose worker was lost. A build that fails is an outcome, and is not tried again."""


@dataclasses.dataclass(frozen=True)
class _Resources:
    """What a task needs from the node that runs it."""

    memory: int
    gpu: bool = False
    gpu_type: str | None = None

    def submit(self, function: Any, name: str, *args: Any) -> Any:
        """Submit a task that reserves these resources, and return Ray's reference to its result."""
        # A process detects its GPUs only once, so it must not run a second task, which may be given other GPUs.
        remote_function = ray.remote(max_calls=1, max_retries=_RETRIES)(function)
        task = remote_function.options(
            name=name, memory=self.memory, num_gpus=int(self.gpu), accelerator_type=self.gpu_type
        )
        return task.remote(*args)

    def fit_on(self, node: Mapping[str, float]) -> bool:
        """Say whether a node that has these total resources could ever run the task."""
        if self.gpu and node.get("GPU", 0) < 1:
            return False
        if self.gpu_type and f"accelerator_type:{self.gpu_type}" not in node:
            return False
        return node.get("CPU", 0) >= 1 and node.get("memory", 0) >= self.memory

    def __str__(self) -> str:
        if self.gpu_type:
            processor = f"a GPU of type {self.gpu_type}"
        elif self.gpu:
            processor = "a GPU"
        else:
            processor = "a CPU"
        return f"{processor} and {format_bytes(self.memory)} of memory" if self.memory else processor


class Cluster:
    """A connected Ray cluster. A task fails if no node fits it for ``wait_seconds``."""

    def __init__(self, wait_seconds: float) -> None:
        self._wait_seconds = wait_seconds
        self._targets: dict[tuple[Spec, str | None], Target | str] = {}

    def target_of(self, combination: Combination) -> Target:
        """Ask a worker for the combination's target, since its TensorRT and its driver are the ones that count."""
        spec = Spec("sd15", backend=combination.spec.backend, gpu=combination.spec.gpu)  # Any model will do.
        request = (spec, combination.gpu_type)
        if request not in self._targets:
            resources = _Resources(memory=0, gpu=spec.backend == "tensorrt", gpu_type=combination.gpu_type)
            reference = resources.submit(ray_tasks.find_target, "detect", spec)
            results = dict(self._gather({reference: resources}))
            self._targets[request] = results[reference]
        target_or_error = self._targets[request]
        if isinstance(target_or_error, str):
            raise UnsupportedSystemError(target_or_error)
        return target_or_error

    def run(self, parts: Sequence[DistinctPart], actions: Actions) -> Generator[tuple[int, Outcome]]:
        """Build the parts, and yield the index and outcome of each as it finishes. Each graph is exported once."""
        exports = {}
        part_indices = {}
        pending = {}
        for index, part in enumerate(parts):
            assert part.combination
            if part.graph not in exports and not part.block_job:
                exporter = _Resources(EXPORT_MEMORY_BYTES)
                exports[part.graph] = exporter.submit(ray_tasks.export_part, f"export {part.part}", part, actions)
            needs_gpu = part.combination.spec.backend == "tensorrt"
            resources = _Resources(part.memory_bytes, needs_gpu, part.combination.gpu_type)
            reference = resources.submit(ray_tasks.build_part, part.label, part, actions, exports.get(part.graph))
            part_indices[reference] = index
            pending[reference] = resources
        for reference, result in self._gather(pending):
            outcome = Outcome("failed", error=result) if isinstance(result, str) else result
            yield part_indices[reference], outcome

    def _gather(self, pending: dict[Any, _Resources]) -> Iterator[tuple[Any, Any]]:
        """Yield each task's reference with its result, or with a string that says why it has none.

        A task that no node fits is cancelled after a while, since Ray would wait forever for such a node.
        """
        last_fit_time = dict.fromkeys(pending.values(), time.monotonic())
        while pending:
            finished, _ = ray.wait(list(pending), timeout=1)
            for reference in finished:
                del pending[reference]
                try:
                    yield reference, ray.get(reference)
                except ray.exceptions.RayError as error:
                    last_line = str(error).strip().splitlines()[-1]
                    yield reference, f"Ray: {last_line}"
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            now = time.monotonic()
            for resources in last_fit_time:
                if any(resources.fit_on(node) for node in nodes):
                    last_fit_time[resources] = now
            for reference, resources in list(pending.items()):
                if now - last_fit_time[resources] > self._wait_seconds:
                    ray.cancel(reference)
                    del pending[reference]
                    reason = f"No node has {resources}, and none came in {self._wait_seconds:g} s. See --ray-wait."
                    yield reference, reason


def for_workers(combination: Combination) -> Combination:
    """Rewrite a combination so that it means the same on every worker.

    Workers differ, so the backend "auto" becomes the ``rtx`` plans that any of them can build. The device becomes 0,
    which is how a task sees the GPU that Ray gives it.
    """
    spec = combination.spec
    if spec.backend == "tensorrt":
        spec = dataclasses.replace(spec, device=0)
    else:
        spec = dataclasses.replace(spec, device=0, backend="rtx", gpu=spec.gpu or PORTABLE_GPUS)
    return Combination(spec, combination.gpu_type)


@contextlib.contextmanager
def connect(address: str, wait_seconds: float) -> Iterator[Cluster]:
    """Connect to a Ray cluster. Leaving the context stops any tasks that have not finished."""
    try:
        if address != "auto":
            _check_reachable(address)
        ray.init(address, log_to_driver=False, configure_logging=False)
    except ValueError as error:
        raise InputError(f"--ray {address}: give HOST:PORT, ray://HOST:PORT or auto. {error}".rstrip()) from error
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise Error(f"Cannot reach Ray at {address}: {error}") from error
    try:
        yield Cluster(wait_seconds)
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fail at once if nothing listens at the address. Ray itself would go on trying for many minutes."""
    url = urlsplit(address if "://" in address else f"//{address}")
    if not (url.hostname and url.port):
        raise ValueError
    socket.create_connection((url.hostname, url.port), timeout=5).close()
