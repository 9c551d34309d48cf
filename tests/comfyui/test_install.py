"""The installer, with real pip, in an environment of its own and with wheels that are made here."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from pathlib import Path

import grimp
import pip
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.comfyui.host import CHECKOUT, INSTALLER


def write_wheel(folder, name, version, *requires):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    with zipfile.ZipFile(folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name.partition('-')[0]}.py", f"MADE_BY = '{name} {version}'")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def python(tmp_path):
    """Runs a Python that has pip and nothing else."""
    wheels = tmp_path / "wheels"
    for folder in (wheels, tmp_path / "tools", tmp_path / "my ComfyUI/custom_nodes"):
        folder.mkdir(parents=True)
    shutil.copytree(Path(pip.__file__).parent, tmp_path / "tools/pip")
    for name in ("torch", "torchsde", "numpy"):
        write_wheel(wheels, name, "1.0")
    write_wheel(wheels, "numpy", "2.0")
    write_wheel(wheels, "onnx", "1.0", "numpy>=1")
    write_wheel(wheels, "onnx", "2.0", "numpy>=2")
    venv.create(tmp_path / "venv", symlinks=os.name != "nt")
    program = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / Path(sys.executable).name
    env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    env |= {"PYTHONPATH": str(tmp_path / "tools"), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    return lambda *words: subprocess.run([program, *words], env=env, capture_output=True, text=True, cwd=tmp_path)


def test_it_adds_what_is_missing_and_changes_nothing_that_is_there(python, tmp_path):
    package = shutil.copytree(INSTALLER.parents[1], tmp_path / "checkout/engine_builder")
    shutil.copytree(CHECKOUT / "example_workflows", package.with_name("example_workflows"))
    shutil.copy(CHECKOUT / "__init__.py", package.parent)
    installed = tmp_path / "my ComfyUI/custom_nodes/trt-build"

    def install(*needs, folder="my ComfyUI"):
        package.with_name("requirements.txt").write_text("\n".join(["# A comment.", *needs]))
        return python(package / "comfyui/install.py", folder)

    assert "has no custom_nodes" in install(folder="wheels").stderr
    assert "the Python that runs ComfyUI" in install("onnx").stderr
    python("-m", "pip", "install", "torch", "torchsde", "numpy==1.0")
    assert "pip could not add" in install("onnx>=2").stderr and not installed.exists()
    for _ in range(2):
        assert install("onnx", "numpy").returncode == 0
    made = python("-c", "import numpy, onnx; print(numpy.MADE_BY, onnx.MADE_BY)")
    assert made.stdout.split() == ["numpy", "1.0", "onnx", "1.0"]
    assert list(installed.parent.iterdir()) == [installed] and any(installed.glob("example_workflows/*.json"))
    (installed / "__init__.py").write_text("someone else's")
    assert "not made by this installer" in install("onnx").stderr
    assert (installed / "__init__.py").read_text() == "someone else's"


def test_the_requirements_are_what_the_nodes_import_and_comfyui_lacks(comfyui_source):
    def lines_of(path):
        return [line for line in path.read_text().splitlines() if line.strip() and not line.startswith("#")]

    def names_in(lines):
        return {canonicalize_name(Requirement(line).name) for line in lines}

    ours = lines_of(CHECKOUT / "requirements.txt")
    assert set(ours) <= set(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"])
    graph = grimp.build_graph("engine_builder", include_external_packages=True, cache_dir=None)
    providers = importlib.metadata.packages_distributions()
    imported = {
        module: set(map(canonicalize_name, providers[module]))
        for module in graph.find_upstream_modules("engine_builder.comfyui.nodes")
        if module in providers and module != "engine_builder"
    }
    # Other requirements bring the first three. The next two serve remotes, which the nodes have no setting for. The
    # last runs plans on a CPU, and would overwrite the GPU build that other nodes install.
    excused = {"sympy", "huggingface_hub", "onnx_ir", "cryptography", "obstore", "onnxruntime"}
    excused.add("accelerate")  # Only a build ahead of time imports it, and the nodes make none.
    available = names_in(ours) | names_in(lines_of(comfyui_source / "requirements.txt"))
    assert {module for module, names in imported.items() if not names & available} <= excused
    # torch's exporter imports onnxscript, and the builder is imported by its name.
    unused = names_in(ours) - set().union(*imported.values()) - {"onnxscript"}
    assert all(name.startswith("tensorrt-rtx") for name in unused)
