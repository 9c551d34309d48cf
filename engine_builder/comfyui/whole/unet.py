"""One sampling run of a UNet on a whole plan.

ComfyUI's memory manager is given our resident in place of the model, so that the torch weights stay off the GPU. The
UNet's forward method is replaced until the run ends.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from comfy import model_management

from engine_builder.comfyui.internals import UNET_FORWARD
from engine_builder.comfyui.settings import KEY, OBSTACLES, CannotRunError, NodeSettings
from engine_builder.comfyui.whole import obstacles
from engine_builder.comfyui.whole.part_runner import PartRunner
from engine_builder.comfyui.whole.patched import Snapshot
from engine_builder.comfyui.whole.unet_inputs import ARGUMENT_NAMES, plan_inputs, unet_config, zero_residuals
from engine_builder.core.errors import NumericsError

_ATTRIBUTE = "diffusion_model"
_PIXELS_PER_LATENT = 8
Conds = Mapping[str, Sequence[Mapping[str, Any]]]


def _all_conds(conds: Conds) -> Iterator[Mapping[str, Any]]:
    """Yield every conditioning entry: the positive ones, the negative ones and any others."""
    for cond_list in conds.values():
        yield from cond_list


def _controls(conds: Conds) -> Iterator[Any]:
    """Yield every link of each conditioning's chain of ControlNets."""
    for cond in _all_conds(conds):
        control = cond.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet


class UNetRun:
    """Creating this raises ``CannotRunError`` if a plan cannot serve the model."""

    def __init__(
        self, patcher: Any, node_settings: NodeSettings, conds: Conds, prepare_kwargs: Mapping[str, Any]
    ) -> None:
        self._patcher = patcher
        self._node_settings = node_settings
        self._module = getattr(patcher.model, _ATTRIBUTE)
        self._zeros_by_shape: dict[torch.Size, dict[str, torch.Tensor]] = {}
        self._has_areas = any("area" in cond or cond.get("set_area_to_bounds") for cond in _all_conds(conds))
        self._place = ""
        """Where the plan has run. It is empty until it has."""
        controls = list(_controls(conds))
        obstacles.raise_if_any(self._obstacles(conds, controls, prepare_kwargs))
        self.runner = PartRunner(
            Snapshot(patcher, f"{_ATTRIBUTE}."),
            "unet",
            component="unet",
            config=unet_config(self._module, bool(controls)),
            node_settings=node_settings,
            default_precision="fp16",
        )

    def _obstacles(self, conds: Conds, controls: Sequence[Any], prepare_kwargs: Mapping[str, Any]) -> Iterator[str]:
        model_options = prepare_kwargs.get("model_options") or self._patcher.model_options
        yield from obstacles.in_options(model_options.get("transformer_options", {}))
        yield from obstacles.in_patcher(self._patcher, _ATTRIBUTE)
        for control in controls:
            yield from obstacles.in_control(control)
        if model_options.get("registered_hooks"):
            yield "hooks on its conditioning"
        if any("gligen" in cond for cond in _all_conds(conds)):
            yield "GLIGEN"
        if prepare_kwargs.get("force_full_load") or prepare_kwargs.get("force_offload"):
            yield "a trainer that needs its torch weights"

    def prepare_plan(self, latent_shape: Sequence[int]) -> None:
        """Get a plan for these latents. The torch model is unloaded only once it is clear that the plan fits."""
        axes = self._axes(2 * latent_shape[0], latent_shape)  # With guidance, each image is two rows.
        self.runner.stop_if_outside(axes)
        self.runner.check_room(axes)
        self._unload_torch_model()
        obstacles.raise_if_any(obstacles.in_module(self._module))
        self.runner.prepare_plan(axes, in_pieces=self._has_areas)

    def _unload_torch_model(self) -> None:
        model_management.unload_model_and_clones(self._patcher, unload_additional_models=False, all_devices=True)
        self._patcher.unpatch_model(self._patcher.offload_device)

    def _axes(self, batch: int, latent_shape: Sequence[int]) -> dict[str, int]:
        """Return the plan's axes for these latents. The sides are in pixels, rounded up to what the UNet takes."""
        step = self.runner.side_step
        height, width = (math.ceil(side * _PIXELS_PER_LATENT / step) * step for side in latent_shape[-2:])
        return {"batch": batch, "width": width, "height": height}

    @contextlib.contextmanager
    def stand_in_patcher(self) -> Iterator[Any]:
        """Yield the patcher for ComfyUI to load in place of the model's. Models that come with it load as usual."""
        patcher = self._patcher
        stand_in = self.runner.resident.patcher
        stand_in.model.dtype = patcher.model_dtype()
        stand_in.set_additional_models(KEY, patcher.get_additional_models() + patcher.model_patches_models())
        try:
            yield stand_in
        finally:
            stand_in.remove_additional_models(KEY)

    def start(self) -> None:
        """Give the plan its weights, and put it in the UNet's place."""
        self.runner.load_weights()
        self._replace_forward()

    def _replace_forward(self) -> None:
        """Clones share their record of patched objects, so loading any of them undoes this."""
        clone = self._patcher.clone()
        self._patched_clone = clone  # It is kept alive, because a dynamic patcher offloads its wrappers when freed.
        clone.add_object_patch(f"{_ATTRIBUTE}.{UNET_FORWARD}", self.forward)
        self._patcher.model_patches_to(clone.load_device)
        self._patcher.model_patches_to(clone.model_dtype())
        clone.patch_model(load_weights=False)

    def _restore_forward(self) -> None:
        """Give the UNet its own method back, if ours is still in place."""
        if vars(self._module).get(UNET_FORWARD) == self.forward:
            self._patcher.unpatch_model(unpatch_weights=False)
            # ComfyUI puts back a bound method, which would keep the model from being freed.
            delattr(self._module, UNET_FORWARD)

    def check_finite(self, latents: torch.Tensor) -> None:
        self.runner.check_finite()

    def finish(self) -> None:
        self._restore_forward()
        if self._place:
            self._node_settings.status.add_result(f"The model ran {self._place}.")
        self._place = ""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run one call of the UNet on the plan. If the plan cannot serve it, the rest of the run goes on in torch."""
        arguments = dict(zip(ARGUMENT_NAMES, args, strict=False)) | kwargs
        try:
            obstacles.raise_if_any(obstacles.in_options(arguments["transformer_options"]))
            if self._patcher.current_hooks:
                raise CannotRunError("it has hooks")
            return self._call_plan(arguments)
        except OBSTACLES as error:
            if self._place:  # The sampler has used the plan's results. That of a failed comparison is dropped.
                self.runner.check_finite()
            else:
                with contextlib.suppress(NumericsError):
                    self.runner.check_finite()
            self._place = ""  # The status says only where the run ends up.
            self.finish()
            self._node_settings.fall_back_or_stop("model", error)
        self.runner.resident.unload()
        self._load_torch_model()
        return self._call_torch(arguments)

    def _call_plan(self, arguments: Mapping[str, Any]) -> torch.Tensor:
        latents = arguments["x"]
        axes = self._axes(len(latents), latents.shape)
        axes["tokens"] = arguments["context"].shape[1]
        part = self.runner.ready_part(axes)
        is_new_shape = latents.shape not in self._zeros_by_shape
        if is_new_shape:
            self._zeros_by_shape[latents.shape] = zero_residuals(part.engine.network, axes, latents.device)
        inputs = plan_inputs(arguments, self._zeros_by_shape[latents.shape])
        if self.runner.check.is_due:
            self._node_settings.status.show_for_now("Comparing the new plan with torch. This is done once.")
            output = self.runner.check.run(
                lambda: self.runner.ready_part(axes)(**inputs), lambda: self._call_torch(arguments), self._in_torch()
            )
        else:
            output = part(**inputs)
        if is_new_shape:  # It may have needed a build, whose message must go.
            self._place = self.runner.describe_place(", with the plan's own attention")
            self._node_settings.status.show_for_now(f"The model is running {self._place}.")
        return output.to(latents.dtype)

    def _call_torch(self, arguments: Mapping[str, Any]) -> torch.Tensor:
        """ComfyUI's UNet empties the lists of a ControlNet's residuals, so it is given copies."""
        control = arguments.get("control") and {name: list(values) for name, values in arguments["control"].items()}
        output: torch.Tensor = getattr(self._module, UNET_FORWARD)(**{**arguments, "control": control})
        return output

    def _load_torch_model(self) -> None:
        self._restore_forward()
        runner = self.runner
        call_bytes = runner.resident.patcher.model.call_bytes
        model_management.load_models_gpu([self._patcher, *runner.other_models_in_use()], memory_required=call_bytes)

    @contextlib.contextmanager
    def _in_torch(self) -> Iterator[None]:
        """Load the torch model for a while. ComfyUI unloads the plan if there is no room for both."""
        try:
            self._load_torch_model()
            yield
        finally:
            self._unload_torch_model()
            self._replace_forward()
