"""Many models and large ones: python -m tests.benchmarks.models [SD15 SDXL]

With no arguments, it writes the models with random weights. It needs 22 GB of RAM and 45 GB of disk.
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import engine_builder as eb
from tests.benchmarks.build import RANGES
from tests.benchmarks.measure import Table, disk, measure, trt_build
from tests.support.command import statuses
from tests.support.models import lora_pairs, weights_path, write_folder, write_kohya


def fine_tunes(table, work, model):
    measure(sys.executable, "-m", "tests.benchmarks.conventional", model, work / "usual", sample=False)
    usual = disk(work / "usual")
    shutil.rmtree(work / "usual")
    copy = shutil.copytree(model, work / "tuned")
    for number in range(10):
        with weights_path(copy, "unet").open("r+b") as file:
            file.seek(-2, 2)
            file.write(bytes([number, 0]))
        result = trt_build(copy, *RANGES, "--swappable", "--cache-dir", work / "cache", sample=False)
        assert set(statuses(result).values()) == {"cached" if number else "built"}
    table.row(
        "Ten fine-tunes, swappable: disk, against ten conventional builds", disk(work / "cache"), 10 * usual, "GB", 0.02
    )


def lora_change(table, work, model):
    baked = trt_build(model, *RANGES, "--parts", "unet", "--cache-dir", work / "cache", sample=False)
    pairs = [lora_pairs("sd15", seed, layers=r"attn|\.ff\.|mlp", rank=32) for seed in (0, 1)]
    loras, samples = [write_kohya(work / f"{index}.safetensors", pair) for index, pair in enumerate(pairs)], []
    with eb.find(eb.Spec(model, swappable=True, backend="rtx"), work / "cache").load("onnx") as loaded:
        for lora in loras * 3:
            started = time.perf_counter()
            loaded.swap(loras=[lora])
            samples.append(time.perf_counter() - started)
    table.row(
        "A rank-32 LoRA change, against a baked UNet build", statistics.median(samples), baked["seconds"], "s", 0.023
    )


def sdxl(table, work, model):
    for kind, flags, limit in (("swappable", ["--swappable"], 3e9), ("baked", [], 20e9)):
        result = trt_build(model, *flags, "--backend", "rtx", "--cache-dir", work / kind)
        label = f"SDXL, {kind} ({result['seconds']:.0f} s, {disk(work / kind) / 1e9:.2f} GB of disk)"
        table.row(f"{label}: peak RAM, against its limit", result["memory"], limit, "GB", 1)


def main(work, models):
    small, large = models or [write_folder(work / kind, kind) for kind in ("sd15", "sdxl")]
    table = Table()
    sdxl(table, work, large)
    fine_tunes(table, work, small)
    lora_change(table, work, small)
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), sys.argv[1:]))
