"""The program of a reward process: `child.py SOCKET_FD FILE NAME`.

It imports only the standard library, so the user's own `config.py`, `engine.py` or `framework.py` is the one found.
It answers the start and each call with `(value, None)` or `(None, what went wrong)`.
"""

import asyncio
import ctypes
import importlib.util
import inspect
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


class _Unusable(Exception):
    """The user's code ran, but is not or did not give what a reward needs."""


def _load(file: Path, name: str) -> Callable[[tuple[Any, ...]], Any]:
    sys.path[:0] = [str(file.parent), os.getcwd()]
    module_name = f"reward_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(module_name, file)
    if spec is None or spec.loader is None:
        raise _Unusable("it is not a Python file")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise _Unusable(f"the file has no function {name}; it has {defined}")
    signature = inspect.signature(function)
    if _accepts(signature, **dict.fromkeys(_ARGUMENTS)):
        return lambda values: function(**dict(zip(_ARGUMENTS, values, strict=True)))
    if _accepts(signature, *_ARGUMENTS):
        return lambda values: function(*values)
    raise _Unusable(f"it takes {signature}, but is called with ({', '.join(_ARGUMENTS)})")


def _accepts(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _score(result: Any) -> float:
    value = result.get("score") if isinstance(result, Mapping) else result
    is_number = hasattr(value, "__float__") and not isinstance(value, str)  # NumPy's strings convert to float
    if not is_number or not math.isfinite(score := float(value)):  # type: ignore[arg-type]
        raise _Unusable(f"it returned {repr(result)[:200]}, not a finite number or a dict with one as 'score'")
    return score


def _failure(error: BaseException) -> str:
    if isinstance(error, _Unusable):
        return f"{error}."
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, "<frozen importlib", os.path.dirname(asyncio.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "it raised an error.\n" + "".join(report.format()).rstrip()


def _end_with(parent: int) -> None:
    """A call that hangs must not outlive a driver that was killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection, file: Path, name: str) -> None:
    try:
        call = _load(file, name)
    except BaseException as error:
        connection.send((None, _failure(error)))
        return
    connection.send((None, None))
    loop = asyncio.new_event_loop()  # one for all calls, since clients that the user keeps are bound to it
    while True:
        values = connection.recv()
        try:
            result = call(values)
            reply = (_score(loop.run_until_complete(result) if inspect.isawaitable(result) else result), None)
        except BaseException as error:
            connection.send((None, _failure(error)))
        else:
            connection.send(reply)


if __name__ == "__main__":
    if sys.platform == "linux":  # PR_SET_PDEATHSIG, for a call that never lets the thread below run
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    try:
        _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]), sys.argv[3])
    except (EOFError, ConnectionError):  # the driver is gone
        os.killpg(0, signal.SIGKILL)
