"""Find the tokenizers that ComfyUI ships, which have the same vocabularies as the models' own."""

import os
from pathlib import Path
from typing import Any

from engine_builder.models.checkpoints.folder import has_tokenizer
from engine_builder.models.networks.clip import CLIP_TOKENS, Clip
from engine_builder.models.networks.language import T5, Qwen3
from engine_builder.models.networks.network import Network

COMFY_PACKAGE = "comfy"
"""The folder of ComfyUI's code, which holds the tokenizers."""
_FOLDERS: dict[type[Network], str] = {
    Clip: "sd1_tokenizer",
    T5: "text_encoders/t5_tokenizer",
    Qwen3: "text_encoders/qwen25_tokenizer",
}
_QWEN3_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\\n<think>\\n\\n</think>\\n\\n' }}"
)
"""This is what Qwen3's own template writes with thinking turned off, which is how FLUX.2 calls it."""
_SETTINGS: dict[type[Network], dict[str, Any]] = {
    Clip: {"model_max_length": CLIP_TOKENS},
    Qwen3: {"chat_template": _QWEN3_CHAT_TEMPLATE},
}


def comfy_tokenizer_folders(root: Path) -> dict[type[Network], Path]:
    """Return the tokenizer for each kind of text encoder, if ``root`` is ComfyUI's folder or its ``comfy``."""
    package = root if root.name == COMFY_PACKAGE and not os.path.isdir(root / COMFY_PACKAGE) else root / COMFY_PACKAGE
    return {kind: package / folder for kind, folder in _FOLDERS.items() if has_tokenizer(package / folder)}


def comfy_tokenizer_settings(root: Path, kind: type[Network]) -> dict[str, Any]:
    """Return the settings that make ComfyUI's tokenizer act as the model's own, if ``root`` is ComfyUI's folder.

    ComfyUI cuts and wraps prompts itself, so its files give CLIP no limit, and have an older Qwen's chat template.
    """
    return _SETTINGS.get(kind, {}) if kind in comfy_tokenizer_folders(root) else {}
