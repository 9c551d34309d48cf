"""The interface as lines of text. ``interface.txt`` pins those that the user docs show."""

import inspect
import json
import shutil

from PIL import Image

import engine_builder as eb
from engine_builder.cli.main import commands
from tests.released.archives import unpack
from tests.released.keys import pretend_rtx
from tests.support.command import run_json
from tests.support.service import Service
from tests.support.transformers import stock

ORDER = ("--size", 64, "--steps", 1, "--prompt", "a cat")


def signature(name, function):
    """A parameter keeps its default, and its place unless it must be named. A new one must be optional."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    yield f"{name} needs {[parameter.name for parameter in parameters if parameter.default is parameter.empty]}"
    for place, parameter in enumerate(parameters):
        is_plain = isinstance(parameter.default, str | int | tuple | None)
        yield f"{name} takes {parameter.name}" + (f"={parameter.default!r}" if is_plain else "")
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} in place {place}"


def members(label, value):
    for name in (name for name in dir(value) if not name.startswith("_")):
        yield f"{label}.{name}"
        if inspect.ismethod(member := getattr(value, name)):
            yield from signature(f"{label}.{name}", member)


def library(bundle, cache):
    for name in eb.__all__:
        value = getattr(eb, name)
        yield name
        if inspect.isfunction(value) or name in ("Spec", "Event", "InMemory"):
            yield from signature(name, value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            yield f"{name} exits with {value.exit_status}"
    engines = eb.open_bundle(bundle, cache_dir=cache)
    engine = engines["unet"]
    values = {"Engines": engines, "Engine": engine, "Spec": engines.spec, "Event": eb.Event("note")}
    values |= {"target": engine.target, "tensor": engine.inputs[0]}
    values["weight_input"] = engine.weight_inputs[0]
    values["Explanation"] = eb.explain(eb.Spec("sd15", swappable=True), cache)["unet"]
    with engines.load("onnx") as loaded:
        values |= {"loaded": loaded, "part": loaded["unet"]}
        for label, value in values.items():
            yield from members(label, value)
    yield from tensors(engines)


def tensors(engines):
    for part, engine in engines.items():
        yield from (f"{part} has {tensor.name} {list(tensor.dims)}" for tensor in (*engine.inputs, *engine.outputs))


def transformer_library(bundle, cache):
    engines = eb.open_bundle(bundle, cache_dir=cache)
    yield from tensors(engines)
    with engines.load("onnx") as loaded, loaded.attach(stock(bundle)) as attachment:
        yield from members("Attachment", attachment)


def weight_inputs(label, bundle, cache):
    """Yield what a program with its own runtime reads to bind the weights of a stored plan."""
    (engine,) = eb.open_bundle(bundle, cache_dir=cache).values()
    for weight in engine.weight_inputs:
        layout = (list(weight.shape), weight.channels_last, weight.rows, weight.form, weight.dtype(engine.precision))
        yield f"{label} binds {weight.name} from {list(weight.sources)} as {layout}"
    yield f"{label} is {engine.quantization} in {engine.precision}"


def flags():
    for name in commands.list_commands(None):
        for option in commands.get_command(None, name).params:
            yield from (f"trt-build {name} {flag}" for flag in option.opts if flag.startswith("-"))


def fields(label, value):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield f"{label}.{name}"
            yield from fields(f"{label}.{name}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from fields(f"{label}[]", inner)


def command_output(bundle, cache, work):
    (work / "matrix.toml").write_text('swappable = true\n[matrix]\nmodels = ["sd15"]')
    request = (bundle, "--swappable", "--parts", "text_encoder", "--min", 64, "--max", 128, "--gpu", "sm89")
    remote = ("--remote", work / "remote", "--allow-unsigned")
    cpu = ("--runtime", "onnx")
    pretend_rtx(work)
    copy = shutil.copytree(cache, work / "cache copy")
    for label, args in {
        "build": (*request, "--no-build"),
        "dry run": (*request, "--dry-run"),
        "matrix": ("-f", work / "matrix.toml", "--dry-run"),
        "why": ("why", *request, "--gpu", "sm86"),
        "ls": ("ls",),
        "doctor": ("doctor",),
        "verify": ("verify",),
        "numerics": ("verify", *request, "--numerics", "--no-build", *cpu),
        "bundle": ("bundle", *request, "--no-build", "--no-weights", "--out", work / "new"),
        "push": ("push", *request, *remote, "--no-build"),
        "pull": ("pull", *request, *remote),
        "why at a remote": ("why", *request, *remote),
        "ls at a remote": ("ls", *remote[:2]),
        "gc at a remote": ("gc", *remote[:2], "--older-than", "1d"),
        "verify a bundle": ("verify", bundle),
        "collection": (bundle, "sd15", "--dry-run"),
        "inspect": ("inspect", *request),
        "bench": ("bench", bundle, *cpu, "--sizes", 64, "--steps", 1, "--compare", "none"),
        "generate": ("generate", bundle, *cpu, *ORDER, "--out", "made.png"),
        "pin": ("pin", "model"),
        "unpin": ("pin", "model", "--remove"),
        "rm": ("rm", "model"),
        "gc": ("gc",),
    }.items():
        yield from fields(label, run_json(*args, "--cache-dir", copy, cwd=work))
    yield from fields("keygen", run_json("keygen", work / "key"))
    yield from fields("failure", run_json("absent model", status=2))
    yield from fields("png", json.loads(Image.open(work / "made.png").text["trt-build"]))


def routes(cache):
    service = Service("--cache-dir", cache)
    try:
        schema, metrics = service.http.get("/openapi.json").json(), service.http.get("/metrics").text
    finally:
        service.stop()
    yield from (f"{method} {path}" for path, methods in schema["paths"].items() for method in methods)
    for name, body in schema["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in body["properties"])
    yield from (line for line in metrics.splitlines() if line.startswith("# TYPE"))


def interface(work):
    """Return every line, from the stored archives as this code opens them."""
    swappable, transformer, split = (unpack(name, work / name) for name in ("swappable", "transformer", "split"))
    bundle, cache = swappable / "bundle", swappable / "cache"
    return {
        *library(bundle, cache),
        *transformer_library(transformer / "bundle", cache),
        *weight_inputs("stored transformer", transformer / "bundle", cache),
        *weight_inputs("stored split unet", split / "bundle", cache),
        *flags(),
        *command_output(bundle, cache, work),
        *routes(cache),
    }
