"""What diffusers does with a model goes on working, whether it is set up before ``accelerate`` or after it."""

import copy
import pickle
import re

import diffusers
import peft
import pytest
import torch
from accelerate import cpu_offload
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0
from diffusers.pipelines.ledits_pp import pipeline_leditspp_stable_diffusion as ledits
from PIL import Image

import engine_builder as eb
from engine_builder.pipelines.blocks.quantized_weight import QuantizedWeight
from tests.support.blocks import calls_on_plans
from tests.support.denoisers import DENOISERS, noise, relative_error
from tests.support.transformers import VAE_16, lora_of

CPU = torch.device("cpu")
PICTURE = Image.fromarray((noise(32, 48, 3).sigmoid() * 255).byte().numpy())


def make_pipeline(cls=diffusers.FluxPipeline, channels=64, **components):
    """Return a FLUX pipeline that takes embeddings, and has only single blocks, which are the quicker to capture."""
    transformer = DENOISERS["FLUX.1"].make(in_channels=channels, out_channels=64, num_layers=0, num_single_layers=3)
    vae = diffusers.AutoencoderKL(**VAE_16, shift_factor=0.1).eval()
    encoders = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    pipe = cls(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae,
        transformer=transformer,
        **encoders,
        **components,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, **arguments):
    prompt = {"prompt_embeds": noise(1, 7, 32), "pooled_prompt_embeds": noise(1, 8)}
    usual = {"height": 32, "width": 48, "num_inference_steps": 4, "output_type": "latent"}
    return pipe(**prompt | usual | arguments, generator=torch.Generator().manual_seed(0)).images


def load_lora(pipe, name="style"):
    layers = {key: weight.shape for key, weight in make_pipeline().transformer.named_parameters() if "blocks" in key}
    pairs = lora_of({key: shape for key, shape in layers.items() if "to_v" in key or "proj_out" in key}, name)
    tensors = {
        f"transformer.{layer}.lora_{role}.weight": value
        for layer, pair in pairs.items()
        for role, value in zip("AB", pair, strict=True)
    }
    pipe.load_lora_weights(tensors, adapter_name=name)


def group_offload(level, **options):
    return lambda pipe: pipe.transformer.enable_group_offload(CPU, CPU, offload_type=level, **options)


def fused_lora(pipe):
    load_lora(pipe)
    pipe.fuse_lora(lora_scale=0.7)


def cast_layerwise(pipe):
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, compute_dtype=torch.float32)


def cache_first_block(pipe):
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100.0))


def offload_sequentially(pipe):
    """This is what ``enable_sequential_cpu_offload`` does to each model. That method fails without a GPU."""
    for model in (pipe.transformer, pipe.vae):
        cpu_offload(model, CPU)


def offload_a_lora(pipe):
    load_lora(pipe)
    offload_sequentially(pipe)


FEATURES = {
    "a LoRA": (load_lora, 12),
    "a fused LoRA": (fused_lora, 12),
    "model offloading": (lambda pipe: pipe.enable_model_cpu_offload(device=CPU), 12),
    "sequential offloading": (offload_sequentially, 12),
    "sequential offloading of a LoRA": (offload_a_lora, 12),
    "block-level offloading": (group_offload("block_level", num_blocks_per_group=2), 12),
    "leaf-level offloading": (group_offload("leaf_level"), 12),
    "layerwise casting": (cast_layerwise, 12),
    "the first-block cache": (cache_first_block, 6),  # Every step but the first runs one block.
    "a changed weight": (lambda pipe: pipe.transformer.single_transformer_blocks[1].proj_out.weight.data.mul_(3), 12),
}


@pytest.mark.parametrize("order", ["before", "after", "after a call"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_gives_diffusers_own_result(accelerate, feature, order):
    set_up, calls = FEATURES[feature]
    stock, pipe = make_pipeline(), make_pipeline()
    set_up(stock)
    if order == "before":
        set_up(pipe)
    handle = accelerate(pipe)
    if order == "after a call":
        draw(pipe)
        calls += 12
    if order != "before":
        set_up(pipe)
    expected = draw(stock)
    assert relative_error(draw(pipe), expected) < 1e-5
    assert calls_on_plans(handle) == calls
    handle.remove()
    assert torch.equal(draw(pipe), expected)
    assert calls_on_plans(handle) == calls


def test_weights_that_are_offloaded_to_disk_are_there_for_the_plan(accelerate, tmp_path):
    """Between calls these weights hold garbage, so a plan that ran outside their hooks would be wrong."""
    pipe = make_pipeline()
    expected = draw(pipe)
    group_offload("leaf_level", offload_to_disk_path=str(tmp_path))(pipe)
    handle = accelerate(pipe)
    assert relative_error(draw(pipe), expected) < 1e-5
    assert calls_on_plans(handle) == 12


def test_a_loras_strength_needs_no_new_plan(accelerate):
    stock, pipe = make_pipeline(), make_pipeline()
    handle = accelerate(pipe)
    results = []
    for change, arguments in [
        (load_lora, {}),
        (lambda pipe: None, {"joint_attention_kwargs": {"scale": 0.5}}),
        (lambda pipe: pipe.set_adapters("style", -0.3), {}),
        (lambda pipe: pipe.disable_lora(), {}),
        (lambda pipe: pipe.unload_lora_weights(), {}),
    ]:
        change(stock)
        change(pipe)
        results.append(draw(stock, **copy.deepcopy(arguments)))
        assert relative_error(draw(pipe, **arguments), results[-1]) < 1e-5
    assert all(relative_error(results[index], results[index + 1]) > 1e-3 for index in range(3))
    assert handle.report().blocks[0].calls == 36


def test_a_derived_pipeline_shares_the_plans(accelerate):
    stock, pipe = make_pipeline(), make_pipeline()
    handle = accelerate(pipe, vae=False)
    ours, theirs = (diffusers.FluxImg2ImgPipeline.from_pipe(source) for source in (pipe, stock))
    assert relative_error(draw(ours, image=PICTURE, strength=0.5), draw(theirs, image=PICTURE, strength=0.5)) < 1e-5
    assert calls_on_plans(handle) == 6


def controlnet():
    config = DENOISERS["FLUX.1"].small | {"in_channels": 64, "num_layers": 0}
    torch.manual_seed(1)
    model = diffusers.FluxControlNetModel(**config).eval()
    for weight in model.parameters():
        weight.data.add_(0.05 * torch.randn_like(weight))
    return model


@pytest.mark.filterwarnings("ignore:`FluxPosEmbed` is deprecated")
@pytest.mark.parametrize("kind", ["Kontext", "Fill", "ControlNet"])
def test_an_edit_pipeline_gives_diffusers_own_result(accelerate, kind):
    cls = getattr(diffusers, f"Flux{kind}Pipeline")
    options, arguments = {
        "Kontext": ({}, {"image": PICTURE, "max_area": 32 * 48, "_auto_resize": False}),
        "Fill": ({"channels": 384}, {"image": PICTURE, "mask_image": PICTURE.convert("L")}),
        "ControlNet": ({"controlnet": controlnet()}, {"control_image": PICTURE}),
    }[kind]
    pipe = make_pipeline(cls, **options)
    expected = draw(pipe, **arguments)
    handle = accelerate(pipe, vae=False)
    assert relative_error(draw(pipe, **arguments), expected) < 1e-5
    assert calls_on_plans(handle) == 12


def test_a_cache_inside_attention_sends_its_blocks_to_torch(accelerate):
    stock, pipe = make_pipeline(), make_pipeline()
    for each in (stock, pipe):
        each.transformer.enable_cache(diffusers.PyramidAttentionBroadcastConfig(spatial_attention_block_skip_range=2))
    accelerate(pipe)
    with pytest.warns(UserWarning, match="its layer attn has a PyramidAttentionBroadcastHook"):
        assert torch.equal(draw(pipe), draw(stock))


def block_matrix_bytes(pipe):
    matrices = [weight for name, weight in pipe.transformer.named_parameters() if "blocks" in name and weight.ndim == 2]
    return sum(getattr(weight, "stored_values", weight).nbytes for weight in matrices)


@pytest.mark.filterwarnings("ignore:NVIDIA lists only weight-only INT8")
@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_8_bits_halve_the_weights_and_loras_still_apply(accelerate, precision):
    """The error of 8 bits is a few hundredths of what the blocks add, and so is far below what the LoRA changes."""
    stock, pipe = make_pipeline().to(torch.bfloat16), make_pipeline().to(torch.bfloat16)
    prompt = {"prompt_embeds": noise(1, 7, 32).bfloat16(), "pooled_prompt_embeds": noise(1, 8).bfloat16()}
    handle = accelerate(pipe, precision=precision)
    assert block_matrix_bytes(pipe) == block_matrix_bytes(stock) / 2
    without_lora = draw(stock, **prompt).float()
    draw(pipe, **prompt)
    for change in (load_lora, lambda each: (each.fuse_lora(), each.unload_lora_weights())):
        change(stock)
        change(pipe)
        expected = draw(stock, **prompt).float()
        assert torch.dist(draw(pipe, **prompt).float(), expected) < 0.25 * torch.dist(without_lora, expected)
    assert calls_on_plans(handle) == 36
    assert list(dict.fromkeys(row.precision for row in handle.report().blocks)) == [precision, "bf16"]
    fused = [
        weight for name, weight in stock.transformer.named_parameters() if re.search("blocks.*(to_v|proj_out).w", name)
    ]
    assert block_matrix_bytes(pipe) == (block_matrix_bytes(stock) + sum(weight.nbytes for weight in fused)) / 2
    handle.remove()
    assert block_matrix_bytes(pipe) == block_matrix_bytes(stock)


def in_8_bits_with_a_float_twin(accelerate, precision):
    """The twin's weights have the same rounding."""
    twin, pipe = make_pipeline(), make_pipeline()
    accelerate(twin, precision=precision).remove()
    return twin, pipe, accelerate(pipe, precision=precision)


def assert_same_weights(pipe, twin):
    for ours, theirs in zip(pipe.transformer.parameters(), twin.transformer.parameters(), strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.filterwarnings("ignore:NVIDIA lists only weight-only INT8")
@pytest.mark.parametrize(("precision", "safe_fusing"), [("fp8", False), ("int8", True)])
def test_a_faint_lora_is_fused_whole_into_8_bit_weights_and_leaves_no_wear(accelerate, precision, safe_fusing):
    twin, pipe, _ = in_8_bits_with_a_float_twin(accelerate, precision)
    for each in (twin, pipe):
        load_lora(each)
    for change in [lambda each: each.fuse_lora(lora_scale=0.01, safe_fusing=safe_fusing), type(pipe).unfuse_lora] * 10:
        change(twin)
        change(pipe)
        assert_same_weights(pipe, twin)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data[:3].zero_(),
        lambda weight: weight.data.t()[2].add_(1e-3),
        lambda weight: weight.data.view(-1).chunk(4)[1].mul_(1.001),
        lambda weight: weight.data.__setitem__([1, 5], 0.25),
        lambda weight: torch.mul(weight.data, 1.001, out=weight.data),
        lambda weight: setattr(weight, "data", weight.data * 1.001),
    ],
)
def test_any_way_of_changing_an_8_bit_weight_is_kept(accelerate, change):
    twin, pipe, _ = in_8_bits_with_a_float_twin(accelerate, "fp8")
    for each in (twin, pipe):
        change(each.transformer.single_transformer_blocks[1].proj_out.weight)
    assert_same_weights(pipe, twin)


def test_an_8_bit_model_is_pickled_as_floats_and_says_how_to_save_it(accelerate, tmp_path):
    twin, pipe, handle = in_8_bits_with_a_float_twin(accelerate, "fp8")
    pipe.transformer.single_transformer_blocks[0].requires_grad_(False)
    unpickled = make_pipeline()
    unpickled.transformer = pickle.loads(pickle.dumps(pipe.transformer))
    assert torch.equal(draw(unpickled), draw(twin))
    with pytest.raises(eb.InputError, match=r"Call remove\(\)"):
        pipe.transformer.save_pretrained(tmp_path)
    handle.remove()
    frozen = [not block.proj_out.weight.requires_grad for block in pipe.transformer.single_transformer_blocks]
    assert frozen == [True, False, False]
    pipe.transformer.save_pretrained(tmp_path)
    pipe.transformer = type(pipe.transformer).from_pretrained(tmp_path)
    assert_same_weights(pipe, twin)


def with_dora(pipe):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=["to_v", "proj_mlp"], use_dora=True, init_lora_weights=False)
    pipe.transformer.add_adapter(config)
    for name, weight in pipe.transformer.named_parameters():
        if "magnitude" in name:
            weight.data.mul_(1.5)
    return pipe.transformer.eval()


def test_a_dora_runs_on_plans(accelerate):
    stock, pipe = make_pipeline(), make_pipeline()
    handle = accelerate(pipe)
    for each in (stock, pipe):
        with_dora(each)
    assert relative_error(draw(pipe), draw(stock)) < 1e-5
    assert calls_on_plans(handle) == 12


def test_a_lora_that_is_swapped_in_hot_has_its_own_scale(accelerate):
    stock, pipe = make_pipeline(), make_pipeline()
    handle = accelerate(pipe)
    results = []
    for each in (stock, pipe):
        each.enable_lora_hotswap(target_rank=8)
        load_lora(each)
        results.append(draw(each))
        for layer in each.transformer.modules():  # This is what PEFT does for a LoRA with another alpha.
            if hasattr(layer, "scaling"):
                layer.scaling["style"].fill_(0.3)
        results.append(draw(each))
    assert relative_error(results[1], results[0]) > 1e-3
    assert max(map(relative_error, results[2:], results[:2])) < 1e-5
    assert calls_on_plans(handle) == 24


def small_unet():
    torch.manual_seed(0)
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=4,
    ).eval()


@torch.no_grad()
def test_an_ip_adapter_runs_on_plans_at_any_scale(accelerate):
    def with_adapter(unet):
        torch.manual_seed(1)
        processors = {
            name: IPAdapterAttnProcessor2_0(32, 32, scale=0.6) if "attn2" in name else processor
            for name, processor in unet.attn_processors.items()
        }
        unet.set_attn_processor(processors)
        return unet

    stock, unet = with_adapter(small_unet()), with_adapter(small_unet())
    handle = accelerate(unet)
    arguments = (noise(2, 4, 16, 16), 5, (noise(2, 7, 32), [noise(2, 1, 4, 32)]))
    for scale in (0.6, 0.2):
        for processor in (*stock.attn_processors.values(), *unet.attn_processors.values()):
            getattr(processor, "scale", [None])[0] = scale
        assert relative_error(unet(*arguments).sample, stock(*arguments).sample) < 1e-5
    assert calls_on_plans(handle) == 8


@torch.no_grad()
def test_ledits_gets_its_attention_maps(accelerate):
    def maps_of(unet):
        store = ledits.LeditsAttentionStore(average=False, batch_size=1, max_resolution=16)
        processors = {
            name: ledits.LEDITSCrossAttnProcessor(store, "up", pnp=False, editing_prompts=1) if "attn2" in name else old
            for name, old in unet.attn_processors.items()
        }
        unet.set_attn_processor(processors)
        unet(noise(2, 4, 16, 16), 5, noise(2, 7, 32))
        return torch.cat([each.flatten() for each in store.step_store["up_cross"]])

    unet = small_unet()
    accelerate(unet)
    with pytest.warns(UserWarning, match="runs in torch, because it changes"):
        assert torch.equal(maps_of(unet), maps_of(small_unet()))


@pytest.mark.parametrize("feature", [name for name in FEATURES if "offloading" in name and "LoRA" not in name])
def test_8_bit_weights_are_offloaded_as_they_are(accelerate, feature):
    pipe = make_pipeline()
    handle = accelerate(pipe, precision="fp8")
    expected = draw(pipe)
    FEATURES[feature][0](pipe)
    with torch.inference_mode():
        assert torch.equal(draw(pipe), expected)
    assert calls_on_plans(handle) == 24
    assert isinstance(pipe.transformer.single_transformer_blocks[0].proj_out.weight, QuantizedWeight)


def test_weights_that_a_hook_holds_are_not_quantized_behind_its_back(accelerate):
    pipe = make_pipeline()
    offload_sequentially(pipe)
    with pytest.raises(eb.InputError, match="Call accelerate first"):
        accelerate(pipe, precision="fp8")
