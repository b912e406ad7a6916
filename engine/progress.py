"""Telling a slow process from a stuck one, by a count that rises whenever it finishes a piece of work."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import psutil

_MIN_SLOW_LIMIT_S = 900.0
_BLOCK_BYTES = 2**26  # far more than an idle Ray worker reads and writes within the slow limit

_count = 0
_under_way: list[str] = []  # "slow" and "waiting", once for each open context of any thread


def note_progress() -> None:
    """Count one piece of work, such as a pass, a decoding round or a weight. This never waits for the device."""
    global _count
    _count += 1


@contextmanager
def slow_work() -> Iterator[None]:
    """Mark work that has no passes and may take minutes, such as loading or saving a model."""
    with _during("slow"):
        yield


@contextmanager
def bounded_wait() -> Iterator[None]:
    """Mark a wait that has a time limit of its own, and so never counts as a stall."""
    with _during("waiting"):
        yield


@contextmanager
def _during(kind: str) -> Iterator[None]:
    _under_way.append(kind)
    try:
        yield
    finally:
        note_progress()
        _under_way.remove(kind)


@cache
def count_compiling_as_slow() -> None:
    """Mark torch.compile as slow work, since a new shape can trigger it within any pass."""
    from torch._dynamo.callback import on_compile_end, on_compile_start

    on_compile_start(lambda *_: _under_way.append("slow"))
    on_compile_end(lambda *_: _under_way.remove("slow"))


class Progress(NamedTuple):
    """What one process has done so far."""

    pieces: int
    file_blocks: int  # blocks of data read or written
    is_slow: bool


def progress_so_far() -> Progress:
    """Return this process's progress.

    Imports count as work, since a first call may need many of them from a slow file system.
    """
    if "waiting" in _under_way:
        note_progress()
    return Progress(_count + len(sys.modules), _file_bytes() // _BLOCK_BYTES, "slow" in _under_way)


def _file_bytes() -> int:
    try:
        counters = psutil.Process().io_counters()
    except (AttributeError, ValueError, RuntimeError, OSError, psutil.Error):  # not every kernel keeps these counts
        return 0
    return counters.read_chars + counters.write_chars + counters.read_bytes  # read_bytes includes mapped files


class StallClock:
    """Measures how long none of some processes has made progress. They count together, as one may wait for another."""

    def __init__(self, stall_timeout_s: float) -> None:
        self._timeout_s = self.limit_s = stall_timeout_s
        self._last: object = None
        self._since = time.monotonic()

    def restart(self) -> None:
        self._last = None

    def is_stalled(self, processes: Sequence[Progress], *, is_slow: bool) -> bool:
        """Return whether the limit has passed without progress.

        Slow work gets a longer limit, and its file reads and writes count as progress.
        """
        is_slow = is_slow or any(process.is_slow for process in processes)
        self.limit_s = max(2 * self._timeout_s, _MIN_SLOW_LIMIT_S) if is_slow else self._timeout_s
        seen = [(process.pieces, process.file_blocks if is_slow else None) for process in processes]
        if seen != self._last:
            self._last, self._since = seen, time.monotonic()
        return time.monotonic() - self._since > self.limit_s

    def __str__(self) -> str:
        if self.limit_s == self._timeout_s:
            return f"no progress for cluster.stall_timeout_s={self._timeout_s:g}"
        return f"no progress for {self.limit_s:g} s, the limit for slow work (at least twice cluster.stall_timeout_s)"
