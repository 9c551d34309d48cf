"""Linear layers, convolutions and norms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from engine_builder.graphs.capture.writer import Operand, Result, Writer
from engine_builder.models.networks.sketch import Value


def _linear(writer: Writer, result: Result, states: Operand, matrix: Operand, bias: Operand | None) -> Operand:
    if matrix.rank != 2:
        raise NotImplementedError("with a weight that is not a matrix")
    rows = writer.sketch.project(states.with_width(), matrix.value, bias.value if bias else None)
    return Operand(rows, (sympy.sympify(math.prod(result.shape[:-1])), result.shape[-1]))


def _matmul(writer: Writer, result: Result, left: Operand, right: Operand) -> Value:
    """TensorRT takes casts around an fp16 product as a request to sum it in fp32, as torch does."""
    dtype = "fp32" if result.dtype == "fp16" else result.dtype
    return left.value.to(dtype).op("MatMul", right.value.to(dtype))


def _add_matmul(
    writer: Writer, result: Result, addend: Operand, left: Operand, right: Operand, beta: float, alpha: float
) -> Value:
    product = _matmul(writer, result, left, right) * writer.value(alpha, "fp32")
    return product + addend.value * float(beta) if beta else product


def _convolution(
    writer: Writer,
    result: Result,
    states: Operand,
    kernel: Operand,
    bias: Operand | None,
    stride: Sequence[int],
    padding: Sequence[int] | str,
    dilation: Sequence[int],
    groups: int,
    transposed_padding: Sequence[int] | None = None,
) -> Value:
    if states.rank != kernel.rank:
        raise NotImplementedError("on a tensor with no batch")
    kernel_shape = [int(length) for length in kernel.shape[2:]]

    def for_each_axis(numbers: Sequence[int]) -> tuple[int, ...]:
        return tuple(numbers) * (len(kernel_shape) // len(numbers))

    dilations = for_each_axis(dilation)
    if isinstance(padding, str):
        totals = [
            (length - 1) * step * (padding == "same") for length, step in zip(kernel_shape, dilations, strict=True)
        ]
        pads = [*(total // 2 for total in totals), *(total - total // 2 for total in totals)]
    else:
        pads = [*for_each_axis(padding) * 2]
    taps, count = kernel.value, len(kernel_shape)
    if transposed_padding is None and states.unpadded:
        source, zeros = states.unpadded
        if source.shape[:2] == states.shape[:2]:
            states, pads = (
                source,
                [own + more for own, more in zip(pads, zeros[2 : 2 + count] + zeros[-count:], strict=True)],
            )
    if (
        transposed_padding is None
        and states.shape[2] == result.shape[2] == 1
        and dilations[0] == 1
        and 0 < pads[0] < kernel_shape[0]
    ):
        # A causal convolution of one frame multiplies all its other taps by zeros.
        taps = writer.slice(taps, 2, pads[0], pads[0] + 1)
        kernel_shape[0], pads[0], pads[count] = 1, 0, 0
    settings: dict[str, Any] = {
        "kernel_shape": tuple(kernel_shape),
        "strides": for_each_axis(stride),
        "pads": tuple(pads),
        "dilations": dilations,
    }
    weights = [taps, bias.value] if bias else [taps]
    if transposed_padding is None:
        return states.value.op("Conv", *weights, group=groups, **settings)
    output_padding = for_each_axis(transposed_padding)
    return states.value.op("ConvTranspose", *weights, group=groups, output_padding=output_padding, **settings)


def _general_convolution(writer: Writer, result: Result, *arguments: Any) -> Value:
    *leading, transposed, output_padding, groups = arguments
    leading += [groups, output_padding if transposed else None]
    return _convolution(writer, result, *leading)


def _scale_and_shift(normed: Value, weight: Operand | None, bias: Operand | None) -> Value:
    if weight:
        normed = normed * weight.value
    return normed + bias.value if bias else normed


def _over_last_axes(writer: Writer, states: Operand, count: int, norm: Callable[[Value], Value]) -> Value:
    """Apply a norm of the last axis to the last ``count`` axes together."""
    if count == 1:
        return norm(states.with_width())
    shape = (*states.shape[:-count], math.prod(states.shape[-count:]))
    return writer.reshape(norm(Operand(writer.reshape(states.value, shape), shape).with_width()), states.shape)


def _layer_norm(
    writer: Writer,
    result: Result,
    states: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None,
    bias: Operand | None,
    epsilon: float,
    *_: Any,
) -> Value:
    normed = _over_last_axes(
        writer, states, len(normalized_shape), lambda value: writer.sketch.layer_norm(value, epsilon)
    )
    return _scale_and_shift(normed, weight, bias)


def _rms_norm(
    writer: Writer,
    result: Result,
    states: Operand,
    normalized_shape: Sequence[int],
    weight: Operand | None,
    epsilon: float | None,
) -> Value:
    chosen = torch.finfo(torch.float32).eps if epsilon is None else float(epsilon)
    normed = _over_last_axes(
        writer, states, len(normalized_shape), lambda value: writer.sketch.normalize_rms(value, chosen)
    )
    return _scale_and_shift(normed, weight, None)


def _group_norm(
    writer: Writer,
    result: Result,
    states: Operand,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    epsilon: float,
    *_: Any,
) -> Value:
    scale, shift = (
        vector.value.to(result.dtype) if vector else writer.expand(writer.value(usual, result.dtype), states.shape[1:2])
        for vector, usual in ((weight, 1), (bias, 0))
    )
    return states.value.op("GroupNormalization", scale, shift, num_groups=groups, epsilon=float(epsilon))


def _dropout(writer: Writer, result: Result, states: Operand, probability: float, training: bool) -> Value:
    if training and probability:
        raise NotImplementedError("in training mode")
    return states.value


PRODUCTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **dict.fromkeys(("matmul", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_matmul),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "convolution": _general_convolution,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    **PRODUCTS,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "dropout": _dropout,
}
