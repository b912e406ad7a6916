"""Measuring and configuring torch's memory allocator."""

import os
import platform
import resource
from contextlib import suppress
from pathlib import Path

import torch

from engine.devices.record import HOST

_EARLIER_PEAKS: dict[torch.device, int] = {}
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def _recent_peak_bytes(device: torch.device) -> int:
    if device.type != HOST.type:
        return getattr(torch.get_device_module(device), "max_memory_allocated", lambda: 0)()
    with suppress(OSError, IndexError):
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def peak_bytes(device: torch.device) -> int:
    """Return this process's peak memory so far: that of tensors on an accelerator, or the resident size on the host."""
    return max(_EARLIER_PEAKS.get(device, 0), _recent_peak_bytes(device))


def restart_peak(device: torch.device) -> int:
    """Return the peak since the last call, and reset it. Where the system can't reset it, this is the overall peak."""
    _EARLIER_PEAKS[device], recent = peak_bytes(device), _recent_peak_bytes(device)
    if device.type != HOST.type:
        getattr(torch.get_device_module(device), "reset_peak_memory_stats", lambda: None)()
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return recent


def cap_memory(device: torch.device, limit_bytes: int) -> None:
    """Limit the allocator to this many bytes, if the device supports a limit."""
    namespace = torch.get_device_module(device)
    if hasattr(namespace, "set_per_process_memory_fraction"):
        total = namespace.get_device_properties(device).total_memory
        namespace.set_per_process_memory_fraction(min(max(limit_bytes / total, 0.0), 1.0))


def users_allocator_options() -> str:
    return ",".join(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)))


def configure_allocator(device: torch.device, options: str) -> None:
    """Apply these options to all later allocations, unless the user has set their own. This needs torch 2.10."""
    apply = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    if apply and options and device.type != HOST.type and not users_allocator_options():
        apply(options)
