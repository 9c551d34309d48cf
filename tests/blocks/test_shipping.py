"""Block plans go wherever whole plans go: into bundles, images, matrices and the service."""

import base64
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.generation.test_any_model import write_lora
from tests.support import generating
from tests.support.command import files_under, run, run_json, run_process, statuses
from tests.support.confine import ALONE, WITH_LOOPBACK, as_user, needs_mounts, needs_users
from tests.support.entries import edit
from tests.support.generating import PROMPT, SMALL, stock, stock_image
from tests.support.other_pipelines import other_folder
from tests.support.service import Service
from tests.support.stages import stages_here
from tests.support.stock import LEAST_PSNR, psnr

ROOT = Path(__file__).parents[2]
OPTIONS = ("--opt=32", "--gpu=sm89", "--precision=fp32")
MAIN = "from engine_builder.__main__ import main; main()"
IMPORTING_NO_TORCH = [
    sys.executable,
    "-c",
    f"import atexit, os, sys; atexit.register(lambda: 'torch' in sys.modules and os._exit(9)); {MAIN}",
]


@pytest.fixture
def qwen(shared):
    return other_folder(shared, "qwen-image")


@pytest.fixture
def cached(shared):
    """The options for a cache that has these models' plans, or soon will."""
    with stages_here():
        yield ("--cache-dir", shared / "cache-blocks")


def test_a_model_that_is_built_needs_no_torch(qwen, cached, tmp_path):
    built = run_json(qwen, *OPTIONS, *cached)["engines"]

    def without_torch(*words):
        return run_process(*words, qwen, *OPTIONS, command=IMPORTING_NO_TORCH).stdout

    assert "There is nothing to build" in without_torch("--dry-run", *cached)
    assert without_torch("why", *cached).count("hit") == len(built)
    remote = ("--remote", tmp_path / "remote", "--allow-unsigned", "--json")
    assert set(statuses(json.loads(without_torch("push", *cached, *remote))).values()) == {"pushed"}
    assert statuses(json.loads(without_torch("pull", *remote))) == dict.fromkeys(built, "pulled")


def test_a_bundle_generates_with_no_model_or_cache_and_its_damage_is_found(qwen, cached, tmp_path):
    source = shutil.copytree(qwen, tmp_path / "source")
    assert "--no-weights" in run("bundle", source, "--no-weights", "--out", tmp_path / "first", status=2).stderr
    run("bundle", source, *OPTIONS, *cached, "--out", tmp_path / "first")
    shutil.rmtree(source)
    bundle = (tmp_path / "first").rename(tmp_path / "my bundle")
    assert not any(str(tmp_path).encode() in (bundle / name).read_bytes() for name in files_under(bundle))
    before = files_under(bundle)
    ours = generating.generate(bundle, tmp_path / "empty", tmp_path, *SMALL, "--runtime=onnx", "--no-build")
    assert psnr(ours.image, stock_image(stock(qwen))) >= LEAST_PSNR
    assert ours.settings["engines"] and "tracing" not in ours.messages and files_under(bundle) == before
    run("verify", bundle)
    edit(next(bundle.glob("transformer/*.safetensors")), lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    assert "transformer" in str(run("verify", bundle, status=1))


def test_a_matrix_and_a_folder_take_such_models(qwen, model, built, cached, tmp_path):
    models = tmp_path / "models"
    for name in ("one", "two"):
        shutil.copytree(qwen, models / name)
    single = run_json(qwen, *OPTIONS, *cached)["engines"]
    found = run_json(models, *OPTIONS, *cached)
    assert {part["key"] for part in found["parts"]} == {engine["key"] for engine in single.values()}
    assert all(len(part["models"]) == 2 and part["status"] == "cached" for part in found["parts"])

    recipe = tmp_path / "matrix.toml"
    recipe.write_text('opt = 32\nprecision = "fp32"\n[matrix]\nmodels = ["models/one"]\ntargets = ["sm89", "sm86"]')
    remote = ("--remote", tmp_path / "remote", "--allow-unsigned")
    pushed = run_json("push", "-f", recipe, *cached, *remote)
    assert len({part["target"] for part in pushed["parts"]}) == 2 and not pushed["counts"]["failed"]
    pulled = run_process("pull", "-f", recipe, *remote, "--json", command=IMPORTING_NO_TORCH)
    assert json.loads(pulled.stdout)["counts"]["pulled"] == 2 * len(single)


@pytest.mark.slow
def test_a_client_posts_a_build(qwen, tmp_path):
    shutil.copytree(qwen, tmp_path / "models/painter")
    service = Service("--models-dir", tmp_path / "models")
    try:
        request = {"model": "painter", "gpu": "sm89", "opt_size": 32, "precision": "fp32"}
        assert set(statuses(service.finish(service.post("/builds", **request))).values()) == {"built"}
        assert set(statuses(service.post("/builds", **request)).values()) == {"cached"}
    finally:
        service.stop()


SERVE_AND_ASK = """
import json, sys
from tests.support.service import Service, until

service = Service("--models-dir", sys.argv[1], "--preload", "model", "--no-build")
until(lambda: service.http.get("/ready").status_code == 200)
answers = []
for body in json.loads(sys.argv[2]):
    generation = service.post("/generations", model="model", **body)
    *events, end = service.events(generation, "generations")
    answers.append([events, service.http.get(f"/generations/{generation['id']}").json()])
service.stop()
print(json.dumps(answers))
"""


@pytest.mark.slow
@needs_users
@needs_mounts
def test_the_dockerfiles_image_answers_at_once_with_a_read_only_disk_and_no_network(shared, cached, tmp_path):
    """These are the Dockerfile's steps, with its recipe pointed at a small model, but for installing the packages."""
    folder, image, mounted = other_folder(shared, "z-image"), tmp_path / "image", Path("/mnt")
    recipe = (ROOT / "engines/z-image-turbo.toml").read_text()
    (tmp_path / "recipe.toml").write_text(re.sub(r'model = ".*"', f'model = "{folder}"', recipe))
    step = re.search(r'trt-build bundle -f "/source/\$RECIPE" (.*) --out', (ROOT / "Dockerfile").read_text())[1]
    bundle = ("bundle", "-f", tmp_path / "recipe.toml", *step.split(), *OPTIONS, "--out", image / "model")
    without_torch = [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; {MAIN}"]
    run_process(*bundle, command=without_torch, status=4)  # The Dockerfile then installs torch.
    run(*bundle, *cached)

    pipe = stock(folder)
    write_lora(image / "style.safetensors", pipe.transformer)
    usual = {"prompts": [PROMPT], "size": "96x64", "steps": 3, "seed": 5}
    bodies = [usual | {"guidance": 0}, usual | {"guidance": 4}, usual | {"guidance": 4, "loras": ["style.safetensors"]}]
    expected = [stock_image(pipe, guidance_scale=guidance) for guidance in (0, 4)]
    pipe.load_lora_weights(image / "style.safetensors")
    expected.append(stock_image(pipe, guidance_scale=4))
    assert psnr(*expected[1:]) < LEAST_PSNR

    mount = 'mount --bind -o ro "$1" "$2" && shift 2 && exec "$@"'
    prefix = [*ALONE, *WITH_LOOPBACK, "sh", "-c", mount, "sh", image, mounted, *as_user(65534)]
    env = {"HOME": "/nonexistent", "TRT_BUILD_CACHE": str(mounted / "cache")}
    done = run_process(
        mounted, json.dumps(bodies), command=[sys.executable, "-c", SERVE_AND_ASK], prefix=prefix, env=env
    )
    for (events, answer), image in zip(json.loads(done.stdout), expected, strict=True):
        assert not [event for event in events if event["stage"] in ("export", "compile") or event["kind"] == "warning"]
        png = base64.b64decode(answer["result"]["images"][0]["png"])
        assert psnr(Image.open(io.BytesIO(png)), image) >= LEAST_PSNR
