"""Open a model that is one state dict: a single file as UIs keep it, or the folder of a denoiser alone."""

import os
from collections.abc import Collection
from pathlib import Path

from engine_builder.core.files import Memo, read_json, read_model_params
from engine_builder.models.checkpoints.component import denoiser_config_path, read_component
from engine_builder.models.families.description import ModelDescription, SingleFile
from engine_builder.models.families.detect import detect_model
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.settings import SCHEDULER


def open_single_file(path: Path, name: str, wanted: Collection[str], memo: Memo) -> Checkpoint:
    """Detect the model from its tensors, and find the weights of the ``wanted`` parts among them."""
    index = read_component(path, memo)
    config_path = denoiser_config_path(path)
    file = SingleFile(
        weights=index.weights,
        metadata=index.metadata,
        yaml_params=read_model_params(path),
        config=read_json(config_path) if config_path else {},
        config_path=config_path,
    )
    pipeline_config = {}
    scheduler_config = {}
    if config_path and os.path.isfile(config_path.parent.parent / "model_index.json"):
        # The denoiser lies in its pipeline's folder, whose configs say how it is sampled.
        root = config_path.parent.parent
        pipeline_config = read_json(root / "model_index.json")
        scheduler_config = read_json(root / SCHEDULER) if os.path.isfile(root / SCHEDULER) else {}
    model = ModelDescription(name=name, file=file, pipeline_config=pipeline_config, scheduler_config=scheduler_config)
    checkpoint = detect_model(model)
    parts_inside = list(checkpoint.networks)
    return checkpoint.family.assembler().with_weights(checkpoint, index.weights, parts_inside, wanted, name)
