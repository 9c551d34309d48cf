import json

import pytest
from msgspec.structs import replace
from PIL import Image

import engine_builder as eb
from engine_builder.diagnostics.records import find_regressions, latency_statistics, read_records, write_records
from tests.support.command import run, run_json, run_process

QUICK = ("--steps", 2, "--iterations", 3, "--warmup", 1, "--runs", 2)


def test_percentiles_are_measured_times():
    assert latency_statistics([n / 1000 for n in range(100, 0, -1)]) == pytest.approx(
        {"mean": 50.5, "p50": 50, "p95": 95, "p99": 99}
    )


@pytest.mark.slow
def test_a_sweep_on_the_cpu_and_a_regression(built, model, shared, tmp_path):
    built(), built(swappable=True)
    options = [model, *QUICK, "--runtime", "onnx", "--gpu", "sm89", "--cache-dir", shared / "cache"]
    result = run_process(
        "bench", *options, "--sizes", "64,72x64", "--batches", "1,2", cwd=tmp_path, env={"TORCH_COMPILE_DISABLE": "1"}
    )
    assert "on CPU" in result.stdout and "say nothing of TensorRT" in result.stderr
    assert Image.open(tmp_path / "bench.png").width > 500
    records = read_records(tmp_path / "bench.json")
    values = {record.case: record.value for record in records}
    rates = [record for record in records if record.unit == "1/s"]
    assert {record.variant for record in rates} == {"baked", "swappable", "eager", "compile"} and len(
        rates
    ) == 4 * 4 * 2
    for rate in rates:
        count = rate.batch if rate.stage == "end_to_end" else 1
        assert rate.value * values[(*rate.case[:-1], "mean")] == pytest.approx(1000 * count)
    assert not find_regressions(records, [replace(record, value=record.value * 1.09) for record in records], 10)
    with pytest.raises(eb.InputError, match="no case in common"):
        find_regressions(records, [replace(record, batch=9) for record in records], 10)
    write_records([replace(record, value=1e-9) for record in records], tmp_path / "old.json")
    again = run(
        "bench", *options, "--sizes", 64, "--compare", "none", "--against", "old.json", "--json", cwd=tmp_path, status=1
    )
    assert any(line.startswith("baked unet 64 x1: p50") for line in json.loads(again.stdout)["regressions"])


def test_on_the_double_it_uses_cuda_events_and_reports_memory(machine, double_cache, model, tmp_path):
    options = ["--min", 64, "--opt", 64, "--max", 128, "--batch", 2, "--cache-dir", double_cache]
    records = run_json("bench", model, *QUICK, *options, "--compare", "eager", cwd=tmp_path)["records"]
    assert {name for (name,) in machine.calls("context")} == {"EAGER"}
    assert {record["hardware"] for record in records} == {"NVIDIA GeForce RTX 4090"}
    assert next(record["value"] for record in records if record["metric"] == "peak_gpu_memory") > 0
