"""Open a bundle."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from engine_builder.api import Engines
from engine_builder.bundle.index import BundleIndex, read_bundle_index
from engine_builder.cache.store import Store
from engine_builder.checkpoints.folder import read_architecture
from engine_builder.core.errors import DamagedEngineError, InputError
from engine_builder.core.events import Reporter
from engine_builder.core.files import absolute, sha256_of
from engine_builder.families.family import Checkpoint
from engine_builder.model import open_model
from engine_builder.plans.plan import Engine, engine_at
from engine_builder.spec import Spec

_AGAIN = "Copy or make the bundle again."


class Bundle(Engines):
    def __init__(self, folder: Path, index: BundleIndex, spec: Spec, checkpoint: Checkpoint, store: Store) -> None:
        super().__init__({name: _engine(folder, index, name) for name in index.parts}, spec, checkpoint, store)
        self._folder = folder
        self._index = index

    def _with_weights(self, runtime: str, report: Reporter) -> Checkpoint:
        if not (self.spec.swappable or runtime == "onnx"):
            return self._checkpoint
        if self.spec.model == str(self._folder) and not self._index.has_weights:
            need = (
                "Name a model to take them from: --weights-from MODEL"
                if self.spec.swappable
                else "The onnx runtime needs them: bundle without --no-weights."
            )
            raise InputError(f"{self._folder} holds plans and no weights. {need}")
        _check_digests(self._folder, self._index, [name for name in self._index.files if name.endswith(".safetensors")])
        return open_model(self.spec, self._store.memo, with_weights=True, download=True, report=report)

    def _mend(self) -> str:
        return _AGAIN


def open_bundle(
    path: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    loras: Sequence[Any] = (),
    device: int = 0,
    any_driver: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Engines:
    """Engines from a bundle. A swappable one can take its weights from ``model``, and ``loras`` on top.

    The cache is used only to keep TensorRT-RTX's kernels, and need not exist.
    """
    folder = absolute(path)
    index = read_bundle_index(folder)
    for name, file in index.files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder / name} is a link that points outside the bundle. Copy the file itself in.")
        if not os.path.isfile(folder / name) or (folder / name).stat().st_size != file.size:
            raise DamagedEngineError(f"{folder / name} is missing or has the wrong size. {_AGAIN}")
    _check_digests(folder, index, [name for name in index.files if name.endswith((".json", ".txt"))])
    plans = {name: part.details for name, part in index.parts.items()}
    swappable = all(plan.swappable for plan in plans.values())
    if (model or loras) and not swappable:
        raise InputError(
            f"{folder} has its weights baked in, so it takes no other model or LoRA. Bundle with --swappable."
        )
    checkpoint = read_architecture(folder, str(path))
    networks = checkpoint.networks | {name: plan.network for name, plan in plans.items()}
    controlnets = [folder / name for name, plan in plans.items() if plan.network.KIND]
    spec = Spec(folder, swappable=swappable, controlnets=controlnets, loras=loras, device=device, any_driver=any_driver)
    if model:
        spec = dataclasses.replace(spec, model=model, tokenizer=folder)
    return Bundle(folder, index, spec, msgspec.structs.replace(checkpoint, networks=networks), Store(cache_dir))


def _check_digests(folder: Path, index: BundleIndex, names: Sequence[str]) -> None:
    for name in names:
        try:
            whole = sha256_of(folder / name) == index.files[name].sha256
        except OSError as error:
            raise DamagedEngineError(f"Cannot read {folder / name}: {error.strerror}.") from error
        if not whole:
            raise DamagedEngineError(f"{folder / name} does not match its digest. {_AGAIN}")


def _engine(folder: Path, index: BundleIndex, name: str) -> Engine:
    part = index.parts[name]
    files = [(folder / file, index.files[file].sha256) for file in (part.plan, part.graph, *part.libraries)]
    return engine_at(part.details, part.key, "bundled", index.files[part.plan].size, files)
