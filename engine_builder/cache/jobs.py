"""A job is one part of a spec with every input resolved. Its keys are made from those inputs."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_builder.cache.store import Key
from engine_builder.models.addons.plugin import Library, Plugin
from engine_builder.models.networks.mmdit import MMDiT
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Profile, shape_at
from engine_builder.models.networks.working_memory import PlanKind, activation_bytes
from engine_builder.plans.target import Target
from engine_builder.weights.weight import Weights

GRAPH_REVISION = 1
"""Raise this when export or cleaning gives another graph. tests/graphs/test_revision.py fails until you do."""
PLAN_REVISION = 4
"""Raise this when builder settings, tuning or the layout of swappable weights change."""
EARLIER_PLAN_REVISIONS = {
    3: "an earlier release's plan is cached, and a new one is more exact in int8. --no-build serves the old",
    2: "an earlier release's plan is cached, and a new one is safer in 16 bits. --no-build serves the old",
    1: "an earlier release's plan is cached, and a new one runs fewer kernels. --no-build serves the old",
}
"""The plans of these revisions are still correct. The newest comes first, and each has a reason to build again."""
UNSAFE_ATTENTION = "an earlier release's plan is cached, but its attention may overflow in fp16"
USUAL_WORKSPACE_BYTES = 8 * 2**30
"""Every default plan builds within this much working memory."""
SHIPPED_GRAPHS = Path(__file__).parents[1] / "graphs" / "shipped"
"""This folder of the package holds the graphs of stock architectures, so that they need no export."""
_TARGET_IDENTITY_FIELDS = ("backend", "version", "gpu", "multiprocessors", "cuda", "os", "cpu")


def graph_key(network: Network, precision: str) -> Key:
    """Return the key of a network's graph, which does not depend on weights, shapes or the GPU."""
    return Key("graph", {"network": network.key(), "precision": precision, "revision": GRAPH_REVISION})


def shipped_graph_path(key: Key) -> Path:
    """Return the path of the package's copy of a graph. The file exists only for a stock architecture."""
    return SHIPPED_GRAPHS / f"{key.id[:16]}.onnx.xz"


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """A job holds everything that is needed to look up or build one part's plan."""

    part: str
    model: str
    network: Network
    precision: str
    profiles: tuple[Profile, ...]
    target: Target
    optimization_level: int
    swappable: bool
    split_weights: bool = False
    accepts_unsplit: bool = False
    """Whether a cached plan serves that does not split its weights, although a new one would."""
    quantization: str | None = None
    scales_residuals: bool = False
    loras: tuple[str, ...] = ()
    weights: Weights = {}
    weights_digest: str | None = None
    fp32_weights_digest: str | None = None
    """The digest under which earlier revisions baked a VAE that this one scales, since they built it in fp32."""
    plugins: tuple[Plugin, ...] = ()
    device: int = 0
    any_driver: bool = False
    exact: bool = False
    """If this is True, a plan serves only if it has the job's very profiles, and not merely ones that cover them."""
    revision: int | None = None
    """This replaces ``PLAN_REVISION`` in the key. It is set only to look for an earlier release's plan."""
    captured_graph: bytes = b""
    """A block's graph, in ONNX. It comes from the host's module, so no child process could make it again."""
    needed: tuple[Profile, ...] = ()
    """The shapes that a cached plan must cover to serve, if those are fewer than the ``profiles`` of a new build."""
    workspace_bytes: int | None = None
    """The builder's limit on a block's working memory. A whole plan's follows from its ranges."""

    @property
    def workspace_limit(self) -> int:
        """Return the builder's limit. Its default would be this GPU's memory, whatever the plan is for."""
        if self.workspace_bytes:
            return self.workspace_bytes
        kind = PlanKind(self.precision, self.swappable, portable=True)
        needed = max(activation_bytes(self.network, shape_at(profile, "max"), kind) for profile in self.profiles)
        return USUAL_WORKSPACE_BYTES if needed < 0.95 * USUAL_WORKSPACE_BYTES else 2 * needed

    @property
    def narrows_glue(self) -> bool:
        """Say whether the steps between products are in 16 bits. A whole fp16 network needs the range of fp32."""
        if self.captured_graph:
            return self.precision != "fp32"
        return self.precision == "bf16" and isinstance(self.network, MMDiT)

    @property
    def awaits_download(self) -> bool:
        """Say whether the job still lacks its weights. A baked plan has no key until they are downloaded."""
        return not self.swappable and self.weights_digest is None

    @property
    def libraries(self) -> dict[str, Library]:
        """Return the plugins' distinct libraries by their roles in the cache entry, in the order of loading."""
        libraries = [library for plugin in self.plugins for library in plugin.libraries]
        distinct_libraries = dict.fromkeys(libraries)
        return {f"library{index:03}": library for index, library in enumerate(distinct_libraries)}

    @property
    def graph_key(self) -> Key:
        """Return the key of the job's graph. Plugins rewrite a copy of that graph, so adding one costs no export."""
        return graph_key(self.network, self.precision)

    @property
    def as_swappable(self) -> "Job":
        """Return the same job for a swappable plan."""
        return replace(self, swappable=True, weights={}, weights_digest=None, fp32_weights_digest=None)

    @property
    def equivalents(self) -> list["Job"]:
        """Return the jobs whose cached plans are hits for this one, best first. Theirs may be a little slower."""
        if self.revision or self.captured_graph:
            return [self]
        jobs = [self, replace(self, split_weights=False)] if self.split_weights and self.accepts_unsplit else [self]
        released = [] if self.quantization == "int8" else [job.at_revision(3) for job in jobs]
        return jobs + [job for job in released if not job.may_overflow]

    @property
    def earlier_revisions(self) -> list["Job"]:
        """Return the same job for every earlier revision whose plans are still correct, newest first."""
        return [job for job in self.released_jobs if not job.may_overflow]

    @property
    def released_jobs(self) -> list["Job"]:
        if self.captured_graph:
            return []
        jobs = [self, replace(self, split_weights=False)] if self.split_weights else [self]
        return [job.at_revision(revision) for revision in EARLIER_PLAN_REVISIONS for job in jobs]

    @property
    def may_overflow(self) -> bool:
        """Say whether the job is for a revision that lost the sums in fp32 that its network's attention needs."""
        was_lost = self.revision in (1, 2) or (self.revision == 3 and self.target.backend == "tensorrt")
        return was_lost and self.precision == "fp16" and self.network.needs_fp32_attention

    def at_revision(self, revision: int) -> "Job":
        job = replace(self, revision=revision)
        if revision < 3:
            job = replace(job, profiles=tuple(self._with_earlier_prompt_range(profile) for profile in self.profiles))
        if revision < 3 and self.scales_residuals:
            job = replace(job, precision="fp32", scales_residuals=False, weights_digest=self.fp32_weights_digest)
        return job

    def _with_earlier_prompt_range(self, profile: Profile) -> Profile:
        """No plan before revision 3 takes a prompt that is shorter than the smallest value of ``--tokens``."""
        axis = self.network.prompt_axis
        if axis is None:
            return profile
        tokens = profile[axis.name]
        return profile | {axis.name: replace(tokens, min=max(tokens.min, axis.shortest))}

    @property
    def key(self) -> Key:
        """Return the key of the job's plan.

        A cached plan serves the job only if it has the same identity. What may differ in it is the key's variant.
        """
        plugin_digests = [digest for plugin in self.plugins for digest in plugin.digests]
        identity = {
            "graph": self.graph_key.identity | {"plugins": plugin_digests},
            "weights": self.weights_digest,
            "options": self._options_identity(),
            "target": self._target_identity(),
        }
        variant: dict[str, object] = {
            "capabilities": self.target.capabilities,
            "driver": self.target.driver,
            "profiles": self.profiles,
        }
        variant |= self._rtx_gpu()
        return Key("plan", identity, msgspec.to_builtins(variant))

    def _options_identity(self) -> dict[str, object]:
        options: dict[str, object] = {"revision": self.revision or PLAN_REVISION, "swappable": self.swappable}
        if self.split_weights:
            options["split_weights"] = True
        if self.quantization:
            options["quantization"] = self.quantization
        if self.scales_residuals:
            options["scales_residuals"] = True
        if self.target.backend == "tensorrt":
            options["optimization_level"] = self.optimization_level
        return options

    def _target_identity(self) -> dict[str, object]:
        fields = {name: getattr(self.target, name) for name in _TARGET_IDENTITY_FIELDS}
        return {name: value for name, value in fields.items() if value is not None and name not in self._rtx_gpu()}

    def _rtx_gpu(self) -> dict[str, object]:
        """Return the fields that bind a TensorRT-RTX plan to one GPU, if it is not portable.

        They belong to the key's variant, so that such a plan lies in one group with the portable plans that also serve.
        """
        if self.target.backend == "rtx" and self.target.gpu:
            return {"gpu": self.target.gpu, "multiprocessors": self.target.multiprocessors}
        return {}

    @property
    def weight_bytes(self) -> int:
        return self.network.weight_bytes(self.precision, self.quantization)

    @property
    def disk_bytes(self) -> int:
        """Estimate the plan's size, a little above the sizes that have been measured."""
        kernel_bytes_per_profile = 5_000_000 + 60_000 * len(self.network.weights())
        baked_bytes = 0 if self.swappable else self.weight_bytes
        return kernel_bytes_per_profile * len(self.profiles) + baked_bytes

    @property
    def memory_bytes(self) -> int:
        """Estimate the peak RAM of compiling the plan. The builder holds over three copies of baked weights."""
        baked_bytes = 0 if self.swappable else int(3.3 * self.weight_bytes)
        return 1_000_000_000 + baked_bytes
