"""Unpack NVFP4 as comfy-kitchen stores it: two values in each byte, and the scales of their blocks tile by tile."""

import torch

from engine_builder.weights.layer_format import NVFP4_BLOCK, NVFP4_TILE

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_TILE_COLUMNS = NVFP4_TILE[1] // NVFP4_BLOCK


def scales_in_order(tiles: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """Return the bytes of the scales, with a row for each of the matrix's. The tiles are padded to be whole."""
    across = -(-columns // NVFP4_TILE[1])
    in_order = tiles.view(torch.uint8).reshape(-1, across, 32, 4, _TILE_COLUMNS).permute(0, 3, 2, 1, 4)
    return in_order.reshape(-1, across * _TILE_COLUMNS)[:rows, : columns // NVFP4_BLOCK]


def scales_in_tiles(scales: torch.Tensor) -> torch.Tensor:
    """Undo ``scales_in_order``, for a matrix of whole tiles."""
    tiles = scales.reshape(len(scales) // NVFP4_TILE[0], 4, 32, -1, _TILE_COLUMNS).permute(0, 3, 2, 1, 4)
    return tiles.reshape(scales.shape).view(torch.float8_e4m3fn)


def unpack(values: torch.Tensor, tiles: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the values times the scales of their blocks, which is exact in 16 bits."""
    rows, columns = len(values), 2 * values.shape[1]
    table = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=dtype, device=values.device)
    floats = table[torch.stack([values >> 4, values & 15], -1).int()].view(rows, -1, NVFP4_BLOCK)
    return floats.mul_(scales_in_order(tiles, rows, columns).view(torch.float8_e4m3fn).to(dtype)[..., None]).flatten(1)
