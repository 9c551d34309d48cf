"""Keep requests inside the folders that the operator gave: ``--models-dir``, and each ``--allow-dir``."""

import os
from collections.abc import Iterator
from pathlib import Path

from engine_builder.core.files import list_folder
from engine_builder.models.ui.extra_model_paths import EXTRA_PATHS_FILE, read_extra_model_paths
from engine_builder.models.ui.folder import UiFolder
from engine_builder.server.configuration import Configuration


def ui_folder(config: Configuration) -> UiFolder | None:
    """Return the models folder as a UI reads it, without whatever lies outside the operator's folders."""
    return UiFolder(config.models_dir, stay_inside=_roots(config)) if config.models_dir else None


def unserved_folder_warnings(config: Configuration) -> Iterator[str]:
    """Yield a warning for each folder that ComfyUI would read, and that the operator has not allowed."""
    folder = ui_folder(config)
    if folder is None:
        return
    ui_root = folder.folder.parent if folder.folder.name.lower() == "models" else folder.folder
    extra_paths = ui_root / EXTRA_PATHS_FILE
    if not os.path.isfile(extra_paths):
        return
    if not folder.allows(extra_paths):
        yield f"{extra_paths} is not read, as it is outside --models-dir. To read it, give --models-dir {ui_root}."
        return
    for path in dict.fromkeys(extra.folder for extra in read_extra_model_paths(extra_paths)):
        if not folder.allows(path):
            yield f"{path} is in {EXTRA_PATHS_FILE}, and is not served. To serve it, give --allow-dir {path}."


def path_inside(name: str, config: Configuration) -> str | None:
    """Return the full path of a name in the models folder, or None if it is missing or leads outside.

    Both failures get the same answer, so that a client cannot probe the disk.
    """
    path = _joined(name, config)
    if path is None or not os.path.exists(path) or _leads_outside(path, config):
        return None
    return str(path)


def link_advice(name: str, config: Configuration) -> str:
    """Return sentences to add to a refusal, if a symlink is its cause. They do not tell whether the target exists."""
    path = _joined(name, config)
    if path is None or not _leads_outside(path, config):
        return ""
    return (
        " It is, or has in it, a symlink that leads out of --models-dir, and the server follows none of those. "
        "Use a hard link, a copy or a mount, or an --allow-dir that holds the link's target."
    )


def _roots(config: Configuration) -> list[Path]:
    """Return the operator's folders, both as they were written and with their links followed."""
    folders = [folder for folder in (config.models_dir, *config.allow_dir) if folder]
    return [Path(full_path(folder)) for folder in folders for full_path in (os.path.abspath, os.path.realpath)]


def _joined(name: str, config: Configuration) -> Path | None:
    """Return the name's path from the models folder, or None if the name itself leaves the operator's folders.

    This comes before the disk is asked about the name, because on Windows looking at a share connects to its host.
    """
    if config.models_dir is None:
        return None
    path = Path(os.path.normpath(os.path.join(os.path.realpath(config.models_dir), name)))
    return path if any(path.is_relative_to(root) for root in _roots(config)) else None


def _leads_outside(path: Path, config: Configuration) -> bool:
    """Say whether a symlink takes a path out of the operator's folders.

    The library reads a folder's subfolders, so those may not lead outside either. Links to files inside a folder are
    allowed, because the Hub's cache is made of them.
    """
    roots = _roots(config)

    def is_outside(reachable: Path) -> bool:
        try:
            real_path = Path(os.path.realpath(reachable))
        except ValueError:  # No file can have this name.
            return False
        return not any(real_path.is_relative_to(root) for root in roots)

    if is_outside(path):
        return True
    return os.path.isdir(path) and any(
        is_outside(path / name) for name in list_folder(path) if os.path.isdir(path / name)
    )
