"""Read ``extra_model_paths.yaml``, in which ComfyUI's users list their other folders of models."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.errors import InputError, explaining_missing_packages
from engine_builder.core.files import read_at_most

EXTRA_PATHS_FILE = "extra_model_paths.yaml"
_MAX_BYTES = 1_000_000
_RENAMED_KINDS = {"unet": "diffusion_models", "clip": "text_encoders"}


class ExtraFolder(NamedTuple):
    kind: str
    """ComfyUI's name for the kind of file that it holds, such as ``loras``."""
    folder: Path
    is_default: bool
    """Whether it is searched before the folders that are known already."""


def read_extra_model_paths(path: Path) -> list[ExtraFolder]:
    """Return the folders in order. A path is relative to its section's ``base_path``, or else to the file."""
    folders = []
    for title, section in _read_sections(path).items():
        if section is None:
            continue
        if not isinstance(section, dict):
            raise InputError(f"{path}: the section {title} must list kinds of file, as in: loras: models/loras")
        settings = dict(section)
        is_default = bool(settings.pop("is_default", False))
        for key, value in settings.items():
            if not isinstance(value, str) or "\0" in value:
                raise InputError(f"{path}: {key} in the section {title} must be a path, or lines of paths after a |.")
        # ComfyUI expands ~ and variables in the base path only.
        base = path.parent / os.path.expandvars(os.path.expanduser(settings.pop("base_path", "")))
        for kind, lines in settings.items():
            for line in filter(None, lines.split("\n")):
                folder = Path(os.path.normpath(base / line))
                folders.append(ExtraFolder(_RENAMED_KINDS.get(kind, kind), folder, is_default))
    return folders


def _read_sections(path: Path) -> dict[Any, Any]:
    with explaining_missing_packages():
        import yaml
    try:
        sections = yaml.safe_load(read_at_most(path, _MAX_BYTES, "config"))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if sections is None:  # Every line is a comment, as in the example that ComfyUI ships.
        return {}
    if not isinstance(sections, dict):
        raise InputError(f"{path} must have a section for each UI. See {EXTRA_PATHS_FILE}.example in ComfyUI.")
    return sections
