"""Transformers that differ from the published ones, or whose components come in another form."""

import shutil

import diffusers
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.core.events import Reporter
from engine_builder.core.files import no_memo
from engine_builder.matrix.scan import is_collection, scan
from engine_builder.models.checkpoints.folder import read_architecture
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.open import open_checkpoint
from engine_builder.pipelines.stock import check_task
from engine_builder.pipelines.tokenizers import tokenizer_folders
from engine_builder.weights.arrays import WeightReader
from tests.models.test_single_files import write_sparse
from tests.support.models import edit_json, noise, write_json
from tests.support.transformers import VAE, folder_of, ui_files
from tests.transformers.test_files import same


def opened(model, with_weights=False, **options):
    """Return the checkpoint, and the notes and warnings that opening it gave."""
    events = []
    spec = eb.Spec(model, **options)
    checkpoint = open_checkpoint(
        spec, no_memo, with_weights=with_weights, download=False, report=Reporter(events.append)
    )
    return checkpoint, " ".join(event.message for event in events)


def write_klein(path, prompt_width=7680):
    transformer = FAMILIES["flux2-klein"].networks["transformer"]
    transformer = replace(transformer, joint_attention_dim=prompt_width, num_layers=1, num_single_layers=1)
    return write_sparse(path, transformer.weights())


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("flux-2-klein-base-4b", 50),
        ("flux2KleinBase4B", 50),
        ("KLEIN_BASE", 50),
        ("anime_based_v2", 4),
        ("database", 4),
    ],
)
def test_base_counts_only_as_a_whole_word(tmp_path, name, steps):
    checkpoint, _ = opened(write_klein(tmp_path / f"{name}.safetensors"))
    assert (checkpoint.settings.steps, checkpoint.settings.distilled) == (steps, steps == 4)
    assert checkpoint.other_settings.distilled != checkpoint.settings.distilled


def test_klein_9b_gets_qwen3_8b_and_dev_is_refused_by_name(tmp_path):
    checkpoint, messages = opened(write_klein(tmp_path / "9b.safetensors", 12288))
    with torch.device("meta"):
        config = transformers.Qwen3Config(**checkpoint.networks["text_encoder"].config())
        config = transformers.Qwen3Config(**config.to_dict() | {"num_hidden_layers": 36, "layer_types": None})
        qwen = transformers.Qwen3Model(config)
    without_embeddings = qwen.num_parameters(exclude_embeddings=True)
    assert round(without_embeddings / 1e9, 2) == 6.95 and not messages  # as the model card of Qwen3-8B says
    dev = write_klein(tmp_path / "dev.safetensors", 15360)
    with pytest.raises(eb.InputError, match=r"is FLUX\.2 dev, whose text encoder, Mistral Small, is not supported"):
        opened(dev)
    assert "transformer" in opened(dev, parts="transformer,vae_decoder,vae_encoder")[0].weights


@pytest.mark.parametrize("kind", ["schnell", "medium", "klein"])
def test_a_transformers_folder_of_shards_is_a_model(shared, tmp_path, kind):
    whole = folder_of(shared, kind)
    expected, _ = opened(whole, with_weights=True)
    module = getattr(diffusers, expected.networks["transformer"].class_name).from_pretrained(whole / "transformer")
    folder = tmp_path / "models/tuned"
    module.save_pretrained(folder, max_shard_size="4MB")
    assert len(list(folder.glob("*.safetensors"))) > 1 and not is_collection(folder)
    encoders = [whole / part for part in expected.family.TOKENIZERS]
    checkpoint, messages = opened(folder, with_weights=True, encoders=encoders, vae=whole / "vae")
    assert (checkpoint.family, checkpoint.networks, messages) == (expected.family, expected.networks, "")
    assert same(checkpoint, expected)
    (found,) = scan([str(folder.parent)], no_memo)
    assert found.path == str(folder)
    assert ("takes prompts 96 wide" if kind == "klein" else expected.family.title) in found.detail


def test_a_transformers_config_tells_what_its_shapes_cannot(shared, tmp_path):
    folder = shutil.copytree(folder_of(shared, "klein") / "transformer", tmp_path / "klein-base/transformer")
    edit_json(folder / "config.json", rope_theta=500)
    for name in (folder, folder / "diffusion_pytorch_model.safetensors"):
        checkpoint, _ = opened(name, parts="transformer")
        assert (checkpoint.networks["transformer"].rope_theta, checkpoint.settings.steps) == (500, 50)


def test_a_small_flux2_decoder_decodes_as_in_diffusers(shared, tmp_path):
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLFlux2(**VAE, decoder_block_out_channels=(32, 32, 32, 32))
    vae.save_pretrained(tmp_path / "small")
    file = shutil.copy(tmp_path / "small/diffusion_pytorch_model.safetensors", tmp_path / "small.safetensors")
    checkpoint, _ = opened("flux2-klein", vae=tmp_path / "small")
    from_file, _ = opened("flux2-klein", vae=file)
    assert checkpoint.networks == from_file.networks and same(checkpoint, from_file)

    network = checkpoint.networks["vae_decoder"]
    module = network.module()
    weights = checkpoint.weights["vae_decoder"]
    module.load_state_dict({name: torch.tensor(WeightReader("fp32")(name, weights[name])) for name in weights})
    latent = noise((1, 32, 2, 2), "latent")
    assert torch.equal(module.decoder(module.post_quant_conv(latent)), vae.decode(latent).sample)

    for name, config in checkpoint.family.detector().folder_configs(checkpoint).items():  # as a bundle holds them
        write_json(tmp_path / "bundle" / name, config)
    assert read_architecture(tmp_path / "bundle", "").networks == checkpoint.networks


@pytest.mark.parametrize("alias", ["flux-dev", "sd35-medium", "sdxl"])
def test_a_clip_saved_by_transformers_5_is_read(tmp_path, alias):
    with torch.device("meta"):
        config = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
        shapes = {name: list(value.shape) for name, value in transformers.CLIPTextModel(config).state_dict().items()}
    assert not any(name.startswith("text_model.") for name in shapes)
    path = write_sparse(tmp_path / "clip_l.safetensors", shapes)
    checkpoint, messages = opened(alias, encoders=[path])
    assert len(checkpoint.weights["text_encoder"]) == len(shapes) and not messages
    assert scan([str(path)], no_memo)[0].kind == "text encoder"


def test_sd3_goes_without_t5_if_it_has_both_clips(shared, tmp_path):
    whole = folder_of(shared, "medium")
    files = ui_files(whole, tmp_path)
    prefixes = {"model": "model.diffusion_model.", "ae": "first_stage_model."}
    tensors = {
        prefixes.get(file, f"text_encoders.{file}.transformer.") + name: value.clone()
        for file in files.keys() - {"t5xxl"}
        for name, value in files[file].items()
    }
    path = tmp_path / "sd3_incl_clips.safetensors"
    save_file(tensors, path)
    checkpoint, messages = opened(path, with_weights=True)
    assert (
        checkpoint.weights.keys() == checkpoint.networks.keys() == checkpoint.family.PARTS.keys() - {"text_encoder_3"}
    )
    assert "zeros stand in" in messages
    check_task(checkpoint, "text2img")
    assert list(tokenizer_folders(eb.Spec(path, tokenizer=whole), checkpoint, Reporter())) == [
        "tokenizer",
        "tokenizer_2",
    ]
    assert "text_encoder_3" in opened(path, with_weights=True, encoders=[tmp_path / "t5xxl.safetensors"])[0].weights
    assert "text_encoder_3" in opened(tmp_path / "model.safetensors")[0].networks

    diffusers.DiffusionPipeline.from_pretrained(whole, text_encoder_3=None, tokenizer_3=None).save_pretrained(
        tmp_path / "saved"
    )
    assert opened(tmp_path / "saved", with_weights=True)[0].weights.keys() == checkpoint.weights.keys()
    for name, config in checkpoint.family.detector().folder_configs(checkpoint).items():  # as a bundle holds them
        write_json(tmp_path / "bundle" / name, config)
    assert read_architecture(tmp_path / "bundle", "").networks.keys() == checkpoint.networks.keys()


def write_lora(path, sizes):
    """Write a kohya LoRA for CLIP-L and for layers of these sizes."""
    shapes = {}
    for layer, (rows, columns) in (sizes | {"lora_te1_text_model_encoder_layers_0_mlp_fc1": (3072, 768)}).items():
        shapes |= {f"{layer}.lora_down.weight": [4, columns], f"{layer}.lora_up.weight": [rows, 4]}
    return write_sparse(path, shapes)


@pytest.mark.parametrize(
    ("layer", "size", "own", "other", "message"),
    [
        ("middle_block_1_transformer_blocks_0_attn2_to_k", (1280, 2048), "sdxl", "flux-dev", "for SDXL"),
        ("middle_block_1_transformer_blocks_0_attn1_to_k", (1280, 1280), "sdxl", "sd35-large", "for a UNet"),
        ("double_blocks_18_img_attn_qkv", (9216, 3072), "flux-dev", "sdxl", "for FLUX.1"),
        ("double_blocks_18_img_attn_qkv", (9216, 3072), "flux-dev", "sd35-medium", "for FLUX.1"),
        ("joint_blocks_0_x_block_attn_qkv", (4608, 1536), "sd35-medium", "sd15", "for SD 3.5"),
    ],
)
def test_a_lora_that_fits_only_by_its_clip_is_refused(tmp_path, layer, size, own, other, message):
    lora = write_lora(tmp_path / "a.safetensors", {f"lora_unet_{layer}": size})
    assert not opened(own, loras=[lora])[1]
    with pytest.raises(eb.InputError, match=f"is a LoRA {message}"):
        opened(other, loras=[lora])
    assert not opened(other, loras=[write_lora(tmp_path / "clip only.safetensors", {})])[1]
