"""Environments of TRL's, Gymnasium's and SkyRL-Gym's kinds."""

import inspect
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...rewards.child import _number
from .calling import accepted, as_text, completed, parameters_of, require_only
from .errors import Unusable
from .snapshot import snapshot
from .tools import called, signature_of


def described(factory: Callable[..., Any]) -> dict[str, Any]:
    """Return what is known of an environment before any episode. One that needs no row is made once, as in TRL."""
    require_only(factory, ("row",))
    if "row" in parameters_of(factory):
        made = factory if inspect.isclass(factory) else inspect.signature(factory, eval_str=True).return_annotation
        if not inspect.isclass(made) or made in (inspect.Signature.empty, Any):
            return {"takes": "text", "signatures": [], "gives_reward": True}
        return _described(made, made)
    environment = Environment(factory, {})
    try:
        return _described(type(environment.instance), environment.instance)
    finally:
        with suppress(Exception):  # it was never reset, which its `close` may rely on
            environment.close()


def _described(cls: type, owner: Any) -> dict[str, Any]:
    parameters = list(parameters_of(owner.reset).values()) if hasattr(owner, "reset") else []
    columns = [one.name for one in parameters if one.default is one.empty and one.name not in ("self", "cls", "seed")]
    if _takes_text(owner):
        return {"takes": "text", "signatures": [], "gives_reward": True, "columns": columns}
    signatures = []
    for name in _tool_names(cls):
        method = getattr(owner, name)
        if owner is cls and not isinstance(inspect.getattr_static(cls, name), staticmethod):
            method = method.__get__(cls)  # binding it to anything hides `self`
        signatures.append(signature_of(name, method))
    return {
        "takes": "calls",
        "signatures": signatures,
        "gives_reward": hasattr(owner, "get_reward"),
        "columns": columns,
    }


def _takes_text(owner: Any) -> bool:
    """Tell Gymnasium's and SkyRL-Gym's kinds from TRL's, in which `step` may be a tool like any other."""
    reset, step = getattr(owner, "reset", None), getattr(owner, "step", None)
    if not callable(reset):
        if callable(step) and callable(getattr(owner, "init", None)):
            return True
        raise Unusable(f"an environment needs a method reset, and {owner!r} has none.")
    if not callable(step):
        return False
    returns = inspect.signature(step).return_annotation
    if "tuple" in str(returns).lower():
        return True
    if hasattr(owner, "get_reward") or returns in (str, "str"):
        return False
    return "seed" in parameters_of(reset) or "Args:" not in (inspect.getdoc(step) or "")


def _tool_names(cls: type) -> list[str]:
    """Return the public methods, as TRL does. It needs a docstring on each, so a `close` without one is no tool."""
    return [
        name
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_") and name not in ("reset", "get_reward") and (name != "close" or method.__doc__)
    ]


class Environment:
    """One episode's instance of an environment."""

    def __init__(self, factory: Callable[..., Any], row: Mapping[str, Any]) -> None:
        self.instance = completed(factory(row=row) if "row" in parameters_of(factory) else factory())
        self.takes_text = _takes_text(self.instance)
        self._tools = [] if self.takes_text else _tool_names(type(self.instance))

    def reset(self, row: Mapping[str, Any], messages: list[dict[str, Any]], seed: int) -> dict[str, Any]:
        """Return the fields of an Opening."""
        if not hasattr(self.instance, "reset"):
            result = completed(self.instance.init(messages))
        else:
            reset = self.instance.reset
            offered = {"seed": seed, **row} if self.takes_text or "seed" in parameters_of(reset) else row
            result = completed(reset(**accepted(reset, offered)))
        observation, info = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if observation and _is_conversation(observation):
            return {"messages": _as_messages(observation, info)}
        return {"text": "" if observation in (None, []) else _with_suffix(observation, info)}

    def call(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        if name not in self._tools:
            return {"text": f"There is no tool {name}.", "is_error": True}
        return called(getattr(self.instance, name), arguments)

    def step(self, text: str) -> dict[str, Any]:
        """Return the fields of a Step."""
        match completed(self.instance.step(text)):
            case (observation, reward, terminated, truncated, info):
                pass
            case {"observations": observation, "reward": reward, "done": terminated}:
                truncated, info = False, {}
            case other:
                raise Unusable(
                    "step has to return (text, reward, terminated, truncated, info). If it is a tool, as in TRL, give "
                    f"it the return type str. It returned {other!r}"
                )
        ends = {"terminated": bool(terminated), "truncated": bool(truncated)}
        return {"messages": _as_messages(observation, info), "reward": _finite(reward, "step"), **ends}

    def finish(self, copies: bool) -> dict[str, Any]:
        """Return the fields of an Ending."""
        if self.takes_text:
            return {}
        has_reward = hasattr(self.instance, "get_reward")
        score = _finite(completed(self.instance.get_reward()), "get_reward") if has_reward else None
        return {"score": score, "environment": snapshot(self.instance) if copies else None}

    def close(self) -> None:
        if "close" not in self._tools and callable(close := getattr(self.instance, "close", None)):
            completed(close())


def _finite(reward: Any, method: str) -> float:
    if (number := _number(reward)) is None or not math.isfinite(number):
        raise Unusable(f"the reward from {method} has to be a finite number, and is {reward!r}")
    return number


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) and "role" in item for item in value)


def _as_messages(observation: Any, info: Any) -> list[dict[str, Any]]:
    if observation is None:
        return []
    if not _is_conversation(observation):
        return [{"role": "user", "content": _with_suffix(observation, info)}]
    messages = [{**message, "content": as_text(message.get("content") or "")} for message in observation]
    return json.loads(json.dumps(messages, default=str))  # the driver cannot unpickle the user's own types


def _with_suffix(observation: Any, info: Any) -> str:
    """Add the instruction that GEM's games give apart from the observation."""
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return as_text(observation) + (f"\n{as_text(suffix)}" if suffix and isinstance(suffix, str) else "")
