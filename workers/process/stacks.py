"""Reading a stuck worker's Python stacks from outside. This module imports little, since a new process loads it."""

import faulthandler
import os
import re
import signal
import time
from pathlib import Path

import psutil

_PATIENCE_S = 3.0


def offer_stacks() -> int:
    """Have a signal write this process's stacks, even while native code holds the GIL. Return the file descriptor."""
    descriptor = os.memfd_create("stacks")
    faulthandler.register(signal.SIGUSR2, descriptor)
    return descriptor


def read_stacks(pid: int, descriptor: int) -> str:
    """Return the stacks of a process on this node that has called `offer_stacks`, or why there are none."""
    file, text = Path(f"/proc/{pid}/fd/{descriptor}"), ""
    try:
        os.kill(pid, signal.SIGUSR2)
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            time.sleep(0.2)
            earlier, text = text, file.read_text()
            if text and text == earlier:
                break
        if not text:
            return f"It wrote no stack. Its process, {pid}, is in the state '{psutil.Process(pid).status()}'."
    except (OSError, psutil.Error) as error:
        return f"Its stack cannot be read: {error}"
    # The main thread comes last. Without the threads' addresses, ranks that are at the same place have equal texts.
    threads = reversed(text.strip().split("\n\n"))
    return "\n".join(re.sub(r"^(Current t|T)hread 0x\w+", "Thread", thread) for thread in threads)
