"""Block plans at full width, with no weights: python -m tests.benchmarks.blocks [--sections A,B] [--models A,B]

build: FLUX.1's first capture and build, against its whole swappable transformer's.
traffic: FLUX.1's kernels and bytes moved, against its whole plan's.
models: each model's plans, with their sizes, the builder's RAM, their working memory and their copies of weights.
python: our time for one call of FLUX.1's larger block, on stand-ins for TensorRT and CUDA that do nothing.
"""

import argparse
import pickle
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path

from tests.benchmarks.measure import Table, measure, trt_build

SECTIONS = ("build", "traffic", "models", "python")
FLUX = ("flux-dev", "--gpu", "sm89")
WHOLE = ("--swappable", "--parts", "transformer")


def time_builds(table, work):
    blocks = trt_build(*FLUX, "--blocks", "--cache-dir", work / "blocks")
    whole = trt_build(*FLUX, *WHOLE, "--cache-dir", work / "whole")
    table.row("FLUX.1: first capture and build, against the whole plan", blocks["seconds"], whole["seconds"], "s", 0.2)


def count_traffic(table, work):
    blocks = trt_build("inspect", *FLUX, "--blocks", "--cache-dir", work / "blocks", sample=False)["parts"].values()
    whole = trt_build("inspect", *FLUX, *WHOLE, "--cache-dir", work / "whole", sample=False)["parts"]["transformer"]
    for field, unit, target in (("kernels", "", 1.1), ("bytes_moved", "GB", 1.0)):
        total = sum(block[field] * block["layers"] for block in blocks)
        table.row(f"FLUX.1: {field}, against the whole plan", total, whole[field], unit, target)


def rehearse(name, cache):
    """Return the jobs of a model at its published size, for one image of 1024 px and 512 tokens."""
    import diffusers
    import torch
    from accelerate import init_empty_weights

    import engine_builder as eb
    from engine_builder.cache.store import Store
    from engine_builder.core.events import SILENT
    from engine_builder.pipelines.blocks.rehearsal import Rehearsal
    from engine_builder.pipelines.blocks.weightless import fill_with_zeros
    from engine_builder.plans.target import choose_target
    from tests.support.denoisers import DENOISERS, Size, predict

    denoiser = DENOISERS[name]
    with init_empty_weights():
        model = getattr(diffusers, denoiser.class_name)(**denoiser.full)
    spec = eb.Spec(name, gpu="sm89")
    rehearsal = Rehearsal(
        {name: fill_with_zeros(model, torch.bfloat16)}, {}, spec, choose_target(spec), Store(cache), SILENT
    )
    rehearsal.run(lambda: predict(name, model, Size(1, 64, 64, prompt=512), dtype=torch.bfloat16))
    return rehearsal.jobs


def compile_alone(folder):
    """Do what the builder's process does for the job in this folder, and keep the counts of its kernels."""
    from engine_builder.builder.compile import Compilation, compile_plan
    from engine_builder.builder.kernels import read_kernels
    from engine_builder.builder.steps import GRAPH_FILE, PLAN_FILE, prepare_graph
    from engine_builder.core.events import DISCARD
    from engine_builder.diagnostics.inspection import _copies_a_weight

    job = pickle.loads((folder / "job").read_bytes())
    (folder / GRAPH_FILE).write_bytes(job.captured_graph)
    plan = prepare_graph(job, folder, {})
    compilation = Compilation(plan, folder / GRAPH_FILE, {}, 3, job.workspace_limit)
    compiled = compile_plan(compilation, folder / PLAN_FILE, DISCARD)
    kernels = read_kernels(compiled.listings[-1])
    weight_names = {weight.name for weight in plan.weight_inputs}
    counts = {
        "kernels": len(kernels),
        "scratch": compiled.activation_bytes,
        "is_converted": bool(job.network.arithmetics),
        "copies": [kernel.reads for kernel in kernels if _copies_a_weight(kernel, weight_names)],
        "size": (folder / PLAN_FILE).stat().st_size,
    }
    (folder / "counts").write_bytes(pickle.dumps(counts))


def count_models(table, work, names):
    for name in names:
        counts = []
        for job in rehearse(name, work / "captures"):
            (work / "job").write_bytes(pickle.dumps(job))
            memory = measure(sys.executable, "-m", __spec__.name, "--compile", work)["memory"]
            counts.append(pickle.loads((work / "counts").read_bytes()) | {"memory": memory})
        kernels = ", ".join(str(count["kernels"]) for count in counts)
        table.row(f"{name}: plans, of {kernels} kernels", sum(count["size"] for count in counts), 10e6, "MB", 1)
        table.row(f"{name}: the builder's RAM", max(count["memory"] for count in counts), 0.5e9, "GB", 1)
        table.row(f"{name}: working memory at the widest", max(count["scratch"] for count in counts), 6e9, "GB", 1)
        counts = [count for count in counts if not count["is_converted"]]  # The others convert their weights by design.
        table.none(f"{name}: weights copied in bf16", *(len(count["copies"]) for count in counts))
        for count in counts:
            for reads in count["copies"]:
                print(f"{name} has a kernel that reads {reads}", file=sys.stderr)


def time_python(table, work):
    """The tensors are narrow, since no arithmetic is done. Their number, and all else, is as at full width."""
    import engine_builder as eb
    from tests.benchmarks.idle_gpu import idle_gpu
    from tests.support.denoisers import DENOISERS, Size, predict

    model = DENOISERS["FLUX.1"].make(num_single_layers=0).bfloat16()
    calls = []
    for block in model.transformer_blocks:
        block.register_forward_pre_hook(lambda block, args, kwargs: calls.append((block, kwargs)), with_kwargs=True)
    with idle_gpu("sm89"):
        handle = eb.accelerate(model, gpu="sm89", cache_dir=work / "narrow", insist=True)
        predict("FLUX.1", model, Size(1, 4, 4, prompt=8))
        samples = []
        for block, kwargs in calls * 2500:  # The layers take turns, so every weight is bound anew.
            started = time.perf_counter()
            block.forward(**kwargs)
            samples.append(time.perf_counter() - started)
        (row,) = handle.report().blocks
        assert (row.runs_on, row.calls) == ("tensorrt", 5002), row
    layer = calls[0][0].forward
    (decision,) = layer._decisions.values()
    watching = min(timeit.repeat(lambda: layer.block.is_as_described() and decision.watch.is_current(), number=2000))
    table.row("Watching one block's call", watching / 2000, 30e-6, "us", 1)
    table.row("Python time for one plan's call", statistics.median(samples) / len(row.keys), 150e-6, "us", 1)


def main(work, args):
    from tests.support.denoisers import DENOISERS

    table = Table()
    sections = {
        "build": lambda: time_builds(table, work),
        "traffic": lambda: count_traffic(table, work),
        "models": lambda: count_models(table, work, args.models.split(",") if args.models else DENOISERS),
        "python": lambda: time_python(table, work),
    }
    for section in args.sections.split(","):
        sections[section]()
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--sections", default=",".join(SECTIONS))
    parser.add_argument("--models")
    parser.add_argument("--compile", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(compile_alone(args.compile) if args.compile else main(Path(folder), args))
