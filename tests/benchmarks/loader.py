"""What the loader adds to a UNet step, with no GPU: python -m tests.benchmarks.loader

Python time: the full-size SD 1.5 UNet at 512x512 with guidance, on stand-ins for TensorRT and CUDA that do nothing. It
includes the tensor copies, made on the CPU, and leaves out the time inside real CUDA and TensorRT calls.
Scratch: activation memory as the builder reports it, for a swappable plan over a baked one.
"""

import contextlib
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import tensorrt_rtx
import torch
from msgspec.structs import replace

import engine_builder as eb
from engine_builder.plans.bindings import tensorrt_logger
from engine_builder.runtime import device, loaded_plan, tensorrt_runner
from engine_builder.runtime.activations import Activations
from engine_builder.runtime.part import Part
from engine_builder.runtime.reference import example_inputs
from tests.benchmarks.idle_gpu import Idle
from tests.benchmarks.measure import Table
from tests.support.models import write_folder

AXES = {"batch": 2, "width": 512, "height": 512, "tokens": 77}


def python_time(engine, spec):
    trt, cuda = Idle(), Idle()
    cuda.device = cuda.stream = contextlib.nullcontext
    context = trt.Runtime.deserialize_cuda_engine.create_execution_context
    context.update_device_memory_size_for_shapes = lambda: 256
    context.get_tensor_shape = lambda name: engine.outputs[0].shape(AXES)
    with (
        mock.patch.multiple(device, cuda=cuda, torch_device=lambda index: torch.device("cpu")),
        mock.patch.multiple(
            loaded_plan,
            import_builder=lambda target: trt,
            tensorrt_logger=lambda trt: tensorrt_logger(tensorrt_rtx),
        ),
    ):
        gpu = device.Device(0)
        runner = tensorrt_runner.TensorRtRunner(engine, gpu, Activations(gpu), None)
        for weight in engine.weight_inputs:
            runner.set_weight(weight, torch.zeros(weight.shape, dtype=torch.half))
        unet, inputs = (
            Part(engine, runner, spec, threading.RLock()),
            example_inputs(engine.network, engine.precision, AXES, gpu.torch),
        )
        inputs["timestep"], samples = torch.tensor(500), []
        for _ in range(5000):
            started = time.perf_counter()
            unet(**inputs)
            samples.append(time.perf_counter() - started)
    return statistics.median(samples)


def main(work, models):
    model = models[0] if models else write_folder(work / "model", "sd15")
    table, reported = Table(), {}
    for label, options in {
        "64 px": {"static": True, "opt_size": 64},
        "512 px": {"static": True},
        "1024 px, batch 16": {"batch": 16},
    }.items():
        specs = [
            eb.Spec(model, parts="unet", backend="rtx", swappable=swappable, **options) for swappable in (False, True)
        ]
        engines = [eb.ensure(spec, work / "cache")["unet"] for spec in specs]
        reported[label] = [engine.activation_bytes for engine in engines]
    for engine, spec in zip(engines, specs, strict=True):
        for backend in ("rtx", "tensorrt"):
            seconds = python_time(replace(engine, target=replace(engine.target, backend=backend)), spec)
            table.row(
                f"Python time a call, {'swappable' if spec.swappable else 'baked'}, {backend}", seconds, 100e-6, "us", 1
            )
    table.row("Extra scratch of a swappable UNet, 64 px", reported["64 px"][1] - reported["64 px"][0], 100e6, "MB", 1)
    for label, (baked, swappable) in reported.items():
        print(f"Activations at {label}: baked {baked / 1e6:.0f} MB, swappable {swappable / 1e6:.0f} MB")
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), sys.argv[1:]))
