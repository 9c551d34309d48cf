"""Add LoRA deltas to a weight. torch does the sums, as numpy converts fp16 many times slower."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine_builder.weights.dtypes import DTYPE_NAMES

Array = NDArray[Any]
_BLOCK_ELEMENTS = 200_000
"""How many elements are merged at a time, so that the fp32 copy stays in the processor's cache."""


def as_tensor(array: Array, precision: str) -> torch.Tensor:
    """Return a tensor that shares the array's memory. It goes through bytes, since torch does not know numpy's bf16."""
    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, DTYPE_NAMES[precision]))


def merge(weight: Array, precision: str, factors: Sequence[tuple[Array, Array]]) -> None:
    """Add ``up @ down`` to the weight in place, for each pair. The products are summed in fp32 and rounded once."""
    matrix = as_tensor(weight, precision).view(len(weight), -1)
    all_up = torch.cat([torch.from_numpy(up).view(len(matrix), -1) for up, _ in factors], dim=1)
    all_down = torch.cat([torch.from_numpy(down).view(len(down), -1) for _, down in factors])
    rows_per_block = max(1, _BLOCK_ELEMENTS // matrix.shape[1])
    for block, up_block in zip(matrix.split(rows_per_block), all_up.split(rows_per_block), strict=True):
        block.copy_(block.float().addmm_(up_block, all_down))
