"""Read what a GPU would run from the list of kernels that TensorRT's builder logs. It has no times."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from engine_builder.core.errors import BuildError
from engine_builder.plans.roofline import Work
from engine_builder.weights.layer_format import FP16_SUMS

KERNEL_LIST_HEADING = "Layers:"
_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+), (.*)$", re.MULTILINE)
_TENSOR = re.compile(r"Name: ([^,]*), [^{}]*?Dimensions: \[([-\d,]*)\][^{}]*?Datatype: (\w+)")
_COPY = re.compile(r"__myl_(Move|Resh|Tran|Slic)+_")
"""A generated kernel is named for the first four letters of each operation in it."""
_NO_WORK = ("NoOp", "signal", "wait", "shape_call")
_BYTES = {"Half": 2, "BFloat16": 2, "Float": 4, "Int32": 4, "Int64": 8, "Int8": 1, "UInt8": 1, "Bool": 1, "FP8": 1}
_FP4 = "FP4E2M1"
_FACTOR_TYPES = {"Half": "fp16", "BFloat16": "bf16", "Float": "fp32", "Int8": "int8", "FP8": "fp8", _FP4: "nvfp4"}
_LARGE_TENSOR = 4_000_000
"""A tensor with fewer elements is a table of positions, or holds a norm's statistics."""
_ROTATION = re.compile(r"rotation(_\d+)?_constant")
_KINDS = {
    "attention": r"(?i)kgen _\w*mha",
    "convolution": r"correlation |CaskConvolution |\w+ __myl_Corr",
    "matmul": r"gemm |CaskGemm|\w+ __(myl_Fc|fc)",
    "norm": r"kgen __myl_\w*(Gnor|Mean|Sqrt)",
    "scalar": r"(cast|reshape) ",
    "elementwise": r"kgen |runtime_function __myl_(Resi|Conc)",
}


class Kernel(msgspec.Struct, frozen=True):
    name: str
    kind: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    bytes: int | None
    """The size of its inputs, constants and outputs. It is None where a size is dynamic."""
    fp32_bytes: int = 0
    """The size of the large fp32 tensors that it writes."""
    flops: int = 0
    """The FLOPs of its product, convolution or attention, if its sizes are fixed."""
    factor_type: str = ""
    """What it multiplies in, by trt-build's name for that type."""

    @property
    def flops_in_8_bits(self) -> int:
        return self.flops if self.factor_type in ("fp8", "int8", "nvfp4") else 0

    def work(self, fp16_sums: Collection[str]) -> Work:
        """Return its work. The list does not say how an fp16 kernel sums, so ``fp16_sums`` has the kinds that may."""
        assert self.bytes is not None
        arithmetic = FP16_SUMS if self.factor_type == "fp16" and self.kind in fp16_sums else self.factor_type
        is_product = self.kind in ("matmul", "convolution") and not any(map(_ROTATION.match, self.reads))
        kind: Any = "products" if is_product else "attention" if self.kind == "attention" else "glue"
        return Work(kind, self.bytes, self.flops, arithmetic)


def read_kernels(log: str) -> list[Kernel]:
    """Read the kernels from the log message that starts with ``KERNEL_LIST_HEADING``."""
    layers = _KERNEL.findall(log)
    if not layers or not all("Inputs: [" in rest and "Outputs: [" in rest for _, _, rest in layers):
        raise BuildError("this TensorRT does not list its kernels in a form that trt-build can read.")
    return [_kernel(name, layer_type, tensors) for name, layer_type, tensors in layers if layer_type not in _NO_WORK]


def _kernel(name: str, layer_type: str, tensors: str) -> Kernel:
    """Describe one kernel. ``tensors`` is the rest of its line in the log, which lists its inputs and outputs."""
    inputs, _, outputs = tensors.partition("Outputs: [")
    reads = tuple(tensor_name for tensor_name, _, _ in _TENSOR.findall(inputs))
    writes = tuple(tensor_name for tensor_name, _, _ in _TENSOR.findall(outputs))
    kind = _kind(name, layer_type, reads)
    size = _total_bytes(inputs, outputs)
    if size is None:
        return Kernel(name, kind, reads, writes, size)
    fp32_counts = [math.prod(shape) for shape, dtype in _shapes(outputs) if dtype == "Float"]
    fp32_bytes = sum(_BYTES["Float"] * count for count in fp32_counts if count > _LARGE_TENSOR)
    multiplies = kind in ("matmul", "convolution", "attention")
    flops, factor_type = _arithmetic(kind, _shapes(inputs), _shapes(outputs)) if multiplies else (0, "")
    return Kernel(name, kind, reads, writes, size, fp32_bytes, flops, factor_type)


def _kind(name: str, layer_type: str, reads: tuple[str, ...]) -> str:
    if _COPY.match(name) or layer_type in ("Reformat", "Shuffle"):
        return "copy" if reads else "fill"
    for kind, pattern in _KINDS.items():
        if re.match(pattern, f"{layer_type} {name}"):
            return kind
    return "other"


def _total_bytes(inputs: str, outputs: str) -> int | None:
    """Add up the sizes of a kernel's tensors. A gate lists its input twice and reads half each time, so that is one."""
    total = 0
    for _, dims, dtype in [*dict.fromkeys(_TENSOR.findall(inputs)), *_TENSOR.findall(outputs)]:
        if "-" in dims or dtype not in (*_BYTES, _FP4):
            return None
        count = math.prod(int(length) for length in dims.split(",") if length)
        total += count // 2 if dtype == _FP4 else count * _BYTES[dtype]
    return total


def _shapes(tensors: str) -> list[tuple[list[int], str]]:
    listed = dict.fromkeys(_TENSOR.findall(tensors))
    return [([int(length) for length in dims.split(",") if length], dtype) for _, dims, dtype in listed]


def _arithmetic(
    kind: str, inputs: list[tuple[list[int], str]], outputs: list[tuple[list[int], str]]
) -> tuple[int, str]:
    """Return a kernel's FLOPs, and the type of its factors. Its other inputs belong to steps that are fused with it."""
    result = outputs[0][0]
    if kind == "attention":
        (query, dtype), (keys, _) = inputs[:2]
        return 4 * math.prod(query) * keys[-1], _FACTOR_TYPES.get(dtype, "")
    if kind == "convolution":
        images = [(shape, dtype) for shape, dtype in inputs if len(shape) >= 3]
        kernels = [(shape, dtype) for shape, dtype in images if shape[0] == result[1]] or images
        kernel, dtype = min(kernels, key=lambda each: each[0][-1])
        return 2 * math.prod(result) * math.prod(kernel[1:]), _FACTOR_TYPES.get(dtype, "")
    matrices = [(shape, dtype) for shape, dtype in inputs if len(shape) >= 2]
    if any(dtype == _FP4 for _, dtype in matrices):  # An FP4 product also reads its scales, in FP8.
        matrices = [(shape, dtype) for shape, dtype in matrices if dtype == _FP4]
    pairs = [(left, right) for left, right in itertools.permutations(matrices, 2) if left[0][-1] == right[0][-2]]
    gives_result = [pair for pair in pairs if math.prod(result) % (pair[0][0][-2] * pair[1][0][-1]) == 0]
    if not pairs:
        return 0, ""
    # The bias of a square layer would also do as its left factor, but it has fewer rows.
    left, right = max(gives_result or pairs, key=lambda pair: (pair[0][0][-1], math.prod(pair[0][0])))
    # Several layers that read one tensor may be one kernel, and a gate halves what it writes.
    weights = [
        shape for shape, dtype in matrices if (shape[-2], dtype) == (left[0][-1], right[1]) and shape is not left[0]
    ]
    flops = 2 * math.prod(left[0]) * sum(shape[-1] for shape in weights)
    return flops, _FACTOR_TYPES.get(max(left[1], right[1], key=lambda dtype: _BYTES.get(dtype, 0)), "")


def count_by_kind(kernels: list[Kernel]) -> dict[str, int]:
    return dict(Counter(kernel.kind for kernel in kernels).most_common())


def flops_in(trt: Any, network: Any) -> int | None:
    """Count the FLOPs of a parsed network's convolutions, matrix products and attention, two to a multiply-add."""
    products = list(_products(trt, network))
    return None if any(min(lengths) < 0 for lengths in products) else 2 * sum(map(math.prod, products))


def linear_flops_in(network: Any) -> int:
    """Count the FLOPs of the products with one matrix, which is a linear layer's weight. Its sizes must be fixed."""
    return sum(
        2 * math.prod(layer.get_output(0).shape) * layer.get_input(0).shape[-1]
        for layer in map(network.get_layer, range(network.num_layers))
        if layer.type.name == "MATRIX_MULTIPLY" and len(layer.get_input(1).shape) == 2
    )


def _products(trt: Any, network: Any) -> Iterator[tuple[int, ...]]:
    """For each layer that multiplies, yield lengths whose product is its number of multiply-adds."""
    for layer in map(network.get_layer, range(network.num_layers)):
        kind = layer.type.name
        if kind == "CONVOLUTION":
            layer.__class__ = trt.IConvolutionLayer
            yield (*layer.get_output(0).shape, layer.get_input(0).shape[1] // layer.num_groups, *layer.kernel_size_nd)
        elif kind == "MATRIX_MULTIPLY":
            yield (*layer.get_output(0).shape, layer.get_input(0).shape[-1])
        elif kind == "ATTENTION_INPUT":
            yield (2, *layer.get_input(0).shape, layer.get_input(1).shape[-2])
