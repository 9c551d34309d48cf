"""Reduce a matrix's combinations to distinct parts, and find out which of those are missing."""

import dataclasses
from collections.abc import Callable, Sequence

from engine_builder.builder.matrix.combinations import Combination
from engine_builder.builder.matrix.distinct import Actions, DistinctPart, Outcome, process_job
from engine_builder.builder.resolution import ResolvedSpec, resolve
from engine_builder.cache.jobs import Job
from engine_builder.cache.remote.sharing import Puller, Pusher
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, Error, InputError
from engine_builder.core.events import Event, Reporter
from engine_builder.models.networks.shapes import describe_profile
from engine_builder.models.opener import ModelOpener
from engine_builder.plans.target import Target, choose_target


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
    on_resolved: Callable[[ResolvedSpec], None] | None = None,
) -> list[DistinctPart]:
    """Resolve every combination, and return its distinct parts with what is known of each. Nothing is built.

    A part that is already in the cache is pushed here, if the actions ask for that. ``on_resolved`` is called with
    each combination that could be resolved.
    """
    parts: dict[object, DistinctPart] = {}
    opener = ModelOpener(store.memo)
    first_spec = combinations[0].spec  # All combinations have the same remote.
    checks_remote = first_spec.remote and not actions.pull and not actions.force
    puller = Puller(first_spec, store, report) if checks_remote else None
    download = not actions.dry_run and (actions.build or bool(first_spec.remote))
    for combination in combinations:
        spec = combination.spec
        model = str(spec.model)
        try:
            resolved = resolve(spec, opener, download, _model_reporter(model, report), target_of(combination))
        except (Error, OSError) as error:
            part = _unresolved_part(combination, error)
            parts.setdefault((part.label, str(error)), part)
            continue
        if on_resolved:
            on_resolved(resolved)
        for job in resolved.jobs.values():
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
    one_part_spec = dataclasses.replace(combination.spec, parts=job.network.KIND or job.part)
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
    )
