"""Find where ComfyUI or A1111 keeps each kind of file, and find a file there by its short name."""

import difflib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from engine_builder.core.errors import InputError
from engine_builder.core.files import WEIGHT_SUFFIXES, absolute, list_folder, walk_files
from engine_builder.models.checkpoints.pipeline_index import INDEX_FILES
from engine_builder.models.ui.comfy_tokenizers import COMFY_PACKAGE, comfy_tokenizer_folders
from engine_builder.models.ui.extra_model_paths import EXTRA_PATHS_FILE, read_extra_model_paths

_SUBFOLDERS = {
    "checkpoints": ("checkpoints", "stable-diffusion"),
    "diffusion_models": ("unet", "diffusion_models"),
    "diffusers": ("diffusers",),
    "vae": ("vae",),
    "vae_approx": ("vae_approx", "vae-taesd"),
    "text_encoders": ("text_encoders", "clip", "text_encoder"),
    "loras": ("loras", "lora", "lycoris"),
    "embeddings": ("embeddings",),
    "controlnet": ("controlnet",),
}
"""The folders that ComfyUI, A1111 and Forge have for each kind of file, by ComfyUI's name for the kind.

They are in ComfyUI's order of search, and are matched in any letter case.
"""
_MAX_NAMES_SHOWN = 4


class UiFile(NamedTuple):
    path: Path
    name: str
    """Its path below the folder of its kind, which is what a UI shows in its lists."""


class UiFolder:
    """A UI's own folder, or the models folder inside it, together with the folders that its config adds."""

    def __init__(self, folder: str | os.PathLike[str], stay_inside: Sequence[Path] | None = None) -> None:
        """With ``stay_inside``, nothing outside those folders is read or found, wherever a link or a config leads.

        They are full paths. For a folder that is reached through a link, give its real path too.
        """
        self._bounds = stay_inside
        self.folder = Path(os.path.realpath(folder)) if self.is_confined else absolute(folder)
        if not os.path.isdir(self.folder):
            raise InputError(f"--models-dir (or TRT_BUILD_MODELS) is {folder}, which is not a folder.")
        self._root = self.folder
        """The UI's own folder, which holds its code, its config and A1111's embeddings."""
        self._models = self.folder
        if self.folder.name.lower() == "models":
            self._root = self.folder.parent
        elif os.path.isdir(self.folder / "models"):
            self._models = self.folder / "models"

    @property
    def is_confined(self) -> bool:
        return self._bounds is not None

    def allows(self, path: Path) -> bool:
        """Say whether the path is inside the folders that may be read, once its links are followed."""
        if self._bounds is None:
            return True

        def is_inside(full_path: str) -> bool:
            return any(Path(full_path).is_relative_to(bound) for bound in self._bounds or ())

        # The disk is asked last, because on Windows looking at a path on a share connects to its host.
        try:
            return is_inside(os.path.abspath(path)) and is_inside(os.path.realpath(path))
        except ValueError:  # No file can have this name.
            return False

    @functools.cached_property
    def _folders_by_kind(self) -> dict[str, list[Path]]:
        folders = {kind: _subfolders_named(self._models, names) for kind, names in _SUBFOLDERS.items()}
        if self._root != self._models and self.allows(self._root):
            for kind in ("loras", "embeddings"):  # A1111 keeps its embeddings beside its models folder.
                folders[kind] += _subfolders_named(self._root, _SUBFOLDERS[kind])
        config_path = self._root / EXTRA_PATHS_FILE
        if self.allows(config_path) and os.path.isfile(config_path):
            for extra in read_extra_model_paths(config_path):
                known = folders.setdefault(extra.kind, [])
                known.insert(0 if extra.is_default else len(known), extra.folder)
        return {kind: list(dict.fromkeys(filter(self.allows, paths))) for kind, paths in folders.items()}

    @property
    def tokenizer_root(self) -> Path | None:
        """The value for ``--tokenizer`` that names ComfyUI's tokenizers, if this is ComfyUI and they may be read."""
        package = self._root / COMFY_PACKAGE
        folders = comfy_tokenizer_folders(package).values() if self.allows(package) else ()
        return package if folders and all(map(self.allows, folders)) else None

    def files(self, *kinds: str) -> list[UiFile]:
        """List the files of weights and the diffusers folders of these kinds.

        As in ComfyUI, a file hides any of the same kind and name in a later folder.
        """
        files: list[UiFile] = []
        for kind in kinds:
            files_by_name: dict[str, UiFile] = {}
            for folder in self._folders_by_kind[kind]:
                for path in self._weights_under(folder):
                    name = path.relative_to(folder).as_posix()
                    files_by_name.setdefault(name, UiFile(path, name))
            files += files_by_name.values()
        return files

    def loose_files(self) -> list[UiFile]:
        """List the files of weights that lie directly in the folder, and so are of no known kind."""
        folders = dict.fromkeys((self.folder, self._models))
        files = [UiFile(folder / name, name) for folder in folders for name in list_folder(folder)]
        return [file for file in files if self.allows(file.path) and _is_weights_file(file.path)]

    def _weights_under(self, folder: Path) -> Iterator[Path]:
        def is_leaf(path: Path) -> bool:
            return not self.allows(path) or (path != folder and _is_saved_model(path))

        for path in walk_files(folder, is_leaf):
            if path != folder and self.allows(path) and (_is_weights_file(path) or _is_saved_model(path)):
                yield path

    def find(self, name: str, kinds: Sequence[str], option: str) -> Path | None:
        """Return the file of these kinds that has this short name, or None if none has.

        The name is the end of a file's path, in any letter case, with or without its suffix. It may also be a whole
        path from the folder that was given. ``option`` is what an error calls the name.
        """
        typed = name.replace("\\", "/")
        if "\0" in typed or os.path.isabs(typed) or os.path.splitdrive(typed)[0] or ".." in typed.split("/"):
            return None
        for folder in (self.folder, self._models):
            if self.allows(folder / typed) and os.path.exists(folder / typed):
                return folder / typed
        for files in (self.files(*kinds), self.loose_files()):
            matches = _best_matches(typed, files)
            if len({os.path.realpath(file.path) for file in matches}) > 1:
                raise InputError(f"{option} {name[:200]} could be any of {self.describe(matches)}. Write one of those.")
            if matches:
                return matches[0].path
        return None

    def nearest_name(self, name: str, kinds: Sequence[str]) -> str | None:
        """Return the short name that is spelled most like this one, or None if none is near."""
        stems = [_without_suffix(file.path.name) for file in self.files(*kinds)]
        return next(iter(difflib.get_close_matches(_without_suffix(name)[:200], stems, n=1)), None)

    def describe(self, files: Sequence[UiFile]) -> str:
        """Name files for a message, in a form that can be typed back."""
        names = [
            (file.path.relative_to(self._models) if file.path.is_relative_to(self._models) else file.path).as_posix()
            for file in files[:_MAX_NAMES_SHOWN]
        ]
        others = len(files) - len(names)
        return ", ".join(names) + (f" and {others} more" if others else "")


def _subfolders_named(parent: Path, names: Sequence[str]) -> list[Path]:
    entries = list_folder(parent)
    return [parent / entry for name in names for entry in entries if entry.lower() == name]


def _is_weights_file(path: Path) -> bool:
    return path.suffix.lower() in WEIGHT_SUFFIXES and os.path.isfile(path)


def _is_saved_model(folder: Path) -> bool:
    """Say whether diffusers or transformers saved this folder, so that its files belong together."""
    if any(os.path.isfile(folder / name) for name in INDEX_FILES):
        return True
    has_weights = any(name.startswith(("diffusion_pytorch_model", "model.", "model-")) for name in list_folder(folder))
    return has_weights and os.path.isfile(folder / "config.json")


def _without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in WEIGHT_SUFFIXES else name


def _spellings(name: str) -> tuple[str, str]:
    return name.lower(), _without_suffix(name).lower()


def _best_matches(typed: str, files: Sequence[UiFile]) -> list[UiFile]:
    """Return the files with exactly this name, or else with this name in any case, or else with a path that ends so."""
    exact = [file for file in files if typed in (file.name, _without_suffix(file.name))]
    lower = typed.lower()
    whole = [file for file in files if lower in _spellings(file.name)]
    endings = [file for file in files if any(name.endswith(f"/{lower}") for name in _spellings(file.name))]
    return exact or whole or endings
