"""Time, memory and disk of a command and all its children."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time

import psutil

from tests.support.command import COMMAND


def measure(*command, sample=True):
    """Peak memory is the largest sum of resident sets, mapped files included, sampled 20 times a second."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=log)
        while sample and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(p.memory_info().rss for p in [root, *root.children(recursive=True)]))
            time.sleep(0.05)
        status = process.wait()
        seconds = time.perf_counter() - started
        out.seek(0), log.seek(0)
        if status:
            sys.exit(log.read()[-3000:])
        return {"seconds": seconds, "memory": peak, "out": out.read(), "log": log.read()}


def trt_build(*args, sample=True):
    result = measure(*COMMAND, *args, "--json", sample=sample)
    return result | json.loads(result["out"])


def disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class Table:
    def __init__(self):
        self.missed = False
        print(f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 1e9:.0f} GB of RAM\n")
        print("| Measure | trt-build | Baseline | Ratio | Target |\n|---|---|---|---|---|")

    def row(self, name, ours, theirs, unit, target):
        scale = {"GB": 1e9, "MB": 1e6, "ms": 1e-3, "us": 1e-6}.get(unit, 1)
        met = ours / theirs <= target
        self.missed |= not met
        figures = " | ".join(f"{value / scale:.4g} {unit}" for value in (ours, theirs))
        print(f"| {name} | {figures} | {ours / theirs:.3g} | {target}{'' if met else ' MISSED'} |", flush=True)

    def none(self, name, *counts):
        self.missed |= any(counts)
        print(f"| {name} | {', '.join(map(str, counts))} | | | none{' MISSED' if any(counts) else ''} |", flush=True)
