import base64
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

import engine_builder as eb
from tests.support.models import edit_json, lora_pairs, weights_path, write_kohya

ORDER = {"model": "my model", "gpu": "sm89", "prompts": ["a cat"], "size": 64, "steps": 2}


def pixels(result):
    return [Image.open(io.BytesIO(base64.b64decode(image["png"]))).tobytes() for image in result["images"]]


@pytest.mark.slow
def test_concurrent_callers_each_get_their_own_image(serve, built, shared, models, make_model, tmp_path):
    built(swappable=True)
    eb.write_bundle(built(), models / "bundle")
    shutil.copytree(make_model(seed=1), models / "other")
    write_kohya(models / "style.safetensors", lora_pairs("tiny", 0))
    service = serve("--cache-dir", shared / "cache", "--max-loaded", 1, "--no-build")

    def paint(**changes):
        return pixels(service.post("/generate", **ORDER | {"seed": 0} | changes))

    with ThreadPoolExecutor(20) as pool:
        together = list(pool.map(lambda seed: paint(seed=seed), range(20)))
    assert together == [paint(seed=seed) for seed in range(20)] and len({image for (image,) in together}) == 20
    assert paint(model="bundle", gpu=[]) == together[0]

    changes = [{}, {"model": "other"}, {"loras": ["style.safetensors:0.8"]}]
    alone = [paint(swappable=True, **change) for change in changes]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda change: paint(swappable=True, **change), changes * 2)) == alone * 2
    assert len({image for (image,) in alone}) == 3 and service.metric("loaded") == 1

    several = service.post("/generate", **ORDER | {"prompts": ["cat", "dog"], "count": 2, "seed": 7})
    assert [image["seed"] for image in several["images"]] == [7, 8, 9, 10]
    assert "--no-build" in service.refusal("/generate", 409, **ORDER | {"prompts": ["cat " * 300]})  # It is never cut.
    assert "this bundle reads" in service.refusal(
        "/generate", 400, **ORDER | {"prompts": ["cat " * 300], "model": "bundle", "gpu": []}
    )
    assert "51 steps" in service.refusal("/generate", 400, **ORDER | {"scheduler": "lcm", "steps": 51})
    assert "cannot take" in service.refusal("/generate", 400, **ORDER | {"scheduler": "UnCLIPScheduler"})
    made = service.metric("images_total")
    with pytest.raises(httpx.TimeoutException):
        service.http.post("/generate", json=ORDER | {"steps": 500, "count": 16}, timeout=0.5)
    assert paint() == together[0] and service.metric("images_total") == made + 1
    assert "--no-build" in service.refusal("/generate", 409, **ORDER | {"size": 2048})
    assert "width 512 is outside" in service.refusal("/generate", 400, **ORDER | {"size": 512, "max_size": 256})


def test_a_miss_is_built_through_the_queue_and_waiting_callers_are_bounded(serve, store):
    service, order = serve("--max-queue", 1), ORDER | {"parts": "vae_decoder", "seed": 1}
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: service.http.post("/generate", json=order), range(4)))
    assert sorted(response.status_code for response in responses) == [200, 200, 429, 429]
    assert service.metric("builds_total", status="done") == 1


def test_with_no_gpu_the_tensorrt_runtime_is_no_silent_fallback(serve):
    service = serve("--runtime", "tensorrt", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "--runtime onnx" in service.refusal("/generate", 409, **ORDER)


@pytest.mark.slow
def test_a_model_that_is_replaced_under_its_name_is_drawn_anew(serve, built, shared, models, make_model):
    other = make_model(seed=1)
    eb.write_bundle(built(swappable=True), models / "bundle")
    service = serve("--cache-dir", shared / "cache", "--no-build")
    built()

    def paint(**changes):
        return pixels(service.post("/generate", **ORDER | {"seed": 0} | changes))

    shutil.copytree(other, models / "other")
    assert paint(model="bundle", gpu=[]) != paint(model="other", swappable=True)
    shutil.rmtree(models / "bundle")
    eb.write_bundle(built(other, swappable=True), models / "bundle")
    assert paint(model="bundle", gpu=[]) == paint(model="other", swappable=True)

    images = [paint(parts="unet")]
    edit_json(models / "my model/scheduler/scheduler_config.json", prediction_type="v_prediction")
    images.append(paint(parts="unet"))
    shutil.copy(weights_path(other, "text_encoder"), models / "my model/text_encoder")
    images.append(paint(parts="unet"))
    shutil.copytree(models / "my model", models / "copy")
    assert len({image for (image,) in images}) == 3 and images[-1] == paint(model="copy", parts="unet")
