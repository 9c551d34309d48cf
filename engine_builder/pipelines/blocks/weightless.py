"""Run a stock pipeline that has no weights, to learn what its blocks would be called with.

Every weight is one zero, repeated without taking memory, and every matrix product is skipped. The rest of the
pipeline's code runs as it is, so masks, positions and lengths are the real ones.
"""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from engine_builder.core.diffusers_internals import names_kept_in_fp32
from engine_builder.models.checkpoints.pipeline_index import (
    PipelineIndex,
    assemble_pipeline,
    library_class,
    module_without_weights,
    pipeline_class,
)
from engine_builder.pipelines.blocks.finding import find_blocks
from engine_builder.pipelines.blocks.hooks import install_innermost
from engine_builder.pipelines.blocks.progress_bars import without_progress_bars
from engine_builder.pipelines.blocks.route import zeros
from engine_builder.pipelines.blocks.single_files import take_formats

_PRODUCTS = frozenset(
    {"linear", "matmul", "__matmul__", "bmm", "addmm", "baddbmm", "embedding", "scaled_dot_product_attention"}
    | {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
)


class SkippedProducts(TorchFunctionMode):
    """While this is on, each product gives zeros of the right shape."""

    is_on = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_on or getattr(func, "__name__", "") not in _PRODUCTS:
            return func(*args, **kwargs or {})
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs or {}))
        result = func(*meta_args, **meta_kwargs)
        return zeros(result.shape, result.dtype, torch.device("cpu"))


def run_one_layer_of_each_kind(encoder: torch.nn.Module) -> None:
    """Without weights, only the shapes of a layer's results matter, so the next layer may give the same tensors."""
    results: dict[Hashable, Any] = {}

    def call(layer: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        key = (type(layer), *(each.shape for each in itertools.chain(tensors, layer.parameters())))
        if key not in results:
            results[key] = type(layer).forward(layer, *args, **kwargs)
        return results[key]

    for layer in find_blocks(encoder):
        install_innermost(layer, functools.partial(call, layer))


def fill_with_zeros(model: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """Give a model on the meta device the weights' types that ``from_pretrained(torch_dtype=dtype)`` would."""
    kept_in_fp32 = names_kept_in_fp32(model)
    for path, layer in model.named_modules():
        stored_buffers = layer._buffers.keys() - layer._non_persistent_buffers_set
        for holder in (layer._parameters, layer._buffers):
            for name, tensor in holder.items():
                if tensor is None:
                    continue
                new_type = tensor.dtype
                if tensor.is_floating_point() and (holder is layer._parameters or name in stored_buffers):
                    new_type = torch.float32 if kept_in_fp32 & {*path.split("."), name} else dtype
                value = torch.zeros((), dtype=new_type).expand(tensor.shape) if tensor.is_meta else tensor.to(new_type)
                holder[name] = torch.nn.Parameter(value, requires_grad=False) if holder is layer._parameters else value
    return model.eval()


@without_progress_bars()
def weightless_pipeline(index: PipelineIndex, dtype: torch.dtype) -> Any:
    """Make the folder's pipeline from its configs and its tokenizers."""
    cls = pipeline_class(index)
    components = {name: _weightless_component(index, name, dtype) for name in index.components}
    return assemble_pipeline(index, cls, components)


def _weightless_component(index: PipelineIndex, name: str, dtype: torch.dtype) -> Any:
    cls = library_class(index, index.components[name])
    folder = index.folder / name
    if not issubclass(cls, torch.nn.Module):
        refusal = {"trust_remote_code": False} if cls.__module__.startswith("transformers") else {}
        return cls.from_pretrained(folder, **refusal)
    model = fill_with_zeros(module_without_weights(index, name), dtype)
    if name in index.files and name in index.transformers:
        take_formats(model, name, index.files[name])
    return model
