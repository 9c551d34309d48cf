"""Describe entries and engines in the form in which the command and the server show them."""

import contextlib
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import msgspec

from engine_builder.cache.inventory import CacheEntry, inventory
from engine_builder.cache.lookup import plan_from_manifest
from engine_builder.cache.store import AUXILIARY_KINDS, DamageError, Manifest, Store
from engine_builder.models.networks.shapes import describe_profile
from engine_builder.plans.plan import Engine

_ENGINE_JSON_FIELDS = (
    "key",
    "path",
    "status",
    "size",
    "precision",
    "quantization",
    "swappable",
    "target",
    "inputs",
    "outputs",
    "weight_bytes",
    "activation_bytes",
)


class ListingRow(msgspec.Struct, kw_only=True):
    """This is one row of ``trt-build ls``. The fields that describe a plan are empty for any other entry."""

    key: str
    kind: str
    model: str = ""
    part: str = ""
    precision: str = ""
    swappable: bool = False
    loras: tuple[str, ...] = ()
    ranges: list[str] = []
    target: str = ""
    size: int
    last_used: str
    pinned: bool
    damage: str | None


def list_entries(store: Store, all_kinds: bool = False) -> list[ListingRow]:
    """List the cache's entries, the last used first. ``AUXILIARY_KINDS`` are included only with ``all_kinds``."""
    entries = sorted(inventory(store), key=lambda entry: -entry.last_used)
    rows = [_cache_row(entry) for entry in entries]
    return [row for row in rows if all_kinds or row.kind not in AUXILIARY_KINDS]


def list_remote(manifests: Iterable[tuple[Manifest, datetime]], all_kinds: bool = False) -> list[ListingRow]:
    """List a remote's entries, newest first. A remote does not record use, so ``last_used`` is the last push."""
    newest_first = sorted(manifests, key=lambda pair: pair[1], reverse=True)
    rows = [_remote_row(manifest, pushed_at) for manifest, pushed_at in newest_first]
    return [row for row in rows if all_kinds or row.kind not in AUXILIARY_KINDS]


def _cache_row(entry: CacheEntry) -> ListingRow:
    row = ListingRow(
        key=entry.key,
        kind=entry.manifest.key.kind if entry.manifest else "unknown",
        size=entry.size,
        last_used=datetime.fromtimestamp(entry.last_used, UTC).isoformat(timespec="seconds"),
        pinned=entry.pinned,
        damage=entry.damage,
    )
    if entry.manifest:
        _fill_in_details(row, entry.manifest)
    return row


def _remote_row(manifest: Manifest, pushed_at: datetime) -> ListingRow:
    row = ListingRow(
        key=manifest.key.id,
        kind=manifest.key.kind,
        size=sum(blob.size for blob in manifest.blobs.values()),
        last_used=pushed_at.isoformat(timespec="seconds"),
        pinned=False,
        damage=None,
    )
    _fill_in_details(row, manifest)
    return row


def _fill_in_details(row: ListingRow, manifest: Manifest) -> None:
    """Set the row's part and, if the manifest describes a plan, the fields that come from the plan."""
    row.part = str(manifest.details.get("part", ""))
    with contextlib.suppress(DamageError):
        plan = plan_from_manifest(manifest)
        row.model = plan.model
        row.precision = plan.quantization or plan.precision
        row.loras = plan.loras
        row.swappable = plan.swappable
        row.ranges = [describe_profile(profile) for profile in plan.profiles]
        row.target = str(plan.target)


def engine_json(engine: Engine) -> dict[str, Any]:
    """Return the fields of an engine that the command and the server print as JSON."""
    fields = {name: getattr(engine, name) for name in _ENGINE_JSON_FIELDS}
    fields["profiles"] = [
        {axis: msgspec.structs.asdict(bounds) for axis, bounds in profile.items()} for profile in engine.profiles
    ]
    return fields
