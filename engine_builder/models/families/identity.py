"""Which model a user has named: its files, its LoRAs and its other add-ons, apart from how it is built."""

from typing import Any, NamedTuple

import msgspec


class Lora(NamedTuple):
    path: str
    strength: float = 1.0
    text_strength: float = 1.0

    def __str__(self) -> str:
        return f"{self.path}:{self.strength}" + f":{self.text_strength}" * (self.text_strength != self.strength)


class Model(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The fields of a ``Spec`` that say which model it is.

    A bundle, a swap, the service's loaded models and an image's metadata all carry this whole.
    """

    model: str
    revision: str | None = None
    vae: str | None = None
    loras: tuple[Any, ...] = ()
    controlnets: tuple[str, ...] = ()
    prediction_type: str | None = None
    tokenizer: str | None = None
    encoders: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    ip_adapter: str | None = None
    image_encoder: str | None = None
