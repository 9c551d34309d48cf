"""Attach LoRAs to the weights that they change. Nothing is merged until a weight is read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo
from engine_builder.models.addons.embeddings import BUNDLED_PREFIX, with_bundled_embeddings
from engine_builder.models.addons.lora_files import lora_files, peft_alpha_over_rank, peft_config
from engine_builder.models.addons.lora_names import (
    BIAS_ROLES,
    INVALID_SIZE,
    LayerSize,
    layer_size,
    normalize_layer_name,
    split_role,
)
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.families.identity import Lora
from engine_builder.models.families.lora_target import LoraTarget
from engine_builder.models.families.registry import family_with_widths
from engine_builder.models.networks.shapes import Shape
from engine_builder.weights.files import TensorIndex, read_index
from engine_builder.weights.weight import FLOAT_BYTES, Delta, Edit, Weight, Weights

LayerTensors = dict[str, Weight]
"""A LoRA's tensors for one layer, by their role, such as "down", "up" and "alpha"."""
_PEFT_PREFIX = "base_model_model_"
_MAX_EDITS_WITH_NEIGHBOURS = 4
"""How many edits of one weight may read its neighbours. Each one multiplies the work of those before it."""
_UNET_LAYER = re.compile(r"(down|up|input|output)_blocks_\d|(mid|middle)_block_")
_DENOISER_LAYER = re.compile(rf"{_UNET_LAYER.pattern}|(?<![a-z])blocks_\d")
"""No text encoder has a layer with such a name."""
_LATENT_CHANNELS = (4, 64)


class LoraHost(NamedTuple):
    """What the reader needs to know of a model."""

    description: str
    """This says what the model is, as in "x is SDXL"."""
    shapes: Mapping[str, Mapping[str, Shape]]
    """The shape of each weight, by part."""
    denoisers: Sequence[str]
    targets: Mapping[str, LoraTarget]
    """The layers, under every name that a LoRA may have for them."""
    find_targets: Callable[[Mapping[str, LayerSize]], Mapping[str, LoraTarget]] = lambda sizes: {}
    """A slower way to look up the layers whose names ``targets`` lacks."""


class Change(NamedTuple):
    """What a LoRA does to the weights or to the biases of one layer."""

    target: LoraTarget
    tensors: LayerTensors
    strength: float
    alpha_over_rank: float | None


def with_loras(checkpoint: Checkpoint, loras: Sequence[Lora], memo: Memo) -> Checkpoint:
    """Check that each LoRA fits the model, and attach its changes to the weights that the checkpoint has."""
    family = checkpoint.family
    # A LoRA's entries for a part that the model runs without, such as T5, have nothing to change.
    targets = family.assembler().lora_targets({**family.networks, **checkpoint.networks})
    shapes = {part: network.weights() for part, network in checkpoint.networks.items()}
    host = LoraHost(f"{checkpoint.name} is {family.title}", shapes, [family.DENOISER], targets)
    changes = [change for lora in loras for change in read_lora(lora, host, memo)]
    for path in (path for lora in loras for path in lora_files(Path(lora.path).expanduser())):
        checkpoint = with_bundled_embeddings(checkpoint, read_index(path, memo).weights, path)
    return replace(checkpoint, weights=with_changes(checkpoint.weights, changes))


def read_lora(lora: Lora, host: LoraHost, memo: Memo) -> Iterator[Change]:
    """Yield all that the LoRA changes. It is refused if any of it has no place in the model."""
    for path in lora_files(Path(lora.path).expanduser()):
        index = read_index(path, memo)
        layers, other_keys = group_lora_tensors(index, path)
        matches = _match_layers(lora, layers, host, path.parent.name)
        if other_keys:
            raise _partial_fit_error(lora, other_keys, host)
        config = peft_config(path, index)
        for layer, target in matches.items():
            strength = lora.strength if target.part in host.denoisers else lora.text_strength
            tensors = layers[layer]
            alpha_over_rank = None
            if "down" in tensors and "alpha" not in tensors:
                module_name = target.names[0].removesuffix(".weight")
                rank = tensors["down"].stored.shape[0]
                alpha_over_rank = peft_alpha_over_rank(config, target.part, module_name, rank, path)
            for changed_target, change in _weight_and_bias_changes(tensors, target) if strength else ():
                yield Change(changed_target, change, strength, alpha_over_rank)


def with_changes(weights: Mapping[str, Weights], changes: Iterable[Change]) -> dict[str, Weights]:
    """Return the weights of each part with the changes attached. A part whose weights are not given is skipped."""
    changed = {part: dict(part_weights) for part, part_weights in weights.items()}
    for change in changes:
        if (part := change.target.part) in changed:
            changed[part].update(_attach(changed[part], *change))
    return changed


def group_lora_tensors(index: TensorIndex, path: Path) -> tuple[dict[str, LayerTensors], list[str]]:
    """Group a LoRA file's tensors by layer, and check that each group is complete. Also return any other keys."""
    layers: dict[str, LayerTensors] = defaultdict(dict)
    other_keys = []
    for key, weight in index.weights.items():
        layer_and_role = split_role(key)
        if layer_and_role:
            layer, role = layer_and_role
            layers[layer][role] = weight
        elif not key.startswith(BUNDLED_PREFIX):
            other_keys.append(key)
    if all(tensors.keys() == {"alpha"} for tensors in layers.values()):
        raise InputError(f"{path} was given with --lora, but it is {identify_tensors(index.weights)}.")
    for layer, tensors in layers.items():
        try:
            _size_of_layer(tensors)
        except KeyError as error:
            raise InputError(f"{path} is incomplete: {layer} lacks its {error.args[0]} matrix.") from None
    return layers, other_keys


def lora_family(layers: Mapping[str, LayerTensors]) -> Family | None:
    """Return the family that a LoRA was trained for, going by the names and input widths of its layers."""
    widths = {}
    for layer, tensors in layers.items():
        columns = _size_of_layer(tensors).columns
        if columns:
            widths[normalize_layer_name(layer)] = columns
    return family_with_widths(widths)


def _match_layers(
    lora: Lora, layers: Mapping[str, LayerTensors], host: LoraHost, folder_name: str
) -> dict[str, LoraTarget]:
    """Find the weights that each of a LoRA's layers changes, leaving out those that no image depends on."""
    sizes = {layer: _size_of_layer(tensors) for layer, tensors in layers.items()}
    for layer, size in sizes.items():
        if size == INVALID_SIZE:
            raise InputError(f"{lora.path} is malformed: its tensors for {layer} do not fit each other.")
    parts = [folder_name, *host.shapes]
    candidates = {layer: _candidate_targets(normalize_layer_name(layer), host.targets, parts) for layer in layers}
    if not all(candidates.values()):
        # The publisher's name for one layer may be the model's name for another, so all are looked up together.
        for layer, target in host.find_targets(sizes).items():
            if target.names[0] in host.shapes.get(target.part, ()):
                candidates[layer] = [target]
    matches, unmatched = {}, []
    for layer, targets in candidates.items():
        present = [target for target in targets if target.part in host.shapes]
        if fitting := [target for target in present if _fits(layers[layer], target, host.shapes[target.part])]:
            matches[layer] = fitting[0]
        elif present:
            raise _wrong_size_error(lora, layers, host, layer, present[0])
        elif not targets and not _is_never_run(normalize_layer_name(layer), host):
            unmatched.append(layer)
    # Many families have the same CLIP, so a LoRA's layers for that may match whatever it was trained for.
    changes_a_denoiser = any(_DENOISER_LAYER.search(normalize_layer_name(layer)) for layer in unmatched)
    if not matches or (changes_a_denoiser and all(target.part not in host.denoisers for target in matches.values())):
        raise _wrong_model_error(lora, layers, host, f"whose keys, such as {min(layers)}, match no layer")
    if unmatched:
        raise _partial_fit_error(lora, unmatched, host)
    return matches


def _is_never_run(layer: str, host: LoraHost) -> bool:
    """Say whether this is a text encoder's layer that comes after the last one whose result the model reads."""
    first_layer = re.sub(r"_layers_\d+_", "_layers_0_", layer)
    target = host.targets.get(first_layer)
    return layer.endswith("text_projection") or (target is not None and target.part not in host.denoisers)


def _partial_fit_error(lora: Lora, keys: Sequence[str], host: LoraHost) -> InputError:
    return InputError(
        f"{lora.path} fits only in part: {len(keys)} of its entries match no layer, such as {keys[0]}, "
        f"and {host.description}.",
        "Use it with the model that it was trained for.",
    )


def _wrong_size_error(
    lora: Lora, layers: Mapping[str, LayerTensors], host: LoraHost, layer: str, target: LoraTarget
) -> InputError:
    rows, columns = _size_of_layer(layers[layer])
    shape = host.shapes[target.part].get(target.names[0], ())
    if _is_input_layer(target) and rows == shape[0] and columns and columns > math.prod(shape[1:]):
        return InputError(
            f"{lora.path} widens the model's input from {shape[1]} to {columns // math.prod(shape[2:])} channels, "
            "as the Canny and Depth LoRAs of FLUX do.",
            "Name the whole Canny or Depth model instead, as a diffusers folder or a Hub id.",
        )
    return _wrong_model_error(lora, layers, host, f"for another architecture, as the size of {layer} shows")


def _wrong_model_error(lora: Lora, layers: Mapping[str, LayerTensors], host: LoraHost, reason: str) -> InputError:
    """Return the error for a LoRA that does not fit the model. It names the LoRA's own family if that is known."""
    family = lora_family(layers)
    names = [normalize_layer_name(layer) for layer in layers]
    is_for_a_unet = any(_UNET_LAYER.search(name) for name in names)
    is_for_a_transformer = not is_for_a_unet and any(_DENOISER_LAYER.search(name) for name in names)
    has_unet = "unet" in host.denoisers
    if family:
        reason = f"for {family.title} at its published size"
    elif is_for_a_unet and not has_unet:
        reason = "for a UNet, such as SD 1's or SDXL's"
    elif is_for_a_transformer and has_unet:
        reason = "for a transformer, such as FLUX's or SD 3.5's"
    return InputError(f"{lora.path} is a LoRA {reason}, and {host.description}.")


def _size_of_layer(tensors: LayerTensors) -> LayerSize:
    """Return the size of the layer that these tensors are for. Raise ``KeyError`` if one of them is missing."""
    try:
        if tensors.keys() == {"diff_b"}:
            return LayerSize(tensors["diff_b"].stored.shape[0], None)
        return layer_size({role: weight.stored.shape for role, weight in tensors.items()})
    except IndexError:  # A tensor has too few axes.
        return INVALID_SIZE


def _candidate_targets(layer: str, targets: Mapping[str, LoraTarget], parts: Sequence[str]) -> list[LoraTarget]:
    """List the targets that a layer's name may mean, the likeliest first.

    PEFT's keys do not say which part was trained, so each of ``parts`` is tried. The name of the LoRA's folder comes
    first among them, as it may be the part's. Otherwise the shapes decide.
    """
    spellings = []
    if layer.startswith(_PEFT_PREFIX):
        spellings = [f"{part}_{layer.removeprefix(_PEFT_PREFIX)}" for part in parts]
    spellings.append(layer)
    return [targets[spelling] for spelling in spellings if spelling in targets]


def _fits(tensors: LayerTensors, target: LoraTarget, shapes: Mapping[str, Shape]) -> bool:
    """Say whether the tensors are floats of the target's size, and the network has every weight that they change."""
    rows, columns = _size_of_layer(tensors)
    if any(name not in shapes for name in target.names):
        return False
    first_shape = shapes[target.names[0]]
    if rows != sum(shapes[name][0] for name in target.names):
        return False
    has_same_columns = columns is None or columns == math.prod(first_shape[1:])
    if not has_same_columns and not _latent_channels(columns, target, first_shape):
        return False
    for changed_target, _ in _weight_and_bias_changes(tensors, target):
        if any(name not in shapes for name in changed_target.names):
            return False
    return all(weight.stored.dtype in FLOAT_BYTES for role, weight in tensors.items() if role != "alpha")


def _is_input_layer(target: LoraTarget) -> bool:
    return target.names[0] in ("conv_in.weight", "x_embedder.weight")


def _latent_channels(columns: int | None, target: LoraTarget, shape: Shape) -> int | None:
    """Return the channels that the LoRA is for, if it is an ordinary model's and this input layer has more.

    A model that inpaints or takes a control image reads those after its latents. Such a LoRA leaves them alone.
    """
    if not _is_input_layer(target) or columns is None:
        return None
    channels, rest = divmod(columns, math.prod(shape[2:]))
    return channels if not rest and channels in _LATENT_CHANNELS and channels < shape[1] else None


def _weight_and_bias_changes(tensors: LayerTensors, target: LoraTarget) -> Iterator[tuple[LoraTarget, LayerTensors]]:
    """Yield the layer's weights and then its biases, each with the tensors that change them, if there are any."""
    if tensors.keys() != {"diff_b"}:
        yield target, {role: weight for role, weight in tensors.items() if role not in BIAS_ROLES}
    bias_names = tuple(name.removesuffix("weight") + "bias" for name in target.names)
    bias_target = target._replace(names=bias_names)
    if "diff_b" in tensors:
        yield bias_target, {"diff": tensors["diff_b"]}
    if "up_bias" in tensors:
        yield bias_target, {role: tensors[role] for role in ("up_bias", "down", "alpha") if role in tensors}


def _attach(
    weights: Weights, target: LoraTarget, tensors: LayerTensors, strength: float, alpha_over_rank: float | None
) -> Weights:
    """Return the target's weights, each with its share of this change added to its deltas.

    A target has several weights where the trainer joined them into one layer, as with q, k and v.
    """
    joined = [weights[name] for name in target.names]
    row_counts = [weight.stored.shape[0] for weight in joined]
    channels = None
    if "up_bias" not in tensors:
        channels = _latent_channels(_size_of_layer(tensors).columns, target, joined[0].stored.shape)
    is_plain_lora = tensors.keys() - {"alpha"} == {"down", "up"} and not channels
    roles = tuple(sorted(tensors))
    needs_neighbours = len(joined) > 1 and _mixes_rows(tensors, sum(row_counts))
    if needs_neighbours:
        _check_neighbour_limit(joined[0], source=tensors[roles[0]].source)

    changed = {}
    for position, (name, weight) in enumerate(zip(target.names, joined, strict=True)):
        rows_before = sum(row_counts[:position])
        rows_after = sum(row_counts[position + 1 :])
        delta: Delta | Edit
        if is_plain_lora:
            up = replace(tensors["up"].rows(rows_before, row_counts[position]), halves_swapped=target.halves_swapped)
            rank = tensors["down"].stored.shape[0]
            scale = 1 / rank if alpha_over_rank is None else alpha_over_rank
            delta = Delta(tensors["down"], up, tensors.get("alpha"), strength * scale)
        else:
            delta = Edit(
                roles=roles,
                tensors=tuple(tensors[role] for role in roles),
                strength=strength,
                alpha_over_rank=alpha_over_rank,
                rows_around=(rows_before, rows_after),
                neighbours=(*joined[:position], *joined[position + 1 :]) if needs_neighbours else (),
                channels=channels,
                halves_swapped=target.halves_swapped,
            )
        changed[name] = replace(weight, deltas=(*weight.deltas, delta))
    return changed


def _mixes_rows(tensors: LayerTensors, rows: int) -> bool:
    """Say whether a row's new value depends on other rows, as with OFT and with a DoRA that scales input channels."""
    is_dora_per_input = "dora_scale" in tensors and tensors["dora_scale"].stored.shape[:1] != (rows,)
    return is_dora_per_input or "oft_blocks" in tensors


def _check_neighbour_limit(weight: Weight, source: object) -> None:
    """Check that the weight can take one more edit that reads its neighbours."""
    edits = [delta for delta in weight.deltas if isinstance(delta, Edit) and delta.neighbours]
    if len(edits) >= _MAX_EDITS_WITH_NEIGHBOURS:
        raise InputError(
            f"{source}: {_MAX_EDITS_WITH_NEIGHBOURS} OFT or DoRA files at most may change one joined layer."
        )
