"""The library against real TensorRT-RTX builds."""

import dataclasses
import shutil
import threading

import psutil
import pytest

import engine_builder as eb
from engine_builder.builder.pool import Resources
from engine_builder.core.events import Reporter
from engine_builder.models.networks.shapes import Range
from tests.support.command import files_under
from tests.support.models import edit_json, edit_weights


def stages(events):
    return {(event.part, event.stage) for event in events if event.kind == "started" and event.stage != "hash"}


@pytest.mark.parametrize("swappable", [False, True])
def test_plans_are_real_and_described(built, swappable):
    engines = built(swappable=swappable)
    assert list(engines) == ["text_encoder", "unet", "vae_decoder", "vae_encoder"]
    for engine in engines.values():
        plan = engine.path.read_bytes()
        assert plan[:4] == b"vtrt" and int.from_bytes(plan[16:24], "little") == len(plan) == engine.size
        assert engine.activation_bytes > 0 and engine.swappable == swappable
        sources = {name for weight in engine.weight_inputs for name in weight.sources}
        assert sorted(sources) == sorted(engine.network.weights()) * swappable


def test_a_second_fine_tune_needs_no_export_and_reuses_the_vae(store, model, make_model, capfd):
    parts, events = "text_encoder,vae_decoder", []
    first = eb.ensure(eb.Spec(model, parts=parts))
    second = eb.ensure(
        eb.Spec(make_model(seed=1), parts=parts), on_event=lambda event: events.append((event, threading.get_ident()))
    )
    assert {thread for _, thread in events} == {threading.get_ident()}
    assert stages(event for event, _ in events) == {("text_encoder", "compile"), ("text_encoder", "publish")}
    assert (second["vae_decoder"].status, second["vae_decoder"].path) == ("cached", first["vae_decoder"].path)
    assert second["text_encoder"].path != first["text_encoder"].path
    fractions = [event.fraction for event, _ in events if event.kind == "progress"]
    assert len(set(fractions)) > 3 and fractions == sorted(fractions)
    assert capfd.readouterr() == ("", "")


def test_a_moved_model_with_another_scheduler_is_a_hit(built, model_copy):
    edit_json(model_copy / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    assert {part: (e.key, "cached") for part, e in built().items()} == {
        part: (e.key, e.status) for part, e in built(model_copy).items()
    }


def test_width_and_height_are_not_swapped(store, model):
    wide, events = eb.Spec(model, max_size="832x512", parts="vae_decoder"), []
    engine = eb.ensure(wide, on_event=events.append)["vae_decoder"]
    assert ("vae_decoder", "export") not in stages(events)
    assert (engine.profiles[0]["width"].max, engine.profiles[0]["height"].max) == (832, 512)
    tall = dataclasses.replace(wide, max_size="512x832")
    assert eb.find(tall) is None
    assert [difference.field for difference in eb.explain(tall)["vae_decoder"].differences] == ["width", "height"]


def test_the_nearest_covering_plan_is_used(store, model):
    def spec(**options):
        return eb.Spec(model, parts="vae_encoder", **options)

    small, large = (eb.ensure(spec(opt_size=size, exact=True))["vae_encoder"].key for size in (384, 896))
    assert small != large
    assert eb.ensure(spec(min_size=320, opt_size=448, max_size=768, gpu="sm86"))["vae_encoder"].key == small
    assert eb.find(spec(opt_size=768))["vae_encoder"].key == large
    assert eb.find(spec(max_size=1032)) is eb.find(spec(gpu="sm75")) is eb.find(spec(static=True)) is None


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 1024, "batch": 16},
        {"min_size": 8, "max_size": 2048, "batch": 64, "tokens": 1232},
        {"static": True, "opt_size": "696x512"},
    ],
)
@pytest.mark.slow
def test_large_and_static_profiles_build(store, model, options):
    engines = eb.ensure(eb.Spec(model, parts="unet,vae_decoder", **options))
    assert engines["vae_decoder"].profiles[0]["batch"] == Range(1, 1, 1)
    assert engines["unet"].status == "built"


def test_ranges_with_no_fused_attention_build_with_a_warning(store, model):
    events = []
    eb.ensure(eb.Spec(model, parts="unet,vae_decoder", min_size=64, opt_size=64, max_size=128), on_event=events.append)
    assert [(event.part, "no fused attention" in event.message) for event in events if event.kind == "warning"] == [
        ("vae_decoder", True)
    ]


def test_a_deleted_plan_is_a_miss_for_that_part_alone(store, model):
    spec = eb.Spec(model, parts="vae_decoder,vae_encoder")
    eb.ensure(spec)["vae_decoder"].path.unlink()
    assert eb.find(spec) is None
    assert "plan file is missing" in eb.explain(spec)["vae_decoder"].reason
    assert {part: engine.status for part, engine in eb.ensure(spec).items()} == {
        "vae_decoder": "built",
        "vae_encoder": "cached",
    }


def test_a_checkpoint_that_changes_during_the_build_publishes_nothing(store, model_copy):
    before = files_under(store.entries)

    def meddle(event):
        if event.kind == "note" and event.part:
            edit_weights(model_copy, "vae", lambda weights: {key: value + 1 for key, value in weights.items()})

    with pytest.raises(eb.InputError, match="changed while it was in use"):
        eb.ensure(eb.Spec(model_copy, parts="vae_decoder"), on_event=meddle)
    assert files_under(store.entries) == before


def test_cancelling_stops_the_children_and_leaves_nothing(model, tmp_path):
    stop, before = threading.Event(), psutil.Process().children()
    with pytest.raises(eb.CancelledError):
        eb.ensure(eb.Spec(model), on_event=lambda event: event.stage == "export" and stop.set(), cancel=stop)
    assert psutil.Process().children() == before
    assert {name.split("/")[0] for name in files_under(tmp_path / "cache/v1")} <= {"locks", "memo"}


def test_a_failed_export_is_that_error_and_the_builder_never_starts(model, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise RuntimeError('the exporter broke')")
    monkeypatch.syspath_prepend(tmp_path)
    events = []
    with pytest.raises(eb.BuildError, match="unet: exporting failed: RuntimeError: the exporter broke"):
        eb.ensure(eb.Spec(model, parts="unet"), on_event=events.append)
    assert not any(event.stage == "compile" for event in events)


def test_a_full_disk_is_found_before_building(model, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    with pytest.raises(eb.UnsupportedSystemError, match="has 1 kB free"):
        eb.ensure(eb.Spec(model))


def test_stages_wait_for_memory_and_for_the_gpu():
    resources, impatient = Resources(10), Reporter(cancel=threading.Event())
    impatient.cancel.set()
    with resources.reserve(20, impatient):
        pass
    with resources.reserve(6, impatient, gpu=True), resources.reserve(3, impatient):
        for memory, gpu in [(2, False), (1, True)]:
            with pytest.raises(eb.CancelledError), resources.reserve(memory, impatient, gpu):
                pass
