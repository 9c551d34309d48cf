"""All that a program can rely on, as lines of text. A later release may add lines, and may drop none."""

import inspect
import json
import shutil

from PIL import Image

import engine_builder as eb
from engine_builder.cli.main import commands
from tests.released.keys import pretend_rtx
from tests.support.command import run_json
from tests.support.service import Service

ORDER = ("--size", 64, "--steps", 1, "--prompt", "a cat")


def signature(name, function):
    """A parameter keeps its default, and its place unless it must be named. A new one must be optional."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    yield f"{name} needs {[each.name for each in parameters if each.default is each.empty]}"
    for place, each in enumerate(parameters):
        is_plain = isinstance(each.default, str | int | tuple | None)
        yield f"{name} takes {each.name}" + (f"={each.default!r}" if is_plain else "")
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} in place {place}"


def members(label, value):
    for name in (name for name in dir(value) if not name.startswith("_")):
        yield f"{label}.{name}"
        if inspect.ismethod(member := getattr(value, name)):
            yield from signature(f"{label}.{name}", member)


def library(bundle, cache):
    for name in eb.__all__:
        value = getattr(eb, name)
        yield name
        if inspect.isfunction(value) or name in ("Spec", "Event"):
            yield from signature(name, value)
        elif issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            yield f"{name} exits with {value.exit_status}"
    engines = eb.open_bundle(bundle, cache_dir=cache)
    engine = engines["unet"]
    values = {"Engines": engines, "Engine": engine, "Spec": engines.spec, "Event": eb.Event("note")}
    values |= {"target": engine.target, "tensor": engine.inputs[0], "range": engine.profiles[0]["batch"]}
    values |= {"weight_input": engine.weight_inputs[0], "lora": eb.Spec("sd15", loras=["a"]).loras[0]}
    values["Explanation"] = eb.explain(eb.Spec("sd15", swappable=True), cache)["unet"]
    with engines.load("onnx") as loaded:
        values |= {"loaded": loaded, "part": loaded["unet"]}
        for label, value in values.items():
            yield from members(label, value)
    for part, engine in engines.items():
        yield from (f"{part} has {tensor.name} {list(tensor.dims)}" for tensor in (*engine.inputs, *engine.outputs))


def flags():
    for name in commands.list_commands(None):
        for option in commands.get_command(None, name).params:
            if option.param_type_name == "option":
                default = f" = {option.default!r}" if isinstance(option.default, str | float | int) else ""
                traits = [trait for trait in ("is_flag", "multiple", "required") if getattr(option, trait)]
                yield from (f"trt-build {name} {flag}{default} {traits}" for flag in option.opts)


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
        yield from (f"{name}.{field} = {about.get('default')!r}" for field, about in body["properties"].items())
        if name.endswith("Body"):
            yield f"{name} needs {body['required']}"
    yield from (line for line in metrics.splitlines() if line.startswith("# TYPE"))


def interface(stored, work):
    """``stored`` is the swappable archive, unpacked."""
    bundle, cache = stored / "bundle", stored / "cache"
    return {*library(bundle, cache), *flags(), *command_output(bundle, cache, work), *routes(cache)}
