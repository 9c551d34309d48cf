"""Round FLUX's timestep and guidance as diffusers does.

A plan takes both in fp32. diffusers multiplies by 1000 in 16 bits, so in bf16 a guidance of 3.5 becomes 3504.
The sinusoidal embedding makes that a different image.
"""

import torch

FLUX_TIME_SCALE = 1000


def times_1000_as_host(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiply by 1000 in the host's type, and return the result in fp32. One that overflows fp16 is not rounded."""
    rounded = (value.to(dtype) * FLUX_TIME_SCALE).float()
    return torch.where(rounded.isfinite(), rounded, value.float() * FLUX_TIME_SCALE)


def guidance_as_host(guidance: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the guidance that a plan, which multiplies it by 1000 itself, embeds as the host would."""
    return times_1000_as_host(guidance, dtype) / FLUX_TIME_SCALE
