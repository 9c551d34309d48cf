"""Bring a placed model into memory."""

from engine_builder.generation.model import Blocks, LoadedModel, OpenedModel, Placement


def load(model: OpenedModel, placement: Placement, blocks: Blocks = "if faster") -> LoadedModel:
    """Load the model with its LoRAs. Block plans are found or built later, while it draws its first image."""
    if placement.engines is not None:
        from engine_builder.generation.loaded_family import load_family

        return load_family(model, placement)
    from engine_builder.generation.loaded_stock import LoadedStock

    return LoadedStock(model, placement, blocks)
