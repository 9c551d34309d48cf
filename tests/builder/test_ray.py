"""A real cluster of two nodes on loopback, each with a cache of its own."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from engine_builder import Spec
from engine_builder.cache.inventory import inventory
from engine_builder.cache.store import Store
from engine_builder.matrix.combinations import Combination
from engine_builder.plans.target import PORTABLE_GPUS
from tests.doubles.machine import ADA, HOPPER
from tests.support.command import run, run_json, run_process, start
from tests.support.graphs import unpack_graphs
from tests.support.other_pipelines import other_folder

NODES = Path(__file__).parents[1] / "support" / "ray_nodes.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters on Linux only")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def family(process):
    with contextlib.suppress(psutil.Error):
        return [process, *process.children(recursive=True)]
    return []


def kill(process):
    for member in family(process):
        with contextlib.suppress(psutil.Error):
            member.kill()


@pytest.fixture
def add_node(tmp_path, monkeypatch):
    # Without this file Ray asks the clouds' metadata services where it is, even with usage statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    monkeypatch.setenv("RAY_health_check_period_ms", "1500")  # a lost node is noticed in half the usual time
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # a socket's path must be short
        monkeypatch.setenv("RAY_TMPDIR", folder)
        helper = psutil.Popen([sys.executable, "-P", NODES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def add(name, env=(), **options):
            settings = dict(env) | {"TRT_BUILD_CACHE": str(tmp_path / name)}
            print(json.dumps({"env": settings, "memory": 4 * 10**9, **options}), file=helper.stdin, flush=True)
            _, address, pid = next(line for line in helper.stdout if line.startswith("started")).split()
            return address, psutil.Process(int(pid))

        yield add
        kill(helper)


def building_on(node):
    with contextlib.suppress(psutil.Error):
        return any("engine_builder.core.child" in " ".join(member.cmdline()) for member in family(node))


@pytest.mark.slow
def test_three_models_by_two_targets_survive_a_lost_worker(add_node, make_model, shared, tmp_path):
    for name in ("first", "second"):
        unpack_graphs(tmp_path / name)
    (address, _), (_, second) = add_node("first"), add_node("second")
    models, path = json.dumps([str(make_model(seed=seed)) for seed in range(3)]), tmp_path / "matrix.toml"
    path.write_text(
        f'parts = "text_encoder"\nremote = "remote"\n[matrix]\nmodels = {models}\ntargets = ["sm86", "sm89"]'
    )
    run("keygen", tmp_path / "key")
    command, remote = ("-f", path, "--ray", address, "--sign-key", tmp_path / "key"), Store(tmp_path / "remote")
    process = start(*command, "--json")
    while not (list(remote.manifest_paths()) and building_on(second)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    kill(second)
    out, err = process.communicate(timeout=300)
    counts = json.loads(out)["counts"]  # a part that was pushed just before the kill is found by its retry
    assert counts["built"] >= 5 and counts["built"] + counts["cached"] == 6, out + err
    assert sorted((item.manifest.key.kind, item.damage) for item in inventory(remote, deep=True)) == [
        ("graph", None),
        *[("plan", None)] * 6,
    ]
    assert not inventory(Store(tmp_path / "cache"))

    assert json.loads(run_process(*command, "--json").stdout)["counts"] == {"built": 0, "cached": 6, "failed": 0}
    assert run_json("pull", "-f", path, "--trust", tmp_path / "key.pub")["counts"]["pulled"] == 6

    request = (
        other_folder(shared, "qwen-image"),
        "--opt=32",
        "--gpu=sm89",
        "--precision=fp32",
        "--remote",
        remote.folder,
    )
    blocks = run_process(*request, *command[2:], "--json")
    assert {part["status"] for part in json.loads(blocks.stdout)["parts"]} == {"built"}
    elsewhere = ("--trust", tmp_path / "key.pub", "--cache-dir", tmp_path / "elsewhere")
    assert "tracing" not in run("pull", *request, *elsewhere).stderr


@pytest.mark.slow
def test_a_tensorrt_part_goes_to_its_gpu_type_and_the_worker_detects_the_target(
    add_node, machine, model, tmp_path, monkeypatch
):
    """Only the second node has the doubles of a GPU and of TensorRT."""
    machine.install_tensorrt()
    doubles = {name: os.environ[name] for name in ("PRETEND_MACHINE", "PYTHONPATH")}
    for name in doubles:
        monkeypatch.delenv(name)
    address, _ = add_node("first")
    add_node("second", doubles, num_gpus=1, resources={"accelerator_type:L4": 1})
    for name in ("first", "second"):
        unpack_graphs(tmp_path / name)
    path = tmp_path / "matrix.toml"
    path.write_text('parts = "vae_encoder"\nremote = "remote"\n[matrix]\ntargets = ["tensorrt:A100", "tensorrt:L4"]')
    done = run_process(model, "-f", path, "--ray", address, "--allow-unsigned", "--ray-wait", 3, "--json", status=1)
    unsupported_gpu_message, served = json.loads(done.stdout)["parts"]
    assert "No node has a GPU of type A100" in unsupported_gpu_message["error"]
    assert (served["status"], served["target"]) == ("built", ADA["name"]), served
    assert served["key"] in {item.key for item in inventory(Store(tmp_path / "remote"))}


def test_with_no_target_a_workers_own_gpu_does_not_change_the_plan(machine):
    from engine_builder.matrix import ray_cluster, ray_tasks

    machine.set(gpus=[HOPPER])
    assert ray_tasks.find_target(ray_cluster.for_workers(Combination(Spec("sd15"))).spec).capabilities == PORTABLE_GPUS


def test_what_ray_needs_is_checked_first(tmp_path):
    closed = f"127.0.0.1:{free_port()}"
    assert "--remote URL" in run("sd15", "--ray", closed, status=2).stderr
    request = ("sd15", "--remote", tmp_path / "remote")
    assert "--sign-key" in run(*request, "--ray", closed, status=2).stderr
    assert "HOST:PORT" in run(*request, "--allow-unsigned", "--ray", "localhost", status=2).stderr
    assert "Cannot reach Ray" in run_process(*request, "--allow-unsigned", "--ray", closed, status=1).stderr
