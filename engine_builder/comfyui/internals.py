"""Every private name of ComfyUI and comfy-kitchen that the nodes use. Any release may change one."""

from typing import Any

UNET_FORWARD = "_forward"
"""The method of a UNet that lies inside the wrappers of other nodes."""


def multiplies_in_full_precision(layer: Any) -> bool:
    """Say whether a quantized layer's weight is expanded before it is used."""
    return bool(layer._full_precision_mm or getattr(layer, "comfy_force_cast_weights", False))


def stored_values(weight: Any) -> Any:
    """Return the narrow values of a ``QuantizedTensor``."""
    return weight._qdata
