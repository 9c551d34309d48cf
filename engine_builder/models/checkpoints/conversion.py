"""Have diffusers say which model a single file holds, and where each of its tensors goes. This imports torch.

No converter is given a quantized weight. It gets a column that numbers the rows instead, so each scale can follow its
rows wherever they are split or moved.
"""

import contextlib
import inspect
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from engine_builder.core.diffusers_internals import names_to_ignore, repository_named_for, single_file_converters
from engine_builder.core.errors import InputError
from engine_builder.weights.stored_layers import FileContents

_DENOISER_PREFIXES = ("model.diffusion_model.", "diffusion_model.")
_ROW_BITS = 32
_UNUSED_BY_PIPELINES = "lm_head."


class Rows(NamedTuple):
    """Some rows of a quantized weight of the file."""

    name: str
    indices: torch.Tensor


Source = torch.Tensor | list[Rows]


def without_values(contents: FileContents) -> dict[str, torch.Tensor]:
    return {name: torch.empty(shape, device="meta") for name, shape in contents.shapes.items()}


def repository_for(contents: FileContents) -> str | None:
    """Return the repository that diffusers takes a file's configs from, or else the one in the model's example."""
    import diffusers
    from accelerate import init_empty_weights

    with contextlib.suppress(KeyError, IndexError, ValueError, RuntimeError, UnboundLocalError):
        if repository := repository_named_for(without_values(contents)):
            return repository
    names = _pattern_of(part_of(contents.shapes, "transformer"))
    for class_name in single_file_converters():
        model, is_transformer, _ = class_name.partition("Transformer")
        pipeline = getattr(diffusers, f"{model}Pipeline", None) if is_transformer else None
        example = pipeline and re.search(r'Pipeline\.from_pretrained\(\s*"([^"]+)"', pipeline.__call__.__doc__ or "")
        if example:
            cls = getattr(diffusers, class_name)
            depths = {name: 2 for name in inspect.signature(cls).parameters if re.fullmatch(r"num_\w*layers", name)}
            with contextlib.suppress(Exception), init_empty_weights():  # A class's defaults may not make a model.
                if _pattern_of(cls(**depths).state_dict()) == names:
                    return str(example[1])
    return None


def _pattern_of(names: Mapping[str, Any]) -> set[str]:
    return {re.sub(r"\.\d+\.", ".", name) for name in names if not name.startswith("__")}


def part_of(tensors: Mapping[str, Any], component: str) -> dict[str, Any]:
    """Return a component's tensors without their prefix, from a file that may hold other components too."""
    for prefix in _DENOISER_PREFIXES if "transformer" in component else (f"{component}.",):
        if part := {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}:
            return part
    return dict(tensors)


def check_fits(module: Any, component: str, contents: FileContents, path: Path) -> None:
    """Raise ``InputError`` unless the file has the module's weights. The module need have none."""
    if not hasattr(module, "config_class"):
        convert(module, component, contents, without_values(contents), path)
        return
    # transformers renames a file's tensors only as it loads them.
    sizes = Counter(weight.numel() for name, weight in module.named_parameters() if _UNUSED_BY_PIPELINES not in name)
    for name, weight in module.named_parameters():  # Without weights, tied embeddings are apart.
        if name.endswith("embed_tokens.weight") and hasattr(module, "shared") and weight is not module.shared.weight:
            sizes[weight.numel()] -= 1
    stored = Counter(map(math.prod, contents.shapes.values()))
    # It changes their prefixes, and seldom their layers' own names.
    own, given = ({tuple(name.split(".")[-2:]) for name in names} for names in (module.state_dict(), contents.shapes))
    if sizes - stored or (stored - sizes).total() > 3 or len(own - given) > 3:
        raise InputError(f"{path} does not have the weights of the model's {component} ({type(module).__name__}).")


def convert(
    module: Any, component: str, contents: FileContents, tensors: Mapping[str, torch.Tensor], path: Path
) -> dict[str, Source]:
    """Return the source of each of a diffusers module's weights, given the file's tensors by their own names."""
    quantized = list(contents.layers)
    given = {name: _for_arithmetic(tensors[name]) for name in contents.shapes if name not in contents.layers}
    for number, name in enumerate(quantized):
        rows, *others = contents.shapes[name]
        given[name] = (torch.arange(rows) + (number << _ROW_BITS)).view(rows, *[1] * len(others))
    wanted = {name: tuple(weight.shape) for name, weight in module.state_dict().items()}
    faults = []
    for converted in _conversions(module, part_of(given, component)):
        sources = {name: _source_of(tensor, wanted.get(name), quantized) for name, tensor in converted.items()}
        faults.append(_faults(module, sources, wanted, contents))
        if not faults[-1]:
            return {name: sources[name] for name in wanted}
    raise InputError(
        f"{path} does not fit the model's {component} ({type(module).__name__}): {min(faults, key=len)[0]}.",
        "Name the model that it belongs to with --config." if "transformer" in component else "Name another file.",
    )


def _for_arithmetic(tensor: torch.Tensor) -> torch.Tensor:
    """A plain FP8 file has its norms and biases in FP8 too, and torch cannot compute in that."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def _conversions(module: Any, tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the tensors as they are, and as each converter leaves them. A VAE may be laid out as another's is."""
    yield tensors
    own = type(module).__name__
    for class_name, converter in single_file_converters().items():
        if class_name == own or (class_name.startswith("Autoencoder") and own.startswith("Autoencoder")):
            try:
                converted = converter(checkpoint=dict(tensors), config=dict(module.config))
            except Exception:  # Each converter fails in its own way on another model's file.
                continue
            yield converted


def _source_of(tensor: torch.Tensor, shape: tuple[int, ...] | None, quantized: list[str]) -> Source:
    if tensor.dtype != torch.int64 or not shape or tensor.numel() != len(tensor) or not quantized or len(shape) < 2:
        return tensor
    numbers = tensor.flatten()
    layers, counts = (numbers >> _ROW_BITS).unique_consecutive(return_counts=True)
    runs = zip(layers.tolist(), numbers.split(counts.tolist()), strict=True)
    return [Rows(quantized[layer], run - (layer << _ROW_BITS)) for layer, run in runs]


def shape_of(source: Source, contents: FileContents) -> tuple[int, ...]:
    if isinstance(source, torch.Tensor):
        return tuple(source.shape)
    return (sum(len(rows.indices) for rows in source), *contents.shapes[source[0].name][1:])


def _faults(
    module: Any, sources: Mapping[str, Source], wanted: Mapping[str, tuple[int, ...]], contents: FileContents
) -> list[str]:
    faults = [f"it lacks {name}" for name in wanted if name not in sources]
    for name, source in sources.items():
        shape = shape_of(source, contents)
        if name not in wanted:
            if math.prod(shape) > 1 and not any(re.search(pattern, name) for pattern in names_to_ignore(module)):
                faults.append(f"it also has {name}")
        elif shape != wanted[name] and not _is_padded(source, shape, wanted[name], contents):
            faults.append(f"its {name} has the shape {list(shape)}, and not {list(wanted[name])}")
    return faults


def _is_padded(source: Source, shape: tuple[int, ...], wanted: tuple[int, ...], contents: FileContents) -> bool:
    """NVFP4 pads both sides to multiples of 16."""
    is_nvfp4 = isinstance(source, list) and contents.layers[source[0].name].layer_format.quantization == "nvfp4"
    return is_nvfp4 and shape == tuple(-(-side // 16) * 16 for side in wanted)
