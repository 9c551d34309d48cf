"""Open the model that a spec names, with its add-ons."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from msgspec.structs import replace

from engine_builder.addons.embeddings import with_embeddings
from engine_builder.addons.lora import with_loras
from engine_builder.addons.overlay import architecture_of, with_components
from engine_builder.addons.parts import is_difference, with_controlnet, with_encoders, with_ip_adapter, with_vae
from engine_builder.checkpoints.download import Needs
from engine_builder.checkpoints.folder import read_architecture, subfolders, weight_files, with_folder
from engine_builder.checkpoints.hub import HUB_ID, Repository
from engine_builder.core.errors import CacheMissError, InputError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.files import Remember, absolute, nearest_path, read_model_params
from engine_builder.families.family import Checkpoint, Model
from engine_builder.families.registry import FAMILIES, PARTS, unsupported
from engine_builder.families.signs import kind_of
from engine_builder.spec import Spec, on_disk
from engine_builder.weights.held import InMemory
from engine_builder.weights.named import Index, Weights, read_index

Vet = Callable[[Checkpoint], None]


def open_model(
    spec: Spec,
    remember: Remember,
    *,
    with_weights: bool,
    download: bool,
    report: Reporter = SILENT,
    vet: Vet | None = None,
) -> Checkpoint:
    """Without ``download``, a Hub model has only the weights that are already here.

    ``vet`` may refuse the architecture before any weights are downloaded.
    """
    held = spec.model if isinstance(spec.model, InMemory) else None
    if held and not held._base:
        if spec.revision:
            raise InputError("--revision is for Hub models, and this one is in memory.")
        checkpoint, components = architecture_of(held)
        if spec.vae:
            components = {name: each for name, each in components.items() if not _is_autoencoder(checkpoint, name)}
    else:
        components = dict(held._weights) if held else {}
        named = on_disk(spec) if held else spec
        checkpoint = _from_files(named, components, remember, with_weights, download, report, vet)
    checkpoint = _add(checkpoint, spec, remember, report, components)
    checkpoint.family.check_whole(checkpoint)
    if with_weights:
        _check_present(checkpoint, spec)
    for warning in checkpoint.warnings:
        report.warn(warning)
    return checkpoint


def _check_present(checkpoint: Checkpoint, spec: Spec) -> None:
    """UIs keep a transformer, its text encoders and its VAE in files of their own."""
    for part in (part for part in checkpoint.lacks if part not in checkpoint.weights and part in (spec.parts or PARTS)):
        option = "--vae" if part in checkpoint.family.AUTOENCODER else "--text-encoder"
        raise InputError(
            f"{checkpoint.name} has no {part} ({checkpoint.networks[part].class_name}). Give its file with {option}."
        )


def _is_autoencoder(checkpoint: Checkpoint, component: str) -> bool:
    return set(checkpoint.family.parts_in(component)) <= set(checkpoint.family.AUTOENCODER)


def _from_files(
    spec: Spec,
    held: Iterable[str],
    remember: Remember,
    with_weights: bool,
    download: bool,
    report: Reporter,
    vet: Vet | None,
) -> Checkpoint:
    """Less the weights of the ``held`` components."""
    source = locate(spec.identity)
    name = str(spec.model)
    replaced = [part for family in FAMILIES.values() for part in family.AUTOENCODER] if spec.vae else []
    wanted = [part for part in spec.parts or PARTS if part not in replaced]
    if any(is_difference(path, remember) for path in spec.controlnets):
        wanted += [family.DENOISER for family in FAMILIES.values()]
    given = {part for family in FAMILIES.values() for component in held for part in family.parts_in(component)}
    wanted = [part for part in wanted if part not in given]
    if isinstance(source, Repository):
        if given and name in FAMILIES:
            wanted = [part for part in wanted if part in FAMILIES[name].networks]
        return _from_hub(spec, source, wanted if with_weights else (), remember, download, report, vet)
    if not os.path.isdir(source):
        return _from_whole(read_index(source, remember), read_model_params(source), name, wanted)
    checkpoint = read_architecture(source, name)
    inner = subfolders(checkpoint.networks)
    # A folder of configs alone is enough for swappable plans. Weights that are there are checked all the same.
    if with_weights or any(weight_files(source / inner[part], checkpoint.networks[part]) for part in inner):
        return _add_weights(checkpoint, source, wanted, remember)
    return checkpoint


def locate(named: Model) -> Path | Repository:
    """An alias wins over a path, and a path over a Hub id."""
    model = named.model
    if model in FAMILIES:
        return Repository(FAMILIES[model].repository, named.revision or "main")
    path = absolute(model)
    if os.path.exists(path):
        if named.revision:
            raise InputError(f"--revision is for Hub models, and {model} is on this machine.")
        return path.parent if path.name == "model_index.json" else path
    near = nearest_path(model) or next(iter(difflib.get_close_matches(model[:100], FAMILIES, 1, 0.7)), None)
    hint = f" Did you mean {near}?" if near else ""
    if HUB_ID.fullmatch(model) and not model.endswith((".safetensors", ".ckpt")):
        repository = Repository(model, named.revision or "main")
        if named.revision or not (near or os.path.isdir(path.parent)) or repository.snapshot(Needs()):
            return repository
        raise InputError(f"{model} does not exist.{hint} If you mean the model on the Hub, add --revision main.")
    raise InputError(
        f"{model} does not exist.{hint} Name a model on this machine, "
        f"a Hub id (owner/name) or an alias ({', '.join(FAMILIES)})."
    )


def _from_hub(
    spec: Spec,
    source: Repository,
    parts: Sequence[str],
    remember: Remember,
    download: bool,
    report: Reporter,
    vet: Vet | None,
) -> Checkpoint:
    name = str(spec.model)
    published = FAMILIES[name].published(name) if name in FAMILIES else None
    if published and not parts:
        return published
    needs = Needs(weights=parts, half=spec.precision not in ("bf16", "fp32"))
    if parts and not source.snapshot(needs) and (published or (download and (vet or spec.encoders))):
        # A bad addition or part is refused before gigabytes are fetched, and what an addition replaces is not fetched.
        bare = published or read_architecture(source.fetch(Needs(), report), name)
        added = _add(bare, spec, remember, Reporter(lambda event: None), {})
        parts = [part for part in parts if part not in added.weights]
        needs = replace(needs, weights=parts)
        if vet:
            vet(added)
    if local := source.fetch(needs, report) if download else source.snapshot(needs):
        return _add_weights(read_architecture(local, name), local, parts, remember)
    if published:
        return published
    if configs := source.snapshot(Needs()):
        return read_architecture(configs, name)
    raise CacheMissError(f"{name} has not been downloaded.")


def _add_weights(checkpoint: Checkpoint, root: Path, parts: Sequence[str], remember: Remember) -> Checkpoint:
    inner = subfolders(checkpoint.networks)
    for name in dict.fromkeys(inner[part] for part in inner if part in parts):
        checkpoint = with_folder(
            checkpoint, root / name, [part for part in inner if inner[part] == name], parts, remember
        )
    return checkpoint


def _from_whole(index: Index, params: Mapping[str, Any], name: str, parts: Sequence[str]) -> Checkpoint:
    """A whole model in one source. The tensors tell the architecture."""
    for family in FAMILIES.values():
        if checkpoint := family.from_tensors(index, params, name):
            return family.with_weights(checkpoint, index.weights, list(checkpoint.networks), parts, name)
    if variant := next(filter(None, (family.variant_in(index.weights) for family in FAMILIES.values())), None):
        raise unsupported(f"{name} is {variant}, which is")
    kind = kind_of(index.weights)
    raise InputError(f"{name} is {'a model that lacks its first layers' if 'whole model' in kind else kind}.")


def _add(
    checkpoint: Checkpoint, spec: Spec, remember: Remember, report: Reporter, held: dict[str, Weights]
) -> Checkpoint:
    def with_held(checkpoint: Checkpoint) -> Checkpoint:
        return with_components(checkpoint, cast(InMemory, spec.model), held) if held else checkpoint

    if spec.vae:
        checkpoint = with_vae(checkpoint, str(spec.vae), remember)
    if spec.encoders:
        checkpoint = with_encoders(checkpoint, list(map(str, spec.encoders)), remember)
    checkpoint = with_held(checkpoint)
    for name in spec.controlnets:
        checkpoint = with_controlnet(checkpoint, str(name), remember)
    checkpoint = with_held(checkpoint)  # a ControlNet may build on the denoiser's weights, and be replaced itself
    if held:
        raise InputError(f"Weights were given for {min(held)}, and the model has {', '.join(checkpoint.networks)}.")
    if spec.ip_adapter:
        checkpoint = with_ip_adapter(checkpoint, str(spec.ip_adapter), spec.image_encoder, remember)
    if spec.embeddings:
        checkpoint = with_embeddings(checkpoint, list(map(str, spec.embeddings)), remember)
    checkpoint = _with_prediction(checkpoint, spec.prediction_type, report)
    for part in spec.parts:
        if part not in checkpoint.networks:
            raise InputError(f"--parts: {spec.model} has no {part}. It has {', '.join(checkpoint.networks)}.")
    return with_loras(checkpoint, spec.loras, remember, report) if spec.loras else checkpoint


def _with_prediction(checkpoint: Checkpoint, wanted: str | None, report: Reporter) -> Checkpoint:
    """The user's word wins, as a file's own is sometimes wrong."""
    scheduler = checkpoint.settings.scheduler
    own = scheduler.get("prediction_type", "epsilon")
    if wanted is None:
        if checkpoint.doubt:
            other = "v_prediction" if own == "epsilon" else "epsilon"
            report.warn(
                f"{checkpoint.name} does not say what it predicts, so {own} is assumed; {checkpoint.doubt}. "
                f"If its images are noise or flat, give --prediction-type {other}."
            )
        return checkpoint
    if checkpoint.settings.flow:
        raise InputError(f"--prediction-type does not apply to {checkpoint.name}, which is a flow-matching model.")
    if checkpoint.states_prediction and own != wanted:
        report("note", message=f"{checkpoint.name} says that it predicts {own}. {wanted} is used, as you asked.")
    return replace(checkpoint, settings=replace(checkpoint.settings, scheduler=scheduler | {"prediction_type": wanted}))
