"""Reading and changing settings by their dotted keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

Group = TypeVar("Group", bound=BaseModel)


def value_of(group: Any, key: str) -> Any:
    name, _, rest = key.partition(".")
    return value_of(getattr(group, name), rest) if rest else getattr(group, name)


def changed(group: Group, changes: Mapping[str, Any]) -> Group:
    """Return a copy of the settings with these values, without validating them."""
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        group = group.model_copy(update={name: changed(getattr(group, name), {rest: value}) if rest else value})
    return group
