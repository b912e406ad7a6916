"""Deprecated spellings of settings, which are accepted in overrides, config files and stored runs."""

from typing import Any

from framework.errors import InputError

CURRENT = "cluster.optimize_device_cache"
DEPRECATED = ("cluster.optimize_cuda_cache", "cluster.optimize_xpu_cache")


def respell(tree: dict[str, Any]) -> list[str]:
    """Move the values of deprecated keys to the current setting, in place, and return the keys that had a value."""
    if not isinstance(cluster := tree.get("cluster"), dict):
        return []
    values = {key: cluster.pop(key.removeprefix("cluster."), None) for key in (CURRENT, *DEPRECATED)}
    given = {key: value for key, value in values.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        listed = " and ".join(f"{key}={str(value).lower()}" for key, value in given.items())
        raise InputError(f"{listed} are spellings of one setting, and disagree. Give only {CURRENT}.")
    cluster[CURRENT.removeprefix("cluster.")] = first
    return [key for key in given if key != CURRENT]
