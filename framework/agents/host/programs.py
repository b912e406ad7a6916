"""Running the user's own agent, with OpenAI's clients pointed at its episode."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ...rewards.child import _judged
from .calling import accepted, completed
from .errors import Unusable, explained

ARGUMENTS = ("row", "base_url", "api_key", "model")


def prepare_variables() -> None:
    """Set the environment variables that a program has from before its import."""
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # openai-agents would upload every episode
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        if name in os.environ:
            os.environ[f"WINDLASS_USER_{name}"] = os.environ[name]


def run(program: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Run one episode, and return the fields of an Ending, or else the error that the program raised."""
    with _pointing_at(offered["base_url"], offered["api_key"]):
        try:
            started = program(**accepted(program, offered))
            result = completed(started)
        except Exception as error:
            return {"error": explained(error)}
    _forget_clients(offered["api_key"], had_own_loop=not inspect.isawaitable(started))
    if result is None:
        return {}
    score, fields, failure = _judged(result)
    if failure:
        raise Unusable(f"it has to return None, a finite number or a dict with one as 'score'. It returned {result!r}")
    return {"score": score, "fields": fields}


@contextmanager
def _pointing_at(base_url: str, api_key: str) -> Iterator[None]:
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    exempt = exempt if exempt == "*" else ",".join(filter(None, (exempt, urlsplit(base_url).hostname)))
    values = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key, "no_proxy": exempt, "NO_PROXY": exempt}
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _forget_clients(api_key: str, *, had_own_loop: bool) -> None:
    """Empty the caches in which OpenAI's libraries would carry this episode's key or event loop into the next one."""
    openai: Any = sys.modules.get("openai")
    if getattr(openai, "api_key", None) == api_key:  # `openai.chat` reads the variables on its first use only
        openai.api_key = None
        openai._reset_client()
    provider: Any = sys.modules.get("agents.models.openai_provider")
    if provider and had_own_loop:
        provider._http_client = None
