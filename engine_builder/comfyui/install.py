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

CHECKOUT = Path(__file__).resolve().parents[2]
MARK = "# Written by trt-build's installer, which replaces this folder."
_COPIED = ("engine_builder", "example_workflows")


def _normalized_name(name: str) -> str:
    """Return a package's name in the form in which pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _installed_versions() -> dict[str, str]:
    """Return the version of each installed package, leaving out any whose version could not be written as a pin."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if distribution.name and re.fullmatch(r"\d[\w.+!]*", distribution.version or ""):
            versions.setdefault(_normalized_name(distribution.name), distribution.version)
    return versions


def install_packages(requirements: list[str]) -> None:
    """Install the requirements with every installed package pinned, so pip adds what is missing or changes nothing."""
    installed = _installed_versions()
    python = [sys.executable]
    if sys.flags.no_user_site:
        python.append("-s")
    with tempfile.TemporaryDirectory() as folder:
        pins = Path(folder, "installed.txt")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in installed.items()), encoding="utf-8")
        command = [*python, "-m", "pip", "install", "--constraint", str(pins), *requirements]
        if subprocess.run(command, check=False).returncode:
            sys.exit("pip could not add what the nodes need beside this ComfyUI's packages, and says why above.")


def install_nodes(target: Path) -> None:
    """Copy the package and the example workflows to ``target``, replacing an earlier installation.

    The copy is made in a folder whose name ends in .disabled, which ComfyUI skips, so it never loads half of one.
    """
    draft = target.with_name(f"{target.name}.new.disabled")
    shutil.rmtree(draft, ignore_errors=True)
    for folder in _COPIED:
        shutil.copytree(CHECKOUT / folder, draft / folder, ignore=shutil.ignore_patterns("__pycache__"))
    entry = (CHECKOUT / "__init__.py").read_text(encoding="utf-8")
    (draft / "__init__.py").write_text(f"{MARK}\n{entry}", encoding="utf-8")
    if target.exists():
        shutil.rmtree(target)
    draft.rename(target)


def _find_custom_nodes(folder: Path) -> Path:
    """Return the custom_nodes folder. The user may name ComfyUI's folder, the one above it, or custom_nodes itself."""
    candidates = [folder / "custom_nodes", folder / "ComfyUI/custom_nodes"]
    if folder.name == "custom_nodes":
        candidates.append(folder)
    for candidate in candidates:
        if candidate.is_dir():
            return candidate
    sys.exit(f"{folder} has no custom_nodes folder. Name ComfyUI's own folder.")


def _check_python() -> None:
    """Exit unless this Python is new enough, has pip, and seems to be the one that runs ComfyUI."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("trt-build needs Python 3.11 or later, and this ComfyUI's is older.")
    missing = [name for name in ("torch", "torchsde", "pip") if not importlib.util.find_spec(name)]
    if missing:
        advice = "Run: python -m ensurepip" if missing == ["pip"] else "Run this with the Python that runs ComfyUI."
        sys.exit(f"{sys.executable} has no {missing[0]}. {advice}")


def _was_made_by_installer(target: Path) -> bool:
    entry = target / "__init__.py"
    return entry.is_file() and entry.read_bytes().startswith(MARK.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="ComfyUI's folder: the one that has custom_nodes")
    custom_nodes = _find_custom_nodes(parser.parse_args().folder.expanduser())
    _check_python()
    target = custom_nodes / "trt-build"
    if target.resolve() == CHECKOUT:
        sys.exit("This checkout is in custom_nodes already, so it needs only: pip install -r requirements.txt")
    if target.exists() and not _was_made_by_installer(target):
        sys.exit(f"{target} was not made by this installer. Move it out of custom_nodes, and run this again.")
    requirements = CHECKOUT / "requirements.txt"
    if not requirements.is_file():
        sys.exit("Run the installer from a checkout of trt-build.")
    lines = requirements.read_text(encoding="utf-8").splitlines()
    install_packages([line for line in lines if line and not line.startswith("#")])
    try:
        install_nodes(target)
    except OSError as error:
        sys.exit(f"Cannot write {target}: {error}")
    print(f"Installed in {target}. Start ComfyUI again to load it.")


if __name__ == "__main__":
    main()
