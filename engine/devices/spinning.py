"""Keeping torch's CPU threads from spinning while other processes need the cores.

A thread of libgomp spins for milliseconds before it sleeps, which is fastest on a machine of its own. Beside a busy
process, it spends its share of the core on waiting for a thread that is not running. libgomp reads its settings only
once, but it also spins very briefly whenever it has more threads than there are CPUs. A spare team of sleeping threads
switches that on, and changes no result.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import psutil
import torch

_LOOK_EVERY_S = 0.5
_TOLERATED_CORES = 0.3  # Ray's own processes and the driver take less


@cache
def spin_only_when_alone() -> None:
    """Start to watch the machine's load. A user's own choice of how to wait, or another OpenMP, is left as it is."""
    if {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys() or not hasattr(os, "sched_getaffinity"):
        return
    try:
        libgomp = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return
    threads = torch.get_num_threads()
    if threads > 1:
        crowded = crowding(len(os.sched_getaffinity(0)) - threads, _others_seconds)
        threading.Thread(target=_follow, args=(libgomp, crowded), name="windlass-load", daemon=True).start()


def crowding(spare_cores: int, others_seconds: Callable[[], float]) -> Iterator[bool]:
    """Yield after each pause whether other processes took more than the cores that this one leaves them."""
    before = others_seconds()
    while True:
        time.sleep(_LOOK_EVERY_S)
        taken, before = (now := others_seconds()) - before, now
        yield taken / _LOOK_EVERY_S > spare_cores + _TOLERATED_CORES


def _others_seconds() -> float:
    """Return the time that other processes have had on the CPUs that this one may use."""
    ours = os.sched_getaffinity(0)
    times = [own for number, own in enumerate(psutil.cpu_times(percpu=True)) if number in ours]
    return sum(own.user + own.nice + own.system for own in times) - time.process_time()


def _follow(libgomp: ctypes.CDLL, crowded: Iterator[bool]) -> None:
    for is_crowded in crowded:
        if is_crowded:
            with spare_team(libgomp):
                while next(crowded):
                    pass


@contextmanager
def spare_team(libgomp: ctypes.CDLL) -> Iterator[None]:
    """libgomp keeps a team's threads, asleep, for as long as the thread that started it lives."""
    has_begun, has_ended = threading.Event(), threading.Event()

    def lead() -> None:
        libgomp.GOMP_parallel(ctypes.CDLL(None).getpid, None, len(os.sched_getaffinity(0)) + 1, 0)
        has_begun.set()
        has_ended.wait()

    threading.Thread(target=lead, name="windlass-spare-team", daemon=True).start()
    has_begun.wait()
    try:
        yield
    finally:
        has_ended.set()
