"""Every private name of diffusers, transformers and accelerate that this package uses. Any release may change one.

Nothing is imported until it is called.
"""

import inspect
import sys
from collections.abc import Collection, Iterator
from typing import Any

HOOK_ATTRIBUTES = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"})
"""diffusers, accelerate and ``torch.compile`` take over a module's calls through these attributes."""


def forward_places(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each place in which a link of the module's chain of ``forward`` functions may be kept."""
    attributes = vars(module)
    yield attributes, "forward"
    yield attributes, "_old_forward"
    if registry := attributes.get("_diffusers_hook"):
        for link in registry._fn_refs:
            yield vars(link), "forward"
            yield vars(link), "original_forward"


def diffusers_hooks(module: Any) -> list[Any]:
    registry = vars(module).get("_diffusers_hook")
    return list(registry.hooks.values()) if registry else []


def accelerate_hooks(module: Any) -> tuple[list[Any], Any]:
    """Return the hooks that accelerate has put on a module, and the ``forward`` that they wrap."""
    hook = vars(module).get("_hf_hook")
    return ([], None) if hook is None else (list(getattr(hook, "hooks", [hook])), vars(module)["_old_forward"])


def active_attention_backend() -> Any:
    """Return the back end of every layer that has none of its own. An old diffusers has no back ends."""
    dispatch = sys.modules.get("diffusers.models.attention_dispatch")
    return dispatch and dispatch._AttentionBackendRegistry._active_backend


def repeated_block_names(model: Any) -> Collection[str]:
    return getattr(model, "_repeated_blocks", None) or ()


def names_kept_in_fp32(model: Any) -> set[str]:
    is_from_diffusers = type(model).__module__.startswith("diffusers")
    return set(getattr(model, "_keep_in_fp32_modules", None) or ()) if is_from_diffusers else set()


def loaded_from(host: Any) -> str | None:
    """Return the name or path that ``from_pretrained`` was given."""
    return getattr(getattr(host, "config", None), "_name_or_path", None)


def packages_needed_by(cls: type) -> Collection[str]:
    """For a class whose dependencies are missing, both libraries have a dummy that lists them."""
    return getattr(cls, "_backends", ())


def single_file_converters() -> dict[str, Any]:
    """Return the function that renames a single file's tensors, by the name of each class that has one."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    return {name: entry["checkpoint_mapping_fn"] for name, entry in SINGLE_FILE_LOADABLE_CLASSES.items()}


def repository_named_for(tensors: dict[str, Any]) -> str | None:
    """diffusers takes any file that it does not know for Stable Diffusion 1."""
    from diffusers.loaders import single_file_utils as utils

    kind = utils.infer_diffusers_model_type(tensors)
    is_known = kind != "v1" and "controlnet" not in kind
    return str(utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]) if is_known else None


def names_to_ignore(model: Any) -> Collection[str]:
    """Return patterns for the tensors of a file that the model has no use for."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def comfy_values(weight: Any) -> Any:
    """Return the narrow values of a ``ComfyQuantizedTensor``."""
    return weight._qdata


PLAIN_COMFY_WEIGHT: dict[str, Any] = {"pre_quant_scale": None, "comfy_quant": {}, "_layout_cls": ""}
"""With these attributes on its weight, diffusers' ``ComfyLinear`` is a plain linear layer."""


def unpack_latents(pipe: Any, latents: Any, height: int, width: int) -> Any:
    """Turn a sequence of patches back into an image's latents."""
    arguments = (latents, height, width, pipe.vae_scale_factor)
    return pipe._unpack_latents(*arguments[: len(inspect.signature(pipe._unpack_latents).parameters)])


def unpatchifier(pipe: Any) -> Any:
    """Return the function that takes FLUX.2's latents out of their patches, or None for another pipeline."""
    return getattr(pipe, "_unpatchify_latents", None)


def encode_in_tiles(vae: Any, sample: Any) -> Any:
    from diffusers import AutoencoderKL

    return AutoencoderKL._tiled_encode(vae, sample)


def image_projection_of(state_dict: dict[str, Any]) -> Any:
    """Make the layer of an IP-Adapter that turns an image's embedding into tokens."""
    from diffusers.loaders import UNet2DConditionLoadersMixin

    return UNet2DConditionLoadersMixin._convert_ip_adapter_image_proj_to_diffusers(None, state_dict, False)
