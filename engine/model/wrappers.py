"""Multimodal models, which wrap a text model together with towers for images or sound. Only the text model is trained.

Where transformers has a class for the text model alone, as for Qwen3.5 and Llama 4, a run holds only that one. Its
weights then have other names than in the source, and an export gives them the source's again.
"""

from dataclasses import dataclass
from typing import Any

_WRAPPERS_OWN = ("language_model", "text_model")  # the parts of a name that lead from a wrapper to its text model


def is_wrapper(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def path_of(model: Any, module: Any) -> str:
    return next(name for name, child in model.named_modules() if child is module)


@dataclass(frozen=True)
class Renaming:
    """Maps the names in a text model to those in its wrapper. Without prefixes it changes nothing."""

    prefixes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def between(cls, text_model: Any, wrapper: Any) -> "Renaming":
        def places(model: Any) -> tuple[str, str]:
            layers_owner = path_of(model, model.get_input_embeddings()).rpartition(".")[0]
            return f"{layers_owner}.", f"{path_of(model, model.get_output_embeddings())}."

        return cls(tuple(zip(places(text_model), places(wrapper), strict=True)))

    def __call__(self, name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in self.prefixes if name.startswith(old)), name)


def unwrapped(name: str) -> str:
    """Return what a wrapper's weight or layer is called in the text model alone."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS_OWN)
