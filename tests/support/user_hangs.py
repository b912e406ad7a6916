"""A user's loss and reward, which get stuck or are slow once a test has put a file into the folder $TROUBLE."""

import ctypes
import os
import threading
import time
import zlib
from pathlib import Path


def is_asked(name):
    """Return True in the one process that removes the file."""
    try:
        (Path(os.environ["TROUBLE"]) / name).unlink()
    except FileNotFoundError:
        return False
    return True


def deadlock(library):
    """Block in a way that no signal ends. ctypes.PyDLL also keeps the GIL."""
    mutex = ctypes.create_string_buffer(64)
    library(None).pthread_mutex_lock(mutex)
    library(None).pthread_mutex_lock(mutex)


def trouble(place):
    if is_asked(f"{place} waits"):
        threading.Event().wait()
    if is_asked(f"{place} deadlocks"):
        deadlock(ctypes.CDLL)
    if is_asked(f"{place} holds the GIL"):
        deadlock(ctypes.PyDLL)
    if is_asked(f"{place} is slow"):
        time.sleep(5)


def stuck_loss(log_probs, advantages):
    trouble("loss")
    return -advantages * log_probs


def slow_reward(solution_str, **_):
    trouble("reward")
    return zlib.crc32(solution_str.encode()) / 2**32
