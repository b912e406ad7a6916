"""Running one side of a benchmark, with no network, while watching its memory."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HERE = Path(__file__).resolve().parent


class Cost(NamedTuple):
    seconds: float
    resident_gib: float  # the peak of the sum of all processes' resident sizes
    peak_gib: float  # the same, but counting shared pages once


def _total(processes: list[psutil.Process], size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += size(process)
    return total


def run_python(
    arguments: Sequence[object], folder: Path, environment: Mapping[str, str] | None = None, python: object = None
) -> Cost:
    """Run Python with these arguments, and return its time and peak memory. Its output goes to `folder/log`."""
    folder.mkdir()
    command = [str(part) for part in (HERE / "loopback.sh", python or sys.executable, *arguments)]
    resident, peak, start = 0, 0, time.perf_counter()
    with (folder / "log").open("w") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env={**os.environ, **(environment or {})})
        for look in takewhile(lambda _: process.poll() is None, count()):
            if look % 20 == 0:  # listing children slows the run, as does measuring shared pages
                family = [process, *process.children(recursive=True)]
            if (now := _total(family, lambda own: own.memory_info().rss)) > 1.005 * resident:
                resident, peak = now, max(peak, _total(family, lambda own: own.memory_full_info().pss))
            time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{folder.name} ended with status {process.returncode}:\n{(folder / 'log').read_text()[-3000:]}")
    return Cost(time.perf_counter() - start, resident / 2**30, peak / 2**30)


def timed_steps(folder: Path) -> list[dict[str, Any]]:
    """Return the metrics of all steps but the first, which is a warm-up."""
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()][1:]
