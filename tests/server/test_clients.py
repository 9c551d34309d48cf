"""OpenAI's own client, generations by id, and recipes, all on one running service."""

import base64
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import diffusers
import openai
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import save_file

import engine_builder as eb
from tests.support.command import run
from tests.support.models import lora_pairs, noise, write_kohya
from tests.support.other_pipelines import other_folder
from tests.support.service import Service, until
from tests.support.stock import HEIGHT, LEAST_PSNR, WIDTH, arguments, mask, picture, psnr, stock_pipeline

pytestmark = pytest.mark.xdist_group("clients")

TOKEN = "s3cret"
OWN_FIELDS = {"negative_prompt": "fog", "steps": 4, "seed": 1}
ORDER = {"model": "my model", "prompts": ["a red barn"], "size": 64, **OWN_FIELDS}
LONG = {"steps": 500, "size": 256}
"""No test waits for such a generation to end."""


@pytest.fixture(scope="module")
def folder(built, model, make_model, tmp_path_factory):
    """A models folder, and beside it recipes with files of their own, which no request may name."""
    built()
    folder = tmp_path_factory.mktemp("clients")
    shutil.copytree(model, folder / "models/my model")
    (folder / "models/loras").mkdir()
    write_kohya(folder / "models/loras/grain.safetensors", lora_pairs(seed=1, parts=["unet"]))
    shutil.copytree(make_model(seed=1), folder / "private/other")
    write_kohya(folder / "private/film.safetensors", lora_pairs(parts=["unet"]))
    eb.write_bundle(built(swappable=True), folder / "private/bare", weights=False)
    (folder / "private/film.toml").write_text(
        'model = "../models/my model"\nvae = "other/vae"\nlora = ["film.safetensors:0.8"]\n'
        'swappable = true\ngpu = "sm89"\n'
    )
    (folder / "models/bare.toml").write_text('model = "../private/bare"\nweights-from = "../private/other"\n')
    return folder


@pytest.fixture(scope="module")
def service(folder, shared):
    running = Service(
        *("--models-dir", folder / "models", "--cache-dir", shared / "cache", "--allow-hub", "team/*"),
        *("--preload", "my model", "--preload", folder / "private/film.toml", "--preload", "bare.toml"),
        *("--max-loaded", 3, "--max-queue", 3, "--grace", 100, "--token", TOKEN),
        env={"HF_HOME": str(folder)},
    )
    running.http.headers["Authorization"] = f"Bearer {TOKEN}"
    try:
        until(lambda: running.process.poll() is not None or running.http.get("/ready").status_code == 200)
        yield running
    finally:
        running.stop()


@pytest.fixture(scope="module")
def client(service):
    with service.openai(TOKEN) as client:
        yield client


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def as_file(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return "image.png", buffer.getvalue(), "image/png"


def as_reference(image):
    return {"image_url": f"data:image/png;base64,{base64.b64encode(as_file(image)[1]).decode()}"}


def generate(client, own_fields=(), **fields):
    fields = {"model": "my model", "prompt": "a red barn", "size": f"{WIDTH}x{HEIGHT}"} | fields
    return client.images.generate(**fields, extra_body=OWN_FIELDS | dict(own_fields))


def edit(client, own_fields=(), **fields):
    return client.images.edit(model="my model", prompt="a red barn", **fields, extra_body=OWN_FIELDS | dict(own_fields))


def stock_image(pipe, task="text2img", **changes):
    return pipe(**arguments(task, output_type="pil", **changes)).images[0]


def refusal(error_class, call, *args, **fields):
    with pytest.raises(error_class) as caught:
        call(*args, **fields)
    assert openai.types.ErrorObject.model_validate(caught.value.body).message
    return caught.value


def state_of(service, generation_id):
    return service.http.get(f"/generations/{generation_id}").json()


def start_long(service, **changes):
    """Start a generation that keeps the worker busy, and return its id once it is sampling."""
    generation_id = service.post("/generations", **ORDER | LONG | changes)["id"]
    until(lambda: state_of(service, generation_id)["fraction"])
    return generation_id


def cancel(service, generation_id):
    assert service.http.delete(f"/generations/{generation_id}").json()["status"] == "cancelled"


def test_generations_match_stock_diffusers(client, model):
    response = generate(client, n=2, quality="auto", background=None, user="ada")
    assert [image.seed for image in response.data] == [1, 2] and response.size == f"{WIDTH}x{HEIGHT}"
    pipe = stock_pipeline(model)
    for image in response.data:
        assert psnr(decoded(image.b64_json), stock_image(pipe, seed=image.seed)) >= LEAST_PSNR
    assert response.warnings == [] and response._request_id == response.id

    by_default = generate(client, model=openai.omit, response_format="url")
    assert by_default.model == "my model"
    assert by_default.data[0].url == f"data:image/png;base64,{response.data[0].b64_json}"


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
def test_other_formats_have_the_quality_that_was_asked_for(client, output_format):
    png = decoded(generate(client).data[0].b64_json)
    png.save(expected := io.BytesIO(), output_format, quality=30)
    response = generate(client, output_format=output_format, output_compression=30)
    assert base64.b64decode(response.data[0].b64_json) == expected.getvalue()
    assert response.output_format == output_format


def test_edits_match_stock_diffusers_as_forms_and_as_json(client, model):
    expected = stock_image(stock_pipeline(model, "img2img"), "img2img", strength=0.5, guidance_scale=3.0)
    own_fields = {"strength": 0.5, "guidance": 3.0, "literal": True}
    response = edit(client, own_fields, image=[as_file(picture())], n=1)
    assert psnr(decoded(response.data[0].b64_json), expected) >= LEAST_PSNR
    assert edit(client, own_fields, images=[as_reference(picture())]).data == response.data
    with_lora = edit(client, own_fields | {"loras": ["loras/grain.safetensors:0.7"]}, image=as_file(picture()))
    assert psnr(decoded(with_lora.data[0].b64_json), expected) < LEAST_PSNR


@pytest.mark.parametrize("colour", ["white", "black"])
def test_a_mask_marks_its_transparent_area_whatever_its_colour(client, model, colour):
    hole = Image.new("RGB", (WIDTH, HEIGHT), colour)
    hole.putalpha(ImageOps.invert(mask()))
    expected = Image.composite(stock_image(stock_pipeline(model, "inpaint"), "inpaint"), picture(), mask())
    response = edit(client, image=as_file(picture()), mask=as_file(hole))
    assert psnr(decoded(response.data[0].b64_json), expected) >= LEAST_PSNR and response.warnings == []


def test_streams_end_with_each_image(client):
    events = list(generate(client, n=2, stream=True))
    assert [type(event) for event in events] == [openai.types.ImageGenCompletedEvent] * 2
    assert [event.b64_json for event in events] == [image.b64_json for image in generate(client, n=2).data]
    (event,) = edit(client, image=as_file(picture()), stream=True)
    assert type(event) is openai.types.ImageEditCompletedEvent
    assert event.b64_json == edit(client, image=as_file(picture())).data[0].b64_json


def test_a_stream_shows_each_image_on_the_way_and_changes_none(client):
    events = list(generate(client, n=2, stream=True, partial_images=2))
    assert {type(event) for event in events[:4]} == {openai.types.ImageGenPartialImageEvent}
    assert [(event.partial_image_index, event.seed) for event in events[:4]] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert len({event.b64_json for event in events}) == 6
    assert [event.b64_json for event in events[4:]] == [image.b64_json for image in generate(client, n=2).data]
    partial, _ = edit(client, image=as_file(picture()), stream=True, partial_images=1, output_format="jpeg")
    assert type(partial) is openai.types.ImageEditPartialImageEvent and decoded(partial.b64_json).format == "JPEG"


def test_fields_that_do_nothing_are_warned_of_and_logged(client, service):
    response = generate(client, quality="hd", style="vivid", output_compression=5, partial_images=1)
    named = [warning.split()[0] for warning in response.warnings]
    assert named == ["quality", "style", "output_compression", "partial_images"]
    until(lambda: any(response.id in line for line in service.lines))
    (line,) = (json.loads(line) for line in service.lines if response.id in line)
    assert line["warnings"] == response.warnings


def test_models_are_listed_without_add_ons(client):
    names = [model.id for model in client.models.list()]
    assert names[:2] == ["film", "bare"] and {"my model", "sdxl"} < set(names)
    assert "loras/grain.safetensors" not in names
    for name in ("my model", "film", "team/any"):
        assert client.models.retrieve(name).id == name
    for name in ("gpt-image-1", "loras/grain.safetensors", "../private/other"):
        assert refusal(openai.NotFoundError, client.models.retrieve, name).code == "model_not_found"


def test_errors_have_openais_form(client, service):
    with service.openai("wrong") as stranger:
        assert refusal(openai.AuthenticationError, generate, stranger).code == "invalid_api_key"
        refusal(openai.AuthenticationError, stranger.models.list)
    for stream in (False, True):
        assert refusal(openai.NotFoundError, generate, client, model="gpt-image-1", stream=stream).param == "model"
    for name, value in {"n": 17, "background": "transparent", "output_format": "gif", "frame_count": 4}.items():
        error = refusal(openai.BadRequestError, generate, client, **{name: value})
        assert (error.param, error.type) == (name, "invalid_request_error")
    assert refusal(openai.BadRequestError, generate, client, {"stepz": 4}).param == "stepz"
    assert "500" in refusal(openai.BadRequestError, generate, client, {"steps": 501}).message
    assert "2048" in refusal(openai.BadRequestError, generate, client, size="4096x4096").message
    assert "may not set" in refusal(openai.BadRequestError, generate, client, {"plugins": ["my model"]}).message
    refusal(openai.NotFoundError, client.embeddings.create, model="my model", input="a")
    assert service.refusal("/generate", 400, **ORDER | {"model": "gpt-image-1"})
    assert service.post("/generate", 422, model="my model")["error"].keys() == {"message"}


def test_bad_edits_are_refused(client, service):
    image = as_file(picture())
    for fields, text in (
        ({"image": [image, image]}, "one image"),
        ({"image": ("a.png", b"," * 2_000_000)}, "Cannot read the image"),
        ({"image": image, "mask": as_file(mask())}, "fully transparent"),
        ({"image": image, "mask": as_file(Image.new("RGBA", (8, 8)))}, "same size"),
        ({"image": image, "markup": image}, "markup"),
        ({"images": [{"image_url": f"{service.url}/health"}]}, "fetches nothing"),
        ({"images": [{"file_id": "file-1"}]}, "file_id"),
    ):
        assert text in refusal(openai.BadRequestError, edit, client, **fields).message
    assert refusal(openai.BadRequestError, edit, client, {"steps": "many"}, image=image).param == "steps"

    def status(**request):
        response = service.http.post("/v1/images/edits", **request)
        assert response.json()["error"]["type"] == "invalid_request_error"
        return response.status_code

    assert status(data={"prompt": "a"}) == 415
    assert status(files={"mask": image}, data={"prompt": "a"}) == 400
    assert status(files={"image": image}, data={"prompt": ["a", "b"]}) == 400
    assert status(files={"image": image}, data={"prompt": "a", "loras": ["a"] * 600}) == 400
    assert status(files={"image": ("a.png", bytes(24_000_000))}) == 413
    assert status(content=b"--", headers={"Content-Type": "multipart/form-data"}) == 400
    assert {status(content=body, headers={"Content-Type": "application/json"}) for body in (b"{", b"[]")} == {400}


def test_a_generation_is_followed_by_its_id(service):
    order = ORDER | {"scheduler": "euler"}
    started = service.post("/generations", **order)
    *events, end = service.events(started, "generations")
    sampling = [event for event in events if event["stage"] == "generate"]
    assert [sampling[0]["kind"], sampling[1]["fraction"], sampling[-1]["kind"]] == ["started", 1 / 4, "finished"]
    assert (end["kind"], end["status"], end["fraction"]) == ("end", "done", 1)
    assert end["result"]["images"] == service.post("/generate", **order, id="mine")["images"]
    assert list(service.events(started, "generations", **{"Last-Event-ID": "0"}))[:-1] == events[1:]
    assert service.http.delete(f"/generations/{started['id']}").json()["result"] == end["result"]

    assert state_of(service, "mine") == {"id": "mine", "status": "done", "fraction": 1, "result": None, "error": None}
    assert service.http.get("/generations/unknown").status_code == 404
    assert "500" in service.refusal("/generations", 400, **ORDER | {"steps": 501})
    assert "id" in service.refusal("/generations", 422, **ORDER, id="../a")


def test_a_refused_request_does_not_erase_the_result_that_has_its_id(service):
    done = list(service.events(service.post("/generations", **ORDER, id="kept"), "generations"))[-1]
    service.refusal("/generations", 400, **ORDER | {"steps": 501}, id="kept")
    assert done["result"] and state_of(service, "kept")["result"] == done["result"]


def test_a_transparent_image_with_no_mask_is_its_own_mask(client):
    image = picture().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 32))
    file = io.BytesIO()
    image.save(file, "PNG")
    order = {"model": ORDER["model"], "prompt": "a door", "extra_body": {"steps": 2, "seed": 1, "gpu": "sm89"}}
    png = ("image.png", file.getvalue())
    alone, masked = (client.images.edit(image=png, **order | more).data[0] for more in ({}, {"mask": png}))
    assert decoded(alone.b64_json).tobytes() == decoded(masked.b64_json).tobytes()


def test_a_form_that_is_cut_inside_its_mask_is_refused(service):
    file = io.BytesIO()
    picture().save(file, "PNG")
    files = {"image": ("a.png", file.getvalue()), "mask": ("b.png", file.getvalue())}
    whole = service.http.build_request(
        "POST", "/v1/images/edits", data={"prompt": "a", "model": ORDER["model"]}, files=files
    )
    headers = {"Content-Type": whole.headers["Content-Type"]}
    response = service.http.post("/v1/images/edits", content=whole.read()[:-200], headers=headers)
    assert response.status_code == 400 and "cut off" in response.text


def test_cancelling_frees_the_queue_and_spares_the_rest_of_a_batch(service, client):
    images_before = service.metric("images_total")
    running = start_long(service)
    assert "under way" in service.refusal("/generate", 400, **ORDER, id=running)
    order = ORDER | {"steps": 40}
    kept, dropped, waiting = (service.post("/generations", **order | {"seed": seed}) for seed in (1, 2, 3))
    assert service.http.get("/generations").status_code == 405  # No client sees another's ids.
    listed = [state_of(service, name) for name in (running, kept["id"], dropped["id"], waiting["id"])]
    assert [state["status"] for state in listed] == ["running", "queued", "queued", "queued"]
    error = refusal(openai.RateLimitError, generate, client)
    assert error.response.headers["Retry-After"] and error.code == "rate_limit_exceeded"

    cancel(service, waiting["id"])
    assert service.metric("queue", kind="generations") == 3
    cancel(service, running)
    until(lambda: state_of(service, dropped["id"])["status"] != "queued")
    service.http.delete(f"/generations/{dropped['id']}")
    result = list(service.events(kept, "generations"))[-1]["result"]
    assert result["batched"] == 2 and service.metric("images_total") == images_before + 2
    alone = service.post("/generate", **order)
    assert psnr(decoded(result["images"][0]["png"]), decoded(alone["images"][0]["png"])) > 50


def test_openais_client_learns_of_a_cancel_and_does_not_try_again(service, client):
    with ThreadPoolExecutor(1) as pool:
        patient = client.with_options(max_retries=2)
        call = pool.submit(refusal, openai.ConflictError, generate, patient, {"id": "blocking", "steps": 500}, n=4)
        until(lambda: state_of(service, "blocking").get("fraction"))
        cancel(service, "blocking")
        assert call.result().code == "cancelled"

    with generate(client, {"steps": 500}, n=4, stream=True) as stream:
        cancel(service, stream.response.headers["X-Request-Id"])
        assert refusal(openai.APIError, list, stream).code == "cancelled"

    generate(client, {"id": "abandoned", "steps": 500}, n=4, stream=True).close()
    assert list(service.events({"id": "abandoned"}, "generations"))[-1]["status"] == "cancelled"


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_a_recipe_is_served_under_its_name(client, service, folder, model):
    other = stock_pipeline(folder / "private/other")
    assert psnr(decoded(generate(client, model="bare").data[0].b64_json), stock_image(other)) >= LEAST_PSNR

    pipe = stock_pipeline(model, vae=other.vae.to(torch.float32))
    pipe.load_lora_weights(folder / "private/film.safetensors", adapter_name="film")
    pipe.set_adapters("film", 0.8)
    assert psnr(decoded(generate(client, model="film").data[0].b64_json), stock_image(pipe)) >= LEAST_PSNR
    pipe.load_lora_weights(folder / "models/loras/grain.safetensors", adapter_name="grain")
    pipe.set_adapters(["film", "grain"], [0.8, 0.5])
    response = generate(client, model="film", prompt="a red barn <lora:grain:0.5>")
    assert psnr(decoded(response.data[0].b64_json), stock_image(pipe)) >= LEAST_PSNR
    assert service.post("/builds", model="film", min_size=8, batch=2)["status"] == "done"


def test_a_recipe_opens_no_other_door(service, folder):
    for change, text in (
        ({"model": "film", "vae": "my model"}, "decides its vae"),
        ({"model": "film", "revision": "main"}, "decides its revision"),
        ({"model": "bare", "weights_from": "my model"}, "decides its weights_from"),
        ({"model": "film", "loras": ["../private/film.safetensors"]}, "not inside"),
        ({"model": "film", "tokenizer": str(folder / "private/other/vae")}, "not inside"),
        ({"model": "film", "plugins": ["my model"]}, "may not set"),
        ({"loras": [str(folder / "private/film.safetensors")]}, "not inside"),
        ({"model": str(folder / "private/film.toml")}, "a recipe (film, bare)"),
    ):
        assert text in service.refusal("/generate", 400, **ORDER | change)


@pytest.mark.parametrize(
    ("recipe", "text"),
    [
        ('vae = "a"', "names no model"),
        ('model = "sd15"\nbatch = 0', "--batch"),
        ('model = "sd15"\nweights-from = 1', "weights-from must be"),
        ('model = "sd15"\ncache-dir = "a"', "--cache-dir"),
        ('[matrix]\nmodels = ["sd15"]', "is a matrix"),
        ('model = "sd15"', "Two recipes"),
    ],
)
def test_a_bad_recipe_stops_the_service_before_it_listens(tmp_path, recipe, text):
    (tmp_path / "a.toml").write_text(recipe)
    assert text in run("serve", "--port", 0, *["--preload", tmp_path / "a.toml"] * 2, status=2).stderr


def other_model(folder, shared, kind):
    """Put a model of an unnamed family into the models folder, and return its stock pipeline."""
    shutil.copytree(other_folder(shared, kind), folder / "models" / kind)
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder / "models" / kind, dtype=torch.float32)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw_other(client, kind, own_fields=(), **fields):
    own_fields = {"steps": 3, "seed": 5, "precision": "fp32"} | dict(own_fields)
    return client.images.generate(model=kind, prompt="a red fox", size="96x64", extra_body=own_fields, **fields)


def agreement_with(pipe, image):
    settings = {"width": 96, "height": 64, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(5)}
    return psnr(decoded(image.b64_json), pipe("a red fox", **settings).images[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen-image", "krea-2"])
def test_an_unnamed_family_draws_what_diffusers_draws(client, folder, shared, kind):
    pipe = other_model(folder, shared, kind)
    (image,) = draw_other(client, kind).data
    assert agreement_with(pipe, image) >= LEAST_PSNR
    assert json.loads(decoded(image.b64_json).info["trt-build"])["engines"]


@pytest.mark.slow
def test_an_unnamed_family_is_loaded_once_for_every_lora_and_strength(client, service, folder, shared):
    pipe = other_model(folder, shared, "z-image")
    assert "z-image" in [model.id for model in client.models.list()]
    plain = draw_other(client, "z-image")
    assert agreement_with(pipe, plain.data[0]) >= LEAST_PSNR and plain.warnings == []

    def stages_of(response):
        return {event.get("stage") for event in service.events({"id": response.id}, "generations")}

    assert "load" in stages_of(plain)
    tensors = {}
    for name, layer in pipe.transformer.named_modules():
        if name.startswith("layers") and name.endswith(("to_q", "to_v")):
            tensors[f"transformer.{name}.lora_A.weight"] = noise((2, layer.in_features), f"down {name}") / 2
            tensors[f"transformer.{name}.lora_B.weight"] = noise((layer.out_features, 2), f"up {name}") / 2
    save_file(tensors, folder / "models/loras/fur.safetensors")
    pipe.load_lora_weights(folder / "models/loras/fur.safetensors", adapter_name="fur")
    images = [plain.data[0]]
    for strength in (1.0, 0.3):
        pipe.set_adapters("fur", strength)
        response = draw_other(client, "z-image", {"loras": [f"loras/fur.safetensors:{strength}"]})
        assert agreement_with(pipe, response.data[0]) >= LEAST_PSNR > agreement_with(pipe, images[-1])
        assert "load" not in stages_of(response) and response.warnings == []
        images += response.data

    wrong_lora = {"loras": ["loras/grain.safetensors"]}
    assert "grain" in refusal(openai.BadRequestError, draw_other, client, "z-image", wrong_lora).message
    assert "--clip-skip" in refusal(openai.BadRequestError, draw_other, client, "z-image", {"clip_skip": 1}).message
    preview, event = draw_other(client, "z-image", stream=True, partial_images=1)
    assert decoded(event.b64_json).tobytes() == decoded(plain.data[0].b64_json).tobytes()
    assert preview.partial_image_index == 0 and not event.warnings and "load" not in stages_of(event)


def test_stopping_drains_a_stream_and_refuses_new_work(client, service):
    """This stops the service, so it comes last."""
    running = start_long(service)
    with generate(client, stream=True) as stream:
        service.process.terminate()
        until(lambda: service.http.get("/ready").status_code == 503)
        error = refusal(openai.InternalServerError, generate, client)
        assert (error.status_code, error.type) == (503, "server_error")
        service.http.delete(f"/generations/{running}")
        assert [event.type for event in stream] == ["image_generation.completed"]
    assert service.process.wait(30) == 0
