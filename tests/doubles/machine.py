"""Puts the doubles in ``site`` in place of the driver and the TensorRT packages."""

import importlib
import inspect
import json
import os
import shutil
import sys
from pathlib import Path

from engine_builder.plans.target import detect_gpus

SITE = Path(__file__).with_name("site")
ADA = {"name": "NVIDIA GeForce RTX 4090", "major": 8, "minor": 9, "sms": 128}
AMPERE = {"name": "NVIDIA GeForce RTX 3090", "major": 8, "minor": 6, "sms": 82}
HOPPER = {"name": "NVIDIA H100", "major": 9, "minor": 0, "sms": 132}
TURING = {"name": "Tesla T4", "major": 7, "minor": 5, "sms": 40}
_REPLACED = ("pynvml", "cuda", "tensorrt", "tensorrt_rtx")


def state():
    return json.loads(Path(os.environ["PRETEND_MACHINE"]).read_text())


def memory_of(gpu):
    return gpu.get("gib", 24) * 2**30


def note(*call):
    """Record a call, from any process, for the test to look at."""
    with open(os.environ["PRETEND_MACHINE"] + ".calls", "a") as file:
        print(json.dumps(call), file=file)


class Machine:
    def __init__(self, folder, recordings, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.state = {"gpus": [ADA], "driver": "580.65.06", "cuda": 13000, "recordings": str(recordings), "fault": None}
        folder.mkdir()
        recordings.mkdir(exist_ok=True)

    def __enter__(self):
        from engine_builder.runtime import device
        from tests.doubles import torch_cuda

        self.real = self._take_modules()
        self.monkeypatch.setenv("PRETEND_MACHINE", str(self.folder / "state.json"))
        self.monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (self.folder, SITE, SITE.parents[2]))))
        self.monkeypatch.syspath_prepend(SITE)
        self.monkeypatch.syspath_prepend(self.folder)
        self.set()
        torch_cuda.install(device, self.monkeypatch.setattr)
        return self

    def __exit__(self, *error):
        self._take_modules()
        sys.modules.update(self.real)
        inspect._filesbymodname.pop("cuda", None)  # inspect fails on a module that had a file and now has none
        detect_gpus.cache_clear()

    def _take_modules(self):
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in _REPLACED}

    def set(self, **changes):
        self.state |= changes
        (self.folder / "state.json").write_text(json.dumps(self.state))
        detect_gpus.cache_clear()

    def install_tensorrt(self, version="11.4.0.106", imports_as=None):
        for old in self.folder.glob("*.dist-info"):
            shutil.rmtree(old)
        info = self.folder / f"tensorrt_cu13_bindings-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: tensorrt_cu13_bindings\nVersion: {version}\n")
        self.set(tensorrt=imports_as or version)
        sys.modules.pop("tensorrt", None)
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder().invalidate_caches()

    def calls(self, name):
        path = self.folder / "state.json.calls"
        calls = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [call[1:] for call in calls if call[0] == name]
