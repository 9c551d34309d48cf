"""Find out what a UNet predicts, where its file does not say and its family's default may be wrong."""

import torch
from msgspec.structs import replace

from engine_builder.core.events import Reporter
from engine_builder.core.files import Memo
from engine_builder.models.families.family import Checkpoint
from engine_builder.runtime.reference import example_inputs, torch_part
from engine_builder.weights.weight import sources_of

_LEAST_SIMILARITY = 0.5
"""At the last timestep a UNet's input is all but pure noise. One that predicts epsilon gives that back, at a cosine
near 1. One that predicts v gives its guess at the image, at a cosine near 0."""


def with_prediction_type(checkpoint: Checkpoint, memo: Memo, report: Reporter) -> Checkpoint:
    """Return the checkpoint with the type that one call of its UNet shows. The answer is remembered for its files."""
    if not checkpoint.doubts_prediction:
        return checkpoint
    weights = checkpoint.weights.get("unet")
    if weights is None:  # Its UNet does not run here.
        return checkpoint
    states = [source.state for source in sources_of(weights)]
    files = [state for state in states if state]
    predicted = memo("prediction", files, str, lambda: _probe(checkpoint)) if all(states) else _probe(checkpoint)
    report("note", message=f"{checkpoint.name} does not say what it predicts. A call of its UNet shows {predicted}.")
    settings = replace(checkpoint.settings, scheduler=checkpoint.settings.scheduler | {"prediction_type": predicted})
    return replace(checkpoint, settings=settings, doubts_prediction=False)


def _probe(checkpoint: Checkpoint) -> str:
    network, cpu = checkpoint.networks["unet"], torch.device("cpu")
    inputs = example_inputs(network, "fp32", {"batch": 1, "width": 256, "height": 256, "tokens": 77}, cpu)
    inputs = {name: value if name == "sample" else torch.zeros_like(value) for name, value in inputs.items()}
    inputs["timestep"].fill_(999)
    result = torch_part(network, checkpoint.weights["unet"], "fp32", cpu, streamed=True)(**inputs)
    similarity = torch.cosine_similarity(result.flatten(), inputs["sample"].flatten(), dim=0)
    return "epsilon" if similarity > _LEAST_SIMILARITY else "v_prediction"
