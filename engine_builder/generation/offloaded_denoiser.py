"""Run the transformer of a known family on block plans, with its weights in RAM, in place of its whole plan.

The weights are read as they are for any plan, so a UI's separate files and every format of LoRA serve here too.
"""

from typing import Any

import torch

from engine_builder.blocks.quantizing import replace_weight
from engine_builder.core.events import Reporter
from engine_builder.generation.block_plans import BlockPlans
from engine_builder.generation.offloading import offload_blocks
from engine_builder.networks.flat_module import FlatModule
from engine_builder.networks.network import Network
from engine_builder.pipelines.loaded import Loaded
from engine_builder.runtime.runner import torch_type
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.weight import Weight, Weights, check_unchanged


class OffloadedDenoiser:
    """diffusers' own module for a network, which is called as the network's engine would be."""

    def __init__(self, part: str, network: Network, precision: str, plans: BlockPlans, report: Reporter) -> None:
        """``report`` is for the first ``load``."""
        self.precision = precision
        self.plans = plans
        self._part = part
        self._inputs = network.inputs(precision)
        self._module = FlatModule(network).requires_grad_(False)
        self._report: Reporter | None = report
        self._loaded: dict[str, Weight] = {}

    def load(self, weights: Weights) -> None:
        """Take these weights. After the first time, only those that differ are read, as when a LoRA changes."""
        report, self._report = self._report, None
        try:
            if report is None:
                self._replace_changed(weights)
            else:
                self._set_up(weights, report)
            check_unchanged(weights)
        except BaseException:
            self._loaded.clear()
            raise
        self._loaded = dict(weights)

    def _read(self, name: str, weight: Weight) -> torch.Tensor:
        return as_tensor(WeightReader(self.precision)(name, weight), self.precision)

    def _set_up(self, weights: Weights, report: Reporter) -> None:
        report("started", self._part, "load")
        tensors = {}
        for name, weight in weights.items():
            report.check()
            tensors[name] = self._read(name, weight)
        transformer = self._module.inner
        transformer.load_state_dict(tensors, assign=True)
        tensors.clear()  # A weight that is put in 8 bits can then be freed at once.
        with self.plans.reporting_to([report], report):
            self.plans.accelerate({self._part: transformer})
        offload_blocks(transformer, self.plans.device)
        report("finished", self._part, "load")

    def _replace_changed(self, weights: Weights) -> None:
        tensors = self._module.inner.state_dict(keep_vars=True)
        for name, weight in weights.items():
            if self._loaded.get(name) != weight:
                replace_weight(tensors[name], self._read(name, weight))

    @torch.no_grad()
    def __call__(self, **tensors: Any) -> torch.Tensor:
        inputs = [
            torch.as_tensor(tensors[declared.name]).to(self.plans.device, torch_type(declared.dtype))
            for declared in self._inputs
        ]
        prediction: torch.Tensor = self._module(*inputs)[0]
        return prediction

    def close(self) -> None:
        self.plans.close()


def block_plans_of(loaded: Loaded) -> BlockPlans | None:
    """Return the plans on which the denoiser's blocks run, if it is offloaded."""
    denoiser = loaded.loader.offloaded_denoiser
    return denoiser.plans if isinstance(denoiser, OffloadedDenoiser) else None
