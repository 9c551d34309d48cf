"""Wrap a network as a torch module that takes and returns tensors in order, to export it or to check a plan."""

from typing import Any

import torch

from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import BATCH


def traced_axes(network: Network) -> dict[str, int]:
    """Return the length of each axis in the example call that is traced."""
    return {BATCH: 3} | {axis.name: axis.traced_length for axis in network.axes}


class FlatModule(torch.nn.Module):
    """A module with the same inputs and outputs as the network's plan.

    ``inner`` has the published weight names. It is on the meta device, where weights have shapes and no data.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.input_names = [tensor.name for tensor in network.inputs("fp32")]
        with torch.device("meta"):
            self.inner = network.module().eval()

    def forward(self, *inputs: torch.Tensor, extras: Any = None) -> tuple[torch.Tensor, ...]:
        """Run the network. ``extras`` holds, by name, inputs that the module takes and no plan has."""
        named_inputs = dict(zip(self.input_names, inputs, strict=True))
        return self.network.forward(self.inner, named_inputs | (extras or {}))
