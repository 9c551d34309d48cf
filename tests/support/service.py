"""A real server process with a client for it, and the service's queue alone in the test's own process."""

import asyncio
import contextlib
import json
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from engine_builder.cache.store import Store
from engine_builder.server.bodies import GenerateBody
from engine_builder.server.build_queue import BuildQueue
from engine_builder.server.catalogue import Catalogue
from engine_builder.server.configuration import Configuration
from engine_builder.server.generation_queue import GenerationQueue
from engine_builder.server.generation_state import Generation
from engine_builder.server.metrics import Metrics
from tests.support.command import start


def until(ready):
    deadline = time.monotonic() + 120
    while not ready():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def configuration(models_dir, **changes):
    settings = {"host": "127.0.0.1", "port": 0, "token": None, "sign_key": None, "allow_hub": (), "runtime": "onnx"}
    settings |= {"no_build": True, "max_builds": 1, "max_queue": 1, "max_loaded": 1, "log": print, "cache_dir": None}
    return Configuration(models_dir=models_dir, **settings | changes)


@contextlib.contextmanager
def generation_queue(config):
    """Yield a function that answers a body as ``/generate`` does.

    It adds the ``parts`` that torch loaded for this request, and the number of ``models`` that are in memory.
    """
    metrics = Metrics(Store(config.cache_dir))
    queue = GenerationQueue(config, BuildQueue(config, metrics), Catalogue(config), metrics)

    def generate(**body):
        events = []
        generation = Generation("id")
        record = generation.record
        generation.record = lambda event: (events.append(event), record(event))
        result = asyncio.run(queue.generate(GenerateBody(**body), generation))
        loaded = {event.part for event in events if event.stage == "load"}
        return result | {"parts": loaded, "models": len(queue._loaded_models)}

    try:
        for model in config.preload:
            asyncio.run(queue.preload(model))
        yield generate
    finally:
        queue.close(0)


class Service:
    def __init__(self, *args, env=None):
        self.process = start("serve", "--port", 0, "--runtime", "onnx", *args, env=env)
        self.url, self.lines = json.loads(self.process.stderr.readline())["listening"], []
        self._reader = threading.Thread(target=lambda: [self.lines.append(line) for line in self.process.stderr])
        self._reader.start()
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def openai(self, token="none"):
        """Return OpenAI's own client. It checks each answer against the types of the published specification."""
        import openai

        http_client = openai.DefaultHttpxClient(trust_env=False)
        settings = {"http_client": http_client, "max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=token, **settings)

    def post(self, path, status=None, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == (status or (202 if path in ("/builds", "/generations") else 200)), response.text
        return response.json()

    def refusal(self, path, status, **body):
        return self.post(path, status, **body)["error"]["message"]

    def events(self, build, route="builds", **headers):
        with self.http.stream("GET", f"/{route}/{build['id']}/events", headers=headers) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield from (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))

    def finish(self, build):
        return list(self.events(build))[-1]

    def state(self, build):
        return self.http.get(f"/builds/{build['id']}").json()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"trt_build_{name}" and labels.items() <= s.labels.items())

    def stop(self):
        """Returns the log, in which every line must be JSON and none may hold a traceback."""
        self.process.terminate()
        self.process.wait(60)
        self._reader.join()
        self.process.stdout.close()
        self.process.stderr.close()
        self.http.close()
        strays = [line for line in self.lines if "Traceback" in line or not line.startswith("{")]
        assert not strays, strays
        return [json.loads(line) for line in self.lines]
