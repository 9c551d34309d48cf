"""Small diffusers denoisers with random weights, and inputs for them at any size. The product names none of these."""

from collections.abc import Callable
from typing import NamedTuple

import diffusers
import torch


class Size(NamedTuple):
    batch: int
    height: int
    """This and the width are in tokens."""
    width: int
    prompt: int
    frames: int = 1

    @property
    def tokens(self):
        return self.height * self.width


class Denoiser(NamedTuple):
    class_name: str
    small: dict
    """The config of a small one. The class's defaults, with ``full``, are those of the published model."""
    inputs: Callable
    full: dict = {}

    def make(self, seed=0, **changes):
        torch.manual_seed(seed)
        model = getattr(diffusers, self.class_name)(**self.small | changes).eval()
        with torch.no_grad():
            for weight in model.parameters():  # Norms start as ones, and gates as zeros, which would hide mistakes.
                weight.add_(0.05 * torch.randn_like(weight))
        return model


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def timesteps(size, scale=1.0):
    return torch.linspace(0.9, 0.3, size.batch) * scale


def positions(count, axes):
    return (torch.arange(count)[:, None] * torch.arange(1, axes + 1) % 13).float()


def prompt_mask(size):
    """Each prompt is one token shorter than the one before it, and the first has one token of padding."""
    return torch.arange(size.prompt) < (size.prompt - 1 - torch.arange(size.batch))[:, None]


def flux_like(config, size, axes):
    return {
        "hidden_states": noise(size.batch, size.tokens, config.in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.joint_attention_dim),
        "timestep": timesteps(size),
        "img_ids": positions(size.tokens, axes),
        "txt_ids": positions(size.prompt, axes),
    }


def flux1(config, size):
    return flux_like(config, size, 3) | {"pooled_projections": noise(size.batch, config.pooled_projection_dim)}


def flux2(config, size):
    return flux_like(config, size, 4) | {"guidance": timesteps(size, 4)}


def flux3(config, size):
    return flux_like(config, size, 4)


def chroma(config, size):
    mask = torch.cat([prompt_mask(size), torch.ones(size.batch, size.tokens, dtype=torch.bool)], 1)
    return flux_like(config, size, 3) | {"attention_mask": mask}


def sd3(config, size):
    return {
        "hidden_states": noise(size.batch, config.in_channels, 2 * size.height, 2 * size.width),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.joint_attention_dim),
        "pooled_projections": noise(size.batch, config.pooled_projection_dim),
        "timestep": timesteps(size, 1000),
    }


def qwen_image(config, size):
    return {
        "hidden_states": noise(size.batch, size.tokens, config.in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.joint_attention_dim),
        "encoder_hidden_states_mask": prompt_mask(size),
        "timestep": timesteps(size),
        "img_shapes": [[(1, size.height, size.width)]] * size.batch,
    }


def qwen_image_21(config, size):
    return {
        "hidden_states": noise(size.batch, size.tokens, config.in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.context_in_dim),
        "timestep": timesteps(size),
        "img_shapes": [[(1, size.height, size.width)]] * size.batch,
        "img_mask": (torch.arange(size.prompt + size.tokens // 4) >= size.prompt).expand(size.batch, -1),
    }


def video(config, size, prompt_width):
    return {
        "hidden_states": noise(size.batch, config.in_channels, size.frames, 2 * size.height, 2 * size.width),
        "encoder_hidden_states": noise(size.batch, size.prompt, prompt_width),
        "timestep": timesteps(size, 1000),
    }


def wan(config, size):
    return video(config, size, config.text_dim)


def wan_vace(config, size):
    control = noise(size.batch, config.vace_in_channels, size.frames, 2 * size.height, 2 * size.width)
    return wan(config, size) | {"control_hidden_states": control}


def ernie_image(config, size):
    return {
        "hidden_states": noise(size.batch, config.in_channels, size.height, size.width),
        "timestep": timesteps(size, 1000),
        "text_bth": noise(size.batch, size.prompt, config.text_in_dim),
        "text_lens": prompt_mask(size).sum(1),
    }


def latte(config, size):
    return {
        "hidden_states": noise(size.batch, config.in_channels, 8 * size.frames, 2 * size.height, 2 * size.width),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.caption_channels),
        "timestep": timesteps(size, 1000),
        "enable_temporal_attentions": False,
    }


def hunyuan_video(config, size):
    return video(config, size, config.text_embed_dim) | {
        "encoder_attention_mask": prompt_mask(size),
        "pooled_projections": noise(size.batch, config.pooled_projection_dim),
        "guidance": timesteps(size, 6000),
    }


def z_image(config, size):
    return {
        "x": list(noise(size.batch, config.in_channels, 1, 2 * size.height, 2 * size.width)),
        "t": timesteps(size),
        "cap_feats": [noise(size.prompt + 32 * row, config.cap_feat_dim) for row in range(size.batch)],
    }


def krea2(config, size):
    return {
        "hidden_states": noise(size.batch, size.tokens, config.in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.num_text_layers, config.text_hidden_dim),
        "timestep": timesteps(size),
        "position_ids": positions(size.prompt + size.tokens, 3),
        "encoder_attention_mask": prompt_mask(size),
    }


def ltx2(config, size):
    audio_frames = 4 * size.frames + 1
    return {
        "hidden_states": noise(size.batch, size.frames * size.tokens, config.in_channels),
        "audio_hidden_states": noise(size.batch, audio_frames, config.audio_in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.caption_channels),
        "audio_encoder_hidden_states": noise(size.batch, size.prompt, config.caption_channels),
        "encoder_attention_mask": prompt_mask(size),
        "audio_encoder_attention_mask": prompt_mask(size),
        "timestep": timesteps(size, 1000),
        "num_frames": size.frames,
        "height": size.height,
        "width": size.width,
        "audio_num_frames": audio_frames,
    }


def ltx2_with_a_mask(config, size):
    """The first frame is given, so each token has a timestep of its own."""
    is_noisy = torch.arange(size.frames * size.tokens) >= size.tokens
    own = {"timestep": timesteps(size, 1000)[:, None] * is_noisy, "audio_timestep": timesteps(size, 1000)}
    return ltx2(config, size) | own


def minimax_h3(config, size):
    counts = [size.prompt, size.frames * size.tokens, 4 * size.frames + 1]
    text_indices, video_indices, audio_indices = torch.arange(sum(counts)).split(counts)
    tags = torch.repeat_interleave(torch.tensor([1, 0, 2]), torch.tensor(counts))
    return {
        "hidden_states": noise(size.batch, counts[1], 4 * config.in_channels),
        "audio_hidden_states": noise(size.batch, counts[2], config.audio_in_channels),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.text_dim),
        "timestep": torch.tensor([0.7, 0.5][: size.frames]),  # Video and audio share their timestep at sigma 1.
        "timestep_indices": (tags == 2).long() * (size.frames > 1),
        "token_tags": tags,
        "position_ids": positions(sum(counts), 3),
        "video_indices": video_indices,
        "audio_indices": audio_indices,
        "text_indices": text_indices,
    }


def sdxl(config, size):
    pooled_width = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    return {
        "sample": noise(size.batch, 4, 2 * size.height, 2 * size.width),
        "timestep": timesteps(size, 1000),
        "encoder_hidden_states": noise(size.batch, size.prompt, config.cross_attention_dim),
        "added_cond_kwargs": {"text_embeds": noise(size.batch, pooled_width), "time_ids": noise(size.batch, 6)},
    }


HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
FLUX = HEADS | {"in_channels": 16, "num_layers": 2, "num_single_layers": 2, "joint_attention_dim": 32}
SDXL = {"addition_embed_type": "text_time", "use_linear_projection": True}

DENOISERS = {
    "FLUX.1": Denoiser(
        "FluxTransformer2DModel", FLUX | {"pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}, flux1
    ),
    "FLUX.2": Denoiser("Flux2Transformer2DModel", FLUX | {"axes_dims_rope": (4, 4, 4, 4)}, flux2),
    "FLUX 3": Denoiser("Flux3Transformer2DModel", FLUX | {"axes_dims_rope": (4, 4, 4, 4)}, flux3),
    "Chroma": Denoiser(
        "ChromaTransformer2DModel",
        FLUX | {"axes_dims_rope": (4, 6, 6), "approximator_hidden_dim": 16, "approximator_layers": 1},
        chroma,
    ),
    "SD 3.5": Denoiser(
        "SD3Transformer2DModel",
        HEADS
        | {"num_layers": 3, "joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 8}
        | {"dual_attention_layers": (0,), "qk_norm": "rms_norm"},
        sd3,
        {"num_layers": 38, "num_attention_heads": 38, "caption_projection_dim": 2432, "qk_norm": "rms_norm"},
    ),
    "Qwen-Image": Denoiser(
        "QwenImageTransformer2DModel",
        HEADS | {"num_layers": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)},
        qwen_image,
    ),
    "Qwen-Image 2.1": Denoiser(
        "QwenImage21Transformer2DModel",
        HEADS | {"num_layers": 2, "context_in_dim": 32, "axes_dims_rope": (4, 6, 6)},
        qwen_image_21,
    ),
    "Wan": Denoiser("WanTransformer3DModel", HEADS | {"num_layers": 2, "text_dim": 32, "ffn_dim": 64}, wan),
    "Wan VACE": Denoiser(
        "WanVACETransformer3DModel",
        HEADS | {"num_layers": 3, "text_dim": 32, "ffn_dim": 64, "vace_layers": [0, 1, 2]},
        wan_vace,
    ),
    "ERNIE-Image": Denoiser(
        "ErnieImageTransformer2DModel",
        {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 64, "text_in_dim": 24}
        | {"in_channels": 8, "out_channels": 8, "rope_axes_dim": (4, 6, 6)},
        ernie_image,
    ),
    "Latte": Denoiser(
        "LatteTransformer3DModel",
        HEADS
        | {"in_channels": 4, "num_layers": 2, "cross_attention_dim": 32, "caption_channels": 16, "patch_size": 2}
        | {"norm_type": "ada_norm_single", "norm_elementwise_affine": False},
        latte,
        {"attention_head_dim": 72, "num_layers": 28, "in_channels": 4, "cross_attention_dim": 1152, "patch_size": 2}
        | {"caption_channels": 4096, "norm_type": "ada_norm_single", "norm_elementwise_affine": False}
        | {"attention_bias": True, "activation_fn": "gelu-approximate"},
    ),
    "HunyuanVideo": Denoiser(
        "HunyuanVideoTransformer3DModel",
        HEADS
        | {"num_layers": 2, "num_single_layers": 2, "num_refiner_layers": 1, "text_embed_dim": 32}
        | {"pooled_projection_dim": 8, "rope_axes_dim": (4, 6, 6)},
        hunyuan_video,
    ),
    "Z-Image": Denoiser(
        "ZImageTransformer2DModel",
        {"dim": 48, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 32}
        | {"axes_dims": [4, 6, 6]},
        z_image,
    ),
    "Krea 2": Denoiser(
        "Krea2Transformer2DModel",
        {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"intermediate_size": 64, "text_hidden_dim": 32, "num_text_layers": 3, "text_num_attention_heads": 2}
        | {"text_num_key_value_heads": 2, "text_intermediate_size": 32, "axes_dims_rope": (4, 6, 6)},
        krea2,
    ),
    "LTX-2": Denoiser(
        "LTX2VideoTransformer3DModel",
        HEADS
        | {"num_layers": 2, "in_channels": 8, "out_channels": 8, "cross_attention_dim": 32, "caption_channels": 16}
        | {"audio_in_channels": 8, "audio_out_channels": 8, "audio_num_attention_heads": 2}
        | {"audio_attention_head_dim": 16, "audio_cross_attention_dim": 32, "rope_type": "split"},
        ltx2,
        {"rope_type": "split"},
    ),
    "MiniMax H3": Denoiser(
        "MiniMaxH3Transformer3DModel",
        HEADS
        | {"hidden_size": 48, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 64, "text_dim": 32}
        | {"time_embed_hidden_dim": 32, "time_embed_dim": 16, "rope_freq_dim": 2},
        minimax_h3,
    ),
    "SDXL": Denoiser(
        "UNet2DConditionModel",
        SDXL
        | {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32}
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D")}
        | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "attention_head_dim": (2, 4)}
        | {"addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 64},
        sdxl,
        SDXL
        | {"block_out_channels": (320, 640, 1280), "cross_attention_dim": 2048, "attention_head_dim": (5, 10, 20)}
        | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")}
        | {"up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")}
        | {"transformer_layers_per_block": (1, 2, 10), "addition_time_embed_dim": 256}
        | {"projection_class_embeddings_input_dim": 2816},
    ),
}
DENOISERS["LTX-2 with a mask"] = DENOISERS["LTX-2"]._replace(inputs=ltx2_with_a_mask)


@torch.no_grad()
def predict(name, model, size, dtype=None, **extras):
    """Return all that the model predicts, as one vector."""
    inputs = DENOISERS[name].inputs(model.config, size)
    inputs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda tensor: in_type(tensor, dtype or model.dtype), inputs
    )
    outputs = torch.utils._pytree.tree_leaves(model(**inputs, **extras, return_dict=False))
    return torch.cat([output.flatten() for output in outputs]).float()


def in_type(tensor, dtype):
    return tensor.to(dtype) if tensor.is_floating_point() and dtype.itemsize > 1 else tensor


def relative_error(ours, theirs):
    return float(torch.dist(ours, theirs) / theirs.norm())
