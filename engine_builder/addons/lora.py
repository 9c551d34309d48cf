"""Attach LoRAs to the weights that they change. Nothing is merged until a weight is read."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_builder.addons.lora_names import UNSUPPORTED, flatten, split_role
from engine_builder.core.errors import InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import FileState, Remember, read_json, sha256_of
from engine_builder.families.family import Checkpoint, Lora
from engine_builder.families.registry import FAMILIES
from engine_builder.families.signs import kind_of
from engine_builder.networks.network import Shape
from engine_builder.weights.named import FLOAT_BYTES, Delta, Index, Weight, read_index


def with_loras(checkpoint: Checkpoint, loras: Sequence[Lora], remember: Remember, report: Reporter) -> Checkpoint:
    weights = {part: dict(tensors) for part, tensors in checkpoint.weights.items()}
    table = checkpoint.family.lora_layers(checkpoint.networks)
    shapes = {part: network.weights() for part, network in checkpoint.networks.items()}
    for lora in loras:
        path = lora_file(lora)
        index = read_index(path, remember)
        layers, unmatched = _layers(index, lora.path)
        matched = {layer: place for layer in layers if (place := table.get(flatten(layer)))}
        joined = {layer: [shapes[place.part][name] for name in place.names] for layer, place in matched.items()}
        if not matched or not all(_fits(layers[layer], joined[layer]) for layer in matched):
            raise InputError(
                f"{lora.path} {_misfit(layers, matched)}, and {checkpoint.name} is {checkpoint.family.title}."
            )
        if unmatched := unmatched + [layer for layer in layers if layer not in matched]:
            report.warn(
                f"{lora.path}: {len(unmatched)} of its entries match no layer and are not applied, "
                f"such as {unmatched[0]}."
            )
        config = _peft_config(path, index)
        for layer, (part, names, rolled) in matched.items():
            if part in weights and lora.strength:
                pair = layers[layer]
                scale = lora.strength * _scale(pair, config, part, names[0], lora.path)
                start = 0
                for name, (rows, *_) in zip(names, joined[layer], strict=True):
                    up = replace(pair["up"].rows(start, rows), rolled=rolled)
                    weight = weights[part][name]
                    delta = Delta(pair["down"], up, pair.get("alpha"), scale)
                    weights[part][name] = replace(weight, deltas=(*weight.deltas, delta))
                    start += rows
    return replace(checkpoint, weights=weights)


def lora_file(lora: Lora) -> Path:
    path = Path(lora.path).expanduser()
    names = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors")
    return next((path / name for name in names if os.path.isfile(path / name)), path)


def _layers(index: Index, name: str) -> tuple[dict[str, dict[str, Weight]], list[str]]:
    """Each layer's tensors by role, and the names of any other tensors."""
    layers: dict[str, dict[str, Weight]] = defaultdict(dict)
    others = []
    for key, weight in index.weights.items():
        if role := split_role(key):
            layers[role[0]][role[1]] = weight
        elif "diffusion_model" not in key and (
            kind := next((kind for sign, kind in UNSUPPORTED.items() if sign in key), None)
        ):
            raise InputError(f"{name} is a {kind} adapter, which is not supported. Plain LoRA and LoCon are.")
        else:
            others.append(key)
    if not layers:
        raise InputError(f"{name} was given with --lora, but it is {kind_of(index.weights)}.")
    for layer, pair in layers.items():
        if not {"down", "up"} <= pair.keys():
            raise InputError(f"{name} is incomplete: {layer} lacks its down or up matrix.")
    return layers, others


def _fits(pair: Mapping[str, Weight], joined: Sequence[Shape]) -> bool:
    shape = (sum(each[0] for each in joined), *joined[0][1:])
    down = pair["down"].stored
    up = pair["up"].stored
    if min(len(down.shape), len(up.shape)) < 2 or not {down.dtype, up.dtype} <= FLOAT_BYTES.keys():
        return False
    return (up.shape[0], math.prod(down.shape[1:])) == (shape[0], math.prod(shape[1:])) and math.prod(
        up.shape[1:]
    ) == down.shape[0] > 0


def _misfit(layers: Mapping[str, Mapping[str, Weight]], matched: Mapping[str, object]) -> str:
    widths = {flatten(layer): math.prod(pair["down"].stored.shape[1:]) for layer, pair in layers.items()}
    for family in FAMILIES.values():
        if family.claims_lora(widths):
            return f"is a LoRA for {family.title} at its published size"
    return (
        "is a LoRA for another architecture"
        if matched
        else f"is a LoRA whose keys, such as {next(iter(layers))}, match no layer"
    )


def _peft_config(path: Path, index: Index) -> dict[str, Any]:
    """PEFT keeps alpha in a config, which is in the file's metadata or beside it."""
    beside = path.with_name("adapter_config.json")
    if path.stem == "adapter_model" and os.path.isfile(beside):
        return read_json(beside)
    try:
        return dict(json.loads(index.metadata.get("lora_adapter_metadata", "{}")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} has damaged LoRA metadata: {error}.") from error


def _scale(pair: Mapping[str, Weight], config: Mapping[str, Any], part: str, name: str, path: str) -> float:
    """alpha over rank. An alpha that is a tensor is multiplied in when the tensors are read."""
    rank = pair["down"].stored.shape[0]
    layer = name.removesuffix(".weight")
    if "alpha" in pair:
        return 1 / rank

    def setting(key: str) -> Any:
        return config.get(f"{part}.{key}", config.get(key))

    try:
        special = [
            value
            for pattern, value in (setting("alpha_pattern") or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", layer)
        ]
        alpha = special[0] if special else setting("lora_alpha")
        return 1.0 if alpha is None else float(alpha) / (math.sqrt(rank) if setting("use_rslora") else rank)
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"{path} has an unreadable alpha in its config: {error}.") from error


def lora_digest(lora: Lora, remember: Remember) -> str:
    path = lora_file(lora)
    return remember("sha256", [FileState.of(path)], str, lambda: sha256_of(path))
