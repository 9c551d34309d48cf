"""Every input that matters changes the key, and nothing else does."""

import dataclasses
import os
import shutil

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import engine_builder as eb
from engine_builder.builder.resolution import resolve
from engine_builder.core.files import no_memo
from engine_builder.models.opener import ModelOpener
from engine_builder.models.options.precision import PRECISIONS
from engine_builder.models.spec import RTX_GPUS
from engine_builder.plans.target import Target
from tests.support.models import edit_json, edit_weights, lora_pairs, write_controlnet, write_kohya

quick = settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])


def sizes(least, most):
    return st.tuples(*[st.integers(least // 8, most // 8).map(lambda side: 8 * side)] * 2)


MATTERS = {
    "min_size": sizes(8, 256),
    "opt_size": sizes(256, 768),
    "max_size": sizes(768, 2048),
    "batch": st.integers(1, 64),
    "tokens": st.integers(1, 16).map(lambda chunks: 77 * chunks),
    "precision": st.sampled_from(PRECISIONS[:3]),
    "swappable": st.booleans(),
    "gpu": st.sets(st.sampled_from(RTX_GPUS[1:]), min_size=1).map(sorted),
}
DOES_NOT = {
    "backend": st.sampled_from(["auto", "rtx"]),
    "device": st.integers(0, 7),
    "any_driver": st.booleans(),
    "exact": st.booleans(),
    "optimization_level": st.integers(0, 5),  # TensorRT-RTX has none
    "parts": st.sampled_from(["unet", "vae_decoder,unet", ()]),
    "prediction_type": st.sampled_from([None, "epsilon", "v_prediction"]),
    "tokenizer": st.sampled_from([None, "anywhere"]),
    "remote": st.sampled_from([None, "s3://bucket"]),
    "trust": st.sampled_from([(), ["key.pub"]]),
    "allow_unsigned": st.booleans(),
}
TESTED_BELOW = {"model", "revision", "vae", "loras", "controlnets", "plugins", "ranges", "static", "split_weights"}
TESTED_ELSEWHERE = {"encoders", "embeddings", "ip_adapter", "image_encoder", "frames", "config"}
requests = st.fixed_dictionaries(MATTERS)


def jobs(model, **options):
    return resolve(eb.Spec(model, **options), ModelOpener(no_memo), download=False).jobs


def keys(model, **options):
    return {part: job.key.id for part, job in jobs(model, **options).items()}


def changed(before, after):
    return {part for part in after if before.get(part) != after[part]}


def test_every_field_of_a_spec_is_accounted_for():
    assert {field.name for field in dataclasses.fields(eb.Spec)} == {
        *MATTERS,
        *DOES_NOT,
        *TESTED_BELOW,
        *TESTED_ELSEWHERE,
    }


def test_forms_of_one_graph_have_keys_of_their_own(model):
    forms = [{}, {"split_weights": False}, {"precision": "fp8"}, {"precision": "int8"}]
    unets = [jobs(model, swappable=True, gpu="sm89", **each)["unet"] for each in forms]
    assert len({job.key.id for job in unets}) == 4 and len({job.graph_key.id for job in unets}) == 1


@pytest.mark.parametrize("name", MATTERS)
@settings(quick, max_examples=12)
@given(options=requests, data=st.data())
def test_an_option_that_matters_changes_the_key(model, name, options, data):
    other = options | {name: data.draw(MATTERS[name].filter(lambda value: value != options[name]))}
    first, second = (jobs(model, parts="unet", **each)["unet"] for each in (options, other))
    assert first.key.id != second.key.id
    assert (first.graph_key.id != second.graph_key.id) == (name == "precision")


@quick
@given(options=requests, extras=st.fixed_dictionaries(DOES_NOT))
def test_nothing_else_does_nor_how_it_is_spelled(model, options, extras):
    spelled = {name: "{}x{}".format(*options[name]) for name in ("min_size", "opt_size", "max_size")}
    as_range = dict.fromkeys(spelled) | {"ranges": [":".join(spelled.values())]}
    for spelling in (spelled, as_range):
        again = options | extras | spelling | {"gpu": ", ".join(reversed(options["gpu"]))}
        assert keys(os.path.relpath(model), **again)["unet"] == keys(model, parts="unet", **options)["unet"]


@quick
@given(field=st.sampled_from(Target.__struct_fields__), value=st.text(min_size=1, max_size=8))
def test_every_field_of_a_target_changes_the_key(field, value):
    job = msgspec.structs.replace(jobs("sd15", swappable=True)["unet"], target=TENSORRT)
    other = msgspec.structs.replace(job, target=msgspec.structs.replace(TENSORRT, **{field: value}))
    assert job.key.id != other.key.id and job.graph_key == other.graph_key
    assert job.key.id != msgspec.structs.replace(job, optimization_level=5).key.id


TENSORRT = Target(backend="tensorrt", version="11.4.0.106", capabilities=("sm89",), gpu="RTX 4090", driver="580.65.06")


@settings(quick, max_examples=15)
@given(part=st.sampled_from(["unet", "text_encoder"]), tensor=st.integers(0, 999), place=st.integers(0, 99_999))
def test_one_number_changes_its_own_part_alone(model, tmp_path_factory, part, tensor, place):
    def nudge(weights):
        values = list(weights.values())[tensor % len(weights)].view(-1)
        values[place % len(values)] += 1
        return weights

    copy = shutil.copytree(model, tmp_path_factory.mktemp("model") / "copy")
    edit_weights(copy, part, nudge)
    assert changed(keys(model), keys(copy)) == {part}
    assert keys(model, swappable=True) == keys(copy, swappable=True)


def test_additions_change_the_parts_that_they_touch(model, model_copy, tmp_path):
    base, plugin = keys(model), tmp_path / "plugin.py"
    lora = write_kohya(tmp_path / "a.safetensors", lora_pairs(parts=["unet"]))
    plugin.write_text("PARTS = ['unet']\ndef rewrite(graph, part): pass")
    variants = [keys(model, loras=[(lora, strength)]) for strength in (0.5, 1)] + [keys(model, plugins=[plugin])]
    plugin.write_text("PARTS = ['unet']\ndef rewrite(graph, part): return")
    variants.append(keys(model, plugins=[plugin]))
    assert all(changed(base, variant) == {"unet"} for variant in variants)
    assert len({variant["unet"] for variant in variants}) == 4
    assert changed(base, keys(model, controlnets=[write_controlnet(tmp_path / "net")])) == {"unet", "controlnet"}
    assert "unet" in changed(base, keys(model, static=True)) & changed(base, keys(model, ranges=["512", "768"]))
    assert keys(model, vae=model_copy / "vae") == base
    edit_weights(model_copy, "vae", lambda weights: {name: value + 1 for name, value in weights.items()})
    assert changed(base, keys(model, vae=model_copy / "vae")) == {"vae_decoder", "vae_encoder"}
    edit_json(model_copy / "unet/config.json", _diffusers_version="9.9", _name_or_path="elsewhere")
    assert keys(model_copy)["unet"] == base["unet"]
    edit_json(model_copy / "unet/config.json", norm_eps=1e-3)
    assert keys(model_copy)["unet"] != base["unet"]
