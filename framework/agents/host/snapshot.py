"""A copy of an environment that a reward process can unpickle without the user's files on its import path."""

import sys
import sysconfig
from contextlib import suppress
from functools import cache
from typing import Any

import cloudpickle

# A class travels with the globals that its methods use, which may hold a whole data set, and it does so every episode.
_LARGEST_CLASS_BYTES = 2**20
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Copy:
    """This is unpickled as an instance of the class with these attributes, without running any of the class's code."""

    def __init__(self, cls: type, attributes: dict[str, Any]) -> None:
        self._cls, self._attributes = cls, attributes

    def __reduce__(self) -> tuple[Any, ...]:
        def rebuild(cls: type, attributes: dict[str, Any]) -> Any:  # a nested function is pickled by value
            instance: Any = object.__new__(cls)
            for name, value in attributes.items():
                object.__setattr__(instance, name, value)
            return instance

        return rebuild, (self._cls, self._attributes)


def snapshot(instance: Any) -> bytes:
    """Pickle an instance, without those of its attributes that cannot be pickled."""
    original: Any = type(instance)
    cls, state = _portable(original), object.__getstate__(instance)
    parts: Any = state if isinstance(state, tuple) else (state,)  # a class with slots has two dicts
    attributes = {name: value for part in parts for name, value in (part or {}).items()}
    with suppress(Exception):
        return cloudpickle.dumps(_Copy(cls, attributes))
    if not _size(cls):  # a global that it uses has changed since an earlier episode
        _portable.cache_clear()
        cls = _portable(original)
    return cloudpickle.dumps(_Copy(cls, {name: value for name, value in attributes.items() if _size(value)}))


@cache
def _portable(cls: type) -> type:
    """Return the class, or else a class of the same name with those of its members that can travel."""
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_installed = file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file
        if file.endswith(".py") and not is_installed and getattr(module, "__name__", None) == name:
            cloudpickle.register_pickle_by_value(module)
    # A copy with __del__ would release the original's resources again, from another process.
    if cls.__new__ is object.__new__ and not hasattr(cls, "__del__") and 0 < _size(cls) <= _LARGEST_CLASS_BYTES:
        return cls
    members = {name: member for base in reversed(cls.__mro__[:-1]) for name, member in vars(base).items()}
    slots = {name for name, member in members.items() if type(member).__name__ == "member_descriptor"}
    kept = {name: member for name, member in members.items() if not name.startswith("__") and name not in slots}
    return type(cls.__name__, (), {name: one for name, one in kept.items() if 0 < _size(one) <= _LARGEST_CLASS_BYTES})


def _size(value: Any) -> int:
    """Return the size of a value's pickle, or 0 if it has none."""
    try:
        return len(cloudpickle.dumps(value))
    except Exception:  # an object's own __reduce__ may raise anything
        return 0
