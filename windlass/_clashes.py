"""Refusing a user's module that shadows one of our packages.

Their names are common, and Python looks beside the user's script first.
"""

from importlib.util import find_spec
from pathlib import Path

for _name in ("trainer", "workers", "engine", "framework"):
    _spec = find_spec(_name)
    if _spec and _spec.origin and Path(_spec.origin).resolve().parent != Path(__file__).resolve().parents[1] / _name:
        raise ImportError(
            f"{_spec.origin} hides Windlass's own package {_name!r}. Rename it, or use the `windlass` command."
        )
