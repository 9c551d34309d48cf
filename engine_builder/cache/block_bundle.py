"""Read a bundle of block plans: a diffusers folder with a small cache inside it. docs/dev/formats.md has the format."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import msgspec

from engine_builder.cache.bundle_index import REMAKE_ADVICE, BundledFile
from engine_builder.cache.store import Store, digest_of
from engine_builder.core.errors import DamagedEngineError, InputError
from engine_builder.core.files import absolute, read_json
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.spec import Spec

BLOCK_BUNDLE_FORMAT = 1
CACHE_FOLDER = "trt_build"
INDEX_FILE = f"{CACHE_FOLDER}/bundle.json"
OPTION_GROUPS = (
    ("precision",),
    ("min_size", "opt_size", "max_size", "ranges"),
    ("batch",),
    ("frames",),
    ("backend", "gpu"),
    ("optimization_level",),
)
"""The options that a bundle keeps. A request that sets one of a group gets none of that group from the bundle."""

_InsidePath = Annotated[str, msgspec.Meta(pattern=r"\A\w[^/\\:]*(/\w[^/\\:]*)*\Z")]


class BlockBundleIndex(msgspec.Struct, frozen=True):
    format: int
    options: dict[str, Any]
    files: dict[_InsidePath, BundledFile]
    checksum: str = ""

    def with_checksum(self) -> "BlockBundleIndex":
        return msgspec.structs.replace(self, checksum=digest_of([self.format, self.options, self.files]))


def is_block_bundle(model: object) -> bool:
    return isinstance(model, str) and model not in FAMILIES and os.path.isfile(absolute(model) / INDEX_FILE)


def read_block_bundle(folder: Path) -> BlockBundleIndex:
    """Read the index, and check that it is intact. The files that it lists are not checked."""
    path = folder / INDEX_FILE
    contents = read_json(path)
    if isinstance(version := contents.get("format"), int) and version > BLOCK_BUNDLE_FORMAT:
        raise InputError(f"{folder} has bundle format {version}, from a newer trt-build.", "Upgrade this one.")
    try:
        index = msgspec.convert(contents, BlockBundleIndex)
    except msgspec.ValidationError as error:
        raise DamagedEngineError(f"{path} is damaged: {error}. {REMAKE_ADVICE}") from error
    if index != index.with_checksum():
        raise DamagedEngineError(f"{path} is damaged: it is not as it was written. {REMAKE_ADVICE}")
    return index


def with_bundle(spec: Spec, store: Store) -> tuple[Spec, Store]:
    """If the model is such a bundle, add its options to the spec, and put its cache beneath the store."""
    if not is_block_bundle(spec.model):
        return spec, store
    folder = absolute(spec.model)
    index = read_block_bundle(folder)
    for name, file in index.files.items():
        if not os.path.isfile(folder / name) or (folder / name).stat().st_size != file.size:
            raise DamagedEngineError(f"{folder / name} is missing or has the wrong size. {REMAKE_ADVICE}")
    defaults = {field.name: field.default for field in dataclasses.fields(spec)}
    unset = [group for group in OPTION_GROUPS if all(getattr(spec, name) == defaults[name] for name in group)]
    options = {name: index.options[name] for group in unset for name in group if name in index.options}
    return dataclasses.replace(spec, **options), Store(store.folder, beneath=[Store(folder / CACHE_FOLDER)])
