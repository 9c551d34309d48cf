"""Building full-size SD 1.5, against the conventional recipe: python -m tests.benchmarks.build [MODEL FINE_TUNE]

With no arguments, it writes two models with random weights. It needs 16 GB of RAM and 15 GB of disk.
"""

import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measure import Table, disk, measure, trt_build
from tests.support.command import statuses
from tests.support.models import write_folder

RANGES = ("--min", 256, "--max", 1024, "--batch", 16, "--backend", "rtx")


def main(work, models):
    first, second = models or [write_folder(work / f"model{seed}", "sd15", seed) for seed in (0, 1)]
    usual = measure(sys.executable, "-m", "tests.benchmarks.conventional", first, work / "usual")
    usual_disk = disk(work / "usual")
    shutil.rmtree(work / "usual")
    table, options = Table(), (*RANGES, "--cache-dir", work / "cache")
    cold = trt_build(first, *options)
    table.row("First build: time", cold["seconds"], usual["seconds"], "s", 0.28)
    table.row("First build: peak RAM", cold["memory"], usual["memory"], "GB", 0.5)
    table.row("First build: disk", disk(work / "cache"), usual_disk, "GB", 0.4)
    small = trt_build("sd15", *RANGES, "--swappable", "--cache-dir", work / "sd15", sample=False)["seconds"]
    table.row("First swappable build: time", small, usual["seconds"], "s", 0.15)
    large = trt_build("sdxl", "--backend", "rtx", "--swappable", "--cache-dir", work / "sdxl", sample=False)["seconds"]
    table.row("The same for SDXL, against SD 1.5", large, small, "s", 2.5)
    tuned = trt_build(second, *options)
    assert "export" not in tuned["log"] and statuses(tuned)["vae_decoder"] == "cached" != statuses(tuned)["unet"]
    table.row("Second fine-tune: time", tuned["seconds"], usual["seconds"], "s", 0.3)
    hit = statistics.median(trt_build(first, *options, "--no-build", sample=False)["seconds"] for _ in range(7))
    torch = statistics.median(measure(sys.executable, "-c", "import torch", sample=False)["seconds"] for _ in range(7))
    table.row("Cache hit, against `import torch`", hit, torch, "s", 0.5)
    return table.missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder), sys.argv[1:]))
