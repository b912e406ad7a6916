"""`run.plugins`: modules that extend Windlass when they are imported."""

import importlib
from collections.abc import Iterable

from framework.errors import InputError, brief


def load_plugins(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except Exception as error:  # the user's module may raise anything
            raise InputError(
                f"run.plugins: cannot import {name}. Give the name of a module that is installed or in PYTHONPATH. "
                f"{brief(error)}"
            ) from None
