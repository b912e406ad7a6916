"""The errors that reach users as a message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable
from dataclasses import dataclass

OUT_OF_MEMORY_ADVICE = "The `plan` command, given the run's settings, shows what takes the memory and what would fit."


class InputError(Exception):
    """A setting, file or model that the user gave is wrong. The command exits with status 2."""


class RunError(Exception):
    """Training cannot go on, for a reason that the message explains. The command exits with status 1."""


class WorkerLost(RunError):
    """A worker has died or hangs. Restarting the workers may fix it."""


class OutOfMemory(RunError):
    """A worker's device ran out of memory. No weight has changed, but other ranks may be waiting for it."""


class OutOfTime(RunError):
    """The run has stopped for its time limit, and can be resumed. The command exits with status 75."""


@dataclass(frozen=True)
class Failure:
    """An error that is returned rather than raised, because the caller goes on with the rest of its work."""

    message: str


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the known name closest to `name`, or an empty string if none is close."""
    nearest = difflib.get_close_matches(name, list(known), n=5, cutoff=0.5)
    nearest.sort(key=lambda other: sorted(other) != sorted(name))  # prefer a name with the same letters
    return f" Did you mean {nearest[0]}?" if nearest else ""


def brief(error: BaseException) -> str:
    """Format another library's error on one line, to quote it in a message."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:400]}"


def is_out_of_space(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
