"""Record a release, with its code installed: python -m tests.released.make FOLDER

The files in this folder were recorded from commit 51d0be8. A later release adds files, and edits none.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.doubles.machine import Machine
from tests.released.interface import interface
from tests.released.keys import all_keys
from tests.support.command import run
from tests.support.models import CONFIGS, FLAT, write_controlnet, write_folder
from tests.support.stock import picture

REQUEST = ("--min", 64, "--max", 128, "--gpu", "sm89", "--cache-dir", "cache")
ORDER = ("--prompt", "a cat", "--size", "96x64", "--steps", 2, "--seed", 1, "--runtime", "onnx")


def baked():
    CONFIGS["stored"] = CONFIGS["tiny"] | {"unet": CONFIGS["tiny"]["unet"] | FLAT}
    write_folder(Path("model"), "stored")
    run("bundle", "model", *REQUEST, "--out", "bundle")
    run("model", *REQUEST, "--swappable", "--parts", "text_encoder")
    run("pin", "model", "--cache-dir", "cache")
    run("generate", "bundle", *ORDER, "--out", "image.png")


def swappable():
    """SDXL with a ControlNet, which between them have every kind of network."""
    write_folder(Path("model"), "flatxl")
    write_controlnet(Path("net"), "flatxl")
    picture().save("edges.png")
    run("bundle", "model", *REQUEST, "--swappable", "--controlnet", "net", "--out", "bundle")
    run("generate", "bundle", *ORDER, "--control-image", "edges.png", "--out", "image.png")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def store(fill, folder, out):
    folder.mkdir()
    os.chdir(folder)
    fill()
    shutil.rmtree("cache/v1/memo", ignore_errors=True)  # it describes files of this machine
    with tarfile.open(out, "x:xz", preset=9) as archive:
        for name in ("cache", "bundle", *sorted(Path().glob("*.png"))):
            archive.add(name, filter=anonymous)


def main(out, work):
    out.mkdir()
    store(swappable, work / "swappable", out / "format-1-swappable.tar.xz")
    (out / "interface.txt").write_text("".join(f"{line}\n" for line in sorted(interface(work / "swappable", work))))
    with pytest.MonkeyPatch.context() as patch, Machine(work / "machine", work / "recordings", patch) as machine:
        patch.setenv("TRT_BUILD_CACHE", str(work / "empty"))
        lines = [f"{json.dumps(name)}: {json.dumps(keys)}" for name, keys in all_keys(machine, work, patch).items()]
    (out / "keys.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    store(baked, work / "baked", out / "format-1.tar.xz")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))
