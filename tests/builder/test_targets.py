"""Choosing a builder, and the ``tensorrt`` path, on a pretend machine."""

import dataclasses

import pytest

import engine_builder as eb
from engine_builder.cli import doctor
from engine_builder.models.networks.shapes import shape_at
from engine_builder.plans.bindings import import_builder
from engine_builder.plans.target import PORTABLE_GPUS, choose_target, detect_gpus
from engine_builder.runtime.reference import example_inputs
from tests.doubles.machine import ADA, AMPERE, HOPPER, TURING
from tests.support.command import files_under, run, run_json, run_process


@pytest.fixture
def spec(model):
    return eb.Spec(model, parts="vae_encoder", min_size=64, opt_size=64)


def test_auto_takes_tensorrt_only_with_the_package_and_a_gpu(machine, spec):
    assert choose_target(spec).backend == "rtx"
    machine.set(gpus=[TURING])
    assert choose_target(spec).capabilities == ("sm75",)
    machine.set(gpus=[HOPPER])
    with pytest.raises(eb.UnsupportedSystemError, match=r'H100.*pip install "tensorrt'):
        choose_target(spec)
    machine.install_tensorrt("10.14.1.48.post1")
    assert str(choose_target(spec)) == "TensorRT 10.14.1.48 for NVIDIA H100, driver 580.65.06"
    machine.set(driver=None)
    assert choose_target(spec).backend == "rtx"
    with pytest.raises(eb.UnsupportedSystemError, match="no GPU"):
        choose_target(dataclasses.replace(spec, backend="tensorrt"))


def test_an_old_tensorrt_is_passed_over_unless_it_is_needed(machine, spec):
    machine.install_tensorrt("10.13.3.9")
    assert choose_target(spec).backend == "rtx"
    assert doctor._check_builder("tensorrt", detect_gpus()).state == "note"
    with pytest.raises(eb.UnsupportedSystemError, match=r"10\.13\.3\.9 is not supported"):
        eb.find(dataclasses.replace(spec, backend="tensorrt"))
    machine.set(gpus=[HOPPER])
    with pytest.raises(eb.UnsupportedSystemError, match=r"10\.13\.3\.9 is not supported"):
        eb.find(spec)
    assert doctor._check_builder("tensorrt", detect_gpus()).state == "problem"


def test_a_tensorrt_that_is_too_new_for_the_driver_is_passed_over(machine, spec):
    machine.install_tensorrt()
    machine.set(driver="550.54", cuda=12040)
    assert choose_target(spec).backend == "rtx"


def test_the_key_follows_the_device_and_not_its_index(machine, store, spec):
    machine.install_tensorrt()
    machine.set(gpus=[ADA, AMPERE])
    key = eb.ensure(dataclasses.replace(spec, device=1))["vae_encoder"].key
    assert machine.calls("current")[0] == [AMPERE["name"]]
    assert eb.find(spec) is None
    machine.set(gpus=[AMPERE, ADA])
    assert eb.find(spec)["vae_encoder"].key == key
    with pytest.raises(eb.UnsupportedSystemError, match="no device 2"):
        eb.find(dataclasses.replace(spec, device=2))


@pytest.mark.slow
def test_an_upgrade_is_an_explained_miss_that_reuses_the_graph(machine, store, spec):
    machine.install_tensorrt("11.4.0.106")
    eb.ensure(spec)
    machine.set(driver="590.1")
    assert eb.explain(spec)["vae_encoder"].reason == "driver 580.65.06 -> 590.1"
    assert eb.find(dataclasses.replace(spec, any_driver=True))
    machine.set(driver="580.65.06")
    machine.install_tensorrt("11.4.1.2")
    events = []
    assert eb.ensure(spec, on_event=events.append)["vae_encoder"].status == "built"
    assert "building: TensorRT 11.4.0.106 -> 11.4.1.2" in [event.message for event in events]
    assert "export" not in [event.stage for event in events]


@pytest.mark.slow
def test_timings_carry_from_build_to_build(machine, store, spec):
    machine.install_tensorrt()
    eb.ensure(spec)
    eb.ensure(dataclasses.replace(spec, optimization_level=5, swappable=True))
    assert machine.calls("timings") == [[0], [1]]
    assert machine.calls("build") == [[3], [5]]


def test_another_imported_version_is_an_error_naming_both(machine, store, spec):
    machine.install_tensorrt("11.4.0.106", imports_as="10.16.1.11")
    with pytest.raises(eb.UnsupportedSystemError, match=r"11\.4\.0\.106, but 10\.16\.1\.11 was imported"):
        eb.ensure(spec)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no plan", "Could not find any implementation"), ("SIGSEGV", "crashed"), ("SIGKILL", "lack of memory")],
)
def test_a_failed_build_publishes_nothing_and_keeps_its_log(machine, store, spec, fault, message):
    before = files_under(store.blobs)
    machine.set(fault=fault)
    with pytest.raises(eb.BuildError, match=message) as failure:
        eb.ensure(spec)
    (log,) = store.logs.iterdir()
    assert str(log) in str(failure.value) and (message if fault == "no plan" else "last words") in log.read_text()
    assert files_under(store.blobs) == before and not files_under(store.scratch)
    machine.set(fault=None)
    assert eb.ensure(spec)["vae_encoder"].status == "built"
    assert not files_under(store.logs)


def test_half_installed_tensorrt(machine, model):
    machine.set(fault="import")
    assert "--swappable" in run_process("--help").stdout
    assert 'pip install --force-reinstall "tensorrt-rtx' in run("doctor", status=4).stdout
    assert "libnvinfer.so.11: cannot open shared object file). Run: pip install" in run_process(model, status=4).stderr


def test_doctor_mends_an_old_driver_and_an_unserved_gpu(machine):
    machine.set(gpus=[HOPPER], driver="550.54", cuda=12040)
    report = run("doctor", status=4).stdout
    assert all(
        text in report
        for text in ("NVIDIA H100, sm90, 132 SMs", 'pip install "tensorrt>', "needs driver 580", "tensorrt_rtx_cu12")
    )


def test_doctor_mends_a_windows_machine(machine, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    machine.set(gpus=[ADA | {"tcc": 1}], fault="cpu torch")
    report = run("doctor", status=4).stdout
    assert "does not support TCC mode" in report and "nvidia-smi -dm 0" in report
    assert "PyPI has no CUDA" in report and "--index-url https://download.pytorch.org/whl/cu130" in report
    monkeypatch.setattr("engine_builder.plans.target.installed_builder", lambda backend: None)
    missing = doctor._check_builder("rtx", detect_gpus())
    assert missing.state == "problem"
    assert missing.fix == 'pip install "tensorrt-rtx-cu13-libs>=1.7,<2" "tensorrt-rtx-cu13-bindings>=1.7,<2"'


def test_the_two_wheels_are_enough(machine, spec):
    machine.set(fault="wheels only")
    assert import_builder(choose_target(spec)).__name__ == "tensorrt_rtx_bindings"


def test_int8_on_turing_is_refused_only_for_rtx(machine, spec):
    machine.set(gpus=[TURING])
    for options in ({}, {"backend": "rtx"}, {"gpu": "sm75,sm86"}):
        with pytest.raises(eb.UnsupportedSystemError, match="no INT8 on Turing"):
            choose_target(dataclasses.replace(spec, precision="int8", **options))
    machine.install_tensorrt()
    assert choose_target(dataclasses.replace(spec, precision="int8")).backend == "tensorrt"


def test_a_plan_is_for_this_gpu_unless_it_is_to_travel(machine, spec, tmp_path):
    machine.set(gpus=[AMPERE, ADA])
    target = choose_target(dataclasses.replace(spec, device=1))
    assert (target.gpu, target.capabilities) == (ADA["name"], ("sm89",))
    for options in ({"backend": "rtx"}, {"remote": tmp_path}, {"gpu": PORTABLE_GPUS}):
        target = choose_target(dataclasses.replace(spec, **options))
        assert (target.gpu, target.capabilities) == (None, PORTABLE_GPUS)


def test_a_plan_for_this_gpu_serves_no_other(machine, store, spec):
    machine.set(gpus=[AMPERE, ADA])
    engines = eb.ensure(dataclasses.replace(spec, device=1))
    engine = engines["vae_encoder"]
    with engines.load() as loaded:
        axes = shape_at(engine.profiles[0], "opt")
        loaded["vae_encoder"](**example_inputs(engine.network, engine.precision, axes, loaded.device))
        plan = loaded["vae_encoder"]._runner._loaded.cuda_engine._inner
        assert plan.record["gpu"] == ADA["name"]
        assert plan.ran_fast_kernels, "the trial's kernels were not kept"
    machine.set(gpus=[ADA], driver="590.1")
    assert eb.find(spec)["vae_encoder"].key == engine.key
    assert eb.find(dataclasses.replace(spec, gpu="sm89")) is None
    for other in (ADA | {"name": "NVIDIA L4"}, ADA | {"sms": 114}):
        machine.set(gpus=[other])
        assert eb.explain(spec)["vae_encoder"].differences[0].field in ("gpu", "multiprocessors")
        with pytest.raises(eb.UnsupportedSystemError, match="built for another system"):
            engines.load(device=0)


def test_a_portable_plan_serves_this_gpu_with_no_build(machine, store, model):
    spec = eb.Spec(model, min_size=64, opt_size=64, max_size=128, batch=2, parts="vae_encoder")
    portable = eb.ensure(dataclasses.replace(spec, backend="rtx"))
    assert eb.ensure(spec, build=False)["vae_encoder"].key == portable["vae_encoder"].key
    miss = eb.explain(dataclasses.replace(spec, max_size=2048))["vae_encoder"]
    assert {difference.field for difference in miss.differences} == {"width", "height"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the plan was not tried on the GPU")
def test_bundles_and_remotes_get_portable_plans(machine, store, spec, tmp_path):
    machine.set(fault="cpu torch")  # This skips the trials.
    engines = eb.ensure(spec)
    words = (spec.model, "--parts=vae_encoder", "--min=64", "--opt=64")
    run("bundle", *words, "--out", tmp_path / "refused", "--no-build", status=3)
    eb.push(dataclasses.replace(spec, remote=tmp_path / "remote", allow_unsigned=True))
    rows = run_json("ls", "--remote", tmp_path / "remote")["entries"]
    assert [row["target"].split()[-1] for row in rows] == [",".join(PORTABLE_GPUS)]
    bundle = eb.open_bundle(eb.write_bundle(engines, tmp_path / "bundle", weights=False))
    assert bundle["vae_encoder"].key == rows[0]["key"] != engines["vae_encoder"].key
    assert eb.find(spec)["vae_encoder"].key == engines["vae_encoder"].key


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"driver": "550.54", "cuda": 12040}, 'pip install "tensorrt-rtx-cu12>='),
        ({"gpus": [ADA | {"tcc": 1}]}, "TCC mode"),
    ],
)
def test_a_gpu_that_the_builder_cannot_use_is_refused_before_the_build(machine, store, spec, state, message):
    machine.set(**state)
    with pytest.raises(eb.UnsupportedSystemError, match=message):
        eb.ensure(spec)
    assert message in run("generate", spec.model, "--prompt=a barn", "--backend=rtx", status=4).stderr
    assert not machine.calls("build")


def test_int8_products_are_warned_of_before_they_are_built(machine, store, model):
    def stop_at_a_warning(event):
        if event.kind == "warning":
            raise InterruptedError(event.message)

    with pytest.raises(InterruptedError, match="only weight-only INT8"):
        eb.ensure(eb.Spec(model, parts="unet", precision="int8"), on_event=stop_at_a_warning)
