"""Transformers in the files that people have."""

import shutil

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.open import open_checkpoint
from engine_builder.plans.target import choose_target
from engine_builder.weights.arrays import WeightReader
from tests.support.command import run_here
from tests.support.models import noise
from tests.support.transformers import as_original, folder_of, stock, ui_files

CONVERTERS = {
    "flux-dev": converters.convert_flux_transformer_checkpoint_to_diffusers,
    "sd35-medium": converters.convert_sd3_transformer_checkpoint_to_diffusers,
    "sd35-large": converters.convert_sd3_transformer_checkpoint_to_diffusers,
    "flux2-klein": converters.convert_flux2_transformer_checkpoint_to_diffusers,
}
BILLIONS = {"flux-dev": 11.9, "flux-schnell": 11.9, "sd35-medium": 2.5, "sd35-large": 8.1, "flux2-klein": 3.9}


def opened(model, **options):
    spec = eb.Spec(model, **options)
    return open_checkpoint(spec, lambda question, files, kind, compute: compute(), with_weights=True, download=False)


def values(checkpoint):
    read = WeightReader("fp32")
    return {(part, name): read(name, each) for part, own in checkpoint.weights.items() for name, each in own.items()}


def same(one, other):
    one, other = values(one), values(other)
    return one.keys() == other.keys() and all((one[name] == other[name]).all() for name in one)


@pytest.mark.parametrize("alias", BILLIONS)
def test_the_published_networks_have_the_weights_of_their_torch_modules(alias):
    for part, network in FAMILIES[alias].networks.items():
        with torch.device("meta"):
            theirs = {name: tuple(value.shape) for name, value in network.module().state_dict().items()}
        assert network.weights() == theirs, part
    assert round(FAMILIES[alias].networks["transformer"].weight_bytes("bf16") / 2e9, 1) == BILLIONS[alias]


@pytest.mark.parametrize("alias", CONVERTERS)
def test_original_names_are_those_that_diffusers_converts(alias):
    """At the published size, which its converters assume. Each row is one number, repeated."""
    family = FAMILIES[alias]
    network = family.networks["transformer"]
    rows = {name: noise(shape[:1], name) for name, shape in network.weights().items()}
    original = as_original(family.ARCHITECTURE.KEY_NAMES, network, rows)
    converted = CONVERTERS[alias]({name: value[:, None] for name, value in original.items()} | {})
    assert converted.keys() == rows.keys()
    assert [name for name in rows if not torch.equal(converted[name].flatten(), rows[name])] == []


@pytest.mark.parametrize("kind", ["schnell", "medium", "klein"])
def test_an_all_in_one_file_is_the_folder(shared, tmp_path, kind):
    folder = folder_of(shared, kind)
    prefixes = {"model": "model.diffusion_model.", "ae": "vae." if kind != "medium" else "first_stage_model."}
    whole = {
        prefixes.get(file, f"text_encoders.{file}.transformer.") + name: value.clone()
        for file, tensors in ui_files(folder, tmp_path).items()
        for name, value in tensors.items()
    }
    save_file(whole, tmp_path / "whole.safetensors")
    ours, theirs = opened(tmp_path / "whole.safetensors"), opened(folder)
    if kind == "medium":  # a single file's first CLIP is read with no projection, as UIs and diffusers read it
        del theirs.weights["text_encoder"]["text_projection.weight"]
    assert ours.family is theirs.family and not ours.warnings and same(ours, theirs)


@pytest.fixture
def files(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ui_files(folder_of(shared, "dev"), tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"has no text_encoder \(CLIPTextModel\). Give its file with --text-encoder"),
        ({"encoders": ["clip_l.safetensors", "t5xxl.safetensors"]}, "has no vae_decoder .* with --vae"),
        ({"encoders": ["t5xxl.safetensors"] * 2}, "are both the model's text_encoder_2"),
        ({"encoders": ["ae.safetensors"]}, "not one of those that FLUX.1 takes: clip_l, t5xxl"),
        ({"vae": "t5xxl.safetensors"}, "it is a text encoder. Give it with --text-encoder"),
    ],
)
def test_a_missing_or_misplaced_file_is_named(files, options, message):
    with pytest.raises(eb.InputError, match=message):
        opened("model.safetensors", **options)
    assert opened("model.safetensors", parts="transformer").weights.keys() == {"transformer"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"img_in.weight.quant_state.bitsandbytes__nf4": torch.zeros(1)}, "NF4 by bitsandbytes"),
        ({"img_in.weight": torch.zeros(256, 384)}, "FLUX Fill"),
        ({"distilled_guidance_layer.in_proj.weight": torch.zeros(1)}, "Chroma"),
        ({"double_blocks.1.img_mlp.0.bias": None}, "lacks the tensor transformer_blocks.1.ff.net.0.proj.bias"),
    ],
)
def test_other_formats_and_relatives_are_named(files, change, message):
    save_file({k: v.clone() for k, v in (files["model"] | change).items() if v is not None}, "other.safetensors")
    with pytest.raises(eb.InputError, match=message):
        opened("other.safetensors", parts="transformer")


def test_gguf_is_named(tmp_path):
    (tmp_path / "flux1-dev-Q4_0.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(100))
    with pytest.raises(eb.InputError, match="a GGUF file"):
        opened(tmp_path / "flux1-dev-Q4_0.gguf")


def test_another_models_vae_or_encoder_is_refused(shared, model):
    folder = folder_of(shared, "dev")
    with pytest.raises(eb.InputError, match=r"needs \[32, 16, 3, 3\]"):
        opened(folder, vae=model)
    with pytest.raises(eb.InputError, match=r"not for FLUX\.1"):
        opened(folder, vae=folder_of(shared, "medium"))
    with pytest.raises(eb.InputError, match="text encoders do not fit"):
        opened(folder, encoders=[model / "text_encoder"])


def test_a_hub_model_comes_in_shards_and_a_gated_one_says_how_to_get_access(hub, shared, tmp_path):
    folder = shutil.copytree(folder_of(shared, "schnell"), tmp_path / "published")
    shutil.rmtree(folder / "transformer")
    stock(folder_of(shared, "schnell")).transformer.save_pretrained(folder / "transformer", max_shard_size="10MB")
    (folder / "flux1-schnell.safetensors").write_bytes(b"the same again")
    hub.add("owner/flux", folder)
    hub.gated = True

    def fetch():
        spec = eb.Spec("owner/flux")
        return open_checkpoint(spec, lambda question, files, kind, compute: compute(), with_weights=True, download=True)

    with pytest.raises(eb.Error, match=r"(?s)gated.*owner/flux.*HF_TOKEN"):
        fetch()
    hub.gated = False
    assert same(fetch(), opened(folder_of(shared, "schnell"))) and "flux1-schnell.safetensors" not in hub.downloads


def test_a_baked_build_that_cannot_fit_is_refused_before_any_download(hub, monkeypatch):
    monkeypatch.setattr("engine_builder.builder.memory.total_memory", lambda: 32e9)
    with pytest.raises(eb.Error, match=r"transformer .* 47.6 GB of RAM.* --swappable"):
        eb.ensure(eb.Spec("flux-dev", gpu="sm89"))
    assert hub.requests == 0


def test_fp8_on_an_older_gpu_points_to_int8():
    with pytest.raises(eb.UnsupportedSystemError, match=r"sm86 is older\. Use --precision int8"):
        run_here("build", "flux-dev", "--swappable", "--precision=fp8", "--gpu=sm86", "--dry-run")
    portable = choose_target(eb.Spec("flux-dev", precision="fp8")).capabilities
    assert "sm89" in portable and "sm86" not in portable
