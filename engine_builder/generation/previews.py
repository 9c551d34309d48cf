"""Show images while they are being drawn, by decoding what the denoiser expects them to become."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from engine_builder.core.diffusers_internals import unpack_latents, unpatchifier
from engine_builder.models.options.sizes import Size


class Previews(NamedTuple):
    """A request's wish to see each of its images before it is done."""

    times: int
    """An image is shown this many times, at even intervals. It is shown less often if there are too few steps."""
    show: Callable[[int, int, Any], None]
    """This is called with the image's seed, the index of the preview, and a PIL image."""
    warn: Callable[[str], None]


def show_previews(
    pipe: Any, size: Size, wishes: Sequence[tuple[int, Previews | None]], step: int, total: int, *step_arguments: Any
) -> None:
    """Show what is due at this step. ``wishes`` has the seed and the wish of each image in the batch."""
    for row, (seed, previews) in enumerate(wishes):
        if previews and step in (due := _steps_to_show(total, previews.times)):
            try:
                model_output, timestep, sample = step_arguments
                latents = _denoised(pipe.scheduler, model_output[row : row + 1], timestep, sample[row : row + 1])
                image = _decode(pipe, latents, size)
            except (AttributeError, TypeError, ValueError, RuntimeError):  # It packs its latents in a way of its own.
                previews.warn(f"{type(pipe).__name__} gives no partial images.")
            else:
                previews.show(seed, due.index(step), image)


def _steps_to_show(total: int, count: int) -> list[int]:
    """Return the steps at which an image is shown, counting from 1. The last step is never one of them."""
    return sorted({total * position // (count + 1) for position in range(1, count + 1)} - {0})


def _denoised(scheduler: Any, model_output: torch.Tensor, timestep: Any, sample: torch.Tensor) -> torch.Tensor:
    """Return the latents with all the noise taken out that the denoiser sees in them."""
    if isinstance(scheduler, FlowMatchEulerDiscreteScheduler):
        noise_level = float(timestep / scheduler.config.num_train_timesteps)
        return sample - noise_level * model_output
    if hasattr(scheduler, "precondition_outputs"):  # These are EDM's schedulers, which Playground uses.
        sigma = scheduler.sigmas[scheduler.step_index]
        return torch.as_tensor(scheduler.precondition_outputs(sample, model_output, sigma))
    if not hasattr(scheduler, "alphas_cumprod"):  # Its noise levels are unknown, so the noise stays in.
        return sample
    signal_variance = float(scheduler.alphas_cumprod[round(float(timestep))])
    signal, noise = signal_variance**0.5, (1 - signal_variance) ** 0.5
    scaled = scheduler.scale_model_input(sample, timestep)
    if scheduler.config.prediction_type == "v_prediction":
        return torch.as_tensor(signal * scaled - noise * model_output)
    return torch.as_tensor((scaled - noise * model_output) / max(signal, 1e-4))


def _decode(pipe: Any, latents: torch.Tensor, size: Size) -> Any:
    """Turn one image's latents into a PIL image, as the pipeline does after its last step."""
    unpack = _flux2_latents_for_vae if unpatchifier(pipe) else _latents_for_vae
    pixels = pipe.vae.decode(unpack(pipe, latents, size).to(pipe.vae.dtype), return_dict=False)[0]
    if pixels.ndim == 5:  # A video's VAE gives one frame.
        pixels = pixels[:, :, 0]
    return pipe.image_processor.postprocess(pixels, output_type="pil")[0]


def _latents_for_vae(pipe: Any, latents: torch.Tensor, size: Size) -> Any:
    config = pipe.vae.config
    if latents.ndim == 3:  # The latents are packed into a sequence of patches.
        latents = unpack_latents(pipe, latents, size.height, size.width)
    latents = latents / (config.get("scaling_factor") or 1)
    if config.get("latents_mean") and config.get("latents_std"):
        by_channel = (-1, *[1] * (latents.ndim - 2))
        mean, std = (latents.new_tensor(config[name]).view(by_channel) for name in ("latents_mean", "latents_std"))
        latents = latents * std + mean
    return latents + (config.get("shift_factor") or 0)


def _flux2_latents_for_vae(pipe: Any, latents: torch.Tensor, size: Size) -> Any:
    """FLUX.2 has a sequence of patches too, and normalizes each channel of a patch."""
    norm = pipe.vae.bn
    std = (norm.running_var.to(latents) + pipe.vae.config.batch_norm_eps).sqrt()
    patches = latents * std + norm.running_mean.to(latents)
    rows = size.height // (2 * pipe.vae_scale_factor)
    return unpatchifier(pipe)(patches.transpose(1, 2).unflatten(2, (rows, -1)))
