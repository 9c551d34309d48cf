"""Say which code is running, for the keys of entries that any change in it may make wrong."""

import functools
import hashlib
import importlib.metadata
import sys
from pathlib import Path


@functools.cache
def own_digest() -> str:
    """Return a digest of this package's source. A checkout changes between versions."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def installed_version(package: str) -> str | None:
    """Nothing is imported. The name of a build, such as ``+cpu``, is left out."""
    found = next(iter(importlib.metadata.distributions(name=package)), None)
    return found.version.partition("+")[0] if found else None


def code_versions(*packages: str) -> dict[str, str | None]:
    python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    return {"python": python, "trt-build": own_digest()} | {name: installed_version(name) for name in packages}
