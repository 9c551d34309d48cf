"""Each cleaned graph, with weights bound as the compiler binds them, against the library's own module."""

import onnx
import onnxruntime as ort
import pytest
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from transformers import CLIPTextModel

import engine_builder as eb
from engine_builder.builder.compile import as_initializers
from engine_builder.core.files import no_memo
from engine_builder.models.open import open_checkpoint
from engine_builder.weights.arrays import WeightReader
from engine_builder.weights.dtypes import DTYPE_NAMES
from tests.support.models import noise

PARTS = ["text_encoder", "unet", "vae_decoder", "vae_encoder"]
TOLERANCE = {"fp32": 1e-4, "fp16": 5e-3}
"""fp32 differs only in the order of sums. fp16 rounds to 11 bits after each of some hundreds of operations."""
SHAPES = [
    {"batch": 1, "width": 64, "height": 64, "tokens": 77},
    {"batch": 2, "width": 104, "height": 72, "tokens": 154},
    {"batch": 5, "width": 40, "height": 88, "tokens": 231},
    {"batch": 1, "width": 8, "height": 16, "tokens": 77},
    {"batch": 1, "width": 696, "height": 512, "tokens": 77},
]


def reference(model, part):
    if part == "unet":
        unet = UNet2DConditionModel.from_pretrained(model / part, dtype=torch.float32)
        return lambda *inputs: [unet(*inputs).sample]
    if part.startswith("vae"):
        vae = AutoencoderKL.from_pretrained(model / "vae", dtype=torch.float32)
        return lambda x: [vae.decode(x).sample if part == "vae_decoder" else vae.encode(x).latent_dist.parameters]
    clip = CLIPTextModel.from_pretrained(model / part, dtype=torch.float32)

    def encode(ids):
        out = clip(ids, output_hidden_states=True)
        return [
            out.last_hidden_state,
            torch.stack(out.hidden_states, 1),
            clip.final_layer_norm(torch.stack(out.hidden_states, 1)),
        ]

    return encode


def example(tensor, axes):
    values = noise(tensor.shape(axes), tensor.name)
    values = (values.abs() * 200).clamp(max=500) if tensor.name in ("input_ids", "timestep") else values
    return values.to(getattr(torch, DTYPE_NAMES[tensor.dtype]))


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("precision", TOLERANCE)
@torch.no_grad()
def test_the_graph_matches_torch(built, model, part, precision):
    engine = built(precision=precision, parts=part)[part]
    weights, read = (
        open_checkpoint(eb.Spec(model), no_memo, with_weights=True, download=False).weights[part],
        WeightReader(precision, mapped=True),
    )
    values = [ort.OrtValue.ortvalue_from_numpy(read(name, weight)) for name, weight in weights.items()]
    options = ort.SessionOptions()
    options.add_external_initializers(list(weights), values)
    session = ort.InferenceSession(as_initializers(onnx.load(engine.graph_path), weights).SerializeToString(), options)
    module = reference(model, part)
    for axes in SHAPES:
        inputs = {tensor.name: example(tensor, axes) for tensor in engine.inputs}
        expected = module(*(value.float() if value.is_floating_point() else value for value in inputs.values()))
        results = session.run(None, {name: value.numpy() for name, value in inputs.items()})
        for tensor, ours, theirs in zip(engine.outputs, results, expected, strict=True):
            assert ours.shape == theirs.shape == tensor.shape(axes)
            assert (torch.from_numpy(ours).float() - theirs).norm() / theirs.norm() < TOLERANCE[precision], axes


@pytest.mark.parametrize("part", PARTS)
def test_the_graph_is_clean(built, part):
    engine = built()[part]
    graph = onnx.load(engine.graph_path).graph
    ops = {node.op_type for node in graph.node}
    read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
    assert "Attention" in ops and ops & {"GroupNormalization", "LayerNormalization"}
    assert not ops & {"Softmax", "InstanceNormalization", "ReduceMean", "Constant", "Identity", "SequenceAt"}
    assert all(read & set(node.output) for node in graph.node)
    assert {value.name for value in graph.input} == {tensor.name for tensor in engine.inputs} | set(
        engine.network.weights()
    )
    onnx.checker.check_model(engine.graph_path, full_check=True)
    assert engine.graph_path.stat().st_size < 200_000
