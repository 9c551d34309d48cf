"""Run an autoencoder tile by tile, with diffusers' own blending, so that an image may be larger than its plan."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from diffusers import AutoencoderKL

from engine_builder.core.diffusers_internals import encode_in_tiles


def run_in_tiles(
    run: Callable[[torch.Tensor], torch.Tensor],
    sample: torch.Tensor,
    tile_size: int,
    min_size: tuple[int, int],
    pixels_per_latent: int,
    is_decoder: bool,
) -> torch.Tensor:
    """Encode an image, or decode a latent, by calling ``run`` on its tiles.

    Sizes are in pixels. ``min_size`` is the smallest height and width that ``run`` takes, and a smaller tile is padded.
    """
    input_scale = pixels_per_latent if is_decoder else 1
    output_scale = 1 if is_decoder else pixels_per_latent
    min_height = min_size[0] // input_scale
    min_width = min_size[1] // input_scale

    def run_tile(tile: torch.Tensor) -> torch.Tensor:
        height, width = tile.shape[2:]
        padding = (0, max(0, min_width - width), 0, max(0, min_height - height))
        result = run(torch.nn.functional.pad(tile, padding, "replicate"))
        return result[:, :, : height * input_scale // output_scale, : width * input_scale // output_scale]

    if max(sample.shape[2:]) * input_scale <= tile_size:
        return run_tile(sample)
    # This has just the members that diffusers' tiling methods read from ``self``.
    vae = SimpleNamespace(
        config=SimpleNamespace(use_quant_conv=False, use_post_quant_conv=False),
        tile_sample_min_size=tile_size,
        tile_latent_min_size=tile_size // pixels_per_latent,
        tile_overlap_factor=0.25,
        blend_v=functools.partial(AutoencoderKL.blend_v, None),
        blend_h=functools.partial(AutoencoderKL.blend_h, None),
        encoder=run_tile,
        decoder=run_tile,
    )
    if is_decoder:
        image: torch.Tensor = AutoencoderKL.tiled_decode(vae, sample)[0]
        return image
    moments: torch.Tensor = encode_in_tiles(vae, sample)
    return moments
