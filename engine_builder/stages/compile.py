"""Drive TensorRT's builder: a graph, weights, profiles and a target in, a plan out. One path serves both builders."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import msgspec
import onnx
from numpy.typing import NDArray

from engine_builder.core.errors import BuildError
from engine_builder.core.events import Reporter
from engine_builder.networks.network import corner
from engine_builder.plans.plan import Plan, WeightInput
from engine_builder.target.bindings import import_builder, logger_of


class TimingCache(Protocol):
    def read(self) -> bytes: ...

    def merge(self, combine: Callable[[bytes], bytes]) -> None: ...


class Compilation(msgspec.Struct, frozen=True):
    plan: Plan
    graph: Path
    baked: Mapping[str, NDArray[Any]]
    optimization_level: int


def compile_plan(job: Compilation, out: Path, report: Reporter, timings: TimingCache | None = None) -> int | None:
    """Write the plan, and return the activation memory that its largest shape needs.

    Where a fused attention kernel should exist it is demanded, so a build with no warning proves that it is in use.
    """
    if expects_fused_attention(job.plan.precision, job.plan.network.head_sizes()):
        try:
            return _compile(job, out, report, timings, fused=True)
        except BuildError as error:
            if "decomposable" not in str(error).lower():
                raise
            report(
                "warning",
                job.plan.part,
                message="TensorRT has no fused attention for these ranges or this GPU, so the plan will be slower.",
            )
    return _compile(job, out, report, timings, fused=False)


def _compile(job: Compilation, out: Path, report: Reporter, timings: TimingCache | None, fused: bool) -> int | None:
    trt = import_builder(job.plan.target)
    activations: list[int] = []

    def on_line(line: str) -> None:
        print(line, flush=True)
        activations.extend(map(int, re.findall(r"Total Activation Memory: (\d+)", line)))

    logger = logger_of(trt)
    logger.on_line = on_line
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    model = as_initializers(job.graph, job.baked)
    if not fused:
        allow_unfused_attention(model)
    parse(parser, model, job.baked)
    declare_formats(trt, network, job.plan.weight_inputs, job.plan.precision)
    config = _configure(trt, builder, job, logger)
    config.progress_monitor = monitor = make_monitor(
        trt, lambda phase, done: report("progress", job.plan.part, "compile", phase, done)
    )
    cache = _attach_timings(config, timings.read()) if timings else None
    with out.open("wb") as file:
        writer = make_writer(trt, file)
        built = builder.build_serialized_network_to_stream(network, config, writer)
    del monitor
    if writer.error:
        raise writer.error
    if not built or not out.stat().st_size:
        raise BuildError(f"TensorRT built no plan.\n{logger.reason()}")
    if timings:
        timings.merge(lambda stored: _merge_timings(config, cache, stored))
    return max(activations, default=None)


def _configure(trt: Any, builder: Any, job: Compilation, logger: Any) -> Any:
    config = builder.create_builder_config()
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    for ranges in job.plan.profiles:
        profile = builder.create_optimization_profile()
        for tensor in job.plan.inputs:
            profile.set_shape(tensor.name, *(tensor.shape(corner(ranges, which)) for which in ("min", "opt", "max")))
        if config.add_optimization_profile(profile) < 0:
            raise BuildError(f"TensorRT refused a profile.\n{logger.reason()}")
    if job.plan.target.backend == "tensorrt":
        config.builder_optimization_level = job.optimization_level
        return config
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # a plan that allocates as it runs cannot be a CUDA graph
    config.num_compute_capabilities = len(job.plan.target.capabilities)
    for index, capability in enumerate(job.plan.target.capabilities):
        if not config.set_compute_capability(getattr(trt.ComputeCapability, capability.upper()), index):
            raise BuildError(f"TensorRT-RTX refused {capability}.\n{logger.reason()}")
    return config


def _attach_timings(config: Any, stored: bytes) -> Any:
    """Start from the stored timings, or from none if TensorRT refuses them."""
    for data in (stored, b""):
        cache = config.create_timing_cache(data)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    raise BuildError("TensorRT refused an empty timing cache.")


def _merge_timings(config: Any, cache: Any, stored: bytes) -> bytes:
    if stored and (other := config.create_timing_cache(stored)) is not None:
        cache.combine(other, False)
    return bytes(cache.serialize())


def as_initializers(graph: Path, weights: Collection[str]) -> onnx.ModelProto:
    """Turn these inputs into initializers whose data comes from elsewhere. So protobuf's 2 GB is no limit."""
    model = onnx.load(graph)
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in weights:
            value = model.graph.input.pop(index)
            kind = value.type.tensor_type
            tensor = model.graph.initializer.add(
                name=value.name, data_type=kind.elem_type, dims=[dim.dim_value for dim in kind.shape.dim]
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
    return model


def expects_fused_attention(precision: str, head_sizes: Collection[int]) -> bool:
    return precision != "fp32" and all(16 <= size <= 256 and size % 8 == 0 for size in head_sizes)


def allow_unfused_attention(model: onnx.ModelProto) -> None:
    """TensorRT refuses attention that has no fused kernel, unless the node allows it.

    The attribute is added here and not by cleaning, because ONNX Runtime rejects it.
    """
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))


def parse(parser: Any, model: onnx.ModelProto, weights: Mapping[str, NDArray[Any]]) -> None:
    """The parser keeps pointers into ``weights``, which must outlive the build."""
    done = parser.load_model_proto(model.SerializeToString())
    for name, array in weights.items():
        done = done and parser.load_initializer(name, array.ctypes.data, array.nbytes)
    if not (done and parser.parse_model_proto()):
        errors = "\n".join(str(parser.get_error(index)) for index in range(min(3, parser.num_errors)))
        raise BuildError(f"TensorRT cannot read the graph.\n{errors}")


def declare_formats(trt: Any, network: Any, weight_inputs: Sequence[WeightInput], precision: str) -> None:
    """Fix the layout of every input and output, so that the builder is free to choose none of them."""
    channels_last = {weight.name for weight in weight_inputs if weight.channels_last}
    packed = trt.TensorFormat.HWC if precision == "fp32" else trt.TensorFormat.HWC8
    for tensor in (
        *map(network.get_input, range(network.num_inputs)),
        *map(network.get_output, range(network.num_outputs)),
    ):
        tensor.allowed_formats = 1 << int(packed if tensor.name in channels_last else trt.TensorFormat.LINEAR)


def make_monitor(trt: Any, on_progress: Callable[[str, float], None]) -> Any:
    """Turns TensorRT's nested phases into the innermost phase's name and one fraction that never falls."""
    phases: dict[str, list[int]] = {}

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.shown = ("", 0.0)

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            phases[phase_name] = [0, max(1, num_steps)]
            self.show(phase_name)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in phases:
                phases[phase_name][0] = step + 1
                self.show(phase_name)
            return True

        def phase_finish(self, phase_name: str) -> None:
            phases.pop(phase_name, None)

        def show(self, name: str) -> None:
            fraction = 0.0
            for done, steps in reversed(list(phases.values())):
                fraction = (done + fraction) / steps
            state = (name, max(self.shown[1], round(min(1.0, fraction), 2)))
            if state != self.shown:
                self.shown = state
                on_progress(*state)

    return Monitor()


def make_writer(trt: Any, file: IO[bytes]) -> Any:
    """``writer.error`` holds a failed write, as an exception must not cross TensorRT's stack."""

    class Writer(trt.IStreamWriter):
        def __init__(self) -> None:
            trt.IStreamWriter.__init__(self)
            self.error: OSError | None = None

        def write(self, data: bytes) -> int:
            try:
                return file.write(data)
            except OSError as error:
                self.error = error
                return -1

    return Writer()
