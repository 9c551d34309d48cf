"""Pull plans from a remote before building them, and push plans to it once they are built."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine_builder.cache.explanation import Explanation
from engine_builder.cache.jobs import Job
from engine_builder.cache.lookup import cached_entry, engine_from_manifest, lookup, rank_serving_plans
from engine_builder.cache.store import DamageError, Key, Manifest, Store
from engine_builder.core.errors import (
    CacheMissError,
    InputError,
    RemoteDeniedError,
    RemoteError,
    explaining_missing_packages,
    without_secrets,
)
from engine_builder.core.events import Reporter
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine

if TYPE_CHECKING:
    from engine_builder.cache.remote.transfer import Remote


def open_remote(spec: Spec) -> "Remote":
    """Open the spec's remote. Its packages are an optional extra, so they are imported only here."""
    with explaining_missing_packages("remote"):
        from engine_builder.cache.remote.transfer import Remote
    return Remote(str(spec.remote), map(str, spec.trust), spec.allow_unsigned)


class Puller:
    """Find and pull entries from a spec's remote. Whatever goes wrong with the remote is a warning and a miss."""

    def __init__(self, spec: Spec, store: Store, report: Reporter) -> None:
        self._remote = open_remote(spec)
        self._store = store
        self._report = report
        self._is_unreachable = False
        self._remote_problem: str | None = None
        self._part_problems: dict[str, str] = {}

    def miss_reason(self, part: str) -> str:
        """Say why a part was not pulled."""
        problem = self._part_problems.get(part) or self._remote_problem or "absent"
        return f"At the remote it is {problem}"

    def explain(self, job: Job, local: Explanation) -> Explanation:
        """Add what the remote has to the explanation of a miss in the local cache."""
        if local.hit or job.awaits_download:
            return local
        if manifest := self.find(job):
            size = sum(blob.size for blob in manifest.blobs.values())
            return replace(local, remote=True, key=manifest.key.id, reason="it is in the remote", disk_bytes=size)
        return replace(local, reason=f"{local.reason}. {self.miss_reason(job.part)}")

    def find(self, job: Job) -> Manifest | None:
        """Return the remote's entry with the job's key, or else its best entry that covers the job."""
        return next(filter(None, map(self._find_one, job.equivalents)), None)

    def _find_one(self, job: Job) -> Manifest | None:
        key = job.key
        manifest = self._best_manifest(job, key.group, [key.id])
        if manifest is None and not self._is_unreachable:
            with self._errors_as_warnings(job.part):
                manifest = self._best_manifest(job, key.group, self._remote.other_variants(key))
        return manifest

    def _best_manifest(self, job: Job, group: str, key_ids: Iterable[str]) -> Manifest | None:
        """Read the manifests with these keys, and return the one that serves the job best, if any does."""
        manifests = []
        for key_id in key_ids:
            if manifest := self._read_manifest(group, key_id, job.part):
                manifests.append(manifest)
        ranked = rank_serving_plans(job, manifests)
        return ranked[0] if ranked else None

    def pull_plan(self, job: Job) -> Engine | None:
        """Pull a plan that serves the job into the cache. Return its engine, or None if none could be pulled."""
        if manifest := self.find(job):
            with self._errors_as_warnings(job.part), self._store.lock(job.key, self._report.check):
                if engine := lookup(self._store, job):  # Another process has pulled or built it meanwhile.
                    return engine
                self._remote.pull(self._store, manifest, self._report, job.part)
                return engine_from_manifest(self._store, job, manifest, "pulled")
        return None

    def pull_entry(self, key: Key, part: str) -> bool:
        """Pull the entry with this very key, such as a graph. Return whether the cache has it."""
        return bool(self._store.find(key)) or self._pull(key.group, key.id, part)

    def pull_group(self, key: Key, part: str) -> None:
        """Pull the other entries of this key's group."""
        cached = {manifest.key.id for manifest in self._store.manifests(key.group)}
        with self._errors_as_warnings(part):
            for key_id in [] if self._is_unreachable else self._remote.other_variants(key):
                if key_id not in cached:
                    self._pull(key.group, key_id, part)

    def _pull(self, group: str, key_id: str, part: str) -> bool:
        if manifest := self._read_manifest(group, key_id, part):
            with self._errors_as_warnings(part):
                self._remote.pull(self._store, manifest, self._report, part)
                return True
        return False

    def _read_manifest(self, group: str, key_id: str, part: str) -> Manifest | None:
        if not self._is_unreachable:
            with self._errors_as_warnings(part):
                return self._remote.read_manifest(group, key_id)
        return None

    @contextlib.contextmanager
    def _errors_as_warnings(self, part: str) -> Iterator[None]:
        """Turn a failure of the remote into a warning, and remember it for ``miss_reason``."""
        try:
            yield
        except DamageError as damage:
            from engine_builder.cache.remote.transfer import UntrustedError

            verdict = "untrusted" if isinstance(damage, UntrustedError) else "unusable"
            self._part_problems[part] = f"{verdict}: {damage}"
            self._report.warn(f"the entry at {self._remote.bucket.name} is not used: {damage}.", part)
        except (RemoteError, OSError) as error:
            # An unreachable remote is not tried again, since every further part would wait just as long.
            self._is_unreachable = not isinstance(error, RemoteDeniedError)
            cause = without_secrets(str(error).splitlines()[0])
            if self._is_unreachable:
                self._remote_problem = f"unreachable: {cause}"
                self._report.warn(f"Going on without the remote. {cause}")
            else:
                self._part_problems[part] = f"denied or absent: {cause}"
                self._report.warn(f"Going on without the remote for {part}. {cause}")


class Pusher:
    """Push cached entries to a spec's remote.

    Making a pusher checks the remote's address and the signing key, so that a mistake is found before a build.
    """

    def __init__(self, spec: Spec, sign_key: str | os.PathLike[str] | None, force: bool = False) -> None:
        if not spec.remote:
            raise InputError("Name where to push to, with --remote URL.")
        self._remote = open_remote(spec)
        self._force = force
        if self._remote.bucket.read_only:
            raise InputError(f"{self._remote.bucket.name} is an HTTP remote, which is read-only.")
        if not (sign_key or spec.allow_unsigned):
            raise InputError(
                "Sign what you push with --sign-key FILE (make one: trt-build keygen FILE), or add --allow-unsigned."
            )
        from engine_builder.cache.remote.signing import Signer

        self.signer = Signer(sign_key) if sign_key else None

    def check_reachable(self) -> None:
        """Make one small request, which raises if the remote does not answer."""
        self._remote.bucket.size("probe")

    def push_plans(self, store: Store, jobs: Iterable[Job], report: Reporter) -> dict[str, bool]:
        """Push every job's plan and graph. Return, for each part, whether any of its plan's entry had to be sent."""
        was_sent = {}
        for job in jobs:
            found = cached_entry(store, job)
            if not found:
                raise CacheMissError(f"{job.part} is not in the cache, so it cannot be pushed.")
            self.push_entry(store, job.graph_key, report, job.part)
            was_sent[job.part] = self._remote.push(*found, self.signer, report, job.part, self._force)
        return was_sent

    def push_entry(self, store: Store, key: Key, report: Reporter, part: str) -> None:
        """Push the entry with this very key, such as a graph, if the cache has a usable one."""
        with contextlib.suppress(DamageError):
            if found := store.find(key):
                self._remote.push(*found, self.signer, report, part, self._force)
