"""Give the weights of a loaded torch module other values, and their own again."""

import functools

import torch

from engine_builder.core.events import SILENT, Reporter
from engine_builder.pipelines.blocks.quantized_weight import QuantizedWeight, replace_weight
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.dtypes import DTYPE_NAMES
from engine_builder.weights.in_memory import state_dict_weights
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.weight import Weight, Weights, check_unchanged

_PRECISIONS = {getattr(torch, name): precision for precision, name in DTYPE_NAMES.items()}


def read_tensor(name: str, weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    precision = _PRECISIONS[dtype]
    return as_tensor(WeightReader(precision)(name, weight), precision)


class ModuleWeights:
    def __init__(self, module: torch.nn.Module, stored: Weights) -> None:
        """``stored`` has what the module was loaded from. It may lack weights that its library renamed."""
        self._module = module
        self.shapes = {name: tuple(weight.shape) for name, weight in module.state_dict(keep_vars=True).items()}
        self._originals = {
            name: weight for name, weight in stored.items() if weight.stored.shape == self.shapes.get(name)
        }
        self._quantized_originals: dict[str, torch.Tensor] = {}
        self._changed: dict[str, Weight | None] = {}
        """A weight is None here while its value is unknown."""

    def _tensor(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = functools.reduce(getattr, name.split("."), self._module)  # type: ignore[assignment]
        return tensor

    def original(self, name: str) -> Weight:
        """Return the weight as it was loaded. One that no file has under this name is kept as it is.

        A change gives a weight other memory, so the one that is kept may still be a view of its single file.
        """
        if name not in self._originals:
            kept = self._tensor(name).detach().to("cpu")
            if isinstance(kept, QuantizedWeight):
                self._quantized_originals[name] = kept
            self._originals |= state_dict_weights({name: kept})
        return self._originals[name]

    def change_only(self, weights: Weights, report: Reporter = SILENT) -> None:
        """Give these weights these values, and all others their own. Only those that differ are read."""
        wanted = {name: self._originals[name] for name in self._changed} | weights
        for name, weight in wanted.items():
            if self._changed.get(name, self._originals.get(name)) == weight:
                continue
            report.check()
            self._changed[name] = None
            parameter = self._tensor(name)
            if weight == self._originals.get(name) and name in self._quantized_originals:
                parameter.data = self._quantized_originals[name].to(parameter.device)
            else:
                replace_weight(parameter, read_tensor(name, weight, parameter.dtype))
            check_unchanged({name: weight})
            self._changed[name] = weight
        self._changed = {name: weight for name, weight in self._changed.items() if name in weights}
