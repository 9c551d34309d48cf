"""Open a bundle as a set of engines, and check its files for damage."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine_builder.cache.block_bundle import BlockBundleIndex, is_block_bundle, read_block_bundle
from engine_builder.cache.bundle_index import REMAKE_ADVICE, BundleIndex, read_bundle_index
from engine_builder.cache.lookup import engine_with_files
from engine_builder.cache.store import Store
from engine_builder.core.errors import DamagedEngineError, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute, no_memo, sha256_of
from engine_builder.models.addons.embeddings import with_embeddings
from engine_builder.models.addons.lora_files import lora_digest
from engine_builder.models.checkpoints.folder import read_architecture, subfolders
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.identity import Model
from engine_builder.models.networks.network import Network
from engine_builder.models.opener import ModelOpener
from engine_builder.models.spec import Spec, without_in_memory_weights
from engine_builder.pipelines.engines import Engines, EngineSource
from engine_builder.plans.plan import Engine, Plan, with_migrations
from engine_builder.weights.in_memory import InMemory


class BundleSource(EngineSource):
    """This source's engines lie in a bundle, which is also their model unless the spec names another."""

    def __init__(self, folder: Path, index: BundleIndex, spec: Spec, checkpoint: Checkpoint, store: Store) -> None:
        engines = {part: _bundled_engine(folder, index, part) for part in index.parts}
        super().__init__(engines, spec, checkpoint, store, ModelOpener(store.memo))
        self.folder = folder
        self._index = index
        self._verified_files: set[str] = set()

    def open_with_weights(self, spec: Spec, report: Reporter) -> Checkpoint:
        """Open the spec's model with its weights, and check that no LoRA that the bundle has merged is doubled."""
        model_is_bundle = without_in_memory_weights(spec).model == str(self.folder)
        in_memory_components = spec.model.contents.weights if isinstance(spec.model, InMemory) else {}
        if model_is_bundle:
            self._check_has_weights(spec, in_memory_components.keys())
        self._verify_weight_files()
        merged_loras = self._index.model.loras if self._index.model else ()
        if merged_loras and (in_memory_components or not model_is_bundle):
            report.warn(f"{spec.model} replaces the bundle's weights, and with them its --lora {merged_loras[0]}.")
        checkpoint = super().open_with_weights(spec, report)
        if spec.tokenizer and absolute(spec.tokenizer) == self.folder:
            # The bundle's tokenizers count as the model's own.
            checkpoint = replace(checkpoint, folder=self.folder)
        if merged_loras and model_is_bundle:
            for lora in spec.loras:
                if lora_digest(lora, self.store.memo) in self._index.lora_digests:
                    raise InputError(f"--lora {lora.path} is merged into {self.folder} already.", "Leave it out.")
        return checkpoint

    def _check_has_weights(self, spec: Spec, in_memory_components: Iterable[str]) -> None:
        """Check that the bundle has weights, or else that every part's weights were given in memory."""
        if self._index.has_weights:
            return
        family = self.checkpoint.family
        in_memory_parts = {part for component in in_memory_components for part in family.parts_in(component)}
        if in_memory_parts.issuperset(family.networks.keys() & self.checkpoint.networks.keys()):
            return
        if spec.swappable:
            advice = "Name a model to take them from: --weights-from MODEL, or open_bundle(path, model) in Python."
        else:
            advice = (
                "The onnx runtime and a part that has no plan need them. "
                "Bundle without --no-weights, which is weights=False in Python."
            )
        raise InputError(f"{self.folder} holds plans and no weights. {advice}")

    def _verify_weight_files(self) -> None:
        """Check the digests of the weights. They are large, so this is done once, when they are first needed."""
        for name in self._index.files:
            if name.endswith(".safetensors") and name not in self._verified_files:
                _check_digest(self.folder, self._index, name)
                self._verified_files.add(name)

    def checkpoint_to_load(self, runtime: str, report: Reporter) -> Checkpoint:
        """Return the model for loading, which needs its weights only for swappable plans or the onnx runtime."""
        if self.spec.swappable or runtime == "onnx":
            return self.open_with_weights(self.spec, report)
        return self.checkpoint

    def made_from(self) -> Model:
        """Return the model that the bundle was made from, with the spec's add-ons, unless the spec names another."""
        spec_model = super().made_from()
        bundled_model = self._index.model
        if bundled_model is None or self.spec.model != str(self.folder):
            return spec_model
        return replace(bundled_model, loras=bundled_model.loras + spec_model.loras, embeddings=spec_model.embeddings)

    def discard_damaged_files(self) -> str:
        """Return advice for the user. Nothing is removed from a bundle."""
        return REMAKE_ADVICE


def open_bundle(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    loras: Sequence[Any] = (),
    embeddings: Sequence[Any] = (),
    device: int = 0,
    any_driver: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Engines:
    """Return the engines in a bundle. A swappable bundle can take its weights from ``model``, and ``loras`` on top.

    The cache is used only to keep TensorRT-RTX's kernels, and need not exist.
    """
    folder = absolute(path)
    index = read_bundle_index(folder)
    _check_files_quickly(folder, index)
    plans = {name: part.details for name, part in index.parts.items()}
    swappable = all(plan.swappable for plan in plans.values())
    if (model or loras) and not swappable:
        raise InputError(
            f"{folder} has its weights baked in, so it takes no other model or LoRA. "
            "Bundle with --swappable, which is Spec(swappable=True) in Python."
        )
    checkpoint = _read_checked_architecture(folder, str(path), plans)
    networks = checkpoint.networks | {name: plan.network for name, plan in plans.items()}
    controlnets = [folder / name for name, plan in plans.items() if plan.network.KIND]
    spec = Spec(folder, swappable=swappable, controlnets=controlnets, loras=loras, device=device, any_driver=any_driver)
    if embeddings:
        spec = dataclasses.replace(spec, embeddings=embeddings)
        checkpoint = with_embeddings(checkpoint, [str(embedding) for embedding in spec.embeddings], no_memo)
    if model:
        spec = _with_weights_from(model, spec, folder, index, checkpoint)
    checkpoint = replace(checkpoint, networks=networks)
    return Engines(BundleSource(folder, index, spec, checkpoint, Store(cache_dir)))


def _check_files_quickly(folder: Path, index: BundleIndex) -> None:
    """Check that every file is inside the bundle and has its size. Only small text files have their digests checked."""
    for name, file in index.files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{path} is a link that points outside the bundle. Copy the file itself in.")
        if not os.path.isfile(path) or path.stat().st_size != file.size:
            raise DamagedEngineError(f"{path} is missing or has the wrong size. {REMAKE_ADVICE}")
    for name in index.files:
        if name.endswith((".json", ".txt")):
            _check_digest(folder, index, name)


def _read_checked_architecture(folder: Path, model_name: str, plans: Mapping[str, Plan]) -> Checkpoint:
    """Read the bundle's configs, and check that they describe the networks of its plans, apart from ControlNets."""
    try:
        checkpoint = read_architecture(folder, model_name)
    except InputError as error:
        raise DamagedEngineError(f"{folder}/model_index.json is damaged: {error} {REMAKE_ADVICE}") from error
    for part, plan in plans.items():
        if not plan.network.KIND and not _is_plan_of(plan, checkpoint.networks.get(part)):
            raise DamagedEngineError(
                f"{folder}/model_index.json is damaged: its {part} is not that of the config. {REMAKE_ADVICE}"
            )
    return checkpoint


def _is_plan_of(plan: Plan, network: Network | None) -> bool:
    """Say whether a plan is for this network, comparing only the names and shapes of their weights.

    A config does not say whether a denoiser takes a ControlNet's outputs, and that changes no weight.
    """
    return network is not None and network.weights() == plan.network.weights()


def _with_weights_from(
    model: str | os.PathLike[str], spec: Spec, folder: Path, index: BundleIndex, checkpoint: Checkpoint
) -> Spec:
    """Point the spec at another model's weights. The options that the bundle was made with hold for any weights."""
    spec = dataclasses.replace(spec, model=model, tokenizer=folder)
    made_from = index.model
    if not made_from:
        return spec
    family = checkpoint.family
    is_same_model = absolute(model).name == made_from.model
    revision = made_from.revision if is_same_model else None
    vae: str | Path | None = made_from.vae
    if vae:
        vae = folder / subfolders(checkpoint.networks)[family.AUTOENCODER[0]]
    encoders = []
    if made_from.encoders and not made_from.loras:
        encoders = [folder / part for part in family.TOKENIZERS if part in checkpoint.networks]
    return dataclasses.replace(
        spec, vae=vae, encoders=encoders, prediction_type=made_from.prediction_type, revision=revision
    )


def check_bundle(path: str) -> tuple[int, dict[str, str]]:
    """Check every file of a bundle. Return how many files it has, and what is wrong with each damaged one."""
    folder = absolute(path)
    index = read_block_bundle(folder) if is_block_bundle(path) else read_bundle_index(folder)
    problems = {}
    for name in index.files:
        try:
            _check_digest(folder, index, name)
        except DamagedEngineError as error:
            problems[name] = str(error)
    if not problems and isinstance(index, BundleIndex):
        open_bundle(folder)  # Opening it makes the remaining checks.
    return len(index.files), problems


def _check_digest(folder: Path, index: BundleIndex | BlockBundleIndex, name: str) -> None:
    path = folder / name
    try:
        digest = sha256_of(path)
    except OSError as error:
        raise DamagedEngineError(f"Cannot read {path}: {error.strerror}.") from error
    if digest != index.files[name].sha256:
        raise DamagedEngineError(f"{path} does not match its digest. {REMAKE_ADVICE}")


def _bundled_engine(folder: Path, index: BundleIndex, part_name: str) -> Engine:
    part = index.parts[part_name]
    files = [(folder / name, index.files[name].sha256) for name in part.file_names()]
    return engine_with_files(with_migrations(part.details), part.key, "bundled", index.files[part.plan].size, files)
