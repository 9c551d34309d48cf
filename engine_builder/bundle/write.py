"""Write a bundle. It appears whole, or not at all."""

import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from engine_builder.api import Engines
from engine_builder.bundle.index import BUNDLE_FORMAT, SECTION, BundledPart, BundleIndex, File
from engine_builder.checkpoints.folder import TOKENIZER_FILES, subfolders, weight_file_names
from engine_builder.core.errors import DamagedEngineError, Error, InputError, needing_packages
from engine_builder.core.events import Listener, Reporter
from engine_builder.core.files import absolute, forget, sha256_of
from engine_builder.families.family import Checkpoint
from engine_builder.model import open_model
from engine_builder.pipelines.tokenizers import padding_for, tokenizer_folders
from engine_builder.plans.plan import Engine, Plan
from engine_builder.spec import without_folders
from engine_builder.weights.named import check_unchanged


def check_destination(out: Path) -> None:
    if os.path.lexists(out) and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} exists already. Name a new or empty folder.")


def write_bundle(
    engines: Engines, out: str | os.PathLike[str], *, weights: bool = True, on_event: Listener | None = None
) -> Path:
    """The weights serve swappable plans, the onnx runtime and parts that have no plan. Baked plans run without them."""
    folder = absolute(out)
    spec = engines.spec
    report = Reporter(on_event)
    check_destination(folder)
    checkpoint = engines._checkpoint
    denoiser = checkpoint.family.DENOISER
    if spec.controlnets and not {denoiser, *checkpoint.controlnets} <= engines.keys():
        raise InputError(f"A bundle with ControlNets needs plans for them and for the {denoiser}. Add both to --parts.")
    if weights and checkpoint.weights.keys() != checkpoint.networks.keys():
        checkpoint = open_model(
            dataclasses.replace(spec, parts=()), forget, with_weights=True, download=True, report=report
        )
    tokenizers = tokenizer_folders(spec, checkpoint, report)
    draft = folder.with_name(f".{folder.name}.{secrets.token_hex(4)}.partial")
    try:
        report("started", stage="bundle")
        configs = checkpoint.family.configs(checkpoint)
        for name, source in tokenizers.items():
            _copy_tokenizer(source, draft / name, padding_for(name, spec, checkpoint))
        for name, config in configs.items():
            _write_json(draft / name, config)
        # A ControlNet is no part of the model that a weightless bundle is later given, so its weights stay.
        kept = checkpoint.controlnets if spec.swappable else []
        _write_weights(checkpoint, list(checkpoint.networks) if weights else kept, spec.precision, draft)
        parts = {name: _copy_plan(engine, draft) for name, engine in engines.items()}
        paths = [path for path in sorted(draft.rglob("*")) if path.is_file() and path.name != "model_index.json"]
        files = {path.relative_to(draft).as_posix(): File(sha256_of(path), path.stat().st_size) for path in paths}
        _check_copies(engines, parts, files)
        index = BundleIndex(BUNDLE_FORMAT, weights, parts, files, without_folders(spec).identity)
        _write_json(draft / "model_index.json", configs["model_index.json"] | {SECTION: index})
        if folder.is_dir():
            folder.rmdir()
        draft.rename(folder)
    except OSError as error:
        raise Error(f"Cannot write the bundle {folder}: {error}") from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    report("finished", stage="bundle")
    return folder


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value), indent=1))


def _copy_tokenizer(source: Path, out: Path, padding: dict[str, str]) -> None:
    out.mkdir(parents=True)
    for name in (name for name in TOKENIZER_FILES if (source / name).is_file()):
        shutil.copyfile(source / name, out / name)
        if padding and name in ("tokenizer_config.json", "special_tokens_map.json"):
            _write_json(out / name, json.loads((out / name).read_bytes()) | padding)


@needing_packages()
def _write_weights(checkpoint: Checkpoint, parts: list[str], precision: str | None, draft: Path) -> None:
    """As they are built: in their part's precision, with any LoRA merged."""
    folders = subfolders(checkpoint.networks)
    for inner, last in {folders[part]: part for part in parts}.items():
        from safetensors.torch import save_file

        from engine_builder.weights.arrays import Reader
        from engine_builder.weights.merge import as_tensor

        weights = {
            name: weight
            for part in parts
            if folders[part] == inner
            for name, weight in checkpoint.weights[part].items()
        }
        kind = checkpoint.family.precision(checkpoint, last, precision)
        path = draft / inner / weight_file_names(checkpoint.networks[last])[0]
        read = Reader(kind)
        save_file(
            {name: as_tensor(read(name, weight), kind) for name, weight in weights.items()}, path, {"format": "pt"}
        )
        shutil.copymode(draft / inner / "config.json", path)  # safetensors ignores the umask
        check_unchanged(weights)


def _copy_plan(engine: Engine, draft: Path) -> BundledPart:
    names = [
        f"{engine.part}.plan",
        f"{engine.part}.onnx",
        *(f"{sha256[:16]}{path.suffix}" for path, sha256 in engine.libraries),
    ]
    for name, (path, _) in zip(names, engine.files(), strict=True):
        shutil.copyfile(path, draft / name)
    fields = {field: getattr(engine, field) for field in Plan.__struct_fields__}
    fields["model"] = Path(engine.model).name  # a bundle travels, and its maker's folders should not
    return BundledPart(engine.key, names[0], names[1], tuple(names[2:]), Plan(**fields))


def _check_copies(engines: Engines, parts: Mapping[str, BundledPart], files: Mapping[str, File]) -> None:
    for name, part in parts.items():
        if [files[copy].sha256 for copy in (part.plan, part.graph, *part.libraries)] != [
            sha256 for _, sha256 in engines[name].files()
        ]:
            raise DamagedEngineError(f"{name} is damaged in the cache. {engines._mend()}")
