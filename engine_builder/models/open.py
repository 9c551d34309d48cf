"""Open a model: detect its architecture, find its weights, and apply its add-ons. No tensor's data is read."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine_builder.core.errors import CacheMissError, InputError, UnsupportedModelError
from engine_builder.core.events import DISCARD, SILENT, Reporter
from engine_builder.core.files import Memo
from engine_builder.models.add_ons import with_add_ons
from engine_builder.models.addons.components import is_difference_controlnet
from engine_builder.models.addons.in_memory import components_of, describe_in_memory
from engine_builder.models.checkpoints.component import denoiser_config_path
from engine_builder.models.checkpoints.download import RequiredFiles
from engine_builder.models.checkpoints.folder import read_architecture, subfolders, weight_files, with_folder_weights
from engine_builder.models.checkpoints.hub import Repository
from engine_builder.models.checkpoints.single_file import open_single_file
from engine_builder.models.families.detect import detect_model
from engine_builder.models.families.family import Checkpoint, Family
from engine_builder.models.families.registry import FAMILIES, PARTS
from engine_builder.models.locate import locate
from engine_builder.models.spec import Spec, prefers_fp16_files, without_in_memory_weights
from engine_builder.weights.in_memory import InMemory
from engine_builder.weights.weight import Weights

ArchitectureCheck = Callable[[Checkpoint], None]
"""A function that may refuse a model's architecture, before its weights are downloaded."""


def open_checkpoint(
    spec: Spec,
    memo: Memo,
    *,
    with_weights: bool,
    download: bool,
    report: Reporter = SILENT,
    check: ArchitectureCheck | None = None,
) -> Checkpoint:
    """Open the spec's model. Without ``download``, a Hub model gets only the weights that are already here."""
    in_memory = spec.model.contents if isinstance(spec.model, InMemory) else None
    components: dict[str, Weights] = {}
    if in_memory is not None and in_memory.base is None:
        if spec.revision:
            raise InputError("--revision is for Hub models, and this one is in memory.")
        checkpoint = detect_model(describe_in_memory(in_memory))
        components = components_of(in_memory, checkpoint.family)
        if spec.vae:
            replaced = ("vae", *Family.AUTOENCODER)
            components = {name: weights for name, weights in components.items() if name not in replaced}
    else:
        components = dict(in_memory.weights) if in_memory else {}
        files = _ModelFiles(without_in_memory_weights(spec), memo, with_weights, download, report, check)
        checkpoint = files.open(skipped_components=components.keys())
    checkpoint = with_add_ons(checkpoint, spec, components, memo, report)
    checkpoint.family.assembler().check_parts_fit(checkpoint)
    _check_missing_parts(checkpoint, spec, with_weights)
    for note in checkpoint.notes:
        report("note", message=note)
    for warning in checkpoint.warnings:
        report.warn(warning)
    return checkpoint


def _check_missing_parts(checkpoint: Checkpoint, spec: Spec, with_weights: bool) -> None:
    """UIs keep a denoiser, its text encoders and its VAE in files of their own, and each must be named.

    A plan without weights needs no file, so long as the part's architecture is known.
    """
    for part in checkpoint.missing_parts:
        if part in checkpoint.weights or part not in (spec.parts or PARTS):
            continue
        if part in checkpoint.unknown_parts:
            raise UnsupportedModelError(checkpoint.unknown_parts[part])
        if with_weights:
            option = "--vae" if part in checkpoint.family.AUTOENCODER else "--text-encoder"
            class_name = checkpoint.networks[part].class_name
            raise InputError(f"{checkpoint.name} has no {part} ({class_name}). Give its file with {option}.")


@dataclass(frozen=True)
class _ModelFiles:
    """A model that is a single file, a diffusers folder or a repository on the Hub, before any add-on."""

    spec: Spec
    memo: Memo
    with_weights: bool
    download: bool
    report: Reporter
    check: ArchitectureCheck | None

    @property
    def name(self) -> str:
        return str(self.spec.model)

    def open(self, skipped_components: Collection[str]) -> Checkpoint:
        """Open the model, skipping the weights of components that were given in memory."""
        source = locate(self.spec.identity)
        parts = self._wanted_parts(skipped_components)
        if isinstance(source, Repository):
            return self._from_hub(source, parts if self.with_weights else [])
        is_pipeline = os.path.isfile(source / "model_index.json")
        if not os.path.isdir(source) or (not is_pipeline and denoiser_config_path(source)):
            return open_single_file(source, self.name, parts, self.memo)
        checkpoint = read_architecture(source, self.name)
        # A folder of configs alone is enough for swappable plans. Weights that are there are checked all the same.
        folders = subfolders(checkpoint.networks)
        if self.with_weights or any(
            weight_files(source / folders[part], checkpoint.networks[part]) for part in folders
        ):
            return self._with_folder_weights(checkpoint, source, parts)
        return checkpoint

    def _wanted_parts(self, skipped_components: Collection[str]) -> list[str]:
        """List the parts whose weights should come from the model's own files. Its family is not known yet."""
        spec = self.spec
        parts = list(spec.parts or PARTS)
        if spec.vae:
            parts = [part for part in parts if part not in Family.AUTOENCODER]
        if any(
            is_difference_controlnet(path, self.memo) for path in spec.controlnets
        ):  # It is added to the denoiser's weights.
            parts += [family.DENOISER for family in FAMILIES.values()]
        if not skipped_components:
            return parts
        skipped = {
            part for family in FAMILIES.values() for name in skipped_components for part in family.parts_in(name)
        }
        known = FAMILIES[self.name].networks if self.name in FAMILIES else PARTS
        return [part for part in parts if part in known and part not in skipped]

    def _from_hub(self, repository: Repository, parts: Sequence[str]) -> Checkpoint:
        published = FAMILIES[self.name].published(self.name) if self.name in FAMILIES else None
        if published and not parts:
            return published
        required = RequiredFiles(weights=parts, prefer_fp16=prefers_fp16_files(self.spec))
        can_look_ahead = published or (self.download and (self.check or self.spec.encoders))
        if parts and can_look_ahead and not repository.snapshot(required):
            required = replace(required, weights=self._parts_to_download(repository, published, parts))
        folder = repository.fetch(required, self.report) if self.download else repository.snapshot(required)
        if folder:
            return self._with_folder_weights(read_architecture(folder, self.name), folder, required.weights)
        if published:
            return published
        if folder_of_configs := repository.snapshot(RequiredFiles()):
            return read_architecture(folder_of_configs, self.name)
        raise CacheMissError(f"{self.name} has not been downloaded.")

    def _parts_to_download(
        self, repository: Repository, published: Checkpoint | None, parts: Sequence[str]
    ) -> list[str]:
        """Try the add-ons on the bare architecture, and return the parts that none of them replaces.

        A bad add-on is thus refused before gigabytes are fetched.
        """
        bare = published or read_architecture(repository.fetch(RequiredFiles(), self.report), self.name)
        checkpoint = with_add_ons(bare, self.spec, {}, self.memo, DISCARD)
        if self.check:
            self.check(checkpoint)
        return [part for part in parts if part not in checkpoint.weights]

    def _with_folder_weights(self, checkpoint: Checkpoint, root: Path, wanted: Sequence[str]) -> Checkpoint:
        folders = subfolders(checkpoint.networks)
        for folder in dict.fromkeys(folders[part] for part in folders if part in wanted):
            parts_inside = [part for part in folders if folders[part] == folder]
            checkpoint = with_folder_weights(checkpoint, root / folder, parts_inside, wanted, self.memo)
        return checkpoint
