"""Define ``trt-build doctor``, which reports what this machine has and how to fix each problem."""

import contextlib
import os
import platform
import shutil
from collections.abc import Iterator
from typing import Literal

import click
import msgspec

from engine_builder.cache.store import Store
from engine_builder.cache.sweep import disk_size
from engine_builder.cli.options import common_options
from engine_builder.cli.output import print_json
from engine_builder.core.child import run_child
from engine_builder.core.errors import Error, UnsupportedSystemError
from engine_builder.core.events import SILENT, Reporter
from engine_builder.core.units import format_bytes
from engine_builder.models.checkpoints.download import RequiredFiles
from engine_builder.models.checkpoints.hub import Repository
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.spec import RTX_GPUS
from engine_builder.plans import target as machine
from engine_builder.plans.bindings import import_builder

_MIN_FREE_BYTES = 3_000_000_000
"""This is enough disk for one baked SD 1.5, with a margin."""
_TORCH_INDEXES = {12: "https://download.pytorch.org/whl/cu126", 13: "https://download.pytorch.org/whl/cu130"}
"""This gives PyTorch's own package index for each major version of CUDA."""


class Finding(msgspec.Struct, frozen=True):
    """One line of the report. Only a ``problem`` makes the command fail."""

    subject: str
    state: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


@click.command()
@common_options
def doctor(cache_dir: str | None, as_json: bool) -> int:
    """Check the GPU, driver, builders, torch, cache and free disk. It says how to fix each problem."""
    gpus = machine.detect_gpus()
    findings = list(_check_gpus(gpus))
    findings += [_check_builder(backend, gpus) for backend in machine.BACKEND_MODULES]
    if gpus.devices:
        findings.append(_check_torch(gpus.devices[0]))
    findings += _check_cache(Store(cache_dir))
    findings.append(_check_tokenizers())
    healthy = all(finding.state != "problem" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": findings, "gpus": gpus.devices})
    else:
        for finding in findings:
            click.echo(f"{finding.state:8}{finding.subject:14}{finding.detail}")
            if finding.fix:
                click.echo(f"{'':22}-> {finding.fix}")
    return 0 if healthy else UnsupportedSystemError.exit_status


def _check_gpus(gpus: machine.DetectedGpus) -> Iterator[Finding]:
    if not gpus.devices:
        detail = f"none: {gpus.problem}. rtx plans can be built, but not run."
        yield Finding("GPU", "note", detail, "Check with nvidia-smi. In Docker: docker run --gpus all")
        return
    for index, gpu in enumerate(gpus.devices):
        yield _check_gpu(f"GPU {index}", gpu)
    first_gpu = gpus.devices[0]
    yield Finding("driver", "ok", f"{first_gpu.driver}, for CUDA up to {first_gpu.cuda}")


def _check_gpu(subject: str, gpu: machine.Gpu) -> Finding:
    if int(gpu.capability.removeprefix("sm")) < 75:
        fix = "Hide it: set CUDA_VISIBLE_DEVICES to a newer GPU."
        return Finding(subject, "problem", machine.unsupported_gpu_message(gpu), fix)
    detail = f"{gpu.name}, {gpu.capability}, {gpu.multiprocessors} SMs, {format_bytes(gpu.memory)}"
    if gpu.capability not in RTX_GPUS and not machine.installed_builder("tensorrt"):
        fix = machine.install_command("tensorrt")
        return Finding(subject, "problem", f"{detail}: TensorRT-RTX does not serve it", fix)
    return Finding(subject, "ok", detail)


def _check_builder(backend: str, gpus: machine.DetectedGpus) -> Finding:
    """Check that a backend's package is installed, is a supported version, imports, and suits the driver."""
    module = machine.BACKEND_MODULES[backend]
    builder = machine.installed_builder(backend)
    gpu = gpus.devices[0] if gpus.devices else None
    driver_cuda = gpu.cuda if gpu and gpu.cuda in machine.MIN_DRIVER else None
    install = machine.install_command(backend, cuda=driver_cuda)
    # A package that the default backend passes over is in nobody's way.
    state: Literal["note", "problem"] = "problem" if backend == _default_backend(gpu) else "note"
    if builder is None:
        return Finding(module, state, "not installed", install)
    if not builder.supported:
        return Finding(module, state, f"{builder.version} is not supported", install)
    if gpu and (obstacle := machine.find_obstacle(builder, gpu)):
        return Finding(module, state, obstacle.reason, obstacle.fix)
    if failure := _import_failure(builder):
        return Finding(module, "problem", failure, machine.install_command(backend, reinstall=True, cuda=builder.cuda))
    return Finding(module, "ok", builder.version)


def _default_backend(gpu: machine.Gpu | None) -> str:
    return "tensorrt" if gpu and machine.auto_takes_tensorrt(gpu) else "rtx"


def _import_failure(builder: machine.Builder) -> str | None:
    """Import the builder in a child process, which may crash. Return why that failed, or None if it worked."""
    target = machine.Target(backend=builder.backend, version=builder.version, capabilities=())
    try:
        run_child("Importing it", None, SILENT, _try_import, target)
    except Error as error:
        return error.problem
    return None


def _try_import(report: Reporter, target: machine.Target) -> None:
    import_builder(target)


def _check_torch(gpu: machine.Gpu) -> Finding:
    """Check that torch can use the GPU, as plans run on its memory and streams. PyPI's torch for Windows cannot."""
    try:
        return Finding("torch", "ok", run_child("Importing torch", None, SILENT, _try_torch))
    except Error as error:
        index = _TORCH_INDEXES[13 if gpu.cuda >= 13 else 12]
        detail = error.problem
        if platform.system() == "Windows":
            detail += " On Windows, the torch from PyPI has no CUDA."
        return Finding("torch", "problem", detail, f"pip uninstall torch, then pip install torch --index-url {index}")


def _try_torch(report: Reporter) -> str:
    """Return torch's version, or raise if it cannot use the first GPU. This runs in a child process."""
    import torch

    from engine_builder.runtime.device import Device

    Device(0)
    return str(torch.__version__)


def _check_tokenizers() -> Finding:
    """List the families whose tokenizers have been downloaded. A single file has none, so it needs its family's."""
    aliases = []
    for alias, family in FAMILIES.items():
        with contextlib.suppress(Error):
            if Repository(family.repository, "main").snapshot(RequiredFiles(tokenizers=True)):
                aliases.append(alias)
    if aliases:
        return Finding("tokenizers", "ok", f"on this machine for {', '.join(aliases)}")
    detail = "none on this machine. Generating from a single file will fetch one from the Hub"
    return Finding("tokenizers", "note", detail, "With no network, give --tokenizer DIR")


def _check_cache(store: Store) -> Iterator[Finding]:
    """Check that the cache can be written, that it has a limit, and that its disk has room."""
    existing_folder = store.existing_ancestor()
    if existing_folder.is_dir() and os.access(existing_folder, os.W_OK):
        yield Finding("cache", "ok", str(store.folder))
    else:
        # A read-only cache that exists can still serve hits.
        state: Literal["note", "problem"] = "note" if existing_folder == store.root else "problem"
        detail = f"{store.folder} is not writable, so nothing can be built"
        yield Finding("cache", state, detail, "trt-build MODEL --cache-dir DIR")

    limit = store.standing_limit()
    cache_size = format_bytes(disk_size(store.blobs))
    if limit is None:
        yield Finding("cache limit", "note", f"none; it holds {cache_size}", "trt-build gc --set-limit 50GB")
    else:
        yield Finding("cache limit", "ok", f"{format_bytes(limit)}; it holds {cache_size}")

    free_bytes = shutil.disk_usage(existing_folder).free
    if free_bytes >= _MIN_FREE_BYTES:
        yield Finding("disk", "ok", f"{format_bytes(free_bytes)} free")
    else:
        detail = f"{format_bytes(free_bytes)} free, and a baked SD 1.5 takes 2.2 GB"
        yield Finding("disk", "problem", detail, "trt-build MODEL --swappable")
