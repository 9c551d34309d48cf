"""Small FLUX and SD3 pipelines with random weights, made and saved by diffusers."""

import functools

import diffusers
import filelock
import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from engine_builder.models.checkpoints.folder import read_architecture
from engine_builder.models.families.common.key_names import vae_name
from tests.support.models import noise, write_tokenizer

CLIP = {"vocab_size": 514, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_hidden_layers": 3}
CLIP |= {"bos_token_id": 0, "eos_token_id": 2, "projection_dim": 64}
T5 = {"vocab_size": 128, "d_model": 128, "d_ff": 64, "d_kv": 32, "num_heads": 2, "num_layers": 2}
QWEN = {"vocab_size": 264, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 29, "head_dim": 16}
QWEN |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1e6}
VAE = {"block_out_channels": [32, 32, 32, 64], "layers_per_block": 1}
VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
VAE_16 = VAE | {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
FLUX = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2, "attention_head_dim": 128}
SD3 = {"num_layers": 3, "num_attention_heads": 3, "caption_projection_dim": 192, "pos_embed_max_size": 16}
CHAT = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


def parts_of(kind, folder):
    write_tokenizer(folder / "tokenizer")
    clip_tokenizer = transformers.CLIPTokenizer.from_pretrained(folder / "tokenizer")
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
    t5_tokenizer = transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    t5 = transformers.T5EncoderModel(transformers.T5Config(**T5, feed_forward_proj="gated-gelu"))
    scheduler = functools.partial(diffusers.FlowMatchEulerDiscreteScheduler, shift=1.0 if kind == "schnell" else 3.0)
    if kind in ("dev", "schnell", "deep"):
        sizes = {"joint_attention_dim": 128, "pooled_projection_dim": 64, "guidance_embeds": kind != "schnell"}
        if kind == "deep":  # Offloading saves memory only if there are more than a few blocks.
            sizes["num_layers"] = 5
        return diffusers.FluxPipeline(
            scheduler(use_dynamic_shifting=kind != "schnell"),
            diffusers.AutoencoderKL(**VAE_16, scaling_factor=0.3611, shift_factor=0.1159),
            *(transformers.CLIPTextModel(transformers.CLIPTextConfig(**CLIP)), clip_tokenizer, t5, t5_tokenizer),
            diffusers.FluxTransformer2DModel(**FLUX | sizes),
        )
    if kind in ("medium", "large"):
        clips = [transformers.CLIPTextConfig(**CLIP, hidden_act=act) for act in ("quick_gelu", "gelu")]
        one, other = map(transformers.CLIPTextModelWithProjection, clips)
        sizes = {"joint_attention_dim": 128, "pooled_projection_dim": 128, "qk_norm": "rms_norm"}
        return diffusers.StableDiffusion3Pipeline(
            diffusers.SD3Transformer2DModel(**SD3, **sizes, dual_attention_layers=(0,) * (kind == "medium")),
            scheduler(),
            diffusers.AutoencoderKL(**VAE_16, scaling_factor=1.5305, shift_factor=0.0609),
            *(one, clip_tokenizer, other, clip_tokenizer, t5, t5_tokenizer),
        )
    words = {word: index for index, word in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    return diffusers.Flux2KleinPipeline(
        scheduler(use_dynamic_shifting=True),
        diffusers.AutoencoderKLFlux2(**VAE),
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN)),
        transformers.Qwen2Tokenizer(vocab=words, merges=[], chat_template=CHAT),
        diffusers.Flux2Transformer2DModel(**FLUX, joint_attention_dim=96, guidance_embeds=False),
        is_distilled=True,
    )


def random_like(label, name, shape):
    values = noise(shape, f"{label} {name}")
    if len(shape) > 1:
        return values * 0.8 / shape[-1 if name == "pos_embed.pos_embed" else 1 :].numel() ** 0.5
    return values / 10 + name.endswith(("weight", "running_var"))


def folder_of(shared, kind):
    """Every value fits bf16, as in the published files."""
    folder = shared / f"transformer-{kind}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "model_index.json").exists():
            pipe = parts_of(kind, folder)
            for part, module in pipe.components.items():
                for name, value in module.state_dict().items() if isinstance(module, torch.nn.Module) else ():
                    if value.is_floating_point():
                        value.copy_(random_like(part, name, value.shape).bfloat16())
            pipe.save_pretrained(folder)
    return folder


def stock(folder, kind=diffusers.DiffusionPipeline):
    pipe = kind.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_original(names, network, weights):
    """Under the publisher's names. The tests check those against diffusers' converters and ComfyUI."""
    tensors = {}
    for (layer, kind), (_, joined, halves_swapped) in names.layers(network).items():
        whole = torch.cat([weights[name] for name in joined])
        name = layer if layer == kind else f"{layer}.{'scale' if layer.endswith(('query_norm', 'key_norm')) else kind}"
        tensors[name] = whole.roll(len(whole) // 2, 0) if halves_swapped else whole
    return tensors


def ui_files(folder, out):
    """One file for each component, as UIs keep them."""
    checkpoint, pipe = read_architecture(folder, ""), stock(folder)
    family, networks = checkpoint.family, checkpoint.networks
    files = {name: getattr(pipe, part).state_dict() for part, name in family.ARCHITECTURE.ENCODER_FILES.items()}
    files["model"] = as_original(family.ARCHITECTURE.KEY_NAMES, networks["transformer"], pipe.transformer.state_dict())
    files["ae"] = {
        vae_name(name, networks["vae_decoder"]): value[..., None, None] if value.ndim == 2 else value
        for name, value in pipe.vae.state_dict().items()
    }
    for name, tensors in files.items():
        save_file({key: value.clone() for key, value in tensors.items()}, out / f"{name}.safetensors")
    return files


def lora_of(shapes, label="", rank=4):
    """By layer, for weights of these shapes."""
    return {
        name.removesuffix(".weight"): (
            noise((rank, shape[1]), f"down {name} {label}") / shape[1] ** 0.5,
            noise((shape[0], rank), f"up {name} {label}") / 3,
        )
        for name, shape in shapes.items()
        if len(shape) == 2
    }


def write_peft(path, pairs, prefix="transformer"):
    tensors = {
        f"{prefix}.{layer}.lora_{role}.weight": each
        for layer, pair in pairs.items()
        for role, each in zip("AB", pair, strict=True)
    }
    save_file(tensors, path)
    return path
