import os

import pytest

import engine_builder as eb
from tests.support.command import run


@pytest.fixture
def key(tmp_path):
    run("keygen", tmp_path / "team key")
    return tmp_path / "team key"


@pytest.fixture
def pushed(built, shared, model, key, tmp_path):
    """A folder remote with one signed plan, and a request that trusts the signer."""
    built()
    spec = eb.Spec(model, parts="vae_encoder", gpu="sm89", remote=tmp_path / "remote", trust=[f"{key}.pub"])
    assert eb.push(spec, shared / "cache", sign_key=key) == {"vae_encoder": True}
    return spec


@pytest.fixture
def s3(monkeypatch):
    """moto's server, or the one at TEST_S3_ENDPOINT. The credentials are static, so none are looked for."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = os.environ.get("TEST_S3_ENDPOINT") or f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    settings = {"ENDPOINT_URL": endpoint, "ALLOW_HTTP": "true", "REGION": "us-east-1"}
    for name, value in (settings | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket = f"plans-{os.urandom(4).hex()}"
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket=bucket)
    yield f"s3://{bucket}/team a"
    server.stop()
