"""Tests share small models, their stored graphs and one cache of plans. Plans are built for real."""

import os
import shutil
import socket

import filelock
import pytest
from hypothesis import settings
from msgspec.structs import replace

os.environ |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "1"}
os.environ |= dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
for name in [name for name in os.environ if name.startswith(("AWS_", "TRT_BUILD_", "RAY_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers already fill the cores
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")

import engine_builder as eb  # noqa: E402
from engine_builder.cache.store import Store  # noqa: E402
from tests.doubles.machine import Machine  # noqa: E402
from tests.support.graphs import unpack_graphs  # noqa: E402
from tests.support.hub import Hub, serving  # noqa: E402
from tests.support.stages import small_spec, stages_here  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        for item in items:
            if item.get_closest_marker("slow") and not item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="slow: add --slow to run it"))


def seed_once(folder):
    """Put the stored graphs into a cache that other workers may be using."""
    with filelock.FileLock(f"{folder}.lock"):
        return Store(folder) if folder.exists() else unpack_graphs(folder)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all xdist workers see. Its ``cache`` starts with the stored graphs."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
    seed_once(folder / "cache")
    return folder


@pytest.fixture(scope="session")
def graphs(shared):
    """A cache that holds the stored graphs and nothing else."""
    return seed_once(shared / "graphs")


@pytest.fixture(scope="session")
def make_model(shared):
    from tests.support.models import write_folder

    def make(kind="tiny", seed=0):
        folder = shared / f"{kind}-{seed}"
        with filelock.FileLock(f"{folder}.lock"):
            return folder if folder.exists() else write_folder(folder, kind, seed)

    return make


@pytest.fixture(scope="session")
def model(make_model):
    return make_model()


@pytest.fixture
def model_copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "my model 1.5")


@pytest.fixture(scope="session")
def built(shared, model):
    """Builds into a cache that all tests share and none damages."""

    def build(source=model, **options):
        with stages_here():
            return eb.ensure(small_spec(source, **options), shared / "cache")

    return build


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's caches or token, and the Hub is a loopback port where nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("TRT_BUILD_CACHE", str(tmp_path / "cache"))
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        yield


@pytest.fixture
def double_cache(shared):
    """The cache that tests on the pretend machine share. Its plans were built through the doubles."""
    return seed_once(shared / "cache-double").folder


@pytest.fixture
def store(tmp_path):
    """This test's own cache, holding the stored graphs and no plans."""
    return unpack_graphs(tmp_path / "cache")


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    with serving(hub.handler()) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield hub


@pytest.fixture
def machine(shared, tmp_path, monkeypatch):
    """A pretend machine with one GPU, for this process and its children."""
    with Machine(tmp_path / "machine", shared / "recordings", monkeypatch) as machine:
        yield machine


@pytest.fixture
def small_single_file(make_model, monkeypatch):
    """Single files are recognized by their family's published sizes, so the family is shrunk to a small model's."""

    from safetensors.torch import load_file

    from engine_builder.models.checkpoints.folder import read_architecture
    from engine_builder.models.families.registry import FAMILIES
    from tests.models.test_single_files import to_single_file
    from tests.support.models import CONFIGS, weights_path

    def make(alias, kind):
        folder = make_model(kind)
        networks = read_architecture(folder, kind).networks
        for other in list(FAMILIES):
            if other != alias:
                monkeypatch.delitem(FAMILIES, other)
        monkeypatch.setitem(FAMILIES, alias, replace(FAMILIES[alias], networks=networks))
        weights = {name: load_file(weights_path(folder, name)) for name in CONFIGS[kind]}
        return folder, to_single_file(
            alias, networks, lambda part, name, shape: weights["vae" if "vae" in part else part][name]
        )

    return make
