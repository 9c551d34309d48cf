"""Reduce a matrix's combinations to distinct parts, and find out which of those are missing."""

import dataclasses
from collections.abc import Callable, Sequence

from engine_builder.api import EngineCache
from engine_builder.builder.resolution import resolve
from engine_builder.cache.jobs import Job
from engine_builder.cache.remote.sharing import Puller, Pusher
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, Error, InputError
from engine_builder.core.events import Event, Reporter
from engine_builder.matrix.combinations import Combination
from engine_builder.matrix.distinct import Actions, DistinctPart, Outcome, process_job
from engine_builder.models.any_transformer import gets_block_plans, is_known_to_get_block_plans
from engine_builder.models.networks.shapes import describe_profile
from engine_builder.models.spec import Spec
from engine_builder.plans.target import Target, choose_target
from engine_builder.runtime.memory_estimate import estimate_memory
from engine_builder.runtime.memory_verdict import MemoryEstimate


def local_target(combination: Combination) -> Target:
    """Return the combination's target when it is built on this machine, and not on a Ray cluster."""
    if combination.gpu_type:
        raise InputError(
            f'The target tensorrt:{combination.gpu_type} needs --ray. For this machine\'s GPU, write "tensorrt".'
        )
    return choose_target(combination.spec)


def prepare_to_push(combinations: Sequence[Combination], actions: Actions) -> list[Combination]:
    """Check that pushing can work, and return the combinations with this run's signing key among the trusted ones.

    Key files are read here, so that workers need not have them.
    """
    first_spec = combinations[0].spec  # All combinations have the same remote and trusted keys.
    pusher = Pusher(first_spec, actions.sign_key)
    if not actions.dry_run:
        pusher.check_reachable()
    from engine_builder.cache.remote.signing import trusted_keys

    keys_and_files = [str(key) for key in first_spec.trust]
    if pusher.signer:
        keys_and_files.append(pusher.signer.public)
    trust = sorted(trusted_keys(keys_and_files))
    return [
        Combination(dataclasses.replace(combination.spec, trust=trust), combination.gpu_type)
        for combination in combinations
    ]


def survey(
    combinations: Sequence[Combination],
    store: Store,
    actions: Actions,
    target_of: Callable[[Combination], Target],
    report: Reporter,
    on_resolved: Callable[[Spec, MemoryEstimate], None] | None = None,
) -> list[DistinctPart]:
    """Resolve every combination, and return its distinct parts with what is known of each. Nothing is built.

    A part that is already in the cache is pushed here, if the actions ask for that. ``on_resolved`` is called with
    each combination that could be resolved, and the memory that it needs.
    """
    parts: dict[object, DistinctPart] = {}
    cache = EngineCache(store.folder)
    store = cache.store
    first_spec = combinations[0].spec  # All combinations have the same remote.
    checks_remote = first_spec.remote and not actions.pull and not actions.force
    puller = Puller(first_spec, store, report) if checks_remote else None
    download = not actions.dry_run and (actions.build or bool(first_spec.remote))
    for combination in combinations:
        spec = combination.spec
        model = str(spec.model)
        model_report = _model_reporter(model, report)
        try:
            target = target_of(combination)
            if (
                gets_block_plans(spec, False, store.memo, model_report)
                if download
                else is_known_to_get_block_plans(spec, store.memo)
            ):
                jobs, memory = _block_jobs(spec, cache, target, actions, model_report)
            else:
                resolved = resolve(spec, cache.opener, download, model_report, target)
                jobs = list(resolved.jobs.values())
                memory = estimate_memory(resolved.spec, resolved.checkpoint, target) if on_resolved else None
        except (Error, OSError) as error:
            part = _unresolved_part(combination, error)
            parts.setdefault((part.label, str(error)), part)
            continue
        if on_resolved and memory:
            on_resolved(spec, memory)
        for job in jobs:
            # Until a model's weights are here, its key does not tell it from others of the same architecture.
            identity = (job.key.id, model if job.awaits_download else None)
            if identity not in parts:
                outcome = process_job(job, spec, store, puller, actions, report, ensure=False)
                parts[identity] = _distinct_part(combination, job, outcome)
            elif model not in parts[identity].models:
                parts[identity].models.append(model)
                if not actions.dry_run:
                    store.record_use(parts[identity].outcome.key or job.key.id, model)
        if not actions.dry_run:
            store.memo.save()
    return list(parts.values())


def _block_jobs(
    spec: Spec, cache: EngineCache, target: Target, actions: Actions, report: Reporter
) -> tuple[list[Job], MemoryEstimate | None]:
    """Rehearse on this machine, so that a worker needs neither the model nor torch."""
    spec = dataclasses.replace(spec, exact=False)  # Block plans are always as wide as they can be.
    jobs, memory, entries = cache.prebuild(spec, report, target, actions.dry_run)
    if actions.push and not actions.dry_run:
        pusher = Pusher(spec, actions.sign_key, actions.force)
        for key in entries:
            pusher.push_entry(cache.store, key, report, key.kind)
    return jobs, memory


def _model_reporter(model: str, report: Reporter) -> Reporter:
    """Return a reporter that shows downloads and warnings under the model's name.

    It drops notes, such as the choice of target, which the final table shows.
    """

    def forward(event: Event) -> None:
        if event.kind != "note":
            label = event.part if event.message.startswith(model) else f"{model} {event.part}".rstrip()
            report(event.kind, label, event.stage, event.message, event.fraction)

    return Reporter(forward)


def _unresolved_part(combination: Combination, error: Exception) -> DistinctPart:
    """Return the row that stands for a whole combination whose model or target could not be resolved."""
    spec = combination.spec
    status = "missing" if isinstance(error, CacheMissError) else "failed"
    return DistinctPart(
        models=[str(spec.model)],
        precision=spec.precision or "",
        target=combination.gpu_type or ",".join(spec.gpu) or spec.backend,
        outcome=Outcome(status, error=str(error)),
    )


def _distinct_part(combination: Combination, job: Job, outcome: Outcome) -> DistinctPart:
    spec = combination.spec
    one_part_spec = spec if job.captured_graph else dataclasses.replace(spec, parts=job.network.KIND or job.part)
    return DistinctPart(
        models=[str(combination.spec.model)],
        part=job.part,
        precision=job.quantization or job.precision,
        ranges=[describe_profile(profile) for profile in job.profiles],
        target=job.target.gpu or ",".join(job.target.capabilities),
        disk_bytes=job.disk_bytes,
        outcome=outcome,
        combination=Combination(one_part_spec, combination.gpu_type) if outcome.status == "missing" else None,
        memory_bytes=job.memory_bytes,
        graph=job.graph_key.id,
        block_job=job if job.captured_graph and outcome.status == "missing" else None,
    )
