"""Write a bundle. It appears whole, or not at all."""

import dataclasses
import json
import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from engine_builder.cache.bundle_index import (
    BUNDLE_FORMAT,
    INDEX_SECTION,
    BundledFile,
    BundledPart,
    BundleIndex,
    model_index_checksum,
)
from engine_builder.core.errors import DamagedEngineError, InputError, explaining_missing_packages
from engine_builder.core.events import Listener, Reporter
from engine_builder.core.files import absolute, no_memo, sha256_of
from engine_builder.core.writing import atomic_output, clear_drafts
from engine_builder.models.addons.components import is_difference_controlnet
from engine_builder.models.addons.lora_files import lora_digest
from engine_builder.models.addons.plugin import check_plugins_have_engines
from engine_builder.models.checkpoints.folder import TOKENIZER_FILES, subfolders, weight_file_names
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.engines import Engines
from engine_builder.pipelines.tokenizers import tokenizer_folders, tokenizer_padding
from engine_builder.plans.plan import Engine, Plan
from engine_builder.weights.in_memory import InMemory
from engine_builder.weights.weight import check_unchanged


def write_bundle(
    engines: Engines, out: str | os.PathLike[str], *, weights: bool = True, on_event: Listener | None = None
) -> Path:
    """Write engines, with their configs and tokenizers, into a new or empty folder. Return the folder's path.

    The model's weights are included unless ``weights`` is False. They serve swappable plans, the onnx runtime and
    parts that have no plan. Baked plans run without them. Engines that were chosen for this machine's GPU alone are
    replaced by portable ones, which are built if they are not cached.
    """
    folder = absolute(out)
    spec = engines.spec
    report = Reporter(on_event)
    check_bundling(spec, folder, weights)
    engines = engines.source.portable_engines(on_event) or engines
    source = engines.source
    source.restore_missing_files(on_event)
    checkpoint = source.checkpoint
    family = checkpoint.family
    if spec.controlnets and not {family.DENOISER, *checkpoint.controlnets} <= engines.keys():
        raise InputError(
            f"A bundle with ControlNets needs plans for them and for the {family.DENOISER}. "
            "Add both to --parts, which is Spec(parts=...) in Python."
        )
    check_plugins_have_engines(spec, checkpoint, [part for part in checkpoint.networks if part not in engines])
    parts_with_weights = _parts_with_weights(spec, checkpoint, weights)
    if any(part not in checkpoint.weights for part in parts_with_weights):
        checkpoint = source.open_with_weights(dataclasses.replace(spec, parts=()), report)
    checkpoint = source.with_prediction_type(checkpoint, report)
    if checkpoint.embeddings:
        report.warn(
            f"A --lora holds the textual inversions {', '.join(checkpoint.embeddings)}, and a bundle keeps none. "
            "Bundle with --swappable, and give that LoRA when you generate."
        )
    tokenizers = tokenizer_folders(spec, checkpoint, report)
    configs = family.detector().folder_configs(checkpoint)
    lora_digests = tuple(lora_digest(lora, no_memo) for lora in spec.loras)

    report("started", stage="bundle")
    with atomic_output(folder, last="model_index.json") as draft:
        for name, tokenizer_folder in tokenizers.items():
            _copy_tokenizer(tokenizer_folder, draft / name, tokenizer_padding(name, spec, checkpoint))
        for name, config in configs.items():
            _write_json(draft / name, config)
        float_type = split_precision(spec.precision).float_type
        _write_weights(checkpoint, parts_with_weights, engines.keys(), float_type, draft)
        parts = {name: _copy_engine(engine, draft) for name, engine in engines.items()}
        files = _describe_files(draft)
        _check_copies(engines, parts, files)
        index = BundleIndex(BUNDLE_FORMAT, weights, parts, files, source.made_from(), lora_digests)
        _write_model_index(draft, configs["model_index.json"], index)
    report("finished", stage="bundle")
    return folder


def check_bundling(spec: Spec, out: Path, weights: bool) -> None:
    """Make the checks on a bundle that need no plans, so that a mistake is found before a build."""
    if isinstance(spec.model, InMemory):
        raise InputError("A bundle is made from files. Save the model and name that: the same plans will serve it.")
    if spec.embeddings:
        raise InputError("An --embedding changes no plan, so a bundle holds none. Give it when you generate instead.")
    if spec.ip_adapter:
        raise InputError("A bundle cannot hold an --ip-adapter. Share its plans through a --remote.")
    clear_drafts(out)
    if os.path.lexists(out) and not _is_empty_folder(out):
        raise InputError(f"{out} exists already. Name a new or empty folder.")
    if spec.swappable and not weights:
        if spec.loras:
            raise InputError(
                "A --lora is merged into the weights, which --no-weights leaves out. Give it when you generate instead."
            )
        if any(is_difference_controlnet(name, no_memo) for name in spec.controlnets):
            raise InputError("A difference --controlnet depends on the weights, which --no-weights leaves out.")


def needs_weights(engines: Engines) -> bool:
    """Say whether a bundle of these engines needs the model's weights to generate on a GPU."""
    return engines.spec.swappable or any(part not in engines for part in engines.source.checkpoint.networks)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _parts_with_weights(spec: Spec, checkpoint: Checkpoint, include_weights: bool) -> list[str]:
    """List the parts whose weights go into the bundle."""
    if include_weights:
        return list(checkpoint.networks)
    if not spec.swappable:
        return []
    # A ControlNet, VAE or text encoder that was added is no part of the model that the bundle is later given.
    added_parts = list(checkpoint.controlnets)
    if spec.vae:
        added_parts.extend(checkpoint.family.AUTOENCODER)
    if spec.encoders:
        added_parts.extend(part for part in checkpoint.family.TOKENIZERS if part in checkpoint.networks)
    return added_parts


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1))


def _copy_tokenizer(source: Path, destination: Path, settings: dict[str, Any]) -> None:
    """Copy a tokenizer's files, and write these settings into its configs."""
    special_tokens = {key: value for key, value in settings.items() if key.endswith("_token")}
    changes_by_file = {"tokenizer_config.json": settings, "special_tokens_map.json": special_tokens}
    destination.mkdir(parents=True)
    for name in TOKENIZER_FILES:
        if not (source / name).is_file():
            continue
        shutil.copyfile(source / name, destination / name)
        if changes := changes_by_file.get(name):
            config = json.loads((destination / name).read_bytes())
            _write_json(destination / name, config | changes)


@explaining_missing_packages()
def _write_weights(
    checkpoint: Checkpoint, parts: list[str], parts_with_plans: Collection[str], float_type: str | None, draft: Path
) -> None:
    """Write the weights of these parts as they are built: in their part's precision, with any LoRA merged.

    Parts that share a subfolder, as the two halves of a VAE do, share one file.
    """
    if not parts:
        return
    from engine_builder.weights.arrays import save_weights

    subfolder_of = subfolders(checkpoint.networks)
    subfolders_with_plans = {subfolder_of.get(part) for part in parts_with_plans}
    for subfolder in dict.fromkeys(subfolder_of[part] for part in parts):
        parts_inside = [part for part in parts if subfolder_of[part] == subfolder]
        weights = {name: weight for part in parts_inside for name, weight in checkpoint.weights[part].items()}
        last_part = parts_inside[-1]
        precision = checkpoint.family.precision(checkpoint, last_part, float_type)
        path = draft / subfolder / weight_file_names(checkpoint.networks[last_part])[0]
        would_round = precision == "bf16" and any(weight.stored.dtype != "bfloat16" for weight in weights.values())
        if would_round and subfolder not in subfolders_with_plans:  # With no plan, torch runs the part in fp32.
            precision = "fp32"
        save_weights(weights, precision, path)
        check_unchanged(weights)


def _copy_engine(engine: Engine, draft: Path) -> BundledPart:
    """Copy an engine's plan, graph and plugin libraries into the bundle, and return its record for the index."""
    fields = {field: getattr(engine, field) for field in Plan.__struct_fields__}
    fields["model"] = Path(engine.model).name  # A bundle travels, and the names of its maker's folders should not.
    part = BundledPart(
        key=engine.key,
        plan=f"{engine.part}.plan",
        graph=f"{engine.part}.onnx",
        libraries=tuple(f"{sha256[:16]}{path.suffix}" for path, sha256 in engine.libraries),
        details=Plan(**fields),
    )
    for name, (path, _) in zip(part.file_names(), engine.files(), strict=True):
        shutil.copyfile(path, draft / name)
    return part


def _describe_files(draft: Path) -> dict[str, BundledFile]:
    """Return the digest and size of every file in the bundle but ``model_index.json``, which will hold them."""
    paths = [path for path in sorted(draft.rglob("*")) if path.is_file() and path.name != "model_index.json"]
    return {path.relative_to(draft).as_posix(): BundledFile(sha256_of(path), path.stat().st_size) for path in paths}


def _check_copies(engines: Engines, parts: Mapping[str, BundledPart], files: Mapping[str, BundledFile]) -> None:
    """Check that the copies of every engine's files have the digests that the cache recorded for them."""
    for name, part in parts.items():
        copied_digests = [files[file_name].sha256 for file_name in part.file_names()]
        expected_digests = [sha256 for _, sha256 in engines[name].files()]
        if copied_digests != expected_digests:
            advice = engines.source.discard_damaged_files()
            raise DamagedEngineError(f"{name} is damaged in the cache. {advice}")


def _write_model_index(draft: Path, config: dict[str, Any], index: BundleIndex) -> None:
    """Write diffusers' ``model_index.json``, with the bundle's index and a checksum added to it."""
    checksum = model_index_checksum(config | {INDEX_SECTION: index})
    _write_json(draft / "model_index.json", config | {INDEX_SECTION: replace(index, checksum=checksum)})
