"""Each network has its own axes, and its own rule for the length of a prompt."""

import pytest

import engine_builder as eb
from engine_builder.builder.resolution import profiles_for
from engine_builder.models.families.registry import FAMILIES
from engine_builder.models.networks.axes import Axis
from engine_builder.models.networks.network import Network
from engine_builder.models.networks.shapes import Range, Tensor
from engine_builder.plans.plan import Plan, estimate_call_bytes
from engine_builder.plans.shapes import choose_profile, read_axes
from engine_builder.plans.target import Target


def denoiser_profiles(spec):
    family = FAMILIES[spec.model]
    return profiles_for(family.networks[family.DENOISER], spec, family.sides)


@pytest.mark.parametrize(
    ("alias", "options", "expected"),
    [
        ("flux-dev", {"tokens": 512}, Range(1, 512, 512)),
        ("flux-dev", {"tokens": 512, "static": True}, Range(512, 512, 512)),
        ("flux-dev", {"tokens": 600}, Range(1, 512, 600)),
        ("sd35-medium", {"tokens": 333}, Range(1, 333, 333)),
        ("sdxl", {"tokens": 154}, Range(77, 77, 154)),
    ],
)
def test_tokens_follow_the_denoisers_own_rule(alias, options, expected):
    assert denoiser_profiles(eb.Spec(alias, **options))[0]["tokens"] == expected


def test_a_unet_in_a_folder_takes_whole_chunks_only(model):
    with pytest.raises(eb.InputError, match=r"--tokens 512 is not a multiple of 77. Use 539"):
        eb.explain(eb.Spec(model, tokens=512, parts="vae_decoder"))


@pytest.mark.parametrize(("alias", "advised"), [("flux-dev", 600), ("sd15", 616)])
def test_a_long_prompt_is_told_the_length_that_its_network_takes(alias, advised):
    spec = eb.Spec(alias)
    network = FAMILIES[alias].networks[FAMILIES[alias].DENOISER]
    with pytest.raises(eb.ShapeError, match=f"--tokens {advised}"):
        choose_profile("part", network, denoiser_profiles(spec), {"width": 512, "height": 512, "tokens": 600}, spec)


class Frames(Axis, frozen=True, kw_only=True):
    def range_for(self, request):
        return Range(4, 16, 64)


class Audio(Network, frozen=True):
    """A network with neither a width nor a height."""

    @property
    def axes(self):
        return (Frames(name="frames", traced_length=20, step=4),)


def test_profiles_shapes_and_memory_need_no_width_or_height():
    profiles = profiles_for(Audio(), eb.Spec("sd15"), Range(256, 512, 1024))
    assert profiles == ({"batch": Range(1, 2, 2), "frames": Range(4, 16, 64)},)
    plan = Plan(
        part="audio",
        model="",
        network=Audio(),
        precision="fp16",
        inputs=(Tensor("sample", "fp16", ("batch", "frames")),),
        outputs=(),
        profiles=profiles,
        target=Target(backend="rtx", version="1", capabilities=()),
        weights_digest=None,
        weight_inputs=(),
        weight_bytes=0,
        activation_bytes=8_000_000_000,
        versions={},
    )
    assert read_axes(plan, [(2, 8)]) == {"batch": 2, "frames": 8}
    with pytest.raises(eb.ShapeError, match="frames 6 is not a multiple of 4"):
        read_axes(plan, [(2, 6)])
    assert 1e9 < estimate_call_bytes(plan, {"batch": 2, "frames": 8}) < 2e9
