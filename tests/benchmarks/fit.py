"""What a memory verdict costs, and how near it comes to the builder: python -m tests.benchmarks.fit [--time-only]"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from engine_builder.builder.resolution import resolve
from engine_builder.cache.store import Store
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.shapes import shape_at
from engine_builder.models.networks.working_memory import PlanKind, activation_bytes
from engine_builder.models.opener import ModelOpener
from engine_builder.models.spec import Spec
from tests.benchmarks.measure import Table, trt_build
from tests.support.builder_memory import reported_activation_bytes

LAYERS = 3


class Case(NamedTuple):
    model: str
    part: str
    size: int | None = None
    precision: str | None = None
    gpu: str | tuple = "sm89"
    swappable: bool = True
    static: bool = False

    def __str__(self):
        words = (
            self.model,
            self.part,
            self.size,
            self.precision,
            self.gpu or "portable",
            not self.swappable and "baked",
            self.static and "static",
        )
        return " ".join(str(word) for word in words if word)


CASES = [
    Case("sd15", "text_encoder"),
    Case("sd15", "unet"),
    Case("sd15", "unet", static=True),
    Case("sd15", "unet", swappable=False),
    Case("sd15", "vae_decoder", gpu=(), swappable=False),
    Case("sd15", "vae_encoder", 768),
    Case("sdxl", "unet"),
    Case("sdxl", "vae_decoder", swappable=False),
    Case("sdxl", "vae_decoder", 1536, swappable=False),
    Case("sdxl", "vae_encoder", gpu=()),
    Case("flux-dev", "text_encoder_2"),
    Case("flux-dev", "transformer"),
    Case("flux-dev", "transformer", 1536, gpu=()),
    Case("flux-dev", "transformer", precision="fp8"),
    Case("flux-dev", "vae_decoder", gpu="sm86"),
    Case("flux-dev", "vae_decoder", 1280, gpu=()),
    Case("flux-dev", "vae_decoder", 2048),
    Case("flux-dev", "vae_decoder", static=True),
    Case("sd35-medium", "transformer"),
    Case("sd35-large", "transformer", 768, "int8", gpu="sm86"),
    Case("flux2-klein", "transformer", precision="fp8", gpu=()),
]


class Figures(NamedTuple):
    weight_bytes: int
    builder_bytes: int
    """The activation memory that the builder reports."""
    estimated_bytes: int


def builder_and_estimate(case, store):
    """The builder gives the memory of a plan's largest shape, so the plan's range ends at the size that is estimated.

    A transformer or T5 is built at full width with a few layers, since all its layers reuse the same memory.
    """
    size = case.size or FAMILIES[case.model].sides.opt
    options = {"precision": case.precision, "gpu": case.gpu, "parts": case.part}
    options |= {"static": True} if case.static else {"max_size": size}
    spec = Spec(case.model, swappable=True, opt_size=size, **options)
    job = resolve(spec, ModelOpener(store.memo), download=False).jobs[case.part]
    kind = PlanKind(job.precision, case.swappable, portable=len(job.target.capabilities) > 1, static=case.static)
    depths = {name: LAYERS for name in ("num_layers", "num_single_layers") if hasattr(job.network, name)}
    shallow = replace(job, network=replace(job.network, **depths), swappable=case.swappable)
    reported = reported_activation_bytes(store, shallow)
    return Figures(job.weight_bytes, reported, activation_bytes(job.network, shape_at(job.profiles[0], "max"), kind))


def timing(table, work):
    cache = ("--swappable", "--cache-dir", work / "cache")
    trt_build("sd15", *cache, sample=False)
    commands = {"hit": ("sd15",)} | {model: (model, "--dry-run", "--vram=12GB") for model in ("sd15", "flux-dev")}
    seconds = {name: [] for name in commands}
    for name in [*commands] * 9:
        result = trt_build(*commands[name], *cache, sample=False)
        assert name == "hit" or result["memory"]["way"]
        seconds[name].append(result["seconds"])
    hit = statistics.median(seconds.pop("hit"))
    for model, times in seconds.items():
        table.row(
            f"A dry run of {model} with its verdict, against a hit of sd15", statistics.median(times), hit, "ms", 2
        )


def accuracy(table, work):
    too_low = 0
    for case in CASES:
        weights, reported, estimated = builder_and_estimate(case, Store(work / "cache"))
        name = f"{case}: weights and activations (activations alone: {estimated / reported:.2f}x)"
        table.row(name, weights + estimated, weights + reported, "GB", 1.2)
        too_low += estimated < reported
    table.none("Estimates below the builder's figure", too_low)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--time-only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        table = Table()
        timing(table, Path(folder))
        if not args.time_only:
            accuracy(table, Path(folder))
        sys.exit(table.missed)
