"""UNets and VAEs in a real ComfyUI. The right image is that of the same workflow without them."""

import json
import re
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.comfyui.files import UNETS
from tests.comfyui.host import RUN, Node
from tests.released.nodes import node_lines

pytestmark = [pytest.mark.xdist_group("comfyui"), pytest.mark.slow]
NEEDS_MODEL_FILES = True
ON_A_PLAN = "on ONNX Runtime (the CPU's stand-in for TensorRT)"
LEAST_PSNR = 35
RANGES = {"min_size": 64, "opt_size": 64, "max_size": 128}
QUICK = Node("VAELoader", vae_name="quick.safetensors")
STOCK = Node("VAELoader", vae_name="stock.safetensors")
PICTURE = Node("Picture", seed=0, width=72, height=64)
EMPTY = Node("EmptyLatentImage", width=72, height=64, batch_size=1)
EXAMPLES = Path(__file__).parents[2] / "example_workflows"
RELEASED = Path(__file__).parents[1] / "released/second"


def model(name="sd1"):
    return Node("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default")


def fast(model, **settings):
    return Node("TrtBuildModel", model=model, **RANGES | settings)


def plain(model, **settings):
    return model


def lora(model, name, kind="LoraLoaderModelOnly"):
    return Node(kind, model=model, lora_name=f"{name}.safetensors", strength_model=1.0)


def prompts(name="sd1", lengths=(77, 77)):
    width = UNETS[name].cross_attention_dim
    return [Node("Prompt", seed=seed, tokens=tokens, width=width) for seed, tokens in enumerate(lengths)]


def sample(model, conds=None, latent=EMPTY, denoise=1.0):
    positive, negative = conds or prompts()
    settings = {"seed": 1, "steps": 3, "cfg": 3.0, "sampler_name": "euler", "scheduler": "normal", "denoise": denoise}
    latent = Node("Fresh", value=latent, run=RUN)
    return Node("KSampler", model=model, positive=positive, negative=negative, latent_image=latent, **settings)


def draw(*args, **options):
    return Node("VAEDecode", samples=sample(*args, **options), vae=QUICK)


def controlled(name="edges", end=1.0, conds=None):
    positive, negative = conds or prompts()
    network = Node("ControlNetLoader", control_net_name=f"{name}.safetensors")
    settings = {"image": PICTURE, "strength": 0.8, "start_percent": 0.0, "end_percent": end}
    applied = Node("ControlNetApplyAdvanced", positive=positive, negative=negative, control_net=network, **settings)
    return applied[0], applied[1]


def inpainting(node):
    positive, negative = prompts()
    given = {"vae": QUICK, "pixels": PICTURE, "mask": PICTURE[1], "noise_mask": True}
    conds = Node("InpaintModelConditioning", positive=positive, negative=negative, **given)
    return draw(node(model("inpaint")), (conds[0], conds[1]), conds[2])


def hires(node):
    larger = Node("LatentUpscaleBy", samples=sample(node(model())), upscale_method="bilinear", scale_by=1.5)
    return draw(node(model()), latent=larger, denoise=0.6)


def v_prediction(model):
    return Node("ModelSamplingDiscrete", model=model, sampling="v_prediction", zsnr=False)


def psnr(one, other):
    assert one.error is other.error is None, (one.log + other.log)[-4000:]
    assert one.value.std() > 0.02
    return float(-10 * (one.value - other.value).square().mean().log10())


CASES = {
    "sd1": lambda node: draw(node(model())),
    "another checkpoint": lambda node: draw(node(model("sd1-other"))),
    "sd2 v-prediction": lambda node: draw(v_prediction(node(model("sd2"))), prompts("sd2")),
    "sdxl": lambda node: draw(node(model("sdxl")), prompts("sdxl")),
    "inpainting": inpainting,
    "long prompts": lambda node: draw(node(model()), prompts(lengths=(231, 231))),
    "unequal prompts": lambda node: draw(node(model()), prompts(lengths=(231, 154))),
    "two controlnets": lambda node: draw(node(model()), controlled(end=0.4, conds=controlled(end=0.7))),
    "hires fix": hires,
    "batch": lambda node: draw(node(model()), latent=Node("RepeatLatentBatch", samples=EMPTY, amount=5)),
    "lora before": lambda node: draw(node(lora(model(), "a"))),
    "loras after": lambda node: draw(lora(lora(node(model()), "loha"), "b")),
    "merge": lambda node: draw(node(Node("ModelMergeSimple", model1=model(), model2=model("sd1-other"), ratio=0.4))),
    "low memory": lambda node: draw(node(Node("LowMemory", model=lora(model(), "a"), run=RUN))),
    "scaled fp8 weights": lambda node: draw(node(lora(model("sd1-scaled"), "a"))),
    "fp8 weights": lambda node: draw(node(Node("UNETLoader", unet_name="sd1.safetensors", weight_dtype="fp8_e4m3fn"))),
}


@pytest.mark.parametrize("case", CASES)
def test_the_image_is_comfyuis_own_and_the_plan_made_it(host, case):
    theirs, ours = (host.run(CASES[case](node)) for node in (plain, fast))
    assert psnr(ours, theirs) >= LEAST_PSNR
    assert ours.calls["unet"] >= 3 and "torch unet" not in ours.calls and "unet" not in theirs.calls
    assert "missing" not in theirs.log.lower()
    assert ours.status == f"The model ran {ON_A_PLAN} in fp16, with the plan's own attention."
    if case not in ("sd1", "hires fix", "batch", "fp8 weights"):  # or the case would prove nothing
        assert psnr(ours, host.run(draw(model()))) < LEAST_PSNR


def test_loras_come_and_go_exactly_with_no_build(host):
    base = host.run(draw(fast(model())))
    a, b, again = (host.run(draw(fast(lora(model(), name)))) for name in "aba")
    none = host.run(draw(fast(model())))
    assert torch.equal(a.value, again.value) and torch.equal(base.value, none.value)
    assert max(psnr(a, b), psnr(a, base), psnr(b, base)) < LEAST_PSNR
    assert "Building" not in a.log + b.log + again.log + none.log


def test_other_branches_get_the_model_as_it_was(host):
    before = host.run(draw(lora(model(), "b")))
    both = host.run(Node("ImageBatch", image1=draw(lora(fast(model()), "a")), image2=draw(lora(model(), "b"))))
    after = host.run(draw(lora(model(), "b")))
    assert both.calls["unet"] == both.calls["torch unet"] == 3
    assert torch.equal(both.value[1:], before.value) and torch.equal(after.value, before.value)


def hooked():
    hooks = Node("CreateHookLora", lora_name="a.safetensors", strength_model=1.0, strength_clip=1.0)
    positive, negative = prompts()
    settings = {"strength": 1.0, "set_cond_area": "default", "hooks": hooks}
    return Node("ConditioningSetProperties", cond_NEW=positive, **settings), negative


PATCHES = {
    "FreeU_V2": lambda model: draw(Node("FreeU_V2", model=model, b1=1.3, b2=1.4, s1=0.9, s2=0.2)),
    "PerturbedAttentionGuidance": lambda model: draw(Node("PerturbedAttentionGuidance", model=model, scale=3.0)),
    "bypass LoRA": lambda model: draw(lora(model, "a", "LoraLoaderBypassModelOnly")),
    "hooks": lambda model: draw(model, hooked()),
    "T2I-Adapter": lambda model: draw(model, controlled("t2i")),
    "1386 tokens": lambda model: draw(model, prompts(lengths=(1386, 1386))),
}


@pytest.mark.parametrize("name", PATCHES)
def test_what_a_plan_cannot_honour_is_named_and_runs_in_torch_or_stops(host, name):
    theirs, ours = (host.run(PATCHES[name](node(model()))) for node in (plain, fast))
    assert psnr(ours, theirs) >= LEAST_PSNR and ours.calls["torch unet"] >= 3
    assert re.search(f"runs in torch, because .*{name}", ours.status)
    stopped = host.run(PATCHES[name](fast(model(), if_unsupported="stop")))
    assert name in stopped.error and f"Stopped. {stopped.error.strip()}" in stopped.status
    again = host.run(draw(fast(model())))
    assert "torch unet" not in again.calls and name not in again.status


def test_a_size_outside_the_ranges_stops_or_builds_and_can_be_cancelled(host):
    wide = Node("EmptyLatentImage", width=136, height=64, batch_size=1)
    stopped = host.run(draw(fast(model(), if_outside="stop"), latent=wide))
    assert "width 136 is outside 64..128" in stopped.error and stopped.status.startswith("Stopped. The width 136")
    assert "min_size 128 is above opt_size 64" in host.run(draw(fast(model(), min_size=128))).error
    builds = host.log().count("Building a plan")

    def cancel():
        host.wait(lambda: host.log().count("Building a plan") > builds)
        host.client.post("/interrupt")

    cancelled = host.run(draw(fast(model()), latent=wide), cancel)
    assert (cancelled.error, cancelled.status) == ("execution_interrupted", "The run was cancelled.")
    ours = host.run(draw(fast(model()), latent=wide))
    assert psnr(ours, host.run(draw(model(), latent=wide))) >= LEAST_PSNR
    assert any("a side of 136 is outside 64..128. The new plan takes 64..512" in text for text in ours.statuses)
    percentages = [int(value) for value in re.findall(r"BAR (\d+) of 100", ours.log)]
    assert percentages == sorted(percentages) and 0 < percentages[0] < percentages[-1] == 100
    assert "Building" not in ours.status


def test_a_failed_build_falls_back_once_and_names_a_setting(host, sabotaged):
    theirs = host.run(draw(model()))
    first, second = (host.run(draw(sabotaged(fast(model(), max_size=768), "build"))) for _ in range(2))
    assert torch.equal(first.value, theirs.value) and first.status == second.status
    assert "could not be built" in first.status and "Lower max_size" in first.status
    assert "doctor" not in first.status
    assert (first.calls["failed build"], second.calls.get("failed build")) == (1, None)


@pytest.mark.parametrize(("fault", "error"), [("numbers", "0.1"), ("nan", "inf")])
def test_a_plan_that_does_not_match_torch_is_not_used(host, sabotaged, fault, error):
    theirs = host.run(draw(model(), controlled()))
    ours = host.run(draw(sabotaged(fast(model()), fault), controlled()))
    assert torch.equal(ours.value, theirs.value) and f"(the relative error is {error})" in ours.status
    assert ours.calls["checking"] == ours.calls["unet"] == 1


def test_a_plan_is_compared_with_torch_only_once(host):
    host.run(draw(fast(model())))
    assert "checking" not in host.run(draw(fast(model("sd1-other")))).calls


def test_the_faster_of_a_plan_and_torch_runs_and_the_times_are_remembered(host, sabotaged):
    def run(gpu, torch_ms, plan_ms):
        return host.run(draw(sabotaged(fast(model(), if_unsupported="stop"), f"times {gpu} {torch_ms} {plan_ms}")))

    assert (
        run("quick", 3, 2).status
        == f"The model ran {ON_A_PLAN} in fp16, with the plan's own attention, 1.50x as fast as torch."
    )
    slower, remembered = run("slow", 2, 3), run("slow", 9, 1)
    assert slower.status == "This model runs in torch, because torch is faster on this GPU (2 ms against 3 ms)."
    assert (remembered.status, remembered.calls.keys()) == (slower.status, {"torch unet", "torch vae_decoder"})


def test_a_plan_that_cannot_fit_is_refused_before_any_build_or_eviction(host, sabotaged):
    def run(fault, **settings):
        result = host.run(sample(sabotaged(fast(model(), **settings), fault)))
        assert "runs in torch, because a plan needs" in result.status and "unet" not in result.calls
        return result

    assert "Building" not in run("memory 1e6 1e6", max_size=256).log
    host.run(draw(fast(model(), max_size=120)))
    unload_models(host)
    late, remembered = (run("memory 1e12 1e6", max_size=120) for _ in range(2))
    assert "load TensorRT" in late.log and "load TensorRT" not in remembered.log
    assert host.run(sample(sabotaged(fast(model(), max_size=120), "memory 2e12 2e12"))).calls["unet"]


def test_a_merge_that_drops_the_node_is_not_silent(host):
    host.run(draw(fast(model("sd1-other"))))
    merged = host.run(draw(Node("ModelMergeSimple", model1=model(), model2=fast(model("sd1-other")), ratio=0.4)))
    assert "unet" not in merged.calls and re.fullmatch("Not used in this run.*A merge drops.*", merged.status)


def test_a_status_says_only_what_is_true_of_its_run(host):
    workflow = draw(fast(model("sd1-other")))
    assert not any("merge" in status for status in host.run(workflow).statuses)
    too_wide = Node("EmptyLatentImage", width=2056, height=64, batch_size=1)
    stopped = host.run(draw(fast(model(), if_outside="stop", if_unsupported="stop"), latent=too_wide))
    assert stopped.status.startswith("Stopped.") and "up to 2048" in stopped.status and "max_size" not in stopped.status
    guided = host.run(draw(Node("PerturbedAttentionGuidance", model=fast(model()), scale=3.0)))
    assert guided.status.startswith("This model runs in torch") and "\n" not in guided.status


def test_a_wider_plan_that_fails_does_not_advise_a_lower_max_size(host, sabotaged):
    wide = Node("EmptyLatentImage", width=1032, height=64, batch_size=1)
    failed = host.run(draw(sabotaged(fast(model(), max_size=256), "build"), latent=wide))
    assert "Make the image smaller than 256" in failed.status and "max_size" not in failed.status


def test_a_small_area_needs_one_build_and_never_stops_a_run(host):
    positive, negative = prompts("sd2")
    area = Node("ConditioningSetAreaPercentage", conditioning=positive, width=0.4, height=0.5, x=0, y=0, strength=1)
    conds = Node("ConditioningCombine", conditioning_1=positive, conditioning_2=area), negative
    theirs, ours = (
        host.run(draw(node(model("sd2"), if_outside="stop", max_size=136), conds)) for node in (plain, fast)
    )
    assert psnr(ours, theirs) >= LEAST_PSNR and ours.log.count("trt-build: Building") == 1
    assert "torch unet" not in ours.calls


def unload_models(host):
    """ComfyUI answers at once and unloads later, so wait until it has."""
    host.client.post("/free", json={"unload_models": True})
    host.wait(lambda: not host.run(PICTURE).weights)


def test_the_memory_manager_counts_our_weights_and_frees_them(host):
    unload_models(host)
    first = host.run(draw(fast(model())))
    assert first.loaded["TensorRT"] >= first.weights == UNETS["sd1"].weight_bytes("fp16")
    assert "BaseModel" not in first.loaded
    assert host.run(draw(fast(model()), controlled())).weights == first.weights
    unload_models(host)
    assert torch.equal(host.run(draw(fast(model()))).value, first.value)


def fast_vae(vae, least=8, **settings):
    return Node("TrtBuildVae", vae=vae, min_size=least, opt_size=64, max_size=128, **settings)


def round_trip(vae, tiled=False):
    tiles = {"tile_size": 64, "overlap": 0, "temporal_size": 64, "temporal_overlap": 8} if tiled else {}
    latent = Node("VAEEncode", pixels=Node("Fresh", value=PICTURE, run=RUN), vae=vae)
    return Node("VAEDecode" + "Tiled" * tiled, samples=latent, vae=vae, **tiles)


@pytest.mark.parametrize("tiled", [True, False])
def test_the_vae_encodes_and_decodes_as_comfyui_does(host, tiled):
    theirs, ours = (host.run(round_trip(node(STOCK, least=64, if_outside="stop"), tiled)) for node in (plain, fast_vae))
    assert psnr(ours, theirs) >= LEAST_PSNR
    ours.calls.pop("checking", None)
    assert ours.calls == {name.removeprefix("torch "): count for name, count in theirs.calls.items()}
    assert ours.log.count("trt-build: Building a plan for vae_decoder") <= 1
    assert ours.status.splitlines() == [f"The VAE {done} {ON_A_PLAN} in fp32." for done in ("encoded", "decoded")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "frames"), [("Wan 2.1", 5), ("Wan 2.1", 1), ("Wan 2.2", 1)])
def test_any_other_vae_is_captured(host, name, frames):
    def clip(vae):
        pixels = Node("RepeatImageBatch", image=Node("Picture", seed=0, width=64, height=48), amount=frames)
        return host.run(
            Node("VAEDecode", samples=Node("VAEEncode", pixels=Node("Fresh", value=pixels, run=RUN), vae=vae), vae=vae)
        )

    vae = Node("SmallVae", name=name)
    theirs, ours = clip(vae), clip(Node("TrtBuildVae", vae=vae, if_unsupported="stop"))
    assert ours.error is None and len(ours.value) == frames and psnr(ours, theirs) >= LEAST_PSNR
    expected = [f"The VAE's {half} ran {ON_A_PLAN} in fp32, with split attention." for half in ("encoder", "decoder")]
    assert ours.status.splitlines() == expected
    again = clip(Node("TrtBuildVae", vae=vae, if_unsupported="stop"))
    assert "checking" in ours.calls and set(again.calls) == {"block"}, "only the first run also decodes in torch"


def test_a_later_patch_to_the_vae_is_seen(host):
    theirs, ours = (host.run(round_trip(Node("Seamless", vae=node(QUICK)))) for node in (plain, fast_vae))
    assert torch.equal(ours.value, theirs.value) and "circular padding" in ours.log
    assert "circular" in host.run(round_trip(Node("Seamless", vae=fast_vae(QUICK, if_unsupported="stop")))).error


@pytest.mark.parametrize("alias", ["flux-dev", "flux2-klein"])
def test_the_vae_of_a_transformer(host, alias):
    def image(vae):
        latent = Node(
            "VAEEncode", pixels=Node("Fresh", value=Node("Picture", seed=0, width=80, height=64), run=RUN), vae=vae
        )
        return host.run(Node("VAEDecode", samples=latent, vae=vae))

    vae = Node("VAELoader", vae_name=f"{alias}.safetensors")
    theirs, ours = image(vae), image(fast_vae(vae, 16))
    assert psnr(ours, theirs) >= LEAST_PSNR and "missing" not in theirs.log.lower()
    assert ours.calls == {"vae_encoder": 1, "vae_decoder": 1, "checking": 2}


def as_prompt(workflow, known):
    """What the browser sends for a saved workflow."""
    links = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    graph = {}
    for node in workflow["nodes"]:
        if node["type"] == "Note":
            continue
        inputs = {each["name"]: links[each["link"]] for each in node["inputs"]}
        declared, values = known[node["type"]]["input"], iter(node["widgets_values"])
        for name, (kind, *details) in (declared["required"] | declared.get("optional", {})).items():
            if isinstance(kind, list) or kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"):
                inputs[name] = next(values)
                if details and details[0].get("control_after_generate"):
                    next(values)
        assert next(values, None) is None
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return graph


def test_every_released_node_and_input_stands(host):
    assert set((RELEASED / "nodes.txt").read_text().splitlines()) - node_lines(host) == set()


@pytest.mark.parametrize("name", ["TrtBuildModel", "TrtBuildVae"])
def test_each_node_has_a_help_page_that_explains_every_setting(host, name):
    page = host.client.get(f"/extensions/trt-build/docs/{name}.md").text
    inputs = host.client.get(f"/object_info/{name}").json()[name]["input"]
    assert all(f"`{setting}`" in page for setting in inputs["optional"])
    assert all(details["tooltip"] for _, details in (inputs["required"] | inputs["optional"]).values())


SMALL_INPUTS = {
    "ckpt_name": "whole.safetensors",
    "lora_name": "a.safetensors",
    "control_net_name": "edges.safetensors",
    "vae_name": "flux-dev.safetensors",
    "width": 64,
    "height": 64,
    "length": 5,
    "steps": 2,
}
TRANSFORMER_EXAMPLES = {"transformer": ("Z-Image", {"block", "vae_decoder"}), "video": ("Wan", {"block"})}


def with_small_models(graph, transformer):
    """Change the files and the image's size. The settings of our own nodes stay as they are."""
    stand_ins = {"LoadImage": PICTURE}
    if transformer:
        stand_ins["UNETLoader"] = Node("SmallModel", name=transformer, formats="", copy="")
        stand_ins["CLIPTextEncode"] = Node("Prompt", seed=0, tokens=9, width=64)
    if transformer == "Wan":
        stand_ins["VAELoader"] = Node("SmallVae", name="Wan 2.1")
    for node in graph.values():
        node["inputs"] |= {name: value for name, value in SMALL_INPUTS.items() if name in node["inputs"]}
        if stand_in := stand_ins.get(node["class_type"]):
            node |= {"class_type": stand_in.kind, "inputs": stand_in.inputs}
    return graph


@pytest.mark.parametrize(
    "path",
    [*sorted(RELEASED.glob("workflows/*.json")), *sorted(EXAMPLES.glob("*.json"))],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_the_example_workflows_run(host, path):
    assert path.stem in host.client.get("/workflow_templates").json()["trt-build"]
    assert host.client.get(f"/api/workflow_templates/trt-build/{path.stem}.jpg").status_code == 200
    workflow = json.loads(path.read_text())
    known = {}
    for node in workflow["nodes"]:
        known |= host.client.get(f"/object_info/{node['type']}").json()
    transformer, plans = TRANSFORMER_EXAMPLES.get(path.stem, (None, {"unet", "vae_decoder"}))
    graph = with_small_models(as_prompt(workflow, known), transformer)
    for node in graph.values():
        if "seed" in node["inputs"]:  # Otherwise ComfyUI would have the result of a similar workflow already.
            node["inputs"]["seed"] = zlib.crc32(bytes(path))
    host.run(Node("Fresh", value=PICTURE, run=RUN))
    logged = len(host.log())
    history = host.history(host.submit(graph))
    assert history["status"]["status_str"] == "success"
    if path.stem == "video":
        ((saved,),) = (output["images"] for output in history["outputs"].values())
        assert Image.open(host.base / "output" / saved["filename"]).n_frames == SMALL_INPUTS["length"]
        assert f"The VAE's decoder ran {ON_A_PLAN}" in host.log()[logged:] and "in torch" not in host.log()[logged:]
    assert host.run(PICTURE).calls.keys() - {"checking"} == plans
