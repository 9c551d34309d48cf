"""These adapters stand in for Stable Diffusion's UNet and ControlNets in its diffusers pipelines."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import ControlNetModel, UNet2DConditionModel
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.controlnets.multicontrolnet import MultiControlNetModel
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import Adapter, PipelineParts
from engine_builder.models.families.common.modules import TextEncoderAdapter, VaeAdapter
from engine_builder.models.families.stable_diffusion.image_prompt import load_image_projection
from engine_builder.models.families.stable_diffusion.parts import unet_of


class DenoiserAdapter(Adapter):
    """The base of the adapters for a UNet and a ControlNet, which share most of their inputs."""

    def _common_inputs(
        self,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        added_cond_kwargs: Mapping[str, Any] | None,
    ) -> dict[str, Any]:
        inputs = {"sample": sample, "timestep": timestep, "encoder_hidden_states": encoder_hidden_states}
        inputs.update(added_cond_kwargs or {})
        return inputs


class UNetAdapter(DenoiserAdapter):
    """Stands in for a ``UNet2DConditionModel``."""

    def __init__(self, parts: PipelineParts) -> None:
        super().__init__(
            parts,
            "unet",
            UNet2DConditionModel,
            sample_size=parts.checkpoint.family.sides.opt // 8,
            time_cond_proj_dim=None,
            out_channels=4,
        )
        unet = unet_of(parts.checkpoint.networks)
        self._residuals = unet.residual_tensors("fp32") if unet.residuals else ()
        self.image_scale = 1.0
        if unet.image_tokens:
            self.encoder_hid_proj = load_image_projection(parts)
        self.add_embedding = SimpleNamespace(
            linear_1=SimpleNamespace(in_features=self.config.projection_class_embeddings_input_dim)
        )

    def forward(
        self,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        added_cond_kwargs: Mapping[str, Any] | None = None,
        return_dict: bool = True,
        **options: Any,
    ) -> Any:
        tensors = self._common_inputs(sample, timestep, encoder_hidden_states, added_cond_kwargs)
        token_count = unet_of(self._parts.checkpoint.networks).image_tokens
        if token_count:
            tensors |= self._image_inputs(tensors.pop("image_embeds", None), encoder_hidden_states, token_count)
        if self._residuals:
            down = options.pop("down_block_additional_residuals", None)
            middle = options.pop("mid_block_additional_residual", None)
            tensors |= self._residual_inputs(sample, [] if down is None else [*down, middle])
        result = self._call_denoiser(tensors, options).to(sample.device, sample.dtype)
        return UNet2DConditionOutput(sample=result) if return_dict else (result,)

    def _image_inputs(self, image_embeds: Any, prompt_embeds: torch.Tensor, token_count: int) -> dict[str, Any]:
        """Return the inputs for the IP-Adapter. Zeros stand in for an image that is not given."""
        if image_embeds is None:
            zeros = prompt_embeds.new_zeros(len(prompt_embeds), token_count, prompt_embeds.shape[2])
            return {"image_tokens": zeros, "image_scale": 0.0}
        if len(image_embeds) != 1 or image_embeds[0].shape[1] != 1:
            raise InputError("The engine takes one image for its one IP-Adapter.")
        (tokens,) = self.encoder_hid_proj([image_embeds[0].to(self.device, torch.float32)])
        return {"image_tokens": tokens[:, 0], "image_scale": self.image_scale}

    def _residual_inputs(self, sample: torch.Tensor, residuals: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the inputs for a ControlNet's residuals. Zeros stand in for a ControlNet that is not in use."""
        axes = {"batch": len(sample), "height": 8 * sample.shape[2], "width": 8 * sample.shape[3]}
        values = residuals or [sample.new_zeros(())] * len(self._residuals)
        return {
            tensor.name: value.expand(tensor.shape(axes)) for tensor, value in zip(self._residuals, values, strict=True)
        }


class ControlNetAdapter(DenoiserAdapter, ControlNetModel):
    """Stands in for a ``ControlNetModel``. Pipelines check the class, so it is one, with none of its layers."""

    def forward(
        self,
        sample: torch.Tensor,
        timestep: Any,
        encoder_hidden_states: torch.Tensor,
        controlnet_cond: torch.Tensor,
        conditioning_scale: float = 1.0,
        added_cond_kwargs: Mapping[str, Any] | None = None,
        guess_mode: bool = False,
        return_dict: bool = True,
        **options: Any,
    ) -> Any:
        self._refuse_options(options)
        tensors = self._common_inputs(sample, timestep, encoder_hidden_states, added_cond_kwargs)
        residuals = list(self._parts.call(self._part, tensors | {"controlnet_cond": controlnet_cond}).values())
        is_pooled = self.config.global_pool_conditions
        scaled = []
        for index, residual in enumerate(residuals):
            scale = conditioning_scale
            if is_pooled:
                residual = residual.mean((2, 3), keepdim=True)
            elif guess_mode:
                # Guess mode rises from a tenth of the shallowest residual to all of the deepest.
                depth = index / (len(residuals) - 1)
                scale = conditioning_scale * 10 ** (depth - 1)
            scaled.append(scale * residual.to(sample.device, sample.dtype))
        *down, middle = scaled
        if return_dict:
            return ControlNetOutput(down_block_res_samples=down, mid_block_res_sample=middle)
        return down, middle


class ControlNetsAdapter(MultiControlNetModel):
    """Holds several ControlNets. diffusers would read the device and type from a parameter, and these have none."""

    @property
    def device(self) -> Any:
        return self.nets[0].device

    @property
    def dtype(self) -> Any:
        return self.nets[0].dtype


def make_adapter(name: str, parts: PipelineParts) -> Any:
    """Return the adapter for the component that a pipeline has under this name."""
    if name == "controlnet":
        nets = [ControlNetAdapter(parts, part, ControlNetModel) for part in parts.checkpoint.controlnets]
        return nets[0] if len(nets) == 1 else ControlNetsAdapter(nets)
    if name == "vae":
        return VaeAdapter(parts)
    if name == "unet":
        return UNetAdapter(parts)
    return TextEncoderAdapter(parts, name)
