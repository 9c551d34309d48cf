"""What the UNet would run: python -m tests.benchmarks.kernels [--gpu sm86,sm89] [--models sd15,sdxl] [--onnx FILE]

The baseline is the conventional recipe's UNet, from --onnx or else traced here. It needs 16 GB of RAM.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import tensorrt_rtx as trt

from engine_builder.builder.kernels import KERNEL_LIST_HEADING, count_by_kind, read_kernels
from tests.benchmarks import conventional
from tests.benchmarks.build import RANGES
from tests.benchmarks.measure import Table, trt_build
from tests.support.models import write_folder


def usual_kernels(path, gpu, profile, out):
    listings = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            listings.extend([message] if message.startswith(KERNEL_LIST_HEADING) else [])

    def configure(config):
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, gpu.upper()), 0)

    conventional.build(path, profile, out, Logger(), configure)
    return read_kernels(listings[-1])


def main(work, args):
    table = Table()
    for model in args.models.split(","):
        if model == "sd15" and not args.onnx:
            conventional.main(write_folder(work / "model", "sd15"), work / "usual")
            args.onnx = work / "usual/unet.opt.onnx"
        for gpu in args.gpu.split(","):
            options = ("--parts", "unet", "--gpu", gpu, "--cache-dir", work / "cache")
            command = ("inspect", model, *(RANGES if model == "sd15" else ()), *options)
            baked = trt_build(*command, sample=False)["parts"]["unet"]
            result = trt_build(*command, "--swappable", sample=False)
            name = f"{model}, {gpu}:"
            plans = {"swappable": result["parts"]["unet"]}
            for field, target in (("bytes_moved", 1.12), ("activation_bytes", 1.1)):
                for kind, plan in plans.items():
                    table.row(f"{name} {kind} {field}, against baked", plan[field], baked[field], "MB", target)
            for field in ("attention_copies", "weight_copies", "unfused_attention"):
                table.none(f"{name} {field}", *(plan[field] for plan in (baked, *plans.values())))
            if model == "sd15":
                pinned = {name: [best] * 3 for name, (_, best, _) in conventional.UNET.items()}
                dynamic, static = (
                    usual_kernels(args.onnx, gpu, each, work / "plan") for each in (conventional.UNET, pinned)
                )
                table.row(f"{name} baked kernels, against the recipe", baked["kernels"], len(dynamic), "", 0.95)
                ours, theirs = baked["kinds"].get("scalar", 0), count_by_kind(dynamic).get("scalar", 0)
                table.row(
                    f"{name} the same, less scalar steps", baked["kernels"] - ours, len(dynamic) - theirs, "", 0.95
                )
                moved = sum(kernel.bytes for kernel in static)
                table.row(f"{name} baked bytes moved, against the recipe", baked["bytes_moved"], moved, "MB", 0.96)
    return table.missed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag, default in {"--gpu": "sm86,sm89", "--models": "sd15,sdxl", "--onnx": None}.items():
        parser.add_argument(flag, default=default)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), parser.parse_args()))
