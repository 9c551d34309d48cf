"""Any network as a torch module that takes and returns its tensors in order: what is exported, and compared with."""

from typing import Any

import torch

from engine_builder.networks.network import Network


def traced_axes(network: Network) -> dict[str, int]:
    """The latent is 33x43. At a multiple of 8, diffusers takes a branch that freezes a 2x upsample into the graph.

    No two axes are equal, or the tracer would tie them together.
    """
    return {"batch": 3, "height": 33 * network.side_step, "width": 43 * network.side_step, "tokens": 91}


class Flat(torch.nn.Module):
    """``inner`` has the published weight names. It is on the meta device, where weights have shapes and no data."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.names = [tensor.name for tensor in network.inputs("fp32")]
        with torch.device("meta"):
            self.inner = network.module().eval()

    def forward(self, *inputs: torch.Tensor, extras: Any = None) -> tuple[torch.Tensor, ...]:
        """``extras`` are inputs that no plan has."""
        return self.network.forward(self.inner, dict(zip(self.names, inputs, strict=True)) | (extras or {}))
