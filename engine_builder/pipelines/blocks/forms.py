"""List the arithmetics in which a captured block may run on a card.

By default a block's error against fp32 is at most twice the host's own. A bf16 layer may thus sum in fp16, but an fp16
layer may not, and a layer that the host multiplies in FP8 may be multiplied in rotated INT8.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from engine_builder.core.errors import CaptureError
from engine_builder.graphs.capture.capture import BlockCall, Capture
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import Tensor
from engine_builder.plans.cards import Card
from engine_builder.weights.layer_format import FP16_SUMS, KERNEL_ALIGNMENT, OWN_TYPE, LayerFormat

_FLOATS = LayerFormat()


@dataclass(frozen=True)
class Form:
    """A capture with a format for each of its layers."""

    capture: Capture
    networks: tuple[Block, ...]
    """The network of each piece."""

    @property
    def formats(self) -> dict[str, LayerFormat]:
        return {name: layer_format for network in self.networks for name, layer_format in network.formats}

    @property
    def arithmetics(self) -> set[str]:
        """What its layers are multiplied in, leaving out the block's own type unless there is no other."""
        names = {name for network in self.networks for name in network.arithmetics}
        return names or {piece.precision for piece in self.capture.pieces}

    def __str__(self) -> str:
        return " and ".join(sorted(self.arithmetics))


def forms_of(capture: Capture, call: BlockCall, axes: Mapping[str, int], card: Card) -> list[Form]:
    """Return the forms, from the fastest arithmetic to the host's own.

    Converting a weight on each call pays only if it meets many tokens. So only the layers that see the longest axis are
    converted, and not those of a prompt or of a modulation.
    """
    for name in (call.formats.keys() & capture.weights_read) - capture.linears.keys():
        raise CaptureError(f"it uses its quantized weight {name.removeprefix('block.')} outside a linear layer")
    longest = max(axes, key=axes.__getitem__, default="")

    def form(convert: Callable[[LayerFormat, Tensor], LayerFormat | None]) -> Form:
        def format_of(weight: Tensor) -> LayerFormat:
            host_format = call.formats.get(weight.name, _FLOATS)
            sees_tokens = longest in map(str, capture.linears[weight.name].rows.free_symbols)
            is_aligned = math.gcd(*weight.shape({})) % KERNEL_ALIGNMENT == 0
            converted = convert(host_format, weight) if sees_tokens and is_aligned else None
            return converted or _as_the_host(host_format, weight)

        networks = []
        for piece in capture.pieces:
            matrices = [weight for weight in piece.network.weight_tensors if weight.name in capture.linears]
            formats = [(weight.name, format_of(weight)) for weight in matrices]
            networks.append(replace(piece.network, formats=tuple(each for each in formats if each[1] != _FLOATS)))
        return Form(capture, tuple(networks))

    def as_exact(host_format: LayerFormat, weight: Tensor) -> LayerFormat | None:
        if host_format.arithmetic == "fp8" and card.peak("int8") > card.peak("fp8"):
            return _in_int8(host_format, weight)
        if host_format.arithmetic == OWN_TYPE and weight.dtype == "bf16" and card.gains_from_fp16_sums:
            return replace(host_format, converted_to=FP16_SUMS)
        return None

    conversions = [*([_in_int8] if call.allows_int8 else []), as_exact, lambda host_format, weight: None]
    # A VAE's few linear layers are not worth a second plan of all its convolutions.
    return list(dict.fromkeys(map(form, conversions[-1:] if capture.is_convolutional else conversions)))


def _in_int8(host_format: LayerFormat, weight: Tensor) -> LayerFormat | None:
    if host_format.quantization in ("int8", "nvfp4"):
        return None
    return replace(host_format, converted_to="int8", has_input_scale=False)


def _as_the_host(host_format: LayerFormat, weight: Tensor) -> LayerFormat:
    """torch sums an fp16 product in fp32, and TensorRT must be asked to."""
    return LayerFormat(converted_to=OWN_TYPE) if host_format == _FLOATS and weight.dtype == "fp16" else host_format
