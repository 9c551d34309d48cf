"""Predicted decoding of full-size VAEs: python -m tests.benchmarks.any_vae [--hosts A,B] [--models A,B]

Both sides of each ratio are predicted, by the method of ``trt-build inspect``.
"""

import argparse
import functools
import math
import sys
import tempfile
import weakref
from pathlib import Path

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

import engine_builder as eb
from engine_builder.cache.store import Store
from engine_builder.core.events import DISCARD
from engine_builder.diagnostics.step_prediction import inspect_blocks
from engine_builder.graphs.capture.eager_work import count_kernels, eager_kernels
from engine_builder.graphs.capture.lengths import evaluate
from engine_builder.graphs.capture.steps import Piece
from engine_builder.pipelines.blocks import rehearsal as rehearsing
from engine_builder.pipelines.blocks.finding import find_vae_blocks
from engine_builder.pipelines.blocks.weightless import fill_with_zeros
from engine_builder.plans.cards import card_named
from engine_builder.plans.roofline import predict
from engine_builder.plans.target import choose_target
from tests.benchmarks.full_width import import_comfyui
from tests.support.vaes import VAES

TARGETS = {("diffusers", "Wan 2.1"): 1.6, ("diffusers", "Qwen-Image"): 1.6}
LEAST_SHARE = 0.95
CARD = card_named("rtx4090")


def comfyui_vae(name):
    from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
    from comfy.ldm.minimax.vae import MiniMaxH3VideoVAE
    from comfy.ldm.wan import vae, vae2_2

    wan = {"dim_mult": [1, 2, 4, 4], "temperal_downsample": [False, True, True]}
    makers = dict.fromkeys(("Wan 2.1", "Qwen-Image"), lambda: vae.WanVAE(dim=96, z_dim=16, **wan))
    makers |= {"Wan 2.2": lambda: vae2_2.WanVAE(dim=160, z_dim=48, **wan), "MiniMax H3": MiniMaxH3VideoVAE}
    return (makers | {"LTX-2": lambda: VideoVAE(version=2)}).get(name)


def make(host, name):
    import diffusers

    own = functools.partial(getattr(diffusers, VAES[name].class_name), **VAES[name].full)
    maker = comfyui_vae(name) if host == "comfyui" else own
    with init_empty_weights():
        return maker and fill_with_zeros(maker(), torch.bfloat16)


class PeakMemory(TorchFunctionMode):
    """Follows the tensors that torch's functions return. What a kernel needs inside, as cuDNN's does, is left out."""

    def __init__(self):
        self.alive, self.peak = {}, 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def host_peak(each):
    """Return the most memory that one call of a block holds in torch, with its arguments and without its weights."""
    from engine_builder.graphs.capture.arguments import unflatten
    from engine_builder.graphs.capture.attention import intercepting
    from engine_builder.graphs.capture.stand_in import StandIn

    def empty(form):
        return (
            form if form is None or isinstance(form, int) else torch.empty(form.shape, dtype=form.dtype, device="meta")
        )

    def attend(function, args, kwargs):
        return args[0].new_empty(function.result_shape(*args, **kwargs))

    weights = list(map(empty, each.call.weights))
    memory = PeakMemory()
    memory.alive = {id(weight.untyped_storage()): 0 for weight in weights if weight is not None}
    with torch.no_grad(), memory, each.call.tracing.mode(), intercepting(each.call.tracing.attention(), attend):
        args, kwargs = unflatten(each.call.structure, map(empty, each.call.leaves))
        StandIn(each.call.state, weights, ())(*args, **kwargs)
    return memory.peak


def our_peak(each, parts):
    """Return the same on plans: the tensors between the steps, and the builder's figure for each piece's own."""
    leaves = enumerate(each.call.leaves)
    alive = {at: math.prod(leaf.shape) * leaf.dtype.itemsize for at, leaf in leaves if not isinstance(leaf, int)}
    kept = {*alive, *each.capture.results} - set(each.capture.effects.released)
    peak, steps, parts = 0, each.capture.steps, iter(parts)
    for position, step in enumerate(steps):
        if isinstance(step, Piece):
            for output, shape in zip(step.outputs, step.output_shapes, strict=True):
                alive[output] = 2 * math.prod(int(evaluate(length, each.axes)) for length in shape)
            peak = max(peak, sum(alive.values()) + next(parts).activation_bytes)
        needed = kept.union(*(later.inputs for later in steps[position + 1 :]))
        alive = {register: size for register, size in alive.items() if register in needed}
    return peak


def noting_results(block):
    """Return a list that will have each result of the block, on the meta device."""
    results = []
    block.register_forward_hook(lambda _, args, result: results.append(on_meta(result)))
    return results


def on_meta(value):
    return tree_map_only(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), value)


def work_outside_blocks(vae, latents, results):
    """Count what stays in torch on both sides, such as joining chunks and blending tiles."""
    for block, own in zip(find_vae_blocks(vae.to("meta"), "decoder"), results, strict=True):
        block.forward = lambda *_, own=own, **__: own.pop(0)
    return count_kernels(lambda: vae.decode(on_meta(latents)))


def measure(host, name, store):
    """Print a row, and return whether it has missed a target."""
    if (vae := make(host, name)) is None:
        return False
    spec = eb.Spec(name, gpu="sm89")
    target = choose_target(spec)
    latents = torch.zeros(1, *VAES[name].latents, dtype=torch.bfloat16)
    rehearsal = rehearsing.Rehearsal({}, {"vae": vae}, spec, target, store, DISCARD)
    shapes = [noting_results(block) for block in find_vae_blocks(vae, "decoder")]
    rehearsal.run(lambda: vae.decode(latents))
    if rehearsal.warnings:
        print(f"| {host} | {name} | {rehearsal.warnings[0]} |")
        return True
    calls = rehearsal.vae_calls
    inspected = [inspect_blocks([each], spec, target, store, CARD, DISCARD, "SDPA") for each in calls]
    outside = work_outside_blocks(make(host, name), latents, shapes)
    rest = predict(outside, CARD)
    ours, theirs = (sum((getattr(step, side) for _, step in inspected), rest) for side in ("plans", "host"))
    with_fp32_sums = rest.total_ms + sum(step.host.total_ms / step.speedup_with_fp32_sums for _, step in inspected)
    on_plans = sum(part.flops * part.layers for parts, _ in inspected for part in parts)
    attention = (
        work.operations * each.layers
        for each in calls
        for work in eager_kernels(each.capture, each.axes)
        if work.kind == "attention"
    )
    share = on_plans / (on_plans + sum(attention) + sum(work.operations for work in outside))
    peaks = (
        max(our_peak(each, parts) for each, (parts, _) in zip(calls, inspected, strict=True)),
        max(map(host_peak, calls)),
    )
    speedup, wanted = theirs.total_ms / with_fp32_sums, TARGETS.get((host, name), 0)
    is_missed = speedup < wanted or share < LEAST_SHARE or peaks[0] > peaks[1]
    times = [f"{t.products_ms:.0f} + {t.attention_ms:.0f} + {t.glue_ms:.0f}" for t in (theirs, ours)]
    cells = [
        host,
        name,
        *times,
        f"{theirs.total_ms / ours.total_ms:.2f}",
        f"{speedup:.2f}",
        f"{share:.1%}",
        *(f"{peak / 1e9:.2f}" for peak in peaks[::-1]),
    ]
    print("|", " | ".join(cells), "|", "MISSED" * is_missed, flush=True)
    return is_missed


def main(work, args):
    columns = [
        "Host",
        "VAE",
        "Host's predicted ms",
        "Our predicted ms",
        "Speedup",
        "With fp32 sums",
        "Arithmetic on plans",
    ]
    columns += ["Host's peak GB", "Our peak GB"]
    print(f"Predicted for the {CARD.name}. Times are products + attention + glue.\n")
    print("|", " | ".join(columns), f"|\n{'|---' * len(columns)}|")
    missed = False
    for host in args.hosts.split(","):
        if host == "comfyui":
            import_comfyui(work)
            as_in_comfyui()
        for name in args.models.split(","):
            missed |= measure(host, name, Store(work / "cache"))
    return missed


def as_in_comfyui():
    from engine_builder.comfyui.blocks.block import ComfyBlock, Hardware
    from engine_builder.comfyui.blocks.options import OptionFilter

    hardware = Hardware(torch.device("cpu"), torch.bfloat16, frozenset())
    rehearsing.HostBlock = lambda module, unusable: ComfyBlock(module, hardware, OptionFilter())


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--hosts", default="diffusers,comfyui")
    parser.add_argument("--models", default=",".join(VAES))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), parser.parse_args()))
