"""The settings that TensorRT's builder is given."""

from typing import Any

from engine_builder.core.errors import BuildError
from engine_builder.models.networks.shapes import shape_at
from engine_builder.plans.bindings import tensorrt_logger
from engine_builder.plans.plan import Plan


def make_builder_config(trt: Any, builder: Any, plan: Plan, optimization_level: int, counting: bool) -> Any:
    """Return the builder's settings for the plan's profiles and target."""
    logger = tensorrt_logger(trt)
    config = builder.create_builder_config()
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    if counting or plan.target.backend == "rtx":
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for ranges in plan.profiles:
        profile = builder.create_optimization_profile()
        for tensor in plan.inputs:
            profile.set_shape(tensor.name, *(tensor.shape(shape_at(ranges, end)) for end in ("min", "opt", "max")))
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"TensorRT refused a profile.\n{logger.reason()}")
    if plan.target.backend == "tensorrt":
        config.builder_optimization_level = optimization_level
        return config
    # A plan that allocates memory as it runs cannot be captured as a CUDA graph.
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    # NVIDIA advises CURRENT for speed. It means the device that is current on this thread.
    capabilities = ("current",) if plan.target.gpu else plan.target.capabilities
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        if not config.set_compute_capability(getattr(trt.ComputeCapability, capability.upper()), index):
            raise BuildError(f"TensorRT-RTX refused the target {capability}.\n{logger.reason()}")
    return config
