import pytest
import torch

import engine_builder as eb
from engine_builder.builder.resolution import profiles_for
from engine_builder.models.families.common.key_names import published_name
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.families.stable_diffusion.parts import PARSERS
from engine_builder.models.networks.clip import Clip
from engine_builder.models.networks.controlnet import ControlNet
from engine_builder.models.networks.shapes import Range, parse_dimension
from tests.support.models import CONFIGS, module_for

SD15 = FAMILIES["sd15"]


@pytest.mark.parametrize("kind", CONFIGS)
def test_weight_tables_match_the_libraries(kind):
    for name, config in CONFIGS[kind].items():
        with torch.device("meta"):
            theirs = {
                published_name(key, name): tuple(value.shape)
                for key, value in module_for(name, config).state_dict().items()
            }
        networks = {
            part: parse(config)
            for part, parse in PARSERS.items()
            if part == name or (part.startswith("vae") and name == "vae")
        }
        assert {key: shape for network in networks.values() for key, shape in network.weights().items()} == theirs
        if kind in FAMILIES:
            assert networks.items() <= FAMILIES[kind].networks.items()


def profile(part, **options):
    return profiles_for(SD15.networks[part], eb.Spec("sd15", **options), SD15.sides)[0]


def test_each_part_has_its_own_profile():
    options = {"min_size": 256, "max_size": "1024x768", "batch": 16, "tokens": 231}
    sides = {"width": Range(256, 512, 1024), "height": Range(256, 512, 768)}
    assert profile("unet", **options) == {"batch": Range(1, 2, 32), **sides, "tokens": Range(77, 77, 231)}
    assert profile("text_encoder", **options) == {"batch": Range(1, 2, 32)}
    assert profile("vae_decoder", **options) == {"batch": Range(1, 1, 1), **sides}


def test_one_image_runs_with_and_without_guidance():
    assert profile("unet", batch=1)["batch"] == Range(1, 2, 2)


def test_static_is_one_shape():
    expected = {"batch": 8, "width": 768, "height": 512, "tokens": 154}
    assert profile("unet", static=True, opt_size="768x512", batch=4, tokens=154) == {
        axis: Range(n, n, n) for axis, n in expected.items()
    }


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (256, 512, 1024)),
        ({"max_size": 128}, (128, 128, 128)),
        ({"min_size": 768}, (768, 768, 1024)),
        ({"opt_size": 1280}, (256, 1280, 1280)),
        ({"min_size": 1536}, (1536, 1536, 1536)),
    ],
)
def test_defaults_give_way_to_what_was_asked(options, expected):
    assert profile("unet", **options)["width"] == Range(*expected)


def test_rows_stop_before_a_tensor_reaches_2_to_the_31():
    rows, widest = profile("unet", max_size=2048, batch=64)["batch"].max, 8 * 320 * 256 * 256
    assert rows * widest < 2**31 <= (rows + 1) * widest


def test_the_axes_of_a_network_are_those_of_its_inputs():
    for network in (*SD15.networks.values(), ControlNet.like(SD15.networks["unet"])):
        dims = [dim for tensor in network.inputs("fp16") for dim in tensor.dims if isinstance(dim, str)]
        assert {"batch", *(axis.name for axis in network.axes)} == {parse_dimension(dim)[0] for dim in dims}


def test_a_new_field_changes_a_key_only_when_it_is_set():
    class Later(Clip, frozen=True, tag="clip"):
        shift: int = 0

    assert Later(hidden_size=64).key() == Clip(hidden_size=64).key() != Later(hidden_size=64, shift=1).key()
