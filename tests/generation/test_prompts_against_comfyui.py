"""A prompt means what it means in ComfyUI. The expected values come from running ComfyUI's own code."""

import random

import pytest
import torch
from transformers import CLIPTokenizer

from engine_builder.models.families.common.weighted_tokens import ids_and_weights, prompt_chunks
from engine_builder.models.families.prompts import CHUNKED_SYNTAX, PLAIN_SYNTAX, WEIGHTED_SYNTAX
from tests.support.comfy_prompts import comfy, comfy_encode, comfy_tokenizer
from tests.support.transformers import folder_of, stock
from tests.transformers.test_images import engines  # noqa: F401

NUMBERS = ["1.3", "0.8999999999999999", " 2 ", "-1", "+.5", "1e-1", "1_0", "5.", "1", "0", "inf", "\u0663", "1.2.3", ""]
PIECES = ["cat", "a red barn", " ", ", ", "\n", "(", "(", "(", ")", ")", ":", "\\(", "\\)", "\\", "caf\u00e9"]


def random_prompt(rng, pieces, depth=0):
    """Mix well-formed groups with stray brackets, colons and backslashes."""
    parts = []
    for _ in range(rng.randrange(7 - depth)):
        if depth < 4 and rng.random() < 0.3:
            parts.append(f"({random_prompt(rng, pieces, depth + 1)}{rng.choice(['', ':' + rng.choice(NUMBERS)])})")
        else:
            parts.append(rng.choice(pieces))
    return "".join(parts)


@pytest.mark.parametrize(
    ("syntax", "more_pieces"), [(CHUNKED_SYNTAX, []), (WEIGHTED_SYNTAX, ["[", "]", "\\[", " BREAK ", "|"])]
)
def test_any_prompt_has_comfyuis_runs_and_weights(syntax, more_pieces):
    rng = random.Random(0)
    for _ in range(5000):
        prompt = random_prompt(rng, PIECES + more_pieces)
        runs = comfy().token_weights(comfy().escape_important(prompt), 1.0)
        assert syntax.parse(prompt) == [(comfy().unescape_important(text), weight) for text, weight in runs], prompt


def test_any_prompt_has_comfyuis_chunks(model):
    tokenizer = CLIPTokenizer.from_pretrained(model / "tokenizer")
    theirs = comfy_tokenizer(tokenizer)
    rng = random.Random(0)
    chunk_counts = set()
    for _ in range(100):
        prompt = "".join(random_prompt(rng, PIECES[:5]) for _ in range(rng.randrange(12)))
        expected = torch.tensor(theirs.tokenize_with_weights(prompt))
        chunks = prompt_chunks(tokenizer, prompt, CHUNKED_SYNTAX)
        ids, weights = ids_and_weights(tokenizer, chunks, 77)
        assert ids[: len(chunks)].tolist() == expected[..., 0].tolist(), prompt
        assert (expected[..., 1] == (1 if weights is None else weights)).all(), prompt
        chunk_counts.add(len(chunks))
    assert chunk_counts >= {1, 2, 3}


def test_klein_reads_weights_as_text_and_drops_only_the_backslashes():
    prompt = r"a (red:1.3) barn \(1999\) \[x] BREAK"
    assert PLAIN_SYNTAX.parse(prompt) == [(comfy().unescape_important(comfy().escape_important(prompt)), 1)]


@pytest.mark.parametrize("kind", ["dev", "medium"])
def test_weights_move_the_embeddings_of_flux_and_sd3_as_in_comfyui(engines, shared, kind):  # noqa: F811
    pipe = stock(folder_of(shared, kind))
    t5_options = {"has_start_token": False, "pad_to_max_length": False, "max_length": 10**8}

    def t5(encoder, tokenizer, prompt, length):
        return comfy_encode(tokenizer, lambda ids: (encoder(ids)[0], None), prompt, min_length=length, **t5_options)[0]

    def clip(encoder, tokenizer, prompt):
        def encode(ids):
            output = encoder(ids, output_hidden_states=True)
            return output.hidden_states[-2], output.pooler_output if kind == "dev" else output.text_embeds

        return comfy_encode(tokenizer, encode, prompt)

    def expected(prompt):
        states, pooled = clip(pipe.text_encoder, pipe.tokenizer, prompt)
        if kind == "dev":
            return t5(pipe.text_encoder_2, pipe.tokenizer_2, prompt, 512), pooled
        states_2, pooled_2 = clip(pipe.text_encoder_2, pipe.tokenizer_2, prompt)
        t5_states = t5(pipe.text_encoder_3, pipe.tokenizer_3, prompt, 256)
        return torch.cat([torch.cat([states, states_2], -1), t5_states], 1), torch.cat([pooled, pooled_2], -1)

    prompts = ["a (red (old:0.2) barn:1.8) \\(x\\)", "plain", "((fog))"]
    with engines(kind).load("onnx") as loaded:
        support = loaded.checkpoint.family.pipeline()
        ours = support.prompt_arguments(loaded.pipeline_parts(), loaded.tokenizers(), prompts[:2], prompts[2], 77, 0)
    for prefix, row, prompt in zip(("", "", "negative_"), (0, 1, 1), prompts, strict=True):
        for name, theirs in zip(("prompt_embeds", "pooled_prompt_embeds"), expected(prompt), strict=True):
            # The error is taken token by token, so that padding cannot hide it. The limit is that of `verify` for bf16.
            errors = (ours[prefix + name][row] - theirs[0]).norm(dim=-1) / theirs[0].norm(dim=-1)
            assert errors.max() < 4e-2, (prompt, name)
