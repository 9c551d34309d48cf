"""Decide whether a model gets whole plans, or runs in its stock pipeline on block plans. No other module decides."""

import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from engine_builder.core.child import run_child
from engine_builder.core.errors import InputError, UnsupportedModelError
from engine_builder.core.events import Reporter
from engine_builder.core.files import Memo, absolute, list_folder
from engine_builder.models.checkpoints.component import component_files
from engine_builder.models.checkpoints.download import download_pipeline_configs, download_pipeline_weights
from engine_builder.models.checkpoints.folder import read_architecture
from engine_builder.models.checkpoints.hub import Repository, hub_cache
from engine_builder.models.checkpoints.lone_files import misfit, repository_of
from engine_builder.models.checkpoints.pipeline_index import PipelineIndex, read_pipeline_index
from engine_builder.models.checkpoints.pipeline_weights import components_without_weights
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.locate import locate
from engine_builder.models.spec import FLAGS, Spec
from engine_builder.weights.files import read_outlines

_BLOCK_OPTIONS = {
    *("model", "revision", "precision", "min_size", "opt_size", "max_size", "ranges", "batch", "frames", "swappable"),
    *("backend", "gpu", "device", "any_driver", "optimization_level", "remote", "trust", "allow_unsigned"),
    *("config", "vae", "encoders"),
}
NOISE_LEVEL = re.compile(r"(?i)(high|low)(?=[ _-]?noise)")
"""Only their names tell a model's two denoisers apart. The one for high noise comes first."""
_FAMILY_TRANSFORMERS = {
    family.networks["transformer"].class_name for family in FAMILIES.values() if "transformer" in family.networks
}


def stock_pipeline_index(spec: Spec, memo: Memo, report: Reporter) -> PipelineIndex | None:
    """Return the index of a transformer that no family describes, or None for any other model.

    The kind of a Hub model is not known until its index is here, so that and its configs are downloaded.
    """
    if source := config_source(spec, memo):
        index = _fetch_pipeline_index(source, report)
        if index is None or not index.transformers:
            raise InputError(f"--config {source.model} is not the diffusers folder or Hub id of a transformer.")
        return with_given_files(_with_transformer(index, absolute(spec.model), memo), spec, memo)
    if spec.model in FAMILIES:
        return None
    index = local_pipeline_index(spec)
    if index is None or _transformers_without_configs(index):
        index = _fetch_pipeline_index(spec, report)
    index = _fetch_pipeline_index(spec, report) if index and needs_stock_pipeline(index) else None
    if index:
        check_has_configs(index)
    return index and with_given_files(index, spec, memo)


def config_source(spec: Spec, memo: Memo) -> Spec | None:
    """Return the model that completes a single file, or None if the spec's model is no such file."""
    is_file = isinstance(spec.model, str) and spec.model not in FAMILIES and os.path.isfile(absolute(spec.model))
    if spec.config and not is_file:
        raise InputError(f"--config is for a transformer's single file, and {spec.model} is not one.", "Leave it out.")
    if spec.config:
        source = FAMILIES[str(spec.config)].repository if spec.config in FAMILIES else spec.config
        return Spec(source, revision=spec.revision)
    repository = repository_of(absolute(spec.model), memo) if is_file else None
    return Spec(repository, revision=spec.revision or "main") if repository else None


def _with_transformer(index: PipelineIndex, path: Path, memo: Memo) -> PipelineIndex:
    """A whole checkpoint also has other components, each under its own name."""
    prefixes = {name.partition(".")[0] for name in read_outlines(path) or ()}
    inside = [name for name in index.components if name in prefixes and not misfit(index, name, path, memo)]
    places = sorted(index.transformers)
    candidates = [([place], file) for place, file in _by_noise_level(places, path).items()] or [(places, path)]
    denoisers = {_component_for(index, names, file, memo): file for names, file in candidates}
    return index._replace(files={**index.files, **dict.fromkeys(inside, path), **denoisers})


def _by_noise_level(places: Sequence[str], path: Path) -> dict[str, Path]:
    """Return the file, and its fellow if that lies beside it, by their places among two denoisers."""
    if len(places) != 2 or not NOISE_LEVEL.search(path.name):
        return {}
    beside = {name.lower(): path.with_name(name) for name in list_folder(path.parent)} | {path.name.lower(): path}
    names = (NOISE_LEVEL.sub(level, path.name).lower() for level in ("high", "low"))
    return {place: beside[name] for place, name in zip(places, names, strict=True) if name in beside}


def with_given_files(index: PipelineIndex, spec: Spec, memo: Memo) -> PipelineIndex:
    given: dict[str, Path] = {}
    for option, kind, names in (
        ("--vae", "vae", [spec.vae] if spec.vae else []),
        ("--text-encoder", "text_encoder", spec.encoders),
    ):
        for path in map(absolute, names):
            candidates = [name for name in index.components if kind in name and name not in given]
            if not candidates:
                raise InputError(f"{index.class_name} has no place for the {option} {path}.", "Leave it out.")
            file = _only_file(path, option)
            given[_component_for(index, sorted(candidates, key=len), file, memo)] = file
    return index._replace(files={**index.files, **given})


def _only_file(path: Path, option: str) -> Path:
    files = component_files(path)
    if len(files) != 1:
        raise InputError(f"{option} {path} must be one .safetensors file, or a folder that has its weights in one.")
    return files[0]


def _component_for(index: PipelineIndex, candidates: Sequence[str], path: Path, memo: Memo) -> str:
    for name in candidates:
        if not misfit(index, name, path, memo):
            return name
    raise InputError(misfit(index, candidates[0], path, memo))


def gets_block_plans(spec: Spec, blocks: bool, memo: Memo, report: Reporter) -> bool:
    """``blocks`` says whether the user has asked for them."""
    return blocks or stock_pipeline_index(spec, memo, report) is not None


def is_known_to_get_block_plans(spec: Spec, memo: Memo) -> bool:
    """Say so without the network. Of a Hub model whose configs are not here, nothing is known."""
    if config_source(spec, memo):
        return True
    index = local_pipeline_index(spec)
    is_here = index is not None and (_has_configs(index) or not isinstance(locate(spec.identity), Repository))
    return index is not None and is_here and needs_stock_pipeline(index)


def needs_stock_pipeline(index: PipelineIndex) -> bool:
    """Say whether the pipeline has a transformer of no named family, or a variant of one, such as FLUX Fill."""
    class_names = {component.name for component in index.transformers.values()}
    if not class_names or index.is_modular or not class_names <= _FAMILY_TRANSFORMERS:
        return bool(class_names)
    try:
        read_architecture(index.folder, index.folder.name)
    except InputError as error:  # Opening a damaged folder says what is wrong with it.
        return isinstance(error, UnsupportedModelError)
    return False


def check_block_options(spec: Spec, also: Collection[str] = ()) -> None:
    """Refuse the options that only whole plans have."""
    for option in dataclasses.fields(spec):
        if option.name not in (*_BLOCK_OPTIONS, *also) and getattr(spec, option.name) != option.default:
            raise InputError(
                f"--{FLAGS[option.name]} does not apply to block plans, which take their weights and add-ons from the "
                "pipeline that runs them.",
                "Leave it out.",
            )


def local_pipeline_index(spec: Spec) -> PipelineIndex | None:
    """Return the index of the spec's diffusers folder or Hub model, if this machine has it."""
    if spec.model in FAMILIES:
        return None
    source = locate(spec.identity)
    folder = source.local_folder() if isinstance(source, Repository) else source
    return read_pipeline_index(folder) if os.path.isdir(folder) else None


def _fetch_pipeline_index(spec: Spec, report: Reporter) -> PipelineIndex | None:
    """Return the model's index. Of a Hub model, the configs and tokenizers are downloaded first, but no weights."""
    source = locate(spec.identity)
    index = local_pipeline_index(spec)
    if isinstance(source, Repository) and (index is None or not _has_configs(index)):
        description = f"Downloading {source.id}"
        folder: Path = run_child(
            description, None, report, download_pipeline_configs, source.id, source.revision, hub_cache()
        )
        return read_pipeline_index(folder)
    return index


def fetch_pipeline_weights(spec: Spec, index: PipelineIndex, memo: Memo, report: Reporter) -> None:
    """Download the weights that a Hub model lacks, at the commit that its configs came from."""
    source = locate((config_source(spec, memo) or spec).identity)
    if isinstance(source, Repository) and (missing := components_without_weights(index)):
        arguments = (source.id, index.folder.name, missing, hub_cache())
        run_child(f"Downloading {source.id}", None, report, download_pipeline_weights, *arguments)


def _transformers_without_configs(index: PipelineIndex) -> list[str]:
    return [name for name in index.transformers if not os.path.isfile(index.folder / name / "config.json")]


def check_has_configs(index: PipelineIndex) -> None:
    for name in _transformers_without_configs(index):
        raise InputError(f"{index.folder} has no {name}/config.json.", "Download it again.")


def _has_configs(index: PipelineIndex) -> bool:
    """A component's config is downloaded last, so the others of its small files are there if that one is."""
    return all(
        any(name.endswith("config.json") for name in list_folder(index.folder / part)) for part in index.components
    )
