"""Checkpoints with random weights, shaped by diffusers and transformers and saved under the published names."""

import json
import re
import zlib

import torch
from diffusers import AutoencoderKL, ControlNetModel, UNet2DConditionModel
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

CROSS, PLAIN = "CrossAttnDownBlock2D", "DownBlock2D"
VAE = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
CLIP = {"model_type": "clip_text_model", "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
SCHEDULER = {
    "_class_name": "PNDMScheduler",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "skip_prk_steps": True,
    "steps_offset": 1,
    "clip_sample": False,
}


def unet(widths, blocks, **settings):
    up = [block.replace("Down", "Up") for block in reversed(blocks)]
    return {"block_out_channels": widths, "down_block_types": blocks, "up_block_types": up, **settings}


def clip(width, heads, layers, **settings):
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
    return {**CLIP, **sizes, "num_hidden_layers": layers, **settings}


FULL_VAE = {**VAE, "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2}
TINY_VAE = {**VAE, "block_out_channels": [16, 16, 32, 32], "layers_per_block": 1, "norm_num_groups": 8}
TINY = {"attention_head_dim": 2, "layers_per_block": 1, "norm_num_groups": 8, "sample_size": 8}
CONFIGS = {
    "sd15": {
        "text_encoder": clip(768, 12, 12),
        "unet": unet([320, 640, 1280, 1280], [CROSS, CROSS, CROSS, PLAIN], cross_attention_dim=768, sample_size=64),
        "vae": FULL_VAE,
    },
    "tiny": {
        "text_encoder": clip(32, 2, 3, vocab_size=514),
        "unet": unet([32, 64, 64], [CROSS, PLAIN, PLAIN], cross_attention_dim=32, **TINY),
        "vae": TINY_VAE,
    },
}


XL = {"use_linear_projection": True, "addition_embed_type": "text_time"}
CONFIGS["sd21"] = {
    "text_encoder": clip(1024, 16, 23, hidden_act="gelu"),
    "unet": CONFIGS["sd15"]["unet"]
    | {"cross_attention_dim": 1024, "attention_head_dim": [5, 10, 20, 20], "use_linear_projection": True},
    "vae": FULL_VAE,
}
CONFIGS["sdxl"] = {
    "text_encoder": clip(768, 12, 12),
    "text_encoder_2": clip(1280, 20, 32, hidden_act="gelu", projection_dim=1280),
    "unet": unet(
        [320, 640, 1280],
        [PLAIN, CROSS, CROSS],
        cross_attention_dim=2048,
        attention_head_dim=[5, 10, 20],
        transformer_layers_per_block=[1, 2, 10],
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
        **XL,
    ),
    "vae": FULL_VAE | {"scaling_factor": 0.13025},
}
CONFIGS["tiny2"] = {
    "text_encoder": clip(32, 2, 3, vocab_size=514, hidden_act="gelu"),
    "unet": unet(
        [32, 64], [PLAIN, PLAIN], cross_attention_dim=32, use_linear_projection=True, upcast_attention=True, **TINY
    ),
    "vae": TINY_VAE,
}
CONFIGS["tinyxl"] = {
    "text_encoder": CONFIGS["tiny"]["text_encoder"],
    "text_encoder_2": clip(32, 2, 3, vocab_size=514, hidden_act="gelu", projection_dim=16),
    "unet": unet(
        [32, 64],
        [PLAIN, PLAIN],
        cross_attention_dim=64,
        transformer_layers_per_block=[1, 2],
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=64,
        **XL,
        **TINY,
    ),
    "vae": TINY_VAE | {"scaling_factor": 0.13025},
}
# With one level, a UNet exports in half the time. That is enough where a test is about its inputs.
FLAT = unet([32], [PLAIN], transformer_layers_per_block=1)
CONFIGS["flatxl"] = CONFIGS["tinyxl"] | {"unet": CONFIGS["tinyxl"]["unet"] | FLAT}
DISTILLED = {"transformer_layers_per_block": [[1, 2]], "reverse_transformer_layers_per_block": [[2, 1, 1]]}
DISTILLED |= {"layers_per_block": 2, "mid_block_type": "UNetMidBlock2D"}
CONFIGS["distilled"] = CONFIGS["tinyxl"] | {"unet": CONFIGS["tinyxl"]["unet"] | unet([32], [CROSS], **DISTILLED)}
CONFIGS["refiner"] = {name: config for name, config in CONFIGS["flatxl"].items() if name != "text_encoder"}
CONFIGS["refiner"]["unet"] = CONFIGS["flatxl"]["unet"] | {
    "cross_attention_dim": 32,
    "projection_class_embeddings_input_dim": 56,
}
for kind in ("tiny", "tiny2", "tinyxl"):
    CONFIGS[f"{kind}-inpaint"] = CONFIGS[kind] | {"unet": CONFIGS[kind]["unet"] | FLAT | {"in_channels": 9}}


def module_for(name, config):
    if name == "controlnet":
        return ControlNetModel(**config)
    if name == "unet":
        return UNet2DConditionModel(**config)
    if name == "vae":
        return AutoencoderKL(**config)
    return (CLIPTextModelWithProjection if name == "text_encoder_2" else CLIPTextModel)(CLIPTextConfig(**config))


def published(part, key):
    """transformers 5 drops a prefix that the published files have."""
    return f"text_model.{key.removeprefix('text_model.')}" if part == "text_encoder" else key


def noise(shape, label):
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(label.encode())))


def random_weights(name, config, seed):
    """No two tensors are equal, so a weight bound to the wrong node changes the output."""
    with torch.device("meta"):
        shapes = {key: value.shape for key, value in module_for(name, config).state_dict().items()}
    weights = {}
    for key, shape in shapes.items():
        values = noise(shape, f"{name} {key} {seed}")
        values = values * 0.8 / shape[1:].numel() ** 0.5 if len(shape) > 1 else values / 10 + key.endswith("weight")
        weights[published(name, key)] = values.half()
    return weights


def weights_path(folder, name):
    return folder / name / f"{'model' if name.startswith('text') else 'diffusion_pytorch_model'}.safetensors"


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def edit_weights(folder, name, change):
    path = weights_path(folder, name)
    weights = change({key: tensor.clone() for key, tensor in load_file(path).items()})
    path.unlink()
    save_file(weights, path)


def write_tokenizer(folder):
    """One token a character."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    write_json(folder / "tokenizer_config.json", {"model_max_length": 77, "tokenizer_class": "CLIPTokenizer"})
    (folder / "merges.txt").write_text("#version: 0.2\n")


def write_folder(folder, kind="tiny", seed=0):
    """The seed changes all but the VAE, as most fine-tunes do."""
    configs = CONFIGS[kind]
    index = {
        "_class_name": f"StableDiffusion{'XL' if 'text_encoder_2' in configs else ''}Pipeline",
        "_diffusers_version": "0.30.0",
        "scheduler": ["diffusers", "PNDMScheduler"],
    }
    for name, config in configs.items():
        write_json(
            folder / name / "config.json",
            config | ({} if name.startswith("text") else {"_diffusers_version": "0.30.0"}),
        )
        save_file(
            random_weights(name, config, 0 if name == "vae" else seed), weights_path(folder, name), {"format": "pt"}
        )
        if name.startswith("text"):
            tokenizer = name.replace("text_encoder", "tokenizer")
            write_tokenizer(folder / tokenizer)
            index |= {
                name: ["transformers", f"CLIPTextModel{'WithProjection' * name.endswith('2')}"],
                tokenizer: ["transformers", "CLIPTokenizer"],
            }
        else:
            index[name] = ["diffusers", "AutoencoderKL" if name == "vae" else "UNet2DConditionModel"]
    if kind == "refiner":
        index |= {"text_encoder": [None, None], "tokenizer": [None, None], "requires_aesthetics_score": True}
    if "text_encoder_2" not in configs:
        index |= {"safety_checker": [None, None], "feature_extractor": [None, None], "requires_safety_checker": False}
    write_json(folder / "model_index.json", index)
    write_json(
        folder / "scheduler/scheduler_config.json",
        SCHEDULER | ({"prediction_type": "v_prediction"} if kind == "tiny2" else {}),
    )
    return folder


def controlnet_config(kind):
    return {key: value for key, value in CONFIGS[kind]["unet"].items() if key not in ("up_block_types", "sample_size")}


def write_controlnet(folder, kind="tiny", seed=0):
    write_json(folder / "config.json", controlnet_config(kind))
    save_file(
        random_weights("controlnet", controlnet_config(kind), seed), folder / "diffusion_pytorch_model.safetensors"
    )
    return folder


def lora_pairs(
    kind="tiny", seed=0, parts=("unet", "text_encoder", "text_encoder_2"), layers=r"attn|\.ff\.|mlp|conv[12]", rank=4
):
    """The down and up matrices, by part and layer."""
    pairs = {}
    for part in (part for part in parts if part in CONFIGS[kind]):
        with torch.device("meta"):
            module = module_for(part, CONFIGS[kind][part])
        for name, layer in module.named_modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and re.search(layers, name):
                outputs, *inputs = layer.weight.shape
                down = noise((rank, *inputs), f"down {part} {name} {seed}") / layer.weight[0].numel() ** 0.5
                up = noise((outputs, rank, *[1] * (len(inputs) - 1)), f"up {part} {name} {seed}") / 3
                pairs[part, published(part, name)] = down.half(), up.half()
    return pairs


def write_kohya(path, pairs, alpha=2.0):
    is_xl = any(part == "text_encoder_2" for part, _ in pairs)
    prefixes, tensors = {"unet": "unet", "text_encoder": "te1" if is_xl else "te", "text_encoder_2": "te2"}, {}
    for (part, name), (down, up) in pairs.items():
        stem = f"lora_{prefixes[part]}_{name.replace('.', '_')}"
        tensors |= {
            f"{stem}.lora_down.weight": down,
            f"{stem}.lora_up.weight": up,
            f"{stem}.alpha": torch.tensor(alpha),
        }
    save_file(tensors, path)
    return path
