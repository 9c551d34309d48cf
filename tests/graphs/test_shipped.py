"""The graphs in the package are those that an export gives, and building from them needs no torch."""

import lzma
import re
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from engine_builder.cache.jobs import SHIPPED_GRAPHS, graph_key, shipped_graph_path
from engine_builder.diagnostics.random_models import write_random_model
from engine_builder.graphs.export import export
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks import clip
from engine_builder.models.networks.unet import UNet
from tests.graphs.ship_graphs import exported, stock
from tests.graphs.test_revision import fingerprint
from tests.support.command import run_process

ROOT = Path(__file__).parents[2]
ONLY = """
import importlib.metadata, re, sys

def name(text):
    return re.match(r"[\\w.-]+", text)[0].lower().replace("_", "-")

allowed, todo = {"trt-build"}, %r
while todo:
    if (package := name(todo.pop())) not in allowed:
        allowed.add(package)
        for found in importlib.metadata.distributions(name=package):
            todo += [each for each in found.requires or () if "extra ==" not in each]
owners = importlib.metadata.packages_distributions()

class Absent:
    def find_spec(self, module, path, target=None):
        if module in owners and not allowed & set(map(name, owners[module])) and module != "engine_builder":
            raise ModuleNotFoundError(module, name=module)

sys.meta_path.insert(0, Absent())
assert not allowed & {"torch", "diffusers", "transformers"}
"""


def test_every_stock_graph_is_shipped_in_under_3_mb():
    assert set(SHIPPED_GRAPHS.glob("*.xz")) == {shipped_graph_path(graph_key(*pair)) for pair in stock()}, (
        "run ship_graphs"
    )
    assert sum(path.stat().st_size for path in SHIPPED_GRAPHS.iterdir()) < 3_000_000


@pytest.mark.slow
@pytest.mark.parametrize("network", [FAMILIES["sdxl"].networks["text_encoder_2"], FAMILIES["sd15"].miniature["unet"]])
def test_a_shipped_graph_is_what_an_export_gives(tmp_path, monkeypatch, network):
    """The UNet is traced block by block here, so this also shows that the shipped one's copies are right."""
    monkeypatch.setattr(UNet, "BLOCKS", ())
    (tmp_path / "shipped.onnx").write_bytes(
        lzma.decompress(shipped_graph_path(graph_key(network, "fp16")).read_bytes())
    )
    assert fingerprint(tmp_path / "shipped.onnx") == fingerprint(exported(network, "fp16", tmp_path))


def test_equal_blocks_are_traced_once(tmp_path, monkeypatch):
    calls, attend = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or attend(*a, **k)
    )
    export(clip.Clip(hidden_size=32, num_attention_heads=2, num_hidden_layers=6), "fp16", tmp_path / "raw.onnx")
    assert len(calls) == 1


@pytest.mark.parametrize("swappable", [False, True])
def test_dockers_build_stage_has_all_that_a_stock_architecture_needs(tmp_path, swappable):

    text = (ROOT / "Dockerfile").read_text()
    listed = re.search(r"--no-deps /source && pip install --no-cache-dir ((?:.*\\\n)*.*)", text)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(ONLY % re.findall(r'[a-z][^\s"]*', listed[1]))
    family = FAMILIES["sd15"]
    model = write_random_model(replace(family.published("small"), networks=family.miniature), tmp_path / "small", 0)
    options = ["--swappable", "--parts", "unet"] if swappable else ["--parts", "text_encoder,vae_decoder"]
    env = {"PYTHONPATH": f"{tmp_path / 'site'}{';' if sys.platform == 'win32' else ':'}{ROOT}"}
    weights = re.search(r"--backend rtx (\S+) --out", text)[1]
    done = run_process("bundle", model, *options, "--gpu", "sm89", weights, "--out", tmp_path / "out", env=env)
    assert "export" not in done.stderr and "sitecustomize" not in done.stderr and any((tmp_path / "out").glob("*.plan"))
