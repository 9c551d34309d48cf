import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import engine_builder as eb
from engine_builder.models.families.stable_diffusion.key_names import denoiser_name
from engine_builder.models.options.loras import parse_lora
from tests.models.test_folders import keys
from tests.models.test_single_files import opened
from tests.support.models import lora_pairs, write_json, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, arguments, stock_pipeline


@pytest.fixture
def lora(tmp_path):
    return write_kohya(tmp_path / "my lora 1.5.safetensors", lora_pairs())


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("my lora 1.5.safetensors", ("my lora 1.5.safetensors", 1)),
        (r"C:\m\a.safetensors:0.8", (r"C:\m\a.safetensors", 0.8)),
        (r"C:\m\a.safetensors", (r"C:\m\a.safetensors", 1)),
        ("a:b.pt:-.5", ("a:b.pt", -0.5)),
        (("a", 2), ("a", 2)),
        ("film.safetensors:0.8:0.5", ("film.safetensors", 0.8, 0.5)),
        (("a", 1, 1), ("a", 1)),
    ],
)
def test_names_are_read_as_typed(typed, expected):
    assert parse_lora(typed) == (*expected, expected[-1])[:3]


@pytest.mark.parametrize("strength", ["0,8", "strong", "nan", ""])
def test_a_bad_strength_is_named(strength):
    with pytest.raises(eb.InputError, match="strength must be a number"):
        parse_lora(f"a.safetensors:{strength}")


def test_keys_follow_content_and_strength_in_the_parts_touched(model, lora, tmp_path):
    base, unet_only = keys(model), write_kohya(tmp_path / "u.safetensors", lora_pairs(seed=1, parts=["unet"]))
    assert [part for part, key in keys(model, loras=[unet_only]).items() if key != base[part]] == ["unet"]
    assert keys(model, loras=[lora, unet_only]) == keys(model, loras=[unet_only, lora])
    assert keys(model, loras=[(lora, 0)]) == base
    assert keys(model, loras=[f"{lora}:1:0"]) == keys(model, loras=[lora]) | {"text_encoder": base["text_encoder"]}
    assert keys(model, loras=[lora], swappable=True) == keys(model, swappable=True)
    full, half = keys(model, loras=[lora]), keys(model, loras=[(lora, 0.5)])
    assert full["unet"] != half["unet"] != base["unet"] and full["text_encoder"] != base["text_encoder"]
    assert keys(model, loras=[lora.rename(tmp_path / "moved.safetensors")]) == full


def test_every_format_gives_the_same_weights(model, tmp_path):
    pairs, network = lora_pairs(layers=r"attn\d?\.(to_|._proj|out_proj)"), opened(model).networks["unet"]
    expected = keys(model, loras=[write_kohya(tmp_path / "k.safetensors", pairs, alpha=4.0)])

    def write(name_for, roles, path=tmp_path / "a.safetensors", chosen=pairs, metadata=None):
        save_file(
            {
                f"{name_for(*place)}{role}.weight": value
                for place, pair in chosen.items()
                for role, value in zip(roles, pair, strict=True)
            },
            path,
            metadata,
        )
        return path

    def dotted(part, name):
        return f"{part}.{name}"

    def original(part, name):
        return "lora_" + (
            f"unet_{denoiser_name(f'{name}.weight', network)[:-7]}" if part == "unet" else f"te_{name}"
        ).replace(".", "_")

    def generic(part, name):
        if part == "unet":
            return f"diffusion_model.{denoiser_name(f'{name}.weight', network)[:-7]}"
        return f"text_encoders.clip_l.transformer.{name}"

    def processor(part, name):
        return (
            dotted(part, name.replace(".to_out.0", ".to_out").replace(".to_", ".processor.to_"))
            if part == "unet"
            else dotted(part, name.replace("self_attn.", "self_attn.to_").removesuffix("_proj"))
        )

    for name_for, roles in [
        (dotted, (".lora_A", ".lora_B")),
        (dotted, (".lora.down", ".lora.up")),
        (dotted, (".lora_linear_layer.down", ".lora_linear_layer.up")),
        (processor, ("_lora.down", "_lora.up")),
        (original, (".lora_down", ".lora_up")),
        (generic, (".lora_A", ".lora_B")),
    ]:
        assert keys(model, loras=[write(name_for, roles)]) == expected, roles
    metadata = {
        "lora_adapter_metadata": json.dumps(
            {"unet.lora_alpha": 8, "text_encoder.lora_alpha": 4, "text_encoder.use_rslora": True}
        )
    }
    assert keys(model, loras=[(write(dotted, (".lora_A", ".lora_B"), metadata=metadata), 0.5)]) == expected
    write_json(tmp_path / "peft/adapter_config.json", {"lora_alpha": 16})
    unet = {place: pair for place, pair in pairs.items() if place[0] == "unet"}
    write(
        lambda part, name: f"base_model.model.{name}",
        (".lora_A", ".lora_B"),
        tmp_path / "peft/adapter_model.safetensors",
        unet,
    )
    assert keys(model, loras=[(tmp_path / "peft", 0.25)])["unet"] == expected["unet"]


@pytest.mark.parametrize(("kind", "swappable"), [("tiny", False), ("tiny", True), ("tinyxl", True)])
def test_a_lora_matches_stock(built, make_model, tmp_path, kind, swappable):
    model, lora = make_model(kind), write_kohya(tmp_path / "a.safetensors", lora_pairs(kind))
    stock = stock_pipeline(model)
    with built(model, loras=[(lora, 0.8)], swappable=swappable).load("onnx") as loaded:
        assert agreement(loaded.pipeline(), stock) < 30
        stock.load_lora_weights(
            write_kohya(tmp_path / "u.safetensors", lora_pairs(kind, parts=["unet"])), adapter_name="a"
        )
        stock.set_adapters(["a"], [0.8])
        # diffusers cannot load a text encoder's LoRA under transformers 5, so that half is merged here.
        for (part, name), (down, up) in lora_pairs(kind, parts=["text_encoder", "text_encoder_2"]).items():
            getattr(stock, part).get_submodule(name).weight.data += 0.8 * 2 / 4 * up.float() @ down.float()
        assert agreement(loaded.pipeline(), stock) >= LEAST_PSNR


def test_swaps_are_exact_and_touch_only_what_changes(built, lora, tmp_path):
    other = write_kohya(tmp_path / "b.safetensors", lora_pairs(seed=1, parts=["unet"], layers="attn2.to_q"))
    with built(swappable=True).load("onnx") as loaded:
        pipe, images, changed = loaded.pipeline(), [], []
        for loras in ([], [lora], [(other, 2)], [lora], []):
            changed.append(loaded.swap(loras=loras))
            images.append(pipe(**arguments(num_inference_steps=2)).images.tobytes())
        assert images[0] == images[4] and images[1] == images[3] and len(set(images)) == 3
        assert loaded.swap(loras=[other]) == {"text_encoder": 0, "unet": 4, "vae_decoder": 0, "vae_encoder": 0}


def test_a_lora_that_fits_only_in_part_is_refused(model, lora):
    stray = {f"lora_unet_nowhere.lora_{role}.weight": torch.ones(4, 4) for role in ("down", "up")}
    save_file({key: value.clone() for key, value in load_file(lora).items()} | stray, lora)
    with pytest.raises(eb.InputError, match=r"1 of its entries match no layer.*lora_unet_nowhere"):
        keys(model, loras=[lora])
    save_file(stray, lora)
    with pytest.raises(eb.InputError, match="lora_unet_nowhere, match no layer"):
        keys(model, loras=[lora])


def test_an_incomplete_entry_is_named(model, lora):
    stray = {"lora_unet_conv_in.hada_w1_a": torch.ones(32, 4)}
    save_file({name: value.clone() for name, value in load_file(lora).items()} | stray, lora)
    with pytest.raises(eb.InputError, match="lora_unet_conv_in lacks its hada_w1_b matrix"):
        keys(model, loras=[lora])


def test_a_lora_for_another_family_is_refused_before_any_download(tmp_path):
    lora = write_kohya(tmp_path / "xl.safetensors", lora_pairs("sdxl", layers="mid_block.*attn2"))
    with pytest.raises(eb.InputError, match=r"is a LoRA for SDXL.*sd15 is SD 1\.x"):
        eb.ensure(eb.Spec("sd15", loras=[lora]))


def test_a_glora_whose_matrices_do_not_multiply_is_refused(model, tmp_path):
    shapes = {"a1": (4, 32), "a2": (4, 32), "b1": (4, 32), "b2": (32, 4)}
    layer = "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q"
    save_file(
        {f"{layer}.{role}.weight": torch.ones(shape) for role, shape in shapes.items()}, tmp_path / "a.safetensors"
    )
    with pytest.raises(eb.InputError, match=f"is malformed: its tensors for {layer} do not fit each other"):
        keys(model, loras=[tmp_path / "a.safetensors"])
