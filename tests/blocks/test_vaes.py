"""``accelerate`` puts any VAE on plans, and diffusers' own module is the reference."""

import copy
import math
import weakref

import pytest
import torch
from diffusers import AutoencoderKL

import engine_builder as eb
from engine_builder.cache.store import Store
from engine_builder.core.errors import InputError
from engine_builder.core.events import DISCARD
from engine_builder.pipelines.blocks.rehearsal import Rehearsal
from engine_builder.plans.target import choose_target
from engine_builder.runtime import onnx_runner
from engine_builder.runtime.block_runners import OnnxBlockRunner
from tests.benchmarks import any_vae
from tests.graphs.test_trained_vaes import photograph
from tests.support.blocks import Work, calls_on_plans
from tests.support.command import run
from tests.support.denoisers import noise, relative_error
from tests.support.downloads import trained_model
from tests.support.generating import stock, stock_image
from tests.support.other_pipelines import other_folder
from tests.support.stock import LEAST_PSNR, psnr
from tests.support.true_fp16 import rounding_session
from tests.support.vaes import VAES


def both_ways(vae, pixels):
    with torch.no_grad():
        latents = vae.encode(pixels).latent_dist.mean
        return latents, vae.decode(noise(*latents.shape).to(latents.dtype)).sample


def larger(shape, rows):
    return (rows, *shape[:-2], shape[-1], 2 * shape[-2])


@pytest.mark.slow
@pytest.mark.parametrize("name", VAES)
def test_it_matches_diffusers_and_other_sizes_tiles_and_slices_build_nothing(accelerate, name):
    ours, theirs, shape = VAES[name].make(), VAES[name].make(), VAES[name].pixels
    handle = accelerate(ours, on_event=(work := Work()))

    def check(*shape):
        for our, their in zip(both_ways(ours, noise(*shape)), both_ways(theirs, noise(*shape)), strict=True):
            assert relative_error(our, their) < 1e-4

    check(1, *shape)
    work.clear()
    for vae in (ours, theirs):
        vae.enable_slicing()
    check(*larger(shape, 2))
    for vae in (ours, theirs):
        if name == "FLUX.2":
            vae.enable_tiling()
            vae.tile_sample_min_size, vae.tile_latent_min_size = 32, 4
        else:
            side, stride = (96, 64) if name == "LTX-2" else (32, 16)
            sizes = {f"tile_sample_min_{each}": side for each in ("height", "width")}
            step = "tile_sample_min_overlap" if name == "MiniMax H3" else "tile_sample_stride"
            vae.enable_tiling(**sizes, **{f"{step}_{each}": stride for each in ("height", "width")})
    check(1, *shape)
    assert calls_on_plans(handle) > 6 and "compile" not in work


@pytest.fixture
def wan(accelerate):
    """Return a decoder in bf16 whose plans have been checked, the same one in torch, and latents."""
    theirs = VAES["Wan 2.1"].make().bfloat16()
    handle = accelerate(ours := copy.deepcopy(theirs))
    ours.decode(latents := noise(1, 8, 5, 6, 10).bfloat16())
    return ours, theirs, latents, handle


@pytest.mark.slow
def test_frame_caches_stay_channels_last_and_are_freed_on_the_way(wan, monkeypatch):
    ours, theirs, latents, _ = wan
    old, alive = [], []

    def note_caches(module, args, kwargs):
        caches = [each for each in kwargs["feat_cache"] if isinstance(each, torch.Tensor)]
        assert all(each.is_contiguous(memory_format=torch.channels_last_3d) for each in caches)
        old[:] = map(weakref.ref, caches)
        alive.clear()

    def run(self, *args, own=OnnxBlockRunner.run):
        alive.append(sum(each().numel() for each in old if each() is not None))
        return own(self, *args)

    ours.decoder.register_forward_pre_hook(note_caches, with_kwargs=True)
    monkeypatch.setattr(OnnxBlockRunner, "run", run)
    exact = copy.deepcopy(theirs).float().decode(latents.float()).sample
    errors = [relative_error(vae.decode(latents).sample.float(), exact) for vae in (ours, theirs)]
    assert errors[0] < 2 * errors[1]
    assert alive[-1] < 0.4 * alive[0]


@pytest.mark.slow
def test_a_failure_after_the_caches_are_gone_is_raised_and_the_next_decoding_is_right(wan, monkeypatch):
    ours, theirs, latents, _ = wan
    chunks = []
    ours.decoder.register_forward_pre_hook(lambda *_: chunks.append(None))

    def run(self, *args, own=OnnxBlockRunner.run):
        if len(chunks) == 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return own(self, *args)

    monkeypatch.setattr(OnnxBlockRunner, "run", run)
    with pytest.raises(torch.OutOfMemoryError):
        ours.decode(latents)
    with pytest.warns(UserWarning, match="more memory"):
        assert relative_error(ours.decode(latents).sample.float(), theirs.decode(latents).sample.float()) < 0.05


@pytest.mark.slow
def test_a_pipelines_vae_is_built_ahead_and_can_be_left_out(accelerate, shared):
    folder = other_folder(shared, "qwen-image")
    run(folder, "--opt=96x64", "--precision=fp32", "--gpu=sm89", "--cache-dir", shared / "cache-blocks")
    pipe, expected = stock(folder), stock_image(stock(folder))
    for vae, blocks in ((True, 2), (False, 1)):
        with accelerate(pipe, vae=vae, build=False) as handle:
            assert psnr(stock_image(pipe), expected) >= LEAST_PSNR
            assert calls_on_plans(handle) and len({row.block for row in handle.report().blocks}) == blocks


def test_a_full_size_decoders_ranges_take_wide_and_tall_images(tmp_path):
    vae, spec = any_vae.make("diffusers", "FLUX.2"), eb.Spec("FLUX.2", gpu="sm89")
    rehearsal = Rehearsal({}, {"vae": vae}, spec, choose_target(spec), Store(tmp_path), DISCARD)
    rehearsal.run(lambda: vae.decode(torch.zeros(1, 32, 128, 128, dtype=torch.bfloat16)))
    assert min(8 * side.max for job in rehearsal.jobs for side in job.profiles[0].values()) >= 1536


def test_a_vae_is_never_put_in_8_bits(accelerate):
    with pytest.raises(InputError, match="type of its weights"):
        accelerate(VAES["FLUX.2"].make(), precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("repository", ["stabilityai/sd-vae-ft-mse", "stabilityai/sdxl-vae"])
@torch.no_grad()
def test_a_trained_vae_has_at_most_twice_the_hosts_error_and_overflows_only_where_it_does(
    accelerate, monkeypatch, repository, dtype
):
    """Every intermediate is rounded as a GPU would round it. SDXL's values pass fp16's limit in torch too."""

    def conv2d(states, weight, bias, *settings):
        """torch's own kernel takes minutes on a CPU that lacks 16 bits."""
        if type(weight) is not torch.nn.Parameter:
            return torch.conv2d(states, weight, bias, *settings)
        return torch.conv2d(states.float(), weight.float(), bias.float(), *settings).to(states.dtype)

    monkeypatch.setattr(torch.nn.functional, "conv2d", conv2d)
    monkeypatch.setattr(onnx_runner, "make_onnx_session", lambda model: rounding_session(model, sums_in_fp16=False))
    vae, image = AutoencoderKL.from_pretrained(trained_model(repository)), photograph()
    latents = vae.encode(image).latent_dist.mean
    exact = latents, vae.decode(latents).sample

    def errors():
        results = vae.encode(image.to(dtype)).latent_dist.mean, vae.decode(latents.to(dtype)).sample
        return [relative_error(result.float(), each) for result, each in zip(results, exact, strict=True)]

    vae = torch.nn.Module.to(vae, dtype)
    theirs = errors()
    handle = accelerate(vae, on_event=lambda event: None)
    ours = errors()
    print(repository, dtype, ours, theirs)
    overflows = "sdxl" in repository and dtype == torch.float16
    assert any(map(math.isnan, theirs)) == overflows
    for our, their, row in zip(ours, theirs, handle.report().blocks, strict=True):
        assert row.runs_on == "torch" if math.isnan(their) else row.runs_on == "onnx" and our <= 2 * their
