"""``--precision`` names either a float type or a quantization. Inside the package, the two are kept apart."""

from typing import NamedTuple

from engine_builder.weights.dtypes import FLOAT_TYPES, QUANTIZATIONS

PRECISIONS = (*FLOAT_TYPES, *QUANTIZATIONS)


class PrecisionOption(NamedTuple):
    """The two things that ``--precision`` can name. At most one of them is set."""

    float_type: str | None
    """None leaves each part in its family's default."""
    quantization: str | None


def split_precision(option: str | None) -> PrecisionOption:
    if option in QUANTIZATIONS:
        return PrecisionOption(float_type=None, quantization=option)
    return PrecisionOption(float_type=option, quantization=None)
