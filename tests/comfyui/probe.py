"""Nodes for the tests, loaded by ComfyUI. They let it take small models, and tell what ran."""

import collections
import contextlib
import functools
import json
import os
import types
from unittest import mock

import comfy.model_management as manager
import comfy.sd
import comfy.supported_models as known
import comfy.utils
import folder_paths
import torch
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from server import PromptServer

calls = collections.Counter()
faults = contextlib.ExitStack()
checking = []
"""This is not empty while torch runs only so that a plan can be compared with it."""


def spy(owner, method, describe):
    """Write a line in the log for each call, where the tests can read it even if the run fails."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **named: print(describe(*args), flush=True) or original(*args, **named))


def describe_status(server, event, data, *_):
    return f"STATUS {json.dumps(data['text'] or data['if_unused'])}" if event == "trt-build.status" else ""


spy(PromptServer, "send_sync", describe_status)
spy(comfy.utils.ProgressBar, "update_absolute", lambda bar, value, *_: f"BAR {value} of {bar.total}")

for stock in (known.SD15, known.SD20, known.SDXL):
    narrow = {name: value for name, value in stock.unet_config.items() if name != "transformer_depth"}
    known.models.append(type(stock.__name__, (stock,), {"unet_config": narrow | {"model_channels": 64}}))


def count(owner, method, name):
    original = getattr(owner, method)

    def counted(self, *args, **kwargs):
        calls["checking" if checking else name(self)] += 1
        return original(self, *args, **kwargs)

    setattr(owner, method, counted)


count(UNetModel, "_forward", lambda _: "torch unet")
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


@functools.cache
def count_plans():
    """ComfyUI may load this file before the nodes, so this waits for the first run."""
    from engine_builder.comfyui.blocks.block import ComfyBlock
    from engine_builder.comfyui.whole.autoencoder import PlanAutoencoder
    from engine_builder.comfyui.whole.unet import UNetRun
    from engine_builder.pipelines.blocks import trial
    from engine_builder.pipelines.blocks.schedule import Schedule
    from engine_builder.runtime.onnx_runner import OnnxRunner

    @contextlib.contextmanager
    def as_a_check():
        checking.append(True)
        try:
            yield
        finally:
            checking.clear()

    def with_check(original):
        @contextlib.contextmanager
        def in_torch(*args):
            with original(*args), as_a_check():
                yield

        return in_torch

    prepare = OnnxRunner.prepare

    def counting(runner, *args):
        call = prepare(runner, *args)
        return lambda values: calls.update([runner._engine.part]) or call(values)

    OnnxRunner.prepare = counting
    count(Schedule, "run", lambda _: "block")
    count(ComfyBlock, "forward", lambda _: "torch block")
    trial._run_block_on_copies = as_a_check()(trial._run_block_on_copies)
    for owner in (UNetRun, PlanAutoencoder):
        owner._in_torch = with_check(owner._in_torch)


def fresh(value, run):
    """ComfyUI runs what comes after this again for each new ``run``."""
    count_plans()
    return (value,)


def low_memory(model, run):
    """As a GPU that is short of memory leaves it: loaded, with its patches applied at each use."""
    manager.load_models_gpu([model])
    model.partially_unload(model.offload_device, 1e32)
    assert any(getattr(layer, "weight_function", None) for layer in model.model.modules())
    return (model,)


def small_vae(name):
    """ComfyUI knows only Wan 2.1's at any width, so a smaller one takes the place of its module."""
    from comfy.ldm.wan import vae, vae2_2

    torch.manual_seed(0)
    wan = {"dim": 8, "z_dim": 16, "temperal_downsample": [False, True, True]}
    modules = {
        "Wan 2.1": lambda: vae.WanVAE(num_res_blocks=1, **wan),
        "Wan 2.2": lambda: vae2_2.WanVAE(dec_dim=8, num_res_blocks=1, **wan),
    }
    loaded = comfy.sd.VAE(sd=vae.WanVAE(**wan).state_dict())
    loaded.first_stage_model = modules[name]().eval().requires_grad_(False)
    loaded.patcher = type(loaded.patcher)(loaded.first_stage_model, loaded.device, loaded.device)
    for weight in loaded.first_stage_model.parameters():
        weight.normal_(float(weight.shape[1:].numel() == 1 < weight.ndim), weight[0].numel() ** -0.5 / 2)
    return (loaded,)


def seamless(vae):
    """As the nodes for tiling textures do."""
    import copy

    vae = copy.deepcopy(vae)
    for layer in vae.first_stage_model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return (vae,)


def sabotage(value, fault, run):
    """Break one thing for the rest of this run, or mend it again if ``fault`` is empty."""
    from engine_builder.comfyui.blocks.weights import BorrowedWeights
    from engine_builder.comfyui.whole import check, part_runner, room
    from engine_builder.core.errors import BuildError
    from engine_builder.runtime.part import Part

    def fail(*args, **kwargs):
        calls["failed build"] += 1
        raise BuildError("compiling unet failed: TensorRT built no plan.\nRun trt-build doctor.")

    def with_wrong_numbers(part, sample, **others):
        return (
            call(part, sample=sample * torch.nan, **others)
            if fault == "nan"
            else 1.1 * call(part, sample=sample, **others)
        )

    def run_out_of_memory(*args):
        calls["out of memory"] += 1
        raise RuntimeError("VRAM grow failed: 123 bytes")

    faults.close()
    call = Part.__call__
    if fault == "build":
        faults.enter_context(mock.patch.object(part_runner, "ensure", fail))
    if fault in ("numbers", "nan"):
        faults.enter_context(mock.patch.dict(check._passed, clear=True))
        faults.enter_context(mock.patch.dict(check._mismatches))
        faults.enter_context(mock.patch.object(Part, "__call__", with_wrong_numbers))
    if fault == "block memory":
        faults.enter_context(mock.patch.object(BorrowedWeights, "__call__", run_out_of_memory))
    if fault.startswith("times"):
        # "times GPU A B" is a new process on a GPU of that name, where torch takes A ms and the plan B.
        _, name, *times = fault.split()
        start = check.PlanCheck.__init__

        def start_on_gpu(self, engine, device, model_id):
            start(self, engine, torch.device("cuda", 0), model_id)

        gpu = types.SimpleNamespace(name=name, driver="580")
        stand_ins = {"gpu_to_run_on": lambda _: gpu, "best_time": mock.Mock(side_effect=map(float, times))}
        faults.enter_context(mock.patch.multiple(check, _passed={}, **stand_ins))
        faults.enter_context(mock.patch.object(check.PlanCheck, "__init__", start_on_gpu))
    if fault.startswith("memory"):
        # "memory A B" is a GPU that seems to have A bytes to spare, and has B once ComfyUI has made room.
        seeming, real = map(float, fault.split()[1:])
        gpu = types.SimpleNamespace(is_device_cpu=lambda _: False, get_free_memory=lambda _: real)
        faults.enter_context(mock.patch.object(room, "model_management", gpu))
        faults.enter_context(mock.patch.object(room.Room, "_reclaimable_bytes", lambda _: seeming))
    return (value,)


def keep(value, run):
    from engine_builder.comfyui.whole.resident import _residents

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
    "SmallVae": node(small_vae, ("VAE",), name="STRING"),
    "Seamless": node(seamless, ("VAE",), vae="VAE"),
    "Sabotage": node(sabotage, ("*",), value="*", fault="STRING", run="INT"),
    "Keep": node(keep, (), value="*", run="INT"),
}
