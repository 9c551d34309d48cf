"""Keep the weights that the GPU has no room for in RAM, with diffusers' group offloading."""

from collections.abc import Mapping
from typing import Any

import torch

from engine_builder.core.events import Reporter
from engine_builder.generation.block_plans import BlockPlans
from engine_builder.generation.module_weights import ModuleWeights, read_tensor
from engine_builder.models.networks.flat_module import FlatModule
from engine_builder.models.networks.network import Network
from engine_builder.pipelines.blocks.finding import is_denoiser_name
from engine_builder.runtime.memory_verdict import Way
from engine_builder.runtime.runner import torch_type
from engine_builder.weights.weight import Weights, check_unchanged


def offload_blocks(denoiser: torch.nn.Module, gpu: torch.device) -> None:
    """Keep a denoiser in RAM, and bring each block to the GPU as it runs. Its blocks may be on plans already."""
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(denoiser, gpu, offload_type="block_level", num_blocks_per_group=1)


def place_components(components: Mapping[str, Any], way: Way, gpu: torch.device) -> None:
    """Move a stock pipeline's modules to the GPU, apart from those that this way leaves in RAM between calls."""
    from diffusers.hooks import apply_group_offloading

    for name, module in components.items():
        if not isinstance(module, torch.nn.Module):
            continue
        is_text_encoder = name.startswith("text_encoder")
        if way == "offloaded" and is_denoiser_name(name):
            offload_blocks(module, gpu)
        elif (way != "resident" and is_text_encoder) or (way == "offloaded" and not hasattr(module, "decode")):
            apply_group_offloading(module, gpu, offload_type="leaf_level")
        else:
            module.to(gpu)


class OffloadedDenoiser:
    """diffusers' own module for a family's transformer, which is called as its whole plan would be.

    The weights are read as they are for any plan, so a UI's separate files serve here too.
    """

    def __init__(self, part: str, network: Network, precision: str, plans: BlockPlans, report: Reporter) -> None:
        """``report`` is for the first ``load``."""
        self.precision = precision
        self._plans = plans
        self._part = part
        self._inputs = network.inputs(precision)
        self._module = FlatModule(network).requires_grad_(False)
        self._report = report
        self._weights: ModuleWeights | None = None

    def load(self, weights: Weights) -> None:
        """Take these weights. After the first time, only those that differ are read, as when a LoRA changes."""
        if self._weights:
            self._weights.change_only(weights)
            return
        report, transformer = self._report, self._module.inner
        report("started", self._part, "load")
        tensors = {}
        for name, weight in weights.items():
            report.check()
            tensors[name] = read_tensor(name, weight, torch_type(self.precision))
        check_unchanged(weights)
        transformer.load_state_dict(tensors, assign=True)
        tensors.clear()  # A weight that is put in 8 bits can then be freed at once.
        self._weights = ModuleWeights(transformer, weights)
        with self._plans.reporting_to([report], report):
            self._plans.accelerate({self._part: transformer}, {})
        offload_blocks(transformer, self._plans.device)
        report("finished", self._part, "load")

    @torch.no_grad()
    def __call__(self, **tensors: Any) -> torch.Tensor:
        inputs = [
            torch.as_tensor(tensors[declared.name]).to(self._plans.device, torch_type(declared.dtype))
            for declared in self._inputs
        ]
        prediction: torch.Tensor = self._module(*inputs)[0]
        return prediction

    def close(self) -> None:
        self._plans.close()
