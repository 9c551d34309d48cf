"""Give a module the weights of a single file. Its blocks' linear layers stay as the file has quantized them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from engine_builder.core.errors import InputError
from engine_builder.models.checkpoints.conversion import Rows, Source, convert, part_of, without_values
from engine_builder.pipelines.blocks.finding import find_blocks, is_denoiser_name
from engine_builder.pipelines.blocks.quantized_weight import Matrix, QuantizedWeight
from engine_builder.weights import nvfp4
from engine_builder.weights.stored_layers import FileContents, StoredLayer, fits_kernels, read_contents

Tensors = Mapping[str, torch.Tensor]


def _mapped(path: Path) -> dict[str, torch.Tensor]:
    """Nothing is read until it is used."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _matrix(name: str, layer: StoredLayer, tensors: Tensors) -> Matrix:
    scales = {role: tensors[each] for role, each in layer.scales.items()}
    is_nvfp4 = layer.layer_format.quantization == "nvfp4"
    return Matrix(
        tensors[name],
        scales.get("scale_2" if is_nvfp4 else "scale", torch.ones(()))
        .float()
        .reshape(-1, *[1] * (len(layer.shape) - 1)),
        layer.layer_format,
        scales["input_scale"].float().reshape(()) if layer.layer_format.has_input_scale else None,
        scales["scale"].view(torch.float8_e4m3fn) if is_nvfp4 else None,
        is_from_a_file=True,
    )


def _floats(name: str, layer: StoredLayer, tensors: Tensors) -> torch.Tensor:
    floats = _matrix(name, layer, tensors).floats(torch.float32)
    return floats * tensors[layer.scales["column_scale"]].float() if "column_scale" in layer.scales else floats


def _rows_of(matrix: Matrix, indices: torch.Tensor) -> Matrix:
    """Rows that follow one another stay a view of the file."""
    start, count = int(indices[0]), len(indices)
    rows: Any = slice(start, start + count) if indices.equal(torch.arange(start, start + count)) else indices
    assert matrix.scales is not None
    if matrix.block_scales is not None:
        matrix.block_scales = nvfp4.scales_in_tiles(nvfp4.scales_in_order(matrix.block_scales, *matrix.shape)[rows])
    matrix.values = matrix.values.view(torch.uint8)[rows].view(matrix.values.dtype)
    matrix.scales = matrix.scales[rows] if len(matrix.scales) > 1 else matrix.scales
    return matrix


def _kept_rows(module: Any, component: str, sources: Mapping[str, Source], contents: FileContents) -> dict[str, Rows]:
    """Return the weights that a plan takes as they are stored, by their names in the module."""
    in_blocks = (
        {layer for block in find_blocks(module) for layer in block.modules()} if is_denoiser_name(component) else ()
    )
    kept = {}
    for path, layer in module.named_modules():
        source = sources.get(f"{path}.weight")
        if type(layer) is torch.nn.Linear and layer in in_blocks and isinstance(source, list) and len(source) == 1:
            stored = contents.layers[source[0].name]
            if stored.binds and fits_kernels(stored.layer_format.quantization, layer.weight.shape):
                kept[f"{path}.weight"] = source[0]
    return kept


def _set(module: Any, name: str, value: torch.Tensor) -> None:
    path, _, key = name.rpartition(".")
    layer = module.get_submodule(path)
    if key in layer._buffers:
        layer._buffers[key] = value
    else:
        layer._parameters[key] = value if isinstance(value, QuantizedWeight) else torch.nn.Parameter(value, False)


def load_weights(module: Any, component: str, path: Path) -> None:
    """The module is one of diffusers', and each of its weights has the type that it is to have."""
    contents, tensors = read_contents(path), _mapped(path)
    sources = convert(module, component, contents, tensors, path)
    kept = _kept_rows(module, component, sources, contents)
    for name, own in module.state_dict().items():
        source = sources[name]
        if rows := kept.get(name):
            matrix = _rows_of(_matrix(rows.name, contents.layers[rows.name], tensors), rows.indices)
            _set(module, name, QuantizedWeight.from_matrix(matrix, own.dtype))
            continue
        if isinstance(source, list):
            source = torch.cat(
                [_floats(each.name, contents.layers[each.name], tensors)[each.indices] for each in source]
            )
        _set(module, name, source[tuple(map(slice, own.shape))].to(own.dtype).contiguous())


def take_formats(module: Any, component: str, path: Path) -> None:
    """Do what ``load_weights`` does, as far as a module of zeros can show it."""
    contents = read_contents(path)
    sources = convert(module, component, contents, without_values(contents), path)
    for name, rows in _kept_rows(module, component, sources, contents).items():
        layer_format, own = contents.layers[rows.name].layer_format, module.get_parameter(name)
        count, columns = own.shape
        zero = torch.zeros((), dtype=torch.uint8)
        blocks = zero.expand(count, columns // 16) if layer_format.quantization == "nvfp4" else None
        values = zero.expand(count, columns if blocks is None else columns // 2)
        matrix = Matrix(values, torch.ones(1, 1), layer_format, None, blocks, is_from_a_file=True)
        _set(module, name, QuantizedWeight.from_matrix(matrix, own.dtype))


def load_encoder(module: Any, component: str, path: Path, dtype: torch.dtype) -> Any:
    """Return a module of transformers' that is like this one, with the file's weights multiplied out."""
    contents, tensors = read_contents(path), _mapped(path)
    weights = {name: tensors[name] for name in contents.shapes}
    weights |= {name: _floats(name, layer, tensors).to(dtype) for name, layer in contents.layers.items()}
    options = {"config": module.config, "state_dict": part_of(weights, component), "torch_dtype": dtype}
    loaded, outcome = type(module).from_pretrained(None, output_loading_info=True, **options)
    if missing := sorted(name for name in outcome["missing_keys"] if "lm_head" not in name):  # No pipeline uses that.
        raise InputError(
            f"{path} lacks {len(missing)} of the weights of a {type(module).__name__}, such as {missing[0]}."
        )
    return loaded
