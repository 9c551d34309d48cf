"""Read textual inversions, in the formats of A1111, kohya and diffusers."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from engine_builder.core.errors import InputError
from engine_builder.core.files import Memo
from engine_builder.models.families.family import Checkpoint
from engine_builder.models.families.file_kinds import identify_tensors
from engine_builder.weights.files import read_index
from engine_builder.weights.weight import FLOAT_BYTES, Weight

MAX_VECTORS = 1024
BUNDLED_PREFIX = "bundle_emb."
"""A LoRA file may hold textual inversions too. The key of each tensor is this, a name, a dot and a standard key."""
_STANDARD_KEYS = ("emb_params", "string_to_param.*", "clip_l", "clip_g")
"""The keys under which trainers store vectors. Any other key is the name of the textual inversion itself."""


def with_embeddings(checkpoint: Checkpoint, names: Sequence[str], memo: Memo) -> Checkpoint:
    """Add textual inversions. A prompt calls one by its file's name, as in UIs, or by any name that is stored in it."""
    embeddings: dict[str, dict[str, Weight]] = {}
    for name in names:
        path = Path(name).expanduser()
        stored_token, vectors = read_inversion_vectors(read_index(path, memo).weights, path)
        vectors_by_part = _fit_to_encoders(vectors, checkpoint, path)
        tokens = [path.stem]
        if stored_token and stored_token.lower() != path.stem.lower():
            tokens.append(stored_token)
        _check_tokens_are_free(tokens, embeddings)
        for token in tokens:
            embeddings[token] = vectors_by_part
    return replace(checkpoint, embeddings=embeddings)


def with_bundled_embeddings(checkpoint: Checkpoint, state_dict: Mapping[str, Weight], path: Path) -> Checkpoint:
    """Add the textual inversions in a LoRA's file. As in A1111, one whose name is taken already is passed over."""
    state_dicts: dict[str, dict[str, Weight]] = {}
    for key, weight in state_dict.items():
        if key.startswith(BUNDLED_PREFIX):
            token, _, vector_key = key.removeprefix(BUNDLED_PREFIX).partition(".")
            state_dicts.setdefault(token, {})[vector_key] = weight
    embeddings = dict(checkpoint.embeddings)
    for token, tensors in state_dicts.items():
        source = f"{token} in {path}"
        if token.lower() in map(str.lower, embeddings):
            checkpoint = checkpoint.with_note(f"{source} is not used, as another textual inversion has that name.")
            continue
        try:
            embeddings[token] = _fit_to_encoders(read_inversion_vectors(tensors, source)[1], checkpoint, source)
        except InputError as error:  # The LoRA itself still works.
            checkpoint = checkpoint.with_warning(f"{error} Prompts read {token} as plain text.")
    return replace(checkpoint, embeddings=embeddings)


def _fit_to_encoders(vectors: Mapping[str, Weight], checkpoint: Checkpoint, source: object) -> dict[str, Weight]:
    """Return the vectors for each of the model's text encoders, or raise ``InputError`` if one of those has none."""
    widths = encoder_widths(checkpoint, source)
    vectors_by_part = vectors_by_encoder(vectors, widths)
    if vectors_by_part.keys() != widths.keys():
        actual = " and ".join(str(weight.stored.shape[-1]) for weight in vectors.values())
        expected = " and ".join(str(width) for width in widths.values())
        title = checkpoint.family.title
        raise InputError(f"{source} has vectors {actual} wide. {checkpoint.name} is {title}, and takes {expected}.")
    return vectors_by_part


def _check_tokens_are_free(tokens: Sequence[str], taken: Iterable[str]) -> None:
    """Check that no earlier textual inversion has one of these names, in any case of letters."""
    lowercase_tokens = {token.lower() for token in tokens}
    for token in taken:
        if token.lower() in lowercase_tokens:
            raise InputError(f"Two of the --embedding files are called {token}, by file name or inside. Rename one.")


def encoder_widths(checkpoint: Checkpoint, source: object) -> dict[str, int]:
    """Return the embedding width of each text encoder, or raise ``InputError`` if the model takes no inversions."""
    encoders = {part: network for part, network in checkpoint.networks.items() if part in checkpoint.family.TOKENIZERS}
    if not encoders or not all(encoder.EMBEDDING_WEIGHT for encoder in encoders.values()) or checkpoint.settings.flow:
        raise InputError(f"{source} is a textual inversion, which {checkpoint.name} does not take.")
    return {part: encoder.weights()[encoder.EMBEDDING_WEIGHT][1] for part, encoder in encoders.items()}


def read_inversion_vectors(state_dict: Mapping[str, Weight], source: object) -> tuple[str | None, dict[str, Weight]]:
    """Check a textual inversion. Return the name that it gives itself, if any, and its one or two sets of vectors."""
    vectors = {key: state_dict[key] for key in _STANDARD_KEYS if key in state_dict} or dict(state_dict)
    shapes = [weight.stored.shape for weight in vectors.values()]
    has_vector_shapes = all(len(shape) in (1, 2) and 0 not in shape for shape in shapes)
    has_expected_keys = len(vectors) == 1 or vectors.keys() == {"clip_l", "clip_g"}
    if not has_vector_shapes or not has_expected_keys:
        raise InputError(f"{source} was given as a textual inversion, but it is {identify_tensors(state_dict)}.")
    holds_floats = all(weight.stored.dtype in FLOAT_BYTES for weight in vectors.values())
    vector_counts = {shape[:-1] for shape in shapes}
    if not holds_floats or len(vector_counts) > 1:
        raise InputError(f"{source} must hold floats, and as many vectors for each text encoder.")
    if len(shapes[0]) > 1 and shapes[0][0] > MAX_VECTORS:
        raise InputError(f"{source} has {shapes[0][0]} vectors, and the limit is {MAX_VECTORS}.")
    for key in vectors:
        if key not in _STANDARD_KEYS:
            return key, vectors
    return None, vectors


def vectors_by_encoder(vectors: Mapping[str, Weight], widths: Mapping[str, int]) -> dict[str, Weight]:
    """Map each text encoder to its vectors, leaving out any whose width does not fit.

    ``clip_g`` is for the last text encoder, and any other key is for the first.
    """
    parts = list(widths)
    by_part = {}
    for key, weight in vectors.items():
        part = parts[-1] if key == "clip_g" else parts[0]
        by_part[part] = weight
    return {part: weight for part, weight in by_part.items() if weight.stored.shape[-1] == widths[part]}
