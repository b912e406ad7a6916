"""Looking up a device by name, and an engine by (strategy, device)."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from engine.devices import CPU, CUDA, NPU, XPU, Device
from framework.errors import InputError, suggest

if TYPE_CHECKING:
    from engine.training.fsdp import FsdpEngine

_DEVICES: dict[str, Device] = {}
_ENGINES: dict[tuple[str, str], Callable[[], type["FsdpEngine"]]] = {}


def _fsdp2() -> type["FsdpEngine"]:
    from engine.training.fsdp import FsdpEngine  # this import takes seconds, which merely counting devices avoids

    return FsdpEngine


def register_device(device: Device) -> None:
    """Make `cluster.device=<device.name>` work, with the FSDP2 engine. A known name is replaced."""
    _DEVICES[device.name] = device
    _ENGINES["fsdp2", device.name] = _fsdp2


def known_devices() -> list[Device]:
    """Return the registered devices in the order that `auto` prefers them, which is the last registered first."""
    return list(reversed(_DEVICES.values()))


def find_device(name: str) -> Device:
    """Return the device with this name or, for `auto`, the most preferred one that this machine has."""
    if name == "auto":
        return next(device for device in known_devices() if device.count())
    if name not in _DEVICES:
        raise InputError(f"cluster.device={name} is not auto or one of {', '.join(_DEVICES)}.{suggest(name, _DEVICES)}")
    return _DEVICES[name]


def unusable_accelerators(kinds: Iterable[Device]) -> list[str]:
    """Return a sentence for each kind of accelerator that this machine has and torch does not find."""
    return [why for device in kinds if not device.count() and (why := device.why_absent())]


def find_engine(strategy: str, device: Device) -> type["FsdpEngine"]:
    return _ENGINES[strategy, device.name]()


for _device in (CPU, NPU, XPU, CUDA):
    register_device(_device)
