"""Serve the model of an operator's recipe under one name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine_builder.core.errors import InputError
from engine_builder.core.events import Event
from engine_builder.models.spec import MAX_REPEATS, Spec, map_paths

_ADDED_FIELDS = ("loras", "embeddings")
"""What a request lists in these fields is added to what the recipe lists."""


@dataclass(frozen=True)
class Recipe:
    """The options that a name stands for. They are the operator's, so their files may be anywhere."""

    name: str
    options: Mapping[str, Any]
    """These are keyword arguments for ``Spec``."""
    weights_from: str | None = None
    messages: Sequence[Event] = ()
    """These are the notes and warnings from reading it, which wait for the log to begin."""

    def __post_init__(self) -> None:
        Spec(**self.options)  # A bad value stops the server before it listens.

    def apply_to(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        """Return the recipe's options together with those of a request that names it. A request changes none."""
        own = Spec(**self.options)
        options = {name: getattr(own, name) if name in MAX_REPEATS else value for name, value in self.options.items()}
        for name, value in requested.items():
            if name in _ADDED_FIELDS:
                options[name] = [*getattr(own, name), *value]
            elif name == "revision" or (name in self.options and name != "model"):
                raise self.fixed_option_error(name)
            elif name != "model":
                options[name] = value
        return options

    def fixed_option_error(self, name: str) -> InputError:
        return InputError(f"{self.name} is served from a recipe, which decides its {name}. Leave {name} out.")

    def paths(self) -> set[tuple[str, str]]:
        """Return each name of a file or a model in the recipe, with its field."""
        paths = set()

        def collect(field: str, path: str) -> str:
            paths.add((field, path))
            return path

        map_paths(Spec(**self.options), collect)
        return paths
