import ast
import importlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import engine_builder as eb
from engine_builder.builder.steps import MIN_EXPORTER_VERSIONS
from engine_builder.cli.recipe import read_recipe
from tests.support.command import run_process

HEAVY = {"torch", "diffusers", "transformers", "onnx", "tensorrt", "tensorrt_rtx", "huggingface_hub", "numpy", "rich"}


def test_each_public_name_is_at_run_time_what_a_type_checker_takes_it_for():
    """The names are imported on use, from a list of modules that is apart from the imports for type checkers."""
    (block,) = (node for node in ast.parse(Path(eb.__file__).read_text()).body if isinstance(node, ast.If))
    declared = {
        alias.name: getattr(importlib.import_module(statement.module), alias.name)
        for statement in block.body
        for alias in statement.names
    }
    assert {name: getattr(eb, name) for name in eb.__all__} == declared


def test_a_hit_imports_nothing_heavy_and_opens_no_socket(built, model, shared):
    built()
    built()  # The digest of a file that has only just been written is not remembered.
    program = """
import sys
import tomllib
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo", "subprocess.Popen") and 1 / 0)
from engine_builder.cli.main import main
try:
    main()
finally:
    print(*sys.modules)
"""
    options = [model, "--min", "8", "--batch", "2", "--gpu", "sm89", "--cache-dir", shared / "cache"]
    result = subprocess.run([sys.executable, "-c", program, *options], capture_output=True, text=True, check=True)
    assert result.stdout.count(": cached") == 4
    assert not HEAVY & set(result.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[1].glob("engines/sd*.toml")), ids=lambda path: path.name)
def test_shipped_recipes_resolve(path):
    assert {"text_encoder", "unet", "vae_decoder"} <= eb.explain(eb.Spec(**read_recipe(path))).keys()


def without(*packages):
    """A program's first lines, after which these packages cannot be imported."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages}))\nimport engine_builder as eb\n"


def test_loading_and_calling_need_neither_diffusers_nor_transformers(built, model, shared):
    built(swappable=True)
    program = (
        without("diffusers", "transformers")
        + """
import pytest, torch
with eb.find(eb.Spec(sys.argv[1], swappable=True, gpu="sm89"), sys.argv[2]).load("onnx") as loaded:
    loaded.swap(sys.argv[1])
    print(list(loaded["vae_decoder"](latent=torch.zeros(1, 4, 8, 8)).shape))
    with pytest.raises(eb.UnsupportedSystemError, match="pip install diffusers"):
        loaded.pipeline()
"""
    )
    assert run_process(model, shared / "cache", command=[sys.executable, "-c", program]).stdout == "[1, 3, 64, 64]\n"


@pytest.mark.parametrize(("module", "package"), [("PIL", "pillow"), ("torch", "torch"), ("numpy", "numpy")])
def test_a_missing_package_is_named(model, module, package):
    program = without(module) + "from engine_builder.cli.main import main; main()"
    args = [model] if module == "numpy" else ["generate", model, "--prompt", "a", "--runtime", "onnx"]
    assert f"pip install {package}" in run_process(*args, command=[sys.executable, "-c", program], status=4).stderr


def test_an_export_names_the_newer_packages_that_it_needs(model, tmp_path):
    (tmp_path / "torch-2.6.0.dist-info").mkdir()
    (tmp_path / "torch-2.6.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.6.0+cu124\n")
    assert 'pip install "torch>=2.13"' in run_process(model, "--parts", "vae_encoder", cwd=tmp_path, status=4).stderr
    extras = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert extras["export"] == [f"{name}>={least}" for name, least in MIN_EXPORTER_VERSIONS.items()]
