"""Build and run small random models, and make a report that holds none of the user's paths or names."""

import functools
import getpass
import importlib.metadata
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from engine_builder import api
from engine_builder.core.child import run_child
from engine_builder.core.errors import CancelledError, Error
from engine_builder.core.events import Event, Reporter
from engine_builder.diagnostics.random_models import write_random_model
from engine_builder.diagnostics.records import ENGINE_VARIANTS, Record
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.spec import Spec
from engine_builder.plans.target import BACKEND_MODULES, Gpu, detect_gpus, installed_builder

_PACKAGES = ("trt-build", "torch", "diffusers", "transformers", "onnx", "onnxruntime", "numpy")
_PATH = re.compile(r"(?:[A-Za-z]:[\\/]|\\\\|~?/(?=\S+/))[^\n'\"]*")
"""This matches a path up to the end of its line or a closing quote, since a path may hold spaces."""


class Check(msgspec.Struct, frozen=True):
    """The result of one check on one variant of the plans."""

    variant: str
    name: str
    ok: bool
    detail: str = ""


class Report(msgspec.Struct, kw_only=True):
    """What ``trt-build selftest`` writes, for the user to attach to a bug report."""

    runtime: str
    system: str
    gpus: list[Gpu]
    versions: dict[str, str]
    checks: list[Check] = []
    warnings: list[str] = []
    records: list[Record] = []
    """The timings of ``--full``, as ``trt-build bench`` writes them."""
    blocks: list[dict[str, Any]] = []
    """The error and the times of each kind of block, as ``accelerate`` reports them."""


def self_test(work: Path, runtime: str, options: dict[str, Any], full: bool, report: Reporter) -> Report:
    """Check baked, swappable and block plans of small models. With ``full``, also time one of the published size.

    Everything is written under the folder ``work``. Engines run in child processes, so a crash is only a failed check.
    """
    result = _describe_machine(runtime)

    def record_and_forward(event: Event) -> None:
        if event.kind == "warning":
            result.warnings.append(anonymize(f"{event.part} {event.message}".strip()))
        report.send(event)

    child_report = Reporter(record_and_forward, report.cancel)
    family = next(family for family in FAMILIES.values() if family.miniature)
    miniature = msgspec.structs.replace(family.published("small"), networks=dict(family.miniature))
    model = write_random_model(miniature, work / "small-0", seed=0)
    other_model = write_random_model(miniature, work / "small-1", seed=1)

    def build_and_try(spec: Spec, variant: str) -> str:
        engines = api.ensure(spec, work / "cache", on_event=record_and_forward)
        result.checks += run_child(variant, None, child_report, _run_trials, spec, variant, runtime, other_model, work)
        targets = [engine.target for engine in engines.values()]
        return str(targets[0])  # All parts have the same target.

    def try_blocks() -> str:
        detail, result.blocks = run_child("blocks", None, child_report, _try_blocks, runtime, options, work)
        return detail

    def build_and_time_full_size() -> str:
        full_model = write_random_model(family.published(family.alias), work / family.alias, seed=0)
        specs = [Spec(full_model, swappable=swappable, **options) for swappable in (False, True)]
        for spec in specs:
            api.ensure(spec, work / "cache", on_event=record_and_forward)
        result.records = run_child("Timing", None, child_report, _time_full_size, specs[0], runtime, work)
        return family.title

    for variant in ENGINE_VARIANTS:
        ranges = ["64:96:128", "128:160:192"]
        tokens = 2 * Spec(model).tokens
        spec = Spec(model, ranges=ranges, batch=2, tokens=tokens, swappable=variant == "swappable", **options)
        check = _run_check(variant, "built, loaded and closed", functools.partial(build_and_try, spec, variant))
        result.checks.append(check)
    result.checks.append(_run_check("blocks", "a transformer, at three sizes and with a changed weight", try_blocks))
    if full:
        result.checks.append(_run_check("full size", "timed", build_and_time_full_size))
    return result


def _describe_machine(runtime: str) -> Report:
    """Start a report with this machine's system, GPUs and package versions."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    for backend, module in BACKEND_MODULES.items():
        if builder := installed_builder(backend):
            versions[module] = builder.version
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    return Report(runtime=runtime, system=system, gpus=list(detect_gpus().devices), versions=versions)


def _run_check(variant: str, name: str, action: Callable[[], str]) -> Check:
    """Run an action that returns the detail of a passed check. Any error but a cancellation makes a failed check."""
    try:
        return Check(variant, name, ok=True, detail=action())
    except CancelledError:
        raise
    except Exception as error:
        message = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        message_without_log, _, _ = message.partition("\nLog: ")
        return Check(variant, name, ok=False, detail=anonymize(message_without_log)[:2000])


def _run_trials(report: Reporter, spec: Spec, variant: str, runtime: str, other_model: Path, work: Path) -> list[Check]:
    """Load the spec's engines, and run every trial on them. This runs in a child process."""
    from engine_builder.diagnostics.selftest_checks import trials

    def judge(trial: Callable[[], float]) -> str:
        error_ratio = trial()
        if not error_ratio <= 1:  # Written this way, a NaN fails too.
            raise Error(f"The error is {error_ratio:.3g} times its limit.")
        return f"error at {error_ratio:.0%} of its limit" if error_ratio else ""

    report("started", variant, "run")
    engines = api.ensure(spec, work / "cache", build=False)
    checks = []
    with engines.load(runtime, on_event=report.send, eager=True) as loaded:
        for name, trial in trials(loaded, other_model):
            checks.append(_run_check(variant, name, functools.partial(judge, trial)))
    report("finished", variant, "run")
    return checks


def _try_blocks(
    report: Reporter, runtime: str, options: dict[str, Any], work: Path
) -> tuple[str, list[dict[str, Any]]]:
    """This runs in a child process, which is the only one to import diffusers."""
    from engine_builder.diagnostics.selftest_blocks import try_blocks

    return try_blocks(report, runtime, Spec("blocks", **options), work / "cache")


def _time_full_size(report: Reporter, spec: Spec, runtime: str, work: Path) -> list[Record]:
    """Benchmark baked and swappable plans beside PyTorch. This runs in a child process."""
    from engine_builder.api import EngineCache
    from engine_builder.diagnostics.measure import Repeats
    from engine_builder.diagnostics.suite import run_suite
    from engine_builder.generation.context import Context
    from engine_builder.generation.open import example_request, open_model

    model = open_model(vars(spec), Context(EngineCache(work / "cache"), runtime, report, False, stays_loaded=True))
    if runtime == "onnx":
        repeats, steps, baselines = Repeats(warmup=0, iterations=1, runs=1), 2, ["eager"]
    else:
        repeats, steps, baselines = Repeats(warmup=10, iterations=50, runs=5), 20, ["eager", "compile"]
    case = example_request(model, model.default_size, 1, steps)
    return list(run_suite(model, [case], ["swappable", *baselines], repeats))


def anonymize(text: str) -> str:
    """Return the text with placeholders for every path, the user's name and the machine's name."""
    text = _PATH.sub("<path>", text)
    for name in (platform.node(), _user_name()):
        if name:
            text = re.sub(rf"(?i)\b{re.escape(name)}\b", "<name>", text)
    return text


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return ""
