"""Write a bundle of block plans. It appears whole, or not at all."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec

from engine_builder.cache.block_bundle import (
    BLOCK_BUNDLE_FORMAT,
    CACHE_FOLDER,
    INDEX_FILE,
    OPTION_GROUPS,
    BlockBundleIndex,
)
from engine_builder.cache.bundle_index import BundledFile
from engine_builder.cache.lookup import cached_entry
from engine_builder.cache.store import Manifest, Store
from engine_builder.core.errors import CacheMissError, DamagedEngineError, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import Memo, sha256_of
from engine_builder.core.writing import atomic_output
from engine_builder.models.any_transformer import fetch_pipeline_weights
from engine_builder.models.checkpoints.pipeline_index import BUNDLED_FILE, INDEX_FILES, PipelineIndex
from engine_builder.models.checkpoints.pipeline_weights import components_without_weights, local_weights
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.prebuild import Prebuild

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


def check_has_weights(spec: Spec, index: PipelineIndex, memo: Memo, report: Reporter) -> None:
    fetch_pipeline_weights(spec, index, memo, report)
    if missing := components_without_weights(index):
        raise InputError(f"{index.folder / missing[0]} has no weights, and a bundle of block plans needs them.")


def write_block_bundle(
    spec: Spec, index: PipelineIndex, store: Store, prebuild: Prebuild, out: Path, report: Reporter
) -> None:
    """Copy the model, and the cache's entries for it. Its plans must have been built."""
    entries = [*(cached_entry(store, job) for job in prebuild.jobs), *map(store.find, prebuild.entries)]
    if not all(entries[: len(prebuild.jobs)]):
        raise CacheMissError(f"A plan of {spec.model} has left the cache while it was being bundled. Try again.")
    report("started", stage="bundle")
    with atomic_output(out, last=INDEX_FILES[index.is_modular]) as draft:
        for path in _model_files(index):
            report.check()
            _copy(path, draft / path.relative_to(index.folder))
        for name, path in index.files.items():
            report.check()
            _copy(path, draft / name / BUNDLED_FILE)
        for layer, manifest in filter(None, entries):
            _copy_entry(layer, manifest, Store(draft / CACHE_FOLDER))
        paths = sorted(path for path in draft.rglob("*") if path.is_file())
        files = {
            path.relative_to(draft).as_posix(): BundledFile(sha256_of(path), path.stat().st_size) for path in paths
        }
        target = prebuild.jobs[0].target
        spec = dataclasses.replace(
            spec, backend=target.backend, gpu=target.capabilities if target.backend == "rtx" else ()
        )
        options = msgspec.json.decode(
            msgspec.json.encode({name: getattr(spec, name) for group in OPTION_GROUPS for name in group})
        )
        bundle = BlockBundleIndex(BLOCK_BUNDLE_FORMAT, options, files).with_checksum()
        (draft / INDEX_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(bundle), indent=1))
    report("finished", stage="bundle")


def _model_files(index: PipelineIndex) -> Iterator[Path]:
    """Yield the configs, the tokenizers, any licence, and the one set of weights that would be loaded."""
    yield from filter(Path.is_file, (*(index.folder / name for name in INDEX_FILES), *index.folder.glob("LICENSE*")))
    for folder in (index.folder / name for name in index.components):
        for path in sorted(folder.rglob("*")):
            is_hidden = any(not part[0].isalnum() for part in path.relative_to(folder).parts)
            if path.is_file() and path.suffix in _SMALL_FILES and ".index." not in path.name and not is_hidden:
                yield path
        if folder.name not in index.files and (weights := local_weights(folder)):
            for name in (weights.entry, *weights.shards(folder)):
                if Path(name).name != name:
                    raise InputError(f"{folder / weights.entry} names a file in another folder.")
                yield folder / name


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)


def _copy_entry(store: Store, manifest: Manifest, bundled: Store) -> None:
    for blob in manifest.blobs.values():
        _copy(store.blobs / blob.name, bundled.blobs / blob.name)
        if sha256_of(bundled.blobs / blob.name) != blob.sha256:
            raise DamagedEngineError(f"{store.blobs / blob.name} is damaged. Mend the cache: trt-build verify --repair")
    if model := manifest.details.get("model"):  # A bundle travels, and the names of its maker's folders should not.
        manifest = msgspec.structs.replace(manifest, details=manifest.details | {"model": Path(model).name})
    bundled.manifest(manifest.key).parent.mkdir(parents=True, exist_ok=True)
    bundled.manifest(manifest.key).write_bytes(manifest.encode())
