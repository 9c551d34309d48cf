"""Keep captures in the cache, each under a key made from all that its trace has read."""

import contextlib
import sys
import time
from typing import Any

from engine_builder.cache.remote.sharing import Puller
from engine_builder.cache.store import DamageError, Key, Manifest, Store
from engine_builder.core.events import Reporter
from engine_builder.core.version import code_versions
from engine_builder.graphs.capture.capture import BlockCall, Capture, baked_into_graph
from engine_builder.graphs.capture.encoding import decode_capture, decode_reads, encode_capture, encode_reads
from engine_builder.graphs.capture.fingerprint import UnportableError, class_name, fingerprint, module_of
from engine_builder.graphs.capture.reading import Reading, Reads
from engine_builder.models.spec import Spec

_UNREADABLE = (DamageError, UnportableError, OSError, LookupError, TypeError, ValueError, RuntimeError)
"""An entry that cannot be read is a miss, and the block is traced again."""


class StoredCaptures:
    """The captures that a cache and its remote hold for one model."""

    def __init__(self, spec: Spec, store: Store, report: Reporter) -> None:
        self._model = str(spec.model)
        self._store = store
        self._puller = Puller(spec, store, report) if spec.remote else None
        self._pulled_groups: set[str] = set()
        self.keys: dict[Capture, Key] = {}
        """The key of each capture that has been found or saved."""

    def find(self, call: BlockCall, known: list[Capture]) -> list[Capture]:
        """Return the further captures of such calls that stand for this layer, oldest first."""
        group = _group_key(call).group
        seen = {self.keys[capture].id for capture in known if capture in self.keys}
        entries = [(layer, manifest) for layer in self._store.layers for manifest in layer.manifests(group)]
        found = []
        for layer, manifest in sorted(entries, key=lambda entry: str(entry[1].details.get("order"))):
            if manifest.key.id not in seen and (capture := self._load(layer, manifest, call)):
                seen.add(manifest.key.id)
                self._note_use(capture, manifest.key)
                found.append(capture)
        return found

    def pull(self, name: str, call: BlockCall) -> bool:
        """Pull the remote's captures of this kind of block, and say whether that has now been tried."""
        key = _group_key(call)
        if self._puller is None or key.group in self._pulled_groups:
            return False
        self._pulled_groups.add(key.group)
        self._puller.pull_group(key, name)
        return True

    def _load(self, layer: Store, manifest: Manifest, call: BlockCall) -> Capture | None:
        lender, variant = call.tracing.lender, manifest.key.variant
        with contextlib.suppress(*_UNREADABLE):
            if not lender and variant["call"] != _call_digest(call):
                return None
            reads = decode_reads(layer.read_blob(manifest, "reads"), call)
            reading = Reading(call.state, reads)
            if reading.obstacle or _reading_digest(reads, reading.values) != variant["read"]:
                return None
            if lender:  # This may start the call again, with options that it has so far been without.
                lender.recall(manifest.details["learned"])
            if variant["call"] == _call_digest(call):
                return decode_capture(layer.read_blob(manifest, "capture"), call, reads, reading)
        return None

    def save(self, name: str, call: BlockCall, capture: Capture) -> None:
        """A capture that cannot be stored, or a cache that is read-only, only costs the next process a trace."""
        lender = call.tracing.lender
        with contextlib.suppress(UnportableError, OverflowError, OSError):
            files = {"capture": encode_capture(capture, call), "reads": encode_reads(capture.reads)}
            variant = {
                "read": _reading_digest(capture.reads, capture.values_read),
                "call": _call_digest(call),
                "steps": fingerprint(files["capture"]),
            }
            key = Key("capture", _group_key(call).identity, variant)
            details = {"part": name, "order": time.time_ns(), "learned": lender and lender.learned()}
            self._store.publish_data(key, files, details)
            self._note_use(capture, key)

    def _note_use(self, capture: Capture, key: Key) -> None:
        self.keys[capture] = key
        self._store.record_use(key.id, self._model)


def _group_key(call: BlockCall) -> Key:
    """Return a key with all that is known before anything is read from the cache."""
    identity = {
        "block": class_name(type(call.state.modules[""])),
        "layers": fingerprint((call.state.skeleton, call.weights)),
        "versions": code_versions("torch", "numpy", "einops") | {"host": call.tracing.version},
    }
    return Key("capture", identity)


def _call_digest(call: BlockCall) -> str:
    return fingerprint((baked_into_graph(call), call.parameter_names))


def _reading_digest(reads: Reads, values: list[tuple[Any, Any]]) -> str:
    """An upgrade of any package whose code has run is a miss, even if that code is the same."""
    packages = sorted({str(module_of(namespace)).partition(".")[0] for namespace in reads.globals.values()})
    versions = [str(getattr(sys.modules.get(name), "__dict__", {}).get("__version__")) for name in packages]
    return fingerprint((values, [version.partition("+")[0] for version in versions]))
