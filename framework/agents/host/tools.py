"""Functions and methods as tools: their signatures for the driver, and their calls."""

import enum
import functools
import inspect
import math
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Union

from ...sandbox import SandboxError, python_tool
from .calling import as_text, completed, parameters_of
from .errors import Unusable

_PLAIN_HINTS = (int, float, str, bool, type(None), list, tuple, dict, Any, ...)


def signature_of(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """Return what a schema is made from. The driver makes it, because transformers would import torch here."""
    parameters, inner = parameters_of(function), function
    while isinstance(inner, functools.partial):  # the model must not see what the user has bound
        parameters, inner = {key: p for key, p in parameters.items() if key not in inner.keywords}, inner.func
    if not inspect.isroutine(inner) and not inspect.isclass(inner):
        documented = inner.__call__ if inner.__call__.__doc__ else inner  # type: ignore[operator]
        doc, inner = inspect.getdoc(documented), inner.__call__  # type: ignore[operator]
    else:
        doc = inspect.getdoc(inner)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise Unusable(f"{name} is a generator. A tool has to return its result.")
    scope, hints = getattr(inspect.unwrap(inner), "__globals__", {}), {}
    for key, parameter in parameters.items():
        if parameter.kind == parameter.POSITIONAL_ONLY:
            raise Unusable(f"the parameter {key} of {name} is positional-only, but a tool's arguments come by name.")
        if parameter.annotation is parameter.empty:
            raise Unusable(f"the parameter {key} of {name} has no type hint. Give it one, such as `{key}: str`.")
        try:
            hints[key] = _portable(_resolved(parameter.annotation, scope))
        except Exception as error:  # a hint that is a string is evaluated
            raise Unusable(
                f"the type hint of the parameter {key} of {name} cannot be used: {error}. A tool can take str, int, "
                "float, bool, Literal and Enum, and lists, tuples, dicts and unions of those."
            ) from None
    try:
        returns = {"return": _portable(_resolved(inspect.signature(function).return_annotation, scope))}
    except Exception:  # transformers, too, leaves out a result that it cannot describe
        returns = {}
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    return {"name": name, "doc": doc or "", "hints": hints | returns, "required": required}


def _resolved(annotation: Any, scope: dict[str, Any]) -> Any:
    return typing.get_type_hints(types.SimpleNamespace(__annotations__={"hint": annotation}), scope)["hint"]


def _portable(hint: Any) -> Any:
    """Return a hint that has the same schema, and that the driver can unpickle without the user's modules."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, enum.EnumType):
        origin, arguments = Literal, tuple(member.value for member in hint)  # type: ignore[var-annotated]
    if origin is Literal and arguments and all(type(value) in _PLAIN_HINTS[:5] for value in arguments):
        return Literal[arguments]
    if origin in (Union, types.UnionType):
        return Union[tuple(map(_portable, arguments))]  # noqa: UP007
    if origin in (list, tuple, dict):
        return types.GenericAlias(origin, tuple(map(_portable, arguments))) if arguments else origin
    if hint in _PLAIN_HINTS:
        return hint
    raise TypeError(f"JSON has no {getattr(hint, '__name__', hint)}")


def called(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Call a tool, and return the fields of a ToolResult."""
    try:
        if bound := sorted(arguments.keys() & getattr(function, "keywords", {}).keys()):
            raise TypeError(f"got an unexpected keyword argument {bound[0]!r}")
        result = completed(function(**arguments))
    except SandboxError as error:
        raise Unusable(str(error)) from None
    except Exception as error:
        return _error_result(error)
    return {"text": as_text(result)}


def sandboxed_python(limits: Mapping[str, Any]) -> Callable[[str], str]:
    try:
        return python_tool(**limits)
    except SandboxError as error:
        raise Unusable(str(error)) from None


def verl_tools_of(file: str) -> list[Any]:
    from . import verl_tools  # it imports pydantic and OmegaConf, which other workers do without

    try:
        return verl_tools.load(Path(file))
    except verl_tools.BadToolFile as error:
        raise Unusable(str(error)) from None


def called_as_in_verl(tool: Any, arguments: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """Call one of verl's tools, and return the fields of a ToolResult."""
    from .verl_tools import UnusableResponse

    try:
        text, reward, extra_fields = completed(tool.call(arguments, context))
    except UnusableResponse as error:
        raise Unusable(str(error)) from None
    except Exception as error:
        return _error_result(error) | {"reward": 0.0}  # as in verl
    if reward is not None and not math.isfinite(reward):
        raise Unusable(f"its reward has to be a finite number, and is {reward}.")
    return {"text": as_text(text), "reward": reward, "extra_fields": extra_fields}


def _error_result(error: Exception) -> dict[str, Any]:
    return {"text": as_text(f"{type(error).__name__}: {error}".removesuffix(": ")), "is_error": True}
