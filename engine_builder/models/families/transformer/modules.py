"""These adapters stand in for the components of FLUX and SD 3.5 in their diffusers pipelines."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, cast

import diffusers
import torch
import transformers
from diffusers.configuration_utils import FrozenDict
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling
from transformers.models.clip.modeling_clip import CLIPTextModelOutput

from engine_builder.core.errors import InputError
from engine_builder.models.families.adapter import TORCH_ADVICE, Adapter, PipelineParts
from engine_builder.models.families.common.modules import TextEncoderAdapter, VaeAdapter
from engine_builder.models.families.settings import Settings
from engine_builder.models.families.transformer.rounding import guidance_as_host, times_1000_as_host
from engine_builder.models.networks.language import Qwen3
from engine_builder.models.networks.mmdit import MMDiT, flux_arguments, unpack_latents
from engine_builder.models.networks.vae import Vae


class ClipAdapter(TextEncoderAdapter):
    """Stands in for a CLIP text encoder, and adds the pooled prompt to its output.

    FLUX asks for the pooled prompt by name, and SD3 takes whichever output comes first.
    """

    def forward(self, input_ids: torch.Tensor, *args: Any, **options: Any) -> Any:
        output = super().forward(input_ids, *args, **options)
        if isinstance(output, tuple) or "text_embeds" in output:
            return output
        states = output.last_hidden_state
        pooled = states[torch.arange(len(states)), input_ids.argmax(1)]  # The end token has the highest id.
        if getattr(self._parts.checkpoint.family.networks[self._part], "projection_dim", 0):
            return CLIPTextModelOutput(text_embeds=pooled, **output)
        return BaseModelOutputWithPooling(pooler_output=pooled, **output)


class T5Adapter(Adapter):
    """Stands in for a ``T5EncoderModel``."""

    def __init__(self, parts: PipelineParts, part: str) -> None:
        super().__init__(parts, part, transformers.T5EncoderModel)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
        options.pop("return_dict", None)
        self._refuse_options(options | {"output_hidden_states": options.get("output_hidden_states") or None})
        states = self._parts.call(self._part, {"input_ids": input_ids} | self._mask_input(attention_mask))
        return BaseModelOutput(states.to(self.dtype))


class _TappedHiddenStates(dict[int, torch.Tensor]):
    """The hidden states that a Qwen3 engine returns, by layer. Asking for any other layer is an error."""

    def __missing__(self, layer: int) -> torch.Tensor:
        raise InputError(
            f"The engine gives the states after layers {Qwen3.OUTPUT_LAYERS}, and not after {layer}. {TORCH_ADVICE}"
        )


class QwenAdapter(Adapter):
    """Stands in for a ``Qwen3ForCausalLM`` that is used as a text encoder."""

    def __init__(self, parts: PipelineParts, part: str) -> None:
        super().__init__(parts, part, transformers.Qwen3ForCausalLM)

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        output_hidden_states: bool = True,
        use_cache: bool = False,
        **options: Any,
    ) -> Any:
        self._refuse_options(options | {"use_cache": use_cache or None})
        states = self._parts.call(self._part, {"input_ids": input_ids, "attention_mask": attention_mask}).to(self.dtype)
        states_by_layer = zip(Qwen3.OUTPUT_LAYERS, states.chunk(len(Qwen3.OUTPUT_LAYERS), -1), strict=True)
        return SimpleNamespace(hidden_states=_TappedHiddenStates(states_by_layer))


class _UnreachableBlocks(torch.nn.ModuleList):
    """Stands where diffusers' block caches and layer skipping look for a transformer's blocks, and refuses them."""

    def _refuse(self) -> NoReturn:
        raise InputError(
            "The transformer runs on an engine as a whole, so it has no blocks to cache, skip or hook. "
            f"{TORCH_ADVICE} If the engines are attached, you can also detach them first."
        )

    def __iter__(self) -> NoReturn:
        self._refuse()

    def __getitem__(self, index: Any) -> NoReturn:
        self._refuse()

    def __repr__(self) -> str:
        return "(in the engine)"


class TransformerAdapter(Adapter):
    """Stands in for a diffusion transformer that takes a latent as it is, as SD3's does."""

    def __init__(self, parts: PipelineParts, part: str) -> None:
        self._network = cast(MMDiT, parts.checkpoint.networks[part])
        super().__init__(parts, part, getattr(diffusers, self._network.class_name), **self._network.config())
        self.transformer_blocks = _UnreachableBlocks()

    def cache_context(self, *args: Any, **options: Any) -> Any:
        return contextlib.nullcontext()

    def _run(self, sample: torch.Tensor, timestep: Any, options: dict[str, Any]) -> torch.Tensor:
        tensors = {"sample": sample, "timestep": timestep}
        for condition in self._network.inputs("fp32")[2:]:
            value = options.pop(condition.name, None)
            if value is not None:
                tensors[condition.name] = value
        return self._call_denoiser(tensors, options).to(sample.device, sample.dtype)

    def forward(self, hidden_states: torch.Tensor, *, timestep: Any, return_dict: bool = True, **options: Any) -> Any:
        result = self._run(hidden_states, timestep, options)
        return Transformer2DModelOutput(sample=result) if return_dict else (result,)


class _CheckedIds(NamedTuple):
    """Position ids that were found to be the usual ones, and the rows of patches that they describe."""

    img_ids: torch.Tensor
    txt_ids_shape: torch.Size
    rows: int


class PackedAdapter(TransformerAdapter):
    """Stands in for a FLUX transformer, whose pipelines give a sequence of patches and the position of each.

    A plan takes an unpacked latent, and works the positions out from its size.
    """

    _checked_ids: _CheckedIds | None = None

    def _run(self, sample: torch.Tensor, timestep: Any, options: dict[str, Any]) -> torch.Tensor:
        patch_size = 16 // self._network.PIXELS_PER_LATENT
        rows = self._patch_rows(options.pop("img_ids"), options.pop("txt_ids"), options["encoder_hidden_states"])
        if options.get("guidance") is not None:
            options["guidance"] = guidance_as_host(options["guidance"], sample.dtype)
        timestep = times_1000_as_host(timestep, sample.dtype)
        result = super()._run(unpack_latents(sample, rows, patch_size), timestep, options)
        return torch.pixel_unshuffle(result, patch_size).flatten(2).transpose(1, 2)

    def _patch_rows(self, img_ids: torch.Tensor, txt_ids: torch.Tensor, prompt_embeds: torch.Tensor) -> int:
        """Return how many rows of patches the image has, having checked that the ids are the usual ones.

        Reading the ids waits for the GPU, so it is done only once for an image.
        """
        checked = self._checked_ids
        if checked is not None and checked.img_ids is img_ids and checked.txt_ids_shape == txt_ids.shape:
            return checked.rows
        position_axes = img_ids.shape[-1]
        last_row, last_column = img_ids.reshape(-1, position_axes)[-1, 1:3]
        rows = int(last_row) + 1
        columns = int(last_column) + 1
        inputs = {"sample": torch.empty(1, 1, rows, columns), "timestep": 0, "encoder_hidden_states": prompt_embeds}
        usual = flux_arguments(inputs, 1, position_axes)
        for name, ids in {"img_ids": img_ids, "txt_ids": txt_ids}.items():
            if ids.shape[-2:] != usual[name].shape or (ids.cpu() != usual[name].to(ids.dtype)).any():
                raise InputError(f"The engine takes one image with the usual {name}, and no reference. {TORCH_ADVICE}")
        self._checked_ids = _CheckedIds(img_ids, txt_ids.shape, rows)
        return rows


class FlowVaeAdapter(VaeAdapter):
    """Stands in for the VAE of a flow-matching model.

    A FLUX.2 plan normalizes its patches itself, so the pipeline is given batch norm statistics that change nothing.
    """

    def __init__(self, parts: PipelineParts, part: str) -> None:
        networks = parts.checkpoint.networks
        network = cast(Vae, networks.get("vae_decoder") or networks["vae_encoder"])
        Adapter.__init__(self, parts, part, diffusers.AutoencoderKL, force_upcast=False, batch_norm_eps=0.0)
        self._patch_size = 2 if network.patched else 1
        self.bn = SimpleNamespace(running_mean=torch.zeros(128), running_var=torch.ones(128))
        self.apply_settings(parts.checkpoint.settings)

    def apply_settings(self, settings: Settings) -> None:
        super().apply_settings(settings)
        self._internal_dict = FrozenDict({**self.config, "shift_factor": settings.latent_shift, "batch_norm_eps": 0.0})

    def encode(self, x: torch.Tensor, return_dict: bool = True) -> Any:
        if self._patch_size == 1:
            return super().encode(x, return_dict)
        output = super().encode(x)
        moments = torch.pixel_shuffle(output.latent_dist.parameters, self._patch_size)
        output.latent_dist = DiagonalGaussianDistribution(moments)
        return output if return_dict else (output.latent_dist,)

    def decode(self, z: torch.Tensor, return_dict: bool = True, generator: Any = None) -> Any:
        return super().decode(torch.pixel_unshuffle(z, self._patch_size), return_dict)
