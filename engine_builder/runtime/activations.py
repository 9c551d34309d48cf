"""One block of activation memory for all parts, which never run at the same time."""

import torch

from engine_builder.runtime.device import Device


class Activations:
    """As large as the largest shape that is bound now, and not as the profile's largest."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._needs: dict[object, int] = {}
        self._block: torch.Tensor | None = None
        self.address = self.size = 0

    def reserve(self, user: object, size: int) -> None:
        """The block may move. Each user compares ``address`` and ``size`` with its own before it runs."""
        needed = max(size, *self._needs.values(), 0)
        if needed != self.size:
            self._free()
            self._block = self._device.allocate((needed,), torch.uint8)
            self.address = self._block.data_ptr()
            self.size = needed
        self._needs[user] = size

    def release(self, user: object) -> None:
        self._needs.pop(user, None)
        if not self._needs:
            self._free()

    def _free(self) -> None:
        self._device.drain()
        self._block = None
        self.address = 0
        self.size = 0
        self._device.release_cached()  # torch would keep the block, and TensorRT cannot allocate from what torch keeps
