"""A scan says what each file really is, and no file stops it."""

import errno
import json
import os

import pytest
import torch
from diffusers import T2IAdapter
from safetensors.torch import save_file

import engine_builder as eb
from engine_builder.core.events import Reporter
from engine_builder.core.files import no_memo
from engine_builder.matrix.scan import combinations_for, scan
from engine_builder.models.addons.lora_summary import plain_lora_widths
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.controlnet import ControlNet
from tests.models.test_single_files import full_shapes, opened, write_sparse
from tests.support.models import write_controlnet, write_json

UNET = "model.diffusion_model."


def scanned(folder):
    return {os.path.relpath(file.path, folder): (file.kind, file.detail) for file in scan([str(folder)], no_memo)}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_named_and_never_opened(tmp_path):
    os.mkfifo(tmp_path / "a.safetensors")
    write_json(tmp_path / "folder/model_index.json", {"text_encoder": 1, "unet": 1, "vae": 1})
    (tmp_path / "folder/text_encoder").mkdir()
    os.mkfifo(tmp_path / "folder/text_encoder/config.json")
    files = scanned(tmp_path)
    assert files["a.safetensors"] == ("other", "is a named pipe, not a file.")
    assert files["folder"][1].endswith("config.json is a named pipe, not a file.")
    with pytest.raises(eb.InputError, match="is a named pipe"):
        opened("sd15", loras=[tmp_path / "a.safetensors"])


def test_a_folder_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    scandir = os.scandir

    def denying(path):  # File modes do not stop root, as whom the tests may run.
        if path == tmp_path / "private":
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", denying)
    assert scanned(tmp_path) == {"private": ("bad", "is a folder that cannot be read: Permission denied.")}


def test_strange_headers_end_no_scan(tmp_path):
    write_sparse(
        tmp_path / "scalar.safetensors",
        {f"{UNET}input_blocks.0.0.weight": [1, 4, 1, 1], f"{UNET}a.attn2.to_k.weight": []},
    )
    header = json.dumps({"a": {"dtype": "F16", "shape": [2**62] * 100_000, "data_offsets": [0, 0]}}).encode()
    (tmp_path / "axes.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert [kind for kind, _ in scanned(tmp_path).values()] == ["bad", "bad"]


def test_a_lora_is_told_from_its_header_unless_something_is_wrong_with_it(tmp_path):
    layer = "lora_unet_middle_block_1_transformer_blocks_0_attn2_to_k"
    for name, width in {"sd1": 768, "xl": 2048, "cut": 2048}.items():
        shapes = {f"{layer}.lora_down.weight": [4, width], f"{layer}.lora_up.weight": [1280, 4]}
        write_sparse(tmp_path / f"{name}.safetensors", shapes, {"ss_output_name": name})
    os.truncate(tmp_path / "cut.safetensors", 1000)
    write_sparse(tmp_path / "half.safetensors", {f"{layer}.lora_down.weight": [4, 768]})
    assert plain_lora_widths(tmp_path / "xl.safetensors") == {layer: 2048}
    files = scanned(tmp_path)
    assert (files["sd1.safetensors"], files["xl.safetensors"]) == (("LoRA", "SD 1.x"), ("LoRA", "SDXL"))
    assert "is cut off" in files["cut.safetensors"][1] and "is incomplete" in files["half.safetensors"][1]


def test_a_long_scan_reports_its_progress(tmp_path):
    for number in range(60):
        write_sparse(tmp_path / f"{number}.safetensors", {"emb_params": [1, 768]})
    events = []
    scan([str(tmp_path)], no_memo, Reporter(events.append))
    assert [event.kind for event in events] == ["started", *["progress"] * 60, "finished"]
    assert events[30].fraction == 0.5


@pytest.mark.parametrize(
    ("names", "description"),
    [
        (["conv_first.weight", "body.0.rdb1.conv1.weight"], "an upscaler"),  # RealESRGAN
        (["body.0.weight", "body.1.weight"], "an upscaler"),  # its compact form
        (["model.0.weight", "model.1.sub.0.RDB1.conv1.0.weight"], "an upscaler"),  # the first ESRGAN
        (["body.0.block1.weight", "conv_in.weight"], "a T2I-Adapter"),
        (["down_blocks.0.motion_modules.0.norm.weight"], "an AnimateDiff motion module"),
        (["image_proj.proj.0.weight", "ip_adapter.0.to_q_lora.down.weight"], "a FaceID IP-Adapter"),
        (["embeddings.token_embedding.weight", "encoder.layers.0.mlp.fc1.weight"], "a text encoder"),
    ],
)
def test_a_file_is_named_for_what_it_is(names, description):
    assert identify_tensors(names).description.startswith(description)


@pytest.mark.parametrize("adapter_type", ["full_adapter", "full_adapter_xl", "light_adapter"])
def test_every_t2i_adapter_of_diffusers_is_known(adapter_type):
    with torch.device("meta"):
        assert identify_tensors(T2IAdapter(adapter_type=adapter_type).state_dict()).description == "a T2I-Adapter"


def test_an_nvfp4_file_is_named_with_advice(tmp_path):
    tensors = {
        "img_in.weight": torch.zeros(8, 32, dtype=torch.uint8),
        "img_in.weight_scale": torch.zeros(8, 4).to(torch.float8_e4m3fn),
        "img_in.weight_scale_2": torch.tensor(1.0),
    }
    save_file(tensors, tmp_path / "a.safetensors")
    kind, detail = scanned(tmp_path)["a.safetensors"]
    assert kind == "other" and "as NVFP4" in detail and "16-bit or plain FP8 file" in detail


def test_a_unet_alone_is_a_model_and_a_controlnet_says_which_family_it_is_for(tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    unet = {name: shape for name, shape in full_shapes("sdxl").items() if name.startswith(UNET)}
    write_sparse(folder / "xl.safetensors", unet)
    write_sparse(folder / "wan.safetensors", {f"{UNET}head.modulation": [1, 2, 8]})
    canny = write_sparse(folder / "canny.safetensors", ControlNet.like(FAMILIES["sd15"].networks["unet"]).weights())
    files, combinations = combinations_for(scan([str(folder), "flux-dev"], no_memo), {"swappable": True}, no_memo)
    assert [(file.kind, file.detail) for file in files] == [
        ("ControlNet", "is for SD 1.x, and fits none of these models."),
        ("other", "is a Wan video model, which is not supported."),
        ("model", "SDXL"),
        ("model", "FLUX.1"),
    ]
    assert len(combinations) == 2
    with pytest.raises(eb.InputError, match=r"is a ControlNet for SD 1\.x, and sdxl is SDXL"):
        opened("sdxl", controlnets=[canny])


def test_a_controlnet_of_no_known_size_is_not_blamed_on_flux(tmp_path):
    small = write_controlnet(tmp_path / "small") / "diffusion_pytorch_model.safetensors"
    files, _ = combinations_for(scan([str(small), "sd15", "flux-dev"], no_memo), {"swappable": True}, no_memo)
    assert "another architecture than sd15" in files[0].detail
