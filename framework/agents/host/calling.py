"""Calling the user's plain and async functions, and reading what they return."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from .errors import Unusable


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the worker's one event loop. Clients that the user keeps between calls are bound to it."""
    return asyncio.new_event_loop()


def completed(result: Any) -> Any:
    """Wait for the result of an async function. A plain one has run outside any loop, so it may start its own."""
    return _loop().run_until_complete(result) if inspect.isawaitable(result) else result


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters, without `*args` and `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the offered arguments that the function takes."""
    if any(p.kind == p.VAR_KEYWORD for p in inspect.signature(function).parameters.values()):
        return dict(offered)
    return {name: offered[name] for name in parameters_of(function) if name in offered}


def require_only(function: Callable[..., Any], offered: tuple[str, ...]) -> None:
    """Refuse a function that needs any other argument than these."""
    for name, parameter in parameters_of(function).items():
        if parameter.default is parameter.empty and (
            name not in offered or parameter.kind == parameter.POSITIONAL_ONLY
        ):
            raise Unusable(f"it needs the argument {name}, but can only be given {', '.join(offered)}, by name.")


def as_text(value: Any) -> str:
    """Return `str(value)` as TRL does, or the text of a list of content blocks."""
    blocks = value if isinstance(value, list) else [value]
    kinds = [str(block.get("type")) if isinstance(block, Mapping) else "" for block in blocks]
    has_media = isinstance(value, list) and not {"image", "image_url", "video", "audio"}.isdisjoint(kinds)
    if has_media or any(type(block).__module__.startswith("PIL.") for block in blocks):
        raise Unusable("it returned an image or other media, and Windlass trains on text alone so far.")
    if isinstance(value, list) and set(kinds) == {"text"} and all("text" in block for block in blocks):
        value = "".join(str(block["text"]) for block in blocks)
    return str(value).encode(errors="replace").decode()  # a tokenizer refuses half a Unicode character
