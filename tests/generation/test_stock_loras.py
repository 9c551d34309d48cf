"""Our LoRA reader serves the modules of any pipeline. The right values come from LyCORIS, PEFT and diffusers."""

import peft
import pytest
import torch
from lycoris import create_lycoris
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.generation.load import load
from engine_builder.generation.model import Placement
from tests.support.generating import opened, stock
from tests.support.other_pipelines import other_folder
from tests.support.transformers import folder_of

LAYER = "layers.0.attention.to_q"


@pytest.fixture(scope="module")
def z_image(shared):
    return other_folder(shared, "z-image")


def weights_with(folder, *loras, precision="fp32", **options):
    """Return the weights of the transformer and the text encoder with these LoRAs, having taken them off again."""

    def weights():
        modules = (loaded.pipe.transformer, loaded.pipe.text_encoder)
        return {name: value.float().clone() for module in modules for name, value in module.state_dict().items()}

    plain = opened(folder, precision=precision, **options)
    with load(plain, Placement()) as loaded:
        before = weights()
        loaded.switch_to(opened(folder, precision=precision, loras=loras, **options), Placement())
        changed = weights()
        loaded.switch_to(plain, Placement())
        assert all(torch.equal(value, before[name]) for name, value in weights().items())
    assert any(not torch.equal(value, before[name]) for name, value in changed.items())
    return changed


def randomize(parameters):
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)


def assert_same(ours, module):
    theirs = {
        name.replace(".base_layer", ""): value for name, value in module.state_dict().items() if "lora_" not in name
    }
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs, atol=1e-5, rtol=1e-4)


def test_a_dora_is_what_peft_makes_of_it(z_image, tmp_path):
    config = peft.LoraConfig(r=2, lora_alpha=2, use_dora=True, target_modules=["to_q"])
    trained = peft.get_peft_model(stock(z_image).transformer, config)
    randomize(parameter for name, parameter in trained.named_parameters() if "lora_" in name)
    tensors = {}
    for name, value in peft.get_peft_model_state_dict(trained).items():
        name = name.replace("base_model.model.", "diffusion_model.").replace("lora_magnitude_vector", "dora_scale")
        tensors[name] = value[:, None] if "dora" in name else value
    save_file(tensors, tmp_path / "dora.safetensors")
    assert_same(weights_with(z_image, tmp_path / "dora.safetensors"), trained.merge_and_unload())


@pytest.mark.parametrize("algorithm", ["lokr", "loha"])
def test_a_lycoris_is_what_lycoris_makes_of_it(z_image, tmp_path, algorithm):
    transformer = stock(z_image).transformer
    network = create_lycoris(transformer, 1.0, linear_dim=2, linear_alpha=2, algo=algorithm)  # It merges alpha twice.
    network.apply_to()
    randomize(network.parameters())
    network.save_weights(str(tmp_path / "a.safetensors"), torch.float32, None)
    network.restore()
    network.merge_to(1.0)
    assert_same(weights_with(z_image, tmp_path / "a.safetensors"), transformer)


def plain_lora(layers, down="lora_A", up="lora_B"):
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for layer, (rows, columns) in layers.items():
        tensors[f"{layer}.{down}.weight"] = torch.randn(2, columns, generator=generator)
        tensors[f"{layer}.{up}.weight"] = torch.randn(rows, 2, generator=generator)
    return tensors


def test_the_publishers_names_mean_what_they_do_in_diffusers(shared, tmp_path):
    folder = folder_of(shared, "klein")
    theirs = stock(folder)
    width = theirs.transformer.inner_dim
    blocks = "diffusion_model.double_blocks.0"
    tensors = plain_lora({f"{blocks}.img_attn.qkv": (3 * width, width), f"{blocks}.txt_attn.proj": (width, width)})
    save_file(tensors, tmp_path / "a.safetensors")
    theirs.load_lora_weights(tensors)
    theirs.fuse_lora()
    assert_same(weights_with(folder, tmp_path / "a.safetensors", has_image=True), theirs.transformer)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_norms_and_text_encoders_change_and_come_back_bit_for_bit(z_image, tmp_path, precision):
    pipe = stock(z_image)
    norm, encoder_layer = "layers.0.attention.norm_q.weight", "layers.0.self_attn.q_proj"
    layers = {f"transformer.{LAYER}": pipe.transformer.get_submodule(LAYER).weight.shape}
    layers[f"text_encoder.model.{encoder_layer}"] = pipe.text_encoder.get_submodule(encoder_layer).weight.shape
    tensors = plain_lora(layers) | {f"transformer.{norm}": torch.full_like(pipe.transformer.get_parameter(norm), 3)}
    save_file(tensors, tmp_path / "a.safetensors")
    ours = weights_with(z_image, tmp_path / "a.safetensors", precision=precision)
    assert (ours[norm] == 3).all()
    assert not torch.allclose(
        ours[f"{encoder_layer}.weight"], pipe.text_encoder.state_dict()[f"{encoder_layer}.weight"], atol=0.1
    )


def test_a_lora_that_widens_the_input_is_refused_with_the_way_forward(shared, tmp_path):
    folder = folder_of(shared, "dev")
    width = stock(folder).transformer.inner_dim
    save_file(plain_lora({"img_in": (width, 128)}), tmp_path / "depth.safetensors")
    with pytest.raises(eb.InputError, match=r"from 64 to 128 channels.*whole Canny or Depth model"):
        opened(folder, loras=[tmp_path / "depth.safetensors"])
