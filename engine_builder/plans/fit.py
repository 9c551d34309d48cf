"""Check whether a plan can run on this machine, both before it is built and before it is loaded."""

from msgspec.structs import replace

from engine_builder.core.errors import UnsupportedSystemError
from engine_builder.models.spec import RTX_GPUS
from engine_builder.plans.target import (
    BACKEND_MODULES,
    Gpu,
    Target,
    detect_gpus,
    find_obstacle,
    gpu_at,
    installed_builder,
    require_builder,
    tensorrt_target,
    unsupported_gpu_message,
)

_MATCHING_FIELDS = ("version", "gpu", "multiprocessors", "cuda", "os", "cpu")
"""These fields of a plan's target must be the same on the machine that runs it."""


def check_plan_runs_on(target: Target, gpu: Gpu, any_driver: bool) -> None:
    """Check that a plan for this target runs on this GPU, with the TensorRT and the driver that are installed."""
    builder = require_builder(target.backend)
    if target.backend == "rtx":
        if gpu.capability not in RTX_GPUS:
            raise UnsupportedSystemError(unsupported_gpu_message(gpu))
        local_target = Target(backend="rtx", version=builder.version, capabilities=(gpu.capability,))
        if target.gpu:
            local_target = replace(local_target, gpu=gpu.name, multiprocessors=gpu.multiprocessors)
    else:
        local_target = tensorrt_target(gpu)

    differences = _describe_differences(target, local_target, any_driver)
    if gpu.capability not in target.capabilities:
        differences.append(f"GPUs {','.join(target.capabilities)}, here {gpu.name} ({gpu.capability})")
    if differences:
        raise UnsupportedSystemError(
            f"The plan was built for another system: {target.product} {'; '.join(differences)}. "
            "Build it again for this one."
        )
    if obstacle := find_obstacle(builder, gpu):
        raise UnsupportedSystemError(str(obstacle))


def check_can_build(target: Target, device: int) -> None:
    """Check that the builder can use the GPU, if the plan is for that GPU alone. A portable plan needs none."""
    if target.gpu and (obstacle := find_obstacle(require_builder(target.backend), gpu_at(device))):
        raise UnsupportedSystemError(f"{obstacle}", "\nTo build for other machines or for the CPU, add --backend rtx.")


def quantization_warning(target: Target, quantization: str | None) -> str | None:
    """Return the warning for a plan that builds, but that NVIDIA does not promise to run."""
    if target.backend == "rtx" and quantization == "int8":
        return (
            "NVIDIA lists only weight-only INT8 for TensorRT-RTX, and this plan multiplies in INT8, "
            "so it may fail on a GPU. If it does, use FP8 on sm89 or later, or the standard edition of TensorRT."
        )
    return None


def _describe_differences(target: Target, local_target: Target, any_driver: bool) -> list[str]:
    fields = _MATCHING_FIELDS if any_driver else (*_MATCHING_FIELDS, "driver")
    differences = []
    for name in fields:
        plan_value = getattr(target, name)
        local_value = getattr(local_target, name)
        if plan_value != local_value:
            differences.append(f"{name} {plan_value}, here {local_value}")
    return differences


def gpu_to_run_on(index: int) -> Gpu:
    """Return the GPU with this index, after checking that some installed builder can use it.

    If the machine has none, the error suggests running on the CPU.
    """
    gpus = detect_gpus()
    if not gpus.devices:
        raise UnsupportedSystemError(
            f"There is no GPU to run TensorRT plans on: {gpus.problem}.",
            "To try the engines on the CPU, use --runtime onnx.",
        )
    gpu = gpu_at(index)
    builders = [installed_builder(backend) for backend in BACKEND_MODULES]
    obstacles = [find_obstacle(builder, gpu) for builder in builders if builder and builder.supported]
    if obstacles and all(obstacles):
        raise UnsupportedSystemError("\n".join(str(obstacle) for obstacle in obstacles))
    return gpu
