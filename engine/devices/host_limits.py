"""How much of the host's memory and cores this process may use.

Kubernetes, Docker and Slurm limit a job through a control group (cgroup), which psutil does not see. The limit may be
on the process's own group or on any group above it, and the tightest one counts.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the file with the limit, the file with the usage, and the prefix of the totals in memory.stat.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # each gives a quota and then a period


def host_memory_bytes() -> int:
    """Return the machine's memory, or the job's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_limits())])


def free_host_bytes() -> int:
    """Return how much more can be allocated before the machine or the job runs out."""
    return min([psutil.virtual_memory().available, *(max(limit - used, 0) for limit, used in _memory_limits())])


def usable_cores() -> int:
    """Return the number of physical cores, or fewer if the process's affinity or the job's CPU quota says so."""
    process = psutil.Process()
    affinity = [len(process.cpu_affinity())] if hasattr(process, "cpu_affinity") else []
    return min([psutil.cpu_count(logical=False) or 1, *affinity, *_cpu_quotas()])


def _memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage, in bytes, of each cgroup that has a memory limit."""
    for group in _groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            try:
                limit, used = int((group / limit_file).read_text()), 0
            except (OSError, ValueError):  # it is the other cgroup version, or the limit is "max"
                continue
            with suppress(OSError, ValueError):  # some sandboxes show only the limit
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                # The kernel drops cached files, such as mapped weights, before it kills a process, so they count as
                # free. These two counters exclude shared memory.
                cached = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                used = int((group / use_file).read_text()) - cached
            yield limit, used


def _cpu_quotas() -> Iterator[int]:
    for group in _groups("cpu"):
        for files in _CPU_FILES:
            with suppress(OSError, ValueError):  # it is the other cgroup version, or the quota is "max"
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors. A container may see only the topmost."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 has one tree, which names no controller
            root, own = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            yield from (root / group for group in (own, *own.parents))
