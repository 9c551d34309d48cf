"""Read and check a bundle's index, which is the ``_trt_build`` section of its ``model_index.json``.

docs/dev/formats.md gives the format.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from engine_builder.cache.store import digest_of
from engine_builder.core.errors import DamagedEngineError, InputError
from engine_builder.core.files import list_folder, read_json
from engine_builder.models.families.identity import Lora, Model
from engine_builder.models.networks.shapes import BATCH
from engine_builder.plans.plan import Plan
from engine_builder.weights.dtypes import FLOAT_TYPES

BUNDLE_FORMAT = 1
INDEX_SECTION = "_trt_build"
REMAKE_ADVICE = "Copy or make the bundle again."
RelativePath = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*(/\w[\w.-]*)?\Z")]
"""A path in the index has one or two plain names, so it cannot lead out of the bundle."""


class BundledFile(msgspec.Struct, frozen=True):
    sha256: str
    size: int


class BundledPart(msgspec.Struct, frozen=True):
    """This holds one part's cache key, the paths of its files in the bundle, and the description of its plan."""

    key: str
    plan: RelativePath
    graph: RelativePath
    libraries: tuple[RelativePath, ...]
    details: Plan

    def file_names(self) -> tuple[str, ...]:
        """Return the paths of the part's files, in the order of ``Engine.files``."""
        return (self.plan, self.graph, *self.libraries)


class BundleIndex(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The index lists a bundle's parts and files. The first release wrote none of the fields that have defaults."""

    format: int
    has_weights: bool
    parts: Annotated[dict[RelativePath, BundledPart], msgspec.Meta(min_length=1)]
    files: dict[RelativePath, BundledFile]
    model: Model | None = None
    """The model and add-ons that the bundle was made from, given by their file names without folders."""
    lora_digests: tuple[str, ...] = ()
    """The digests of the files of the LoRAs that are merged in."""
    checksum: str | None = None
    """The digest of everything else in ``model_index.json``."""


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """Say whether a path is a bundle's folder.

    A folder of plans whose index has lost its section is a damaged bundle. That raises an error, as it must not pass
    for a plain model.
    """
    index_path = Path(path).expanduser() / "model_index.json"
    has_plans = _has_plans(index_path.parent)
    try:
        has_section = os.path.isfile(index_path) and INDEX_SECTION in read_json(index_path)
    except InputError as error:
        if has_plans:
            raise DamagedEngineError(f"The bundle is damaged: {error} {REMAKE_ADVICE}") from error
        raise
    if has_plans and os.path.isfile(index_path) and not has_section and _has_misnamed_section(index_path):
        raise DamagedEngineError(
            f"{index_path} is damaged: its section {INDEX_SECTION} has another name. {REMAKE_ADVICE}"
        )
    return has_section


def _has_plans(folder: Path) -> bool:
    """Say whether a folder has a plan with its graph beside it, as a bundle does."""
    parts = [name.removesuffix(".plan") for name in list_folder(folder) if name.endswith(".plan")]
    return any(os.path.isfile(folder / f"{part}.onnx") for part in parts)


def _has_misnamed_section(index_path: Path) -> bool:
    sections = read_json(index_path).values()
    return any(isinstance(section, dict) and "has_weights" in section for section in sections)


def model_index_checksum(model_index: Mapping[str, Any]) -> str:
    """Return the digest of a whole ``model_index.json``, with its own checksum set to None."""
    section = {**msgspec.to_builtins(model_index[INDEX_SECTION]), "checksum": None}
    return digest_of({**model_index, INDEX_SECTION: section})


def read_bundle_index(folder: Path) -> BundleIndex:
    """Read a bundle's index, and check that it is intact. The files that it lists are not checked."""
    if not is_bundle(folder):
        raise InputError(f"{folder} is not a bundle. Make one: trt-build bundle MODEL --out DIR")
    model_index = read_json(folder / "model_index.json")
    index = _parse_section(folder, model_index[INDEX_SECTION])
    for part in index.parts.values():
        if any(name not in index.files for name in part.file_names()):
            raise InputError(
                f"{folder}/model_index.json is damaged: it has no digest for a file of {part.details.part}."
            )
    if index.checksum:
        is_intact = model_index_checksum(model_index) == index.checksum
    else:
        is_intact = all(_matches_its_network(name, part.details) for name, part in index.parts.items())
    if not is_intact:
        raise DamagedEngineError(f"{folder}/model_index.json is damaged: it is not as it was written. {REMAKE_ADVICE}")
    return index


def _parse_section(folder: Path, section: object) -> BundleIndex:
    version = section.get("format") if isinstance(section, dict) else None
    if isinstance(version, int) and version > BUNDLE_FORMAT:
        raise InputError(
            f"{folder} has bundle format {version}, from a newer trt-build. "
            "Upgrade this one, unless the bundle is damaged."
        )
    try:
        index = msgspec.convert(section, BundleIndex)
        if index.model:
            loras = tuple(_parse_lora(fields) for fields in index.model.loras)
            index = replace(index, model=replace(index.model, loras=loras))
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(
            f"{folder}/model_index.json is damaged, or names a path outside the bundle: {error}"
        ) from error
    return index


def _parse_lora(fields: Any) -> Lora:
    """Earlier releases stored one strength if the text encoders had the same."""
    return msgspec.convert([*fields, fields[1]] if len(fields) == 2 else fields, Lora)


def _matches_its_network(part: str, plan: Plan) -> bool:
    """Say whether a plan's description is the one that its network gives.

    This stands in for the checksum, which the first release did not write. It is enough, because everything that
    steers a call follows from the network.
    """
    if plan.part != part or plan.precision not in FLOAT_TYPES:
        return False
    if not _weight_inputs_match_network(plan):
        return False
    network = plan.network
    if plan.inputs != network.inputs(plan.precision) or plan.outputs != network.outputs(plan.precision):
        return False
    axis_names = {BATCH, *(axis.name for axis in network.axes)}
    return all(set(profile) == axis_names for profile in plan.profiles)


def _weight_inputs_match_network(plan: Plan) -> bool:
    """Say whether a swappable plan takes every weight once, by its right name and shape. A baked plan takes none."""
    shapes = plan.network.weights()
    sources = [source for weight in plan.weight_inputs for source in weight.sources]
    expected_sources = list(shapes) if plan.swappable else []
    if sorted(sources) != sorted(expected_sources):
        return False
    for weight in plan.weight_inputs:
        # An input that joins several weights is named after the first, followed by "+" and the number of others.
        first_source = weight.sources[0]
        base_name = weight.name.removesuffix(f"+{len(weight.sources) - 1}")
        total_rows = sum(shapes[source][0] for source in weight.sources)
        joined_shape = (total_rows, *shapes[first_source][1:])
        if base_name != first_source or weight.shape != joined_shape:
            return False
    return True
