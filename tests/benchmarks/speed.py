"""Predicted speed of one full-width block: python -m tests.benchmarks.speed [--hosts A,B] [--models A,B] [--card NAME]

Both sides of each ratio are predicted, by the method of ``trt-build inspect``. Nothing is timed.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

import engine_builder as eb
from engine_builder.cache.store import Store
from engine_builder.core.events import SILENT
from engine_builder.diagnostics.step_prediction import inspect_blocks
from engine_builder.graphs.capture.capture import capture
from engine_builder.graphs.capture.eager_work import with_eager_work
from engine_builder.pipelines.blocks.forms import forms_of
from engine_builder.pipelines.blocks.prediction import BlockWork
from engine_builder.pipelines.blocks.rehearsal import StepCall
from engine_builder.plans.cards import card_named
from engine_builder.plans.target import choose_target
from engine_builder.weights.layer_format import LayerFormat, own_format
from tests.benchmarks.full_width import SIZES, comfyui_call, diffusers_call, import_comfyui

VIDEO = ("Wan", "MiniMax H3", "LTX-2")
SETTINGS = {
    "comfyui": {
        "bf16": (1.4, 1.4),
        "bf16, int8": (1.5, 1.8),
        "scaled FP8": (1.1, 1.25),
        "INT8 ConvRot": (1.0, 1.0),
    },
    "diffusers": {"bf16": (1.4, 1.4), "bf16, int8": (2.0, None)},
}
"""The target of each file and setting, for images and for video."""


def with_setting(host, setting, call, captured):
    shapes = {name: shape for piece in captured.pieces for name, shape in piece.network.weights().items()}
    if setting == "scaled FP8":
        return call._replace(formats=dict.fromkeys(captured.linears, LayerFormat("fp8", True, True)))
    if setting == "INT8 ConvRot" or (host, setting) == ("diffusers", "bf16, int8"):
        return call._replace(formats={name: own_format("int8", shapes[name][1]) for name in captured.linears})
    return call._replace(allows_int8=setting == "bf16, int8")


def measure(host, name, settings, card, store, dtype=torch.bfloat16):
    """Print a row for each setting, and return whether any has missed its target."""
    block, args, kwargs = comfyui_call(name, dtype) if host == "comfyui" else diffusers_call(name)
    block.describe()
    call = block.describe_call(block.flatten(args, kwargs))
    captured = capture(call)
    axes = captured.shape_rules.fit(call.leaves).axes
    attention = "int8" if host == "comfyui" else "SDPA"
    missed = False
    for setting, targets in settings.items():
        precision = "int8" if (host, setting) == ("diffusers", "bf16, int8") else None
        spec = eb.Spec(name, gpu=card.capability, precision=precision)
        each = StepCall("block", with_setting(host, setting, call, captured), captured, axes, layers=1)
        parts, step = inspect_blocks([each], spec, choose_target(spec), store, card, SILENT, attention)
        work = BlockWork(each.call, with_eager_work(call, captured, axes), axes, attention)
        estimate = work.on_plans(work.fastest(forms_of(captured, each.call, axes, card), card), card)
        target = targets[name in VIDEO]
        is_missed = target is not None and step.speedup < target
        missed |= is_missed
        times = [f"{t.products_ms:.2f} + {t.attention_ms:.2f} + {t.glue_ms:.2f}" for t in (step.host, step.plans)]
        figures = [
            f"{step.speedup:.2f}",
            f"{target or ''}{' MISSED' * is_missed}",
            f"{step.speedup_with_fp32_sums:.2f}",
        ]
        figures += [f"{estimate.total_ms / step.plans.total_ms:.2f}", f"{sum(p.fp32_bytes for p in parts) / 1e6:.0f}"]
        print("|", " | ".join([host, name, setting, step.arithmetic, *times, *figures]), "|", flush=True)
    return missed


def main(work, args):
    card, store = card_named(args.card), Store(work / "cache")
    columns = ["Host", "Model", "File and setting", "Arithmetic", "Host's predicted ms", "Our predicted ms", "Speedup"]
    columns += ["Target", "With fp32 sums", "Estimate before a build", "MB written in fp32"]
    print(f"Predicted for the {card.name}. Times are products + attention + glue.\n")
    print("|", " | ".join(columns), f"|\n{'|---' * len(columns)}|")
    missed = False
    for host in args.hosts.split(","):
        if host == "comfyui":
            import_comfyui(work)
        for name in args.models.split(","):
            if (host, name) != ("comfyui", "Qwen-Image 2.1"):  # The ComfyUI that the tests have is older than it.
                missed |= measure(host, name, SETTINGS[host], card, store)
            if (host, name) == ("comfyui", "Wan"):  # ComfyUI runs this model in fp16, whatever its file.
                missed |= measure(host, name, {"run in fp16": SETTINGS[host]["bf16"]}, card, store, torch.float16)
    return missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--hosts", default="diffusers,comfyui")
    parser.add_argument("--models", default=",".join(SIZES))
    parser.add_argument("--card", default="rtx4090")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), parser.parse_args()))
