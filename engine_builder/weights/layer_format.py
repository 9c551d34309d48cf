"""The ways in which a linear layer's weight may be stored, and the arithmetic in which a plan may multiply by it."""

from collections.abc import Iterable

import msgspec

NVFP4_BLOCK = 16
"""This many neighbouring values of an NVFP4 matrix share one FP8 scale."""
NVFP4_TILE = (128, 64)
"""The block scales are stored tile by tile, so an NVFP4 matrix must be made of whole tiles of this shape."""
KERNEL_ALIGNMENT = 16
"""Both sides of a matrix must be multiples of this, for it to be multiplied in 8 bits."""
FP16_SUMS = "fp16 sums"
"""The arithmetic in which both factors are cast to fp16, so that TensorRT may also sum in fp16."""
OWN_TYPE = "own type"
"""The arithmetic in which the weight is expanded to the block's own float type, and summed in fp32."""
_NEWEST_FIRST = ("nvfp4", "fp8", "int8")
_ROTATION_SIZES = (256, 64, 16, 4)


class LayerFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    """The format of one layer. The defaults are those of a matrix of floats that is multiplied as it is."""

    quantization: str | None = None
    """This is ``fp8``, ``int8`` or ``nvfp4`` if the weight is stored in that type."""
    has_one_scale: bool = False
    """Whether the whole matrix has one scale. Otherwise each row has its own."""
    has_input_scale: bool = False
    """Whether the layer comes with a scale for its input. Otherwise the graph works one out."""
    rotation_size: int = 0
    """If this is not 0, each group of this many columns has been rotated by a Hadamard matrix, which is ConvRot."""
    converted_to: str | None = None
    """This is ``int8``, ``FP16_SUMS`` or ``OWN_TYPE`` if the plan converts the weight on every call."""

    @property
    def arithmetic(self) -> str:
        """What the product is computed in."""
        return self.converted_to or self.quantization or OWN_TYPE


def own_format(quantization: str, columns: int) -> LayerFormat:
    """Return the format of trt-build's own ``fp8`` or ``int8`` for a matrix with this many columns."""
    return LayerFormat(quantization, rotation_size=rotation_size_for(columns) if quantization == "int8" else 0)


def rotation_size_for(columns: int) -> int:
    """Return the largest group that fits. A rotation spreads each outlier over its group, and larger is more exact."""
    return next((size for size in _ROTATION_SIZES if columns % size == 0), 0)


def most_demanding(formats: Iterable[LayerFormat]) -> str | None:
    """Return the quantization that needs the newest GPU, which is the one that a plan of these layers is known by."""
    used = {name for layer in formats for name in (layer.quantization, layer.converted_to)}
    return next((name for name in _NEWEST_FIRST if name in used), None)
