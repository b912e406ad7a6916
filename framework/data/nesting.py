"""The limit on how deep a row's values are nested. Pickle, JSON and chat templates all recurse into them."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from framework.errors import InputError

MAX_DEPTH = 100
_SCALARS = frozenset({str, int, float, bool, type(None)})


def too_deep(place: str, what: str) -> InputError:
    return InputError(f"{place}: {what} is nested over {MAX_DEPTH} levels deep. Flatten it, or store it as text.")


def require_shallow(values: Mapping[str, Any], place: str) -> None:
    """Refuse a column that is nested too deep, or that holds itself."""
    for column, value in values.items():
        level, depth = [] if type(value) in _SCALARS else [value], 0
        while level:
            if (depth := depth + 1) > MAX_DEPTH:
                raise too_deep(place, f"the column {column[:60]!r}")
            level = list({id(it): it for held in level for it in _items(held) if type(it) not in _SCALARS}.values())


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return value
    if isinstance(value, Mapping):
        return value.values()
    return value.flat if isinstance(value, np.ndarray) and value.dtype == object else ()
