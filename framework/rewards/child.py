"""The program of a reward process: `child.py SOCKET_FD...`.

It imports only the standard library, so the user's own `config.py`, `engine.py` or `framework.py` is the one found.
Messages are pickles of `(number, content)`, and a reply has its request's number. The first request says what to load,
and gets `(form, is_async, required columns)` or what went wrong. Each later one is a list of samples with a time limit,
and gets `(score, fields, failure)` for each. A failure has the fields of link.py's `CallFailure`, with no text cut
short, since only the driver can take secrets out. Only an async function uses several sockets.
"""

import asyncio
import importlib
import importlib.util
import inspect
import math
import os
import pickle
import signal
import socket
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}
_STATE = "trainer_state"
_LOGGERS = {"log_metric", "log_extra"}
_SERVING_PID = os.getpid()

Sample = dict[str, Any]
Failure = tuple[str, ...]
Result = tuple[float | None, dict[str, float | str], Failure | None]


class _Unusable(Exception):
    """The user's code ran, but is not what a reward needs."""


class _TrainerState(list[int]):
    """The progress of the run, under the names of transformers' TrainerState.

    It is also a list with an entry per sample, for functions that take all their `**kwargs` to be columns.
    """

    def __init__(self, samples: list[Sample]) -> None:
        self.global_step, self.max_steps = samples[0]["steps_done"], samples[0]["total_steps"]
        super().__init__([self.global_step] * len(samples))


class _LogExtra(list[None]):
    """TRL's `log_extra`, which gives each sample a field. It is a list for the same reason as `_TrainerState`."""

    def __init__(self, samples: list[Sample]) -> None:
        super().__init__([None] * len(samples))
        self._samples, self._values = samples, defaultdict[str, list[Any]](list)

    def __call__(self, column: str, values: Iterable[Any]) -> None:
        self._values[column].extend(values)
        self._store(column, self._values[column])

    def _store(self, name: str, values: list[Any]) -> None:
        for sample, value in zip(self._samples, values, strict=False):
            if value is not None:
                sample.setdefault("logged", {})[str(name)] = str(value) if _number(value) is None else _number(value)


class _LogMetric(_LogExtra):
    """TRL's `log_metric`, which gives all samples the mean of what was logged under a name."""

    def __call__(self, name: str, value: Any) -> None:
        (values := self._values[name]).append(float(value))
        # A group's mean must not stand in for each sample's own acc, by which dynamic sampling filters.
        self._store("mean_acc" if name == "acc" else name, [sum(values) / len(values)] * len(self._samples))


class _Environments(Sequence[Any]):
    """TRL's `environments`. Each is unpickled when it is first read, so a function that ignores them cannot fail."""

    def __init__(self, samples: list[Sample]) -> None:
        self._pickles, self._loaded = [sample["environment"] for sample in samples], dict[int, Any]()

    def __len__(self) -> int:
        return len(self._pickles)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(number := range(len(self))[index], range):
            return [self[one] for one in number]
        if number not in self._loaded and self._pickles[number] is not None:
            try:
                self._loaded[number] = pickle.loads(self._pickles[number])
            except Exception as error:
                raise _Unusable(
                    f"the episode's environment cannot be unpickled in the reward's process ({error!r}). "
                    "Give the environment a get_reward method, or a __getstate__ that keeps only what the reward reads"
                ) from None
        return self._loaded.get(number)


class _Function:
    def __init__(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self._function, self._kwargs = function, kwargs
        signature = inspect.signature(function)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        parameters = signature.parameters.values()
        self._named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.form = "batch" if "solution_strs" in self._named else "single"
        self._names = [f"{name}s" if self.form == "batch" else name for name in _ARGUMENTS]
        further = dict.fromkeys(self._named.keys() & {_STATE}) | kwargs
        self._by_name = _accepts(signature, **dict.fromkeys(self._names) | further)
        required = [name for name, p in self._named.items() if p.default is p.empty and name not in further]
        is_verls = self._by_name or _accepts(signature, *_ARGUMENTS, **further)
        takes_columns = self._takes_all and self._named.keys().isdisjoint(self._names)
        names_trls = (self._named.keys() - kwargs.keys()) & {*_TRL_ARGUMENTS, *_LOGGERS, _STATE}
        is_trls = "completions" in self._named or not _TRL_ARGUMENTS.isdisjoint(required)
        self.columns: list[str] = []
        if is_trls or (takes_columns and (names_trls or not is_verls)):
            self.form, self.columns = "trl", [name for name in required if name not in _TRL_ARGUMENTS | _LOGGERS]
            if unknown := [name for name in kwargs if name not in self._named and not self._takes_all]:
                raise _Unusable(f"it takes {signature}, but its kwargs have {unknown[0]}")
        elif not is_verls:
            raise _Unusable(
                f"it takes {signature}, but is called with ({', '.join([*self._names, *kwargs])}). "
                "A function of TRL's kind has to name prompts, completions or completion_ids"
            )

    def call(self, samples: list[Sample]) -> Any:
        if self.form == "trl":
            return self._function(**self._trl_arguments(samples))
        values = [[s[name] for s in samples] if self.form == "batch" else samples[0][name] for name in _ARGUMENTS]
        further = ({_STATE: _TrainerState(samples)} if _STATE in self._named else {}) | self._kwargs
        if self._by_name:
            return self._function(**dict(zip(self._names, values, strict=True)) | further)
        return self._function(*values, **further)

    def _trl_arguments(self, samples: list[Sample]) -> dict[str, Any]:
        arguments: dict[str, Any] = {_STATE: _TrainerState(samples)}
        arguments |= {"log_metric": _LogMetric(samples), "log_extra": _LogExtra(samples)}
        arguments |= {name: [s["columns"].get(name) for s in samples] for name in samples[0]["columns"]}
        prompts, texts = [s["prompt"] for s in samples], [s["solution_str"] for s in samples]
        turns = [[{"role": "assistant", "content": text}] for text in texts]
        # TRL's own functions read only messages, and their annotations say so.
        annotation = str(self._named["completions"].annotation) if "completions" in self._named else ""
        as_turns = not isinstance(prompts[0], str) or (
            annotation.startswith("list[list[dict") and "|" not in annotation
        )
        completions = [s["messages"] or plain for s, plain in zip(samples, turns if as_turns else texts, strict=True)]
        arguments |= {"prompts": prompts, "completions": completions}
        if any(s["environment"] is not None for s in samples):
            environments = _Environments(samples)
            arguments["environments"] = list(environments) if "environments" in self._named else environments
        elif "environments" in self.columns and "environments" not in arguments:
            raise _Unusable("it takes environments, but the episodes have no environment that can be pickled")
        arguments["completion_ids"] = [s["response_ids"] for s in samples]
        return {
            name: value for name, value in arguments.items() if self._takes_all or name in self._named
        } | self._kwargs

    def reply(self, result: Any, samples: list[Sample]) -> list[Result]:
        count = len(samples)
        if self.form == "single":
            return [_judged(result)]
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != count:
            return [(None, {}, ("unusable", f"not a list of {count} scores.", repr(result)))] * count
        # TRL's None says that the function does not apply to the row.
        results = [(None, {}, None) if item is None and self.form == "trl" else _judged(item) for item in result]
        return [
            (score, sample.get("logged", {}) | fields, failure)
            for sample, (score, fields, failure) in zip(samples, results, strict=True)
        ]


def _load(
    source: Path | str | bytes, name: str, first_folders: list[str], last_folders: list[str]
) -> Callable[..., Any]:
    """Load a function from a file, from a module that is given by its name, or from a pickle."""
    sys.path[:] = [*first_folders, *sys.path, *last_folders]
    if isinstance(source, bytes):
        return pickle.loads(source)
    if isinstance(source, str):
        module = importlib.import_module(source)
    else:
        module_name = f"reward_{source.stem}" if source.stem in sys.modules else source.stem
        spec = importlib.util.spec_from_file_location(module_name, source)
        if spec is None or spec.loader is None:
            raise _Unusable("it is not a Python file")
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        what = "module" if isinstance(source, str) else "file"
        raise _Unusable(f"the {what} has no function {name}; it has {getattr(module, '__all__', functions)}")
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
    except (TypeError, ValueError, RuntimeError, OverflowError):  # such as an array of several numbers
        return None


def _judged(result: Any) -> Result:
    given = dict(result) if isinstance(result, Mapping) else {"score": result}
    if (score := _number(given.pop("score", None))) is None or not math.isfinite(score):
        return None, {}, ("unusable", "not a finite number or a dict with one as 'score'.", repr(result))
    fields = {str(key): str(value) if isinstance(value, str) else _number(value) for key, value in given.items()}
    return score, {key: value for key, value in fields.items() if value is not None}, None


def _failure(error: BaseException) -> Failure:
    if isinstance(error, _Unusable):
        return "unusable", f"{error}."
    if type(error).__module__.startswith("framework."):  # a built-in's own message needs no traceback
        return "raised", str(error)
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, "<frozen importlib", importlib.__file__, os.path.dirname(asyncio.__file__))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "raised", "it raised an error.\n" + "".join(report.format()).rstrip()


@contextmanager
def _ending_forks() -> Iterator[None]:
    """Exit a forked child when it leaves the user's code, so that it never serves requests or sends replies."""
    status = 0
    try:
        yield
    except BaseException as error:
        code = (error.code or 0) if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else 1
        if os.getpid() != _SERVING_PID and not isinstance(error, SystemExit):
            traceback.print_exc()
        raise
    finally:
        if os.getpid() != _SERVING_PID:
            os._exit(status)


def _receive(lane: socket.socket) -> tuple[int, Any]:
    with lane.makefile("rb") as stream:
        return pickle.load(stream)


def _serve_plainly(function: _Function, lane: socket.socket) -> None:
    """Serve outside any event loop, since a plain function may start one of its own."""
    loop = asyncio.new_event_loop()  # one for all calls, since clients that the user keeps are bound to it
    while True:
        number, (samples, _) = _receive(lane)
        try:
            with _ending_forks():
                result = function.call(samples)
                result = loop.run_until_complete(result) if inspect.isawaitable(result) else result
            reply = function.reply(result, samples)
        except BaseException as error:
            reply = [(None, {}, _failure(error))] * len(samples)
        lane.sendall(pickle.dumps((number, reply)))


async def _serve_concurrently(function: _Function, lane: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    while True:
        loop.add_reader(lane, (asked := asyncio.Event()).set)
        await asked.wait()
        loop.remove_reader(lane)
        number, (samples, timeout_s) = _receive(lane)
        try:
            async with (limit := asyncio.timeout(timeout_s)):
                with _ending_forks():
                    result = await function.call(samples)
            reply = function.reply(result, samples)
        except BaseException as error:
            reply = [(None, {}, ("timeout", "") if limit.expired() else _failure(error))] * len(samples)
        lane.sendall(pickle.dumps((number, reply)))


async def _serve_all(function: _Function, lanes: list[socket.socket]) -> None:
    await asyncio.gather(*(_serve_concurrently(function, lane) for lane in lanes))


def _serve(lanes: list[socket.socket]) -> None:
    for lane in lanes:  # processes that the user's code starts must not inherit the sockets
        lane.set_inheritable(False)
        os.register_at_fork(after_in_child=lane.close)
    number, (target, kwargs, importing) = _receive(lanes[0])
    try:
        os.environ.update(importing)
        with _ending_forks():
            function = _Function(_load(*target), kwargs)
    except BaseException as error:
        lanes[0].sendall(pickle.dumps((number, _failure(error)[1])))
        return
    for name in importing:
        os.environ.pop(name, None)
    lanes[0].sendall(pickle.dumps((number, (function.form, function.is_async, function.columns))))
    if function.is_async:
        asyncio.run(_serve_all(function, lanes))
    else:
        _serve_plainly(function, lanes[0])


if __name__ == "__main__":
    try:
        _serve([socket.socket(fileno=int(number)) for number in sys.argv[1:]])
    except (EOFError, ConnectionError, pickle.UnpicklingError):  # the driver is gone
        os.killpg(0, signal.SIGKILL)
