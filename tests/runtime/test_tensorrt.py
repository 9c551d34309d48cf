"""The TensorRT runtime."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import engine_builder as eb
from engine_builder.diagnostics.numerics import compare_with_torch
from engine_builder.runtime.reference import example_inputs
from engine_builder.runtime.tensorrt_runner import MAX_BOUND_SHAPES
from tests.doubles import torch_cuda
from tests.doubles.machine import AMPERE
from tests.support.command import files_under
from tests.support.stock import LEAST_PSNR, agreement, stock_pipeline

on_the_double = pytest.mark.parametrize(
    "gpu", ["double-rtx", pytest.param("double-tensorrt", marks=pytest.mark.slow)], indirect=True
)


def inputs(loaded, rows=2, side=64, part="unet"):
    return example_inputs(
        loaded[part].engine.network,
        loaded[part].engine.precision,
        {"batch": rows, "width": side, "height": 64, "tokens": 77},
        loaded.device,
    )


def close(one, other):
    return (one.float() - other.float()).norm() < 5e-3 * other.float().norm()


@pytest.mark.parametrize("swappable", [False, True])
def test_every_part_matches_torch(gpu, swappable):
    with gpu.build(swappable=swappable, parts="unet" if swappable else ()).load() as loaded:
        results = list(compare_with_torch(loaded))
    assert results and all(result.ok for result in results), results


def test_an_attached_pipeline_matches_stock(gpu, model):
    with gpu.build().load() as loaded:
        stock, ours = stock_pipeline(model).to(loaded.device), stock_pipeline(model).to(loaded.device)
        loaded.attach(ours)
        assert agreement(ours, stock) >= LEAST_PSNR
        assert loaded.pipeline()("a barn", width=64, height=72, num_inference_steps=3).images[0].size == (64, 72)


def test_results_are_never_overwritten_and_survive_closing(gpu):
    with gpu.build(parts="unet").load() as loaded:
        given = inputs(loaded)
        results = [loaded["unet"](**given | {"timestep": step}) for step in (10, 500, torch.tensor(900), 10)]
    assert (
        torch.equal(results[0], results[3]) and not close(results[0], results[1]) and not close(results[1], results[2])
    )
    with pytest.raises(eb.Error, match="closed"):
        loaded["unet"](**given)


def test_memory_follows_the_shapes_in_use(gpu):
    with gpu.build(parts="unet").load() as loaded:
        assert loaded.activation_bytes == 0
        first = [loaded["unet"](**inputs(loaded, 1)) for _ in range(3)][-1]
        small = loaded.activation_bytes
        loaded["unet"](**inputs(loaded, 4, 128))
        large = loaded.activation_bytes
        assert 0 < small < large
        assert all(torch.equal(loaded["unet"](**inputs(loaded, 1)), first) for _ in range(3))
        for index in range(MAX_BOUND_SHAPES):
            loaded["unet"](**inputs(loaded, 1, 72 + 8 * index))
        assert loaded.activation_bytes < large


def test_a_second_image_runs_after_the_vae_has_moved_the_shared_block(gpu):
    with gpu.build().load() as loaded:
        first = [loaded["unet"](**inputs(loaded)) for _ in range(3)][-1]
        small = loaded.activation_bytes
        loaded["vae_encoder"](**inputs(loaded, side=128, part="vae_encoder"))
        if loaded.activation_bytes == small:
            pytest.skip("the VAE needs no more memory than the UNet on this GPU")
        assert all(torch.equal(loaded["unet"](**inputs(loaded)), first) for _ in range(3))


def test_too_many_rows_are_split(gpu):
    with gpu.build().load() as loaded:
        for part in ("unet", "vae_decoder"):
            given = inputs(loaded, 7, part=part)
            alone = [loaded[part](**{name: value[row : row + 1] for name, value in given.items()}) for row in range(7)]
            assert close(loaded[part](**given), torch.cat(alone))


def test_threads_on_their_own_streams_get_their_own_results(gpu):
    with gpu.build(parts="unet").load() as loaded:
        given = [inputs(loaded, 1 + index % 2, 64 + 8 * (index % 3)) | {"timestep": 100 * index} for index in range(6)]
        expected = [loaded["unet"](**tensors).cpu() for tensors in given]

        def work(index):
            with gpu.cuda.stream(gpu.cuda.Stream()), torch.inference_mode(index % 2 == 0):
                return all(close(loaded["unet"](**given[index]).cpu(), expected[index]) for _ in range(4))

        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(6)))


def test_a_swap_reaches_captured_graphs(gpu, model, make_model):
    with gpu.build(swappable=True, parts="unet").load() as loaded:
        before = [loaded["unet"](**inputs(loaded)) for _ in range(3)][-1]
        loaded.swap(make_model(seed=1))
        assert not close(loaded["unet"](**inputs(loaded)), before)
        assert all(result.ok for result in compare_with_torch(loaded))
        loaded.swap(model)
        assert torch.equal(loaded["unet"](**inputs(loaded)), before)


@on_the_double
def test_steps_use_a_cuda_graph_and_never_wait(gpu):
    with gpu.build(parts="unet").load() as loaded:
        loaded["unet"](**inputs(loaded))
        torch_cuda.counts.clear()
        for _ in range(5):
            loaded["unet"](**inputs(loaded))
        assert torch_cuda.counts == (
            {"WHOLE_GRAPH_CAPTURE": 5} if gpu.backend == "rtx" else {"capture": 1, "replay": 5, "DISABLED": 5}
        )


@pytest.mark.parametrize("gpu", ["double-tensorrt"], indirect=True)
def test_a_failed_capture_falls_back_to_plain_launches(gpu, machine):
    with gpu.build(parts="unet").load() as loaded:
        machine.set(fault="no capture")
        results = [loaded["unet"](**inputs(loaded)) for _ in range(3)]
    assert torch.equal(results[0], results[2]) and not torch_cuda.counts["replay"]


@on_the_double
def test_parts_share_one_block_and_closing_frees_everything(gpu):
    from tests.doubles.running import BYTES_PER_ELEMENT, live

    gc.collect()
    before = torch_cuda.allocated()
    with gpu.build().load() as loaded:
        for part in [*loaded] * 3:
            loaded[part](**inputs(loaded, 1, part=part))
        latent_bytes = loaded["vae_encoder"](**inputs(loaded, 1, part="vae_encoder")).nbytes
        assert loaded.activation_bytes == BYTES_PER_ELEMENT * 3 * 64 * 64 + latent_bytes
    assert torch_cuda.allocated() == before and not live


@pytest.mark.parametrize("gpu", ["double-rtx"], indirect=True)
def test_kernels_are_kept_for_this_gpu_and_driver(gpu, machine):
    engines = gpu.build(parts="unet")
    for driver in ("591.1", "591.1", "592.2"):
        machine.set(driver=driver)
        with engines.load() as loaded:
            loaded["unet"](**inputs(loaded))
    assert machine.calls("kernels") == [[1]]


def starts_on_fast_kernels(engines, part="unet", rows=2):
    with engines.load() as loaded:
        loaded[part](**inputs(loaded, rows, part=part))
        return loaded[part]._runner._loaded.cuda_engine._inner.ran_fast_kernels


@pytest.mark.parametrize("gpu", ["double-rtx"], indirect=True)
@pytest.mark.parametrize(("then", "driver"), [("run", "594.1"), ("release", "594.2")])
def test_kernels_that_compile_in_the_background_are_kept_without_closing(gpu, machine, then, driver):
    from tests.doubles.running import finish_compiling

    engines = gpu.build(swappable=True, parts="unet")
    machine.set(driver=driver)
    with engines.load() as loaded:
        for _ in range(3):
            loaded["unet"](**inputs(loaded))
        assert not loaded["unet"]._runner._loaded.cuda_engine._inner.ran_fast_kernels
        finish_compiling()
        if then == "run":
            loaded["unet"](**inputs(loaded))
        else:
            loaded.release()
        assert starts_on_fast_kernels(engines)


@on_the_double
def test_a_plan_for_another_system_is_refused_unread(gpu, machine):
    engines = gpu.build(parts="unet", **({"gpu": "sm89", "exact": True, "batch": 1} if gpu.backend == "rtx" else {}))
    seen = len(machine.calls("deserialize"))
    machine.set(gpus=[AMPERE])
    with pytest.raises(eb.UnsupportedSystemError, match=r"sm89, here NVIDIA GeForce RTX 3090 \(sm86\)"):
        engines.load()
    machine.set(driver=None)
    with pytest.raises(eb.UnsupportedSystemError, match="--runtime onnx"):
        engines.load()
    assert len(machine.calls("deserialize")) == seen


@on_the_double
def test_running_out_of_gpu_memory_is_not_damage(gpu, machine):
    engines = gpu.build(parts="unet")
    machine.set(fault="out of memory")
    with pytest.raises(eb.Error, match=r"failed to load the plan.*out of memory"):
        engines.load()
    assert engines["unet"].path.exists()


def test_a_new_plan_must_give_finite_output_to_be_published(machine, store, model):
    spec, before = eb.Spec(model, parts="vae_encoder", min_size=64, opt_size=64), files_under(store.entries)
    machine.set(fault="nan")
    with pytest.raises(eb.BuildError, match=r"(?s)vae_encoder.*NaN.*--precision"):
        eb.ensure(spec)
    assert files_under(store.entries) == before
    machine.set(fault="cpu torch")
    events = []
    eb.ensure(spec, on_event=events.append)
    assert ["not tried on the GPU" in event.message for event in events if event.kind == "warning"] == [True]


@pytest.mark.parametrize(
    ("fault", "message"), [("zeros", "one value everywhere"), ("unsteady", "other results each time")]
)
def test_a_new_plan_must_give_varied_and_repeatable_output(machine, store, model, fault, message):
    machine.set(fault=fault)
    with pytest.raises(eb.BuildError, match=message):
        eb.ensure(eb.Spec(model, parts="vae_encoder", min_size=64, opt_size=64))
    assert machine.calls("context") == [["EAGER"]]


@on_the_double
def test_an_error_that_is_only_logged_is_raised(gpu, machine):
    with gpu.build(parts="unet").load() as loaded:
        machine.set(fault="logged error")
        with pytest.raises(eb.Error, match=r"unet: TensorRT failed to run.*illegal memory access"):
            loaded["unet"](**inputs(loaded))
        machine.set(fault=None)
        assert loaded["unet"](**inputs(loaded)).isfinite().all()


def test_closing_the_first_runtime_leaves_tensorrt_its_logger(gpu):
    engines = gpu.build(parts="unet")
    for _ in range(2):
        with engines.load() as loaded:
            assert loaded["unet"](**inputs(loaded)).isfinite().all()
        del loaded
        gc.collect()


@pytest.mark.parametrize("gpu", ["double-rtx"], indirect=True)
def test_rtx_compiles_at_load_and_keeps_each_shapes_kernels_at_once(gpu, machine):
    engines = gpu.build(parts="unet")
    machine.set(driver="593.3")
    seen = len(machine.calls("context"))
    with engines.load(eager=True) as loaded:
        assert machine.calls("context")[seen:] == [["EAGER"]]
        first = loaded["unet"](**inputs(loaded))
        engines.load().close()
        assert machine.calls("kernels") == [[1]]
        for index in range(MAX_BOUND_SHAPES + 1):
            loaded["unet"](**inputs(loaded, side=72 + 8 * index))
        assert torch.equal(loaded["unet"](**inputs(loaded)), first)


def test_fp32_on_turing_is_refused_before_any_export(tmp_path):
    with pytest.raises(
        eb.UnsupportedSystemError, match=r"vae_decoder is built in fp32.*--backend tensorrt, or leave out --precision"
    ):
        eb.ensure(eb.Spec("sdxl", swappable=True, gpu="sm75", parts="vae_decoder", precision="fp32"))
    assert not (tmp_path / "cache").exists()
