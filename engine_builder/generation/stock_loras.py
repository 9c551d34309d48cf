"""Merge LoRAs into a stock pipeline's modules, with the reader that serves every model.

A changed weight is always computed afresh from the stored one. Taking a LoRA off thus gives back the same bits, and
the blocks need no other plan.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from engine_builder.core.events import Reporter
from engine_builder.core.files import Memo
from engine_builder.generation.module_weights import ModuleWeights
from engine_builder.models.addons.lora import LoraHost, read_lora, with_changes
from engine_builder.models.addons.lora_names import LayerSize, normalize_layer_name
from engine_builder.models.families.identity import Lora
from engine_builder.models.families.lora_target import LoraTarget, denoiser_spellings
from engine_builder.pipelines.blocks.finding import is_denoiser_name
from engine_builder.weights.weight import Weights


class PipelineLoras:
    def __init__(self, pipe: Any, stored: Mapping[str, Weights], name: str) -> None:
        """``stored`` has the tensors in each component's files."""
        self._modules = {
            part: ModuleWeights(module, stored.get(part, {}))
            for part, module in pipe.components.items()
            if isinstance(module, torch.nn.Module) and (is_denoiser_name(part) or part.startswith("text_encoder"))
        }
        shapes = {part: module.shapes for part, module in self._modules.items()}
        self._host = LoraHost(
            description=f"{name} is a {type(pipe).__name__}",
            shapes=shapes,
            denoisers=list(filter(is_denoiser_name, shapes)),
            targets={name: target for part in reversed(shapes) for name, target in _targets(part, shapes[part])},
            find_targets=lambda sizes: _convert_names(type(pipe), sizes),
        )

    def use(self, loras: Sequence[Lora], memo: Memo, report: Reporter) -> None:
        """Make these the only LoRAs. A file that is refused changes nothing."""
        changes = [change for lora in loras for change in read_lora(lora, self._host, memo)]
        weights: dict[str, Weights] = {part: {} for part in self._modules}
        for part, names, _ in (change.target for change in changes):
            weights[part] |= {name: self._modules[part].original(name) for name in names}
        for part, changed in with_changes(weights, changes).items():
            self._modules[part].change_only(changed, report)


def _targets(part: str, shapes: Mapping[str, Any]) -> Iterator[tuple[str, LoraTarget]]:
    """Yield each way in which trainers spell the component's own names for its layers."""
    number = part.removeprefix("text_encoder").lstrip("_")
    for name in shapes:
        layer = name.removesuffix(".weight")
        if layer == name:
            continue
        if is_denoiser_name(part):
            spellings = denoiser_spellings(normalize_layer_name(layer))
            spellings.append(f"{part}_{spellings[-1]}")
        else:
            prefixes = [part, f"lora_te{number or 1}", *(["lora_te"] if not number else [])]
            inner = re.sub(r"^(model\.)?(language_model\.)?", "", layer)
            forms = (layer, f"text_model.{layer}", inner, f"model.{inner}")
            spellings = [normalize_layer_name(f"{prefix}.{form}") for prefix in prefixes for form in forms]
        yield from ((spelling, LoraTarget(part, (name,))) for spelling in spellings)


def _convert_names(pipeline_class: Any, sizes: Mapping[str, LayerSize]) -> dict[str, LoraTarget]:
    """Find the weights that layers of the publisher's own code stand for, by their names in the LoRA.

    diffusers knows those names, but converts only plain LoRAs. So it is given a plain one of rank 1, in which each
    layer and each row holds its own number.
    """
    layers = [layer for layer, size in sizes.items() if size.columns and size.columns > 1]
    namings = (
        lambda layer: layer,
        lambda layer: f"diffusion_model.{layer}",
        lambda layer: "lora_unet_" + re.sub(r"^(lycoris_|lora_unet_|diffusion_model\.)", "", layer).replace(".", "_"),
    )
    best: dict[str, LoraTarget] = {}
    for naming in namings:
        for down, up, extras in (("lora_A", "lora_B", ()), ("lora_down", "lora_up", ("alpha",))):
            probe = {}
            for number, layer in enumerate(layers):
                rows, columns = sizes[layer]
                probe[f"{naming(layer)}.{down}.weight"] = torch.tensor(float(number)).expand(1, columns or 1)
                probe[f"{naming(layer)}.{up}.weight"] = torch.arange(float(rows))[:, None]
                probe |= {f"{naming(layer)}.{extra}": torch.tensor(1.0) for extra in extras}
            try:
                found = _read_probe(pipeline_class.lora_state_dict(probe), layers, sizes)
            except Exception:  # Each converter refuses a naming in its own way, and a pipeline may have none.
                continue
            best = max(best, found, key=len)
            if len(best) == len(layers):
                return best
    return best


def _read_probe(converted: Any, layers: Sequence[str], sizes: Mapping[str, LayerSize]) -> dict[str, LoraTarget]:
    tensors = converted[0] if isinstance(converted, tuple) else converted
    pieces = defaultdict(list)
    for key, down in tensors.items():
        if match := re.fullmatch(r"(\w+)\.(.+)\.lora_A\.weight", key):
            rows = tensors[key.replace(".lora_A.", ".lora_B.")][:, 0].tolist()
            pieces[layers[int(down[0, 0])]].append((rows, match[1], f"{match[2]}.weight"))
    targets = {}
    for layer, found in pieces.items():
        found.sort()
        rows, in_order = [row for piece in found for row in piece[0]], list(range(sizes[layer].rows))
        half = len(in_order) // 2
        is_swapped = len(found) == 1 and rows == in_order[half:] + in_order[:half] != in_order
        if rows == in_order or is_swapped:
            targets[layer] = LoraTarget(found[0][1], tuple(name for *_, name in found), is_swapped)
    return targets
