"""The reference of the settings, as `--help GROUP` and docs/settings.md show it."""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, get_args, get_origin

import yaml

from framework.settings.schema import Settings, group_of, setting_fields
from framework.settings.types import Group


class Entry(NamedTuple):
    key: str
    meaning: str
    default: str | None  # None for a group
    takes: str = ""


_KINDS = {int: "integer", float: "number", str: "text", bool: "true, false", type(None): "null"}


def entries(key: str = "") -> list[Entry]:
    """Return the entries of a setting, of a group and its contents, or without a key of all settings."""
    return [entry for entry in _all_entries() if not key or f"{entry.key}.".startswith(f"{key}.")]


def default_tree(group: type[Group] = Settings) -> dict[str, Any]:
    """Return the defaults, in which interpolations are not resolved."""
    fields = group.model_fields.items()
    return {name: default_tree(inner) if (inner := group_of(field)) else field.default for name, field in fields}


def _all_entries() -> Iterator[Entry]:
    for key, field in setting_fields():
        if group := group_of(field):
            yield Entry(key, group.__doc__ or "", None)
        else:
            yield Entry(key, field.description or "", _shown(field.default), _takes(field.annotation))


def _shown(default: Any) -> str:
    if isinstance(default, str):  # for an interpolation, show the number or the setting that it follows
        return re.sub(r"\$\{(?:\w+:)?(.*)\}", r"\1", default)
    return yaml.safe_dump(default, default_flow_style=True).removesuffix("...\n").strip()


def _takes(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return ", ".join(arguments)
    if origin is tuple:
        return f"list of {_takes(arguments[0])}" + "s" * (_takes(arguments[0]) in _KINDS.values())
    if origin is dict:
        return "mapping"
    if hasattr(kind, "__metadata__"):
        return _takes(arguments[0])
    return ", ".join(map(_takes, arguments)) if arguments else _KINDS[kind]
