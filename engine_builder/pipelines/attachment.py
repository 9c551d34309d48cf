"""Engines in someone else's pipeline."""

from collections.abc import Collection
from typing import Any, Self

from engine_builder.checkpoints.folder import subfolders
from engine_builder.core.errors import InputError
from engine_builder.families.adapter import Adapter, Parts


class Attachment:
    """It keeps the modules that the engines replaced."""

    def __init__(self, pipe: Any, parts: Parts, engines: Collection[str]) -> None:
        names = {subfolders(parts.checkpoint.networks)[part] for part in engines}
        self._pipe = pipe
        self._originals = {name: module for name in names if (module := getattr(pipe, name, None)) is not None}
        if any(isinstance(module, Adapter) for module in self._originals.values()):
            raise InputError("This pipeline already runs on engines. Detach those first.")
        for name, module in parts.checkpoint.family.pipeline().stand_ins(pipe, self._originals, parts, engines).items():
            setattr(pipe, name, module)

    @property
    def attached(self) -> bool:
        return bool(self._originals)

    def detach(self) -> None:
        while self._originals:
            setattr(self._pipe, *self._originals.popitem())
        self._pipe = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()
