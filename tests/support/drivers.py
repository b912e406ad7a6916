"""Runs in a process of their own, which a test can watch, signal and kill."""

import os
import signal
import sys
import time
from contextlib import contextmanager, suppress

import psutil
from harness import SUPPORT

HANGS = SUPPORT / "user_hangs.py"


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


@contextmanager
def training(overrides, folder):
    """Start a long run, and yield its driver and all its processes once it has taken a step."""
    command = [sys.executable, "-m", "trainer", *overrides, "run.steps=1000000"]
    with (folder / "output").open("w") as output:
        driver = psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | {"TROUBLE": str(folder)},
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
        )
    family = [driver]
    try:
        deadline = time.monotonic() + 300
        while not (folder / "run" / "metrics.jsonl").exists():
            assert driver.poll() is None and time.monotonic() < deadline, (folder / "output").read_text()
            time.sleep(0.1)
        family += driver.children(recursive=True)
        yield driver, family
    finally:
        for process in alive([*family, *(driver.children(recursive=True) if driver.poll() is None else [])]):
            process.kill()


def log_of(folder):
    file = folder / "run" / "log.txt"
    return file.read_text() if file.exists() else ""
