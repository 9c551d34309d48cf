"""A spec resolved to one job for each part, each job's keys, and the cached plan that serves it."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.addons.plugin import Library, Plugin, read_plugin
from engine_builder.cache.store import DamageError, Key, Manifest, Store
from engine_builder.core.errors import InputError, UnsupportedSystemError, needing_packages
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.files import Remember, as_text
from engine_builder.families.family import Checkpoint
from engine_builder.model import Vet, open_model
from engine_builder.networks.network import Network, Profile, Range, distance
from engine_builder.plans.plan import Engine, Plan
from engine_builder.spec import Spec, without_folders
from engine_builder.target.machine import WITHOUT_FP8, Target, choose_target
from engine_builder.weights.named import Weights, sources_of

GRAPH_REVISION = 1
"""Raise this when export or cleaning gives another graph. tests/stages/test_revision.py fails until you do."""
PLAN_REVISION = 2
"""Raise this when builder settings, tuning or the layout of swappable weights change."""
EARLIER_PLANS = {1: "an earlier release's plan is cached, and a new one runs fewer kernels. --no-build serves the old"}
"""Revisions whose plans are still right, newest first, each with the reason to build again."""
SHIPPED = Path(__file__).parents[1] / "graphs"
_TARGET_FIELDS = ("backend", "version", "gpu", "multiprocessors", "cuda", "os", "cpu")


def graph_key(network: Network, precision: str) -> Key:
    return Key("graph", {"network": network.key(), "precision": precision, "revision": GRAPH_REVISION})


def shipped_path(key: Key) -> Path:
    """Where the package has this graph, if it is of a stock architecture."""
    return SHIPPED / f"{key.id[:16]}.onnx.xz"


class Job(msgspec.Struct, frozen=True, kw_only=True):
    part: str
    model: str
    network: Network
    precision: str
    profiles: tuple[Profile, ...]
    target: Target
    optimization_level: int
    swappable: bool
    split_weights: bool = False
    quantization: str | None = None
    loras: tuple[str, ...] = ()
    weights: Weights = {}
    weights_digest: str | None = None
    plugins: tuple[Plugin, ...] = ()
    device: int = 0
    any_driver: bool = False
    exact: bool = False
    revision: int | None = None
    """Set only to look for an earlier release's plan."""

    @property
    def awaits_download(self) -> bool:
        """A baked plan has no key until its weights are here."""
        return not self.swappable and self.weights_digest is None

    @property
    def libraries(self) -> dict[str, Library]:
        """By their roles in the entry, in the order of loading."""
        return {
            f"library{index:03}": library
            for index, library in enumerate(dict.fromkeys(each for plugin in self.plugins for each in plugin.libraries))
        }

    @property
    def graph_key(self) -> Key:
        """Plugins rewrite a copy of this graph, so adding one costs no export."""
        return graph_key(self.network, self.precision)

    @property
    def as_swappable(self) -> "Job":
        return replace(self, swappable=True, weights={}, weights_digest=None)

    @property
    def earlier(self) -> list["Job"]:
        """The same, for the plans of earlier releases."""
        return [replace(self, revision=revision) for revision in EARLIER_PLANS]

    def accepted(self, build: bool) -> list["Job"]:
        """Whose plans will do, best first. An earlier release's serves wherever nothing may be built."""
        return [self] if build else [self, *self.earlier]

    @property
    def key(self) -> Key:
        """What may differ in a plan that still serves the job is the key's variant."""
        target = {name: value for name in _TARGET_FIELDS if (value := getattr(self.target, name)) is not None}
        variant = {"capabilities": self.target.capabilities, "driver": self.target.driver, "profiles": self.profiles}
        options: dict[str, object] = {"revision": self.revision or PLAN_REVISION, "swappable": self.swappable}
        if self.split_weights:
            options["split_weights"] = True
        if self.quantization:
            options["quantization"] = self.quantization
        if self.target.backend == "tensorrt":
            options["optimization_level"] = self.optimization_level
        identity = {
            "graph": self.graph_key.identity
            | {"plugins": [digest for plugin in self.plugins for digest in plugin.digests]},
            "weights": self.weights_digest,
            "options": options,
            "target": target,
        }
        return Key("plan", identity, msgspec.to_builtins(variant))

    @property
    def weight_bytes(self) -> int:
        return self.network.weight_bytes(self.precision, self.quantization)

    @property
    def disk_bytes(self) -> int:
        """An estimate of the plan's size, a little above the sizes measured."""
        kernels = (5_000_000 + 60_000 * len(self.network.weights())) * len(self.profiles)
        return kernels + (0 if self.swappable else self.weight_bytes)

    @property
    def memory_bytes(self) -> int:
        """An estimate of peak RAM. The builder holds over three copies of baked weights."""
        return 1_000_000_000 + (0 if self.swappable else int(3.3 * self.weight_bytes))


class Resolved(msgspec.Struct, frozen=True):
    spec: Spec
    checkpoint: Checkpoint
    jobs: dict[str, Job]


def resolve(
    spec: Spec,
    remember: Remember,
    download: bool,
    report: Reporter = SILENT,
    target: Target | None = None,
    vet: Vet | None = None,
) -> Resolved:
    """Bad input is found here, before anything is written. ``target`` is for working out another machine's keys."""
    target = target or choose_target(spec)
    if spec.precision == "bf16" and "sm75" in target.capabilities:
        raise InputError("Turing GPUs (sm75) have no bf16. Leave out --precision.")
    if spec.precision == "fp8" and (old := [each for each in target.capabilities if each in WITHOUT_FP8]):
        raise UnsupportedSystemError(f"FP8 needs sm89 or later, and {old[0]} is older. Use --precision int8.")
    plugins = [read_plugin(str(name), remember) for name in spec.plugins]
    for plugin in plugins:
        if plugin.libraries and target.backend == "rtx":
            raise UnsupportedSystemError(
                f"{plugin.path} names plugin libraries, which TensorRT-RTX cannot use. Build with --backend tensorrt."
            )
    report("note", message=f"Target: {target}")
    checkpoint = open_model(spec, remember, with_weights=not spec.swappable, download=download, report=report, vet=vet)
    if vet:
        vet(checkpoint)
    jobs = {}
    for part, network in checkpoint.networks.items():
        kind = network.KIND or part
        if spec.parts and kind not in spec.parts:
            continue
        report.check()
        precision = checkpoint.family.precision(checkpoint, part, spec.precision)
        if precision == "fp32" and target.backend == "rtx" and "sm75" in target.capabilities:
            way = (
                "leave out --precision"
                if spec.precision == "fp32"
                else "give --vae the folder of a VAE that is safe in fp16"
            )
            raise UnsupportedSystemError(
                f"{part} is built in fp32, which TensorRT-RTX does not have on Turing GPUs (sm75). "
                f"Use --backend tensorrt, or {way}."
            )
        if precision == "bf16" and "sm75" in target.capabilities:
            raise UnsupportedSystemError(
                f"{part} is built in bf16, which Turing GPUs (sm75) do not have. "
                f"Use --precision fp16 --parts {checkpoint.family.DENOISER}, which leaves the rest to torch."
            )
        quantization = spec._quantization if spec._quantization and network.quantized() else None
        weights = {} if spec.swappable else checkpoint.weights.get(part, {})
        jobs[part] = Job(
            part=part,
            model=as_text(checkpoint.name),
            network=network,
            precision=precision,
            profiles=profiles_for(network, spec, checkpoint.family.sides),
            target=target,
            optimization_level=spec.optimization_level,
            swappable=spec.swappable,
            split_weights=spec.split_weights and network.GATED,
            quantization=quantization,
            loras=tuple(map(str, without_folders(spec).loras)) if any(w.deltas for w in weights.values()) else (),
            weights=weights,
            # 8-bit values are made from the weights as they are stored, which 16 bits might round.
            weights_digest=weights_digest(weights, "fp32" if quantization else precision, remember, report, part)
            if weights
            else None,
            plugins=tuple(plugin for plugin in plugins if kind in plugin.parts),
            device=spec.device,
            any_driver=spec.any_driver,
            exact=spec.exact or spec.static,
        )
    if spec._quantization and not any(job.quantization for job in jobs.values()):
        report.warn(f"--precision {spec.precision} is for the {checkpoint.family.DENOISER}, and changes no other part.")
    return Resolved(spec, checkpoint, jobs)


def profiles_for(network: Network, spec: Spec, defaults: Range) -> tuple[Profile, ...]:
    """One for each size range, or just one for a part that has no size."""
    profiles = [network.profile(sizes, defaults, spec.batch, spec.tokens, spec.static) for sizes in spec.size_ranges]
    return tuple(profile for index, profile in enumerate(profiles) if profile not in profiles[:index])


def weights_digest(
    weights: Weights, precision: str, remember: Remember, report: Reporter = SILENT, part: str = ""
) -> str:
    """A digest of the tensors as they are built, so the file's name, format and float type do not matter."""

    def compute() -> str:
        with needing_packages():
            from engine_builder.weights.arrays import hash_weights

        report("started", part, "hash")
        digest = hash_weights(weights, precision, report.check)
        report("finished", part, "hash")
        return digest

    sources = sources_of(weights)
    states = [source.state for source in sources if source.state]
    if len(states) < len(sources):
        return compute()
    places = {
        name: (
            [(sources.index(tensor.source), tensor.stored) for tensor in weight.tensors()],
            [delta.scale for delta in weight.deltas] + ["unread"] * weight.unread + ["rolled"] * weight.rolled,
        )
        for name, weight in weights.items()
    }
    return remember(["weights", precision, places], states, str, compute)


def lookup(store: Store, job: Job) -> Engine | None:
    """The plan with the job's own key, or else the whole one that covers it and is tuned nearest."""
    if job.awaits_download:
        return None
    key = job.key
    with contextlib.suppress(DamageError):
        if manifest := store.get(key):
            return engine_from(store, job, manifest, "cached")
    for manifest in serving(job, store.manifests(key.group)):
        with contextlib.suppress(DamageError):
            store.check(manifest)
            return engine_from(store, job, manifest, "cached")
    return None


def lookup_any(store: Store, job: Job, build: bool = False) -> Engine | None:
    return next(filter(None, (lookup(store, each) for each in job.accepted(build))), None)


def serving(job: Job, manifests: Iterable[Manifest]) -> list[Manifest]:
    """Of manifests in the job's group, those that serve it, best first."""
    ranked = []
    for manifest in manifests:
        with contextlib.suppress(DamageError):
            plan = plan_in(manifest)
            other_driver = plan.target.driver != job.target.driver
            apart = distance(plan.profiles, job.profiles)
            fits = set(job.target.capabilities) <= set(plan.target.capabilities) and (
                job.any_driver or not other_driver
            )
            whole = {"plan", "graph", *job.libraries} <= manifest.blobs.keys()
            if whole and fits and apart is not None and (plan.profiles == job.profiles or not job.exact):
                ranked.append(((apart, other_driver, len(plan.target.capabilities)), manifest))
    return [manifest for _, manifest in sorted(ranked, key=lambda pair: pair[0])]


def plan_in(manifest: Manifest) -> Plan:
    try:
        return msgspec.convert(manifest.details, Plan)
    except msgspec.ValidationError as error:
        raise DamageError(f"its manifest does not describe a plan ({error})") from error


def engine_from(store: Store, job: Job, manifest: Manifest, status: str) -> Engine:
    plan = replace(plan_in(manifest), part=job.part)  # two ControlNets may share a plan
    blobs = [manifest.blobs[role] for role in ("plan", "graph", *job.libraries)]
    return engine_at(plan, manifest.key.id, status, blobs[0].size, [(store.blobs / b.name, b.sha256) for b in blobs])


def engine_at(plan: Plan, key: str, status: str, size: int, files: Sequence[tuple[Path, str]]) -> Engine:
    """``files`` are in the order of ``Engine.files``."""
    fields = msgspec.structs.asdict(plan)
    fields["path"], fields["sha256"] = files[0]
    fields["graph_path"], fields["graph_sha256"] = files[1]
    return Engine(**fields, key=key, status=status, size=size, libraries=tuple(files[2:]))
