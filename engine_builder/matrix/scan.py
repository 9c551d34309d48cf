"""Identify the files in a UI's models folder from their headers, and list the specs that serve them all."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.cache.bundle_index import is_bundle
from engine_builder.core.errors import Error, InputError, PickledObjectsError, UnsupportedModelError
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.core.files import WEIGHT_SUFFIXES, Memo, absolute, folder_fault, read_json, walk_files
from engine_builder.matrix.combinations import Combination, expand_matrix
from engine_builder.models.addons.components import controlnet_family
from engine_builder.models.addons.embeddings import read_inversion_vectors
from engine_builder.models.addons.lora import group_lora_tensors, lora_family
from engine_builder.models.addons.lora_summary import plain_lora_widths
from engine_builder.models.any_transformer import check_has_configs, needs_stock_pipeline
from engine_builder.models.checkpoints.component import component_files, denoiser_config_path, read_component
from engine_builder.models.checkpoints.lone_files import repository_of
from engine_builder.models.checkpoints.pipeline_index import INDEX_FILES, read_pipeline_index
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.file_kinds import LORA, TRANSFORMER, UNET, identify_tensors
from engine_builder.models.families.registry import FAMILIES, family_with_widths
from engine_builder.models.open import open_checkpoint
from engine_builder.models.spec import Spec
from engine_builder.weights.files import read_index

_COMPONENT_KINDS = {"ControlNetModel": "ControlNet", "AutoencoderKL": "VAE", "AutoencoderTiny": "VAE"}
"""The kind of add-on that a diffusers folder holds, by the ``_class_name`` in its config."""
_MIN_FILES_FOR_PROGRESS = 50


class ScannedFile(msgspec.Struct, frozen=True):
    """A file or folder that a scan came across, and what it is."""

    path: str
    kind: str
    """``model``, ``pipeline`` for a model that gets block plans, ``bundle``, a kind of add-on, ``other`` for what
    trt-build has no use for, or ``bad``.
    """
    detail: str = ""
    """Its family, where that is known, or what is wrong with it."""


def is_collection(name: object) -> bool:
    """Say whether this names a folder of models, rather than one model or one of its components."""
    path = absolute(str(name))
    if name in FAMILIES or not os.path.isdir(path):
        return False
    return not _is_diffusers_folder(path) and not _is_diffusers_folder(path.parent)


def _is_diffusers_folder(folder: Path) -> bool:
    """Say whether the folder is one pipeline, denoiser, ControlNet or VAE, which a scan must not look inside."""
    if any(os.path.isfile(folder / name) for name in INDEX_FILES):
        return True
    if not os.path.isfile(folder / "config.json"):
        return False
    try:
        is_denoiser = denoiser_config_path(folder) is not None and bool(component_files(folder))
        return is_denoiser or _class_name(folder) in _COMPONENT_KINDS
    except InputError:
        return False


def _class_name(folder: Path) -> str:
    return str(read_json(folder / "config.json").get("_class_name"))


def model_paths_in(folder: Path) -> Iterator[Path]:
    """Return the files of weights, the diffusers folders and the unreadable folders at any depth under a folder."""
    paths = walk_files(folder, _is_diffusers_folder)
    return (path for path in paths if os.path.isdir(path) or path.suffix.lower() in WEIGHT_SUFFIXES)


def scan(names: Sequence[str], memo: Memo, report: Reporter = DISCARD) -> list[ScannedFile]:
    """Identify each named model, and everything in each named folder of models. No path is listed twice."""
    paths: list[str] = []
    for name in names:
        if is_collection(name):
            paths += [str(path) for path in model_paths_in(absolute(name))]
        else:
            paths.append(str(name))
    paths = list(dict.fromkeys(paths))
    if len(paths) < _MIN_FILES_FOR_PROGRESS:
        report = DISCARD
    report("started", stage="scan", message=f"{len(paths)} files")
    files = []
    for path in paths:
        files.append(identify_path(path, memo))
        report("progress", stage="scan", message=f"{len(files)} of {len(paths)}", fraction=len(files) / len(paths))
    report("finished", stage="scan")
    return files


def identify_path(name: str, memo: Memo) -> ScannedFile:
    """Say what an alias, a Hub id, a file or a folder is. One that cannot be read is ``bad``, and raises nothing."""
    path = absolute(name)
    try:
        if name in FAMILIES:
            return ScannedFile(name, "model", FAMILIES[name].title)
        if not os.path.lexists(path):  # It may be a Hub id. If it is not, resolving it will say what is wrong.
            return ScannedFile(name, "model")
        if os.path.isdir(path):
            if fault := folder_fault(path):
                return ScannedFile(name, "bad", f"is a folder that cannot be read: {fault}.")
            if (index := read_pipeline_index(path)) and needs_stock_pipeline(index):
                check_has_configs(index)
                return ScannedFile(name, "pipeline", f"is a {index.class_name}, which gets block plans.")
            if not os.path.isfile(path / "model_index.json") and not denoiser_config_path(path):
                return ScannedFile(name, _COMPONENT_KINDS.get(_class_name(path), "other"))
        elif repository := repository_of(path, memo):
            return ScannedFile(name, "pipeline", f"is a transformer like that of {repository}, and gets block plans.")
        elif add_on := _identify_add_on(name, memo):
            return add_on
        if is_bundle(name):
            return ScannedFile(name, "bundle")
        return ScannedFile(name, "model", _open_architecture(Spec(name), memo).family.title)
    except (Error, OSError) as error:
        # Face detectors and the like are pickled whole, and a checkpoint is not.
        is_pickled_whole = isinstance(error, PickledObjectsError) and path.suffix != ".ckpt"
        is_other = isinstance(error, UnsupportedModelError) or is_pickled_whole
        return ScannedFile(name, "other" if is_other else "bad", str(error).removeprefix(f"{name} "))
    except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError, MemoryError) as error:
        # A file may hold shapes or settings that no check foresees, and one file must not end a scan.
        return ScannedFile(name, "bad", f"is malformed ({type(error).__name__}: {error}).")


def _identify_add_on(name: str, memo: Memo) -> ScannedFile | None:
    """Identify a file of weights by its tensors. Return None if it holds a denoiser, and so is a model."""
    if widths := plain_lora_widths(absolute(name)):
        return _scanned_lora(name, family_with_widths(widths))
    index = read_index(absolute(name), memo)
    kind = identify_tensors(index.weights)
    if kind is LORA:
        return _scanned_lora(name, lora_family(group_lora_tensors(index, Path(name))[0]))
    if kind in (TRANSFORMER, UNET) or any(".diffusion_model." in key for key in index.weights):
        return None
    with contextlib.suppress(InputError):
        read_inversion_vectors(index.weights, name)
        return ScannedFile(name, "textual inversion")
    if kind.label:
        return ScannedFile(name, kind.label)
    return ScannedFile(name, "other", f"is {kind.summary}.")


def _scanned_lora(name: str, family: Family | None) -> ScannedFile:
    return ScannedFile(name, "LoRA", family.title if family else "")


def _open_architecture(spec: Spec, memo: Memo) -> Checkpoint:
    return open_checkpoint(spec, memo, with_weights=False, download=False, report=DISCARD)


def combinations_for(
    files: Sequence[ScannedFile], options: Mapping[str, Any], memo: Memo
) -> tuple[list[ScannedFile], list[Combination]]:
    """Make a combination for each model, and one for each ControlNet with the first model that it fits.

    Most of these share their plans. The files are returned too, with the reason for each ControlNet that gets no plan.
    """
    models = [file.path for file in files if file.kind == "model"]
    option_sets = [{**options, "model": file.path} for file in files if file.kind in ("model", "pipeline")]
    controlnets = [file.path for file in files if file.kind == "ControlNet"]
    reasons = {}
    if controlnets and "controlnets" not in options:
        candidates = _one_model_per_architecture(models, memo)
        for controlnet in controlnets:
            errors: dict[str, Error] = {}
            for model, family in candidates.items():
                try:
                    _open_architecture(Spec(model, controlnets=[controlnet]), memo)
                except Error as error:
                    errors.setdefault(family.alias, error)
                else:
                    option_sets.append({**options, "model": model, "controlnets": [controlnet]})
                    break
            else:
                reasons[controlnet] = _why_it_fits_none(controlnet, errors, memo)
    files_with_reasons = [ScannedFile(file.path, file.kind, reasons.get(file.path, file.detail)) for file in files]
    combinations = [combination for option_set in option_sets for combination in expand_matrix(option_set)]
    return files_with_reasons, combinations


def _why_it_fits_none(controlnet: str, errors: Mapping[str, Error], memo: Memo) -> str:
    """Explain why a ControlNet gets no plan. ``errors`` has the refusal of each family that was tried, by its alias."""
    try:
        family = controlnet_family(read_component(absolute(controlnet), memo).weights)
    except Error as error:
        return f"fits none of these models: {error}"
    if family and family.alias not in errors:
        return f"is for {family.title}, and fits none of these models."
    # A family that takes no ControlNet at all has nothing to say about this one.
    aliases = [family.alias] if family else [alias for alias in errors if "controlnet" in FAMILIES[alias].PARTS]
    if not aliases:
        return "is for a model with a UNet, and fits none of these models."
    return f"fits none of these models: {errors[aliases[0]]}"


def _one_model_per_architecture(models: Sequence[str], memo: Memo) -> dict[str, Family]:
    """Return the first model of each architecture with its family, leaving out models that cannot be opened."""
    first_models: dict[str, tuple[str, Family]] = {}
    for model in models:
        with contextlib.suppress(Error):
            checkpoint = _open_architecture(Spec(model), memo)
            first_models.setdefault(repr(checkpoint.networks), (model, checkpoint.family))
    return dict(first_models.values())
