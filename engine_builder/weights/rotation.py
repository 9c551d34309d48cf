"""The rotation that makes INT8 more exact. It is ConvRot's, so ComfyUI's rotated files bind as they are."""

import functools

import numpy as np


@functools.cache
def hadamard(size: int) -> np.typing.NDArray[np.float32]:
    """Return the rotation of a size that is a power of 4. It is symmetric, and so undoes itself.

    The smallest is all ones, but for its anti-diagonal.
    """
    smallest = (1 - 2 * np.fliplr(np.eye(4))) / 2
    return np.asarray(smallest if size <= 4 else np.kron(hadamard(size // 4), smallest), np.float32)
