"""Transformers on block plans in a real ComfyUI. The right result is that of the same workflow without the node."""

import pytest

from tests.comfyui.host import RUN, Node

pytestmark = [pytest.mark.xdist_group("comfyui transformers"), pytest.mark.slow]
LEAST_PSNR = 35
STEPS = 3
BLOCKS = {"FLUX": 4, "SD 3.5": 2, "Z-Image": 4, "Qwen-Image": 2, "Krea 2": 6, "Wan": 2, "LTX-2": 2, "H3": 3}
"""How many blocks of each small model run."""


def small(name="Wan", formats="", copy=""):
    return Node("SmallModel", name=name, formats=formats, copy=copy)


def fast(model, **settings):
    return Node("TrtBuildModel", model=model, **settings)


def plain(model):
    return model


def prompts(tokens=9):
    return [Node("Prompt", seed=seed, tokens=tokens, width=64) for seed in (0, 1)]


def sample(model, name="Wan", conds=None, extra_width=0, steps=STEPS, has_mask=False):
    positive, negative = conds or prompts()
    latent = Node("SmallLatent", name=name, extra_width=extra_width)
    latent = Node("Fresh", value=Node("KeepFirstFrame", latent=latent) if has_mask else latent, run=RUN)
    settings = {"seed": 1, "steps": steps, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    cfg = 1.0 if name == "H3" else 2.0
    inputs = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    return Node("Flat", latent=Node("KSampler", cfg=cfg, **inputs, **settings))


def psnr(ours, theirs):
    """Compare latents as if they were images, whose range is three deviations to each side."""
    assert ours.error is theirs.error is None, (ours.log + theirs.log)[-2000:]
    return float(-20 * ((ours.value - theirs.value).square().mean().sqrt() / (6 * theirs.value.std())).log10())


def assert_all_on_plans(ours, blocks, types="fp32", attention="sub_quad"):
    runtime = "ONNX Runtime (the CPU's stand-in for TensorRT)"
    assert ours.status == f"{blocks} blocks ran on {runtime} in {types}, with {attention} attention."
    assert ours.calls["block"] >= blocks and "torch block" not in ours.calls


@pytest.mark.parametrize("name", BLOCKS)
def test_each_model_matches_comfyui_and_another_size_needs_no_build(host, name):
    for conds, extra_width in ((prompts(), 0), (prompts(tokens=13), 2)):
        theirs, ours = (host.run(sample(node(small(name)), name, conds, extra_width)) for node in (plain, fast))
        assert psnr(ours, theirs) >= 2 * LEAST_PSNR
        assert_all_on_plans(ours, BLOCKS[name])
        assert "block" not in theirs.calls and "missing" not in theirs.log.lower()
    assert "Building" not in ours.log


def test_a_mask_needs_no_build_for_another_size(host):
    for extra_width in (0, 3):
        theirs, ours = (
            host.run(sample(node(small("LTX-2")), "LTX-2", extra_width=extra_width, has_mask=True))
            for node in (plain, fast)
        )
        assert psnr(ours, theirs) >= 2 * LEAST_PSNR
        assert_all_on_plans(ours, 2)
    assert "Building" not in ours.log


@pytest.mark.parametrize("name", ["FLUX", "Wan", "Z-Image", "H3"])
def test_a_file_that_is_loaded_again_is_not_traced_again(host, name):
    first, again = (host.run(sample(fast(small(name, copy=copy)), name)) for copy in ("", "loaded again"))
    assert again.value.equal(first.value)
    assert_all_on_plans(again, BLOCKS[name])
    assert "reading the model's layers" not in again.log and "Building" not in again.log


FORMATS = {
    "int8": "int8",
    "convrot": "int8",
    "plain fp8": "fp32",
    "scaled fp8": "fp8 and int8",
    "nvfp4": "nvfp4",
    "convrot,scaled fp8,nvfp4": "int8 and nvfp4",
    "mxfp8": "fp32",
}


@pytest.mark.parametrize("formats", FORMATS)
def test_a_file_runs_as_it_is_stored_with_and_without_a_lora(host, formats):
    results = []
    for model in (small(formats=formats), Node("WithLora", model=small(formats=formats))):
        theirs, ours = (host.run(sample(node(model))) for node in (plain, fast))
        assert psnr(ours, theirs) >= LEAST_PSNR
        assert_all_on_plans(ours, 2, FORMATS[formats])
        results.append(ours)
    assert psnr(*results) < LEAST_PSNR and "Building" not in results[1].log


@pytest.mark.parametrize(("formats", "types"), [("plain fp8", "fp32"), ("convrot", "fp32 and int8")])
def test_a_lora_is_not_lost_when_memory_runs_short_in_the_middle_of_a_run(host, formats, types):
    """ComfyUI then adds the LoRA at each call, and gives a dense weight where it gave a quantized one."""
    model = Node("Patched", model=Node("WithLora", model=small(formats=formats)), patch="unloaded after a step")
    theirs, ours = (host.run(sample(node(model))) for node in (plain, fast))
    assert psnr(ours, theirs) >= LEAST_PSNR
    assert_all_on_plans(ours, 2, types)
    assert psnr(ours, host.run(sample(small(formats=formats)))) < LEAST_PSNR


@pytest.mark.parametrize(
    ("name", "formats", "loading", "types"),
    [
        ("Wan", "", "classic", "fp32"),
        ("Wan", "", "dynamic", "fp32"),
        ("Wan", "convrot,scaled fp8,nvfp4", "dynamic", "int8 and nvfp4"),
        ("H3", "", "dynamic", "fp32"),  # This model prefetches its blocks by itself.
    ],
)
def test_streamed_layers_are_held_whole_and_get_their_lora_once(host, name, formats, loading, types):
    model = small(name, formats)
    with_lora = Node("WithLora", model=model)
    streamed = Node("Streamed", model=model, lora=with_lora, loading=loading)
    theirs, ours = (host.run(sample(node(streamed), name)) for node in (plain, fast))
    least_psnr = LEAST_PSNR if formats else 2 * LEAST_PSNR
    assert psnr(ours, theirs) >= least_psnr
    assert_all_on_plans(ours, BLOCKS[name], types)
    assert psnr(ours, host.run(sample(with_lora, name))) >= least_psnr
    assert psnr(ours, host.run(sample(model, name))) < LEAST_PSNR


@pytest.mark.parametrize("loading", ["classic", "dynamic"])
def test_holding_streamed_layers_naively_would_corrupt_them(host, loading):
    """This shows that the test above can fail, and that a plan which was right in one run is checked in the next."""
    model = small(copy=f"naive {loading}")
    right = host.run(sample(fast(model)))
    assert_all_on_plans(right, 2)
    naive = host.run(sample(fast(Node("Streamed", model=model, lora=model, loading=f"naive {loading}"))))
    assert naive.calls["block"] == 1 and "its plan does not match it" in naive.status
    assert psnr(naive, right) >= 2 * LEAST_PSNR


def controlled():
    positive, negative = prompts()
    settings = {"strength": 1.0, "start_percent": 0.0, "end_percent": 1.0, "control_net": Node("FluxControlNet")}
    picture = Node("Picture", seed=0, width=80, height=64)
    applied = Node("ControlNetApplyAdvanced", positive=positive, negative=negative, image=picture, **settings)
    return applied[0], applied[1]


def with_reference():
    latent = Node("SmallLatent", name="FLUX", extra_width=4)
    return [Node("ReferenceLatent", conditioning=cond, latent=latent) for cond in prompts()]


@pytest.mark.parametrize("conds", [controlled, with_reference])
def test_controlnets_and_reference_images_go_on_working(host, conds):
    theirs, ours = (host.run(sample(node(small("FLUX")), "FLUX", conds())) for node in (plain, fast))
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR > psnr(ours, host.run(sample(small("FLUX"), "FLUX"))) + 20
    assert_all_on_plans(ours, 4)


def test_easycache_skips_the_same_steps(host):
    settings = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    theirs, ours = (
        host.run(sample(Node("EasyCache", model=node(small()), **settings), steps=8)) for node in (plain, fast)
    )
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR and ours.calls["block"] < 2 * 8
    assert_all_on_plans(ours, 2)


@pytest.mark.parametrize("patch", ["a pass without attention", "a pass without rope"])
def test_a_function_that_is_swapped_for_one_pass_is_what_runs(host, patch):
    theirs, ours = (host.run(sample(Node("Patched", model=node(small()), patch=patch))) for node in (plain, fast))
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR > psnr(ours, host.run(sample(small())))
    assert ours.calls["block"] == 3 * STEPS and "torch" not in ours.status


def test_a_compile_node_is_named(host):
    compiled = host.run(
        sample(Node("TorchCompileModel", model=fast(small(), if_unsupported="stop"), backend="inductor"))
    )
    assert "a compile node has taken it over" in compiled.status


PATCHES = {
    "between blocks": ("Wan", 0, ""),
    "around one block": ("Wan", 0, ""),
    "one layer": ("Wan", 1, "relu6 has replaced its layer ffn.1"),
    "inside every block": ("FLUX", 4, "SharpenAttention has a patch inside it (attn1_patch)"),
}


@pytest.mark.parametrize("patch", PATCHES)
def test_only_the_blocks_that_a_patch_touches_run_in_torch(host, patch):
    name, in_torch, reason = PATCHES[patch]

    def run(model):
        return host.run(sample(Node("Patched", model=model, patch=patch), name))

    theirs, ours = run(small(name)), run(fast(small(name)))
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR > psnr(ours, host.run(sample(small(name), name)))
    assert ours.calls.get("torch block", 0) == STEPS * in_torch
    assert ours.calls.get("block", 0) == STEPS * (BLOCKS[name] - in_torch)
    if reason:
        assert f"ran in torch: {reason}." in ours.status
        stopped = run(fast(small(name), if_unsupported="stop"))
        assert reason in stopped.error and f"Stopped. {stopped.error.strip()}" in stopped.status
    assert_all_on_plans(host.run(sample(fast(small(name)), name)), BLOCKS[name])


@pytest.mark.parametrize(
    ("name", "patch", "overridden"),
    [("Wan", "attention", 2 * 2), ("Z-Image", "attention", 4), ("Wan", "attention of one block", 2)],
)
def test_an_attention_override_runs_between_the_plans(host, name, patch, overridden):
    theirs, ours = (
        host.run(sample(Node("Patched", model=node(small(name)), patch=patch), name)) for node in (plain, fast)
    )
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR > psnr(ours, host.run(sample(small(name), name)))
    assert ours.log.count("OVERRIDE") == theirs.log.count("OVERRIDE") == STEPS * overridden
    assert_all_on_plans(ours, BLOCKS[name], attention="ScaleAttention" + " and sub_quad" * (patch != "attention"))


@pytest.mark.parametrize("formats", ["", "plain fp8", "scaled fp8"])
def test_int8_works_on_any_file_and_keeps_its_lora(host, formats):
    model = Node("WithLora", model=small(formats=formats))
    ours = host.run(sample(fast(model, precision="int8")))
    assert psnr(ours, host.run(sample(model))) >= LEAST_PSNR > psnr(ours, host.run(sample(small(formats=formats))))
    assert "int8, with" in ours.status and "Not used" not in ours.status and "torch block" not in ours.calls


def as_newer(model, change):
    return Node("NewerComfyUI", model=model, change=change, run=RUN)


def test_a_newer_comfyui_gets_its_prefetching_its_memory_compiler_and_its_choice_of_attention(host):
    def run(node):
        model = as_newer(small("H3", copy="newer"), "today")
        return host.run(sample(node(Node("Streamed", model=model, lora=model, loading="dynamic")), "H3"))

    theirs, ours = run(plain), run(fast)
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR > psnr(ours, host.run(sample(small("H3"), "H3")))
    assert_all_on_plans(ours, BLOCKS["H3"], attention="sparse")


def test_a_block_that_is_given_its_attention_runs_on_plans(host):
    theirs, ours = (host.run(sample(node(as_newer(small(copy="attn_fn"), "attn_fn")))) for node in (plain, fast))
    assert psnr(ours, theirs) >= 2 * LEAST_PSNR
    assert_all_on_plans(ours, 2)


@pytest.mark.parametrize(
    ("change", "formats", "reason"),
    [
        ("new format", "convrot", "its weights are in the format convrot_w4a4"),
        ("renamed function", "", "make_prefetch_queue"),
        ("new parameter", "", "missing a required argument: 'pool'"),
    ],
)
def test_what_a_newer_comfyui_has_changed_costs_a_fallback_with_a_reason(host, change, formats, reason):
    theirs, ours = (host.run(sample(node(as_newer(small(formats=formats), change)))) for node in (plain, fast))
    assert ours.value.equal(theirs.value) and "block" not in ours.calls
    assert reason in ours.status and "Building" not in ours.log


def test_a_block_that_runs_out_of_memory_is_left_to_torch_for_that_run(host, sabotaged):
    theirs, ours = host.run(sample(small())), host.run(sample(sabotaged(fast(small()), "block memory")))
    assert ours.value.equal(theirs.value) and ours.calls["out of memory"] == 2
    assert ours.status == "2 blocks ran in torch: its plan needs more memory than is free."
    assert_all_on_plans(host.run(sample(sabotaged(fast(small()), ""))), 2)


def test_settings_that_only_a_unet_has_are_named(host):
    ours = host.run(sample(fast(small(), max_size=512, precision="fp8")))
    assert ours.calls["block"] and "Not used: max_size, precision." in ours.status and "int8" in ours.status
