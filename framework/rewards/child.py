"""The program of a reward process: `child.py FILE NAME SOCKET_FD...`.

It imports only the standard library, so the user's own `config.py`, `engine.py` or `framework.py` is the one found.
The first socket brings the function's further arguments, and gets `(form, is_async)` or what went
wrong. Then a request is a list of samples with a time limit, and its reply has `(score, fields, what went wrong)` for
each. An empty text there means that the time ran out.
Only an async function has use for the other sockets.
"""

import asyncio
import importlib.util
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")

Sample = dict[str, Any]
Reply = list[tuple[float | None, dict[str, float | str], str | None]]


class _Unusable(Exception):
    """The user's code ran, but is not or did not give what a reward needs."""


class _Function:
    def __init__(self, file: Path, name: str, kwargs: dict[str, Any]) -> None:
        self._function, self._kwargs = _load(file, name), kwargs
        self._signature = signature = inspect.signature(self._function)
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        names = signature.parameters
        self.form = "trl" if "completions" in names else "batch" if "solution_strs" in names else "single"
        self._names = [f"{name}s" if self.form == "batch" else name for name in _ARGUMENTS]
        self._by_name = _accepts(signature, **dict.fromkeys(self._names) | kwargs)
        if self.form != "trl" and not self._by_name and not _accepts(signature, *_ARGUMENTS, **kwargs):
            raise _Unusable(f"it takes {signature}, but is called with ({', '.join([*self._names, *kwargs])})")

    def call(self, samples: list[Sample]) -> Any:
        if self.form == "trl":
            return self._function(**self._trl_arguments(samples))
        values = [[s[name] for s in samples] if self.form == "batch" else samples[0][name] for name in _ARGUMENTS]
        if self._by_name:
            return self._function(**dict(zip(self._names, values, strict=True)) | self._kwargs)
        return self._function(*values, **self._kwargs)

    def _trl_arguments(self, samples: list[Sample]) -> dict[str, Any]:
        arguments = {name: [s["columns"].get(name) for s in samples] for name in samples[0]["columns"]}
        prompts, texts = [s["prompt"] for s in samples], [s["solution_str"] for s in samples]
        turns = [[{"role": "assistant", "content": text}] for text in texts]
        arguments |= {"prompts": prompts, "completions": texts if isinstance(prompts[0], str) else turns}
        arguments["completion_ids"] = [s["response_ids"] for s in samples]
        parameters = self._signature.parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in arguments.items() if takes_all or name in parameters} | self._kwargs

    def reply(self, result: Any, count: int) -> Reply:
        if self.form == "single":
            return [_judged(result)]
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
            raise _Unusable(f"it returned {repr(result)[:200]}, not a list of {count} scores")
        # TRL's None says that the function does not apply to the row.
        return [(None, {}, None) if item is None and self.form == "trl" else _judged(item) for item in result]


def _load(file: Path, name: str) -> Callable[..., Any]:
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
    return function


def _accepts(signature: inspect.Signature, /, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _number(value: Any) -> float | None:
    try:  # NumPy's strings convert to float
        return float(value) if hasattr(value, "__float__") and not isinstance(value, str) else None
    except (TypeError, ValueError, RuntimeError, OverflowError):  # an array of several
        return None


def _judged(result: Any) -> tuple[float | None, dict[str, float | str], str | None]:
    given = dict(result) if isinstance(result, Mapping) else {"score": result}
    if (score := _number(given.pop("score", None))) is None or not math.isfinite(score):
        return None, {}, f"it returned {repr(result)[:200]}, not a finite number or a dict with one as 'score'."
    fields = {str(key): str(value) if isinstance(value, str) else _number(value) for key, value in given.items()}
    return score, {key: value for key, value in fields.items() if value is not None}, None


def _failure(error: BaseException) -> str:
    if isinstance(error, _Unusable):
        return f"{error}."
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, "<frozen importlib", os.path.dirname(asyncio.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "it raised an error.\n" + "".join(report.format()).rstrip()


def _serve_plainly(function: _Function, connection: Connection) -> None:
    """Outside any event loop, since a plain function may start one of its own."""
    loop = asyncio.new_event_loop()  # one for all calls, since clients that the user keeps are bound to it
    while True:
        samples, _ = connection.recv()
        try:
            result = function.call(samples)
            reply = function.reply(
                loop.run_until_complete(result) if inspect.isawaitable(result) else result, len(samples)
            )
        except BaseException as error:
            reply = [(None, {}, _failure(error))] * len(samples)
        connection.send(reply)


async def _serve_concurrently(function: _Function, connection: Connection) -> None:
    asyncio.get_running_loop().add_reader(connection.fileno(), (asked := asyncio.Event()).set)
    while await asked.wait():
        asked.clear()
        if not connection.poll():
            continue
        samples, timeout_s = connection.recv()
        try:
            async with (limit := asyncio.timeout(timeout_s)):
                reply = function.reply(await function.call(samples), len(samples))
        except BaseException as error:
            reply = [(None, {}, "" if limit.expired() else _failure(error))] * len(samples)
        connection.send(reply)


async def _serve_all(function: _Function, connections: list[Connection]) -> None:
    await asyncio.gather(*(_serve_concurrently(function, connection) for connection in connections))


def _serve(file: Path, name: str, connections: list[Connection]) -> None:
    kwargs = connections[0].recv()
    try:
        function = _Function(file, name, kwargs)
    except BaseException as error:
        connections[0].send(_failure(error))
        return
    connections[0].send((function.form, function.is_async))
    if function.is_async:
        asyncio.run(_serve_all(function, connections))
    else:
        _serve_plainly(function, connections[0])


if __name__ == "__main__":
    try:
        _serve(Path(sys.argv[1]), sys.argv[2], [Connection(int(number)) for number in sys.argv[3:]])
    except (EOFError, ConnectionError):  # the driver is gone
        os.killpg(0, signal.SIGKILL)
