"""Install the nodes into a ComfyUI folder. Run this file, from a checkout, with the Python that runs ComfyUI.

It needs nothing but the standard library and pip, and changes no package that is already installed.
"""

import argparse
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
MARK = "# Written by trt-build's installer, which replaces this folder."
ENTRY = f"""{MARK}
import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
from engine_builder.comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
"""


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def install_packages(requirements: list[str]) -> None:
    """Every installed package is pinned, so pip adds what is missing or changes nothing."""
    present: dict[str, str] = {}
    for each in importlib.metadata.distributions():
        if each.name and re.fullmatch(r"\d[\w.+!]*", each.version or ""):
            present.setdefault(_normal(each.name), each.version)
    if any(name.startswith("onnxruntime-") for name in present) and importlib.util.find_spec("onnxruntime"):
        # Its GPU builds have other names and the same files, which the plain one would overwrite.
        requirements = [each for each in requirements if not each.startswith("onnxruntime")]
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "installed.txt")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in present.items()), encoding="utf-8")
        pip = [sys.executable, *["-s"] * sys.flags.no_user_site, "-m", "pip", "install", "--constraint", str(pins)]
        if subprocess.run([*pip, *requirements], check=False).returncode:
            sys.exit("pip could not add what the nodes need beside this ComfyUI's packages, and says why above.")


def install_nodes(target: Path, version: str) -> None:
    """ComfyUI skips a folder whose name ends in .disabled, so it never loads half of one."""
    draft = target.with_name(f"{target.name}.new.disabled")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(PACKAGE, draft / "lib" / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(PACKAGE / "comfyui/example_workflows", draft / "example_workflows")
    record = draft / f"lib/trt_build-{version}.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: trt-build\nVersion: {version}\n", encoding="utf-8")
    (draft / "__init__.py").write_text(ENTRY, encoding="utf-8")
    if target.exists():
        shutil.rmtree(target)
    draft.rename(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="ComfyUI's folder: the one that has custom_nodes")
    given = parser.parse_args().folder.expanduser()
    places = (given / "custom_nodes", given / "ComfyUI/custom_nodes", *[given] * (given.name == "custom_nodes"))
    if (nodes := next((place for place in places if place.is_dir()), None)) is None:
        sys.exit(f"{given} has no custom_nodes folder. Name ComfyUI's own folder.")
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("trt-build needs Python 3.11 or later, and this ComfyUI's is older.")
    if absent := [name for name in ("torch", "torchsde", "pip") if not importlib.util.find_spec(name)]:
        mend = "Run: python -m ensurepip" if absent == ["pip"] else "Run this with the Python that runs ComfyUI."
        sys.exit(f"{sys.executable} has no {absent[0]}. {mend}")
    target = nodes / "trt-build"
    entry = target / "__init__.py"
    if target.exists() and not (entry.is_file() and entry.read_bytes().startswith(MARK.encode())):
        sys.exit(f"{target} was not made by this installer. Move it out of custom_nodes, and run this again.")
    if not (project := PACKAGE.with_name("pyproject.toml")).is_file():
        sys.exit("Run the installer from a checkout of trt-build.")
    import tomllib

    about = tomllib.loads(project.read_text(encoding="utf-8"))["project"]
    install_packages(about["dependencies"])
    try:
        install_nodes(target, about["version"])
    except OSError as error:
        sys.exit(f"Cannot write {target}: {error}")
    print(f"Installed in {target}. Start ComfyUI again to load it.")


if __name__ == "__main__":
    main()
