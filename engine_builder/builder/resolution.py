"""Resolve a spec to one job for each part. Bad input is found here, before anything is written."""

from collections.abc import Sequence

import msgspec

from engine_builder.cache.jobs import Job
from engine_builder.core.errors import InputError, UnsupportedSystemError, explaining_missing_packages, use_precision
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.files import Memo, as_utf8
from engine_builder.models.addons.plugin import Plugin, read_plugin
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Profile, Range
from engine_builder.models.open import ArchitectureCheck
from engine_builder.models.opener import ModelOpener, spec_parts
from engine_builder.models.options.precision import PrecisionOption, split_precision
from engine_builder.models.spec import Spec, shape_requests, with_bare_file_names
from engine_builder.plans.plan import needs_scaled_residuals
from engine_builder.plans.target import WITHOUT_FP8, Target, choose_target
from engine_builder.runtime.memory_estimate import widening_note
from engine_builder.weights.weight import Weights, sources_of


class ResolvedSpec(msgspec.Struct, frozen=True):
    """This holds a spec, the model that was opened for it, and its jobs by part."""

    spec: Spec
    checkpoint: Checkpoint
    jobs: dict[str, Job]
    target: Target


def resolve(
    spec: Spec,
    opener: ModelOpener,
    download: bool,
    report: Reporter = SILENT,
    target: Target | None = None,
    check: ArchitectureCheck | None = None,
) -> ResolvedSpec:
    """Open the spec's model and make its jobs. Give a ``target`` to work out another machine's keys."""
    target = target or choose_target(spec)
    requested = split_precision(spec.precision)
    check_target_supports(requested, target)
    plugins = _read_plugins(spec, target, opener.memo)
    report("note", message=f"Target: {target}")
    checkpoint = opener.open(spec, with_weights=not spec.swappable, download=download, report=report, check=check)
    if check:
        check(checkpoint)
    jobs = {}
    for part in spec_parts(spec, checkpoint):
        report.check()
        jobs[part] = _make_job(part, spec, checkpoint, target, plugins, opener.memo, report)
        if note := widening_note(checkpoint, part, jobs[part].precision, requested.quantization, target):
            report("note", message=note)
    if requested.quantization and not any(job.quantization for job in jobs.values()):
        report.warn(f"--precision {spec.precision} is for the {checkpoint.family.DENOISER}, and changes no other part.")
    return ResolvedSpec(spec, checkpoint, jobs, target)


def _make_job(
    part: str,
    spec: Spec,
    checkpoint: Checkpoint,
    target: Target,
    plugins: Sequence[Plugin],
    memo: Memo,
    report: Reporter,
) -> Job:
    network = checkpoint.networks[part]
    requested = split_precision(spec.precision)
    precision = checkpoint.family.precision(checkpoint, part, requested.float_type)
    if "sm75" in target.capabilities:
        if precision == "fp32" and target.backend == "rtx":  # TensorRT-RTX has no fp32 on Turing.
            precision = checkpoint.family.precision(checkpoint, part, requested.float_type or "fp16")
        _check_turing_supports(part, precision, checkpoint, target)
    profiles = profiles_for(network, spec, checkpoint.family.sides)
    quantization = requested.quantization if requested.quantization and network.quantized() else None
    weights = {} if spec.swappable else checkpoint.weights.get(part, {})
    digest = None
    if weights:
        # 8-bit values are made from the weights as they are stored, which 16 bits might round.
        digest_precision = "fp32" if quantization else precision
        digest = weights_digest(weights, digest_precision, memo, report, part)
    scales_residuals = needs_scaled_residuals(checkpoint, part, precision)
    fp32_digest = weights_digest(weights, "fp32", memo, report, part) if weights and scales_residuals else None
    has_loras = any(weight.deltas for weight in weights.values())
    lora_labels = tuple(str(lora) for lora in with_bare_file_names(spec).loras) if has_loras else ()
    return Job(
        part=part,
        model=as_utf8(checkpoint.name),
        network=network,
        precision=precision,
        quantization=quantization,
        profiles=profiles,
        target=target,
        optimization_level=spec.optimization_level,
        swappable=spec.swappable,
        split_weights=spec.swappable and spec.split_weights is not False and network.HAS_GEGLU,
        accepts_unsplit=spec.split_weights is None,
        loras=lora_labels,
        weights=weights,
        weights_digest=digest,
        fp32_weights_digest=fp32_digest,
        scales_residuals=scales_residuals,
        plugins=tuple(plugin for plugin in plugins if (network.KIND or part) in plugin.parts),
        device=spec.device,
        any_driver=spec.any_driver,
        exact=spec.exact or spec.static,
    )


def check_target_supports(requested: PrecisionOption, target: Target) -> None:
    """Check that every GPU of the target has the precision that was asked for."""
    if requested.float_type == "bf16" and "sm75" in target.capabilities:
        raise InputError("Turing GPUs (sm75) have no bf16.", use_precision("fp16"))
    for capability in target.capabilities:
        if requested.quantization == "fp8" and capability in WITHOUT_FP8:
            fallback = "fp16" if capability == "sm75" else "int8"
            raise UnsupportedSystemError(
                f"FP8 needs sm89 or later, and {capability} is older.", use_precision(fallback)
            )


def _check_turing_supports(part: str, precision: str, checkpoint: Checkpoint, target: Target) -> None:
    """Check that a Turing GPU can run a part in the precision that its family has chosen for it."""
    if precision == "fp32" and target.backend == "rtx":
        raise UnsupportedSystemError(
            f"{part} is built in fp32, which TensorRT-RTX does not have on Turing GPUs (sm75).",
            "Use --backend tensorrt, or leave out --precision.",
        )
    if precision == "bf16":
        raise UnsupportedSystemError(
            f"{part} is built in bf16, which Turing GPUs (sm75) do not have.",
            f"Use --precision fp16 --parts {checkpoint.family.DENOISER}, which leaves the rest to torch.",
        )


def _read_plugins(spec: Spec, target: Target, memo: Memo) -> list[Plugin]:
    """Read the spec's plugins, and check that the target's backend can load their libraries."""
    plugins = [read_plugin(str(path), memo) for path in spec.plugins]
    for plugin in plugins:
        if plugin.libraries and target.backend == "rtx":
            raise UnsupportedSystemError(
                f"{plugin.path} names plugin libraries, which TensorRT-RTX cannot use. Build with --backend tensorrt."
            )
    return plugins


def profiles_for(network: Network, spec: Spec, default_sides: Range) -> tuple[Profile, ...]:
    """Return a profile for each of the spec's size ranges, leaving out repeats. A text encoder thus gets just one."""
    profiles: list[Profile] = []
    for request in shape_requests(spec, default_sides):
        profile = network.profile(request)
        if profile not in profiles:
            profiles.append(profile)
    return tuple(profiles)


def weights_digest(weights: Weights, precision: str, memo: Memo, report: Reporter = SILENT, part: str = "") -> str:
    """Digest the tensors as they are built, so that a file's name, format and float type do not matter.

    The digest is remembered for as long as the files stay the same.
    """

    def compute() -> str:
        with explaining_missing_packages():
            from engine_builder.weights.arrays import hash_weights

        report("started", part, "hash")
        digest = hash_weights(weights, precision, report.check)
        report("finished", part, "hash")
        return digest

    sources = sources_of(weights)
    file_states = [source.state for source in sources if source.state]
    if len(file_states) < len(sources):  # Some of the tensors are in memory.
        return compute()
    # A recipe says where a weight's tensors are stored, and what is done to them after they are read.
    recipes = {}
    for name, weight in weights.items():
        locations = [(sources.index(tensor.source), tensor.stored) for tensor in weight.tensors()]
        changes: list[object] = [delta.scale for delta in weight.deltas]
        if weight.is_unused:
            changes.append("unread")
        if weight.halves_swapped:
            changes.append("rolled")
        recipes[name] = (locations, changes)
    return memo(["weights", precision, recipes], file_states, str, compute)
