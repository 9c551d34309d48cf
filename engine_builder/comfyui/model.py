"""Hook a ComfyUI MODEL, so that a sampler runs it on plans.

Nothing is done until a sampler loads the model, because later nodes may still patch it. A UNet then gets a whole plan,
and any other denoiser gets block plans. All is undone when that sampling run ends.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from comfy.patcher_extension import CallbacksMP, WrappersMP

from engine_builder.comfyui.settings import KEY, OBSTACLES, CannotRunError, NodeSettings

if TYPE_CHECKING:  # These need private names of ComfyUI's, so they are imported where a failure can be caught.
    from engine_builder.comfyui.blocks.run import BlockRun
    from engine_builder.comfyui.whole.unet import UNetRun

_runs: dict[Any, "UNetRun | BlockRun | None"] = {}
"""A patcher is here until it is cleaned up after sampling. Its value is None if the whole run is in torch."""


def accelerate(model: Any, node_settings: NodeSettings) -> Any:
    """Return a clone of the model with our wrappers and callbacks. They replace those of any earlier node of ours."""
    clone = model.clone()
    clone.set_attachments(KEY, node_settings)
    wrappers = {WrappersMP.PREPARE_SAMPLING: _prepare_sampling, WrappersMP.SAMPLER_SAMPLE: _sample}
    for wrapper_type, wrapper in wrappers.items():
        clone.remove_wrappers_with_key(wrapper_type, KEY)
        clone.add_wrapper_with_key(wrapper_type, KEY, wrapper)
    callbacks = {CallbacksMP.ON_PRE_RUN: _on_pre_run, CallbacksMP.ON_CLEANUP: _on_cleanup}
    for callback_type, callback in callbacks.items():
        clone.remove_callbacks_with_key(callback_type, KEY)
        clone.add_callback_with_key(callback_type, KEY, callback)
    return clone


def _is_unet(patcher: Any) -> bool:
    return any(cls.__name__ == "UNetModel" for cls in type(patcher.model.diffusion_model).__mro__)


def _prepare_sampling(
    executor: Any, patcher: Any, noise_shape: Sequence[int], conds: Any, *args: Any, **kwargs: Any
) -> Any:
    """Load a whole plan in place of a UNet. ComfyUI loads any other model as it always does."""
    node_settings = patcher.get_attachment(KEY)
    # A guider with two models prepares both of them with the first one's wrappers, so this one may not be ours.
    if node_settings is None or not _is_unet(patcher):
        return executor(patcher, noise_shape, conds, *args, **kwargs)
    with node_settings.showing_ending():
        run = None
        try:
            from engine_builder.comfyui.whole.unet import UNetRun

            run = UNetRun(patcher, node_settings, conds, kwargs)
            run.prepare_plan(noise_shape)
            with run.stand_in_patcher() as stand_in:
                _, loaded_conds, models = executor(stand_in, noise_shape, conds, *args, **kwargs)
            run.start()
        except OBSTACLES as error:
            if run:
                run.runner.resident.unload()
            node_settings.fall_back_or_stop("model", error)
            prepared = executor(patcher, noise_shape, conds, *args, **kwargs)
            _runs[patcher] = None
            return prepared
    _runs[patcher] = run
    return patcher.model, loaded_conds, models


def _on_pre_run(patcher: Any) -> None:
    """Put a transformer's blocks on plans, now that ComfyUI has loaded and patched it."""
    if patcher in _runs:
        return
    node_settings = patcher.get_attachment(KEY)
    _runs[patcher] = None
    try:
        if _is_unet(patcher):
            raise CannotRunError("its sampler loads models in a way of its own")
        from engine_builder.comfyui.blocks.run import start_sampling

        _runs[patcher] = start_sampling(patcher, node_settings)
    except OBSTACLES as error:
        node_settings.fall_back_or_stop("model", error)


def _sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the sampler, and then check that no plan produced NaN or infinity."""
    result = executor(*args, **kwargs)
    for run in _runs.values():
        if run:
            run.check_finite(result)
    return result


def _on_cleanup(patcher: Any) -> None:
    """Undo our changes, and say what ran. ComfyUI calls this in a ``finally``, so any error is still in flight."""
    if patcher not in _runs:
        return
    if run := _runs.pop(patcher):
        run.finish()
    if error := sys.exception():
        patcher.get_attachment(KEY).show_ending(error)
