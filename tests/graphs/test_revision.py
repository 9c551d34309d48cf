"""Cached graphs are found by revision, so a changed graph under the old revision would serve stale plans."""

import hashlib

import onnx
import pytest

from engine_builder.cache.jobs import GRAPH_REVISION, PLAN_REVISION
from tests.support.models import write_controlnet
from tests.support.stages import small_spec, tuned_graphs
from tests.support.transformers import folder_of
from tests.transformers.test_images import PARTS, RANGES

FINGERPRINTS = {
    (1, 1): "7f7acba55c4b3f03",
    (1, 2): "31bfdeb6983d0504",
    (1, 3): "68490d6d54058f30",
    (1, 4): "8944a87eb909b396",
}
"""By graph and plan revision. Add a line for a new revision; never change one that was released."""


def fingerprint(path, weight_inputs=()):
    """Return a digest of what the outputs compute, whatever the nodes' names and order."""
    graph = onnx.load(path).graph
    known = {"": ""} | {value.name: value.name for value in graph.input}
    for tensor in graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        known[tensor.name] = f"{array.dtype} {array.shape} {[f'{value:.3g}' for value in array.ravel().tolist()]}"
    for node in graph.node:
        attributes = sorted(
            (attribute.name, onnx.helper.get_attribute_value(attribute)) for attribute in node.attribute
        )
        for index, name in enumerate(node.output):
            known[name] = hashlib.sha256(
                repr((node.op_type, attributes, [known[i] for i in node.input], index)).encode()
            ).hexdigest()
    return [known[output.name] for output in graph.output], sorted(
        (w.name, w.shape, w.channels_last) for w in weight_inputs
    )


def digest_of(fingerprints):
    return hashlib.sha256(repr(fingerprints).encode()).hexdigest()[:16]


def tuned_digest(parts):
    return digest_of([fingerprint(tuned, weight_inputs) for _, tuned, weight_inputs in parts])


@pytest.fixture
def graphs_for(shared, tmp_path_factory):
    def prepare(model, **options):
        return list(tuned_graphs(small_spec(model, **options), shared / "cache", tmp_path_factory.mktemp("graphs")))

    return prepare


def test_graphs_change_only_with_the_revision(graphs_for, model):
    digest = tuned_digest(graphs_for(model) + graphs_for(model, swappable=True))
    assert digest == FINGERPRINTS[GRAPH_REVISION, PLAN_REVISION], "raise the revision, and add this fingerprint"


OTHERS = {
    "SD 2 with a ControlNet": ("tiny2", {"controlnets": True}),
    "SDXL": ("tinyxl", {}),
    "SDXL, swappable": ("tinyxl", {"swappable": True}),
    "SDXL with a ControlNet, swappable": ("flatxl", {"controlnets": True, "swappable": True}),
    "inpainting": ("tiny-inpaint", {}),
    "fp32": ("tiny", {"precision": "fp32"}),
    "bf16": ("tiny", {"precision": "bf16", "parts": "vae_decoder", "swappable": True}),
}
OTHER_FINGERPRINTS = {
    (1, 1): {
        "SD 2 with a ControlNet": "a0b6d3ff8eb1d90e",
        "SDXL": "8f1a79d7d946226c",
        "SDXL, swappable": "e65774056fa85707",
        "SDXL with a ControlNet, swappable": "1bb53ee57a3787b0",
        "inpainting": "9b1a94cc71874738",
        "fp32": "e02fd43a8e65fbcc",
        "bf16": "d0fdad9d7b88ae21",
    },
    (1, 2): {
        "SD 2 with a ControlNet": "67ff4bb97bdf2076",
        "SDXL": "a1930af77be20554",
        "SDXL, swappable": "dccfadcf3b7df463",
        "SDXL with a ControlNet, swappable": "4b6e42f45954ddae",
        "inpainting": "7574ed67bdac440c",
        "fp32": "59353fcdd6fac92c",
        "bf16": "3c45820c2a320f61",
    },
    (1, 3): {
        "SD 2 with a ControlNet": "67ff4bb97bdf2076",
        "SDXL": "a39523f7a688fd0c",
        "SDXL, swappable": "ced38e352da99542",
        "SDXL with a ControlNet, swappable": "fa9c4afdf32e6545",
        "inpainting": "7574ed67bdac440c",
        "fp32": "59353fcdd6fac92c",
        "bf16": "3c45820c2a320f61",
    },
    (1, 4): {
        "SD 2 with a ControlNet": "67ff4bb97bdf2076",
        "SDXL": "a39523f7a688fd0c",
        "SDXL, swappable": "893e7604f8cfdb87",
        "SDXL with a ControlNet, swappable": "403d8928547aab82",
        "inpainting": "7574ed67bdac440c",
        "fp32": "59353fcdd6fac92c",
        "bf16": "3c45820c2a320f61",
    },
}


@pytest.mark.parametrize("case", OTHERS)
def test_so_do_those_of_every_other_family_network_and_precision(graphs_for, make_model, tmp_path, case):
    kind, options = OTHERS[case]
    if "controlnets" in options:
        options = options | {"controlnets": [write_controlnet(tmp_path / "net", kind)]}
    parts = graphs_for(make_model(kind), **options)
    if "swappable" not in options:  # plan revision 1 compiled the exported graph as it was
        released_parts = parts
        if kind == "tinyxl":  # and it built both halves of SDXL's VAE in fp32
            vae = graphs_for(make_model(kind), parts="vae_decoder,vae_encoder", precision="fp32")
            released_parts = parts[:-2] + vae
        digest = digest_of([fingerprint(exported) for exported, _, _ in released_parts])
        assert digest == OTHER_FINGERPRINTS[GRAPH_REVISION, 1][case]
    assert tuned_digest(parts) == OTHER_FINGERPRINTS[GRAPH_REVISION, PLAN_REVISION][case]


TRANSFORMER_FINGERPRINTS = {
    (1, 2): {
        "dev": "a74e2b79a6050826",
        "schnell": "1cbf42e51f3a44af",
        "medium": "5455536c63d1fc59",
        "large": "798acde44f50bcb7",
        "klein": "387bbeabbb6a1a58",
    },
    (1, 3): {
        "dev": "a74e2b79a6050826",
        "schnell": "1cbf42e51f3a44af",
        "medium": "5455536c63d1fc59",
        "large": "798acde44f50bcb7",
        "klein": "387bbeabbb6a1a58",
    },
    (1, 4): {
        "dev": "df60a9896dc9bc01",
        "schnell": "627a16bf2b96ce0e",
        "medium": "9c491567d2b57df4",
        "large": "beb805c07c0b6b6f",
        "klein": "a42bea1b3fa91f24",
    },
}


@pytest.mark.parametrize("kind", PARTS)
def test_and_those_of_the_transformer_families(graphs_for, shared, kind):
    parts = graphs_for(folder_of(shared, kind), **RANGES, swappable=True, parts=PARTS[kind])
    assert tuned_digest(parts) == TRANSFORMER_FINGERPRINTS[GRAPH_REVISION, PLAN_REVISION][kind]
