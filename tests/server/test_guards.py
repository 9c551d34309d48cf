import dataclasses
import os
import shutil
import socket

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import engine_builder as eb
from engine_builder.models.spec import PATH_FIELDS
from engine_builder.server.bodies import SpecBody
from engine_builder.server.policy import admit
from tests.support.command import run, run_json, statuses
from tests.support.service import Service, configuration

on_one_server = pytest.mark.xdist_group("refusals")


@pytest.fixture(scope="module")
def service(model, tmp_path_factory):
    """One server with the default settings, for the tests whose requests change nothing."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copytree(model, folder / "models/my model")
    running = Service("--models-dir", folder / "models", "--cache-dir", folder / "cache", env={"HF_HOME": str(folder)})
    yield running
    running.stop()


def test_a_request_has_the_fields_of_a_spec():
    assert SpecBody.model_fields.keys() == {field.name for field in dataclasses.fields(eb.Spec)}


@pytest.mark.parametrize("name", PATH_FIELDS)
def test_no_field_that_names_files_leads_out_of_the_models_folder(models, tmp_path, name):
    with pytest.raises(eb.InputError, match=r"not inside|may not set|not a model of this server"):
        needed = {"ip_adapter": "my model"} if name == "image_encoder" else {}
        admit({"model": "my model", name: tmp_path} | needed, configuration(models))


def test_every_field_that_takes_a_path_says_so():
    typed = {field.name for field in dataclasses.fields(eb.Spec) if "PathLike" in str(field.type)}
    assert set(PATH_FIELDS) == typed | {"loras"}


@on_one_server
def test_a_request_through_a_proxy_needs_a_token(service):
    assert service.http.get("/models", headers={"X-Forwarded-For": "127.0.0.2"}).status_code == 403
    assert service.http.get("/health", headers={"X-Forwarded-For": "127.0.0.2"}).status_code == 200


@on_one_server
def test_loopback_refuses_foreign_hosts_and_origins(service):
    port = service.url.rpartition(":")[2]

    def status(**headers):
        return service.http.get("/engines", headers=headers).status_code

    assert {status(), status(Host=f"localhost:{port}"), status(Host="[::1]"), status(Origin=service.url)} == {200}
    hosts = ("example.test", f"localhost.example.test:{port}", "example.test@localhost", "127.0.0.1.example.test")
    assert {status(Host=host) for host in hosts} == {403}
    assert {status(Origin=origin) for origin in ("null", f"http://example.test:{port}", "http://localhost:1")} == {403}
    assert service.http.post("/builds", content='{"model": "sd15"}').status_code == 415


def test_a_token_guards_all_data_and_a_remote_client_can_send_it(serve, built, shared, model):
    built()
    assert "needs a token" in run("serve", "--host", "0.0.0.0", status=2).stderr
    service = serve("--cache-dir", shared / "cache", env={"TRT_BUILD_TOKEN": "s3cret"})
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xff"}):
        paths = ("/engines", "/metrics", "/builds/0", f"/v1/blobs/{'0' * 64}.plan")
        assert {service.http.get(path, headers=headers).status_code for path in paths} == {401}
    assert {service.http.get(path).status_code for path in ("/health", "/docs", "/openapi.json")} == {200}
    pull = ("pull", model, "--gpu", "sm89", "--parts", "vae_encoder", "--remote", service.url, "--allow-unsigned")
    run(*pull, status=3)
    assert statuses(run_json(*pull, env={"TRT_BUILD_REMOTE_TOKEN": "s3cret"})) == {"vae_encoder": "pulled"}
    assert "s3cret" not in str(service.stop())


def test_no_request_names_another_path_a_plugin_or_a_remote(serve, models, model, tmp_path, monkeypatch):
    shutil.copytree(model, tmp_path / "team" / "secret")
    os.symlink(model, models / "link")
    monkeypatch.chdir(tmp_path)
    service = serve("--allow-hub", "team/*", "--no-build")
    outside = (
        str(model),
        "../team/secret",
        "my model/../../team/secret",
        "link",
        ".",
        "team/secret",
        "~",
        "other/model",
    )
    for path, extra in (("/builds", {}), ("/generate", {"prompts": ["a"]})):
        for name in (*outside, "x" * 5000):
            assert "is not a model of this server" in service.refusal(path, 400, model=name, **extra)
            for field in ({"vae": name}, {"tokenizer": name}, {"loras": [[name, 1]]}, {"controlnets": [name]}):
                assert "not inside" in service.refusal(path, 400, model="my model", **field, **extra)
        for field in ({"plugins": ["my model"]}, {"remote": service.url}, {"trust": ["a"]}, {"allow_unsigned": True}):
            assert "may not set" in service.refusal(path, 400, model="my model", **field, **extra)
        assert "cache_dir" in service.refusal(path, 422, model="my model", cache_dir="x", **extra)
    for path in ("/v1/blobs/..%2F..%2Flimit", "/v1/entries/%2E%2E/index.json", "/builds/..%2Fx"):
        assert service.http.get(path).status_code in (404, 422)
    assert not (tmp_path / "cache").exists()


@on_one_server
def test_limits_are_refused_with_their_values(service):
    order = {"model": "my model", "prompts": ["a"]}
    for change, text in (
        ({"steps": 501}, "500"),
        ({"size": 4096}, "2048"),
        ({"size": 100}, "multiple of 8"),
        ({"batch": 65}, "64"),
        ({"prompts": ["a"] * 17}, "16"),
        ({"prompts": ["a", "b"], "count": 9}, "16 images"),
    ):
        assert text in service.refusal("/generate", 400, **order | change)
    assert "1,000,000" in service.refusal("/builds", 413, model="a" * 1_000_000)
    assert "24,000,000" in service.refusal("/generate", 413, **order, negative_prompt="a" * 24_000_000)
    json = {"Content-Type": "application/json"}
    for content, status in (
        (iter([b" " * 6_000_000] * 5), 413),
        (b"{", 422),
        (b"\xff\xfe{", 400),
        (b"[" * 100_000, 400),
        (rb'{"model": "\ud800", "prompts": ["a"]}', 400),
        (rb'{"model": "my model", "prompts": ["a"], "guidance": NaN}', 400),
    ):
        response = service.http.post("/generate", content=content, headers=json)
        assert response.status_code in (status, 422) and response.json()["error"]["message"]


def test_a_port_in_use_or_a_missing_folder_gets_a_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in run("serve", "--port", taken.getsockname()[1], status=1).stderr
    assert "is not a folder" in run("serve", "--models-dir", tmp_path / "none", status=2).stderr


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(serve, built, shared):
    """Half the bodies get a real model and lose most other fields, or they would never pass the first check."""
    built()
    service = serve("--cache-dir", shared / "cache", "--no-build")
    schema, seen = schemathesis.openapi.from_url(f"{service.url}/openapi.json"), set()
    for operation in (result.ok() for result in schema.get_all_operations()):
        # The other routes that take a body pass it on to the same checks as these two.
        examples = 120 if operation.path in ("/builds", "/generate") else 15

        @settings(max_examples=examples, suppress_health_check=list(HealthCheck))
        @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]), st.booleans())
        def attempt(case, real):
            if real and isinstance(case.body, dict):
                prompt = {"prompt": "a"} if case.path.startswith("/v1/") else {"prompts": ["a"]}
                order = {} if case.path == "/builds" else prompt
                case.body = order | dict(list(case.body.items())[-2:]) | {"model": "my model", "gpu": "sm89"}
                case.body |= {"size": "8x8", "steps": 1} if order else {}
            response = case.call_and_validate(checks=[schemathesis.checks.not_a_server_error], timeout=120)
            seen.add((case.path, response.status_code))

        attempt()
    assert seen >= {("/builds", 202), ("/builds", 400), ("/builds", 422), ("/generate", 200), ("/generate", 400)}


@on_one_server
def test_long_lists_long_names_and_slow_bodies_are_refused(service):
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), timeout=60) as slow:
        slow.sendall(
            b"POST /builds HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 99\r\n\r\n{"
        )
        for body in (
            {"ranges": [None] * 150_000},
            {"ranges": [[[None] * 1000]]},
            dict.fromkeys(map(str, range(50_000))),
        ):
            assert "500 values at most" in service.refusal("/builds", 422, model="sd15", **body)
        for body in (
            {"loras": ["x.safetensors:" * 8000 + "\n"]},
            {"parts": "unet," * 100_000},
            {"revision": "a" * 9000},
        ):
            assert "8192 characters at most" in service.refusal("/builds", 400, model="sd15", **body)
        assert "100 characters" in service.refusal("/generate", 400, model="sd15", prompts=["a"], scheduler="a" * 101)
        assert slow.makefile("rb").read().startswith(b"HTTP/1.1 408")
