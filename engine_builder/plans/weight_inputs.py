"""Describe the inputs through which a plan takes its weights."""

import re

import msgspec
from msgspec.structs import replace

from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Shape
from engine_builder.weights.layer_format import NVFP4_BLOCK, LayerFormat

SCALE_FORM = "scale"
"""This is the form of an input that holds the numbers by which the rows of a quantized weight are multiplied."""
INPUT_SCALE_FORM = "input_scale"
"""This input holds the number by which a layer's input is divided before it is quantized."""
BLOCK_SCALES_FORM = "block_scales"
"""This input holds the FP8 scale of each block of an NVFP4 weight."""


class WeightInput(msgspec.Struct, frozen=True, array_like=True):
    """This input takes the weights in ``sources``, joined along their first axis and viewed as ``shape``."""

    name: str
    sources: tuple[str, ...]
    shape: Shape
    channels_last: bool = False
    form: str | None = None
    """This is the quantization for a quantized weight, one of the forms above for its scales, or else None."""
    row_span: tuple[int, int] | None = None
    """The start and stop of its rows in the joined weights. It takes all the rows except with ``split_weights``."""

    @property
    def rows(self) -> slice:
        """Return the rows of the joined weights that this input takes."""
        return slice(*self.row_span) if self.row_span else slice(None)

    def dtype(self, precision: str) -> str:
        """Return the input's type in a plan of this precision."""
        if self.form in (SCALE_FORM, INPUT_SCALE_FORM):
            return "fp32"
        if self.form == BLOCK_SCALES_FORM:
            return "fp8"
        return self.form or precision


def quantized_inputs(weight: WeightInput, layer_format: LayerFormat) -> list[WeightInput]:
    """Return the inputs that take a quantized matrix's place: its values, and then its scales."""
    if not layer_format.quantization:
        return [weight]
    rows, columns = weight.shape
    shapes = {layer_format.quantization: weight.shape, SCALE_FORM: (1, 1 if layer_format.has_one_scale else rows)}
    if layer_format.has_input_scale:
        shapes[INPUT_SCALE_FORM] = (1, 1)
    if layer_format.quantization == "nvfp4":
        shapes[BLOCK_SCALES_FORM] = (rows, columns // NVFP4_BLOCK)
    return [replace(weight, name=f"{weight.name}:{form}", form=form, shape=shape) for form, shape in shapes.items()]


def baked_weight_inputs(network: Network, quantization: str | None) -> list[WeightInput]:
    """Return the weights as the graph of a baked plan takes them."""
    formats = network.layer_formats(quantization)
    inputs: list[WeightInput] = []
    for name, shape in network.weights().items():
        weight = WeightInput(name, (name,), shape)
        if name in formats:
            inputs += quantized_inputs(weight, formats[name])
        else:
            inputs.append(weight)
    return inputs


_RELEASED_NAME_PATTERN = re.compile(r"[^\[:]*(?:\[(?P<start>\d+):(?P<stop>\d+)\])?(?::(?P<form>fp8|int8|scale))?")
"""An input is named ``WEIGHT[START:STOP]:FORM``, where both the rows and the form are optional."""


def migrate_weight_input(weight: WeightInput) -> WeightInput:
    """Fill in ``form`` and ``row_span`` for an input from an earlier release, which stored them only in its name."""
    match = _RELEASED_NAME_PATTERN.fullmatch(weight.name)
    if weight.form or weight.row_span or match is None:
        return weight
    row_span = (int(match["start"]), int(match["stop"])) if match["stop"] else None
    return replace(weight, form=match["form"], row_span=row_span)
