"""The server's configuration, as its operator chose it."""

import ipaddress
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.units import parse_bytes
from engine_builder.server.recipes import Recipe


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """The options of ``trt-build serve``, and the function that writes a line to its log."""

    host: str
    port: int
    cache_dir: str | None
    models_dir: Path | None
    allow_hub: Sequence[str]
    runtime: str
    token: str | None = field(repr=False)
    sign_key: str | None
    no_build: bool
    max_builds: int
    max_queue: int
    max_loaded: int
    log: Callable[[dict[str, Any]], None]
    allow_dir: Sequence[Path] = ()
    preload: Sequence[str] = ()
    recipes: Mapping[str, Recipe] = field(default_factory=dict)
    """These are by name, and ``preload`` has their names too."""
    batch: int = 8
    grace: float = 25
    build_memory: str | None = None
    max_cache: str = "100GB"
    max_clips: str = "10GB"

    def __post_init__(self) -> None:
        if not (self.token or is_loopback(self.host)):
            raise InputError(
                f"Other machines can reach --host {self.host}, so it needs a token. Set TRT_BUILD_TOKEN or --token."
            )
        if self.token and not all("!" <= character <= "~" for character in self.token):
            raise InputError("The token travels in a header, so it must be printable ASCII with no spaces.")
        parse_bytes(self.max_cache, "--max-cache")
        parse_bytes(self.max_clips, "--max-clips")
        if len(self.preload) > self.max_loaded:
            raise InputError(f"--preload names {len(self.preload)} models, so give --max-loaded {len(self.preload)}.")
        if self.models_dir and not os.path.isdir(self.models_dir):
            raise InputError(f"--models-dir {self.models_dir} is not a folder.")
        if self.allow_dir and not self.models_dir:
            raise InputError("--allow-dir says where a --models-dir may lead, so it needs one.")
        for folder in self.allow_dir:
            if not os.path.isdir(folder):
                raise InputError(f"--allow-dir {folder} is not a folder.")


def is_loopback(host: str) -> bool:
    """Say whether a host is ``localhost`` or a loopback address. No name is looked up."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
