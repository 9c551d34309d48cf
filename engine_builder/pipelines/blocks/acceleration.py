"""``accelerate``, which puts a model's repeated blocks on plans, and the handle that it returns."""

import contextlib
import itertools
import threading
from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

import torch

from engine_builder.cache.store import Store
from engine_builder.core.diffusers_internals import loaded_from
from engine_builder.core.errors import InputError
from engine_builder.core.events import CancelFlag, Listener, Relay, Reporter
from engine_builder.core.files import Folder
from engine_builder.models.options.precision import split_precision
from engine_builder.models.options.sizes import SizeLike, parse_size
from engine_builder.models.options.values import check_choice
from engine_builder.models.spec import RUNTIMES, Spec
from engine_builder.pipelines.blocks.captures import Captures
from engine_builder.pipelines.blocks.finding import find_blocks, find_denoisers, find_vae_blocks, find_vaes
from engine_builder.pipelines.blocks.hooks import forward_chain, install_innermost, uninstall
from engine_builder.pipelines.blocks.host_block import HostBlock
from engine_builder.pipelines.blocks.kinds import Kind
from engine_builder.pipelines.blocks.layer import Layer, preparing
from engine_builder.pipelines.blocks.loading import OnMiss
from engine_builder.pipelines.blocks.plans import Choice, Plans
from engine_builder.pipelines.blocks.quantized_weight import (
    dequantize_block,
    find_obstacle_to_quantizing,
    quantizable_layers,
    quantize_block,
)
from engine_builder.pipelines.blocks.report import Report, make_report
from engine_builder.pipelines.blocks.usual_calls import try_each, usual_calls
from engine_builder.plans.target import unusable_quantizations
from engine_builder.runtime.runner import torch_type


def accelerate(
    host: Any,
    *,
    precision: str | None = None,
    runtime: str = "tensorrt",
    cache_dir: Folder = None,
    on_event: Listener | None = None,
    cancel: CancelFlag | None = None,
    build: bool = True,
    remote: Folder = None,
    trust: Sequence[str | PathLike[str]] = (),
    allow_unsigned: bool = False,
    backend: str = "auto",
    gpu: str | Sequence[str] = (),
    any_driver: bool = False,
    insist: bool = False,
    vae: bool = True,
) -> "Acceleration":
    """Run a diffusers pipeline's VAE and the repeated blocks of its denoisers, or one such module, on plans.

    Each plan is found, pulled or built during the first call that needs it, so ``on_event`` and ``cancel`` apply to the
    model's later calls. ``precision`` may be ``fp8`` or ``int8``, which rounds the blocks' weights in place. A block
    for which there is no right plan runs in torch, with a warning. So does one that is faster there, unless ``insist``
    is set. Without ``vae``, a pipeline's VAE stays in torch. docs/python.md is the guide.
    """
    check_choice(runtime, "runtime", RUNTIMES)
    denoisers = find_denoisers(host)
    spec = Spec(
        _model_name(host),
        precision=precision,
        remote=remote,
        trust=trust,
        allow_unsigned=allow_unsigned,
        backend=backend,
        gpu=gpu,
        any_driver=any_driver,
    )
    store = Store(cache_dir)
    relay = Relay(Reporter(on_event, cancel))
    on_miss: OnMiss = "build" if build else "torch"
    plans = Plans(spec, store, runtime, on_miss, relay.report, insist)
    return Acceleration(denoisers, find_vaes(host) if vae or not denoisers else {}, spec, plans, relay, host)


def _model_name(host: Any) -> str:
    """Return the name under which ``trt-build ls`` lists the plans, and ``pin`` and ``rm`` find them."""
    return str(loaded_from(host) or type(host).__name__)


class Acceleration:
    """A model whose blocks run on plans. It stays that way until ``remove``, whether or not this handle is kept."""

    def __init__(
        self,
        denoisers: dict[str, torch.nn.Module],
        vaes: dict[str, torch.nn.Module],
        spec: Spec,
        plans: Plans,
        relay: Relay,
        host: Any = None,
    ) -> None:
        report = relay.report
        blocks = {name: find_blocks(denoiser) for name, denoiser in denoisers.items()}
        vae_blocks = {name: find_vae_blocks(vae) for name, vae in vaes.items()}
        _check_blocks(spec, denoisers, [block for found in (blocks or vae_blocks).values() for block in found])
        # Pipelines often share a VAE, which then stays with the first of them.
        blocks |= {name: [block for block in found if not _is_on_plans(block)] for name, found in vae_blocks.items()}
        all_blocks = list(dict.fromkeys(block for found in blocks.values() for block in found))
        self._vae_names = vaes.keys() if denoisers else ()
        self._plans = plans
        self._relay = relay
        self._host = host
        report("note", message=f"Target: {self._plans.target}")
        self._quantization = split_precision(spec.precision).quantization
        self._unusable = unusable_quantizations(spec)
        self._kinds: dict[tuple[str, type], Kind] = {}
        self._layers: dict[torch.nn.Module, Layer] = {}
        lock = threading.RLock()
        captures = {cls: Captures(cls.__name__, plans.stored_captures, report) for cls in map(type, all_blocks)}
        for name, found in blocks.items():
            for block in found:
                if block not in self._layers:  # Two denoisers may be one module.
                    new_kind = Kind(name, captures[type(block)], self._plans, lock, report)
                    self._add_layer(block, self._kinds.setdefault((name, type(block)), new_kind))

    def _add_layer(self, block: torch.nn.Module, kind: Kind) -> None:
        layer = Layer(HostBlock(block, self._unusable), kind)
        self._layers[block] = layer
        kind.layer_count += 1
        if not install_innermost(block, layer):
            kind.tell(kind.outcome_of(layer, Choice(reason="its forward method has been replaced")))
        elif self._quantization and kind.denoiser not in self._vae_names:
            quantize_block(block, self._quantization)

    def prepare(
        self,
        sizes: SizeLike | Sequence[SizeLike] = (),
        *,
        batch: int = 1,
        on_event: Listener | None = None,
        cancel: CancelFlag | None = None,
        **arguments: Any,
    ) -> Report:
        """Capture, build and load the plans for these sizes, with and without guidance, and return the report.

        The pipeline is called a few times, for two steps in which its blocks compute nothing. ``arguments``, such as
        ``num_frames``, go to each call. A bare module is called once, with ``arguments`` alone. ``on_event`` and
        ``cancel`` take the place of the handle's own until this returns.
        """
        if not self._layers:
            raise InputError("This handle has been removed. Call accelerate again.")
        calls = _calls_to_prepare(self._host, sizes, batch, arguments)
        has_own_reporter = on_event is not None or cancel is not None
        report = self._relay.report
        begun = itertools.count()

        def run(call: dict[str, Any]) -> None:
            report("progress", stage="prepare", fraction=next(begun) / len(calls))
            self._host(**call)

        with self._relay.to(Reporter(on_event, cancel)) if has_own_reporter else contextlib.nullcontext():
            report("started", stage="prepare")
            with torch.no_grad(), preparing(self._plans):
                errors = try_each(calls, run)
            if errors:
                raise errors[0]
            report("finished", stage="prepare")
        return self.report()

    def report(self) -> Report:
        """Return each kind of block, with its layers, where it runs and why, its error and its two times."""
        kinds = [kind for kind in self._kinds.values() if kind.outcomes or kind.denoiser not in self._vae_names]
        return make_report(kinds, self._plans)

    def remove(self) -> None:
        """Give the blocks back to torch, and free their plans. Weights that were in 8 bits keep their rounding."""
        for block, layer in self._layers.items():
            layer.is_active = False
            uninstall(block, layer)
            if self._quantization:
                dequantize_block(block)
        self._layers.clear()
        self._plans.loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _calls_to_prepare(host: Any, sizes: Any, batch: int, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    if isinstance(host, torch.nn.Module):
        if sizes or batch != 1 or not arguments:
            raise InputError("A module has no image size. Give prepare the keyword arguments of one call of it.")
        return [arguments]
    is_one_size = isinstance(sizes, int | str) or (type(sizes) is tuple and list(map(type, sizes)) == [int, int])
    if type(batch) is not int or batch < 1:
        raise InputError(f"batch must be a whole number from 1 up, and not {batch!r}.")
    parsed = [parse_size(size, "sizes") for size in ([sizes] if is_one_size else sizes)]
    return [call | arguments for call in usual_calls(host, parsed, batch)]


def _is_on_plans(block: torch.nn.Module) -> bool:
    return any(isinstance(function, Layer) for function in forward_chain(block))


def _check_blocks(spec: Spec, denoisers: dict[str, torch.nn.Module], blocks: list[torch.nn.Module]) -> None:
    """Check all that could go wrong before any block is changed."""
    if not blocks:
        raise InputError(
            f"{spec.model} has no repeated blocks to accelerate. It needs a denoiser in torch, with a list of layers."
        )
    if any(map(_is_on_plans, blocks)):
        raise InputError(
            f"{spec.model} is already accelerated, perhaps through another pipeline that shares its denoiser. "
            "To change its settings, call remove() on the first handle."
        )
    requested = split_precision(spec.precision)
    if requested.quantization:
        if not denoisers:
            raise InputError(
                f"A VAE runs in the type of its weights, and not in {spec.precision}. Leave precision out."
            )
        for denoiser in denoisers.values():
            if hook := find_obstacle_to_quantizing(denoiser):
                raise InputError(
                    f"precision={spec.precision!r} changes the weights, and a {hook} has taken them as they are. "
                    "Call accelerate first, and set up the offloading after it. Layerwise casting is then not needed."
                )
        if not any(map(quantizable_layers, blocks)):
            raise InputError(
                f"precision={spec.precision!r} needs plain linear layers whose sides are multiples of 16, "
                f"and the blocks of {spec.model} have none. Leave it out."
            )
    elif requested.float_type:
        dtype = torch_type(requested.float_type)
        if not any(weight.dtype == dtype and weight.ndim >= 2 for weight in blocks[0].parameters()):
            raise InputError(
                f"A block's plan has the types of the model's own weights, which are not {spec.precision}. "
                f"Load the model in {dtype}, or leave out precision."
            )
