"""Use weights in memory, either as a whole model or in place of some of another model's components."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.models.families.common.torch_modules import patches_in
from engine_builder.models.families.description import Component, ModelDescription
from engine_builder.models.families.detect import as_seen_by
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.spec import Spec
from engine_builder.weights.in_memory import UNNAMED, Contents, InMemory, as_in_memory
from engine_builder.weights.weight import Weights


def describe_in_memory(contents: Contents) -> ModelDescription:
    """Describe a model in memory in the form from which its family is detected."""
    components = {
        name: Component(weights=weights, config=contents.configs.get(name, {}))
        for name, weights in contents.weights.items()
    }
    unnamed = components.pop(UNNAMED, None)
    return ModelDescription(
        name=str(contents),
        components=components,
        unnamed=unnamed,
        is_pipeline=contents.pipeline_config is not None,
        pipeline_config=contents.pipeline_config or {},
        scheduler_config=contents.configs.get("scheduler", {}),
    )


def components_of(contents: Contents, family: Family) -> dict[str, Weights]:
    """Return the weights by the names that this family has for its components."""
    components = as_seen_by(family, describe_in_memory(contents)).components
    return {name: component.weights for name, component in components.items()}


def with_weights_overlaid(spec: Spec, family: Family, weights: Any) -> Spec:
    """Return the spec with these weights in place of its model's own. A component that is left out stays as it is."""
    overlay = as_in_memory(weights).contents
    components = components_of(overlay, family)
    if not components:
        description = identify_tensors(overlay.weights.get(UNNAMED, {}))
        raise InputError(f"The weights are not for {family.title}: they are {description}.")
    if not isinstance(spec.model, InMemory):
        contents = replace(overlay, weights=components, base=str(spec.model))
        return dataclasses.replace(spec, model=InMemory(contents))

    current = spec.model.contents
    merged_weights = components_of(current, family) | components
    kept_modules = {name: module for name, module in current.modules.items() if name not in components}
    configs = current.configs
    if UNNAMED in current.weights and len(merged_weights) == 1:  # The model's one component gets its name here.
        (name,) = merged_weights
        configs = {name: configs.get(UNNAMED, {})} | configs
    merged = replace(current, weights=merged_weights, modules=kept_modules | overlay.modules, configs=configs)
    return dataclasses.replace(spec, model=InMemory(merged))


def with_components(
    checkpoint: Checkpoint, spec: Spec, components: dict[str, Weights]
) -> tuple[Checkpoint, dict[str, Weights]]:
    """Give the checkpoint these components of the spec's model in memory. Also return those that it has no part for."""
    family = checkpoint.family
    modules = spec.model.contents.modules if isinstance(spec.model, InMemory) else {}
    remaining = {}
    for name, weights in components.items():
        parts = [part for part in family.parts_in(name) if part in checkpoint.networks]
        if not parts:
            remaining[name] = weights
            continue
        checkpoint = family.assembler().with_weights(checkpoint, weights, parts, parts, f"The {name} in memory")
        module = modules.get(name, modules.get(UNNAMED))
        patches = [] if module is None else patches_in(module)
        if patches:
            raise InputError(
                f"The {name} in memory has {' and '.join(patches)}, which its engine would not run.",
                "Take that off, or give the module's state dict to do without it.",
            )
    return checkpoint, remaining
