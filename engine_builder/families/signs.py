"""Say what a weights file is, when it is not what it was given as."""

import re
from collections.abc import Iterable

_TRANSFORMER = r"(double|joint|single_transformer)_blocks\.|pos_embed\.proj\."
_LORA = r"lora[12]?[._](linear_layer\.)?(down|up|A|B)\b|hada_w1|lokr_w1|oft_blocks|\.diff$|\.a1\.weight$"
_SIGNS = {
    r"^lora_controlnet$": "a Control-LoRA, which is not supported",
    _LORA: "a LoRA. Give it with --lora, beside a model",
    r"distilled_guidance_layer\.": "Chroma, which is not supported",
    r"controlnet_(single_)?blocks\.|pos_embed_input\.": "a ControlNet for FLUX or SD3, which is not supported",
    r"\.quant_state\.bitsandbytes|\.absmax$": "quantized as NF4 by bitsandbytes, which is not supported",
    r"\.qweight$": "quantized in 4 bits, as by Nunchaku or AWQ, which is not supported",
    _TRANSFORMER: "a transformer that is neither FLUX nor SD3, or that lacks its first layers",
    r"^(encoder\.block|model\.layers|text_model\.encoder)\.": "a text encoder. Give it with --text-encoder",
    r"^lllite_unet_": "a ControlLLLite, which is not supported",
    r"^(adapter\.)?body\.\d": "a T2I-Adapter, which is not supported",
    r"^(image_proj|ip_adapter)\.": "an IP-Adapter. Give it with --ip-adapter, beside a model",
    r"^(taesd_decoder\.|decoder\.layers\.0\.|3\.conv\.4\.weight$)": "a tiny autoencoder (TAESD). Give it with --vae",
    r"input_hint_block\.|controlnet_cond_embedding\.": "a ControlNet. Give it with --controlnet, beside a model",
    r"^model\.diffusion_model\.input_blocks\.": "a whole model. Give it as MODEL",
    r"^(input_blocks|down_blocks)\.": "a UNet alone, with no text encoder or VAE",
    r"^(first_stage_model\.)?decoder\.conv_in\.": "a VAE. Give it with --vae, beside a model",
    r"^(emb_params|string_to_param|clip_[lg]$|<.*>$)": "a textual inversion. Give it with --embedding, beside a model",
    r"^vision_model\.": "an image encoder. Give its folder with --image-encoder",
}


def is_transformer(names: Iterable[str]) -> bool:
    return bool(re.search(_TRANSFORMER, "\n".join(names)))


def kind_of(names: Iterable[str]) -> str:
    lines = "\n".join(names)
    return next(
        (kind for sign, kind in _SIGNS.items() if re.search(sign, lines, re.MULTILINE)),
        "not a part of any Stable Diffusion model",
    )
