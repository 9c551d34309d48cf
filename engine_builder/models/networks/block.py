"""One piece of a block of any transformer, as it was captured from its host's own module."""

import math
from typing import Any

import msgspec

from engine_builder.models.networks.layers import Shapes
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Tensor
from engine_builder.weights.dtypes import ITEM_BYTES
from engine_builder.weights.layer_format import NVFP4_BLOCK, OWN_TYPE, LayerFormat

BLOCK_REVISION = 2
"""Raise this when a captured graph is built in another way. The first revision had none in its keys."""


class Block(Network, frozen=True, tag="block"):
    """A captured graph's digest, and its tensors. Each tensor has the type that it has in the host."""

    SKETCHED = True
    HOST_WEIGHTS = True

    digest: str
    """The SHA-256 of its graph. Everything else here follows from the graph, apart from the last two fields."""
    input_tensors: tuple[Tensor, ...]
    output_tensors: tuple[Tensor, ...]
    weight_tensors: tuple[Tensor, ...]
    formats: tuple[tuple[str, LayerFormat], ...] = ()
    """The name and format of each weight that is stored or multiplied in another type than its own."""
    channels_last: tuple[str, ...] = ()
    """The inputs and outputs of five axes that lie in memory with their second axis last."""

    def key(self) -> dict[str, Any]:
        formats = msgspec.to_builtins(dict(self.formats))
        layout = {"channels last": list(self.channels_last)} if self.channels_last else {}
        return {"kind": "block", "digest": self.digest, "formats": formats, "block revision": BLOCK_REVISION} | layout

    def weights(self) -> Shapes:
        return {tensor.name: tensor.shape({}) for tensor in self.weight_tensors}

    def inputs(self, precision: str) -> tuple[Tensor, ...]:
        return self.input_tensors

    def outputs(self, precision: str) -> tuple[Tensor, ...]:
        return self.output_tensors

    def head_sizes(self) -> set[int]:
        return set()  # Attention is left to the host.

    @property
    def arithmetics(self) -> set[str]:
        """What its layers are multiplied in, apart from their own float type."""
        return {layer_format.arithmetic for _, layer_format in self.formats} - {OWN_TYPE}

    def quantized(self) -> list[str]:
        return [name for name, layer_format in self.formats if layer_format.quantization]

    def layer_formats(self, quantization: str | None) -> dict[str, LayerFormat]:
        return dict(self.formats)

    def weight_bytes(self, precision: str, quantization: str | None = None) -> int:
        """Return the size of one layer's weights."""
        formats = dict(self.formats)
        return sum(_stored_bytes(tensor, formats.get(tensor.name)) for tensor in self.weight_tensors)


def _stored_bytes(tensor: Tensor, layer_format: LayerFormat | None) -> int:
    shape = tensor.shape({})
    count = math.prod(shape)
    if layer_format is None or not layer_format.quantization:
        return count * ITEM_BYTES[tensor.dtype]
    scale_bytes = ITEM_BYTES["fp32"] * (1 if layer_format.has_one_scale else shape[0])
    return scale_bytes + (count // 2 + count // NVFP4_BLOCK if layer_format.quantization == "nvfp4" else count)
