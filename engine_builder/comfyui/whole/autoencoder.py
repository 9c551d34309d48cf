"""Run a ComfyUI VAE on whole plans. ComfyUI's own code still crops, batches and tiles."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from comfy import model_management

from engine_builder.comfyui.settings import CannotRunError, NodeSettings
from engine_builder.comfyui.whole import obstacles
from engine_builder.comfyui.whole.part_runner import PartRunner
from engine_builder.comfyui.whole.patched import Snapshot
from engine_builder.models.families.family import Family
from engine_builder.models.families.registry import FAMILIES

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_DEFAULT_TILE_LATENTS = 64


def family_of(vae: Any) -> Family | None:
    """Return a family that describes this VAE, which then has whole plans."""
    return next((each for each in FAMILIES.values() if each.comfyui().autoencoder_config(vae.first_stage_model)), None)


class PlanAutoencoder:
    """Takes the place of a VAE's ``first_stage_model``, either for decoding or for encoding."""

    def __init__(self, vae: Any, family: Family, node_settings: NodeSettings, decodes: bool) -> None:
        module = vae.first_stage_model
        self._support = family.comfyui()
        config = self._support.autoencoder_config(module) or {}
        if vae.patcher.model is not module:
            raise CannotRunError("its torch model has been replaced")
        obstacles.raise_if_any(obstacles.in_patcher(vae.patcher, ""))
        part = family.AUTOENCODER[0] if decodes else family.AUTOENCODER[1]
        self._vae = vae
        self._status = node_settings.status
        self._decodes = decodes
        self._pixels_per_input = self._support.pixels_per_latent if decodes else 1
        self._runner = PartRunner(
            Snapshot(vae.patcher, ""),
            part,
            component=family.PARTS[part].COMPONENT or part,
            config=config | {"force_upcast": False},
            node_settings=node_settings,
            default_precision=_PRECISIONS[vae.vae_dtype],
        )

    def as_vae(self, input_shape: Sequence[int], tiles: Mapping[str, Any] | None) -> Any:
        """Prepare a plan for this input, and return a copy of the VAE that runs on it.

        ``input_shape`` is that of a latent, or of pixels with their channels last. ``tiles`` has a tiled call's sizes.
        """
        sides = self._image_sides(input_shape)
        self._runner.stop_if_outside(sides, is_tiled=tiles is not None)
        axes = {"batch": 1, **(sides if tiles is None else self._largest_tile(sides, tiles))}
        self._runner.check_room(axes)
        self._unload_torch_model()
        obstacles.raise_if_any(obstacles.in_module(self._vae.first_stage_model))
        self._runner.prepare_plan(axes, in_pieces=tiles is not None)
        plan_vae = copy.copy(self._vae)
        plan_vae.first_stage_model = self
        plan_vae.patcher = self._runner.resident.patcher
        plan_vae.memory_used_decode = plan_vae.patcher.model.memory_required
        plan_vae.memory_used_encode = plan_vae.patcher.model.memory_required
        return plan_vae

    def _image_sides(self, input_shape: Sequence[int]) -> dict[str, int]:
        scale = self._support.pixels_per_latent
        if self._decodes:
            height, width = (side * scale for side in input_shape[-2:])
        else:  # ComfyUI crops the pixels to whole latents.
            height, width = (side // scale * scale for side in input_shape[-3:-1])
        return {"height": height, "width": width}

    def _largest_tile(self, sides: Mapping[str, int], tiles: Mapping[str, Any]) -> dict[str, int]:
        """Return the longest tile that ComfyUI will cut. It makes passes with tiles twice as long and half as wide."""
        default = _DEFAULT_TILE_LATENTS if self._decodes else _DEFAULT_TILE_LATENTS * 8
        tile_side = max(tiles.get(name) or default for name in ("tile_x", "tile_y")) * self._pixels_per_input
        shorter, longer = sorted(sides.values())
        return {"height": min(shorter, tile_side // 2), "width": min(longer, 2 * tile_side)}

    def describe_result(self) -> str:
        return f"The VAE {'decoded' if self._decodes else 'encoded'} {self._runner.describe_place()}."

    def decode(self, latents: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        if kwargs:
            raise CannotRunError(f"it is asked to decode with {', '.join(kwargs)}")
        return self._run(latents)

    def encode(self, pixels: torch.Tensor) -> Any:
        """Return the mean of the latents. ComfyUI draws no sample from them."""
        return self._run(pixels)

    def _run(self, sample: torch.Tensor) -> torch.Tensor:
        runner = self._runner
        height, width = (side * self._pixels_per_input for side in sample.shape[2:])
        axes = {"batch": 1, "height": height, "width": width}

        def run_plan() -> torch.Tensor:
            part = runner.ready_part(axes)
            output: torch.Tensor = part(**{part.engine.inputs[0].name: sample})
            return output if self._decodes else output.chunk(2, dim=1)[0]

        runner.ready_part(axes)
        self._status.show_for_now(f"The VAE is {'decoding' if self._decodes else 'encoding'}.")
        if runner.check.is_due:
            module = self._vae.first_stage_model
            run_torch = functools.partial(module.decode if self._decodes else module.encode, sample)
            output = runner.check.run(run_plan, run_torch, self._in_torch(sample.shape))
        else:
            output = run_plan()
        runner.check_finite()
        return output

    @contextlib.contextmanager
    def _in_torch(self, shape: Sequence[int]) -> Iterator[None]:
        """Load the torch model for a while. ComfyUI unloads the plan if there is no room for both."""
        vae = self._vae
        memory_used = vae.memory_used_decode if self._decodes else vae.memory_used_encode
        model_management.load_models_gpu([vae.patcher], memory_required=memory_used(shape, vae.vae_dtype))
        try:
            yield
        finally:
            self._unload_torch_model()

    def _unload_torch_model(self) -> None:
        model_management.unload_model_and_clones(self._vae.patcher, unload_additional_models=False, all_devices=True)
