"""Convert the names of a transformer's weights to those of its publisher's code, which UIs and many LoRAs use."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from engine_builder.models.families.lora_target import LoraTarget, denoiser_spellings
from engine_builder.models.networks.network import Network
from engine_builder.weights.weight import Weight, Weights


class TransformerKeyNames(NamedTuple):
    """The original names of one architecture's layers.

    A table maps an original layer to the layers of diffusers that it holds, in order and separated by spaces.
    """

    top: Mapping[str, str]
    """The table for the layers that are in no block."""
    blocks: Mapping[str, tuple[str, Mapping[str, str]]]
    """The original name and the table of each list of blocks, by diffusers' name for the list."""

    def original(self, layer: str) -> str:
        """Return the name of the original layer that holds this layer of diffusers."""
        prefix = ""
        table = self.top
        match = re.fullmatch(r"(\w+)\.(\d+)\.(.+)", layer)
        if match and match[1] in self.blocks:
            original_list, table = self.blocks[match[1]]
            prefix = f"{original_list}.{match[2]}."
            layer = match[3]
        for original_layer, diffusers_layers in table.items():
            if layer in diffusers_layers.split():
                return prefix + original_layer
        return prefix + layer

    def find(self, tensors: Mapping[str, Weight], name: str) -> Weight | None:
        """Return the tensor that holds this weight, perhaps joined with others, or None if it is absent."""
        layer, _, parameter = name.rpartition(".")
        original_layer = self.original(layer)
        spellings = [name, f"{original_layer}.{parameter}"]
        if parameter == "weight":  # The original code calls a norm's weight its scale.
            spellings.append(f"{original_layer}.scale")
        if parameter == layer:  # SD3's ``pos_embed.pos_embed`` is a bare ``pos_embed`` there.
            spellings.append(original_layer)
        for spelling in spellings:
            if spelling in tensors:
                return tensors[spelling]
        return None

    def layers(self, network: Network) -> dict[tuple[str, str], LoraTarget]:
        """Group the network's weights by the original layer and the parameter, such as ``bias``, that holds them."""
        shapes = network.weights()
        groups = defaultdict(list)
        for name in shapes:
            layer, _, parameter = name.rpartition(".")
            groups[self.original(layer), parameter].append(name)
        width = shapes["proj_out.weight"][1]
        targets = {}
        for key, names in groups.items():
            # Where a modulation gives only a shift and a scale, diffusers has them in the other order.
            is_modulation = "norm" in names[0] and ".linear." in names[0]
            halves_swapped = is_modulation and shapes[names[0]][0] == 2 * width
            targets[key] = LoraTarget("transformer", tuple(names), halves_swapped)
        return targets

    def weights(self, tensors: Weights, network: Network) -> Weights:
        """Return views of the network's weights under diffusers' names. A weight that is absent is left out."""
        shapes = network.weights()
        weights = {}
        for _, names, halves_swapped in self.layers(network).values():
            joined_rows = sum(shapes[name][0] for name in names)
            first_row = 0
            for name in names:
                rows = shapes[name][0]
                if name in tensors:
                    weights[name] = tensors[name]
                elif original := self.find(tensors, name):
                    is_joined = len(names) > 1 and original.stored.shape[:1] == (joined_rows,)
                    weights[name] = (
                        original.rows(first_row, rows)
                        if is_joined
                        else replace(original, halves_swapped=halves_swapped)
                    )
                first_row += rows
        return weights

    def lora_targets(self, network: Network) -> dict[str, LoraTarget]:
        """Map every name that a LoRA may have for a layer to the weights that it changes."""
        spellings = {}
        for (original_layer, parameter), target in self.layers(network).items():
            if parameter != "weight":
                continue
            spellings[original_layer] = target
            for name in target.names:
                spellings[name.removesuffix(".weight")] = LoraTarget(target.part, (name,))
            if target.names[0].endswith("to_out.weight"):  # A LoRA's names are read as if every to_out were a list.
                spellings[target.names[0].replace("weight", "0")] = target
            if len(target.names) == 4:  # The layer joins Q, K, V and an MLP, and a LoRA may change just the three.
                spellings[f"{original_layer}_qkv"] = LoraTarget(target.part, target.names[:3])
        return {name: target for layer, target in spellings.items() for name in denoiser_spellings(layer)}
