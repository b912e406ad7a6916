"""Tools, environments and programs for the tests of the processes that run them."""

import asyncio
import enum
import functools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Literal, Optional

IMPORTED_BY = os.getpid()


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.

    Returns:
        The sum.
    """
    return a + b


async def forecast(
    places: list[str],
    unit: Unit | None,
    span: "tuple[int, float]",
    detail: Literal["low", "high"] = "low",
    weights: Optional[dict[str, list[Unit]]] = None,  # noqa: UP045
    mood: str | int = "calm",
) -> Path:
    """Forecast the weather,
    in two lines.

    Args:
        places (list): Where,
            on two lines.
        unit: The unit.
        span: How long.
        detail: How much.
        weights: Some weights.
        mood: The mood. (choices: ["calm", "wild"])
    """
    return id(asyncio.get_running_loop()), os.getpid()


def evaluate(expression: str):
    return eval(expression)


def half_described(a: int, b: str, **rest) -> str:
    """Do half.

    Args:
        b: Described.
    """


bound = functools.partial(add, b=10)


def hang(file: str):
    """Write the ids of this process and two children, of which one leaves the process group, and never return."""
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    Path(f"{file}.part").write_text(" ".join(map(str, [os.getpid(), *(child.pid for child in children)])))
    os.rename(f"{file}.part", file)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(600)


def meet(folder: str, count: int):
    """Return once that many processes are in here."""
    Path(folder, str(os.getpid())).touch()
    while len(os.listdir(folder)) < count:
        time.sleep(0.01)
    numpy = sys.modules.get("numpy")
    return os.getpid(), IMPORTED_BY, random.random(), numpy and numpy.random.random()


class Counter:
    """An environment of TRL's kind."""

    def __init__(self):
        self.count, self.lock = 0, threading.Lock()

    def reset(self, **row):
        self.row = row
        return f"Count to {row['target']}."

    def step(self, by: int) -> str:
        """Count on.

        Args:
            by: How far.
        """
        self.count += by
        return str(self.count)

    async def read(self):
        return self.count

    @property
    def is_done(self):
        return self.count == self.row["target"]

    async def get_reward(self):
        return self.row.get("reward", self.is_done)

    def close(self):
        if "closed" in self.row:
            Path(self.row["closed"]).touch()


LOCK = threading.Lock()


class Guarded(Counter):
    """A class that cannot be pickled whole."""

    def guarded(self):
        with LOCK:
            return self.count


class Guess:
    """An environment of Gymnasium's kind, which seeds the process as GEM's do."""

    def reset(self, seed=None, closed=None):
        random.seed(seed)
        self.number, self.closed = random.randrange(10**9), closed
        return f"Guess {self.number}.", {"suffix": "Your turn."}

    def step(self, action):
        if not action.isdigit():
            return eval(action)
        return f"Next is {random.random()}.", float(int(action) == self.number), int(action) == self.number, False, {}

    def close(self):
        if self.closed:
            Path(self.closed).touch()


SEVERAL = {"counter": Counter, "guarded": lambda: Guarded(), "guess": Guess}


def program(row, api_key):
    return eval(row["expression"])
