"""Write diffusers folders with random weights, so that a model can be built and run with no download."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from engine_builder.models.checkpoints.folder import subfolders, weight_file_names
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.clip import CLIP_TOKENS


def write_random_model(checkpoint: Checkpoint, folder: Path, seed: int) -> Path:
    """Write a model of the checkpoint's architecture, and return its folder.

    The files are not written atomically, so the folder should be a temporary one. No two tensors are equal, so one
    that is bound to the wrong layer changes the result.
    """
    family = checkpoint.family
    for name, config in family.detector().folder_configs(checkpoint).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(config))
    for part, tokenizer in family.TOKENIZERS.items():
        if part in checkpoint.networks:
            _write_tokenizer(folder / tokenizer)
    subfolder_of = subfolders(checkpoint.networks)
    for subfolder in dict.fromkeys(subfolder_of.values()):
        networks = [network for part, network in checkpoint.networks.items() if subfolder_of[part] == subfolder]
        state_dict = {}
        for network in networks:
            for name, shape in network.weights().items():
                state_dict[name] = _random_weight(name, shape, seed)
        save_file(state_dict, folder / subfolder / weight_file_names(networks[0])[0], {"format": "pt"})
    return folder


def _write_tokenizer(folder: Path) -> None:
    """Write a CLIP tokenizer that has no merges, and so makes one token of each printable ASCII character."""
    characters = [chr(code) for code in range(33, 127)]
    word_endings = [f"{character}</w>" for character in characters]
    tokens = [*characters, *word_endings, "<|startoftext|>", "<|endoftext|>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    config = {"tokenizer_class": "CLIPTokenizer", "model_max_length": CLIP_TOKENS}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _random_weight(name: str, shape: tuple[int, ...], seed: int) -> Any:
    """Return an fp16 array that depends on the weight's name, scaled so that activations stay in range."""
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if len(shape) > 1:
        fan_in = math.prod(shape[1:])
        values *= 0.8 / math.sqrt(fan_in)
    else:
        values /= 10
        if name.endswith("weight"):  # It is the scale of a norm, which belongs near 1.
            values += 1
    return values.astype(np.float16)
