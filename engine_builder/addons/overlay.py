"""Weights in memory, as a whole model or laid over the parts of another."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.families.family import Checkpoint, Family
from engine_builder.families.registry import FAMILIES, unsupported
from engine_builder.families.signs import kind_of
from engine_builder.spec import Spec
from engine_builder.weights.held import UNNAMED, InMemory, in_memory
from engine_builder.weights.named import Weights


def components_of(held: InMemory, family: Family) -> dict[str, Weights]:
    """A pipeline has more, such as a safety checker, which get no plan and stay as they are."""
    named = {name: weights for name, weights in held._weights.items() if name != UNNAMED}
    if held._is_pipeline:
        named = {name: weights for name, weights in named.items() if family.parts_in(name)}
    return named | (family.split(held._weights[UNNAMED]) if UNNAMED in held._weights else {})


def architecture_of(held: InMemory) -> tuple[Checkpoint, dict[str, Weights]]:
    refusals = []
    for family in FAMILIES.values():
        components = components_of(held, family)
        if components and all(map(family.parts_in, components)):
            configs = dict(held._configs)
            if UNNAMED in held._weights and len(components) == 1:
                configs = {next(iter(components)): configs.pop(UNNAMED, {})} | configs
            try:
                if checkpoint := family.from_memory(components, configs, str(held)):
                    return checkpoint, components
            except InputError as error:  # a later family may have another network under the same name
                refusals.append(error)
    if refusals:
        raise refusals[0]
    if UNNAMED in held._weights:
        raise InputError(f"The state dict is {kind_of(held._weights[UNNAMED])}.")
    raise unsupported(f"A model with the components {', '.join(held._weights)} and these tensors is")


def laid_over(spec: Spec, family: Family, weights: Any) -> Spec:
    """A component that is left out stays as it is."""
    given = in_memory(weights)
    if not (components := components_of(given, family)):
        raise InputError(
            f"The weights are not for {family.title}: they are {kind_of(given._weights.get(UNNAMED, {}))}."
        )
    if not isinstance(spec.model, InMemory):
        return dataclasses.replace(spec, model=given._with(components, str(spec.model)))
    model = spec.model._with(components_of(spec.model, family) | components, spec.model._base)
    model._modules = {name: each for name, each in model._modules.items() if name not in components} | given._modules
    if UNNAMED in spec.model._weights and len(model._weights) == 1:
        model._configs = {next(iter(model._weights)): model._configs.get(UNNAMED, {})} | model._configs
    return dataclasses.replace(spec, model=model)


def with_components(checkpoint: Checkpoint, held: InMemory, components: dict[str, Weights]) -> Checkpoint:
    """Takes out of ``components`` those that the checkpoint has parts for."""
    family = checkpoint.family
    for name in list(components):
        if parts := [part for part in family.parts_in(name) if part in checkpoint.networks]:
            checkpoint = family.with_weights(checkpoint, components.pop(name), parts, parts, f"The {name} in memory")
            module = held._modules.get(name, held._modules.get(UNNAMED))
            if module is not None and (patches := family.pipeline().patches_in(module)):
                warning = f"The {name} in memory has {' and '.join(patches)}, which its engine will not use."
                checkpoint = replace(checkpoint, warnings=(*checkpoint.warnings, warning))
    return checkpoint
