"""Small pipelines of families that the product does not name, made and saved by diffusers."""

import diffusers
import filelock
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.denoisers import DENOISERS
from tests.support.transformers import CHAT, QWEN, T5, VAE_16, random_like

VIDEO_VAE = {"base_dim": 4, "z_dim": 16, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
LTX2_VAE = {"latent_channels": 8, "block_out_channels": (16, 32, 64, 128), "decoder_block_out_channels": (16, 32, 64)}
LTX2_VAE |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 4}
LTX2_VAE |= {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}


def byte_tokenizer():
    words = {word: index for index, word in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    return transformers.Qwen2Tokenizer(vocab=words, merges=[], chat_template=CHAT)


def z_image():
    return diffusers.ZImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=diffusers.AutoencoderKL(**VAE_16, scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=transformers.Qwen3Model(transformers.Qwen3Config(**QWEN | {"num_hidden_layers": 2})),
        tokenizer=byte_tokenizer(),
        transformer=DENOISERS["Z-Image"].make(),
    )


def wan(cls=diffusers.WanPipeline, **changes):
    """This one has two denoisers, as Wan 2.2 has."""
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *"abcdefghijklmnopqrstuvwxyz"]
    return cls(
        tokenizer=transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**T5 | {"d_model": 32})),
        vae=diffusers.AutoencoderKLWan(**VIDEO_VAE),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=DENOISERS["Wan"].make(**changes),
        transformer_2=DENOISERS["Wan"].make(seed=1, **changes),
        boundary_ratio=0.8,
    )


def vision_language_config(config_class, rope, vision):
    text = QWEN | {"num_hidden_layers": 3, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6} | rope}
    text |= {"bos_token_id": None, "eos_token_id": None}
    del text["rope_theta"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32} | vision
    return config_class(text_config=text, vision_config=vision)


def qwen_image():
    config = vision_language_config(transformers.Qwen2_5_VLConfig, {"mrope_section": [2, 1, 1]}, {})
    config.text_config.head_dim = 8  # This model works the size out from its width.
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=byte_tokenizer(),
        transformer=DENOISERS["Qwen-Image"].make(),
    )


def krea2():
    vision = {"num_position_embeddings": 16, "deepstack_visual_indexes": []}
    config = vision_language_config(transformers.Qwen3VLConfig, {"mrope_section": [4, 2, 2]}, vision)
    return diffusers.Krea2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage(**VIDEO_VAE),
        text_encoder=transformers.Qwen3VLModel(config),
        tokenizer=byte_tokenizer(),
        transformer=DENOISERS["Krea 2"].make(),
        text_encoder_select_layers=(1, 2, 3),
    )


def ltx2():
    text = {"vocab_size": 264, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    connector = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    connectors = {f"{kind}_connector_{name}": value for kind in ("video", "audio") for name, value in connector.items()}
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLLTX2Video(**LTX2_VAE),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16),
        text_encoder=transformers.Gemma3ForConditionalGeneration(
            transformers.Gemma3Config(text_config=text, vision_config=vision)
        ),
        tokenizer=byte_tokenizer(),
        connectors=diffusers.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **connectors),
        transformer=DENOISERS["LTX-2"].make(),
        vocoder=diffusers.LTX2Vocoder(in_channels=32, hidden_channels=64),
    )


PIPELINES = {"z-image": z_image, "wan": wan, "qwen-image": qwen_image, "krea-2": krea2, "ltx-2": ltx2}
PIPELINES["wan-i2v"] = lambda: wan(diffusers.WanImageToVideoPipeline, in_channels=36)


def other_folder(shared, kind):
    folder = shared / f"other-{kind}"
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "model_index.json").exists():
            pipe = PIPELINES[kind]()
            for part, module in pipe.components.items():
                for name, value in module.state_dict().items() if isinstance(module, torch.nn.Module) else ():
                    if value.is_floating_point():
                        value.copy_(random_like(part, name, value.shape).bfloat16())
            pipe.save_pretrained(folder)
    return folder
