"""Compare a plan's results with the host's, token by token.

A block adds a little to the states that it is given, and a few huge values decide any norm of a whole tensor. Either
would hide a wrong plan. So each token's error is judged against what the block added to that token.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

TOLERANCES = {"fp32": 5e-3, "fp16": 1e-2, "bf16": 4e-2, "fp8": 0.15, "int8": 0.15, "nvfp4": 0.3}
"""The relative error that a block's plan may have. A GPU multiplies fp32 with 10 bits."""
PART_TOLERANCES = {
    # The CPU rounds to fp16 between operations at most. A GPU also sums in fp16, and multiplies fp32 as TF32 (11 bits).
    # The 8-bit limits are about three times the error of flan-t5-small, whose trained weights have outliers.
    "onnx": {"fp32": 1e-4, "fp16": 5e-3, "bf16": 4e-2, "fp8": 2e-1, "int8": 1e-1},
    "tensorrt": {"fp32": 5e-3, "fp16": 2e-2, "bf16": 1e-1, "fp8": 2e-1, "int8": 2e-1},
}
"""The same for a whole network, in which the errors of many blocks add up, by runtime."""
_SLICE_ELEMENTS = 2**24
"""Only this much of a tensor is in fp32 at a time."""
_SPREAD = 3
"""The median token must be within the tolerance, and the root mean square of all tokens within this many times it."""


class Comparison(NamedTuple):
    error: float
    """The largest relative error of any output."""
    matches: bool
    is_finite: bool = True
    """If the host's own results are not, then those were not compared."""
    is_conclusive: bool = False
    """Whether a plan that did nothing would have failed."""


def compare(
    ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], tolerance: float
) -> Comparison:
    """Compare a plan's results with the block's. ``inputs`` are the tensors that the block may have added to."""
    if [(each.shape, each.dtype) for each in ours] != [(each.shape, each.dtype) for each in theirs]:
        return Comparison(math.inf, matches=False)
    pairs = [(our, their) for our, their in zip(ours, theirs, strict=True) if their.numel()]
    results = [_compare_one(our, their, inputs, tolerance) for our, their in pairs]
    return Comparison(
        error=max((result.error for result in results), default=0.0),
        matches=all(result.matches for result in results),
        is_finite=all(result.is_finite for result in results),
        is_conclusive=any(result.is_conclusive for result in results),
    )


def _compare_one(
    ours: torch.Tensor, theirs: torch.Tensor, inputs: Sequence[torch.Tensor], tolerance: float
) -> Comparison:
    sizes = _distances(theirs, None)
    if not sizes.isfinite().all():
        return Comparison(0.0, matches=True, is_finite=torch.equal(ours, theirs))
    errors = _distances(ours, theirs)
    if not errors.isfinite().all():
        return Comparison(math.inf, matches=False)
    given = [
        each for each in inputs if (each.shape, each.dtype, each.device) == (theirs.shape, theirs.dtype, theirs.device)
    ]
    added = min([sizes, *(_distances(each, theirs) for each in given)], key=lambda distances: float(distances.sum()))
    epsilon = torch.finfo(theirs.dtype).eps if theirs.is_floating_point() else 0.0
    rounding = max(epsilon / 2, 4 * torch.finfo(torch.float32).eps) * sizes
    # A token to which next to nothing is added, such as padding, is judged against a usual one.
    allowed = tolerance * added.maximum(added.median() / 4) + rounding + torch.finfo(torch.float32).tiny

    def passes(distances: torch.Tensor) -> bool:
        ratios = distances / allowed
        return bool(ratios.median() <= 1 and ratios.square().mean() <= _SPREAD**2)

    error = float(errors.norm() / sizes.norm() if sizes.any() else errors.norm())
    return Comparison(error, passes(errors), is_conclusive=not passes(added))


def _distances(first: torch.Tensor, second: torch.Tensor | None) -> torch.Tensor:
    """Return the distance between each token of one tensor and that of another, or else its length."""
    rows = [_as_rows(tensor) for tensor in (first, second) if tensor is not None]
    slices = zip(*(tensor.split(max(1, _SLICE_ELEMENTS // tensor.shape[1])) for tensor in rows), strict=True)
    return torch.cat([(part.float() - (others[0].float() if others else 0)).norm(dim=1) for part, *others in slices])


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.view_as_real(tensor).flatten(-2) if tensor.is_complex() else tensor
    return tensor.detach().reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
