"""An autoencoder run tile by tile, with diffusers' own blending, so that an image may be larger than its plan."""

import functools
from collections.abc import Callable
from types import SimpleNamespace

import torch
from diffusers import AutoencoderKL

Run = Callable[[torch.Tensor], torch.Tensor]


def in_tiles(
    run: Run, given: torch.Tensor, tile: int, least: tuple[int, int], cell: int, decodes: bool
) -> torch.Tensor:
    """In pixels: the ``tile``, the ``least`` height and width that ``run`` takes, and the ``cell`` of one latent."""
    inside, outside = (cell, 1) if decodes else (1, cell)

    def on_tile(piece: torch.Tensor) -> torch.Tensor:
        height, width = piece.shape[2:]
        padding = (0, max(0, least[1] // inside - width), 0, max(0, least[0] // inside - height))
        result = run(torch.nn.functional.pad(piece, padding, "replicate"))
        return result[:, :, : height * inside // outside, : width * inside // outside]

    if max(given.shape[2:]) * inside <= tile:
        return on_tile(given)
    vae = SimpleNamespace(
        config=SimpleNamespace(use_quant_conv=False, use_post_quant_conv=False),
        tile_sample_min_size=tile,
        tile_latent_min_size=tile // cell,
        tile_overlap_factor=0.25,
        blend_v=functools.partial(AutoencoderKL.blend_v, None),
        blend_h=functools.partial(AutoencoderKL.blend_h, None),
        encoder=on_tile,
        decoder=on_tile,
    )
    whole: torch.Tensor = (
        AutoencoderKL.tiled_decode(vae, given)[0] if decodes else AutoencoderKL._tiled_encode(vae, given)
    )
    return whole
