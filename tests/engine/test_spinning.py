"""Giving way to busy processes. scripts/benchmark_busy.py measures what that gains."""

import ctypes
import os
import time
from itertools import islice

import psutil
import pytest
import torch

from engine.devices import spinning


def test_the_machine_is_crowded_when_others_take_more_than_the_spare_cores(monkeypatch):
    monkeypatch.setattr(spinning, "_LOOK_EVERY_S", 0.001)
    for spare, expected in ((0, [False, True, True, False]), (2, [False, False, True, False])):
        seconds = iter([0, 0.0001, 0.0011, 0.0041, 0.0041])  # 0.1, 1, 3 and 0 cores
        assert list(islice(spinning.crowding(spare, seconds.__next__), 4)) == expected


def test_a_spare_team_outnumbers_the_cpus_changes_no_result_and_ends():
    try:
        libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        pytest.skip("this torch has another OpenMP")

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    numbers = torch.randn(2**20)
    total, before = numbers.sum(), threads()
    with spinning.spare_team(libgomp):
        team = threads() - before
        assert len(team) > len(os.sched_getaffinity(0)) and numbers.sum() == total
    deadline = time.monotonic() + 30
    while team & threads() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not team & threads()
