"""Nodes for the ComfyUI benchmark, loaded by ComfyUI. They work on FLUX.1's larger block, at its full width."""

import json
import os
import statistics
import sys
import time
import types

import comfy.ops
import torch
from comfy.ldm.flux.layers import DoubleStreamBlock
from comfy.quant_ops import QuantizedTensor

MIXED_PRECISION = comfy.ops.mixed_precision_ops()


def stored_tensors(name, rows, columns):
    """Return a layer's tensors as a file has them. They are never read, so they take no memory."""
    if name == "nvfp4":
        block_scales = torch.empty(rows, columns // 16, dtype=torch.float8_e4m3fn)
        values = torch.empty(rows, columns // 2, dtype=torch.uint8)
        tensors = {"weight": values, "weight_scale": block_scales, "weight_scale_2": torch.ones(())}
        return tensors | {"input_scale": torch.ones(())}, {"format": "nvfp4"}
    if name == "scaled fp8":
        tensors = {"weight": torch.empty(rows, columns, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(())}
        return tensors | {"input_scale": torch.ones(())}, {"format": "float8_e4m3fn"}
    tensors = {"weight": torch.empty(rows, columns, dtype=torch.int8), "weight_scale": torch.ones(rows, 1)}
    return tensors, {"format": "int8_tensorwise", "convrot": name == "convrot"}


def make_block(name):
    sizes = {"hidden_size": 3072, "num_heads": 24, "mlp_ratio": 4.0, "qkv_bias": True}
    if name in ("bf16", "plain fp8"):
        dtype = torch.bfloat16 if name == "bf16" else torch.float8_e4m3fn
        return DoubleStreamBlock(**sizes, dtype=dtype, operations=comfy.ops.manual_cast)
    block = DoubleStreamBlock(**sizes, dtype=torch.bfloat16, operations=MIXED_PRECISION)
    for layer in block.modules():
        if hasattr(layer, "in_features"):
            tensors, description = stored_tensors(name, layer.out_features, layer.in_features)
            tensors["comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
            layer.load_state_dict(tensors, strict=False)
            assert isinstance(layer.weight, QuantizedTensor)
    return block


def arguments(image_tokens, text_tokens):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    options = {"patches": {}, "block_index": 3, "sigmas": torch.ones(1), "cond_or_uncond": [0], "uuids": [object()]}
    rotations = torch.zeros(1, 1, image_tokens + text_tokens, 64, 2, 2)
    states = {"img": zeros(1, image_tokens, 3072), "txt": zeros(1, text_tokens, 3072), "vec": zeros(1, 3072)}
    return states | {"pe": rotations, "attn_mask": None, "transformer_options": options}


def measure(name, checkout):
    """Return our Python time for one call of a block, divided by the number of its plans."""
    from engine_builder.cache.store import Store
    from engine_builder.comfyui.blocks import run
    from engine_builder.comfyui.progress import BuildProgress
    from engine_builder.comfyui.settings import NodeSettings
    from engine_builder.core.events import DISCARD
    from engine_builder.models.spec import Spec
    from engine_builder.pipelines.blocks.captures import Captures
    from engine_builder.pipelines.blocks.kinds import Kind
    from engine_builder.pipelines.blocks.plans import Plans

    sys.path.append(os.path.join(checkout, "tests/benchmarks"))
    from idle_gpu import idle_gpu

    hardware = run.Hardware(torch.device("cpu"), torch.bfloat16, frozenset({"int8", "fp8", "nvfp4"}))
    options, spec = run.OptionFilter(), Spec("block", gpu="sm120")
    blocks = [run.ComfyBlock(make_block(name), hardware, options) for _ in range(2)]
    with idle_gpu("sm120"):
        plans = Plans(spec, Store(None), "tensorrt", "build", DISCARD, insist=True)
        shared = types.SimpleNamespace(progress=BuildProgress())
        sampling = types.SimpleNamespace(shared=shared, node_settings=NodeSettings(), show_progress=lambda: None)
        kind = Kind("", Captures("block", plans.stored_captures, DISCARD), plans, run._CAPTURE_LOCK, DISCARD)
        layers = [run._ComfyLayer(block, kind, sampling) for block in blocks]
        call, samples = arguments(2, 2), []
        for layer in layers * 2500:  # The layers take turns, so every weight is bound anew.
            started = time.perf_counter()
            layer(**call)
            samples.append(time.perf_counter() - started)
    assert len(kind.outcomes) == 1, [outcome.why_in_torch for outcome in kind.outcomes.values()]
    (outcome,) = kind.outcomes.values()
    assert (outcome.why_in_torch, outcome.calls) == ("", 5000), outcome
    return statistics.median(samples) / len(outcome.choice.plan.engines)


class BlockCosts:
    RETURN_TYPES = ("*",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": dict.fromkeys(("name", "checkout"), ("STRING",))}

    def run(self, **inputs):
        return (measure(**inputs),)


NODE_CLASS_MAPPINGS = {"BlockCosts": BlockCosts}
