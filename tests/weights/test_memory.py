"""Models and weights with no file. The right values are those of the same model on disk, and of diffusers."""

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

import engine_builder as eb
from engine_builder.core.files import no_memo
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.open import open_checkpoint
from engine_builder.runtime.reference import example_inputs
from tests.models.test_single_files import to_single_file
from tests.support.models import CONFIGS, controlnet_config, lora_pairs, module_for, weights_path, write_kohya
from tests.support.stock import LEAST_PSNR, agreement, stock_pipeline

AXES = {"batch": 2, "width": 64, "height": 72, "tokens": 77}


def opened(model):
    return open_checkpoint(eb.Spec(model), no_memo, with_weights=True, download=False)


def empty(name, config):
    with torch.device("meta"):
        return module_for(name, config).state_dict()


def unet_of(model):
    return load_file(weights_path(model, "unet"))


def noise_from(loaded):
    return loaded["unet"](**example_inputs(loaded["unet"].engine.network, "fp16", AXES, loaded.device))


@pytest.mark.filterwarnings("ignore:.*does not say what it predicts", "error:.*assumed to have")
@pytest.mark.parametrize("alias", ["sd15", "sd21", "sdxl"])
def test_a_stock_architecture_is_told_from_its_tensors_under_either_names(alias):
    family = FAMILIES[alias]
    single = to_single_file(alias, family.networks, lambda part, name, shape: torch.empty(shape, device="meta"))
    for model in ({name: empty(name, config) for name, config in CONFIGS[alias].items()}, single):
        checkpoint = opened(model)
        assert (checkpoint.family, checkpoint.networks, checkpoint.warnings) == (family, family.networks, ())
        assert checkpoint.weights.keys() == family.networks.keys()
    alone = {
        name.removeprefix("model.diffusion_model."): value for name, value in single.items() if "diffusion_m" in name
    }
    for model in (alone, {"unet": alone}, empty("unet", CONFIGS[alias]["unet"])):
        assert opened(model).networks == {"unet": family.networks["unet"]}
    marked = opened(single | {"v_pred": torch.empty(0)})
    assert marked.settings.scheduler["prediction_type"] == "v_prediction"


def test_another_size_is_inferred_and_what_no_shape_tells_must_be_given(model):
    config = CONFIGS["sd15"]["unet"] | {"block_out_channels": [320, 640], "layers_per_block": 3, "in_channels": 9}
    config |= {"down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"], "transformer_layers_per_block": [1, 4]}
    config |= {"up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"]}
    stock = FAMILIES["sd15"].networks["unet"]
    assert opened(empty("unet", config)).networks["unet"] == stock.from_config(config)
    with pytest.raises(eb.InputError, match="do not tell its attention_head_dim or norm_num_groups"):
        opened({"unet": unet_of(model)})
    given = eb.InMemory({"unet": unet_of(model)}, {"unet": {"attention_head_dim": 2, "norm_num_groups": 8}})
    assert opened(given).networks["unet"] == opened(model).networks["unet"] and not opened(given).warnings


@pytest.mark.parametrize("swappable", [False, True])
def test_a_live_pipeline_gets_the_plans_of_its_files_and_draws_as_itself(built, model, swappable):
    pipe = stock_pipeline(model)
    keys = {part: engine.key for part, engine in built(swappable=swappable).items()}
    engines = built(pipe, swappable=swappable)
    assert {part: engine.key for part, engine in engines.items()} == keys
    with engines.load("onnx") as loaded:
        assert agreement(loaded.pipeline(), pipe) >= LEAST_PSNR
        with pytest.raises(eb.ShapeError, match=r"ensure\(Spec\(model, min_size='8', max_size='1032x1024'"):
            loaded["vae_decoder"](latent=torch.zeros(1, 4, 8, 129))
    with pytest.raises(eb.InputError, match="made from files"):
        eb.write_bundle(engines, "never")


def test_a_baked_plan_is_built_from_memory(store, model, tmp_path):
    vae = stock_pipeline(model).vae
    with torch.no_grad():
        vae.decoder.conv_out.bias += 0.25
    assert opened({"vae": vae}).vae_overflows  # alone, it may be SDXL's
    vae.register_to_config(force_upcast=False)
    engine = eb.ensure(eb.Spec(vae, parts="vae_decoder", min_size=64, gpu="sm89"), store.folder)["vae_decoder"]
    assert (
        engine.status == "built"
        and vae.decoder.conv_out.bias.detach().half().numpy().tobytes() in engine.path.read_bytes()
    )


def test_a_pipelines_controlnets_come_with_it(model):
    nets = [module_for("controlnet", controlnet_config("tiny")) for _ in range(2)]
    checkpoint = opened(stock_pipeline(model, variant="ControlNet", controlnet=nets))
    assert checkpoint.controlnets == ["controlnet", "controlnet_2"] and checkpoint.networks["unet"].residuals
    first, second = (checkpoint.weights[part]["conv_in.weight"].source.value() for part in checkpoint.controlnets)
    assert first is nets[0].conv_in.weight and second is nets[1].conv_in.weight


def test_weights_are_laid_over_a_model_and_stay_until_it_changes(built, model, make_model, tmp_path):
    other, lora = make_model(seed=1), write_kohya(tmp_path / "lora.safetensors", lora_pairs())
    engines = built(swappable=True)
    with engines.load("onnx") as loaded:
        own = noise_from(loaded)
        loaded.swap(other)
        theirs = noise_from(loaded)
        loaded.swap(loras=[lora])
        merged = noise_from(loaded)
    given = unet_of(other)
    network = engines["unet"].network
    original = to_single_file("sd15", {"unet": network}, lambda part, name, shape: given[name])
    for weights in ({"unet": given}, {"unet": original}, original, {"unet": {k: v.float() for k, v in given.items()}}):
        with engines.load("onnx", weights=weights) as loaded:
            assert torch.equal(noise_from(loaded), theirs)
    with engines.load("onnx") as loaded:
        assert {part for part, count in loaded.swap(weights={"unet": given}).items() if count} == {"unet"}
        loaded.swap(weights={"vae": load_file(weights_path(model, "vae"))}, loras=[lora])
        assert torch.equal(noise_from(loaded), merged)
        loaded.swap(loras=[])
        assert torch.equal(noise_from(loaded), theirs)
        loaded.swap(model)
        assert torch.equal(noise_from(loaded), own)
    assert all(torch.equal(value, given[name]) for name, value in unet_of(other).items())


def test_an_alias_with_weights_downloads_nothing(built, model, monkeypatch):
    networks = opened(model).networks
    monkeypatch.setitem(FAMILIES, "sd15", replace(FAMILIES["sd15"], networks=networks))
    weights = {name: load_file(weights_path(model, name)) for name in CONFIGS["tiny"]}
    with built("sd15", swappable=True).load("onnx", weights=weights) as loaded:
        assert noise_from(loaded).isfinite().all()


def test_bad_weights_are_refused_and_the_old_ones_stay(built, model):
    good = unet_of(model)
    bad = {
        "lacks the tensor conv_out.bias": {"unet": {name: good[name] for name in good.keys() - {"conv_out.bias"}}},
        r"conv_in.bias has shape \[3\]": {"unet": good | {"conv_in.bias": torch.zeros(3)}},
        "too large for fp16": {"unet": good | {"conv_out.bias": torch.full((4,), 1e6)}},
        "meta device": {"unet": good | {"conv_out.bias": torch.empty(4, device="meta")}},
        "has type int8": {"unet": good | {"conv_out.bias": torch.zeros(4, dtype=torch.int8)}},
        "'conv_in.bias' is a ndarray": {"unet": good | {"conv_in.bias": good["conv_in.bias"].numpy()}},
        "given for unte": {"unte": good},
        "given for controlnet": {"controlnet": good},
        "an empty dict": {},
        "not 'model.safetensors'": "model.safetensors",
        "a LoRA": {"lora_unet_x.lora_down.weight": torch.zeros(1)},
    }
    with built(swappable=True).load("onnx") as loaded:
        before = noise_from(loaded)
        for message, weights in bad.items():
            with pytest.raises(eb.InputError, match=message):
                loaded.swap(weights=weights)
            assert torch.equal(noise_from(loaded), before)
        with pytest.warns(UserWarning, match="not used, such as stray"):
            loaded.swap(weights={"unet": good | {"stray": torch.zeros(1)}})
    with pytest.raises(eb.InputError, match="baked in"):
        built().load("onnx", weights={"unet": good})
    alone = built(stock_pipeline(model).unet, swappable=True)
    with alone.load("onnx") as loaded, pytest.raises(eb.InputError, match="has no text_encoder"):
        loaded.pipeline()


def test_what_a_live_module_has_beyond_its_weights_is_used_or_refused(built, model, tmp_path):
    pipe = stock_pipeline(model)
    lora = write_kohya(tmp_path / "lora.safetensors", lora_pairs(parts=["unet"], layers="attn"))
    pipe.load_lora_weights(tmp_path, weight_name=lora.name)
    with pytest.raises(eb.InputError, match="not fused"):
        eb.Spec(pipe)
    pipe.fuse_lora()
    with built(pipe, swappable=True).load("onnx") as loaded:
        assert agreement(loaded.pipeline(), pipe) >= LEAST_PSNR > agreement(pipe, stock_pipeline(model))
    spec = eb.Spec(pipe, gpu="sm89")
    with torch.no_grad():
        pipe.unet.conv_in.bias += 1
    with pytest.raises(eb.InputError, match="changed in place"):
        eb.find(spec)
    pipe.enable_freeu(0.9, 0.2, 1.3, 1.4)
    with pytest.raises(eb.InputError, match="has FreeU"):
        opened(pipe)
