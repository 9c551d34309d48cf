"""Trained weights have outliers that random ones lack. flan-t5-small has the architecture of FLUX's T5."""

import onnx
import pytest
import torch
import transformers

from engine_builder.graphs.export_sketch import draw
from engine_builder.graphs.passes.tune import tune
from engine_builder.models.networks.language import T5
from engine_builder.runtime.comparison import PART_TOLERANCES
from engine_builder.runtime.onnx_runner import as_onnx_input, make_onnx_session
from engine_builder.weights.files import read_index
from engine_builder.weights.layer_format import own_format
from engine_builder.weights.quantize import quantize_rows
from tests.support.downloads import trained_model
from tests.transformers.test_quantization import error

PROMPT = 'A red barn in the fog at dawn, with a sign that reads "Fresh eggs", shot on 35 mm film'


@pytest.fixture(scope="module")
def folder():
    return trained_model("google/flan-t5-small")


@pytest.fixture(scope="module")
def real(folder):
    module = transformers.T5EncoderModel.from_pretrained(folder).bfloat16().float()  # as FLUX's is published
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer([PROMPT, PROMPT * 10], padding="max_length", max_length=256, truncation=True, return_tensors="pt")
    with torch.no_grad():
        return module, ids.input_ids, module(ids.input_ids, output_hidden_states=True)


def test_it_would_overflow_fp16_so_it_is_built_in_bf16(built, real):
    module, ids, expected = real
    assert max(state.abs().max() for state in expected.hidden_states) > torch.finfo(torch.half).max
    engines = built({"text_encoder_2": module}, swappable=True, precision="fp16", min_size=None, max_size=None)
    assert engines["text_encoder_2"].precision == "bf16"
    with engines.load("onnx") as loaded:
        ours = loaded["text_encoder_2"](input_ids=ids).float()
    print("bf16, padded and full:", errors := list(map(error, ours, expected[0])))
    assert max(errors) < PART_TOLERANCES["onnx"]["bf16"]


class Quantized(T5, frozen=True):
    def quantized(self):
        return [name for name in self._quantizable_matrices() if ".layer." in name and "bias" not in name]


@pytest.mark.parametrize("form", ["fp8", "int8"])
def test_the_limits_of_quantization_hold_on_trained_weights(real, folder, tmp_path, form):
    """T5 stands for a trained transformer, which is too large to test with."""
    module, ids, expected = real
    network = Quantized.from_config(module.config.to_dict())
    draw(network, "bf16", tmp_path / "graph.onnx")
    stored = read_index(folder / "model.safetensors", None).weights
    feeds = {"input_ids": ids.int().numpy()}
    for weight in tune(tmp_path / "graph.onnx", network, swappable=True, quantization=form):
        (name,) = weight.sources
        value = (
            quantize_rows(name, stored[name], own_format(form, module.state_dict()[name].shape[1]))[
                weight.form == "scale"
            ]
            if weight.form
            else module.state_dict()[name]
        )
        feeds[weight.name] = as_onnx_input(value.reshape(weight.shape))
    (ours,) = make_onnx_session(onnx.load(tmp_path / "graph.onnx")).run(None, feeds)
    padded, full = map(error, torch.from_numpy(ours), expected[0])
    print(f"{form}, padded and full:", padded, full)
    assert 0.01 < full < PART_TOLERANCES["onnx"][form]
    assert padded > 2 * full, "unmasked padding magnifies the error, which is why plans keep T5 in 16 bits"
