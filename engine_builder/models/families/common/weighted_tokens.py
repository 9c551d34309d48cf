"""Turn a prompt into tokens with weights, and apply those weights to a text encoder's states, as ComfyUI does."""

from collections.abc import Sequence
from typing import Any

import torch

from engine_builder.models.families.added_tokens import split_at_inversions, with_names_escaped
from engine_builder.models.families.prompts import BREAK, PromptSyntax
from engine_builder.models.networks.clip import CLIP_TOKENS

CHUNK_CAPACITY = CLIP_TOKENS - 2
"""A chunk holds this many of the prompt's tokens, between its start and end marks."""
_MAX_UNBROKEN_TOKENS = 7
"""A run of up to this many tokens is not split between two chunks. It moves whole to the second."""

Tokens = list[tuple[int, float]]
"""These are token ids, paired with their weights."""


def _token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


def prompt_tokens(tokenizer: Any, prompt: str, syntax: PromptSyntax) -> Tokens:
    """Tokenize a prompt for an encoder that reads it in one piece."""
    return [(token, weight) for text, weight in syntax.parse(prompt) for token in _token_ids(tokenizer, text)]


def prompt_chunks(tokenizer: Any, prompt: str, syntax: PromptSyntax) -> list[Tokens]:
    """Tokenize a prompt for CLIP, starting a new chunk when one is full or the prompt says ``BREAK``."""
    chunks: list[Tokens] = [[]]
    for text, weight in syntax.parse(with_names_escaped(prompt, tokenizer, syntax)):
        if syntax.a1111_marks and text == BREAK:
            chunks.append([])
            continue
        for run in split_at_inversions(tokenizer, _token_ids(tokenizer, text)):
            if CHUNK_CAPACITY - len(chunks[-1]) < len(run) <= _MAX_UNBROKEN_TOKENS:
                chunks.append([])
            for token in run:
                if len(chunks[-1]) == CHUNK_CAPACITY:
                    chunks.append([])
                chunks[-1].append((token, weight))
    return chunks


def ids_and_weights(
    tokenizer: Any, rows: Sequence[Tokens], length: int, has_start_mark: bool = True
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the ids of the rows, with their marks and cut or padded to ``length``, and their weights.

    The weights are None if all are 1. Otherwise the ids end with an extra row for the empty prompt, which
    ``apply_weights`` needs.
    """
    is_weighted = any(weight != 1 for row in rows for _, weight in row)
    empty_row: Tokens = []
    start: Tokens = [(tokenizer.bos_token_id, 1.0)] if has_start_mark else []
    table = []
    for row in [*rows, empty_row] if is_weighted else rows:
        marked = [*(start + row)[: length - 1], (tokenizer.eos_token_id, 1.0)]
        table.append(marked + [(tokenizer.pad_token_id, 1.0)] * (length - len(marked)))
    ids, weights = torch.tensor(table, dtype=torch.float32).unbind(-1)
    return ids.int(), weights[:-1] if is_weighted else None


def apply_weights(states: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Move every token's state away from that of the empty prompt by its weight, and drop the empty prompt's row."""
    if weights is None:
        return states
    return torch.lerp(states[-1].float(), states[:-1].float(), weights[..., None].to(states.device))
