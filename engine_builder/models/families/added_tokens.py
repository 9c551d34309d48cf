"""Keep textual inversions in tokenizers.

A tokenizer carries the vectors of the tokens that were added to it, and a call of a text encoder brings those that it
uses. As in diffusers, an inversion with several vectors is the tokens ``name``, ``name_1``, ``name_2`` and so on.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.models.families.prompts import PromptSyntax
from engine_builder.weights.weight import Weight

ADDED_VECTORS_INPUT = "added_vectors"
"""The name of a text encoder's extra input, which maps token ids to the vectors that its weights lack."""


def inversions_of(tokenizer: Any) -> dict[str, Any]:
    """Return the tokenizer's own dict of inversions. It maps a name to a tensor with a row for each token."""
    inversions: dict[str, Any] = vars(tokenizer).setdefault("_inversions", {})
    return inversions


def _token_names(name: str, count: int) -> list[str]:
    return [name, *(f"{name}_{index}" for index in range(1, count))]


def add_token(tokenizer: Any, name: str, vectors: Any) -> None:
    """Add a textual inversion to the tokenizer, or replace one that has the same name and number of vectors."""
    import torch
    from transformers import AddedToken

    from engine_builder.weights.arrays import WeightReader

    if isinstance(vectors, Weight):
        vectors = torch.tensor(WeightReader("fp32")(name, vectors))
    vectors = vectors.detach().float().reshape(-1, vectors.shape[-1])
    tokens = _token_names(name, len(vectors))
    if len(inversions_of(tokenizer).get(name, ())) != len(vectors):
        _check_tokens_are_free(tokenizer, name, tokens)
    tokenizer.add_tokens([AddedToken(token, single_word=True, normalized=True) for token in tokens])
    inversions_of(tokenizer)[name] = vectors


def _check_tokens_are_free(tokenizer: Any, name: str, tokens: Sequence[str]) -> None:
    taken = {token.lower() for token in tokenizer.added_tokens_encoder}
    if name in tokenizer.get_vocab():
        taken.add(name)
    for token in tokens:
        if token in taken or token.lower() in taken:
            raise InputError(
                f"The tokenizer has the token {token} already. Give the textual inversion {name} another name."
            )


def _inversion_ids(tokenizer: Any) -> dict[str, list[int]]:
    """Return the ids of each inversion's tokens, by its name."""
    return {
        name: tokenizer.convert_tokens_to_ids(_token_names(name, len(vectors)))
        for name, vectors in inversions_of(tokenizer).items()
    }


def split_at_inversions(tokenizer: Any, ids: Sequence[int]) -> list[list[int]]:
    """Split token ids into runs. The id of an inversion's first token becomes a run of the ids of all its tokens."""
    ids_by_first = {token_ids[0]: token_ids for token_ids in _inversion_ids(tokenizer).values()}
    runs: list[list[int]] = [[]]
    for token_id in ids:
        if token_id in ids_by_first:
            runs += [ids_by_first[token_id], []]
        else:
            runs[-1].append(token_id)
    return runs


def with_names_escaped(prompt: str, tokenizer: Any, syntax: PromptSyntax) -> str:
    """Escape the inversions' names in a prompt, so that the brackets of ``bad (1)`` are not read as a weight."""
    for name in sorted(inversions_of(tokenizer), key=len, reverse=True):
        prompt = re.sub(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", lambda match: syntax.escape(match[0]), prompt)
    return prompt


def inversions_named_in(tokenizer: Any, ids: Collection[int]) -> set[str]:
    """Return the names of the inversions that these token ids use."""
    return {name for name, token_ids in _inversion_ids(tokenizer).items() if token_ids[0] in ids}


def spell_out_inversions(prompt: str, tokenizer: Any) -> str:
    """Replace the name of each inversion in the prompt with all its tokens.

    This takes the place of diffusers' ``_maybe_convert_prompt``, which gives a name with a capital only one vector.
    """
    added_tokens = tokenizer.added_tokens_encoder
    spellings = {}
    for name in added_tokens:
        count = 1
        while f"{name}_{count}" in added_tokens:
            count += 1
        if count > 1:
            spellings[name.lower()] = " ".join(_token_names(name, count))
    any_name = "|".join(re.escape(name) for name in sorted(spellings, key=len, reverse=True))
    return re.sub(rf"(?i)(?<!\w)({any_name})(?!\w)", lambda match: spellings.get(match[0].lower(), match[0]), prompt)


def text_inputs(tokenizer: Any, input_ids: Any) -> dict[str, Any]:
    """Return the inputs of a text encoder: the ids, and the vectors of any inversions among them."""
    inputs = {"input_ids": input_ids}
    if tokenizer is None or not inversions_of(tokenizer):
        return inputs
    used_ids = set(input_ids.flatten().tolist())
    vectors = {}
    for name, token_ids in _inversion_ids(tokenizer).items():
        for token_id, vector in zip(token_ids, inversions_of(tokenizer)[name], strict=True):
            if token_id in used_ids:
                vectors[token_id] = vector
    if vectors:
        inputs[ADDED_VECTORS_INPUT] = vectors
    return inputs
