"""Store benchmark results as flat records, and compare the records of two runs."""

import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from engine_builder.core.errors import InputError
from engine_builder.core.files import read_at_most
from engine_builder.core.writing import write_atomically

ENGINE_VARIANTS = ("baked", "swappable")
BLOCKS_VARIANT = "blocks"
TORCH_VARIANTS = ("eager", "compile")
MAX_FILE_BYTES = 50_000_000


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """One measured figure, with everything that is needed to compare it with another."""

    metric: str
    unit: str
    value: float
    variant: str
    """One of ``baked``, ``swappable``, ``blocks``, ``eager`` and ``compile``."""
    stage: str
    """The name of a part, ``end_to_end``, or ``load``."""
    size: str = ""
    frames: int = 0
    batch: int = 0
    steps: int = 0
    samples: int = 1
    model: str
    runtime: str
    hardware: str
    versions: dict[str, str]

    @property
    def case(self) -> tuple[object, ...]:
        """The fields that must be equal for two records to measure the same thing."""
        return self.variant, self.stage, self.size, self.frames, self.batch, self.steps, self.metric


def latency_statistics(seconds: Sequence[float]) -> dict[str, float]:
    """Return the mean and three percentiles of these times, in milliseconds.

    Percentiles are by nearest rank, so each is a time that was measured.
    """
    ordered = sorted(seconds)
    milliseconds = {"mean": 1000 * statistics.fmean(ordered)}
    for percentile in (50, 95, 99):
        rank = math.ceil(percentile / 100 * len(ordered))
        milliseconds[f"p{percentile}"] = 1000 * ordered[rank - 1]
    return milliseconds


class _RecordsFile(msgspec.Struct):
    records: list[Record]


def write_records(records: list[Record], path: Path) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(_RecordsFile(records))))


def read_records(path: Path) -> list[Record]:
    try:
        content = json.loads(read_at_most(path, MAX_FILE_BYTES, "file of records"))
        return msgspec.convert(content, _RecordsFile).records
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"Cannot read {path} as the output of trt-build bench: {error}") from error


def find_regressions(old: Sequence[Record], new: Sequence[Record], tolerance: float) -> list[str]:
    """Describe each median latency and peak memory of the engines that rose by more than ``tolerance`` percent."""
    old_by_case = {
        record.case: record
        for record in old
        if record.variant not in TORCH_VARIANTS and record.metric in ("p50", "peak_gpu_memory")
    }
    comparable = [record for record in new if record.case in old_by_case]
    if not comparable:
        raise InputError("The two runs have no case in common. Use the same sizes, batches and steps.")
    lines = []
    for record in comparable:
        old_value = old_by_case[record.case].value
        if record.value > old_value * (1 + tolerance / 100):
            case = f"{record.variant} {record.stage} {record.size} x{record.batch}"
            lines.append(f"{case}: {record.metric} {old_value:.4g} -> {record.value:.4g} {record.unit}")
    return lines
