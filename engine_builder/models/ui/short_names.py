"""Complete a spec's options from a UI's folder: turn short names into paths, and add the files that a model lacks."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.core.errors import Error, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import WEIGHT_SUFFIXES, Memo, absolute
from engine_builder.models.addons.components import with_text_encoders
from engine_builder.models.any_transformer import config_source, stock_pipeline_index
from engine_builder.models.checkpoints.component import denoiser_config_path
from engine_builder.models.checkpoints.hub import HUB_ID
from engine_builder.models.checkpoints.pipeline_weights import components_without_weights
from engine_builder.models.checkpoints.single_file import open_single_file
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.options.loras import parse_lora
from engine_builder.models.spec import Spec
from engine_builder.models.ui.comfy_tokenizers import comfy_tokenizer_folders
from engine_builder.models.ui.companions import fitting_encoders, fitting_files, fitting_vaes
from engine_builder.models.ui.folder import UiFile, UiFolder


class _Field(NamedTuple):
    option: str
    kinds: tuple[str, ...]
    """The kinds of file among which its short names are looked for."""


_FIELDS = {
    "model": _Field("The model", ("checkpoints", "diffusion_models", "diffusers")),
    "vae": _Field("--vae", ("vae", "vae_approx")),
    "encoders": _Field("--text-encoder", ("text_encoders",)),
    "loras": _Field("--lora", ("loras",)),
    "embeddings": _Field("--embedding", ("embeddings",)),
    "controlnets": _Field("--controlnet", ("controlnet",)),
}


def with_ui_files(options: Mapping[str, Any], folder: UiFolder, memo: Memo, report: Reporter) -> dict[str, Any]:
    """Return a spec's options with paths in place of short names, and with the files that the model lacks.

    If the folder is confined, every path that is added lies inside its bounds, and no other path is looked at. A name
    that is not found there is left as it is, for the caller to refuse or allow.
    """
    return with_missing_files(with_full_paths(options, folder), folder, memo, report)


def with_full_paths(options: Mapping[str, Any], folder: UiFolder, recipe: Path | None = None) -> dict[str, Any]:
    """Replace each short name with its file's path. Give the ``recipe`` if some of the options were read from one."""

    def resolve(field: str, value: Any) -> Any:
        if isinstance(value, list | tuple) and field not in ("model", "vae"):
            return [resolve_one(field, item) for item in value]
        return resolve_one(field, value)

    def resolve_one(field: str, value: Any) -> Any:
        if field == "loras":
            lora = parse_lora(value)
            return lora._replace(path=full_path(field, lora.path, folder, recipe))
        return full_path(field, value, folder, recipe) if isinstance(value, str) else value

    resolved = dict(options)
    for field in _FIELDS.keys() & options.keys():
        is_hub_model = field == "model" and options.get("revision")
        if options[field] and not is_hub_model:
            resolved[field] = resolve(field, options[field])
    return resolved


def full_path(field: str, name: str, folder: UiFolder, recipe: Path | None = None) -> str:
    """Return the path for one value of a field. An alias or a path wins over a short name, and that over a Hub id."""
    is_alias = field == "model" and name in FAMILIES
    if not name or is_alias or (not folder.is_confined and os.path.lexists(absolute(name))):
        return name
    # A recipe's paths have been joined to its own folder.
    short_name = name.removeprefix(os.path.join(recipe.parent, "")) if recipe else name
    option, kinds = _FIELDS[field]
    if path := folder.find(short_name, kinds, option):
        return str(path)
    is_path = os.path.isabs(short_name) or short_name.startswith((".", "~"))
    may_be_hub_id = field == "model" and HUB_ID.fullmatch(name) and not name.endswith(WEIGHT_SUFFIXES)
    if folder.is_confined or is_path or may_be_hub_id:
        return name
    nearest = folder.nearest_name(short_name, kinds)
    advice = f"Did you mean {nearest}?" if nearest else f"It was looked for among the {' and '.join(kinds)} there."
    raise InputError(f"{option} {short_name[:200]} is neither a path nor a name in {folder.folder}. {advice}")


def with_missing_files(options: Mapping[str, Any], folder: UiFolder, memo: Memo, report: Reporter) -> dict[str, Any]:
    """Add the text encoders, the VAE and the tokenizers that a single file lacks, where the folder has them."""
    completed = dict(options)
    spec = Spec(**options)
    if _may_open(spec, folder) and config_source(spec, memo):
        return completed | _files_for_stock_pipeline(spec, folder, memo, report)
    checkpoint = _open_if_single_file(spec, folder, memo)
    if checkpoint is None:
        return completed
    family = checkpoint.family

    def is_needed(part: str) -> bool:
        return part in checkpoint.missing_parts and (not spec.parts or part in spec.parts)

    encoders = [
        _only_file(files, part, "--text-encoder", folder, report)
        for part, files in fitting_encoders(checkpoint, folder, memo).items()
        if is_needed(part)
    ]
    if any(encoders):
        completed["encoders"] = [*spec.encoders, *filter(None, encoders)]
    needs_vae = not spec.vae and any(map(is_needed, family.AUTOENCODER))
    if needs_vae and (vae := _only_file(fitting_vaes(checkpoint, folder, memo), "VAE", "--vae", folder, report)):
        completed["vae"] = vae
    root = folder.tokenizer_root
    encoder_kinds = {family.PARTS[part] for part in family.TOKENIZERS if part in checkpoint.networks}
    if root and not spec.tokenizer and not checkpoint.folder and encoder_kinds <= comfy_tokenizer_folders(root).keys():
        completed["tokenizer"] = str(root)
    return completed


def _files_for_stock_pipeline(spec: Spec, folder: UiFolder, memo: Memo, report: Reporter) -> dict[str, Any]:
    """Return the options that name the folder's files for the components that have no weights on this machine."""
    index = stock_pipeline_index(spec, memo, report)
    assert index is not None
    found: dict[str, Any] = {}
    for component in components_without_weights(index):
        is_vae = component == "vae"
        if is_vae or component.startswith("text_encoder"):
            option = "--vae" if is_vae else "--text-encoder"
            files = fitting_files(index, component, folder, memo)
            if len(files) > 1:  # With none of them, yet another would be downloaded.
                raise InputError(
                    f"Several files fit as the {component}: {folder.describe(files)}.", f"Name one with {option}."
                )
            if path := _only_file(files, component, option, folder, report):
                found |= {"vae": path} if is_vae else {"encoders": [*found.get("encoders", spec.encoders), path]}
    return found


def _may_open(spec: Spec, folder: UiFolder) -> bool:
    if not isinstance(spec.model, str) or spec.model in FAMILIES:
        return False
    names = [spec.model, *map(str, spec.encoders)]
    return not folder.is_confined or all(os.path.isabs(name) and folder.allows(Path(name)) for name in names)


def _open_if_single_file(spec: Spec, folder: UiFolder, memo: Memo) -> Checkpoint | None:
    """Open a model that is one file or a lone denoiser, with the text encoders that were named for it.

    Return None for any other model. A fault in these files is left to be reported when the model is opened for use.
    """
    if not _may_open(spec, folder):
        return None
    path = absolute(spec.model)
    try:
        if not os.path.isfile(path) and not (os.path.isdir(path) and denoiser_config_path(path)):
            return None
        return with_text_encoders(
            open_single_file(path, str(spec.model), [], memo), list(map(str, spec.encoders)), memo
        )
    except (Error, OSError):
        return None


def _only_file(files: Sequence[UiFile], role: str, option: str, folder: UiFolder, report: Reporter) -> str | None:
    """Return the path of the one file that fits, and say which it is. If several fit, the user must choose."""
    if len(files) == 1:
        report("note", message=f"The {role} is {folder.describe(files)}, the only file that fits.")
        return str(files[0].path)
    if files:
        report.warn(
            f"Several files fit as the {role}, so none is used: {folder.describe(files)}. Name one with {option}."
        )
    return None
