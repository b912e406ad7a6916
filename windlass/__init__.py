"""Windlass's public Python surface. Every other module is private and may move."""

import windlass._clashes  # noqa: F401 (first, to name a file that would break the next imports)

# isort: split
from collections.abc import Sequence
from pathlib import Path

from engine.devices import Device
from engine.registry import find_device, register_device
from framework.errors import InputError, RunError
from trainer.callbacks import Callback

__all__ = ["Callback", "Device", "InputError", "RunError", "find_device", "register_device", "train"]


def train(overrides: Sequence[str]) -> Path:
    """Run what `python -m trainer` would with these overrides. Returns the run directory."""
    # Here, so that a plug-in, which every node imports, does not wait for transformers.
    from framework.user_code import refuse_run_within_import
    from trainer.monitor.display import shown
    from trainer.run import run
    from trainer.startup.compose import compose
    from trainer.startup.plugins import load_plugins

    refuse_run_within_import()
    try:
        settings = compose(overrides)
        load_plugins(settings.run.plugins)
        return run(settings)
    except (InputError, RunError) as error:
        error.args = (shown(str(error)),)
        raise
