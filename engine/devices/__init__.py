"""One record per kind of device. No other package names a vendor's torch namespace or a collective back end."""

from engine.devices.accelerator import NPU
from engine.devices.cpu import CPU
from engine.devices.cuda import CUDA
from engine.devices.failures import is_device_lost, is_out_of_memory
from engine.devices.memory import cap_memory, configure_allocator, peak_bytes, restart_peak
from engine.devices.network import interface_environment, loopback_environment
from engine.devices.record import HOST, HOST_BACKEND, Device
from engine.devices.xpu import XPU

__all__ = [
    "CPU",
    "CUDA",
    "HOST",
    "HOST_BACKEND",
    "NPU",
    "XPU",
    "Device",
    "cap_memory",
    "configure_allocator",
    "interface_environment",
    "is_device_lost",
    "is_out_of_memory",
    "loopback_environment",
    "peak_bytes",
    "restart_peak",
]
