"""The Python objects that a caller passes to `windlass.train`, such as rows and reward functions.

Settings hold only plain values, so they refer to such an object as `python:NAME`. That name is what a run stores.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from framework.errors import InputError, brief

GIVEN = "python:"

_objects: ContextVar[Mapping[str, Any]] = ContextVar("objects")


def is_given(name: Any) -> bool:
    return isinstance(name, str) and name.startswith(GIVEN)


def name_of(function: Any) -> str:
    """Return a name for a function, partial or callable object that can be used in a setting and a metric."""
    function = getattr(function, "func", function)
    return re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__)) or "function"


@contextmanager
def giving(objects: Mapping[str, Any]) -> Iterator[None]:
    """Let `given_object` find these objects by their `python:` names, in this thread."""
    token = _objects.set(objects)
    try:
        yield
    finally:
        _objects.reset(token)


def given_object(name: str) -> Any:
    if name not in (objects := _objects.get({})):
        raise InputError(
            f"{name} stands for an object that was passed to windlass.train, and a run does not store those. "
            "Pass it again from Python, or give that setting another value."
        )
    return objects[name]


def pickled(key: str, value: Any) -> bytes:
    """Serialise an object for another process. Lambdas and what `__main__` defines travel with their code."""
    import cloudpickle  # a run from the command line works without it

    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # an object's own __reduce__ may raise anything
        raise InputError(
            f"{key} runs in a process of its own, and cannot be pickled for it. {brief(error)}\n"
            "If it uses a client, a lock or an open file from outside, create that inside the function, or move both "
            "to a module that you import."
        ) from None
