"""Hooks into a run. Our own display, warnings and measurements use them too."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.progress import note_progress
from framework.errors import InputError, RunError, is_out_of_space
from framework.given import name_of
from framework.settings.types import as_list
from framework.user_code import UserCode, their_traceback


@dataclass(frozen=True)
class Event:
    step: int
    total_steps: int
    directory: Path
    settings: Mapping[str, Any]  # as in config.yaml
    metrics: dict[str, float] = field(default_factory=dict)  # metrics that a hook adds here are recorded
    samples: Sequence[Mapping[str, Any]] = ()  # as in a rollout's file


class Callback:
    """The driver calls these hooks during a run. Name a subclass in `run.callbacks`, or pass it to `train`."""

    def on_run_start(self, event: Event) -> None:
        """Run at the start, and again after lost workers are replaced. `event.step` is the last finished step."""

    def on_run_end(self, event: Event) -> None:
        """Run when the run or this set of workers ends, whether or not it succeeded."""

    def on_step_start(self, event: Event) -> None: ...

    def on_step_end(self, event: Event) -> None:
        """Receive the step's metrics and samples."""

    def on_experience_start(self, event: Event) -> None: ...

    def on_experience_end(self, event: Event) -> None: ...

    def on_learning_start(self, event: Event) -> None: ...

    def on_learning_end(self, event: Event) -> None: ...

    def on_validation_start(self, event: Event) -> None: ...

    def on_validation_end(self, event: Event) -> None:
        """Receive the validation's metrics and samples."""

    def on_save_start(self, event: Event) -> None: ...

    def on_save_end(self, event: Event) -> None:
        """Run once the checkpoint of `event.step` is complete, which may be some steps later."""


def users_callbacks(names: Sequence[str]) -> list[Callback]:
    """Load and instantiate the classes that `run.callbacks` names."""
    codes = (UserCode("run.callbacks", name) for name in names)
    return [_checked(code.key, code.value) for code in codes]


def given_callbacks(callbacks: Any) -> list[Callback]:
    """Check the instances that were passed from Python, and instantiate the classes."""
    listed = callbacks if isinstance(callbacks, Iterable) and not isinstance(callbacks, str) else as_list(callbacks)
    return [_checked(f"callbacks[{index}]={name_of(one)}", one) for index, one in enumerate(listed)]


def _checked(key: str, callback: Any) -> Callback:
    if not issubclass(callback if isinstance(callback, type) else type(callback), Callback):
        raise InputError(f"{key} is not a subclass of windlass.Callback.")
    hooks = [hook for hook in vars(Callback) if hook.startswith("on_")]
    for name in dir(callback):
        if name.startswith("on_") and name not in hooks and callable(getattr(callback, name, None)):
            raise InputError(f"{key}: {name} would never be called. The hooks are {', '.join(hooks)}.")
    try:
        return callback() if isinstance(callback, type) else callback
    except Exception as error:
        raise InputError(f"{key} cannot be made without arguments.\n{their_traceback(error)}") from None


class CallbackFailed(RunError):
    pass


def _require_numbers(metrics: dict[str, Any]) -> None:
    """Refuse metrics that cannot be recorded, and remove them so that the others still are."""
    odd = {key: value for key, value in metrics.items() if not _is_metric(key, value)}
    for key in odd:
        del metrics[key]
    if odd:
        raise TypeError(f"A metric is one number, with a name other than 'step'. It added {odd!r:.200}")


def _is_metric(key: Any, value: Any) -> bool:
    try:
        math.isnan(value)  # accepts anything that converts to one number, but not text
    except (TypeError, ValueError, RuntimeError):
        return False
    return isinstance(key, str) and key != "step"


class Hooks:
    """Calls each callback in turn. One that fails does not stop the other callbacks, or keep the run from saving."""

    def __init__(self, callbacks: Sequence[Callback] = (), event: Event | None = None) -> None:
        """Keep the callbacks. `event` has the fields that stay the same throughout the run."""
        self.callbacks, self.event = list(callbacks), event or Event(0, 0, Path(), {})
        self._failed: list[Callback] = []
        self.was_interrupted = False  # whether a KeyboardInterrupt arrived within a callback

    def fire(self, hook: str, **changes: Any) -> None:
        event, errors = replace(replace(self.event, metrics={}), **changes), list[Exception]()
        for callback in self.callbacks:
            if hook != "run_end" and any(callback is failed for failed in self._failed):
                continue
            try:
                try:
                    getattr(callback, f"on_{hook}")(event)
                finally:
                    note_progress()
                    _require_numbers(event.metrics)
            except KeyboardInterrupt:
                self.was_interrupted = True
                self._failed.append(callback)
                raise
            except Exception as error:
                self._failed.append(callback)
                is_ours = isinstance(error, RunError) or is_out_of_space(error)
                place = f"{type(callback).__name__}.on_{hook}"
                errors.append(error if is_ours else CallbackFailed(f"{place} failed.\n{their_traceback(error)}"))
        if errors:
            raise errors[0] from None

    @contextmanager
    def around(self, phase: str, step: int, metrics: dict[str, float]) -> Iterator[None]:
        self.fire(f"{phase}_start", step=step, metrics=metrics)
        yield
        self.fire(f"{phase}_end", step=step, metrics=metrics)
