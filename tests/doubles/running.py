"""The runtime's side of the doubles.

A plan's formats, ranges and dimensions are those in the real builder's log. It reads and writes through the addresses
that it is given, computes with ONNX Runtime, and fails on whatever TensorRT documents as misuse.
"""

import copy
import ctypes
import hashlib
import math
import pickle
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx_bindings as real

from engine_builder.models.networks.shapes import Tensor
from engine_builder.runtime.onnx_runner import widen
from tests.doubles import torch_cuda
from tests.doubles.bindings import Strict
from tests.doubles.machine import note, state

BYTES_PER_ELEMENT = 64
"""Of activation memory, for each element of the first input."""
live = weakref.WeakSet()
first_loggers = weakref.WeakKeyDictionary()


def view(address, shape, dtype):
    return np.frombuffer((ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address), dtype).reshape(
        shape
    )


class Runtime:
    def __init__(self, flavor, logger):
        self.flavor, self.logger = flavor, logger
        first = first_loggers.setdefault(sys.modules[flavor], weakref.ref(logger))
        assert first() is not None, "TensorRT goes on using its first logger, and that has been freed"

    def deserialize_cuda_engine(self, data):
        assert torch_cuda.current_device() is not None, "no device is current"
        note("deserialize")
        record = pickle.loads(Path(state()["recordings"], hashlib.sha256(data).hexdigest()).read_bytes())
        assert record["flavor"] == self.flavor
        gpu = state()["gpus"][torch_cuda.current_device()]
        assert record.get("gpu", gpu["name"]) == gpu["name"], "the plan was built for another GPU, as CURRENT"
        if self.flavor == "tensorrt_rtx" and (state()["cuda"] < 13000 or gpu.get("tcc")):
            return self.logger.log(real.ILogger.ERROR, "CUDA initialization failure")
        if state()["fault"] == "out of memory":
            return self.logger.log(real.ILogger.ERROR, "Cuda Runtime (out of memory)")
        return Strict(self.flavor, "ICudaEngine", Engine(self, record))


class KernelCache:
    """It holds a word for each shape whose fast kernels are compiled. Under ``LAZY``, they first wait in a queue."""

    def __init__(self):
        self.kernels, self.queued = b"kernels", set()

    def request(self, shapes, eager):
        word = b" " + hashlib.sha256(repr(sorted(shapes.items())).encode()).hexdigest()[:8].encode()
        if word not in self.kernels:
            self.queued.add(word)
        if eager and word in self.queued:
            note("stall")
            self.finish_compiling()
        return word in self.kernels

    def finish_compiling(self):
        self.kernels += b"".join(self.queued)
        self.queued.clear()

    def deserialize(self, blob):
        note("kernels", len(blob.split()) - 1)
        self.kernels = blob if blob.startswith(b"kernels") else self.kernels
        return blob.startswith(b"kernels")

    def serialize(self):
        return memoryview(self.kernels)


def finish_compiling():
    """Let enough time pass for every kernel that is being compiled in the background."""
    for item in list(live):
        if isinstance(item, Context) and item.config.cache:
            item.config.cache.finish_compiling()


class RuntimeConfig:
    def __init__(self, flavor):
        self.flavor, self.strategy, self.cache = flavor, real.ExecutionContextAllocationStrategy.STATIC, None
        self.cuda_graph_strategy = real.CudaGraphStrategy.DISABLED
        self.dynamic_shapes_kernel_specialization_strategy = real.DynamicShapesKernelSpecializationStrategy.LAZY

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy

    def create_runtime_cache(self):
        return Strict(self.flavor, "IRuntimeCache", KernelCache())

    def set_runtime_cache(self, cache):
        self.cache = cache._inner
        return True


class Engine:
    def __init__(self, runtime, record):
        self.flavor, self.logger, self.runtime, self.record = (
            runtime.flavor,
            runtime.logger,
            weakref.ref(runtime),
            record,
        )
        self.device, model = torch_cuda.current_device(), onnx.load_from_string(record["model"])
        for tensor in model.graph.initializer:
            if tensor.name in record["weights"]:
                del tensor.external_data[:]
                tensor.data_location, tensor.raw_data = onnx.TensorProto.DEFAULT, record["weights"][tensor.name]
        for node in model.graph.node:
            if node.attribute and node.attribute[-1].name == "TRT_decomposable":
                node.attribute.pop()
        self.inputs, self.outputs = (
            {value.name: self.declared(value) for value in side} for side in (model.graph.input, model.graph.output)
        )
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(
            widen(model, onnx.TensorProto.BFLOAT16).SerializeToString(), options
        )
        self.profiles = len(record["tensors"][next(iter(self.inputs))]["ranges"])
        self.contexts, self.has_run = 0, False
        live.add(self)

    @staticmethod
    def declared(value):
        kind = value.type.tensor_type
        return onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), tuple(
            dim.dim_param or dim.dim_value for dim in kind.shape.dim
        )

    def get_tensor_format(self, name):
        return getattr(real.TensorFormat, self.record["tensors"][name]["format"])

    def create_runtime_config(self):
        return Strict(self.flavor, "IRuntimeConfig", RuntimeConfig(self.flavor))

    def create_execution_context(self, config):
        assert config._inner.strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        if self.flavor == "tensorrt_rtx":  # it compiles kernels here, for up to some 15 s
            strategy = config._inner.dynamic_shapes_kernel_specialization_strategy.name
            is_for_timing = self.contexts == self.profiles and strategy == "EAGER" and config._inner.cache
            if not is_for_timing:
                self.contexts += 1
                assert self.contexts <= self.profiles, "TensorRT-RTX needs one context for each profile, and no more"
                assert not self.has_run, "a context that is made after loading stalls a request"
            note("context", strategy)
        return Strict(self.flavor, "IExecutionContext", Context(self, config._inner))


class Context:
    def __init__(self, engine, config):
        self.owner, self.profile, self.memory, self.warm = weakref.ref(engine), 0, None, False
        self.config = copy.copy(config)
        self.shapes = {
            name: dims for name, (_, dims) in engine.inputs.items() if all(isinstance(dim, int) for dim in dims)
        }
        self.addresses, self.busy = {}, threading.Lock()
        self.captured_memory = {}
        if config.cache:  # Closing a context finishes its queued compiles.
            weakref.finalize(self, config.cache.finish_compiling)
        live.add(self)

    @property
    def plan(self):
        assert self.owner() and self.owner().runtime(), (
            "a context must not outlive its engine, nor an engine its runtime"
        )
        assert torch_cuda.current_device() == self.owner().device, "another device is current"
        return self.owner()

    def refuse(self, message):
        self.plan.logger.log(real.ILogger.ERROR, message)
        return False

    def set_optimization_profile_async(self, index, stream):
        assert not self.addresses and 0 <= index < self.plan.profiles
        note("profile", index)
        self.profile = index
        return True

    def set_input_shape(self, name, shape):
        least, _, most = self.plan.record["tensors"][name]["ranges"][self.profile]
        if len(shape) != len(least) or not all(
            low <= dim <= high for low, dim, high in zip(least, shape, most, strict=True)
        ):
            return self.refuse(f"{name}: {shape} is outside the profile")
        self.shapes[name], self.warm = tuple(shape), False
        return True

    def set_tensor_address(self, name, address):
        if not address or address % 256 or name not in self.plan.inputs | self.plan.outputs:
            return self.refuse(f"{name}: null or misaligned address, or unknown tensor")
        self.addresses[name] = address
        return True

    def get_tensor_shape(self, name):
        known = {
            dim: n for key, (_, dims) in self.plan.inputs.items() for dim, n in zip(dims, self.shapes[key], strict=True)
        }

        def length(dim):
            if " " in dim:  # A block's length may be a formula of its axes.
                return Tensor(name, "", (dim,)).shape(known)[0]
            axis, _, divisor = dim.partition("/")
            return known.get(dim) or -(-(known.get(axis) or known[f"{axis}/8"] * 8) // int(divisor or 1))

        built = zip(self.plan.record["tensors"][name]["dims"], self.plan.outputs[name][1], strict=True)
        return tuple(fixed if fixed > 0 else dim if isinstance(dim, int) else length(dim) for fixed, dim in built)

    def update_device_memory_size_for_shapes(self):
        if self.shapes.keys() != self.plan.inputs.keys():
            return int(self.refuse("not all input shapes are set"))
        return BYTES_PER_ELEMENT * math.prod(self.shapes[next(iter(self.plan.inputs))])

    def set_device_memory(self, address, size):
        assert address % 256 == 0 and size >= self.update_device_memory_size_for_shapes() > 0, (
            "misaligned or too little memory"
        )
        if state()["fault"] == "refused memory":  # The real one returns nothing, and keeps the old address.
            self.refuse("the memory is refused")
            self.memory = (256, size)
            return
        assert not torch_cuda.stranded, "an outgrown block is still in torch's cache, where TensorRT cannot have it"
        if address not in torch_cuda.for_one_call:
            torch_cuda.activation_blocks.add(torch_cuda.block_of(address))
        self.memory = (address, size)

    def state(self):
        return self.profile, dict(self.shapes), dict(self.addresses), self.memory

    def execute_async_v3(self, handle):
        assert handle, "TensorRT synchronizes when it is given the default stream"
        note("launch")
        if self.memory is None or self.addresses.keys() != (self.plan.inputs | self.plan.outputs).keys():
            return self.refuse("the memory or an address is not set")
        stream, fixed, context = torch_cuda.stream_of(handle), self.state(), weakref.ref(self)

        def launch(stream):
            assert context() and context().state() == fixed, "a graph was replayed after its context changed"
            context().compute(stream)

        if self.config.cuda_graph_strategy == real.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE:
            self.capture_or_replay()
        if stream.capturing is None:
            launch(stream)
            return True
        assert self.config.cuda_graph_strategy == real.CudaGraphStrategy.DISABLED, "TensorRT-RTX is capturing already"
        assert self.warm, "a shape must run once before it is captured"
        stream.capturing.append(launch)
        return state()["fault"] != "no capture"

    def capture_or_replay(self):
        """TensorRT-RTX promises a new graph only for other shapes, or other addresses of the inputs and outputs."""
        key = (frozenset(self.shapes.items()), frozenset(self.addresses.items()))
        captured = self.captured_memory.setdefault(key, self.memory[0])
        assert captured == self.memory[0], "TensorRT-RTX's graph holds the old address of the activation memory"

    def compute(self, stream):
        assert self.busy.acquire(blocking=False), "two threads are in one context"
        torch_cuda.work(stream)
        assert torch_cuda.owns(*self.memory), "the activation memory was freed"
        ctypes.memset(self.memory[0], 255, self.memory[1])
        results = self.plan.session.run(list(self.plan.outputs), {name: self.read(name) for name in self.plan.inputs})
        for (name, (dtype, _)), result in zip(self.plan.outputs.items(), results, strict=True):
            assert result.shape == self.get_tensor_shape(name), f"{name} is not of the shape that the graph declares"
            self.in_its_layout(name, result.shape, dtype)[...] = self.spoiled(result)
        if state()["fault"] == "logged error":
            self.refuse("Cuda Runtime (an illegal memory access was encountered)")
        self.plan.has_run = True
        torch_cuda.launches.append(stream)
        if self.config.cache:
            eager = self.config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
            self.plan.ran_fast_kernels = self.config.cache.request(self.shapes, eager)
        torch_cuda.counts[self.config.cuda_graph_strategy.name] += 1
        self.warm = True
        self.busy.release()

    @staticmethod
    def spoiled(result):
        noise = np.random.default_rng(torch_cuda.counts.total()).normal
        spoil = {"nan": lambda: np.nan, "zeros": lambda: 0, "unsteady": lambda: noise(size=result.shape)}
        return spoil.get(state()["fault"], lambda: result)()

    def memory_of(self, name, shape, dtype):
        assert torch_cuda.owns(self.addresses[name], math.prod(shape) * dtype.itemsize), f"{name} is freed or too small"
        return view(self.addresses[name], shape, dtype)

    def in_its_layout(self, name, shape, dtype):
        layout = self.plan.get_tensor_format(name)
        if layout == real.TensorFormat.LINEAR:
            return self.memory_of(name, shape, dtype)
        count, channels, *sides = shape
        padded = -(-channels // 8) * 8 if layout.name.endswith("HWC8") else channels
        return np.moveaxis(self.memory_of(name, (count, *sides, padded), dtype)[..., :channels], -1, 1)

    def read(self, name):
        dtype = self.plan.inputs[name][0]
        array = self.in_its_layout(name, self.shapes[name], dtype)
        if dtype.name == "float8_e4m3fn":
            kind = onnx.TensorProto.FLOAT8E4M3FN
            return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint8), kind)
        return np.ascontiguousarray(array, np.float32 if dtype.name == "bfloat16" else dtype)
