"""Predict the time of a block's call in the host's eager code, and on plans that have not been built yet."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.graphs.capture.eager_work import eager_kernels
from engine_builder.graphs.capture.lengths import evaluate
from engine_builder.pipelines.blocks.forms import Form
from engine_builder.plans.cards import Card
from engine_builder.plans.roofline import INT8_ATTENTION, PredictedTime, Work, predict
from engine_builder.weights.dtypes import ITEM_BYTES
from engine_builder.weights.layer_format import FP16_SUMS, OWN_TYPE, LayerFormat

_GLUE_PASSES = 2.5
"""A plan's glue moves about this many times the bytes of its layers' results."""
_CONVOLUTION_GLUE = 1.2
"""The glue between convolutions moves about this many times the bytes that they do."""
_WIDENING_BYTES = 3 + 4 + 4
"""Casting an 8-bit weight to 16 bits, rotating it back and scaling it moves this many bytes for each value."""

_BYTES_IN = {FP16_SUMS: 2, "fp8": 1, "int8": 1, "nvfp4": 0.5}


class _Layer(NamedTuple):
    """One linear layer in one call."""

    name: str
    source: str
    tokens: int
    rows: int
    columns: int
    dtype: str

    def product(self, layer_format: LayerFormat) -> Work:
        own_bytes = ITEM_BYTES[self.dtype]
        factors = (self.tokens + self.rows) * self.columns * _BYTES_IN.get(layer_format.arithmetic, own_bytes)
        arithmetic = self.dtype if layer_format.arithmetic == OWN_TYPE else layer_format.arithmetic
        moved = int(factors) + self.tokens * self.rows * own_bytes
        return Work("products", moved, 2 * self.tokens * self.rows * self.columns, arithmetic)

    def conversion(self, rows: int, stored: str | None, arithmetic: str, rotates: bool) -> Work:
        """Return the work of converting one of its factors. A plan's rotation is a kernel of its own."""
        own_bytes = ITEM_BYTES[self.dtype]
        item_bytes = _BYTES_IN.get(str(stored), own_bytes) + _BYTES_IN.get(arithmetic, own_bytes)
        return Work("glue", int(rows * self.columns * (item_bytes + 2 * own_bytes * rotates)))


def _lora_merge(layer: _Layer, rank: int) -> Work:
    count = layer.rows * layer.columns
    return Work("products", 2 * count * ITEM_BYTES[layer.dtype], 2 * count * rank, layer.dtype)


def _lora_branch(layer: _Layer, rank: int) -> Iterator[Work]:
    """PEFT multiplies by two factors, scales the result and adds it."""
    yield layer._replace(rows=rank).product(LayerFormat())
    yield layer._replace(columns=rank).product(LayerFormat())
    for tensors in (2, 3):
        yield Work("glue", tensors * layer.tokens * layer.rows * ITEM_BYTES[layer.dtype])


class BlockWork:
    """The kernels of one call of a block."""

    def __init__(self, call: BlockCall, capture: Capture, axes: Mapping[str, int], attention: str) -> None:
        weights = {weight.name: weight for piece in capture.pieces for weight in piece.network.weight_tensors}
        self._layers = []
        for name, linear in capture.linears.items():
            rows, columns = weights[name].shape({})
            tokens = int(evaluate(linear.rows, axes))
            self._layers.append(_Layer(name, linear.source, tokens, rows, columns, weights[name].dtype))
        changed: list[Any] = [call.leaves[index] for index, _ in capture.effects.overwritten]
        self._copies = [Work("glue", 2 * math.prod(leaf.shape) * leaf.dtype.itemsize) for leaf in changed]
        self._host_formats = call.formats
        self._loras = [(layer, call.lora_ranks[layer.name]) for layer in self._layers if layer.name in call.lora_ranks]
        widened = (layer.rows * layer.columns for layer in self._layers if layer.name in call.widened)
        self._widening = [Work("glue", _WIDENING_BYTES * count) for count in widened]
        self._others = eager_kernels(capture, axes)
        if "sage" in attention.lower() or "int8" in attention.lower():
            self._others = [
                work._replace(arithmetic=INT8_ATTENTION) if work.kind == "attention" else work for work in self._others
            ]

    def in_the_host(self, card: Card) -> PredictedTime:
        """A host's quantized layer is one kernel that rotates and quantizes its input, and then one product."""
        kernels = [*self._others, *self._widening, *(work for each in self._loras for work in _lora_branch(*each))]
        for layer in self._layers:
            layer_format = self._host_formats.get(layer.name, LayerFormat())
            kernels.append(layer.product(layer_format))
            if layer_format.converted_to:
                kernels.append(layer.conversion(layer.rows, layer_format.quantization, OWN_TYPE, rotates=False))
            elif layer_format.quantization:
                kernels.append(layer.conversion(layer.tokens, None, layer_format.quantization, rotates=False))
        return predict(kernels, card)

    def between_plans(self, card: Card) -> PredictedTime:
        """Return the time of attention, of merging LoRAs, and of writing into the arguments that the block changes."""
        merges = [_lora_merge(*each) for each in self._loras]
        attention = [work for work in self._others if work.kind == "attention"]
        return predict([*attention, *self._widening, *merges, *self._copies], card)

    def on_plans(self, form: Form, card: Card) -> PredictedTime:
        """Estimate the plans' kernels from their layers. ``trt-build inspect`` has the builder's own list."""
        products = [work for work in self._others if work.kind == "products"]
        if form.capture.is_convolutional:
            products += [Work("glue", int(_CONVOLUTION_GLUE * work.bytes)) for work in products]
        return self.between_plans(card) + predict([*products, *self._kernels_of(form)], card)

    def fastest(self, forms: Iterable[Form], card: Card) -> Form:
        return min(forms, key=lambda form: self.on_plans(form, card).total_ms)

    def _kernels_of(self, form: Form) -> Iterator[Work]:
        formats = form.formats
        converted_sources = set()
        for layer in self._layers:
            layer_format = formats.get(layer.name, LayerFormat())
            arithmetic = layer_format.arithmetic
            rotates = layer_format.converted_to == "int8" or layer_format.rotation_size > 0
            yield layer.product(layer_format)
            yield Work("glue", int(_GLUE_PASSES * layer.tokens * layer.rows * ITEM_BYTES[layer.dtype]))
            if layer_format.converted_to and (layer_format.quantization or arithmetic != OWN_TYPE):
                yield layer.conversion(layer.rows, layer_format.quantization, arithmetic, rotates)
            if arithmetic != OWN_TYPE and (layer.source, arithmetic) not in converted_sources:
                converted_sources.add((layer.source, arithmetic))
                yield layer.conversion(layer.tokens, None, arithmetic, rotates)
