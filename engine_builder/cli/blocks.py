"""What the commands share for a model that gets block plans: ``--blocks``, or a transformer of no known family."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import click

from engine_builder import api
from engine_builder.cache.store import Store
from engine_builder.checkpoints.hub import Repository
from engine_builder.cli.output import silence_libraries
from engine_builder.core.errors import Error, InputError, UnsupportedModelError
from engine_builder.core.events import DISCARD, Listener, Reporter
from engine_builder.families.registry import FAMILIES
from engine_builder.model.any_transformer import fetch_pipeline_index, is_other_transformer, local_pipeline_index
from engine_builder.model.locate import locate
from engine_builder.plans.plan import Engine
from engine_builder.resolve.explanation import Explanations, explain_jobs
from engine_builder.resolve.memory_verdict import judge_for_spec
from engine_builder.spec import Spec

if TYPE_CHECKING:
    from engine_builder.blocks.rehearsal import Rehearsal

T = TypeVar("T")

blocks_option = click.option(
    "--blocks",
    is_flag=True,
    help="Use one plan for each kind of block of the denoiser, as accelerate() does. A transformer of any family "
    "other than FLUX and SD 3.5 always gets these.",
)


def with_whole_or_block_plans(spec: Spec, blocks: bool, whole: Callable[[], T], by_block: Callable[[], T]) -> T:
    """Return ``by_block()`` if the model gets block plans, and otherwise ``whole()``."""
    if blocks or (spec.model not in FAMILIES and is_other_transformer(local_pipeline_index(spec))):
        return by_block()
    try:
        return whole()
    except UnsupportedModelError:
        # The kind of a Hub model is not known until its index has been downloaded.
        if not _is_other_transformer_on_the_hub(spec):
            raise
    return by_block()


def _is_other_transformer_on_the_hub(spec: Spec) -> bool:
    if spec.model in FAMILIES or not isinstance(locate(spec.identity), Repository):
        return False
    with contextlib.suppress(Error):
        return is_other_transformer(fetch_pipeline_index(spec, DISCARD))
    return False


def rehearsal_of(spec: Spec, store: Store, report: Reporter) -> "Rehearsal":
    """Capture the model's blocks. torch and diffusers are imported only here."""
    silence_libraries()
    from engine_builder.blocks.ahead import rehearse

    return rehearse(spec, store, report)


def refuse_blocks_for_several(blocks: bool) -> None:
    if blocks:
        raise InputError("--blocks takes one model at a time, on this machine. Run the command once for each.")


def ensure_either_kind(
    spec: Spec, blocks: bool, cache_dir: str | None, build: bool, listener: Listener
) -> Mapping[str, Engine]:
    """Do what ``ensure`` does, for whichever kind of plan the model gets."""

    def by_block() -> Mapping[str, Engine]:
        store, report = Store(cache_dir), Reporter(listener)
        jobs = rehearsal_of(spec, store, report).jobs
        from engine_builder.blocks.jobs import ensure_blocks

        return ensure_blocks(store, spec, jobs, build, report)

    def whole() -> Mapping[str, Engine]:
        return api.ensure(spec, cache_dir, on_event=listener, build=build)

    return with_whole_or_block_plans(spec, blocks, whole, by_block)


def explain_either_kind(
    spec: Spec, blocks: bool, cache_dir: str | None, listener: Listener, vram_bytes: int | None = None
) -> Explanations:
    """Do what ``explain`` does, for whichever kind of plan the model gets."""

    def by_block() -> Explanations:
        store, report = Store(cache_dir), Reporter(listener)
        jobs = rehearsal_of(spec, store, report).jobs
        explanations = explain_jobs(store, jobs)
        if spec.remote:
            from engine_builder.resolve.remotes import Puller

            puller = Puller(spec, store, report)
            explanations = {job.part: puller.explain(job, explanations[job.part]) for job in jobs}
        from engine_builder.blocks.memory import estimate_from_configs

        estimate = estimate_from_configs(spec, store)
        return Explanations(explanations, estimate, judge_for_spec(estimate, spec, vram_bytes))

    def whole() -> Explanations:
        return api.explain(spec, cache_dir, vram=vram_bytes, on_event=listener)

    return with_whole_or_block_plans(spec, blocks, whole, by_block)
