"""The library's functions, and the engines that they return."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from engine_builder.addons.overlay import laid_over
from engine_builder.cache.store import Store
from engine_builder.checkpoints.hub import Repository
from engine_builder.core.errors import CacheMissError, DamagedEngineError, InputError, needing_packages
from engine_builder.core.events import Flag, Listener, Reporter
from engine_builder.core.files import sha256_of
from engine_builder.families.family import Checkpoint, Model
from engine_builder.model import locate, open_model
from engine_builder.plans.plan import Engine
from engine_builder.resolve.explanation import Explanation, explain_jobs
from engine_builder.resolve.jobs import Resolved, lookup_any, resolve
from engine_builder.spec import RUNTIMES, Spec, check_choice, check_number, command_for, without_folders
from engine_builder.weights.held import InMemory

if TYPE_CHECKING:
    from engine_builder.pipelines.loaded import Loaded


Folder = str | os.PathLike[str] | None


class Engines(Mapping[str, Engine]):
    """Engines by part. Get one from ``ensure``, ``find`` or ``open_bundle``."""

    def __init__(
        self, parts: Mapping[str, Engine], spec: Spec, checkpoint: Checkpoint, store: Store, build: bool | None = None
    ) -> None:
        self._build = build
        """What ``ensure`` was told, so that it can be asked again. None for engines that were only found."""
        self._parts = dict(parts)
        self._checkpoint = checkpoint
        self._store = store
        self._outdated = False
        """Whether ``find`` took an earlier release's plan, which a build would replace."""
        self.spec = spec

    def __getitem__(self, part: str) -> Engine:
        return self._parts[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def __repr__(self) -> str:
        return f"Engines({self._parts!r})"

    @needing_packages()
    def load(
        self,
        runtime: str = "tensorrt",
        device: int | None = None,
        *,
        on_event: Listener | None = None,
        eager: bool = False,
        weights: Any = None,
    ) -> "Loaded":
        """Check the files and that the plans fit this machine, then load them. ``device`` defaults to the spec's.

        With ``eager``, TensorRT-RTX compiles a new shape's kernels before its first call, and not beside later ones.
        ``weights`` are tensors in memory, by component, for swappable plans to take in place of the model's own.
        """
        from engine_builder.pipelines.loaded import Loaded
        from engine_builder.runtime.runtimes import OnnxRuntime, Runtime, TensorRtRuntime

        check_choice(runtime, "--runtime", RUNTIMES)
        index = self.spec.device if device is None else device
        report = Reporter(on_event)
        check_number(index, "--device", 0, 1023)
        chosen: Runtime = (
            OnnxRuntime()
            if runtime == "onnx"
            else TensorRtRuntime(self.values(), index, self.spec.any_driver, self._store, eager)
        )
        self._restore(on_event)
        spec = self.spec
        if weights is None:
            checkpoint = self._with_weights(runtime, report)
        elif spec.swappable:
            spec = laid_over(spec, self._checkpoint.family, weights)
            checkpoint = self._open(spec, report)
        else:
            raise InputError("These plans have their weights baked in. To give them others, build with --swappable.")
        try:
            return Loaded(self, spec, checkpoint, chosen, functools.partial(self._open, report=report), report)
        except DamagedEngineError as error:
            raise DamagedEngineError(f"{error} {self._mend()}") from error

    def _restore(self, on_event: Listener | None) -> None:
        """A collector may have taken a plan since it was looked up."""
        if gone := [
            part for part, engine in self.items() if not all(os.path.exists(path) for path, _ in engine.files())
        ]:
            if self._build is None:
                raise DamagedEngineError(f"The plan of {gone[0]} has been removed since it was found. {self._mend()}")
            again = ensure(self.spec, self._store.folder, on_event=on_event, build=self._build)
            self._parts = again._parts
            self._checkpoint = again._checkpoint

    def _open(self, spec: Spec, report: Reporter) -> Checkpoint:
        return open_model(spec, self._store.memo, with_weights=True, download=True, report=report)

    def _with_weights(self, runtime: str, report: Reporter) -> Checkpoint:
        return self._open(self.spec, report) if self.spec.swappable else self._checkpoint

    def _made_from(self) -> Model:
        """By file names alone."""
        return without_folders(self.spec).identity

    def _mend(self) -> str:
        """Take damaged files out of the cache, so that the next lookup is a miss."""
        for engine in self.values():
            for path, sha256 in engine.files():
                with contextlib.suppress(OSError):
                    if sha256_of(path) != sha256:
                        path.unlink()
        return f"Build it again: {command_for(self.spec)}"


def ensure(
    spec: Spec,
    cache_dir: Folder = None,
    *,
    on_event: Listener | None = None,
    cancel: Flag | None = None,
    build: bool = True,
) -> Engines:
    """Engines for the spec, from the cache, its remote, or a build.

    With ``build=False`` a miss raises ``CacheMissError``.
    ``on_event`` is called on the calling thread. Setting ``cancel`` stops the work and raises ``CancelledError``.
    """
    store = Store(cache_dir)
    report = Reporter(on_event, cancel)

    def vet(checkpoint: Checkpoint) -> None:
        if any(network.LARGE for network in checkpoint.networks.values()):
            from engine_builder.resolve.room import vet_baked

            vet_baked(store, spec, checkpoint)

    bakes = build and not spec.swappable and not spec.remote
    resolved = resolve(spec, store.memo, build or bool(spec.remote), report, vet=vet if bakes else None)
    found = _lookup_all(store, resolved, build=build or bool(spec.remote))
    if len(found) < len(resolved.jobs):
        from engine_builder.resolve.ensure import ensure_jobs

        found = ensure_jobs(store, spec, resolved.jobs.values(), build, report)
    return _hand_over(store, resolved, found, build)


def push(
    spec: Spec,
    cache_dir: Folder = None,
    *,
    sign_key: Folder = None,
    force: bool = False,
    on_event: Listener | None = None,
) -> dict[str, bool]:
    """Send the spec's cached engines to its remote. By part, returns whether anything had to be sent."""
    from engine_builder.resolve.remotes import Pusher

    store = Store(cache_dir)
    report = Reporter(on_event)
    pusher = Pusher(spec, sign_key, force)
    return pusher.push_plans(store, resolve(spec, store.memo, download=False, report=report).jobs.values(), report)


def refresh(spec: Spec, *, on_event: Listener | None = None, cancel: Flag | None = None) -> bool:
    """Bring this machine's copy of a Hub model up to the newest commit of its revision. Returns whether it changed."""
    source = None if isinstance(spec.model, InMemory) else locate(spec.identity)
    if not isinstance(source, Repository):
        raise InputError(f"--refresh is for Hub models, and {spec.model} is on this machine.")
    return source.refresh(spec.precision not in ("bf16", "fp32"), Reporter(on_event, cancel))


def find(spec: Spec, cache_dir: Folder = None, *, on_event: Listener | None = None) -> Engines | None:
    """Cached engines for the spec, an earlier release's included, or None. Never builds or uses the network."""
    store = Store(cache_dir)
    try:
        resolved = resolve(spec, store.memo, download=False, report=Reporter(on_event))
    except CacheMissError:
        return None
    current = _lookup_all(store, resolved, build=True)
    found = current if len(current) == len(resolved.jobs) else _lookup_all(store, resolved, build=False)
    if store.root.is_dir():
        store.memo.save()  # a build often follows a miss, and should not read the weights again
    if len(found) < len(resolved.jobs):
        return None
    engines = _hand_over(store, resolved, found)
    engines._outdated = len(current) < len(found)
    return engines


def explain(spec: Spec, cache_dir: Folder = None, *, on_event: Listener | None = None) -> dict[str, Explanation]:
    """For each part: a hit, or the nearest entry and the fields that differ. Leaves the cache as it is.

    The configs of a Hub id are fetched if they are not on this machine. Weights are not. A miss is looked for in
    the remote, if the spec has one.
    """
    store = Store(cache_dir)
    report = Reporter(on_event)
    try:
        resolved = resolve(spec, store.memo, download=False, report=report)
    except CacheMissError:
        open_model(spec, store.memo, with_weights=False, download=True, report=report)
        resolved = resolve(spec, store.memo, download=False, report=report)
    explanations = explain_jobs(store, resolved.jobs.values())
    if not spec.remote:
        return explanations
    from engine_builder.resolve.remotes import Puller

    puller = Puller(spec, store, report)
    return {part: puller.explain(resolved.jobs[part], each) for part, each in explanations.items()}


def _lookup_all(store: Store, resolved: Resolved, build: bool) -> dict[str, Engine]:
    return {part: engine for part, job in resolved.jobs.items() if (engine := lookup_any(store, job, build))}


def _hand_over(store: Store, resolved: Resolved, found: dict[str, Engine], build: bool | None = None) -> Engines:
    store.memo.save()
    for engine in found.values():
        store.record_use(engine.key, str(resolved.spec.model))
    return Engines({part: found[part] for part in resolved.jobs}, resolved.spec, resolved.checkpoint, store, build)
