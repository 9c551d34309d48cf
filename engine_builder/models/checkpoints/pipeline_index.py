"""Read which classes a diffusers folder is made of, for a model of any family. No code in the folder is ever run."""

import importlib
import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.diffusers_internals import packages_needed_by
from engine_builder.core.errors import InputError, UnsupportedSystemError, install_with
from engine_builder.core.files import read_json

INDEX_FILES = ("model_index.json", "modular_model_index.json")
BUNDLED_FILE = "single_file.safetensors"
"""A bundle keeps a component's single file under this name, beside its config."""
_OPTIONAL = ("torchvision", "torchaudio", "sentencepiece")
_LIBRARIES = ("diffusers", "transformers")


class ComponentClass(NamedTuple):
    library: str
    """This is ``diffusers``, ``transformers``, or the name of one of diffusers' packages of pipelines."""
    name: str


class PipelineIndex(NamedTuple):
    """The contents of a folder's ``model_index.json``, or else of its ``modular_model_index.json``."""

    folder: Path
    class_name: str
    components: dict[str, ComponentClass]
    is_modular: bool
    blocks_class_name: str | None
    """The class that holds a modular pipeline's steps."""
    files: Mapping[str, Path] = {}
    """The components whose weights come from a single file, and not from the folder."""

    @property
    def transformers(self) -> dict[str, ComponentClass]:
        """The components that are diffusion transformers."""
        return {name: component for name, component in self.components.items() if "transformer" in name}


def read_pipeline_index(folder: Path) -> PipelineIndex | None:
    """Return the folder's index, or None if it has none."""
    name = next((name for name in INDEX_FILES if os.path.isfile(folder / name)), None)
    if name is None:
        return None
    index = read_json(folder / name)
    components = {
        component: found
        for component, entry in index.items()
        if not component.startswith("_") and (found := _class_of(entry, folder / component))
    }
    files = {each: folder / each / BUNDLED_FILE for each in components if os.path.isfile(folder / each / BUNDLED_FILE)}
    class_name = str(index.get("_class_name"))
    return PipelineIndex(folder, class_name, components, name != INDEX_FILES[0], index.get("_blocks_class_name"), files)


def _class_of(entry: Any, subfolder: Path) -> ComponentClass | None:
    """Read an entry. A modular index has only a hint for a component that was not loaded when it was saved."""
    match entry:
        case [str(library), str(name), *_]:
            return ComponentClass(library, name)
        case [None, None, {"type_hint": [str(library), str(name)]}] if os.path.isdir(subfolder):
            return ComponentClass(library, name)
    return None


def library_class(index: PipelineIndex, component: ComponentClass) -> Any:
    """Return a class of diffusers or transformers. Any other would have to come from the model's own files."""
    import diffusers.pipelines

    library, name = component
    module: Any = None
    if library in _LIBRARIES:
        module = importlib.import_module(library)
    elif library.isidentifier() and not library.startswith("_"):
        module = getattr(diffusers.pipelines, library, None)
    if module is None or not name.isidentifier():
        raise InputError(
            f"{index.folder} needs {name} from {library}, which is code of its own. "
            "trt-build runs no code from a model. If you trust it, load it yourself and call accelerate()."
        )
    found = getattr(module, name, None)
    if not isinstance(found, type):
        package = "transformers" if library == "transformers" else "diffusers"
        raise UnsupportedSystemError(
            f"{index.folder} needs {name}, which the installed {package} does not have. Run: pip install -U {package}"
        )
    if missing := [each for each in packages_needed_by(found) if each in _OPTIONAL and not find_spec(each)]:
        raise UnsupportedSystemError(
            f"{index.folder} has a {name}, which needs {missing[0]}.", install_with(f"pip install {missing[0]}")
        )
    return found


def pipeline_class(index: PipelineIndex) -> Any:
    """Return the folder's pipeline class, after checking that it and all its components come from the libraries."""
    for name, component in index.components.items():
        if not name.isidentifier() or os.path.isfile(index.folder / name / f"{component.library}.py"):
            raise InputError(f"{index.folder} brings code of its own for {name}. trt-build runs no code from a model.")
        library_class(index, component)
    return library_class(index, ComponentClass("diffusers", index.class_name))


def module_without_weights(index: PipelineIndex, name: str) -> Any:
    """Make a component from its config, with its parameters on the meta device."""
    from accelerate import init_empty_weights

    cls, folder = library_class(index, index.components[name]), index.folder / name
    with init_empty_weights(include_buffers=False):
        if hasattr(cls, "config_class"):
            return cls(cls.config_class.from_pretrained(folder))
        return cls.from_config(cls.load_config(folder))


def assemble_pipeline(index: PipelineIndex, cls: Any, components: dict[str, Any]) -> Any:
    """Make the folder's pipeline around components that are already loaded. ``cls`` is from ``pipeline_class``."""
    if not index.is_modular:
        return cls.from_pretrained(index.folder, local_files_only=True, **components)
    steps = library_class(index, ComponentClass("diffusers", str(index.blocks_class_name)))
    pipeline = steps().init_pipeline(str(index.folder))
    pipeline.update_components(**components)
    return pipeline
