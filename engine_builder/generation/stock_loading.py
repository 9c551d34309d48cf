"""Load a stock pipeline from its folder and any single files, with classes from diffusers and transformers alone."""

from pathlib import Path
from typing import Any

import torch

from engine_builder.core.errors import Error, InputError, UnsupportedModelError, is_out_of_memory
from engine_builder.core.events import Reporter
from engine_builder.core.files import no_memo, read_json
from engine_builder.generation.module_weights import read_tensor
from engine_builder.models.checkpoints.pipeline_index import (
    PipelineIndex,
    assemble_pipeline,
    library_class,
    module_without_weights,
    pipeline_class,
)
from engine_builder.models.checkpoints.pipeline_weights import local_weights
from engine_builder.pipelines.blocks.progress_bars import without_progress_bars
from engine_builder.pipelines.blocks.single_files import load_encoder, load_weights
from engine_builder.pipelines.blocks.weightless import fill_with_zeros
from engine_builder.runtime.runner import torch_type
from engine_builder.weights.files import read_index, with_scales
from engine_builder.weights.weight import FLOAT_BYTES, UNQUANTIZED_ADVICE, Weights


@without_progress_bars()
def load_pipeline(index: PipelineIndex, float_type: str, report: Reporter) -> tuple[Any, dict[str, Weights]]:
    """Return the folder's pipeline, with its weights on the CPU, and the tensors in each component's files."""
    cls = pipeline_class(index)
    name = "pipeline"
    try:
        components, stored = {}, {}
        for name in index.components:
            report("started", name, "load")
            components[name], stored[name] = _load_component(index, name, torch_type(float_type))
            report("finished", name, "load")
        name = "pipeline"
        return assemble_pipeline(index, cls, components), stored
    except Exception as error:  # Each library and each file format has errors of its own.
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:500]
        raise InputError(f"The {name} in {index.folder} cannot be loaded: {cause}") from error


def _load_component(index: PipelineIndex, name: str, dtype: torch.dtype) -> tuple[Any, Weights]:
    cls = library_class(index, index.components[name])
    folder = index.folder / name
    options: dict[str, Any] = {"local_files_only": True}
    if cls.__module__.startswith("transformers"):
        options["trust_remote_code"] = False
    if not issubclass(cls, torch.nn.Module):
        return cls.from_pretrained(folder, **options), {}
    if name in index.files:
        module = module_without_weights(index, name)
        if hasattr(cls, "config_class"):
            return load_encoder(module, name, index.files[name], dtype), {}
        load_weights(fill_with_zeros(module, dtype), name, index.files[name])
        return module, {}
    weights = local_weights(folder)
    if weights is None:
        raise InputError(f"{folder} has no weights, or lacks one of their files. Download it again.")
    stored: Weights = {}
    if "quantization_config" not in read_json(folder / "config.json"):  # With that, the library reads the scales.
        for file in weights.shards(folder) or [weights.entry]:
            stored |= read_index(folder / file, no_memo).weights
    module, outcome = cls.from_pretrained(
        folder, torch_dtype=dtype, variant=weights.variant, output_loading_info=True, **options
    )
    # The libraries give a missing weight random values, and say so only in their logs.
    if missing := sorted(outcome["missing_keys"]):
        raise InputError(f"{folder} lacks {len(missing)} of the weights of a {cls.__name__}, such as {missing[0]}.")
    stored = with_scales(stored)  # A scale may lie in another shard than its weight.
    _apply_scales(module, stored, folder)
    return module, stored


def _apply_scales(module: torch.nn.Module, stored: Weights, folder: Path) -> None:
    """The libraries load the values of a scaled FP8 file, and drop its scales."""
    tensors = module.state_dict(keep_vars=True)
    for name, weight in stored.items():
        if weight.scale is None:
            continue
        if name not in tensors or weight.stored.dtype not in FLOAT_BYTES:
            raise UnsupportedModelError(
                f"{folder} is quantized in a way that its config does not state, as {name} shows.", UNQUANTIZED_ADVICE
            )
        tensors[name].data = read_tensor(name, weight, tensors[name].dtype)
