"""The routes under ``/v1/videos``, as OpenAI's own client and vLLM-Omni's and SGLang's examples call them."""

import io
import shutil

import openai
import pytest

from tests.support.clips import read_mp4, stock_clip
from tests.support.generating import PROMPT, stock
from tests.support.other_pipelines import other_folder
from tests.support.service import Service, until
from tests.support.stock import LEAST_PSNR, picture, psnr

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("videos"),
    pytest.mark.filterwarnings("ignore:The Sora API:DeprecationWarning"),
]
SETTINGS = {"seed": 5, "num_inference_steps": 3, "precision": "fp32", "lossless": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def service(shared, folder):
    for kind in ("wan", "wan-i2v", "ltx-2", "z-image"):
        shutil.copytree(other_folder(shared, kind), folder / "models" / kind)
    (folder / "tmp").mkdir()
    options = ["--models-dir", folder / "models", "--cache-dir", shared / "cache", "--token=secret", "--max-clips=10KB"]
    service = Service(*options, env={"TMPDIR": str(folder / "tmp")})
    service.http.headers["Authorization"] = "Bearer secret"
    yield service
    service.stop()
    assert not list(folder.glob("tmp/trt-build-clips-*"))


@pytest.fixture(scope="module")
def videos(service):
    client = service.openai("secret")
    client._strict_response_validation = False  # Its types list only Sora's four sizes.
    return client.videos


@pytest.mark.parametrize("kind", ["wan", "wan-i2v", "ltx-2"])
def test_the_openai_client_gets_the_clip_that_diffusers_makes(service, videos, folder, kind):
    picture().save(png := io.BytesIO(), "PNG")
    ours, theirs = ({"input_reference": ("a.png", png.getvalue())}, {"image": picture()}) if "i2v" in kind else ({}, {})
    settings = SETTINGS | {"fps": 8}
    video = videos.create(model=kind, prompt=PROMPT, size="96x64", seconds="1", extra_body=settings, **ours)
    assert video.status in ("queued", "in_progress")
    video = videos.poll(video.id, poll_interval_ms=100)
    assert (video.status, video.progress, video.size, video.num_frames) == ("completed", 100, "96x64", 9), video
    clip = read_mp4(videos.download_content(video.id).read())
    theirs |= {"frame_rate": 8} if kind == "ltx-2" else {}
    assert psnr(clip.frames, stock_clip(stock(folder / "models" / kind), **theirs).frames[0]) >= LEAST_PSNR
    assert (clip.sound is not None) == (kind == "ltx-2")
    # Each of these clips is past the limit by itself, so only the newest is kept.
    assert [each.id for each in videos.list()] == [video.id]
    assert len(list(folder.glob("tmp/trt-build-clips-*/*"))) == 1


def test_deleting_cancels_a_clip_or_removes_its_file(service, videos, folder):
    body = {"model": "wan", "prompt": "a", "width": 64, "height": 64, "num_frames": 5, **SETTINGS}
    long = service.post("/v1/videos", **body | {"num_inference_steps": 500})
    until(lambda: videos.retrieve(long["id"]).progress > 0)
    assert service.http.get(f"/v1/videos/{long['id']}/content").status_code == 404
    assert videos.delete(long["id"]).deleted
    until(lambda: service.http.get(f"/generations/{long['id']}").json()["status"] == "cancelled")
    short = videos.poll(service.post("/v1/videos", **body)["id"], poll_interval_ms=100)
    assert short.status == "completed" and videos.delete(short.id).deleted
    assert not list(folder.glob("tmp/trt-build-clips-*/*"))
    with pytest.raises(openai.NotFoundError):
        videos.retrieve(short.id)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/videos", {"model": "wan", "num_frames": 1000, "size": "1280x720"}, "500 megapixels"),
        ("/v1/videos", {"model": "wan", "num_frames": 2000}, "from 1 to 1024"),
        ("/v1/videos", {"model": "wan", "width": 64}, "both width and height"),
        ("/v1/videos", {"model": "wan", "input_reference": {"image_url": "file:///a.png"}}, "fetches nothing"),
        ("/v1/videos", {"model": "z-image"}, "makes still images"),
        ("/v1/images/generations", {"model": "wan"}, "/v1/videos"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(service, path, body, message):
    before = service.metric("images_total"), service.http.get("/v1/videos").json()
    assert message in service.refusal(path, 400, prompt="a", **body)
    assert (service.metric("images_total"), service.http.get("/v1/videos").json()) == before


def test_the_routes_need_the_token(service):
    with pytest.raises(openai.AuthenticationError):
        service.openai("wrong").videos.list()


def test_stopping_waits_for_a_clip_to_be_fetched(service, videos):
    """This stops the service, so it comes last."""
    video = service.post("/v1/videos", model="wan", prompt="a", size="64x64", num_frames=5, **SETTINGS)
    service.process.terminate()
    assert videos.poll(video["id"], poll_interval_ms=1000).status == "completed"
    assert len(read_mp4(videos.download_content(video["id"]).read()).frames) == 5
    assert service.process.wait(30) == 0
