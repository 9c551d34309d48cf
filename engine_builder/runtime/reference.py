"""Run a part in plain torch, as the reference for its engine or as the stand-in for a part that has no engine."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from engine_builder.core.errors import explaining_missing_packages
from engine_builder.models.networks.flat_module import FlatModule
from engine_builder.models.networks.network import Network
from engine_builder.runtime.runner import torch_type
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.merge import as_tensor
from engine_builder.weights.weight import Weights

PartCall = Callable[..., Any]
"""A function that takes tensors by name, and returns a tensor or a dict of several."""


@explaining_missing_packages()
def torch_part(
    network: Network,
    weights: Weights,
    precision: str,
    device: torch.device,
    compiled: bool = False,
    streamed: bool = False,
) -> PartCall:
    """Return a function that runs the network in torch, and is called as a ``Part`` is.

    With ``streamed``, a linear layer reads its weight as it runs, so that no model is too large. A call may also bring
    another value for a weight, under the weight's name, and inputs that only the torch module has.
    """
    module = FlatModule(network)
    _load_weights(module, weights, precision, device, streamed)
    forward = torch.compile(module, dynamic=False) if compiled else module
    declared_inputs = network.inputs(precision)
    output_names = [tensor.name for tensor in network.outputs(precision)]

    def call_with_extras(inputs: tuple[torch.Tensor, ...], extras: Mapping[str, torch.Tensor]) -> Any:
        extras = {name: value.to(device) for name, value in extras.items()}
        replaced_weights = {}
        for name in weights.keys() & extras:
            replaced_weights[f"inner.{name}"] = extras.pop(name).to(torch_type(precision))
        return torch.func.functional_call(module, replaced_weights, inputs, {"extras": extras})

    @torch.no_grad()
    def call(**tensors: Any) -> Any:
        inputs = []
        for declared in declared_inputs:
            value = torch.as_tensor(tensors.pop(declared.name))
            inputs.append(value.to(device, torch_type(declared.dtype)))
        results = call_with_extras(tuple(inputs), tensors) if tensors else forward(*inputs)
        return results[0] if len(output_names) == 1 else dict(zip(output_names, results, strict=True))

    return call


def _load_weights(module: FlatModule, weights: Weights, precision: str, device: torch.device, streamed: bool) -> None:
    """Give the module its weights. A streamed linear layer keeps a placeholder, and reads its weight on every call."""
    reader = WeightReader(precision)

    def read_weight(name: str) -> torch.Tensor:
        return as_tensor(reader(name, weights[name]), precision).to(device)

    def streamed_forward(name: str, layer: torch.nn.Linear, hidden_states: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(hidden_states, read_weight(name), layer.bias)

    placeholders = {}
    for path, layer in module.inner.named_modules():
        if streamed and type(layer) is torch.nn.Linear:
            placeholders[f"{path}.weight"] = layer.weight.to(torch_type(precision))
            vars(layer)["forward"] = functools.partial(streamed_forward, f"{path}.weight", layer)
    state_dict = {name: placeholders[name] if name in placeholders else read_weight(name) for name in weights}
    module.inner.load_state_dict(state_dict, assign=True)


def example_inputs(
    network: Network, precision: str, axes: Mapping[str, int], device: torch.device, seed: int = 0
) -> dict[str, torch.Tensor]:
    """Return seeded random inputs for the network, on the scale of real ones."""
    generator = torch.Generator().manual_seed(seed)
    inputs = {}
    for tensor in network.inputs(precision):
        noise = torch.randn(tensor.shape(axes), generator=generator, device="cpu")
        inputs[tensor.name] = network.example(tensor.name, noise).to(device, torch_type(tensor.dtype))
    return inputs


def output_tensors(result: Any) -> list[torch.Tensor]:
    """Return a part's result as a list, whether it has one output or several."""
    return list(result.values()) if isinstance(result, dict) else [result]
