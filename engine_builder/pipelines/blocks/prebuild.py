"""Get a model's block plans ahead of time. What its rehearsal found is kept in the cache, and then needs no torch."""

import contextlib
import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from engine_builder.builder.resolution import check_target_supports
from engine_builder.cache.jobs import Job
from engine_builder.cache.remote.sharing import Puller
from engine_builder.cache.store import DamageError, Key, Store, digest_of
from engine_builder.core.errors import explaining_missing_packages
from engine_builder.core.events import Reporter
from engine_builder.core.files import sha256_of
from engine_builder.core.version import code_versions
from engine_builder.models.any_transformer import check_block_options, stock_pipeline_index
from engine_builder.models.networks.block import Block
from engine_builder.models.networks.shapes import Profile
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.precision import split_precision
from engine_builder.models.spec import Spec
from engine_builder.pipelines.blocks.jobs import block_job, own_gpu_memory
from engine_builder.plans.cards import cards_served_by
from engine_builder.plans.target import Target, choose_target
from engine_builder.runtime.memory_verdict import MemoryEstimate
from engine_builder.weights.stored_layers import read_contents

_PACKAGES = ("torch", "diffusers", "transformers", "numpy", "einops")


class Prebuild(NamedTuple):
    """The plans that a model's usual calls need."""

    jobs: list[Job]
    memory: MemoryEstimate
    entries: list[Key]
    """The captures and then the rehearsal, which travel with the plans."""


class _Plan(msgspec.Struct):
    """The fields of a job that come from a rehearsal."""

    part: str
    network: Block
    precision: str
    quantization: str | None
    profiles: tuple[Profile, ...]
    needed: tuple[Profile, ...]
    captured_graph: bytes
    workspace_bytes: int


class _Record(msgspec.Struct):
    plans: list[_Plan]
    memory: MemoryEstimate
    captures: list[Key]
    warnings: list[str]
    sources: dict[str, str | None]
    """The digest of each module whose code has run, so that an edit is a miss."""


def find_prebuild(spec: Spec, store: Store, report: Reporter) -> Prebuild | None:
    """Return what an earlier rehearsal has left in the cache."""
    target = block_target(spec)
    key = _key(spec, store, target, report)
    record = _read(store, key)
    return _as_prebuild(record, key, spec, store, target) if record else None


def prebuild(spec: Spec, store: Store, report: Reporter, target: Target | None = None) -> Prebuild:
    """Take the spec's rehearsal from the cache or the remote, or else rehearse. Nothing is built."""
    target = block_target(spec, target)
    key = _key(spec, store, target, report)
    report("note", message=f"Target: {target}")
    record = _read(store, key) or _pull(spec, store, key, report)
    for warning in record.warnings if record else ():
        report.warn(warning)
    if record is None:
        record = _rehearse(spec, store, target, report)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            store.publish_data(key, {"rehearsal": msgspec.msgpack.encode(record)}, {})
    return _as_prebuild(record, key, spec, store, target)


def block_target(spec: Spec, target: Target | None = None) -> Target:
    """Check that the spec can have block plans, and return their target."""
    check_block_options(spec)
    target = target or choose_target(spec)
    check_target_supports(split_precision(spec.precision), target)
    return target


def _key(spec: Spec, store: Store, target: Target, report: Reporter) -> Key:
    configs: Any
    if index := stock_pipeline_index(spec, store.memo, report):
        paths = [*index.folder.glob("*_index.json"), *index.folder.glob("*/*config.json")]
        configs = {path.relative_to(index.folder).as_posix(): sha256_of(path) for path in paths}
        for name in index.files.keys() & index.transformers.keys():
            layers = read_contents(index.files[name]).layers
            configs[name] = {weight: (layer.layer_format, layer.binds) for weight, layer in layers.items()}
    else:
        checkpoint = ModelOpener(store.memo).open(spec, with_weights=False, download=True, report=report)
        configs = [checkpoint.family.alias, {part: network.key() for part, network in checkpoint.networks.items()}]
    variant = {
        "sizes": spec.size_ranges,
        "batch": spec.batch,
        "frames": spec.frames,
        "target": [target.backend, target.capabilities, own_gpu_memory(target, spec.device)],
        "cards": [card.name for card in cards_served_by(target, spec.device)],
    }
    identity = {"configs": digest_of(configs), "precision": spec.precision, "versions": code_versions(*_PACKAGES)}
    return Key("rehearsal", identity, msgspec.to_builtins(variant))


def _stored_record(store: Store, key: Key) -> _Record | None:
    with contextlib.suppress(DamageError, OSError, KeyError, msgspec.DecodeError):
        if found := store.find(key):
            return msgspec.msgpack.decode(found[0].read_blob(found[1], "rehearsal"), type=_Record)
    return None


def _read(store: Store, key: Key) -> _Record | None:
    record = _stored_record(store, key)
    is_current = record and record.sources == _source_digests(record.sources) and all(map(store.find, record.captures))
    return record if is_current else None


def _pull(spec: Spec, store: Store, key: Key, report: Reporter) -> _Record | None:
    if not spec.remote:
        return None
    puller = Puller(spec, store, report)
    record = _stored_record(store, key) if puller.pull_entry(key, "rehearsal") else None
    for capture in record.captures if record else ():
        puller.pull_entry(capture, "capture")
    return _read(store, key)


def _rehearse(spec: Spec, store: Store, target: Target, report: Reporter) -> _Record:
    with explaining_missing_packages():
        from engine_builder.pipelines.blocks.ahead import rehearse

    rehearsal, memory = rehearse(spec, store, target, report)
    plans = [_Plan(**{name: getattr(job, name) for name in _Plan.__struct_fields__}) for job in rehearsal.jobs]
    captures = list(rehearsal.stored_captures.keys.values())
    return _Record(plans, memory, captures, rehearsal.warnings, _source_digests(rehearsal.modules_read))


def _source_digests(modules: Iterable[str]) -> dict[str, str | None]:
    """Read each module's file without importing it."""
    digests: dict[str, str | None] = {}
    for module in sorted(modules):
        package, *parts = module.split(".")
        digests[module] = None
        with contextlib.suppress(ImportError, ValueError):
            found = importlib.util.find_spec(package)
            for folder in (found.submodule_search_locations or ()) if found else ():
                path = Path(folder, *parts)
                for file in filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))):
                    digests[module] = sha256_of(file)
    return digests


def _as_prebuild(record: _Record, key: Key, spec: Spec, store: Store, target: Target) -> Prebuild:
    entries = [*record.captures, key]
    for entry in entries:
        store.record_use(entry.id, str(spec.model))
    jobs = [block_job(spec, target, **msgspec.structs.asdict(plan)) for plan in record.plans]
    return Prebuild(jobs, record.memory, entries)
