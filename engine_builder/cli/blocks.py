"""What the commands share for a model that gets block plans: ``--blocks``, or a transformer of no known family."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

from engine_builder import api
from engine_builder.api import Explanations
from engine_builder.cache.store import Store
from engine_builder.core.errors import InputError
from engine_builder.core.events import Listener, Reporter
from engine_builder.models.any_transformer import stock_pipeline_index
from engine_builder.models.spec import Spec
from engine_builder.plans.plan import Engine

if TYPE_CHECKING:
    from engine_builder.pipelines.blocks.rehearsal import Rehearsal


blocks_option = click.option(
    "--blocks",
    is_flag=True,
    help="Use one plan for each kind of block of the denoiser, as accelerate() does. A transformer of any family "
    "other than FLUX and SD 3.5 always gets these.",
)


def gets_block_plans(spec: Spec, blocks: bool, report: Reporter) -> bool:
    return blocks or stock_pipeline_index(spec, report) is not None


def rehearsal_of(spec: Spec, store: Store, report: Reporter) -> "Rehearsal":
    """Capture the model's blocks. torch and diffusers are imported only here."""
    from engine_builder.pipelines.blocks.ahead import rehearse

    return rehearse(spec, store, report)


def refuse_blocks_for_several(blocks: bool) -> None:
    if blocks:
        raise InputError("--blocks takes one model at a time, on this machine. Run the command once for each.")


def ensure_either_kind(
    spec: Spec, blocks: bool, cache_dir: str | None, build: bool, listener: Listener
) -> Mapping[str, Engine]:
    """Do what ``ensure`` does, for whichever kind of plan the model gets."""
    store, report = Store(cache_dir), Reporter(listener)
    if not gets_block_plans(spec, blocks, report):
        return api.ensure(spec, cache_dir, on_event=listener, build=build)
    jobs = rehearsal_of(spec, store, report).jobs
    from engine_builder.pipelines.blocks.jobs import ensure_blocks

    return ensure_blocks(store, spec, jobs, build, report)


def explain_either_kind(
    spec: Spec, blocks: bool, cache_dir: str | None, listener: Listener, vram_bytes: int | None = None
) -> Explanations:
    """Do what ``explain`` does, for whichever kind of plan the model gets."""
    store, report = Store(cache_dir), Reporter(listener)
    if not gets_block_plans(spec, blocks, report):
        return api.explain(spec, cache_dir, vram=vram_bytes, on_event=listener)
    jobs = rehearsal_of(spec, store, report).jobs
    from engine_builder.pipelines.blocks.memory import estimate_from_configs

    return api.explain_with_remote(spec, store, jobs, estimate_from_configs(spec, store), vram_bytes, report)
