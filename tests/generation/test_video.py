"""``generate`` writes what a video pipeline makes as an MP4, and every estimate counts the frames."""

import json
import shutil

import diffusers
import numpy as np
import pytest
from PIL import Image

from engine_builder.diagnostics.records import read_records
from engine_builder.generation.clips import Clip, mp4_bytes
from engine_builder.generation.signature import _signature_of, signature_for_task
from tests.support.clips import read_mp4, stock_clip
from tests.support.command import run
from tests.support.generating import ON_CPU, PROMPT, SMALL, opened, request, stock
from tests.support.models import edit_json
from tests.support.other_pipelines import other_folder
from tests.support.stages import stages_here
from tests.support.stock import LEAST_PSNR, picture, psnr


@pytest.fixture
def command(shared, tmp_path):
    def command(name, kind, *options, status=0):
        with stages_here():
            words = [name, other_folder(shared, kind), "--cache-dir", shared / "cache", *options]
            return run(*words, status=status, cwd=tmp_path)

    return command


@pytest.fixture
def generate(command, tmp_path):
    def generate(kind, *options):
        result = command("generate", kind, "--prompt", PROMPT, "--seed=5", "--lossless", *SMALL, *ON_CPU, *options)
        return read_mp4((tmp_path / "out/clip-5.mp4").read_bytes()), result.stderr

    return generate


def test_wan_makes_the_clip_that_diffusers_makes(shared, generate):
    ours, messages = generate("wan", "--frames=10")
    assert psnr(ours.frames, stock_clip(stock(other_folder(shared, "wan"))).frames[0]) >= LEAST_PSNR
    assert (ours.fps, ours.sound, ours.settings["frames"]) == (16, None, 9)
    assert "made 9 frames in place of 10" in messages and "runs in torch" not in messages
    assert "WanTransformerBlock" in ours.settings["engines"]


@pytest.mark.slow
def test_wan_starts_from_an_image(shared, generate, tmp_path):
    picture().save(tmp_path / "start.png")
    ours, _ = generate("wan-i2v", "--image=start.png", "--seconds=1", "--fps=8")
    assert (
        psnr(ours.frames, stock_clip(stock(other_folder(shared, "wan-i2v")), image=picture()).frames[0]) >= LEAST_PSNR
    )
    assert ours.fps == 8


@pytest.mark.slow
@pytest.mark.parametrize("has_image", [False, True])
def test_ltx2_makes_its_clip_with_sound(shared, generate, tmp_path, has_image):
    picture().save(tmp_path / "start.png")
    ours, _ = generate("ltx-2", "--frames=9", "--fps=12.5", *["--image=start.png"] * has_image)
    pipe = stock(
        other_folder(shared, "ltx-2"), diffusers.LTX2ImageToVideoPipeline if has_image else diffusers.LTX2Pipeline
    )
    theirs = stock_clip(pipe, frame_rate=12.5, **{"image": picture()} if has_image else {})
    assert psnr(ours.frames, theirs.frames[0]) >= LEAST_PSNR
    assert (ours.fps, ours.sample_rate) == (12.5, 24000)
    sound = theirs.audio[0].numpy()
    assert np.abs(ours.sound[:, : sound.shape[1]] - sound).mean() < 0.1 * np.abs(sound).mean()


def test_the_default_encoding_keeps_the_colours_and_the_sound():
    times = np.arange(2400)
    sound = np.stack([np.sin(times**2 / 40000), np.sin(times / 9)]).astype(np.float32) / 2
    ramp = np.linspace(0, 255, 256)
    pixels = np.stack(np.broadcast_arrays(ramp, ramp[:, None], 255 - ramp), -1).astype(np.uint8)
    ours = read_mp4(mp4_bytes(Clip([Image.fromarray(pixels)] * 3, 30000 / 1001, sound, 24000), "{}", lossless=False))
    assert psnr(ours.frames, np.stack([pixels] * 3) / 255) >= LEAST_PSNR
    assert ours.fps == pytest.approx(29.97, abs=0.001)
    assert np.abs(ours.sound[:, :2400] - sound).mean() < 0.01


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("wan", ["--frames=5000"], "--frames must be a whole number from 1 to 1024"),
        ("wan", ["--seconds=100"], "1024 frames at most"),
        ("wan", ["--fps=nan"], "--fps must be from"),
        ("wan", ["--out=a.png"], "makes .mp4 files"),
        ("wan", ["--upscale=2"], "--upscale does not apply"),
        ("wan", ["--image=start.png", "--frames=5", *SMALL], "does not start from an --image"),
        ("wan-i2v", [], "Give one with --image"),
    ],
)
def test_a_bad_request_for_a_clip_is_refused(command, tmp_path, kind, options, message):
    picture().save(tmp_path / "start.png")
    assert message in command("generate", kind, "--prompt=a", *ON_CPU, *options, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_family_of_still_images_refuses_frames():
    assert "--frames does not apply" in run("sd15", "--frames=9", "--dry-run", status=2).stderr


def test_a_clip_takes_the_shape_of_its_image(shared):
    model = opened(other_folder(shared, "wan-i2v"))
    assert request(model, prompts=["a"], image=Image.new("RGB", (600, 1040))).size == (480, 832)


def test_a_pipeline_that_states_no_size_chooses_its_own(shared, monkeypatch):
    model = opened(other_folder(shared, "wan-i2v"))
    for side in ("width", "height"):  # CogVideoX's are like this, and it refuses any size but its own.
        monkeypatch.setitem(model.signature.defaults, side, None)
    assert not model.passes("size", request(model, prompts=["a"], image=picture()))


def test_a_clip_that_chooses_its_length_counts_at_its_longest(shared, tmp_path):
    folder = shutil.copytree(other_folder(shared, "ltx-2"), tmp_path / "model")
    edit_json(folder / "model_index.json", duration_head=["ltx2", "LTX2DurationHead"])
    params = request(model := opened(folder), prompts=["a"])
    assert params.frames == 20 * 24 + 1 and not model.passes("frames", params)


@pytest.mark.parametrize(
    ("own", "relative"),
    [("LTX", "LTXImageToVideo"), ("SanaVideo", "SanaImageToVideo"), ("Kandinsky5T2V", "Kandinsky5I2V")],
)
def test_an_image_selects_the_pipeline_that_starts_from_one(own, relative):
    signature = _signature_of(getattr(diffusers, f"{own}Pipeline"))
    assert signature_for_task(signature, "img2img").name == f"{relative}Pipeline"


@pytest.mark.slow
def test_the_verdict_the_prediction_and_the_benchmark_count_the_frames(shared, command, tmp_path):
    def as_json(*words):
        return json.loads(command(*words, "--json").stdout.splitlines()[-1])

    assert "At 832x480 and 81 frames" in command("build", "wan", "--dry-run").stdout
    model = opened(other_folder(shared, "wan"))
    short, long = (
        model.estimate_memory(model.default_size, 1, False, frames).parts["transformer"] for frames in (1, 81)
    )
    assert long.working_bytes / short.working_bytes == pytest.approx((21 * 30 * 52 + 512) / (30 * 52 + 512))
    short, long = (as_json("inspect", "wan", "--size=256", "--card=rtx4090", f"--frames={n}") for n in (1, 17))
    assert long["predicted"]["host"]["attention_ms"] > 5 * short["predicted"]["host"]["attention_ms"]
    command("bench", "wan", "--sizes=64", "--frames=5", "--steps=2", "--compare=none", *ON_CPU)
    assert {record.frames for record in read_records(tmp_path / "bench.json") if record.size} == {5}
