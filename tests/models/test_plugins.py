import shutil
import subprocess
from pathlib import Path

import pytest
import torch

import engine_builder as eb
from tests.models.test_folders import keys
from tests.support.stock import LEAST_PSNR, agreement, stock_pipeline

SEAMLESS = Path(__file__).parents[2] / "plugins/seamless.py"
NOTHING = "def rewrite(graph, part):\n    pass\n"


@pytest.mark.slow
def test_seamless_matches_circular_padding(built, model):
    stock = stock_pipeline(model, "img2img")
    with built(plugins=[SEAMLESS], swappable=True).load("onnx") as loaded:
        assert agreement(loaded.pipeline("img2img"), stock, "img2img") < 30
        for layer in (*stock.unet.modules(), *stock.vae.modules()):
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"
        assert agreement(loaded.pipeline("img2img"), stock, "img2img") >= LEAST_PSNR


def test_a_plugins_bytes_are_in_the_keys_of_its_parts(model, tmp_path):
    copy, base, seamless = (
        shutil.copy(SEAMLESS, tmp_path / "other name.py"),
        keys(model),
        keys(model, plugins=[SEAMLESS]),
    )
    assert [part for part in base if base[part] == seamless[part]] == ["text_encoder"]
    assert keys(model, plugins=[copy]) == seamless
    copy.write_text(copy.read_text() + "# edited\n")
    assert keys(model, plugins=[copy])["unet"] != seamless["unet"]


def test_editing_what_a_plugin_imports_is_a_miss(model, tmp_path):
    (tmp_path / "p.py").write_text(f"import numpy\nimport first\n{NOTHING}")
    (tmp_path / "first.py").write_text("from second import SCALE")
    (tmp_path / "second.py").write_text("SCALE = 1")
    before = keys(model, plugins=[tmp_path / "p.py"])
    (tmp_path / "second.py").write_text("SCALE = 2")
    assert keys(model, plugins=[tmp_path / "p.py"])["unet"] != before["unet"]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("def rewrite(:", eb.InputError, "must be Python"),
        ("x = 1", eb.InputError, "must define rewrite"),
        (f"PARTS = ['vae']\n{NOTHING}", eb.InputError, "PARTS has 'vae'"),
        (f"LIBRARIES = find()\n{NOTHING}", eb.InputError, "plain lists"),
        (f"LIBRARIES = ['absent.so']\n{NOTHING}", eb.InputError, "cannot read .*absent.so"),
        (f"LIBRARIES = ['p.py']\n{NOTHING}", eb.UnsupportedSystemError, "TensorRT-RTX cannot use"),
        ("def rewrite(graph, part):\n    1 / 0", eb.BuildError, "p.py raised ZeroDivisionError"),
        (
            "def rewrite(graph, part):\n    graph.outputs[0].name = 'x'",
            eb.BuildError,
            "changed the graph's inputs or outputs",
        ),
    ],
    ids=range(8),
)
def test_a_bad_plugin_is_named(store, model, tmp_path, source, error, message):
    (tmp_path / "p.py").write_text(source)
    with pytest.raises(error, match=message):
        eb.ensure(eb.Spec(model, parts="vae_encoder", plugins=[tmp_path / "p.py"]))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_libraries_are_keyed_stored_and_loaded(machine, store, model, tmp_path):
    def compile_library(number):
        source = f"int getCreators() {{ return {number}; }}"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libmine.so"], input=source, text=True, check=True
        )

    machine.install_tensorrt()
    (tmp_path / "p.py").write_text(f"LIBRARIES = ['libmine.so']\n{NOTHING}")
    spec = eb.Spec(model, parts="vae_encoder", min_size=64, plugins=[tmp_path / "p.py"])
    compile_library(1)
    engines = eb.ensure(spec)
    compile_library(2)
    assert eb.find(spec) is None
    (tmp_path / "libmine.so").unlink()
    for _ in range(2):
        engines.load().close()
    ((stored, _),) = engines["vae_encoder"].libraries
    _build, _trial, *loads = machine.calls("library")
    assert loads == [[str(stored)]] and stored.parent == store.blobs
