"""Hand a checkpoint's weights to a runner, in the layout that its plan was built for."""

import torch

from engine_builder.core.errors import InputError
from engine_builder.plans.plan import Plan, WeightInput
from engine_builder.runtime.runner import Runner
from engine_builder.weights.arrays import Reader
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.named import Weight, Weights, check_unchanged


class WeightFeed:
    """Knows what each input holds, so that a swap writes only those that change. Values always come from the files."""

    def __init__(self, plan: Plan, runner: Runner) -> None:
        self._runner = runner
        self._precision = plan.precision
        self._inputs = plan.weight_inputs or [
            WeightInput(name, (name,), shape) for name, shape in plan.network.weights().items()
        ]
        self._held: dict[str, list[Weight]] = {}

    def load(self, weights: Weights) -> int:
        """Returns how many inputs were written."""
        read = Reader(self._precision)
        written = 0
        for target in self._inputs:
            sources = [weights[name] for name in target.sources]
            if self._held.get(target.name) != sources:
                pieces = [as_tensor(read(name, weights[name]), self._precision) for name in target.sources]
                self._held.pop(target.name, None)
                whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
                self._runner.set_weight(target, whole[target.rows].view(target.shape))
                self._held[target.name] = sources
                written += 1
        if written:
            try:
                check_unchanged(weights)
            except InputError:
                self._held.clear()  # any of them may have been read half way through the change
                raise
        return written
