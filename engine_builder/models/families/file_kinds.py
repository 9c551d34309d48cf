"""Tell what a weights file holds from the names of its tensors, so that a scan or a refusal can say what it is."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.weights.weight import UNQUANTIZED_ADVICE


class FileKind(NamedTuple):
    """As text, a kind finishes the sentence "This file is ...", and then says what to do with such a file."""

    description: str
    advice: str = ""
    label: str = ""
    """What a scan of a folder calls it, if it is an add-on that trt-build takes."""
    supported: bool = True
    may_be_a_transformer: bool = False

    @property
    def summary(self) -> str:
        return self.description if self.supported else f"{self.description}, which is not supported"

    def __str__(self) -> str:
        return f"{self.summary}. {self.advice}" if self.advice else self.summary

    def error(self, message: str) -> InputError:
        """Make an error, of the right class, for a file of this kind that was given in the wrong place."""
        return InputError(message) if self.supported else UnsupportedModelError(message)


def _unsupported(description: str, advice: str = "") -> FileKind:
    return FileKind(description, advice.removesuffix("."), supported=False)


def _transformer(description: str) -> FileKind:
    """Such a file gets block plans if diffusers knows it, and never whole ones."""
    return FileKind(description, supported=False, may_be_a_transformer=True)


LORA = FileKind("a LoRA", "Give it with --lora, beside a model", "LoRA")
TINY_VAE = FileKind("a tiny autoencoder (TAESD)", "Give it with --vae", "VAE")
WHOLE_MODEL = FileKind("a whole model", "Give it as MODEL")
TRANSFORMER = FileKind(
    "a transformer that is neither FLUX nor SD3, or that lacks its first layers", may_be_a_transformer=True
)
UNET = FileKind("a UNet alone, with no text encoder or VAE")
_UNKNOWN = FileKind("not a part of any Stable Diffusion model", may_be_a_transformer=True)

_TRANSFORMER_NAMES = r"(double|joint|single_transformer)_blocks\.|pos_embed\.proj\."
_KINDS_BY_TENSOR_NAME = {
    r"\nlora_controlnet\n": _unsupported("a Control-LoRA"),
    r"\nip_adapter\.\d+\.to_q_lora\.": _unsupported("a FaceID IP-Adapter"),
    r"lora[12]?[._](linear_layer\.)?(down|up|A|B)\b|hada_w1|lokr_w1|oft_blocks|\.diff\n|\.a1\.weight\n": LORA,
    r"distilled_guidance_layer\.": _transformer("Chroma"),
    r"controlnet_(single_)?blocks\.|pos_embed_input\.": _unsupported("a ControlNet for FLUX or SD3"),
    r"\.quant_state\.bitsandbytes|\.absmax\n": _unsupported("quantized as NF4 by bitsandbytes", UNQUANTIZED_ADVICE),
    r"\.qweight\n": _unsupported("quantized in 4 bits, as by Nunchaku or AWQ", UNQUANTIZED_ADVICE),
    r"txt_in\.individual_token_refiner\.": _transformer("a Hunyuan video or image model"),
    r"head\.modulation\n": _transformer("a Wan video model"),
    r"patchify_proj\.": _transformer("an LTX video model"),
    r"transformer_blocks\.0\.img_mod\.1\.": _transformer("a Qwen-Image model"),
    r"cap_embedder\.1\.": _transformer("a Lumina or Z-Image model"),
    r"caption_projection\.0\.linear\.": _transformer("a HiDream model"),
    _TRANSFORMER_NAMES: TRANSFORMER,
    r"\n(encoder\.block|model\.layers|text_model\.encoder|embeddings\.token_embedding|token_embedding)\.": FileKind(
        "a text encoder", "Give it with --text-encoder", "text encoder"
    ),
    r"\nlllite_unet_": _unsupported("a ControlLLLite"),
    r"\n(adapter\.)?body\.\d+\.(block1|in_conv|resnets)\.": _unsupported("a T2I-Adapter"),
    r"(?i:\.rdb1\.)|\n(conv_first|body\.0)\.weight\n": _unsupported("an upscaler, such as ESRGAN or SwinIR"),
    r"\n(image_proj|ip_adapter)\.": FileKind(
        "an IP-Adapter", "Give it with --ip-adapter, beside a model", "IP-Adapter"
    ),
    r"\n(taesd_decoder\.|decoder\.layers\.0\.|3\.conv\.4\.weight\n)": TINY_VAE,
    r"input_hint_block\.|controlnet_cond_embedding\.": FileKind(
        "a ControlNet", "Give it with --controlnet, beside a model", "ControlNet"
    ),
    r"\nmodel\.diffusion_model\.input_blocks\.": WHOLE_MODEL,
    r"\.motion_modules\.": _unsupported("an AnimateDiff motion module"),
    r"\n(diffusion_model\.)?(input_blocks|down_blocks)\.": UNET,
    r"\n(first_stage_model\.)?decoder\.(conv_in|conv1)\.": FileKind(
        "a VAE", "Give it with --vae, beside a model", "VAE"
    ),
    r"\n(emb_params|string_to_param|clip_[lg]\n|<.*>\n)": FileKind(
        "a textual inversion", "Give it with --embedding, beside a model", "textual inversion"
    ),
    r"\nvision_model\.": FileKind("an image encoder", "Give its folder with --image-encoder", "image encoder"),
}
"""The first pattern that matches any tensor's name decides, so the more particular ones come first.

Each name has a line break before it and after it. A search finds those many times faster than it finds ``^``.
"""


def is_transformer(names: Iterable[str]) -> bool:
    return re.search(_TRANSFORMER_NAMES, "\n".join(names)) is not None


def identify_tensors(names: Iterable[str]) -> FileKind:
    lines = "\n".join(["", *names, ""])
    for pattern, kind in _KINDS_BY_TENSOR_NAME.items():
        if re.search(pattern, lines):
            return kind
    return _UNKNOWN
