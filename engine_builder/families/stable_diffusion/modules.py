"""Stable Diffusion's components, as its diffusers pipelines call them."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.controlnets.controlnet import ControlNetOutput
from diffusers.models.controlnets.multicontrolnet import MultiControlNetModel
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.clip.modeling_clip import CLIPTextModel, CLIPTextModelOutput

from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Adapter, Parts
from engine_builder.families.added_tokens import text_inputs
from engine_builder.families.family import Settings
from engine_builder.families.stable_diffusion.definition import unet_of
from engine_builder.families.stable_diffusion.image_prompt import projection_of
from engine_builder.families.tiling import in_tiles
from engine_builder.networks.network import Range
from engine_builder.networks.tiny_vae import Tiny


class TextEncoderAdapter(Adapter):
    tokenizer: Any = None
    """The one that has the textual inversions for it."""

    def __init__(self, parts: Parts, part: str) -> None:
        super().__init__(parts, part, CLIPTextModel)

    @property
    def text_model(self) -> Any:
        return SimpleNamespace(final_layer_norm=self.final_layer_norm)

    @staticmethod
    def final_layer_norm(hidden_state: Any) -> Any:
        """Clip skip normalizes an earlier layer's state. The engine has done so already, for every layer."""
        if not hasattr(hidden_state, "normed"):
            raise InputError("final_layer_norm takes one of this encoder's hidden_states, as it was returned.")
        return hidden_state.normed

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **options: Any,
    ) -> Any:
        self._refuse(options)
        results = self._parts.call(self._part, text_inputs(self.tokenizer, input_ids) | self._masking(attention_mask))
        fields = {
            name: results[name].to(self.dtype) for name in ("last_hidden_state", "text_embeds") if name in results
        }
        if output_hidden_states:
            fields["hidden_states"] = tuple(results["hidden_states"].to(self.dtype).unbind(1))
            for state, normed in zip(
                fields["hidden_states"], results["normed_hidden_states"].to(self.dtype).unbind(1), strict=True
            ):
                state.normed = normed
        output = (CLIPTextModelOutput if "text_embeds" in fields else BaseModelOutput)(**fields)
        return output.to_tuple() if return_dict is False else output


class DenoiserAdapter(Adapter):
    def _conditions(
        self, sample: torch.Tensor, timestep: Any, context: torch.Tensor, added: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        return {"sample": sample, "timestep": timestep, "encoder_hidden_states": context, **(added or {})}


class UNetAdapter(DenoiserAdapter):
    def __init__(self, parts: Parts) -> None:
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
            self.encoder_hid_proj = projection_of(parts)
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
        tensors = self._conditions(sample, timestep, encoder_hidden_states, added_cond_kwargs)
        if count := unet_of(self._parts.checkpoint.networks).image_tokens:
            tensors |= self._image_inputs(tensors.pop("image_embeds", None), encoder_hidden_states, count)
        if self._residuals:
            down, middle = (
                options.pop(name, None) for name in ("down_block_additional_residuals", "mid_block_additional_residual")
            )
            tensors |= self._residual_inputs(sample, [] if down is None else [*down, middle])
        self._refuse(options)
        result = self._parts.call("unet", tensors).to(sample.device, sample.dtype)
        return UNet2DConditionOutput(sample=result) if return_dict else (result,)

    def _image_inputs(self, features: Any, prompt: torch.Tensor, count: int) -> dict[str, Any]:
        """Zeros stand in for an image that is not given."""
        if features is None:
            return {"image_tokens": prompt.new_zeros(len(prompt), count, prompt.shape[2]), "image_scale": 0.0}
        if len(features) != 1 or features[0].shape[1] != 1:
            raise InputError("The engine takes one image for its one IP-Adapter.")
        (tokens,) = self.encoder_hid_proj([features[0].to(self.device, torch.float32)])
        return {"image_tokens": tokens[:, 0], "image_scale": self.image_scale}

    def _residual_inputs(self, sample: torch.Tensor, given: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Zeros stand in for a ControlNet that is not in use."""
        axes = {"batch": len(sample), "height": 8 * sample.shape[2], "width": 8 * sample.shape[3]}
        values = given or [sample.new_zeros(())] * len(self._residuals)
        return {
            tensor.name: value.expand(tensor.shape(axes)) for tensor, value in zip(self._residuals, values, strict=True)
        }


class VaeAdapter(Adapter):
    """It normalizes latents itself, where the model needs that, since some of diffusers' pipelines forget to."""

    use_tiling = False
    tile_sample_min_size: int | None = None
    """Default: the size that its plan was tuned for."""

    def __init__(self, parts: Parts) -> None:
        unused = dict.fromkeys(("latents_mean", "latents_std", "shift_factor"))
        super().__init__(parts, "vae_decoder", AutoencoderKL, latent_channels=4, force_upcast=False, **unused)
        self.follow(parts.checkpoint.settings)

    def follow(self, settings: Settings) -> None:
        unused = dict.fromkeys(("latents_mean", "latents_std"))
        self._internal_dict = FrozenDict({**self.config, **unused, "scaling_factor": settings.latent_scale})
        self._normal = settings.latents_mean and (settings.latents_mean, settings.latents_std)

    def enable_tiling(self, use_tiling: bool = True) -> None:
        self.use_tiling = use_tiling

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def _run(self, part: str, name: str, given: torch.Tensor) -> torch.Tensor:
        def run(piece: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = self._parts.call(part, {name: piece})
            return result.to(given.device, given.dtype)

        if not self.use_tiling:
            return run(given)
        cell = self._parts.checkpoint.networks[part].side_step
        whole = Range(cell, self._parts.checkpoint.family.sides.opt, 0)
        profile = next(iter(self._parts.profiles.get(part, ())), {"height": whole, "width": whole})
        tile = self.tile_sample_min_size or min(profile["height"].opt, profile["width"].opt)
        least = (profile["height"].min, profile["width"].min)
        return in_tiles(run, given, max(1, tile // (4 * cell)) * 4 * cell, least, cell, part == "vae_decoder")

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        moments = self._run("vae_encoder", "image", x)
        if isinstance(self._parts.checkpoint.networks["vae_encoder"], Tiny):
            latents = moments.chunk(2, dim=1)[0]
            return AutoencoderTinyOutput(latents=latents) if return_dict else (latents,)
        if self._normal:
            mean, deviation = moments.new_tensor(self._normal)[:, :, None, None]
            centre, log_variance = moments.chunk(2, dim=1)
            moments = torch.cat([(centre - mean) / deviation, log_variance - 2 * deviation.log()], dim=1)
        posterior = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def decode(self, z: torch.Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        if self._normal:
            mean, deviation = z.new_tensor(self._normal)[:, :, None, None]
            z = z * deviation + mean
        image = self._run("vae_decoder", "latent", z)
        self._parts.check_finite()  # the image is about to go to the host, so this wait costs nothing
        return DecoderOutput(sample=image) if return_dict else (image,)


class ControlNetAdapter(DenoiserAdapter, ControlNetModel):
    """Those pipelines go by the class, so this is a ``ControlNetModel`` with none of its layers."""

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
        self._refuse(options)
        tensors = self._conditions(sample, timestep, encoder_hidden_states, added_cond_kwargs)
        residuals = list(self._parts.call(self._part, tensors | {"controlnet_cond": controlnet_cond}).values())
        pooled = self.config.global_pool_conditions
        last = len(residuals) - 1
        # Guess mode fades from a tenth at the shallowest residual to all of the deepest.
        scales = [
            conditioning_scale * (10 ** (index / last - 1) if guess_mode and not pooled else 1)
            for index in range(last + 1)
        ]
        *down, middle = (
            scale * (value.mean((2, 3), keepdim=True) if pooled else value).to(sample.device, sample.dtype)
            for scale, value in zip(scales, residuals, strict=True)
        )
        return (
            ControlNetOutput(down_block_res_samples=down, mid_block_res_sample=middle)
            if return_dict
            else (down, middle)
        )


class ControlNetsAdapter(MultiControlNetModel):
    """diffusers looks for a parameter to learn the device and type, and these have none."""

    @property
    def device(self) -> Any:
        return self.nets[0].device

    @property
    def dtype(self) -> Any:
        return self.nets[0].dtype


def adapter(name: str, parts: Parts) -> Any:
    """For the component that a pipeline has under this name."""
    if name == "controlnet":
        nets = [ControlNetAdapter(parts, part, ControlNetModel) for part in parts.checkpoint.controlnets]
        return nets[0] if len(nets) == 1 else ControlNetsAdapter(nets)
    if name == "vae":
        return VaeAdapter(parts)
    return UNetAdapter(parts) if name == "unet" else TextEncoderAdapter(parts, name)
