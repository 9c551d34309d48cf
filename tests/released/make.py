"""Record a release, with its code installed: python -m tests.released.make FOLDER

The files in this folder were recorded from commit 51d0be8, those in ``second`` from 85a5f96, and those in ``third``
from 40010f7. A later release adds a folder, and edits no stored file. Any archive that ``archives.py`` lists and that
is missing is made. Of the new ``interface.txt``, move the lines that the docs show into the one in this folder.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import engine_builder
from tests.comfyui.host import checkout, started
from tests.doubles.machine import Machine
from tests.released.archives import ARCHIVES, pack
from tests.released.interface import interface
from tests.released.keys import keys_of, second_requests, write_models
from tests.released.nodes import node_lines


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def write_keys(path, work):
    write_models(work / "models", work)
    with pytest.MonkeyPatch.context() as patch, Machine(work / "machine", work / "recordings", patch) as machine:
        patch.setenv("TRT_BUILD_CACHE", str(work / "empty"))
        keys = keys_of(second_requests(), machine, work / "models", patch)
    lines = [f"{json.dumps(request)}: {json.dumps(parts)}" for request, parts in keys.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(out, work):
    out.mkdir()
    for name, path in ARCHIVES.items():
        if not path.exists():
            pack(name, work / f"making-{name}")
    write_lines(out / "interface.txt", interface(work))
    write_keys(out / "keys.json", work)
    with started(checkout(work), work / "comfyui", work / "empty") as host:
        write_lines(out / "nodes.txt", node_lines(host))
    shutil.copytree(Path(engine_builder.__file__).parents[1] / "example_workflows", out / "workflows")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).absolute(), Path(folder))
