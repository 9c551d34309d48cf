import getpass
import json
import platform

import pytest
from msgspec.structs import replace

import engine_builder as eb
from engine_builder.core.events import SILENT
from engine_builder.diagnostics import selftest
from engine_builder.diagnostics.random_models import write_random_model
from engine_builder.models.families.registry import FAMILIES
from engine_builder.runtime.feed import WeightFeed
from tests.support.command import run, run_process


@pytest.mark.slow
def test_on_the_cpu(tmp_path):
    done = run("selftest", "--runtime", "onnx", cwd=tmp_path)
    text = (tmp_path / "selftest.json").read_text()
    report = json.loads(text)
    names = {(check["variant"], check["name"]) for check in report["checks"] if check["ok"]}
    assert len(names) == len(report["checks"]) > 40 and report["warnings"] == []
    for name in ("two threads", "an image", "unet at batch 2, height 152, tokens 77, width 136"):
        assert {("baked", name), ("swappable", name)} <= names
    assert ("swappable", "a swap, and a swap back") in names and "tensorrt_rtx" in report["versions"]
    assert [(row["layers"], row["runs_on"]) for row in report["blocks"]] == [(2, "onnx"), (2, "onnx")]
    assert "the plans did not run" in done.stdout and "unet: export" not in done.stderr and "CUDA" not in text
    assert "/" not in text and [path.name for path in tmp_path.iterdir()] == ["selftest.json"]


def test_with_no_gpu_it_says_so(tmp_path):
    assert "--runtime onnx" in run_process("selftest", cwd=tmp_path, status=4, env={"CUDA_VISIBLE_DEVICES": ""}).stderr


@pytest.mark.slow
def test_a_swap_that_writes_nothing_is_caught_and_timings_are_recorded(tmp_path, monkeypatch):
    family = FAMILIES["sd15"]
    monkeypatch.setitem(FAMILIES, "sd15", replace(family, sides=replace(family.sides, min=64, opt=64, max=64)))
    small = replace(family.published("small"), networks=family.miniature)
    first, second = (write_random_model(small, tmp_path / str(seed), seed) for seed in (0, 1))
    specs = [eb.Spec(first, parts="unet", ranges=["64:64:96"], gpu="sm89", swappable=each) for each in (False, True)]
    for spec in specs:
        eb.ensure(spec, tmp_path / "cache")
    records = selftest._time_full_size(SILENT, specs[0], "onnx", tmp_path)
    timed = {record.variant for record in records if (record.stage, record.metric) == ("end_to_end", "p50")}
    assert timed == {"baked", "swappable", "eager"}
    load = WeightFeed.load
    monkeypatch.setattr(WeightFeed, "load", lambda feed, weights: 0 if feed._loaded_sources else load(feed, weights))
    results = selftest._run_trials(SILENT, specs[1], "swappable", "onnx", second, tmp_path)
    assert [check.name for check in results if not check.ok] == ["a swap, and a swap back"]


@pytest.mark.parametrize(
    "text", ["in /home/someone/my models/a.plan", r"in C:\Users\Some One\a.dll", r"in \\server\share\a", "in ~/x/y"]
)
def test_a_report_holds_no_path_or_name(text):
    assert selftest.anonymize(f"height/8 failed {text}\nfor {getpass.getuser()} on {platform.node()}") == (
        "height/8 failed in <path>\nfor <name> on <name>"
    )
