"""This is what a runtime must provide for one part. ``Part`` does the checking, splitting and locking above it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch

from engine_builder.plans.weight_inputs import WeightInput
from engine_builder.weights.dtypes import DTYPE_NAMES

Call = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]
"""A function that takes the plan's inputs in order, and returns outputs that no later call will touch."""


class WeightHolder(Protocol):
    """Holds the weights that a plan takes as inputs."""

    gpu: torch.device | None
    """The GPU that holds the weights, or None if they are on the CPU."""

    def set_weight(self, weight: WeightInput, value: torch.Tensor, shared: bool = False) -> torch.Tensor:
        """Set a weight input, and return the tensor that calls will read.

        With ``shared``, that is the value itself if possible. It is never written to again, so the caller may keep it.
        """


class Runner(WeightHolder, Protocol):
    """One plan, loaded by a runtime."""

    def prepare(self, profile: int, axes: Mapping[str, int]) -> Call:
        """Return the call that runs the plan in this profile, with its axes at these lengths."""

    def release(self) -> None:
        """Free the weights that were set, and all working memory."""

    def close(self) -> None:
        """Free everything. The runner cannot be used again."""


def torch_type(dtype: str) -> torch.dtype:
    """Return torch's type for a name such as ``fp16``."""
    torch_dtype: torch.dtype = getattr(torch, DTYPE_NAMES[dtype])
    return torch_dtype
