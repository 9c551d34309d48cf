"""Find, build or push one distinct part of a matrix. This is all that a thread or a Ray task runs.

Many combinations share a plan, as fine-tunes share their VAE. Each such plan is one distinct part.
"""

import contextlib

import msgspec

from engine_builder.builder.ensure import pull_or_build
from engine_builder.builder.resolution import resolve
from engine_builder.cache.jobs import Job
from engine_builder.cache.lookup import lookup, lookup_any
from engine_builder.cache.remote.sharing import Puller, Pusher
from engine_builder.cache.scratch import claim, scratch_folder
from engine_builder.cache.store import Store
from engine_builder.core.errors import CacheMissError, Error
from engine_builder.core.events import Event, Reporter
from engine_builder.matrix.combinations import Combination
from engine_builder.models.opener import ModelOpener
from engine_builder.models.spec import Spec
from engine_builder.plans.target import choose_target


class Actions(msgspec.Struct, frozen=True, kw_only=True):
    """What a command does with each part of a matrix.

    With ``push``, a part is done when it is in the remote. With ``pull``, it is done when it is in the cache.
    With neither, it may be in either place.
    """

    build: bool = True
    dry_run: bool = False
    push: bool = False
    pull: bool = False
    force: bool = False
    sign_key: str | None = None


class Outcome(msgspec.Struct, frozen=True):
    """What became of one distinct part."""

    status: str
    """One of ``built``, ``cached``, ``pulled``, ``missing`` and ``failed``."""
    key: str | None = None
    error: str | None = None


class DistinctPart(msgspec.Struct, kw_only=True):
    """One plan of a matrix, with the models that share it.

    A model that cannot be opened is reported as one of these whose ``part`` is empty.
    """

    models: list[str]
    part: str = ""
    precision: str = ""
    ranges: list[str] = []
    target: str = ""
    disk_bytes: int = 0
    outcome: Outcome
    combination: Combination | None = None
    """How to build the part, if it is missing.

    It holds no weights, so that thousands fit in memory and any machine can build one.
    """
    memory_bytes: int = 0
    graph: str = ""
    """The id of its graph's key. Parts that have the same graph need only one export."""
    block_job: Job | None = None
    """The job of a missing block plan, which holds its graph."""

    @property
    def label(self) -> str:
        """The name of the part in messages."""
        words = (self.models[0], self.part, self.precision, self.target)
        return " ".join(word for word in words if word)


def process_job(
    job: Job, spec: Spec, store: Store, puller: Puller | None, actions: Actions, report: Reporter, ensure: bool
) -> Outcome:
    """Look for the job's plan in the cache and the remote, and push it if the actions ask for that.

    A plan that is in neither place is pulled or built with ``ensure``, and is otherwise reported as missing.
    """
    if job.awaits_download:
        return Outcome("missing")
    engine = lookup(store, job)
    accepts_earlier = engine is None and not actions.build  # They serve wherever nothing may be built.
    engine = lookup_any(store, job) if accepts_earlier else engine
    acceptable_jobs = [job, *job.earlier_revisions] if accepts_earlier else [job]
    if puller and (actions.push or not engine):
        for acceptable_job in acceptable_jobs:
            if manifest := puller.find(acceptable_job):
                return Outcome("cached", manifest.key.id)
    if not engine and not ensure:
        return Outcome("missing", job.key.id)
    with contextlib.ExitStack() as stack:
        if not engine:
            # Claim the plan, since another part's build may collect garbage before this one is pushed.
            scratch = stack.enter_context(scratch_folder(store.scratch))
            claim(scratch, job.key.id)
            engine = pull_or_build(store, spec, [job], [], actions.build, report)[job.part]
        if not actions.dry_run:
            store.record_use(engine.key, str(spec.model))
            try:
                if actions.push:
                    Pusher(spec, actions.sign_key, actions.force).push_plans(store, [job], report)
            except (Error, OSError) as error:
                report.check()  # A cancellation ends the whole run, and is not a failure of this part.
                return Outcome("failed", engine.key, str(error))
    return Outcome(engine.status, engine.key)


def ensure_part(part: DistinctPart, store: Store, actions: Actions, report: Reporter) -> Outcome:
    """Pull or build a missing part on this machine. A failure is returned as an outcome, and is not raised.

    The target is this machine's own, so the key may differ from the one that the survey worked out.
    """

    def forward_with_label(event: Event) -> None:
        if event.part and event.kind in ("note", "warning"):
            report(event.kind, part.label, message=event.message)

    assert part.combination
    spec = part.combination.spec
    part_report = Reporter(forward_with_label, report.cancel)
    try:
        if part.block_job:
            job = msgspec.structs.replace(part.block_job, target=choose_target(spec))
        else:
            job = resolve(spec, ModelOpener(store.memo), download=True, report=part_report).jobs[part.part]
        puller = Puller(spec, store, part_report) if actions.push and not actions.force else None
        return process_job(job, spec, store, puller, actions, part_report, ensure=True)
    except (Error, OSError) as error:
        report.check()
        if isinstance(error, CacheMissError):
            return Outcome("missing")
        return Outcome("failed", error=str(error))
