"""Any network as a torch module that takes and returns its tensors in order: what is exported, and compared with."""

import torch

from engine_builder.networks.network import Network

TRACED_AXES = {"batch": 3, "height": 264, "width": 344, "tokens": 91}
"""The latent is 33x43. At a multiple of 8, diffusers takes a branch that freezes an exact 2x upsample into the graph.
No two axes are equal, or the tracer would tie them together."""


class Flat(torch.nn.Module):
    """``inner`` has the published weight names. It is on the meta device, where weights have shapes and no data."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.names = [tensor.name for tensor in network.inputs("fp32")]
        with torch.device("meta"):
            self.inner = network.module().eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.network.forward(self.inner, dict(zip(self.names, inputs, strict=True)))
