"""Find the family and the architecture of a model, whether it is a folder, a single file or weights in memory."""

from msgspec.structs import replace

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.models.families.description import Component, ModelDescription
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import UNET, WHOLE_MODEL, identify_tensors
from engine_builder.models.families.registry import FAMILIES, unsupported


def detect_model(model: ModelDescription) -> Checkpoint:
    """Ask each family in turn whether the model is its own. The checkpoint that comes back has no weights yet."""
    refusals = []
    for family in FAMILIES.values():
        candidate = as_seen_by(family, model)
        if not _has_components_of(family, candidate):
            continue
        try:
            checkpoint = family.detector().detect(candidate)
        except InputError as error:  # A later family may have another network under the same component's name.
            refusals.append(error)
            continue
        if checkpoint is not None:
            return checkpoint
    raise refusals[0] if refusals else _unrecognized(model)


def as_seen_by(family: Family, model: ModelDescription) -> ModelDescription:
    """Sort the model's unnamed tensors into this family's components, and leave out a pipeline's other components."""
    components = dict(model.components)
    pipeline_config = model.pipeline_config
    if model.is_pipeline:
        components = {name: component for name, component in components.items() if family.parts_in(name)}
    if model.unnamed is not None:
        split = family.detector().split(model.unnamed.weights)
        if len(components) + len(split) == 1:
            components |= {name: replace(model.unnamed, weights=weights) for name, weights in split.items()}
        else:  # A config that came with several components describes them all.
            components |= {name: Component(weights=weights) for name, weights in split.items()}
            pipeline_config = model.unnamed.config
    return replace(model, components=components, unnamed=None, pipeline_config=pipeline_config)


def _has_components_of(family: Family, model: ModelDescription) -> bool:
    """A folder must have all of the components that the family needs. Weights in memory may be any of them."""
    if model.file is not None:
        return True
    if model.folder is not None:
        components = {family.component_of(part) for part in family.networks}
        return model.components.keys() | set(family.OPTIONAL_PARTS) == components
    return bool(model.components) and all(family.parts_in(name) for name in model.components)


def _unrecognized(model: ModelDescription) -> InputError:
    """Make the error for a model that no family takes, saying what it is where that can be told."""
    if model.folder is not None:
        return unsupported(f"{model.name} has an architecture that is")
    if model.unnamed is not None:
        kind = identify_tensors(model.unnamed.weights)
        return kind.error(f"The state dict is {kind}.")
    if model.file is None:
        return unsupported(f"A model with the components {', '.join(model.components)} and these tensors is")
    for family in FAMILIES.values():
        if variant := family.detector().unsupported_variant(model.file.weights):
            return unsupported(f"{model.name} is {variant}, which is")
    kind = identify_tensors(model.file.weights)
    if kind is WHOLE_MODEL:
        return InputError(f"{model.name} is a model that lacks its first layers.")
    if kind is UNET:
        return UnsupportedModelError(
            f"{model.name} is a UNet of no published architecture. If diffusers saved it, name its folder, "
            "which has its config.json."
        )
    if not kind.label:  # It is neither a model nor an add-on, and nothing suggests that it is damaged.
        return UnsupportedModelError(f"{model.name} is {kind}.")
    return kind.error(f"{model.name} is {kind}.")
