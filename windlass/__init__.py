"""Windlass's public Python surface. Every other module is private and may move."""

from engine.devices import Device
from engine.registry import register_device
from framework.errors import InputError, RunError
from trainer.loop import train

__all__ = ["Device", "InputError", "RunError", "register_device", "train"]
