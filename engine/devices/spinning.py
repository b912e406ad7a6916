"""Keeping torch's CPU threads from spinning while other processes need the cores.

A libgomp thread spins for milliseconds before it sleeps, which is fastest on an otherwise idle machine. Beside a busy
process, it wastes its share of the core waiting for a thread that is not running. libgomp reads its settings only once,
but it spins only briefly whenever it has more threads than there are CPUs. Starting a spare team of sleeping threads
triggers that behaviour, and changes no result.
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
_TOLERATED_CORES = 0.3  # Ray's own processes and the driver use less than this


@cache
def spin_only_when_alone() -> None:
    """Start a thread that curbs spinning while the machine is busy.

    Do nothing if the user has set a wait policy, or if torch uses another OpenMP library.
    """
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
    """Yield, at each interval, whether other processes used more cores than this process leaves spare."""
    before = others_seconds()
    while True:
        time.sleep(_LOOK_EVERY_S)
        taken, before = (now := others_seconds()) - before, now
        yield taken / _LOOK_EVERY_S > spare_cores + _TOLERATED_CORES


def _others_seconds() -> float:
    """Return the CPU time that other processes have used on the cores that this process may use."""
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
    """Keep an extra team of sleeping OpenMP threads within the context.

    libgomp keeps a team for as long as the thread that started it lives.
    """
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
