"""Waiting for Ray workers' answers, and telling a lost worker from a slow one or a failed call."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import ray
import torch.distributed as dist

from engine.progress import bounded_wait
from framework.errors import InputError, OutOfMemory, RunError, WorkerLost, brief
from workers.ray.head import require_head
from workers.ray.heartbeat import Target, Watch

_SECONDS_BETWEEN_LOOKS = 1.0
# gloo reports a peer that is gone, or that never came, as a plain RuntimeError.
_GLOO_FAILURES = ("closed by peer", "reset by peer", "Broken pipe", "Timed out waiting")


class Late(RunError):
    pass


class Caller:
    """A caller waits for results. After a lost worker it gives up, since the others may be stuck in a collective."""

    def __init__(self) -> None:
        self._loss: str | None = None

    def give_up(self, reason: str) -> None:
        self._loss = reason

    def results(self, calls: Mapping[Any, Target], watch: Watch | None, timeout_s: float | None = None) -> list[Any]:
        results = dict(self.arrivals(calls, watch, timeout_s))
        return [results[place] for place in range(len(calls))]

    def arrivals(
        self, calls: Mapping[Any, Target], watch: Watch | None, timeout_s: float | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yield each result with its call's place, in the order in which they arrive."""
        try:
            yield from self._arrivals(calls, watch, timeout_s)
        except (WorkerLost, OutOfMemory) as error:
            if isinstance(error, WorkerLost) or len(calls) > 1:
                self.give_up(str(error))
            raise

    def _arrivals(
        self, calls: Mapping[Any, Target], watch: Watch | None, timeout_s: float | None
    ) -> Iterator[tuple[int, Any]]:
        places = {call: place for place, call in enumerate(calls)}
        pending: list[Any] = list(calls)
        ready: list[Any]
        began = time.monotonic()
        while pending:  # in order of arrival: after one rank fails, the others may wait for it for ever
            if self._loss is not None:
                raise WorkerLost(self._loss)
            require_head()
            with bounded_wait():
                ready, pending = ray.wait(pending, timeout=_SECONDS_BETWEEN_LOOKS)
            if ready and watch is not None:
                watch.note_answer()
            if ready:
                yield places[ready[0]], _result(ready[0], calls[ready[0]], calls, pending)
            elif timeout_s is not None and time.monotonic() - began > timeout_s:
                late = "; ".join(calls[call].name for call in pending[:8]) + (" ..." if len(pending) > 8 else "")
                answered = len(calls) - len(pending)
                raise Late(f"{answered} of {len(calls)} answered within {timeout_s:g} s. Missing: {late}.")
            elif watch is not None:
                with bounded_wait():
                    watch.look(calls[call] for call in pending)


def _result(call: Any, target: Target, calls: Mapping[Any, Target], pending: list[Any]) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        cause = error.cause
        if isinstance(cause, InputError | RunError):
            raise cause from None
        if isinstance(cause, ray.exceptions.RayError):  # the call waited for another worker's result
            raise _lost(cause, f"from which {target.name} expected weights") from None
        if not isinstance(cause, dist.DistError) and not any(words in str(cause) for words in _GLOO_FAILURES):
            raise
        # A peer notices a death before Ray does, but Ray's error says more, so wait briefly for that.
        with bounded_wait():
            ended = ray.wait(pending, num_returns=len(pending), timeout=5)[0] if pending else []
        for other in ended:
            try:
                ray.get(other)
            except ray.exceptions.RayError as theirs:
                if not isinstance(theirs, ray.exceptions.RayTaskError):
                    raise _lost(theirs, f"of {calls[other].name}") from None
        raise WorkerLost(f"The worker of {target.name} lost touch with the others. {brief(cause)}") from None
    except ray.exceptions.RayError as error:
        raise _lost(error, f"of {target.name}") from None


def _lost(error: BaseException, which: str) -> WorkerLost:
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return WorkerLost(f"The worker {which} was killed by Ray's memory monitor: its node ran low on host memory.")
    return WorkerLost(f"The worker {which} was lost. {brief(error)}")
