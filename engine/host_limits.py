"""How much of the host's memory and cores this process may use."""

from contextlib import suppress
from pathlib import Path

import psutil


def host_memory_bytes() -> int:
    """All that this machine has, or its container."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such controller, or no limit
            limits.append(int(Path(file).read_text()))
    return min(limits)


def free_host_bytes() -> int:
    return psutil.virtual_memory().available


def usable_cores() -> int:
    process = psutil.Process()
    cores = psutil.cpu_count(logical=False) or 1
    return min(cores, len(process.cpu_affinity())) if hasattr(process, "cpu_affinity") else cores
