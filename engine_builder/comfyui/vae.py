"""Run a ComfyUI VAE on whole plans if a family describes it, and by capture if not.

ComfyUI's own code still crops, batches and tiles.
"""

import copy
import functools
from collections.abc import Sequence
from typing import Any

from engine_builder.comfyui.blocks.run import BlockRun
from engine_builder.comfyui.settings import KEY, OBSTACLES, NodeSettings
from engine_builder.comfyui.whole.autoencoder import PlanAutoencoder, family_of
from engine_builder.models.families.family import Family
from engine_builder.pipelines.blocks.finding import find_vae_blocks

_WRAPPED_METHODS = ("decode", "decode_tiled", "encode", "encode_tiled")


def accelerate(vae: Any, node_settings: NodeSettings) -> Any:
    """Return a copy of the VAE that encodes and decodes on plans.

    The copy keeps the torch model, so that later nodes can read, copy and patch it, and we can see that they did.
    """
    clone = copy.copy(vae)
    clone.__class__ = _accelerated_class(_original_class(vae))
    setattr(clone, KEY, node_settings)
    return clone


def _original_class(vae: Any) -> Any:
    """Return the class that the VAE had before it was accelerated."""
    return getattr(vae, "_original_class", type(vae))


@functools.cache
def _accelerated_class(original_class: type) -> type:
    """Create a subclass with the same name, whose encoding and decoding go through ``_call_on_plan``."""
    methods = {name: functools.partialmethod(_call_on_plan, name) for name in _WRAPPED_METHODS}
    return type(original_class.__name__, (original_class,), {"_original_class": original_class, **methods})


def _call_on_plan(vae: Any, method_name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run ComfyUI's own method with a plan in place of the torch model, or fall back to torch if a plan cannot."""
    torch_vae = copy.copy(vae)
    torch_vae.__class__ = _original_class(vae)
    node_settings = getattr(vae, KEY)
    torch_vae.throw_exception_if_invalid()
    with node_settings.showing_ending():
        try:
            if family := family_of(torch_vae):
                return _on_a_whole_plan(torch_vae, family, node_settings, method_name, args, kwargs)
            half = "decoder" if method_name.startswith("decode") else "encoder"
            blocks = find_vae_blocks(torch_vae.first_stage_model, half)
            run = BlockRun(torch_vae.patcher, blocks, torch_vae.vae_dtype, node_settings, f"The VAE's {half}")
        except OBSTACLES as error:
            node_settings.fall_back_or_stop("VAE", error)
            return getattr(torch_vae, method_name)(*args, **kwargs)
        try:
            return getattr(torch_vae, method_name)(*args, **kwargs)
        finally:
            run.finish()


def _on_a_whole_plan(
    vae: Any, family: Family, node_settings: NodeSettings, method_name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    plan_module = PlanAutoencoder(vae, family, node_settings, decodes=method_name.startswith("decode"))
    input_shape = (*args, *kwargs.values())[0].shape
    tiles = dict(zip(("tile_x", "tile_y"), args[1:], strict=False)) | kwargs
    plan_vae = plan_module.as_vae(input_shape, tiles if method_name.endswith("tiled") else None)
    result = getattr(plan_vae, method_name)(*args, **kwargs)
    node_settings.status.add_result(plan_module.describe_result())
    return result
