"""The limits of pods and Slurm jobs, read from folders that are laid out as the kernel's cgroup files are."""

from types import SimpleNamespace

import psutil
import pytest

from engine.devices import host_limits

GIB = 2**30
V1_UNLIMITED = 9223372036854771712


def v2(limit, used=0, cached=0, cpu="max"):
    stat = f"anon 1\nfile {cached + GIB}\nshmem {GIB}\nactive_file {cached // 4}\ninactive_file {cached * 3 // 4}\n"
    return {"memory.max": limit, "memory.current": used, "memory.stat": stat, "cpu.max": f"{cpu} 100000"}


def v1(limit, used=0, cached=0):
    stat = f"active_file 0\ninactive_file 0\ntotal_active_file {cached // 2}\ntotal_inactive_file {cached // 2}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


def v1_cpu(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}


CASES = {
    "no cgroups": (None, {}, (1000, 900, 48)),
    "no limit": ("0::/user", {"user": v2("max", 50 * GIB)}, (1000, 900, 48)),
    "pod with mapped weights": ("0::/", {"": v2(128 * GIB, 120 * GIB, 80 * GIB, cpu=350000)}, (128, 88, 4)),
    "slurm": (
        "0::/slurm/job_7/step_0/task_0",
        {
            "slurm/job_7/step_0/task_0": v2("max", GIB),
            "slurm/job_7/step_0": v2(60 * GIB, GIB, cpu=900000),
            "slurm/job_7": v2(64 * GIB, 44 * GIB, cpu=800000),
        },
        (60, 20, 8),
    ),
    "slurm with v1": (
        "5:memory:/slurm/job_7/step_0\n2:cpu,cpuacct:/\n1:name=systemd:/other\n0::/",
        {
            "memory/slurm/job_7/step_0": v1(V1_UNLIMITED, GIB),
            "memory/slurm/job_7": v1(64 * GIB, 60 * GIB, 10 * GIB),
            "memory/other": v1(GIB),
            "cpu": v1_cpu(-1),
        },
        (64, 14, 48),
    ),
    "container that sees its group as the root": (
        "5:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        {"memory": v1(8 * GIB, 9 * GIB), "cpu": v1_cpu(50000)},
        (8, 0, 1),
    ),
    "limit above the machine's": ("0::/", {"": v2(2000 * GIB, GIB, cpu=9900000)}, (1000, 900, 48)),
    "limit without use": ("0::/", {"": {"memory.max": 8 * GIB}}, (8, 8, 48)),
}


@pytest.mark.parametrize(("membership", "groups", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, groups, expected):
    if membership:
        (tmp_path / "membership").write_text(membership + "\n")
    for group, files in groups.items():
        (folder := tmp_path / "cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(str(content))
    monkeypatch.setattr(host_limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host_limits, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000 * GIB, available=900 * GIB))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(range(48)))
    memory = host_limits.host_memory_bytes() / GIB, host_limits.free_host_bytes() / GIB
    assert (*memory, host_limits.usable_cores()) == expected


def test_this_machines_own_files_can_be_read():
    assert 0 < host_limits.free_host_bytes() <= host_limits.host_memory_bytes() <= psutil.virtual_memory().total
    assert 1 <= host_limits.usable_cores() <= psutil.cpu_count()
