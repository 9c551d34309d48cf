"""What a bundle's ``model_index.json`` says under ``_trt_build``. docs/bundles.md gives the format."""

import os
from pathlib import Path
from typing import Annotated

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.files import read_json
from engine_builder.families.family import Model
from engine_builder.plans.plan import Plan

BUNDLE_FORMAT = 1
SECTION = "_trt_build"
Name = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)?\Z")]
"""A path of one or two plain names, so it cannot lead out of the bundle."""


class File(msgspec.Struct, frozen=True):
    sha256: str
    size: int


class BundledPart(msgspec.Struct, frozen=True):
    key: str
    plan: Name
    graph: Name
    libraries: tuple[Name, ...]
    details: Plan


class BundleIndex(msgspec.Struct, frozen=True):
    format: int
    has_weights: bool
    parts: Annotated[dict[Name, BundledPart], msgspec.Meta(min_length=1)]
    files: dict[Name, File]
    model: Model | None = None
    """What it was made from, by file names alone. The first release did not record this."""


def is_bundle(path: str | os.PathLike[str]) -> bool:
    index = Path(path).expanduser() / "model_index.json"
    return os.path.isfile(index) and SECTION in read_json(index)


def read_bundle_index(folder: Path) -> BundleIndex:
    if not is_bundle(folder):
        raise InputError(f"{folder} is not a bundle. Make one: trt-build bundle MODEL --out DIR")
    section = read_json(folder / "model_index.json")[SECTION]
    if isinstance(section, dict) and isinstance(version := section.get("format"), int) and version > BUNDLE_FORMAT:
        raise InputError(f"{folder} has bundle format {version}, from a newer trt-build. Upgrade this one.")
    try:
        index = msgspec.convert(section, BundleIndex)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{folder}/model_index.json is damaged, or names a path outside the bundle: {error}"
        ) from error
    for part in index.parts.values():
        if not {part.plan, part.graph, *part.libraries} <= index.files.keys():
            raise InputError(
                f"{folder}/model_index.json is damaged: it has no digest for a file of {part.details.part}."
            )
    return index
