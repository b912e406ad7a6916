"""Windlass's public Python surface. Every other module is private and may move."""

import windlass._clashes  # noqa: F401 (first, to name a file that would break the next imports)

# isort: split
from engine.devices import Device
from engine.registry import find_device, register_device
from framework.errors import InputError, RunError
from trainer.loop import train

__all__ = ["Device", "InputError", "RunError", "find_device", "register_device", "train"]
