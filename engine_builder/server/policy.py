"""Decide which models and files a request may name."""

import dataclasses
import fnmatch
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_builder.cache.store import Store
from engine_builder.cache.sweep import disk_size
from engine_builder.core.errors import InputError
from engine_builder.core.events import DISCARD, Reporter
from engine_builder.core.files import Memo
from engine_builder.core.units import parse_bytes
from engine_builder.models.addons.components import implied_image_encoder
from engine_builder.models.checkpoints.hub import HUB_ID
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.spec import CODE_FIELDS, PATH_FIELDS, Spec, map_paths
from engine_builder.models.ui.short_names import full_path, with_full_paths, with_missing_files
from engine_builder.server.configuration import Configuration
from engine_builder.server.errors import UnknownModelError
from engine_builder.server.folders import link_advice, path_inside, ui_folder
from engine_builder.server.recipes import Recipe


def admit_request(options: Mapping[str, Any], config: Configuration) -> Spec:
    """Return the spec for a request's options, which may name a recipe as their model."""
    recipe = config.recipes.get(options["model"])
    requested = recipe.apply_to(options) if recipe else options
    return Spec(**admitted_options(requested, config, recipe, Store(config.cache_dir).memo, DISCARD))


def admitted_options(
    options: Mapping[str, Any], config: Configuration, recipe: Recipe | None, memo: Memo, report: Reporter
) -> dict[str, Any]:
    """Return the options as ``admit`` changes them, with any files that the model lacks and the folder has."""
    spec = admit(options, config, recipe)
    admitted = {name: getattr(spec, name) for name in options}
    if spec.revision:
        admitted["revision"] = spec.revision
    folder = ui_folder(config)
    # A recipe was completed when it was read.
    return with_missing_files(admitted, folder, memo, report) if folder and not recipe else admitted


def admit(options: Mapping[str, Any], config: Configuration, recipe: Recipe | None = None) -> Spec:
    """Check that the server allows these options, and return their spec. Whatever came from ``recipe`` is allowed.

    Each file's name or short name is replaced by its path, and a Hub model gets any revision that is pinned.
    """
    spec = Spec(**options)
    for name in CODE_FIELDS:
        if getattr(spec, name) and not (recipe and name in recipe.options):
            raise InputError(f"A request may not set {name}: plugins and plans from elsewhere are code.")
    if folder := ui_folder(config):
        add_ons = {name: getattr(spec, name) for name in PATH_FIELDS if name != "model"}
        spec = dataclasses.replace(spec, **with_full_paths(add_ons, folder))
    operators_paths = recipe.paths() if recipe else set()

    def admit_path(field: str, name: str) -> str:
        if (field, name) in operators_paths:
            return name
        return _admit_model(name, config) if field in ("model", "config") else _admit_file(name, config)

    admitted = map_paths(spec, admit_path)
    if admitted.ip_adapter and not admitted.image_encoder and ("ip_adapter", spec.ip_adapter) not in operators_paths:
        _admit_implied_image_encoder(Path(admitted.ip_adapter), config)
    if recipe and spec.revision:
        return admitted
    return _with_pinned_revision(admitted, config)


def has_room(store: Store, config: Configuration) -> bool:
    """Say whether clients may add to the cache. Nothing is deleted for them, unless the operator has set a limit."""
    return store.standing_limit() is not None or disk_size(store.blobs) < parse_bytes(config.max_cache, "--max-cache")


def _allowed_revisions(name: str, config: Configuration) -> list[str]:
    """Return the revision of each ``--allow-hub`` rule that matches a model. It is "" if the rule allows any."""
    names = [name]
    if name in FAMILIES:
        names.append(FAMILIES[name].repository)
    revisions = []
    for rule in config.allow_hub:
        pattern, _, revision = rule.partition("@")
        if any(fnmatch.fnmatchcase(candidate, pattern) for candidate in names):
            revisions.append(revision)
    return revisions


def _with_pinned_revision(spec: Spec, config: Configuration) -> Spec:
    """Hold a Hub model to its pinned revisions. A request that names no revision gets the first of them.

    A pin applies even if a wider rule also matches the model. A single file's revision is that of its ``config``.
    """
    name = str(spec.config or spec.model)
    allowed = [] if os.path.isabs(name) else _allowed_revisions(name, config)
    if spec.revision and not allowed:  # Each revision of an alias would be another download.
        raise InputError(f"This server has {name} only at its usual revision, since no --allow-hub names it.")
    pins = list(filter(None, allowed))
    if not pins:
        return spec
    if spec.revision is not None and spec.revision not in pins:
        raise InputError(f"This server has {name} only at the revision {' or '.join(pins)}.")
    return dataclasses.replace(spec, revision=spec.revision or pins[0])


def _admit_model(name: str, config: Configuration) -> str:
    if name in FAMILIES:
        return name
    if path := path_inside(name, config):
        return path
    # The library tries a name as a path first, so a Hub id that is also a path on this machine would open that path.
    if _allowed_revisions(name, config) and HUB_ID.fullmatch(name) and not os.path.lexists(name):
        return name
    folder = ui_folder(config)
    if folder and (path := path_inside(full_path("model", name, folder), config)):
        return path
    recipes = f"a recipe ({', '.join(config.recipes)}), " if config.recipes else ""
    raise UnknownModelError(
        f"{name[:200]!r} is not a model of this server. Name {recipes}an alias ({', '.join(FAMILIES)}), "
        "a model inside its --models-dir, or a Hub id that its --allow-hub permits." + link_advice(name, config)
    )


def _admit_implied_image_encoder(ip_adapter: Path, config: Configuration) -> None:
    """The library would use the folder beside an IP-Adapter, so that is checked as if the request had named it."""
    folder = str(implied_image_encoder(ip_adapter))
    if advice := link_advice(folder, config):
        raise InputError(f"The image_encoder beside {ip_adapter.name} is not inside --models-dir.{advice}")


def _admit_file(name: str, config: Configuration) -> str:
    if path := path_inside(name, config):
        return path
    raise InputError(f"{name[:200]!r} is not inside this server's --models-dir." + link_advice(name, config))
