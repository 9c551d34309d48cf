"""The engines that the library hands out, and how they are loaded."""

import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from engine_builder.cache.store import Store
from engine_builder.core.errors import DamagedEngineError, InputError, explaining_missing_packages
from engine_builder.core.events import Listener, Reporter
from engine_builder.models.addons.in_memory import with_weights_overlaid
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.identity import Model
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.values import check_choice, check_number
from engine_builder.models.spec import MAX_DEVICE, RUNTIMES, Spec, with_bare_file_names
from engine_builder.plans.plan import Engine

if TYPE_CHECKING:
    from engine_builder.pipelines.loaded import Loaded


class EngineSource:
    """Where some engines are kept, which is the cache or a bundle."""

    def __init__(
        self, engines: Mapping[str, Engine], spec: Spec, checkpoint: Checkpoint, store: Store, opener: ModelOpener
    ) -> None:
        self.engines = dict(engines)
        self.spec = spec
        self.checkpoint = checkpoint
        self.store = store
        self.opener = opener

    def open_with_weights(self, spec: Spec, report: Reporter) -> Checkpoint:
        """Open a model whose weights these engines are to run."""
        return self.with_prediction_type(
            self.opener.open(spec, with_weights=True, download=True, report=report), report
        )

    def with_prediction_type(self, checkpoint: Checkpoint, report: Reporter) -> Checkpoint:
        if checkpoint.doubts_prediction:
            from engine_builder.runtime.prediction_type import with_prediction_type

            checkpoint = with_prediction_type(checkpoint, self.store.memo, report)
            self.store.memo.save()
        return checkpoint

    def checkpoint_to_load(self, runtime: str, report: Reporter) -> Checkpoint:
        """Return the engines' own model, with the weights that this runtime needs to be given."""
        if self.spec.swappable:
            return self.open_with_weights(self.spec, report)
        return self.with_prediction_type(self.checkpoint, report)

    def made_from(self) -> Model:
        """Return all that went into the weights, with each file known by its name alone."""
        return with_bare_file_names(self.spec).identity

    def restore_missing_files(self, on_event: Listener | None) -> None:
        """Get back any plan that has been removed since it was looked up."""

    def portable_engines(self, on_event: Listener | None) -> "Engines | None":
        """Return engines for other machines, or None if these were not chosen for this machine's GPU alone."""
        return None

    def discard_damaged_files(self) -> str:
        """Remove what is damaged, where that helps, and return a sentence that tells the user what to do next."""
        raise NotImplementedError


class Engines(Mapping[str, Engine]):
    """Engines by part. Get them from ``ensure``, ``find`` or ``open_bundle``."""

    def __init__(self, source: EngineSource) -> None:
        self.source = source
        self.spec = source.spec

    def __getitem__(self, part: str) -> Engine:
        return self.source.engines[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self.source.engines)

    def __len__(self) -> int:
        return len(self.source.engines)

    def __repr__(self) -> str:
        return f"Engines({self.source.engines!r})"

    @explaining_missing_packages()
    def load(
        self,
        runtime: str = "tensorrt",
        device: int | None = None,
        *,
        on_event: Listener | None = None,
        eager: bool = False,
        weights: Any = None,
    ) -> "Loaded":
        """Check the files and that the plans fit this machine, then load them. ``device`` defaults to the spec's.

        With ``eager``, TensorRT-RTX compiles a new shape's kernels before its first call, and not beside later ones.
        ``weights`` are tensors in memory, by component, for swappable plans to take in place of the model's own.
        """
        from engine_builder.pipelines.loaded import Loaded
        from engine_builder.runtime.loader import Loader
        from engine_builder.runtime.runtimes import OnnxRuntime, Runtime, TensorRtRuntime

        source = self.source
        spec = self.spec
        report = Reporter(on_event)
        device = spec.device if device is None else device
        check_choice(runtime, "runtime", RUNTIMES)
        check_number(device, "device", 0, MAX_DEVICE)
        chosen_runtime: Runtime
        if runtime == "onnx":
            chosen_runtime = OnnxRuntime()
        else:
            chosen_runtime = TensorRtRuntime(self.values(), device, spec.any_driver, source.store, eager)

        source.restore_missing_files(on_event)
        if weights is None:
            checkpoint = source.checkpoint_to_load(runtime, report)
        elif spec.swappable:
            spec = with_weights_overlaid(spec, source.checkpoint.family, weights)
            checkpoint = source.open_with_weights(spec, report)
        else:
            raise InputError(
                "These plans have their weights baked in. To give them others, build with Spec(swappable=True)."
            )

        reopen = functools.partial(source.open_with_weights, report=report)
        try:
            return Loaded(Loader(self, spec, checkpoint, chosen_runtime, reopen, report))
        except DamagedEngineError as error:
            raise DamagedEngineError(f"{error} {source.discard_damaged_files()}") from error
