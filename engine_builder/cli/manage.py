"""Define the commands that look after the cache: ``ls``, ``why``, ``rm``, ``pin`` and ``gc``."""

import contextlib
import errno
from collections.abc import Iterator
from typing import Any

import click

from engine_builder.api import EngineCache
from engine_builder.cache.collect import collect
from engine_builder.cache.inventory import inventory, is_needed_by_other_models, model_ids_of, select_entries
from engine_builder.cache.listing import ListingRow, list_entries, list_remote
from engine_builder.cache.store import Store
from engine_builder.cache.sweep import disk_size, sweep_blobs, unwanted_blobs
from engine_builder.cli.blocks import blocks_option
from engine_builder.cli.options import common_options, spec_options
from engine_builder.cli.output import print_json, print_result, print_table, printable, progress
from engine_builder.core.errors import Error, InputError, explaining_missing_packages, without_secrets
from engine_builder.core.events import Reporter
from engine_builder.core.units import format_bytes, parse_bytes, parse_seconds
from engine_builder.core.writing import write_atomically
from engine_builder.models.spec import Spec

_entries_argument = click.argument("names", nargs=-1, required=True, metavar="KEY|MODEL...")
_dry_run_option = click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
_READ_ONLY_ADVICE = "Run this as a user who may write there, and where it is not mounted read-only."


@contextlib.contextmanager
def _explaining_read_only(store: Store, action: str) -> Iterator[None]:
    """Turn a refusal to write to the cache into an error that says so."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        raise Error(f"Cannot {action}: the cache {store.folder} is read-only. {_READ_ONLY_ADVICE}") from error


@click.command()
@click.option("--all", "all_kinds", is_flag=True, help="List graphs and captures as well as plans.")
@click.option("--remote", metavar="URL", help="List this remote, in place of the cache.")
@common_options
def ls(all_kinds: bool, remote: str | None, cache_dir: str | None, as_json: bool) -> None:
    """List the cached plans, with the most recently used first."""
    store = Store(cache_dir)
    location: object
    if remote:
        with explaining_missing_packages("remote"):
            from engine_builder.cache.remote.bucket import Bucket
            from engine_builder.cache.remote.gc import remote_manifests
        entries = list_remote(remote_manifests(Bucket(remote)), all_kinds)
        location = without_secrets(remote)
    else:
        entries = list_entries(store, all_kinds)
        location = store.folder
    if as_json:
        print_json({"remote" if remote else "cache": location, "entries": entries})
    elif not entries:
        click.echo(f"There are no plans in {location}.")
    else:
        time_heading = "Pushed (UTC)" if remote else "Last use (UTC)"
        header = ("Key", "Model", "Part", "Ranges", "Target", "Size", time_heading, "Notes")
        print_table(header, [_entry_row(entry) for entry in entries])


def _entry_row(entry: ListingRow) -> tuple[str, ...]:
    notes = [
        entry.precision or entry.kind,
        "swappable" if entry.swappable else "",
        "pinned" if entry.pinned else "",
        entry.damage,
    ]
    return (
        entry.key[:12],
        " + ".join([entry.model, *entry.loras]),
        entry.part,
        " + ".join(entry.ranges),
        entry.target,
        format_bytes(entry.size),
        entry.last_used[:16].replace("T", " "),  # This keeps the date, hours and minutes of an ISO time.
        ", ".join(note for note in notes if note),
    )


@click.command()
@spec_options
@common_options
@blocks_option
def why(options: dict[str, Any], blocks: bool, cache_dir: str | None, as_json: bool) -> None:
    """Say whether each part is cached, and if not, what differs."""
    with progress() as listener:
        explanations = EngineCache(cache_dir).explain_plans(Spec(**options), Reporter(listener), blocks=blocks)
    if as_json:
        print_json({"engines": explanations})
        return
    for part, explanation in explanations.items():
        if explanation.differences and not explanation.remote:
            click.echo(f"{part}: miss. The nearest entry is {str(explanation.nearest)[:12]}:")
            for difference in explanation.differences:
                click.echo(f"  {printable(str(difference))}")
            # The reason's first sentence repeats the differences, and any others are advice.
            for sentence in explanation.reason.split(". ")[1:]:
                click.echo(f"  {printable(sentence)}.")
        elif explanation.hit:
            click.echo(f"{part}: hit, {explanation.reason} ({str(explanation.key)[:12]})")
        else:
            click.echo(f"{part}: miss, {explanation.reason}")


@click.command()
@_entries_argument
@click.option("--force", is_flag=True, help="Remove pinned entries too.")
@_dry_run_option
@common_options
def rm(names: list[str], force: bool, dry_run: bool, cache_dir: str | None, as_json: bool) -> None:
    """Remove entries from the cache, by key or by model.

    When you name a model, the entries that it shares with other models are kept.
    """
    store = Store(cache_dir)
    all_items = inventory(store)
    selected = select_entries(all_items, names)
    shared_keys = [item.key for item in selected if is_needed_by_other_models(item, names)]
    to_remove = [item for item in selected if item.key not in shared_keys]
    pinned_keys = [item.key[:12] for item in to_remove if item.pinned]
    if pinned_keys and not force:
        raise InputError(f"Pinned: {', '.join(pinned_keys)}. Nothing was removed. Add --force.")
    removed_keys = [item.key for item in to_remove]
    if dry_run:
        freed_bytes = sum(disk_size(blob) for blob in unwanted_blobs(store, frozenset(removed_keys)))
        lines = [f"Would remove {key[:12]}" for key in removed_keys]
        summary = f"Would remove {len(to_remove)}, and free {format_bytes(freed_bytes)}."
    else:
        for item in to_remove:
            if not item.remove():
                raise Error(f"Cannot remove {item.path}: it has just changed, or you may not write there.")
            with _explaining_read_only(store, "remove a pin"):
                (store.pins / item.key).unlink(missing_ok=True)
        for item in selected:
            # A shared entry forgets only the named models, and a removed one forgets every model that used it.
            users = item.users & model_ids_of(names) if item.key in shared_keys else item.users
            for user in users:
                with _explaining_read_only(store, "forget a model"):
                    (store.users / f"{item.key}.{user}").unlink(missing_ok=True)
        freed_bytes = sweep_blobs(store)
        lines = []
        summary = f"Removed {len(to_remove)}, which freed {format_bytes(freed_bytes)}."
    lines += [f"Kept {key[:12]}, which another model shares. To remove it, name its key." for key in shared_keys]
    result = {"removed": removed_keys, "shared": shared_keys, "freed_bytes": freed_bytes, "dry_run": dry_run}
    print_result(as_json, result, "\n".join([*lines, summary]))


@click.command()
@_entries_argument
@click.option("--remove", is_flag=True, help="Unpin the entries.")
@common_options
def pin(names: list[str], remove: bool, cache_dir: str | None, as_json: bool) -> None:
    """Pin entries, by key or by model, so that gc keeps them."""
    store = Store(cache_dir)
    keys = [item.key for item in select_entries(inventory(store), names)]
    with _explaining_read_only(store, "unpin" if remove else "pin"):
        store.pins.mkdir(exist_ok=True)
        for key in keys:
            if remove:
                (store.pins / key).unlink(missing_ok=True)
            else:
                (store.pins / key).touch()
    verb = "unpinned" if remove else "pinned"
    short_keys = ", ".join(key[:12] for key in keys)
    print_result(as_json, {verb: keys}, f"{verb.capitalize()} {short_keys}.")


@click.command()
@click.option("--max-size", metavar="50GB", help="Remove the least recently used entries until the cache is this size.")
@click.option("--older-than", metavar="30d", help="Remove entries that have not been used for this long.")
@click.option(
    "--set-limit",
    metavar="50GB|none",
    help="Save a --max-size that is applied now and after every build and pull. Give none to remove the limit.",
)
@click.option(
    "--remote",
    metavar="URL",
    help="Clean this remote, in place of the cache. There, an entry's age counts from when it was last pushed.",
)
@_dry_run_option
@common_options
def gc(
    max_size: str | None,
    older_than: str | None,
    set_limit: str | None,
    remote: str | None,
    dry_run: bool,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    """Free space in the cache.

    It removes leftover files and damaged entries, and keeps the cache within its limits.
    """
    store = Store(cache_dir)
    max_age = None if older_than is None else parse_seconds(older_than, "--older-than")
    if remote and set_limit is not None:
        raise InputError("--set-limit is for the cache. For a remote, run gc with --max-size from time to time.")
    if set_limit is None:
        standing_limit = None if remote else store.standing_limit()
    else:
        standing_limit = None if set_limit.lower() == "none" else parse_bytes(set_limit, "--set-limit")
    max_bytes = standing_limit if max_size is None else parse_bytes(max_size, "--max-size")
    if set_limit is not None and not dry_run:
        write_atomically(store.limit, b"" if standing_limit is None else b"%d\n" % standing_limit)
    if remote:
        with explaining_missing_packages("remote"):
            from engine_builder.cache.remote.bucket import Bucket
            from engine_builder.cache.remote.gc import collect_remote
        result = collect_remote(Bucket(remote), max_bytes, max_age, dry_run)
    else:
        result = collect(store, max_bytes, max_age, dry_run)
    if result.read_only:
        raise Error(
            f"Cannot remove {len(result.read_only)} of the entries: the cache {store.folder} is read-only. "
            f"Removed {len(result.removed)}, which freed {format_bytes(result.freed_bytes)}. {_READ_ONLY_ADVICE}"
        )
    if as_json:
        totals = {"removed": result.removed, "freed_bytes": result.freed_bytes, "kept_bytes": result.kept_bytes}
        print_json(totals | {"limit_bytes": standing_limit, "dry_run": dry_run})
        return
    removed, freed = ("Would remove", "Would free") if dry_run else ("Removed", "Freed")
    for key in result.removed:
        click.echo(f"{removed} {key[:12]}")
    summary = f"{freed} {format_bytes(result.freed_bytes)}, leaving {format_bytes(result.kept_bytes)}."
    if max_bytes is not None and result.kept_bytes > max_bytes:
        summary += " That is over the limit: the rest is pinned or in use."
    click.echo(summary)
