"""These adapters stand in for CLIP and the VAE in diffusers' pipelines. They run parts, and hold no weights."""

from types import SimpleNamespace
from typing import Any, cast

import torch
from diffusers import AutoencoderKL
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.clip.modeling_clip import CLIPTextModel, CLIPTextModelOutput

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import Adapter, PipelineParts
from engine_builder.models.families.added_tokens import text_inputs
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.tiling import run_in_tiles
from engine_builder.models.networks.shapes import Range
from engine_builder.models.networks.tiny_vae import TinyVae
from engine_builder.models.networks.vae import Vae


class TextEncoderAdapter(Adapter):
    """Stands in for a CLIP text encoder."""

    tokenizer: Any = None
    """The tokenizer that carries this encoder's textual inversions."""
    borrowed_tokenizer: Any = None
    """The user's own tokenizer, once ``tokenizer`` is a copy of it."""

    def __init__(self, parts: PipelineParts, part: str) -> None:
        super().__init__(parts, part, CLIPTextModel)

    @property
    def text_model(self) -> Any:
        return SimpleNamespace(final_layer_norm=self.final_layer_norm)

    @staticmethod
    def final_layer_norm(hidden_state: Any) -> Any:
        """Return an earlier layer's state normalized, for clip skip. The engine has computed that for every layer."""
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
        self._refuse_options(options)
        results = self._parts.call(
            self._part, text_inputs(self.tokenizer, input_ids) | self._mask_input(attention_mask)
        )
        fields = {}
        for name in ("last_hidden_state", "text_embeds"):
            if name in results:
                fields[name] = results[name].to(self.dtype)
        if output_hidden_states:
            hidden_states = results["hidden_states"].to(self.dtype).unbind(1)
            normed_states = results["normed_hidden_states"].to(self.dtype).unbind(1)
            for state, normed in zip(hidden_states, normed_states, strict=True):
                state.normed = normed
            fields["hidden_states"] = tuple(hidden_states)
        output_class = CLIPTextModelOutput if "text_embeds" in fields else BaseModelOutput
        output = output_class(**fields)
        return output.to_tuple() if return_dict is False else output


class VaeAdapter(Adapter):
    """Stands in for an ``AutoencoderKL``.

    It normalizes latents itself, where the model needs that, since some of diffusers' pipelines forget to.
    """

    use_tiling = False
    tile_sample_min_size: int | None = None
    """The side of a tile in pixels. None means the size that the plan was tuned for."""

    def __init__(self, parts: PipelineParts) -> None:
        cleared = dict.fromkeys(("latents_mean", "latents_std", "shift_factor"))
        super().__init__(parts, "vae_decoder", AutoencoderKL, latent_channels=4, force_upcast=False, **cleared)
        self.apply_settings(parts.checkpoint.settings)

    def apply_settings(self, settings: Settings) -> None:
        """Take the scale and the statistics of the model's latents."""
        cleared = dict.fromkeys(("latents_mean", "latents_std"))
        self._internal_dict = FrozenDict({**self.config, **cleared, "scaling_factor": settings.latent_scale})
        self._latent_statistics = (settings.latents_mean, settings.latents_std) if settings.latents_mean else None

    def enable_tiling(self, use_tiling: bool = True) -> None:
        self.use_tiling = use_tiling

    def disable_tiling(self) -> None:
        self.use_tiling = False

    def _run(self, part: str, input_name: str, sample: torch.Tensor) -> torch.Tensor:
        """Run one half of the autoencoder, in tiles if tiling is on."""

        def run(tile: torch.Tensor) -> torch.Tensor:
            result: torch.Tensor = self._parts.call(part, {input_name: tile})
            return result.to(sample.device, sample.dtype)

        if not self.use_tiling:
            return run(sample)
        pixels_per_latent = cast(Vae, self._parts.checkpoint.networks[part]).pixels_per_latent
        if profiles := self._parts.profiles.get(part):
            height = profiles[0]["height"]
            width = profiles[0]["width"]
        else:  # The part runs in torch, which takes any size. The maximum is not read.
            height = width = Range(pixels_per_latent, self._parts.checkpoint.family.sides.opt, 0)
        tile_size = self.tile_sample_min_size or min(height.opt, width.opt)
        step = 4 * pixels_per_latent  # Tiles overlap by a quarter, which must be a whole number of latents.
        tile_size = max(1, tile_size // step) * step
        min_size = (height.min, width.min)
        return run_in_tiles(run, sample, tile_size, min_size, pixels_per_latent, is_decoder=part == "vae_decoder")

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        moments = self._run("vae_encoder", "image", x)
        if isinstance(self._parts.checkpoint.networks["vae_encoder"], TinyVae):
            latents = moments.chunk(2, dim=1)[0]
            return AutoencoderTinyOutput(latents=latents) if return_dict else (latents,)
        if self._latent_statistics:
            mean, std = moments.new_tensor(self._latent_statistics)[:, :, None, None]
            posterior_mean, log_variance = moments.chunk(2, dim=1)
            moments = torch.cat([(posterior_mean - mean) / std, log_variance - 2 * std.log()], dim=1)
        posterior = DiagonalGaussianDistribution(moments)
        return AutoencoderKLOutput(latent_dist=posterior) if return_dict else (posterior,)

    def decode(self, z: torch.Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        if self._latent_statistics:
            mean, std = z.new_tensor(self._latent_statistics)[:, :, None, None]
            z = z * std + mean
        image = self._run("vae_decoder", "latent", z)
        self._parts.check_finite()  # The image is about to go to the host, so this wait costs nothing.
        return DecoderOutput(sample=image) if return_dict else (image,)
