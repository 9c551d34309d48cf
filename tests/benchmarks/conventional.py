"""The usual way to build SD 1.5 engines: python -m tests.benchmarks.conventional MODEL OUT

Each part is loaded, traced with its weights inside, folded, saved and built. The baseline is favoured: it traces at a
very small size and leaves out the VAE encoder.
"""

import sys
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
import tensorrt_rtx as trt
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from polygraphy.backend.onnx import fold_constants
from transformers import CLIPTextModel

LATENTS = [(4, 32, 32), (4, 64, 64), (4, 128, 128)]


class FirstOutput(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module.half().eval()

    def forward(self, *inputs):
        return getattr(self.module, "decode", self.module)(*inputs, return_dict=False)[0]


def ranges(rows, rest):
    return [(count, *tail) for count, tail in zip(rows, rest, strict=True)]


UNET = {"sample": ranges((1, 2, 32), LATENTS), "time": [(1,)] * 3, "context": ranges((1, 2, 32), [(77, 768)] * 3)}


def trace(module, examples, profile, path):
    axes = {
        name: {i: f"d{i}" for i in range(len(low)) if low[i] != high[i]} for name, (low, _, high) in profile.items()
    }
    with torch.no_grad():
        torch.onnx.export(
            FirstOutput(module),
            examples,
            path,
            input_names=list(profile),
            dynamic_axes=axes,
            dynamo=False,
            opset_version=19,
        )


def optimize(path, out):
    def tidy(model):
        return gs.export_onnx(gs.import_onnx(model).cleanup().toposort())

    folded = fold_constants(tidy(onnx.load(path)), allow_onnxruntime_shape_inference=True)
    onnx.save(tidy(onnx.shape_inference.infer_shapes(folded)), out)


def build(path, profile, out, logger=None, configure=lambda config: None):
    logger = logger or trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config, shapes = (
        builder.create_network(0),
        builder.create_builder_config(),
        builder.create_optimization_profile(),
    )
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path))
    for name, bounds in profile.items():
        shapes.set_shape(name, *bounds)
    config.add_optimization_profile(shapes)
    configure(config)
    out.write_bytes(builder.build_serialized_network(network, config))


def main(model, out):
    out.mkdir(parents=True)
    half = {"dtype": torch.half}

    def make(name, load, examples, profile):
        trace(load(model / name), examples, profile, out / f"{name}.onnx")
        optimize(out / f"{name}.onnx", out / f"{name}.opt.onnx")
        build(out / f"{name}.opt.onnx", profile, out / f"{name}.plan")

    make(
        "text_encoder",
        lambda path: CLIPTextModel.from_pretrained(path, attn_implementation="eager"),
        (torch.zeros(1, 77, dtype=torch.int32),),
        {"ids": ranges((1, 1, 32), [(77,)] * 3)},
    )
    make(
        "unet",
        lambda path: UNet2DConditionModel.from_pretrained(path, torch_dtype=torch.half),
        (torch.zeros(2, 4, 9, 9, **half), torch.zeros(1), torch.zeros(2, 77, 768, **half)),
        UNET,
    )
    make(
        "vae", AutoencoderKL.from_pretrained, (torch.zeros(1, 4, 4, 4, **half),), {"latent": ranges((1, 1, 4), LATENTS)}
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
