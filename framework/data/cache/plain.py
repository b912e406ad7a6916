"""Values as bytes and back, with their exact types, in a pickle that can name only classes that hold data."""

import io
import pickle
import sys
from dataclasses import is_dataclass
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

# Besides the built-in types, these are what the file readers return, what transforms often make, and our own records.
_ALLOWED = {
    "collections": ("Counter", "OrderedDict"),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pandas._libs.tslibs.timedeltas": ("_timedelta_unpickle",),
    "pandas._libs.tslibs.timestamps": ("_unpickle_timestamp",),
    "pytz": ("FixedOffset", "_UTC", "_p"),
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo",),
    "framework.data.examples": ("Example",),
    "framework.data.prompts": ("Prompt",),
    "framework.data.rows": ("Row",),
    "framework.data.readers.tally": ("Tally",),
    __name__: ("_array", "_scalar"),
}
_OUR_MODULES = "framework.data."


class NotPlain(Exception):
    """Rebuilding a value would call the class or function that the message names."""


def dumps(value: Any, *, is_trusted: bool = False) -> bytes:
    """Pickle a value, or raise NotPlain if `loads` would refuse it.

    With `is_trusted`, for bytes that stay in this process, any value is allowed.
    """
    stream = io.BytesIO()
    (_Pickler if is_trusted else _PlainPickler)(stream, protocol=5).dump(value)
    return stream.getvalue()


def loads(data: bytes, *, is_trusted: bool = False) -> Any:
    return pickle.loads(data) if is_trusted else _PlainUnpickler(io.BytesIO(data)).load()


def _array(dtype: str, shape: tuple[int, ...], data: bytes) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _scalar(dtype: str, data: bytes) -> Any:
    return np.frombuffer(data, dtype)[0]


def _is_allowed(module: str, name: str) -> bool:
    if name in _ALLOWED.get(module, ()):
        return True
    ours = getattr(sys.modules.get(module), name, None) if module.startswith(_OUR_MODULES) else None
    return isinstance(ours, type) and issubclass(ours, float | int | str | tuple)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, float) and kind.__module__.startswith(_OUR_MODULES):  # keep the spelling that the file had
            return kind, (str(value),)
        if kind is np.ndarray and value.dtype.kind in "biufcmMSU":
            return _array, (value.dtype.str, value.shape, value.tobytes())
        if isinstance(value, np.generic) and value.dtype.kind in "biufcmMSU" and value.itemsize:
            return _scalar, (value.dtype.str, value.tobytes())
        if kind is ZoneInfo:
            return ZoneInfo, (value.key,)
        return NotImplemented


class _PlainPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Refuse what is not plain data. Pickle also passes the classes and functions that rebuild values here."""
        if callable(value):
            module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", repr(value))
            if not _is_allowed(module, name):
                raise NotPlain(f"{module}.{name}")
        elif not is_dataclass(value) and isinstance(value.__reduce_ex__(5), str):  # a singleton, stored by its name
            raise NotPlain(f"{type(value).__module__}.{type(value).__name__}")
        return super().reducer_override(value)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not _is_allowed(module, name):
            raise NotPlain(f"{module}.{name}")
        return super().find_class(module, name)
