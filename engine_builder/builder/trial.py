"""Try a new plan on the GPU, in a child process, before it is published."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engine_builder.builder.steps import GRAPH_FILE, load_plugin_libraries
from engine_builder.cache.jobs import Job
from engine_builder.cache.lookup import engine_with_files
from engine_builder.cache.store import Store
from engine_builder.core.errors import BuildError, UnsupportedSystemError
from engine_builder.core.events import Reporter
from engine_builder.core.files import sha256_of
from engine_builder.models.networks.shapes import shape_at
from engine_builder.plans.fit import check_plan_runs_on
from engine_builder.plans.plan import Plan
from engine_builder.plans.target import detect_gpus
from engine_builder.plans.weight_inputs import SCALE_FORM, WeightInput

if TYPE_CHECKING:
    from engine_builder.runtime.tensorrt_runner import TensorRtRunner

_MAX_RELATIVE_DIFFERENCE = 1e-2
"""Two runs of a plan may differ by this much, which is well above the effect of fp16 sums in another order."""


def can_try_on_gpu(job: Job) -> bool:
    """Say whether the job's device exists on this machine, and is one that the plan is built for.

    A block's plan needs no trial, because its first call is compared with the block itself.
    """
    if job.captured_graph:
        return False
    devices = detect_gpus().devices
    return job.device < len(devices) and devices[job.device].capability in job.target.capabilities


def try_plan(report: Reporter, job: Job, plan: Plan, path: Path, cache_folder: Path) -> None:
    """Run a new plan on the GPU, and check that its output is finite, varied and repeatable before it is published.

    A swappable plan gets random weights, as building it needs no real ones. The kernels that TensorRT-RTX compiles for
    the trial are kept in the cache, so the plan's first user starts with them.
    """
    if not importlib.util.find_spec("torch"):
        report.warn("the plan was not tried on the GPU, as that needs torch.", job.part)
        return
    import torch

    from engine_builder.runtime.activations import Activations
    from engine_builder.runtime.device import Device
    from engine_builder.runtime.kernel_cache import kernel_file
    from engine_builder.runtime.reference import example_inputs
    from engine_builder.runtime.tensorrt_runner import TensorRtRunner

    gpu = detect_gpus().devices[job.device]
    try:
        check_plan_runs_on(plan.target, gpu, any_driver=False)
        device = Device(job.device)
    except UnsupportedSystemError as error:
        report.warn(f"the plan was not tried on the GPU. {error.problem}", job.part)
        return
    report("started", job.part, "trial")
    load_plugin_libraries(job, path.parent)
    files = [(file, sha256_of(file)) for file in (path, path.with_name(GRAPH_FILE))]
    engine = engine_with_files(plan, key="", status="built", size=0, files=files)
    kernels = kernel_file(Store(cache_folder), gpu, engine)
    runner = TensorRtRunner(engine, device, Activations(device), kernels, eager=True)
    torch.manual_seed(0)
    _set_random_weights(runner, plan)
    for index, profile in enumerate(plan.profiles):
        axes = shape_at(profile, "opt")
        call = runner.prepare(index, axes)
        inputs = list(example_inputs(plan.network, plan.precision, axes, device.torch).values())
        try:
            # The three runs are a plain launch, the capture of a CUDA graph, and its replay.
            runs = [call(inputs) for _ in range(3)]
        except UnsupportedSystemError as error:  # Another program may be holding the memory.
            report.warn(f"the plan was not tried on the GPU. {error.problem}", job.part)
            break
        for first_output, *later_outputs in zip(*runs, strict=True):
            _check_outputs(job, first_output.float(), later_outputs)
    runner.close()
    report("finished", job.part, "trial")


def _set_random_weights(runner: "TensorRtRunner", plan: Plan) -> None:
    """Fill every weight input with noise. Inputs of one layout share a tensor, so that the largest model fits."""
    import torch

    from engine_builder.runtime.runner import torch_type

    noise_by_layout: dict[object, Any] = {}
    for weight in plan.weight_inputs:
        layout = (weight.shape, weight.form, weight.channels_last)
        if layout not in noise_by_layout:
            noise = torch.randn(weight.shape) * _noise_std(weight)
            noise = noise.to(torch_type(weight.dtype(plan.precision)))
            noise_by_layout[layout] = runner.set_weight(weight, noise)
        runner.set_weight(weight, noise_by_layout[layout], shared=True)


def _noise_std(weight: WeightInput) -> float:
    """Return the standard deviation of the random values for a plain weight, for scales, or for 8-bit values."""
    if weight.form is None:
        return 0.02
    if weight.form == SCALE_FORM:
        return 1e-3
    return 20.0


def _check_outputs(job: Job, first: Any, repeats: Sequence[Any]) -> None:
    """Check one output of the plan, given its values from the first run and from later runs on the same input."""
    from engine_builder.weights.arrays import nan_error

    if not all(output.isfinite().all() for output in (first, *repeats)):
        error = nan_error("the plan", job.weights, job.precision)
        raise BuildError(f"{error.problem} It was not published.", error.remedy)
    if first.min() == first.max():
        raise BuildError("the plan gives one value everywhere, so it was not published.")
    if any((output - first).norm() > _MAX_RELATIVE_DIFFERENCE * first.norm() for output in repeats):
        raise BuildError("the plan gives other results each time for the same input, so it was not published.")
