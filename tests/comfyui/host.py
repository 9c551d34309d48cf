"""A real ComfyUI on loopback, with the nodes installed in either of the documented ways."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
import types
from pathlib import Path

import httpx
import torch

from tests.comfyui import fetch

CHECKOUT = Path(__file__).parents[2]
INSTALLER = CHECKOUT / "engine_builder/comfyui/install.py"
RUN = object()
"""In a workflow, the number of this run."""


def checkout(work):
    """None if there is no ComfyUI to test with."""
    if named := os.environ.get("COMFYUI"):
        return Path(named)
    if not (fetch.ARCHIVE.exists() and fetch.SITE.exists()):
        return None
    assert hashlib.sha256(fetch.ARCHIVE.read_bytes()).hexdigest() == fetch.SHA256
    with tarfile.open(fetch.ARCHIVE) as archive:
        archive.extractall(work, [each for each in archive if each.name.startswith(fetch.INSIDE)], filter="data")
    return work / fetch.INSIDE


class Node:
    """One output of a node. ``node[1]`` is its second."""

    def __init__(self, kind, output=0, /, **inputs):
        self.kind, self.output, self.inputs = kind, output, inputs

    def __getitem__(self, output):
        return Node(self.kind, output, **self.inputs)

    def link(self, graph, run):
        inputs = {
            name: value.link(graph, run) if isinstance(value, Node) else run if value is RUN else value
            for name, value in self.inputs.items()
        }
        described = {"class_type": self.kind, "inputs": inputs}
        name = hashlib.sha256(repr(described).encode()).hexdigest()[:12]
        graph[name] = described
        return [name, self.output]


class Host:
    def __init__(self, base, client, process):
        self.base, self.client, self.process = base, client, process
        self._runs = itertools.count()

    def log(self):
        return (self.base / "log").read_text(errors="replace")

    def submit(self, graph):
        answer = self.client.post("/prompt", json={"prompt": graph})
        assert answer.status_code == 200, answer.text
        return answer.json()["prompt_id"]

    def wait(self, ready):
        deadline = time.monotonic() + 600
        while not (value := ready()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()[-3000:]
            time.sleep(0.02)
        return value

    def history(self, prompt):
        return self.wait(lambda: self.client.get(f"/history/{prompt}").json())[prompt]

    def run(self, node, meanwhile=lambda: None):
        """``value`` is the node's output, or else ``error`` says why there is none."""
        graph, run, start = {}, next(self._runs), len(self.log())
        name, _ = Node("Keep", value=node, run=RUN).link(graph, run)
        prompt = self.submit(graph)
        meanwhile()
        history = self.history(prompt)
        ending, details = history["status"]["messages"][-1]
        result = types.SimpleNamespace(log=self.log()[start:], error=details.get("exception_message", ending))
        result.statuses = [json.loads(text) for text in re.findall(r"STATUS (.*)", result.log)]
        result.status = "".join(result.statuses[-1:])
        if ending == "execution_success":
            vars(result).update(history["outputs"][name]["state"][0], error=None)
            result.value = torch.load(self.base / f"output/{run}.pt")
        return result


@contextlib.contextmanager
def started(source, base, cache, cloned=False):
    for folder in ("custom_nodes", "web", "output"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    for name in ("probe.py", "small_transformers.py", "streaming.py", "newer.py"):
        shutil.copy(Path(__file__).with_name(name), base / "custom_nodes")
    env = os.environ | {"PYTHONPATH": str(fetch.SITE), "TRT_BUILD_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}
    if cloned:
        shutil.copytree(CHECKOUT, base / "custom_nodes/trt-build", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    else:
        offline = env | {"PIP_NO_INDEX": "1"}
        subprocess.run([sys.executable, INSTALLER, base], env=offline, check=True, capture_output=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, source / "main.py", "--cpu", "--listen", "127.0.0.1", "--port", str(port)]
    command += ["--disable-api-nodes", "--front-end-root", base / "web", "--base-directory", base]
    command += ["--database-url", "sqlite:///:memory:", "--cache-lru", "100"]
    with (
        (base / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=env | {"PYTHONUNBUFFERED": "1"}, cwd=base) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            host = Host(base, client, process)
            host.wait(lambda: "To see the GUI" in host.log())
            yield host
        finally:
            process.kill()
