"""Measure the quickstart's step alone and beside one busy process. docs/performance.md has the method."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmark_process import run_python, timed_steps

# These restore the defaults of libgomp's spin count, which Windlass leaves alone once it is set, and of Ray's niceness.
LIBRARY_DEFAULTS = {"GOMP_SPINCOUNT": "300000", "RAY_worker_niceness": "15"}


def step_seconds(folder: Path, steps: int, is_busy: bool, environment: dict[str, str], overrides: list[str]) -> float:
    settings = ["recipe=quickstart", "data.val_files=null", f"run.steps={steps + 1}", "run.save_every=0", *overrides]
    with ExitStack() as stack:
        if is_busy:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        run_python(["-m", "trainer", *settings, f"run.dir={folder}"], folder, environment)
    return median(step["timing_s/step"] for step in timed_steps(folder))


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after one that warms up")
    parser.add_argument("--with-defaults", action="store_true", help="also measure with libgomp's and Ray's defaults")
    parser.add_argument("overrides", nargs="*", help="such as cluster.launcher=inline")
    arguments = parser.parse_args()
    sides = {"Windlass": dict[str, str]()} | ({"Defaults": LIBRARY_DEFAULTS} if arguments.with_defaults else {})
    for name, environment in sides.items():
        alone, beside = (
            step_seconds(scratch / f"{name}-{is_busy}", arguments.steps, is_busy, environment, arguments.overrides)
            for is_busy in (False, True)
        )
        print(f"{name}: {alone:.1f} s alone, {beside:.1f} s beside a busy process, {beside / alone:.2f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
