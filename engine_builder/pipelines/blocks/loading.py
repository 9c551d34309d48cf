"""Get and load the plans of one form of a block, and hold what is known about them."""

import contextlib
import dataclasses
import math
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from engine_builder.cache.jobs import Job
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, CancelledError, DamagedEngineError, Error, is_out_of_memory
from engine_builder.core.events import Reporter
from engine_builder.core.files import sha256_of
from engine_builder.models.networks.shapes import Profile, shape_at, takes_lengths
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.forms import Form
from engine_builder.pipelines.blocks.jobs import block_jobs, ensure_blocks
from engine_builder.pipelines.blocks.schedule import Schedule
from engine_builder.plans.fit import check_plan_runs_on, gpu_to_run_on
from engine_builder.plans.plan import Engine
from engine_builder.plans.target import choose_target
from engine_builder.runtime.block_runners import BlockRunner, OnnxBlockRunner, TensorRtBlockRunner
from engine_builder.runtime.device import Device
from engine_builder.runtime.kernel_cache import kernel_file
from engine_builder.weights.layer_format import most_demanding

RETRY_SECONDS = 300
"""A lack of memory may pass, so what has failed for that reason is tried again after this long."""
_MAX_SCHEDULES = 64


@dataclass(eq=False)
class BlockPlan:
    """The plans of one form on one device, and how they have fared against the block that they were captured from."""

    form: Form
    engines: list[Engine]
    runners: list[BlockRunner]
    fault: str = ""
    """Why it may not run any more, if it has failed or given a wrong result."""
    error: float | None = None
    """The largest relative error that a comparison has found."""
    checked: set[Hashable] = field(default_factory=set)
    """The kinds of call in which it has matched some layer."""
    checked_layers: dict[Hashable, weakref.WeakSet[torch.nn.Module]] = field(
        default_factory=lambda: defaultdict(weakref.WeakSet)
    )
    """The layers that it has matched, for each kind of call."""
    _schedules: dict[Hashable, Schedule] = field(default_factory=dict)

    @property
    def profile(self) -> Profile:
        return {axis: bounds for engine in self.engines for axis, bounds in engine.profiles[0].items()}

    def takes(self, axes: Mapping[str, int]) -> bool:
        return all(_takes(engine, axes) for engine in self.engines)

    @contextlib.contextmanager
    def compiling_at_once(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for runner in dict.fromkeys(self.runners):
                stack.enter_context(runner.compiling_at_once())
            yield

    def schedule_at(self, axes: Mapping[str, int], device: torch.device) -> Schedule:
        """Return the one schedule for these lengths, so that the runners see when the lengths have not changed."""
        key = (*axes.items(), device)
        if key not in self._schedules:
            if len(self._schedules) >= _MAX_SCHEDULES:
                self._schedules.clear()
            self._schedules[key] = Schedule(self.form.capture, self.engines, self.runners, axes, device)
        return self._schedules[key]


def _takes(engine: Engine, axes: Mapping[str, int]) -> bool:
    """An input may be as long as the difference of two axes, so its own lengths count as well as theirs."""
    profile = engine.profiles[0]
    ends = (shape_at(profile, "min"), axes, shape_at(profile, "max"))
    lengths = (each for tensor in engine.inputs for each in zip(*map(tensor.shape, ends), strict=True))
    return takes_lengths(profile, axes) and all(least <= length <= most for least, length, most in lengths)


class Failure(NamedTuple):
    """Why a form has no plans for the lengths in a profile."""

    profile: Profile
    error: Error
    retry_at: float


OnMiss = Literal["build", "torch", "raise"]
"""What to do about a plan that is neither cached nor in the remote."""


class PlanLoader:
    """The loaded plans of one accelerated model."""

    def __init__(self, spec: Spec, store: Store, runtime: str, on_miss: OnMiss, report: Reporter) -> None:
        self._spec = spec
        self._store = store
        self._runtime = runtime
        self._on_miss = on_miss
        self._build = on_miss == "build"
        self._report = report
        self._devices: dict[int, tuple[Device, threading.Lock]] = {}
        self._runners: dict[Hashable, BlockRunner] = {}
        self._plans: dict[Hashable, list[BlockPlan]] = defaultdict(list)
        self._failures: dict[Hashable, list[Failure]] = defaultdict(list)

    def device_at(self, index: int) -> Device:
        if index not in self._devices:
            gpu_to_run_on(index)
            self._devices[index] = (Device(index), threading.Lock())
        return self._devices[index][0]

    def loaded(self, form: Form, axes: Mapping[str, int], index: int) -> BlockPlan | None:
        return next((plan for plan in self._plans[form, index] if plan.takes(axes)), None)

    def load(self, name: str, form: Form, axes: Mapping[str, int], index: int) -> BlockPlan | Failure:
        """Return plans that take these lengths, or else the reason why there are none."""
        if plan := self.loaded(form, axes, index):
            return plan
        failures = self._failures[form, index]
        for failure in failures:
            if takes_lengths(failure.profile, axes) and time.monotonic() < failure.retry_at:
                return failure
        spec = dataclasses.replace(self._spec, device=index)
        jobs: list[Job] = []
        try:
            jobs = block_jobs(name, form, axes, spec, choose_target(spec, most_demanding(form.formats.values())))
            plan = self._load_jobs(form, jobs, spec)
            if not plan.takes(axes):  # The cache compares only the axes.
                plan = self._load_jobs(form, [replace(job, exact=True) for job in jobs], spec)
        except CancelledError:
            raise
        except Error as error:
            # Another plan in the cache may take other lengths, but a build that has failed would fail again.
            profiles = [(job.profiles if self._build else job.needed)[0] for job in jobs]
            failed = {axis: bounds for profile in profiles for axis, bounds in profile.items()}
            retry_at = time.monotonic() + RETRY_SECONDS if is_out_of_memory(error) else math.inf
            failure = Failure(failed, error.without_traceback(), retry_at)
            if not (self._on_miss == "raise" and isinstance(error, CacheMissError)):  # The plan may yet be built.
                failures.append(failure)
            return failure
        self._plans[form, index].append(plan)
        return plan

    def _load_jobs(self, form: Form, jobs: list[Job], spec: Spec) -> BlockPlan:
        engines = self._ensure(jobs, spec)
        try:
            runners = [self._runner_of(engine, spec.device) for engine in engines]
        except DamagedEngineError:
            for engine in engines:
                if engine.path.is_relative_to(self._store.blobs):  # Nothing is removed from a bundle.
                    _discard_damaged_files(engine)
            engines = self._ensure(jobs, spec)
            runners = [self._runner_of(engine, spec.device) for engine in engines]
        return BlockPlan(form, engines, runners)

    def _ensure(self, jobs: list[Job], spec: Spec) -> list[Engine]:
        """A builder needs memory on the GPU, which the host may have filled. A portable plan is built with none."""
        target = jobs[0].target
        if target.gpu and self._runtime == "tensorrt":
            self.device_at(spec.device).release_cached()
        try:
            return list(ensure_blocks(self._store, spec, jobs, self._build, self._report).values())
        except Error as error:
            if not (target.backend == "rtx" and target.gpu and is_out_of_memory(error)):
                raise
        portable = replace(target, gpu=None, multiprocessors=None)
        return self._ensure([replace(job, target=portable) for job in jobs], spec)

    def _runner_of(self, engine: Engine, index: int) -> BlockRunner:
        key = (engine.key, index)
        if key not in self._runners and self._runtime == "onnx":
            self._runners[key] = OnnxBlockRunner(engine)
        elif key not in self._runners:
            gpu = gpu_to_run_on(index)
            check_plan_runs_on(engine.target, gpu, self._spec.any_driver)
            device, lock = self._devices[index]
            self._runners[key] = TensorRtBlockRunner(engine, device, kernel_file(self._store, gpu, engine), lock)
        return self._runners[key]

    def check_again(self) -> None:
        """Have each plan compared with a block again at its next call."""
        for plans in self._plans.values():
            for plan in plans:
                plan.checked.clear()

    def forget_passing_failures(self) -> None:
        for failures in self._failures.values():
            failures[:] = [failure for failure in failures if failure.retry_at == math.inf]

    def close(self) -> None:
        for plans in self._plans.values():
            for plan in plans:
                plan.runners.clear()
                plan._schedules.clear()
        self._plans.clear()
        while self._runners:
            self._runners.popitem()[1].close()


def _discard_damaged_files(engine: Engine) -> None:
    for path, sha256 in engine.files():
        with contextlib.suppress(OSError):
            if sha256_of(path) != sha256:
                path.unlink()
