"""Keep the kernels that TensorRT-RTX compiles at run time, so that the next process starts with them."""

from typing import Any

from engine_builder.cache.hints import HintFile
from engine_builder.cache.store import Key, Store
from engine_builder.plans.plan import Engine
from engine_builder.plans.target import Gpu

MAX_KERNEL_BYTES = 100_000_000
"""NVIDIA warns that a larger cache is slow to load and to store. The file then stays as it is."""


def kernel_file(store: Store, gpu: Gpu, engine: Engine) -> HintFile:
    """Return the file of an engine's kernels. It depends on the graph, so fine-tunes of one architecture share it."""
    identity = {"gpu": gpu.name, "driver": gpu.driver, "version": engine.target.version, "graph": engine.graph_sha256}
    return HintFile(store, Key("kernels", identity))


class KernelCache:
    """This ties one of TensorRT-RTX's runtime caches to its file."""

    def __init__(self, runtime_cache: Any, file: HintFile | None, logger: Any) -> None:
        self._runtime_cache = runtime_cache
        self._file = file
        stored = file.read() if file else b""
        if file and stored and not runtime_cache.deserialize(stored):
            # The stored cache is unusable. Discard the error, and empty the file.
            logger.take_errors()
            file.merge(lambda _: b"")
            stored = b""
        self._saved_bytes = len(stored)

    def save_if_due(self, run_count: int) -> None:
        """Save after a shape's first run, its second, its fourth and so on.

        TensorRT-RTX compiles a shape's fast kernels in the background, and does not say when they are ready. Many
        applications never close their engines, so saving cannot wait for that.
        """
        if run_count.bit_count() == 1:
            self.save()

    def save(self) -> None:
        """Store the kernels, if there are new ones.

        NVIDIA documents no way to merge two caches. Every runner starts from the stored one, so the larger is kept.
        """
        if self._file is None:
            return
        serialized = self._runtime_cache.serialize()
        if serialized is None or not self._saved_bytes < memoryview(serialized).nbytes <= MAX_KERNEL_BYTES:
            return
        kernels = bytes(serialized)
        self._file.merge(lambda stored: max(kernels, stored, key=len))
        self._saved_bytes = len(kernels)
