"""Drive TensorRT's builder: a graph, weights, profiles and a target in, a plan out. One path serves both builders."""

import contextlib
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

import msgspec
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from engine_builder.builder.callbacks import make_monitor, make_writer
from engine_builder.builder.config import make_builder_config
from engine_builder.builder.kernels import KERNEL_LIST_HEADING, count_by_kind, flops_in, linear_flops_in, read_kernels
from engine_builder.core.errors import BuildError, UnfusedAttentionError
from engine_builder.core.events import Reporter
from engine_builder.graphs.passes.attention import (
    USUAL_MATH,
    allow_unfused_attention,
    attention_math,
    expects_fused_attention,
    spell_out_attention,
)
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import shape_at
from engine_builder.plans.bindings import import_builder, tensorrt_logger
from engine_builder.plans.plan import Plan


class TimingCache(Protocol):
    def read(self) -> bytes: ...

    def merge(self, combine: Callable[[bytes], bytes]) -> None: ...


_MOST_WORKSPACE_BYTES = 64 * 2**30
_NEEDS_WORKSPACE = re.compile(r"within workspace limit|OutOfMemory \(Requested size")


class Compilation(msgspec.Struct, frozen=True):
    """All that goes into one run of the builder."""

    plan: Plan
    graph: Path
    baked: Mapping[str, NDArray[Any]]
    """The value of each weight that is to be baked in, by the name of its input."""
    optimization_level: int
    workspace_bytes: int
    counting: bool = False
    """Whether it is built only to be inspected."""


class Compiled(msgspec.Struct):
    """What the builder said about a plan as it built it."""

    activation_bytes: int | None = None
    """The activation memory that the plan's largest shape needs."""
    listings: list[str] = []
    """The builder's lists of kernels."""
    attention_layers: int = 0
    flops: int | None = None
    linear_flops: int | None = None


def compile_plan(compilation: Compilation, out: Path, report: Reporter, timings: TimingCache | None = None) -> Compiled:
    """Write the plan. Where a fused attention kernel should exist, a build with no warning proves that it is in use.

    For spelled-out attention the list of kernels is the proof. For the operator, TensorRT fails unless it can fuse.
    """

    def attempt(rewrite: Callable[[onnx.ModelProto], onnx.ModelProto]) -> Compiled:
        model = onnx.load(compilation.graph)
        compiled = Compiled(attention_layers=sum(node.op_type == "Attention" for node in model.graph.node))
        model = as_initializers(rewrite(model), compilation.baked)
        try:
            return _compile(compilation, model, out, report, timings, compiled)
        except BuildError as error:
            if isinstance(compilation.plan.network, Block) or not _NEEDS_WORKSPACE.search(str(error)):
                raise
        # The user has chosen a whole plan's ranges, and a call takes only the memory that its own shape needs.
        roomy = replace(compilation, workspace_bytes=max(_MOST_WORKSPACE_BYTES, compilation.workspace_bytes))
        return _compile(roomy, model, out, report, timings, compiled)

    math = attention_math(compilation.plan)
    if not any(node.op_type == "Attention" for node in onnx.load(compilation.graph).graph.node):
        return attempt(lambda model: model)
    if math != USUAL_MATH:  # The operator has no way to scale its scores, or to ask for sums in fp32.
        return attempt(lambda model: allow_unfused_attention(spell_out_attention(model, math)))
    if expects_fused_attention(compilation.plan.precision, compilation.plan.network.head_sizes()):
        if compilation.plan.target.backend == "rtx":  # Only this builder's list of kernels is known to be readable.
            with contextlib.suppress(BuildError):
                compiled = attempt(lambda model: spell_out_attention(model, math))
                fused_counts = {count_by_kind(read_kernels(log)).get("attention", 0) for log in compiled.listings}
                if fused_counts == {compiled.attention_layers * len(compilation.plan.profiles)}:
                    return compiled
        try:
            return attempt(lambda model: model)
        except UnfusedAttentionError:
            warning = "TensorRT has no fused attention for these ranges or this GPU, so the plan will be slower."
            report.warn(warning, compilation.plan.part)
    return attempt(allow_unfused_attention)


def _compile(
    compilation: Compilation,
    model: onnx.ModelProto,
    out: Path,
    report: Reporter,
    timings: TimingCache | None,
    compiled: Compiled,
) -> Compiled:
    """Run the builder once on this form of the graph, and fill in ``compiled`` from its log."""
    trt = import_builder(compilation.plan.target)

    def on_line(line: str, verbose: bool) -> None:
        if not verbose:
            print(line, flush=True)
            for number in re.findall(r"Total Activation Memory: (\d+)", line):
                compiled.activation_bytes = max(compiled.activation_bytes or 0, int(number))
        elif line.startswith(KERNEL_LIST_HEADING):
            compiled.listings.append(line)

    logger = tensorrt_logger(trt)
    logger.on_line = on_line
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if compilation.counting:
        _fix_lengths(model, compilation.plan)
    parse(parser, model, compilation.baked)
    if compilation.counting:
        compiled.flops = flops_in(trt, network)
        compiled.linear_flops = compiled.flops and linear_flops_in(network)
    declare_formats(trt, network, compilation.plan)
    config = make_builder_config(trt, builder, compilation.plan, compilation.optimization_level, compilation.counting)
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, compilation.workspace_bytes)
    # TensorRT does not keep the monitor alive, so a name must hold it until the build is over.
    config.progress_monitor = monitor = make_monitor(
        trt, lambda phase, done: report("progress", compilation.plan.part, "compile", phase, done)
    )
    cache = _attach_timings(config, timings.read()) if timings else None
    with out.open("wb") as file:
        writer = make_writer(trt, file)
        built = builder.build_serialized_network_to_stream(network, config, writer)
    del monitor
    if writer.error:
        raise writer.error
    if not built or not out.stat().st_size:
        reason = logger.reason()
        # TensorRT has no error codes. When it cannot fuse an attention, its log advises making that decomposable.
        error_class = UnfusedAttentionError if "decomposable" in reason.lower() else BuildError
        raise error_class(f"TensorRT built no plan.\n{reason}")
    if timings:
        timings.merge(lambda stored: _merge_timings(config, cache, stored))
    return compiled


def _fix_lengths(model: onnx.ModelProto, plan: Plan) -> None:
    """Fix the input shapes of a plan that has only one, so that the parser can tell the shape of every layer."""
    if all(bounds.min == bounds.max for profile in plan.profiles for bounds in profile.values()):
        shapes = {tensor.name: tensor.shape(shape_at(plan.profiles[0], "opt")) for tensor in plan.inputs}
        for value in model.graph.input:
            for dim, length in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
                dim.dim_value = length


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


def as_initializers(model: onnx.ModelProto, weights: Collection[str]) -> onnx.ModelProto:
    """Turn these inputs into initializers whose data comes from elsewhere, which avoids protobuf's 2 GB limit."""
    for index in reversed(range(len(model.graph.input))):
        if model.graph.input[index].name in weights:
            value = model.graph.input.pop(index)
            tensor_type = value.type.tensor_type
            tensor = model.graph.initializer.add(
                name=value.name, data_type=tensor_type.elem_type, dims=[dim.dim_value for dim in tensor_type.shape.dim]
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
    return model


def parse(parser: Any, model: onnx.ModelProto, weights: Mapping[str, NDArray[Any]]) -> None:
    """Parse the graph. The parser keeps pointers into ``weights``, which must outlive the build."""
    done = parser.load_model_proto(model.SerializeToString())
    for name, array in weights.items():
        done = done and parser.load_initializer(name, array.ctypes.data, array.nbytes)
    if not (done and parser.parse_model_proto()):
        errors = "\n".join(str(parser.get_error(index)) for index in range(min(3, parser.num_errors)))
        raise BuildError(f"TensorRT cannot read the graph.\n{errors}")


def declare_formats(trt: Any, network: Any, plan: Plan) -> None:
    """Fix the layout of every input and output, so that the builder is free to choose none of them."""
    formats = {
        weight.name: trt.TensorFormat.HWC if plan.precision == "fp32" or weight.shape[1] % 8 else trt.TensorFormat.HWC8
        for weight in plan.weight_inputs
        if weight.channels_last
    }
    if isinstance(plan.network, Block):
        formats |= dict.fromkeys(plan.network.channels_last, trt.TensorFormat.DHWC8)
    for tensor in (
        *map(network.get_input, range(network.num_inputs)),
        *map(network.get_output, range(network.num_outputs)),
    ):
        tensor.allowed_formats = 1 << int(formats.get(tensor.name, trt.TensorFormat.LINEAR))
