"""The trial of block plans that ``trt-build selftest`` makes, on a small FLUX transformer with random weights."""

import copy
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel

from engine_builder.cache.store import Store
from engine_builder.core.errors import Error
from engine_builder.core.events import Relay, Reporter
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.acceleration import Acceleration
from engine_builder.pipelines.blocks.plans import Plans
from engine_builder.runtime.comparison import TOLERANCES
from engine_builder.runtime.device import torch_device

_CONFIG = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 64}
_SIZES = ((1, 256, 77), (2, 100, 33), (1, 256, 77))
"""The batch, the image's tokens and the prompt's tokens in each call."""


@torch.no_grad()
def try_blocks(report: Reporter, runtime: str, spec: Spec, cache: Path) -> tuple[str, list[dict[str, Any]]]:
    """Compare the accelerated model with a stock copy. Return the check's detail, and the report on each block."""
    device = torch_device(spec.device) if runtime == "tensorrt" else torch.device("cpu")
    torch.manual_seed(0)
    stock = FluxTransformer2DModel(**_CONFIG).eval().to(device).half()
    model = copy.deepcopy(stock)
    # A block this small may well be faster in torch, and the point is to run its plan.
    plans = Plans(spec, Store(cache), runtime, "build", report, insist=True)
    errors = []
    with Acceleration({"transformer": model}, {}, spec, plans, Relay(report)) as acceleration:
        for size in _SIZES:
            inputs = _inputs(stock, *size, device)
            ours, theirs = (each(**inputs).sample.float() for each in (model, stock))
            errors.append(torch.dist(ours, theirs) / theirs.norm())
            for each in (model, stock):  # The weight gets another address as well as other values.
                layer = each.single_transformer_blocks[1].proj_out
                layer.weight = torch.nn.Parameter(layer.weight.flip(0))
    blocks = acceleration.report()
    for block in blocks.blocks:
        if block.runs_on != runtime:
            raise Error(f"{block.block} ran in torch, because {block.reason}.")
    error_ratio = float(torch.stack(errors).max()) / TOLERANCES["fp16"]
    if not error_ratio <= 1:  # Written this way, a NaN fails too.
        raise Error(f"The error is {error_ratio:.3g} times its limit.")
    return f"error at {error_ratio:.0%} of its limit", blocks.to_dict()["blocks"]


def _inputs(model: Any, batch: int, image_tokens: int, prompt_tokens: int, device: torch.device) -> dict[str, Any]:
    config = model.config
    inputs = {
        "hidden_states": torch.randn(batch, image_tokens, config.in_channels),
        "encoder_hidden_states": torch.randn(batch, prompt_tokens, config.joint_attention_dim),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim),
        "timestep": torch.rand(batch),
        "img_ids": torch.randint(16, (image_tokens, 3)),
        "txt_ids": torch.zeros(prompt_tokens, 3),
    }
    return {name: tensor.to(device, torch.float16) for name, tensor in inputs.items()}
