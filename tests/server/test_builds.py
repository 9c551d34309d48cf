import base64
import dataclasses
import io
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest
from PIL import Image

import engine_builder as eb
from engine_builder.builder.resolution import resolve
from engine_builder.models.opener import ModelOpener
from tests.support.command import all_gone, run, run_json, statuses
from tests.support.graphs import unpack_graphs
from tests.support.soundness import assert_recovers

SMALL = {"model": "my model", "parts": "vae_encoder", "gpu": "sm89"}


def hold(store, models, **changes):
    """Keeps a build of this request waiting."""
    spec = eb.Spec(**SMALL | {"model": models / "my model"} | changes)
    return store.lock(resolve(spec, ModelOpener(store.memo), download=False).jobs["vae_encoder"].key)


def until(service, build, text):
    assert any(text in f"{event.get('stage')} {event.get('message')}" for event in service.events(build))


@pytest.mark.slow
def test_a_client_builds_and_generates_and_a_second_cache_pulls(serve, store, models, tmp_path):
    public = run_json("keygen", tmp_path / "key")["public_key"]
    service, request = serve("--sign-key", tmp_path / "key"), {"model": "my model", "gpu": "sm89"}
    parts = ["text_encoder", "unet", "vae_decoder"]
    build = service.post("/builds", **request, min_size=64, max_size=128, parts=parts)
    *events, end = service.events(build)
    assert build["status"] in ("queued", "running") and end["status"] == "done"
    assert {event["part"] for event in events if (event["kind"], event["stage"]) == ("finished", "compile")} == {*parts}
    assert any(event["kind"] == "progress" and 0 <= event["fraction"] <= 1 for event in events)
    assert list(service.events(build, **{"Last-Event-ID": str(len(events) - 2)})) == [events[-1], end]
    assert statuses(service.state(build)) == dict.fromkeys(parts, "built")

    result = service.post("/generate", **request, parts=parts, prompts=["a cat"], size="96x64", steps=2, seed=5)
    image = Image.open(io.BytesIO(base64.b64decode(result["images"][0]["png"])))
    assert image.size == (96, 64) and "Seed: 5" in image.text["parameters"]
    assert result["images_per_second"] == 1 / result["seconds"]["total"] and result["seconds"]["unet"] > 0

    options = (models / "my model", "--gpu", "sm89", "--parts", ",".join(parts), "--min", 64, "--max", 96)
    pull = (*options, "--cache-dir", tmp_path / "second", "--remote", service.url, "--no-build")
    assert "which --trust does not name" in run(*pull, status=3).stderr
    pulled = run_json(*pull, "--trust", public)
    assert statuses(pulled) == dict.fromkeys(parts, "pulled")
    listed = service.http.get("/engines").json()["entries"]
    assert {entry["key"] for entry in listed} == {engine["key"] for engine in pulled["engines"].values()}
    plan = store.blobs / end["engines"]["unet"]["path"]
    piece = service.http.get(f"/v1/blobs/{plan.name}", headers={"Range": "bytes=100-199"})
    assert (piece.status_code, piece.content) == (206, plan.read_bytes()[100:200])

    assert [service.metric(name) for name in ("cache_hits_total", "cache_misses_total", "images_total")] == [1, 1, 1]
    assert service.metric("cache_bytes") == sum(path.stat().st_size for path in store.blobs.iterdir())
    assert service.metric("stage_seconds_count", part="unet", stage="compile") == 1
    log = service.stop()
    (generated,), (built,) = ([line for line in log if name in line] for name in ("images_per_second", "build"))
    assert generated["seconds"] == result["seconds"] and built["seconds"]["unet compile"] > 0


def test_only_what_the_service_built_is_signed_and_clients_cannot_fill_its_disk(serve, store, models, tmp_path):
    public = run_json("keygen", tmp_path / "key")["public_key"]
    spec = eb.Spec(**SMALL | {"model": models / "my model"})
    eb.ensure(spec, unpack_graphs(tmp_path / "elsewhere").folder)
    eb.ensure(dataclasses.replace(spec, remote=tmp_path / "elsewhere", allow_unsigned=True), build=False)
    service = serve("--sign-key", tmp_path / "key", "--max-cache", "1kB")
    pull = (models / "my model", "--gpu", "sm89", "--parts", "vae_encoder", "--cache-dir", tmp_path / "second")
    assert "signed" in run(*pull, "--remote", service.url, "--trust", public, "--no-build", status=3).stderr
    assert statuses(service.post("/builds", **SMALL)) == {"vae_encoder": "cached"}
    refusal = service.http.post("/builds", json=SMALL | {"parts": "vae_decoder"})
    assert refusal.is_error and "--max-cache" in refusal.text


def test_fifty_equal_requests_make_one_build(serve, store, models):
    service = serve("--max-queue", 0)
    whole = msgspec.to_builtins(dataclasses.asdict(eb.Spec(**SMALL, max_size=512)))
    spellings = [SMALL | {"max_size": 512}, SMALL | {"max_size": "512x512", "model": "./my model/"}, whole]
    with hold(store, models, max_size=512), ThreadPoolExecutor(50) as pool:
        builds = list(pool.map(lambda number: service.post("/builds", **spellings[number % 3]), range(50)))
        assert service.http.get("/health").json() == {"status": "ok"} and service.metric("queue") == 1
    assert len({build["id"] for build in builds}) == 1 and service.finish(builds[0])["status"] == "done"
    assert service.metric("builds_total") == service.metric("stage_seconds_count", stage="compile") == 1
    again = service.post("/builds", **spellings[0])
    assert again["id"] == builds[0]["id"] and statuses(again) == {"vae_encoder": "cached"}


def test_the_queue_is_bounded_and_builds_can_be_cancelled(serve, store, models):
    service = serve("--max-queue", 1)
    with hold(store, models):
        running = service.post("/builds", **SMALL)
        until(service, running, "waiting")
        queued = service.post("/builds", **SMALL, max_size=512)
        assert [service.state(build)["status"] for build in (running, queued)] == ["running", "queued"]
        full = service.http.post("/builds", json=SMALL | {"max_size": 640})
        assert full.status_code == 429 and int(full.headers["Retry-After"]) > 0
        for build in (queued, running):
            assert service.http.delete(f"/builds/{build['id']}").json()["status"] == "cancelled"
        again = service.post("/builds", **SMALL)
        stream = service.events(again)
        next(stream)
        service.process.terminate()
        assert list(stream)[-1]["status"] == "cancelled" and service.process.wait(60) == 0
    assert not list(store.scratch.iterdir())


def test_a_killed_server_leaves_a_sound_cache_and_loses_no_finished_work(serve, store, models):
    service, slow = serve(), SMALL | {"parts": "vae_decoder"}
    done = service.finish(service.post("/builds", **SMALL))
    cut = service.post("/builds", **slow)
    until(service, cut, "compile")
    children = psutil.Process(service.process.pid).children(recursive=True)
    service.process.kill()
    assert children and all_gone(children)

    service = serve()
    assert service.state(done)["engines"]["vae_encoder"]["key"] == done["engines"]["vae_encoder"]["key"]
    assert service.state(cut)["status"] == "failed" and "Post it again" in service.state(cut)["error"]["message"]
    assert statuses(service.finish(service.post("/builds", **slow))) == {"vae_decoder": "built"}
    assert_recovers(store, eb.Spec(**slow | {"model": models / "my model"}))
    run("rm", done["engines"]["vae_encoder"]["key"])
    assert service.state(done)["status"] == "failed"


def test_a_failed_build_carries_the_librarys_message(serve):
    service = serve("--allow-hub", "team/*")
    end = service.finish(service.post("/builds", model="team/portraits"))
    assert end["status"] == "failed" and "team/portraits" in end["error"]["message"] and not end["engines"]
    assert service.metric("builds_total", status="failed") == 1
