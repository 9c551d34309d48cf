"""One call of a full-width block of each model, in diffusers and in ComfyUI, with no weights."""

import sys

import torch
from accelerate import init_empty_weights

from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.weightless import SkippedProducts, fill_with_zeros
from tests.comfyui import fetch
from tests.comfyui.host import checkout
from tests.support.denoisers import DENOISERS, Size, predict

SIZES = {
    "Z-Image": Size(1, 64, 64, prompt=128),
    "FLUX.1": Size(1, 64, 64, prompt=512),
    "Qwen-Image": Size(1, 83, 83, prompt=128),
    "Wan": Size(1, 30, 52, prompt=512, frames=21),
    "MiniMax H3": Size(1, 24, 42, prompt=512, frames=15),
    "LTX-2": Size(1, 22, 40, prompt=1024, frames=16),
    "Krea 2": Size(1, 64, 64, prompt=128),
    "Qwen-Image 2.1": Size(1, 64, 64, prompt=128),
}
_LISTS = ("layers", "double_blocks", "transformer_blocks", "blocks")


class _CalledError(Exception):
    pass


def _first_call(model, run):
    """Return the first of the model's main blocks, and the arguments that it is called with."""

    def stop(*args, **kwargs):
        raise _CalledError(args, kwargs)

    block = next(getattr(model, name) for name in _LISTS if hasattr(model, name))[0]
    block.forward = stop
    try:
        with torch.no_grad(), SkippedProducts():
            run()
    except _CalledError as called:
        return block, *called.args
    finally:
        del block.forward


def diffusers_call(name):
    import diffusers

    denoiser = DENOISERS[name]
    with init_empty_weights():
        model = fill_with_zeros(getattr(diffusers, denoiser.class_name)(**denoiser.full), torch.bfloat16)
    module, args, kwargs = _first_call(model, lambda: predict(name, model, SIZES[name], dtype=torch.bfloat16))
    return HostBlock(module), args, kwargs


def import_comfyui(work):
    sys.path[:0] = [str(checkout(work)), str(fetch.SITE)]
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import utils.install_util  # noqa: F401  ComfyUI's own package of this name must be found first.


def _comfy_model(name, dtype):
    """Return the class, its published settings, and the arguments of a step."""
    from comfy.ldm.flux.model import Flux
    from comfy.ldm.krea2.model import SingleStreamDiT
    from comfy.ldm.lightricks.av_model import LTXAVModel
    from comfy.ldm.lumina.model import NextDiT
    from comfy.ldm.minimax.model import MiniMaxH3Model
    from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
    from comfy.ldm.wan.model import WanModel

    size, time = SIZES[name], torch.tensor([0.5])
    image = (2 * size.height, 2 * size.width)

    def zeros(*shape):
        return torch.zeros(1, *shape, dtype=dtype)

    def step(latents, prompt_width, *others):
        return latents, time, zeros(size.prompt, prompt_width), *others

    z_image = {"in_channels": 16, "dim": 3840, "n_heads": 30, "n_kv_heads": 30, "cap_feat_dim": 2560, "qk_norm": True}
    z_image |= {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "ffn_dim_multiplier": 8 / 3}
    flux = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 4096, "hidden_size": 3072}
    flux |= {"mlp_ratio": 4.0, "num_heads": 24, "depth": 1, "depth_single_blocks": 0, "axes_dim": [16, 56, 56]}
    flux |= {"theta": 10000, "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []}
    return {
        "Z-Image": lambda: (
            NextDiT,
            z_image | {"z_image_modulation": True},
            step(zeros(16, *image), 2560, size.prompt),
        ),
        "FLUX.1": lambda: (Flux, flux, step(zeros(16, *image), 4096, zeros(768))),
        "Qwen-Image": lambda: (QwenImageTransformer2DModel, {}, step(zeros(16, 1, *image), 3584)),
        "Wan": lambda: (WanModel, {"dim": 5120, "ffn_dim": 13824, "num_heads": 40}, step(zeros(16, 21, *image), 4096)),
        "MiniMax H3": lambda: (MiniMaxH3Model, {}, step([zeros(24, 15, *image), zeros(32, 2, 134)], 5120)),
        "LTX-2": lambda: (LTXAVModel, {"rope_type": "split"}, step([zeros(128, 16, 22, 40), zeros(8, 126, 16)], 7680)),
        "Krea 2": lambda: (SingleStreamDiT, {}, step(zeros(16, 1, *image), 12 * 2560)),
    }[name]()


def comfyui_call(name, dtype=torch.bfloat16):
    import comfy.ops

    from engine_builder.comfyui.blocks.block import ComfyBlock, Hardware
    from engine_builder.comfyui.blocks.options import OptionFilter

    cls, settings, step = _comfy_model(name, dtype)
    with init_empty_weights():
        model = fill_with_zeros(cls(**settings, dtype=dtype, operations=comfy.ops.manual_cast), dtype)
    module, args, kwargs = _first_call(model, lambda: model(*step, transformer_options={}))
    # The node would learn which options the block reads by tracing it again. It is simpler to give it none.
    for options in (value for value in (*args, *kwargs.values()) if isinstance(value, dict)):
        options.clear()
    return ComfyBlock(module, Hardware(torch.device("cpu"), dtype, frozenset()), OptionFilter()), args, kwargs
