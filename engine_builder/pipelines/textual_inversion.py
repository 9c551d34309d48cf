"""Provide a diffusers pipeline's ``load_textual_inversion`` for text encoders that run on engines."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.files import no_memo
from engine_builder.models.addons.embeddings import encoder_widths, read_inversion_vectors, vectors_by_encoder
from engine_builder.models.families.adapter import adapter_in
from engine_builder.models.families.added_tokens import add_token
from engine_builder.models.families.family import Checkpoint
from engine_builder.pipelines.lora_methods import resolve_weight_file
from engine_builder.weights.files import read_index
from engine_builder.weights.in_memory import state_dict_weights

_HUB_FILE_NAME = "learned_embeds.bin"
_LOCAL_FILE_NAMES = ("learned_embeds.safetensors", _HUB_FILE_NAME)


def text_adapters(pipe: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the pipeline's text encoders that are adapters, by the names of their tokenizers."""
    encoders = {name: adapter_in(getattr(pipe, part, None)) for part, name in checkpoint.family.TOKENIZERS.items()}
    return {name: encoder for name, encoder in encoders.items() if encoder is not None}


def link_tokenizers(pipe: Any, checkpoint: Checkpoint) -> None:
    """Tell each of the pipeline's text encoders its tokenizer, which carries the textual inversions."""
    for name, encoder in text_adapters(pipe, checkpoint).items():
        encoder.tokenizer = getattr(pipe, name)


def copy_borrowed_tokenizers(pipe: Any, checkpoint: Checkpoint) -> None:
    """Replace a user's tokenizers with copies, in every pipeline that uses them with these text encoders.

    The originals must not gain tokens, as the user's own text encoders have no rows for them.
    """
    for name, encoder in text_adapters(pipe, checkpoint).items():
        original = getattr(pipe, name)
        is_copy = encoder.borrowed_tokenizer is not None and original is encoder.tokenizer
        if is_copy or not encoder.parts.borrows_tokenizers:
            continue
        encoder.borrowed_tokenizer = original
        own_copy = copy.deepcopy(original)
        encoder.tokenizer = own_copy
        for other in list(encoder.parts.pipelines):
            if text_adapters(other, checkpoint).get(name) is encoder and getattr(other, name) is original:
                vars(other)[name] = own_copy


def load_textual_inversion(
    pipe: Any,
    checkpoint: Checkpoint,
    pretrained_model_name_or_path: Any,
    token: Any = None,
    tokenizer: Any = None,
    **options: Any,
) -> None:
    """Add textual inversions to the pipeline's tokenizers. The arguments are those of diffusers' method.

    With no ``tokenizer``, an inversion goes to every text encoder that it has vectors for.
    """
    sources = pretrained_model_name_or_path
    if not isinstance(sources, list):
        sources = [sources]
    tokens = token if isinstance(token, list) else [token] * len(sources)
    if len(tokens) != len(sources):
        raise InputError(f"There are {len(sources)} textual inversions and {len(tokens)} tokens.")
    tokenizer_names = checkpoint.family.TOKENIZERS
    encoder_options = [name for name in options if name in tokenizer_names]
    text_encoder = options.pop(encoder_options[0]) if encoder_options else None
    encoders = text_adapters(pipe, checkpoint)
    widths = {}
    for part, width in encoder_widths(checkpoint, "This").items():
        encoder = encoders.get(tokenizer_names[part])
        if encoder is None or text_encoder not in (None, getattr(pipe, part)):
            continue
        if tokenizer in (None, getattr(pipe, tokenizer_names[part]), encoder.borrowed_tokenizer):
            widths[part] = width
    if not widths:
        raise InputError("The tokenizer and the text encoder must be a pair of this pipeline's own.")
    copy_borrowed_tokenizers(pipe, checkpoint)

    for source, requested_token in zip(sources, tokens, strict=True):
        source_name, tensors = _read_inversion(source, options)
        stored_token, vectors = read_inversion_vectors(tensors, source_name or "The textual inversion")
        vectors_by_part = vectors_by_encoder(vectors, widths)
        if not vectors_by_part:
            raise InputError(f"The textual inversion does not fit: its vectors must be {min(widths.values())} wide.")
        name = requested_token or stored_token or source_name
        if not name:
            raise InputError("This textual inversion has no name of its own. Give it a token.")
        for part, part_vectors in vectors_by_part.items():
            add_token(getattr(pipe, tokenizer_names[part]), name, part_vectors)


def _read_inversion(source: Any, options: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Return the name, if it has one, and the tensors of an inversion in a file, a state dict or a bare tensor."""
    if isinstance(source, str | os.PathLike):
        path = Path(resolve_weight_file(source, options, _HUB_FILE_NAME))
        for file_name in _LOCAL_FILE_NAMES:
            if os.path.isfile(path / file_name):
                path = path / file_name
                break
        return path.stem, read_index(path, no_memo).weights
    name = None
    if isinstance(source, Mapping) and "string_to_param" in source:  # This is A1111's format.
        name = source.get("name")
        source = source["string_to_param"]["*"]
    return name, state_dict_weights(source if isinstance(source, Mapping) else {"emb_params": source})
