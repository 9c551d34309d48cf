"""List the models that clients may name, and find the options with which a model's cached engines were built."""

import contextlib
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from engine_builder.cache.lookup import plan_from_manifest
from engine_builder.cache.store import DamageError, Store
from engine_builder.core.errors import Error
from engine_builder.core.events import DISCARD
from engine_builder.core.files import FileState, Memo
from engine_builder.generation.family import FamilyModel, tuned_size
from engine_builder.generation.parameters import Parameters
from engine_builder.generation.signature import check_draws, read_signature
from engine_builder.matrix.scan import ScannedFile, identify_path, model_paths_in
from engine_builder.models.checkpoints.lone_files import repository_of
from engine_builder.models.checkpoints.pipeline_index import read_pipeline_index
from engine_builder.models.families.identity import Model
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.shapes import Profile
from engine_builder.models.options.sizes import Size
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Plan
from engine_builder.plans.target import detect_gpus
from engine_builder.server.configuration import Configuration
from engine_builder.server.folders import link_advice, path_inside, ui_folder

_UI_KINDS = (
    "checkpoints",
    "diffusion_models",
    "diffusers",
    "vae",
    "text_encoders",
    "loras",
    "embeddings",
    "controlnet",
)
_PLAN_LIST_SECONDS = 30
"""The list of cached plans is reused for this long. It is read again sooner if no plan in it serves a request."""


class CachedEngines(NamedTuple):
    """The spec options that select some cached engines, and the image size at which to run them."""

    options: dict[str, Any]
    size: Size


class _ModelEntry(NamedTuple):
    name: str
    kind: str
    family: str


class _CachedPlan(NamedTuple):
    plan: Plan
    split_weights: bool


class _Rank(NamedTuple):
    """How well a plan suits a request. Lower is better, and an earlier field counts for more than a later one."""

    needs_another_size: bool
    is_swappable: bool
    distance_from_tuned_size: float
    negated_max_batch: int
    negated_max_tokens: int


class Catalogue:
    """What the server has in its models folder and in its cache."""

    def __init__(self, config: Configuration) -> None:
        self._config = config
        self._scanned_files: dict[tuple[str, FileState], ScannedFile] = {}
        self._reported_links: set[str] = set()
        self._plans: list[_CachedPlan] = []
        self._plans_listed_at = -math.inf

    def models(self) -> list[dict[str, str]]:
        """List the recipes, the aliases, the Hub ids that are allowed by name, and the files in the models folder."""
        entries = [_ModelEntry(alias, "model", family.title) for alias, family in FAMILIES.items()]
        for rule in self._config.allow_hub:
            if "*" not in rule:
                hub_id, _, _ = rule.partition("@")
                entries.append(_ModelEntry(hub_id, "model", ""))
        entries += self._scan_folder(Store(self._config.cache_dir).memo)
        recipes = [_ModelEntry(name, "recipe", "") for name in self._config.recipes]
        others = [entry for entry in entries if entry.name not in self._config.recipes]  # A recipe hides its namesake.
        return [entry._asdict() for entry in dict.fromkeys(recipes + others)]

    def _scan_folder(self, memo: Memo) -> list[_ModelEntry]:
        """Identify the files in the models folder. A file is read again only if it has changed since the last scan."""
        entries = []
        scanned_files = {}
        for name, path in self._named_paths():
            with contextlib.suppress(OSError):
                if path_inside(str(path), self._config):
                    key = (name, FileState.of(path))
                    scanned = self._scanned_files.get(key) or _identify(path, memo)
                    scanned_files[key] = scanned
                    family = "" if scanned.kind in ("bad", "other") else scanned.detail
                    entries.append(_ModelEntry(name, scanned.kind, family))
                elif name not in self._reported_links and (advice := link_advice(str(path), self._config)):
                    self._reported_links.add(name)
                    self._config.log({"warning": f"{name} is not served.{advice}"})
        self._scanned_files = scanned_files
        return entries

    def _named_paths(self) -> Iterator[tuple[str, Path]]:
        """Yield the files in the models folder by their paths, and those in a UI's other folders by their names."""
        folder = ui_folder(self._config)
        if folder is None:
            return
        for path in model_paths_in(folder.folder):
            yield path.relative_to(folder.folder).as_posix(), path
        for file in folder.files(*_UI_KINDS) if self._config.allow_dir else ():
            if not file.path.is_relative_to(folder.folder):
                yield file.name, file.path

    def find_cached_engines(self, model: FamilyModel, params: Parameters, size_is_fixed: bool) -> CachedEngines | None:
        """Find the cached engines that best serve a request which names a model and sets no build options.

        Unless ``size_is_fixed``, they may be for a size other than the one in ``params``, which is only a default.
        """
        if model.options.keys() - set(Model.__struct_fields__):
            return None
        # The list may be out of date, so it is not yet a reason to settle for another size.
        is_recent = time.monotonic() - self._plans_listed_at < _PLAN_LIST_SECONDS
        if is_recent and (engines := self._best_engines(model, params, size_is_fixed=True)):
            return engines
        self._plans = _list_plans(model.context.cache.store)
        self._plans_listed_at = time.monotonic()
        return self._best_engines(model, params, size_is_fixed)

    def _best_engines(self, model: FamilyModel, params: Parameters, size_is_fixed: bool) -> CachedEngines | None:
        """Return the first candidate for which the cache has all of this model's parts."""
        for candidate in self._ranked_candidates(model, params, size_is_fixed):
            with contextlib.suppress(Error):
                if model.context.cache.find(Spec(**(model.options | candidate.options)), DISCARD):
                    return candidate
        return None

    def _ranked_candidates(self, model: FamilyModel, params: Parameters, size_is_fixed: bool) -> list[CachedEngines]:
        """Return the options of the cached plans that have this model's denoiser architecture, with the best first.

        A plan in 8 bits draws another image, and a short one would cut the prompt, so neither is chosen unasked.
        """
        denoiser = model.checkpoint.networks[model.family.DENOISER]
        plans = [cached for cached in self._plans if cached.plan.network == denoiser and not cached.plan.quantization]
        tokens_needed = model.tokens_needed([params]) if plans else 0
        sizes = params.sizes(model.side_step)
        ranked: dict[str, tuple[_Rank, CachedEngines]] = {}
        for plan, split_weights in plans:
            profile = plan.profiles[0]
            takes_sizes = all(_distance_from_tuned_size(plan, size) < math.inf for size in sizes)
            if (size_is_fixed and not takes_sizes) or tokens_needed > profile["tokens"].max:
                continue
            size = params.size if takes_sizes else tuned_size(profile)
            rank = _Rank(
                needs_another_size=not takes_sizes,
                is_swappable=plan.swappable,
                distance_from_tuned_size=_distance_from_tuned_size(plan, size),
                negated_max_batch=-profile["batch"].max,
                negated_max_tokens=-profile["tokens"].max,
            )
            candidate = CachedEngines(self._spec_options(plan, split_weights), size)
            ranked[repr(candidate)] = (rank, candidate)  # Plans with the same options are tried only once.
        return [candidate for _, candidate in sorted(ranked.values(), key=lambda pair: pair[0])]

    def _spec_options(self, plan: Plan, split_weights: bool) -> dict[str, Any]:
        """Return the options with which a spec asks for this plan."""
        first_profile = plan.profiles[0]
        options: dict[str, Any] = {
            "swappable": plan.swappable,
            "split_weights": split_weights if plan.swappable else None,
            "precision": plan.precision,
            "backend": plan.target.backend,
            "ranges": [_size_range(profile) for profile in plan.profiles],
            "batch": math.ceil(first_profile["batch"].max / plan.network.ROWS_PER_IMAGE),
            "tokens": first_profile["tokens"].max,
            "static": all(bounds.min == bounds.max for bounds in first_profile.values()),
        }
        if plan.target.backend == "rtx" and plan.target.gpu:
            options["backend"] = "auto"  # Only this asks for a plan for this machine's GPU alone.
        elif plan.target.backend == "rtx" and self._runs_here(plan.target.capabilities):
            options["gpu"] = plan.target.capabilities
        return options

    def _runs_here(self, capabilities: Sequence[str]) -> bool:
        """Say whether a plan for these compute capabilities runs on the first GPU. With ONNX Runtime, any will do."""
        if self._config.runtime == "onnx":
            return True
        devices = detect_gpus().devices
        return bool(devices) and devices[0].capability in capabilities


def _identify(path: Path, memo: Memo) -> ScannedFile:
    """Say what a file or a folder is. A transformer of no known family is a model, if its pipeline can be served."""
    scanned = identify_path(str(path), memo)
    if scanned.kind == "pipeline" and (repository := repository_of(path, memo)):
        return ScannedFile(scanned.path, "model", repository)
    # A folder of a known family runs in its stock pipeline only if it is a variant, and not if it is damaged.
    if scanned.kind not in ("pipeline", "other") or not os.path.isdir(path):
        return scanned
    with contextlib.suppress(Error):
        if (index := read_pipeline_index(path)) and index.transformers:
            signature = read_signature(index)
            check_draws(signature, path.name)
            return ScannedFile(scanned.path, "model", signature.name.removesuffix("Pipeline"))
    return ScannedFile(scanned.path, "other")


def _list_plans(store: Store) -> list[_CachedPlan]:
    """List the cache's plans, leaving out any whose manifest is damaged."""
    plans = []
    for manifest in store.manifests():
        if manifest.key.kind == "plan":
            with contextlib.suppress(DamageError):
                plan = plan_from_manifest(manifest)
                plans.append(_CachedPlan(plan, "split_weights" in manifest.key.identity["options"]))
    return plans


def _size_range(profile: Profile) -> list[list[int]]:
    """Return a profile's minimum, tuned and maximum sizes, as an item of a spec's ``ranges``."""
    width, height = profile["width"], profile["height"]
    return [[width.min, height.min], [width.opt, height.opt], [width.max, height.max]]


def _distance_from_tuned_size(plan: Plan, size: Size) -> float:
    """Return the log distance from a size to the nearest that the plan is tuned for, among the profiles that take it.

    The distance is infinite if no profile takes the size.
    """
    distances = []
    for profile in plan.profiles:
        width, height = profile["width"], profile["height"]
        if size.width in width and size.height in height:
            distances.append(abs(math.log(size.width / width.opt)) + abs(math.log(size.height / height.opt)))
    return min(distances, default=math.inf)
