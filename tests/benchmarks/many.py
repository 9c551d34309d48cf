"""A large models folder, and requests that wait together: python -m tests.benchmarks.many"""

import os
import resource
import shutil
import statistics
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from engine_builder.models.families.registry import FAMILIES
from tests.benchmarks.measure import Table, trt_build
from tests.cli.test_collections import sparse_checkpoint
from tests.support.command import run_here
from tests.support.models import lora_pairs, write_folder, write_kohya
from tests.support.service import Service

ALIASES = ("sd15", "sd21", "sdxl")


def write_collection(folder, count, templates):
    """Half checkpoints and half LoRAs, each a file of its own, at full size. Only the headers take room."""
    folder.mkdir()
    for number in range(count):
        with (
            templates[number % len(templates)].open("rb") as source,
            (folder / f"{number}.safetensors").open("wb") as copy,
        ):
            length = source.read(8)
            copy.write(length + source.read(int.from_bytes(length, "little")))
            copy.truncate(os.fstat(source.fileno()).st_size)
    return folder


def planning(table, work):
    templates = [sparse_checkpoint(work / f"{alias}.safetensors", alias) for alias in ALIASES]
    templates += [write_kohya(work / f"{alias}-lora.safetensors", lora_pairs(alias)) for alias in ALIASES]
    folders = [write_collection(work / f"of{count}", count, templates) for count in (500, 50)]
    seconds = {folder: [] for folder in folders}
    for folder in folders * 3:
        result = trt_build(folder, "--dry-run", "--cache-dir", work / "empty", sample=False)
        assert {each["kind"] for each in result["files"]} == {"model", "LoRA"} and not result["counts"]["failed"]
        assert len(result["parts"]) <= sum(len(FAMILIES[alias].networks) for alias in ALIASES)
        seconds[folder].append(result["seconds"])
        shutil.rmtree(work / "empty", ignore_errors=True)
    table.row("Planning 500 files, against 50", *map(statistics.median, seconds.values()), "s", 12)

    def brought_in():
        """Bytes that were read, and pages that were first touched, as those of a mapped file would be."""
        return psutil.Process().io_counters().read_chars + 4096 * resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    before = brought_in()
    run_here("build", folders[0], "--dry-run", "--cache-dir", work / "empty")
    whole = sum(path.stat().st_size for path in folders[0].iterdir())
    table.row("Bytes read or touched, against the files' size", brought_in() - before, whole, "GB", 0.01)


def batching(table, work):
    (work / "models").mkdir()
    write_folder(work / "models/small", "tiny", 0)
    service = Service("--models-dir", work / "models", "--cache-dir", work / "cache")
    gate = threading.Barrier(8)

    def ask(seed):
        service.post("/generate", model="small", prompts=[f"barn {seed}"], size=128, steps=20, seed=seed)

    def calls(work):
        before = service.metric("calls_total", part="unet")
        list(work())
        return service.metric("calls_total", part="unet") - before

    try:
        ask(0)
        alone = calls(lambda: map(ask, range(8)))
        with ThreadPoolExecutor(8) as pool:
            together = max(calls(lambda: pool.map(lambda _: ask(gate.wait()), range(8))) for _ in range(5))
    finally:
        service.stop()
    table.row("Denoiser calls for 8 requests at once, against one by one", together, alone, "calls", 0.25)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        table = Table()
        planning(table, Path(folder))
        batching(table, Path(folder))
        sys.exit(table.missed)
