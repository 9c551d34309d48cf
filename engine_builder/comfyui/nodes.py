"""The two nodes, in the form in which ComfyUI lists them. Their help pages are in ``web/docs``."""

from typing import Any

from engine_builder.comfyui import model as models
from engine_builder.comfyui.settings import IF_OUTSIDE_CHOICES, IF_UNSUPPORTED_CHOICES, OBSTACLES, NodeSettings
from engine_builder.comfyui.status import running_node_types, status_of
from engine_builder.models.options.precision import PRECISIONS
from engine_builder.models.options.sizes import MAX_SIDE, make_range
from engine_builder.models.spec import MAX_BATCH
from engine_builder.weights.dtypes import FLOAT_TYPES

_SIZE_TOOLTIPS = {
    "min_size": "The shortest side of an image, in pixels, that the plan must take. 0 allows any side.",
    "opt_size": "The side, in pixels, that the plan is tuned to be fastest at. 0 is the model's own usual size.",
    "max_size": "The longest side of an image, in pixels, that the plan must take. 0 suits the model's usual sizes.",
}
_IF_OUTSIDE_TOOLTIP = "What to do with an image outside min_size and max_size: build another plan, or stop the run."
_IF_UNSUPPORTED_TOOLTIP = (
    "What to do when TensorRT cannot run something, such as a patch by another node: "
    "run that as ComfyUI would without this node, or stop the run."
)


def _optional_inputs(precisions: tuple[str, ...], precision_tooltip: str, scope: str = "") -> dict[str, Any]:
    """Return the inputs that both nodes have. ``scope`` is a sentence that says which models most of them apply to."""
    limits = {"default": 0, "min": 0, "max": MAX_SIDE, "step": 8}
    return {name: ("INT", limits | {"tooltip": tooltip + scope}) for name, tooltip in _SIZE_TOOLTIPS.items()} | {
        "precision": (["auto", *precisions], {"tooltip": precision_tooltip}),
        "if_outside": (list(IF_OUTSIDE_CHOICES), {"tooltip": _IF_OUTSIDE_TOOLTIP + scope}),
        "if_unsupported": (list(IF_UNSUPPORTED_CHOICES), {"tooltip": _IF_UNSUPPORTED_TOOLTIP}),
    }


def _checked_settings(inputs: dict[str, Any]) -> NodeSettings:
    """Return the node's settings. Sizes that contradict each other fail here, and not later at the sampler."""
    node_settings = NodeSettings(**inputs)
    with node_settings.showing_ending():
        make_range([getattr(node_settings, name) or None for name in _SIZE_TOOLTIPS], list(_SIZE_TOOLTIPS))
    return node_settings


class _Node:
    CATEGORY = "trt-build"
    FUNCTION = "accelerate"

    @classmethod
    def IS_CHANGED(cls, node: str | None = None, **inputs: Any) -> bool:
        """ComfyUI asks this as every run starts, even if it has the node's result already. The status is reset here."""
        status_of(node).reset(cls.status_if_unused())
        return False

    @classmethod
    def status_if_unused(cls) -> str:
        return "Not used in this run. Either the nodes after it had their results already, or none of them needs it."


class TrtBuildModel(_Node):
    DESCRIPTION = (
        "Runs a diffusion model on NVIDIA TensorRT. Put it just before the sampler. The first run compiles a plan, "
        "which is kept on disk and shared by every checkpoint and LoRA of the same kind."
    )
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, which a sampler now runs on TensorRT.",)

    @classmethod
    def status_if_unused(cls) -> str:
        has_merge = any(name.startswith("ModelMerge") for name in running_node_types())
        advice = " A merge drops this node from its second model, so put it after the merge."
        return super().status_if_unused() + advice * has_merge

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        scope = " This is for Stable Diffusion 1, 2 and XL. Other models need no setting."
        precision_tooltip = (
            "The numbers that the plan computes with. For Stable Diffusion, auto is fp16, bf16 may cure black images, "
            "and fp8 and int8 take less memory, and change the image a little. "
            "For any other model, int8 is faster and changes the image a little, and the rest do nothing."
        )
        batch_tooltip = "How many images the plan draws at once. A larger batch still works, and is drawn in parts."
        batch = {"default": NodeSettings.batch, "min": 1, "max": MAX_BATCH, "tooltip": batch_tooltip + scope}
        return {
            "required": {"model": ("MODEL", {"tooltip": "A diffusion model, with or without LoRAs."})},
            "optional": _optional_inputs(PRECISIONS, precision_tooltip, scope) | {"batch": ("INT", batch)},
            "hidden": {"node": "UNIQUE_ID"},
        }

    def accelerate(self, model: Any, **inputs: Any) -> tuple[Any]:
        return (models.accelerate(model, _checked_settings(inputs)),)


class TrtBuildVae(_Node):
    DESCRIPTION = (
        "Runs a VAE on NVIDIA TensorRT. The first run compiles a plan, which is kept on disk and shared by "
        "every VAE of the same kind."
    )
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The same VAE, which now encodes and decodes on TensorRT.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        scope = " This is for the VAEs of Stable Diffusion and FLUX. Others need no setting."
        precision_tooltip = "The numbers that the plan computes with. auto follows ComfyUI's own choice for this VAE."
        return {
            "required": {"vae": ("VAE", {"tooltip": "A VAE for images or for video."})},
            "optional": _optional_inputs(FLOAT_TYPES, precision_tooltip + scope, scope),
            "hidden": {"node": "UNIQUE_ID"},
        }

    def accelerate(self, vae: Any, **inputs: Any) -> tuple[Any]:
        node_settings = _checked_settings(inputs)
        try:
            from engine_builder.comfyui.vae import accelerate

            return (accelerate(vae, node_settings),)
        except OBSTACLES as error:
            node_settings.fall_back_or_stop("VAE", error)
            return (vae,)


NODE_CLASS_MAPPINGS = {"TrtBuildModel": TrtBuildModel, "TrtBuildVae": TrtBuildVae}
NODE_DISPLAY_NAME_MAPPINGS = {"TrtBuildModel": "TensorRT Model (trt-build)", "TrtBuildVae": "TensorRT VAE (trt-build)"}
