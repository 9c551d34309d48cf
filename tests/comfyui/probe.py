"""Nodes for the tests, loaded by ComfyUI. They let it take small models, and tell what ran."""

import collections
import os

import comfy.model_management as manager
import comfy.supported_models as known
import folder_paths
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

calls = collections.Counter()

for stock in (known.SD15, known.SD20, known.SDXL):
    narrow = {name: value for name, value in stock.unet_config.items() if name != "transformer_depth"}
    known.models.append(type(stock.__name__, (stock,), {"unet_config": narrow | {"model_channels": 64}}))


def count(owner, method, name):
    original = getattr(owner, method)

    def counted(self, *args, **kwargs):
        calls[name(self)] += 1
        return original(self, *args, **kwargs)

    setattr(owner, method, counted)


count(UNetModel, "_forward", lambda _: "torch unet")
count(Flux, "forward_orig", lambda _: "torch transformer")
count(MMDiT, "forward_core_with_concat", lambda _: "torch transformer")
count(Decoder, "forward", lambda _: "torch vae_decoder")
count(Encoder, "forward", lambda _: "torch vae_encoder")


def node(function, returns, **inputs):
    members = {
        "INPUT_TYPES": classmethod(lambda _: {"required": {name: (kind,) for name, kind in inputs.items()}}),
        "RETURN_TYPES": returns,
        "OUTPUT_NODE": not returns,
        "FUNCTION": "run",
        "run": staticmethod(function),
    }
    return type(function.__name__, (), members)


def prompt(seed, tokens, width):
    """In the place of a text encoder that would be gigabytes."""
    random = torch.Generator().manual_seed(seed)
    pooled = {"pooled_output": torch.randn(1, 2048 if width == 4096 else 1280, generator=random)}
    return ([[torch.randn(1, tokens, width, generator=random), pooled]],)


def picture(seed, width, height):
    noise = torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(seed))
    return noise, (noise[..., 0] > 0.5).float()


def fresh(value, run):
    """ComfyUI runs what comes after this again for each new ``run``."""
    from engine_builder.runtime.onnx_runner import OnnxRunner

    if not hasattr(OnnxRunner, "counted"):
        OnnxRunner.counted = prepare = OnnxRunner.prepare

        def counting(runner, *args):
            call = prepare(runner, *args)
            return lambda values: calls.update([runner._engine.part]) or call(values)

        OnnxRunner.prepare = counting
    return (value,)


def low_memory(model, run):
    """As a GPU that is short of memory leaves it: loaded, with its patches applied at each use."""
    manager.load_models_gpu([model])
    model.partially_unload(model.offload_device, 1e32)
    assert any(getattr(layer, "weight_function", None) for layer in model.model.modules())
    return (model,)


def seamless(vae):
    """As the nodes for tiling textures do."""
    import copy

    vae = copy.deepcopy(vae)
    for layer in vae.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return (vae,)


def keep(value, run):
    from engine_builder.comfyui.resident import _residents

    torch.save(value, os.path.join(folder_paths.get_output_directory(), f"{run}.pt"))
    state = {
        "calls": dict(calls),
        "loaded": {type(each.model).__name__: each.loaded_size() for each in manager.loaded_models()[::-1]},
        "weights": sum(
            array.nbytes
            for each in _residents.values()
            if each.loaded is not None
            for array in each.loaded[each.part]._runner._weights.values()
        ),
    }
    calls.clear()
    return {"ui": {"state": [state]}}


NODE_CLASS_MAPPINGS = {
    "Prompt": node(prompt, ("CONDITIONING",), seed="INT", tokens="INT", width="INT"),
    "Picture": node(picture, ("IMAGE", "MASK"), seed="INT", width="INT", height="INT"),
    "Fresh": node(fresh, ("*",), value="*", run="INT"),
    "LowMemory": node(low_memory, ("MODEL",), model="MODEL", run="INT"),
    "Seamless": node(seamless, ("VAE",), vae="VAE"),
    "Keep": node(keep, (), value="*", run="INT"),
}
