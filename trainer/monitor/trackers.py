"""`run.trackers`: metrics for TensorBoard, Weights & Biases and MLflow. One that fails never stops training."""

import logging
import sys
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, Protocol

from engine.progress import note_progress
from framework.errors import InputError, brief
from framework.masking import masked, scrubbed
from trainer.callbacks import Callback, Event
from trainer.monitor.mlflow_writer import MlflowWriter
from trainer.overrides import masked_override

log = logging.getLogger("windlass")

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 5.0, 1800.0
_MOST_UNSENT = 10_000  # steps and validations; beyond this, the oldest are dropped


class _Writer(Protocol):
    def write(self, step: int, metrics: Mapping[str, float], when: float) -> None:
        """Record the metrics of a step that ended at `when`, in seconds since 1970."""

    def close(self, is_finished: bool) -> None: ...


class _TensorBoard:
    """This writer makes the event file itself, since SummaryWriter prints a traceback when it cannot write."""

    def __init__(self, event: Event, project: str, name: str) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]

        (folder := event.directory / "tensorboard").mkdir(exist_ok=True)
        self._file = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}").open("wb"))
        self._add(wall_time=time.time(), file_version="brain.Event:2")
        # TensorBoard then drops what earlier files have from this step on.
        self._add(wall_time=time.time(), step=event.step + 1 if event.step else 0, session_log={"status": "START"})

    def write(self, step: int, metrics: Mapping[str, float], when: float) -> None:
        values = [{"tag": name, "simple_value": float(value)} for name, value in metrics.items()]
        self._add(wall_time=when, step=step, summary={"value": values})

    def close(self, is_finished: bool) -> None:
        self._file.close()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto import event_pb2  # type: ignore[import-untyped]

        self._file.write(event_pb2.Event(**fields).SerializeToString())
        self._file.flush()


class _Wandb:
    def __init__(self, event: Event, project: str, name: str) -> None:
        import wandb

        if not ((file := event.directory / "wandb_id").exists() and file.read_text()):
            file.write_text(uuid.uuid4().hex)
        # wandb uploads the command line, and has no setting to turn off only that.
        arguments, sys.argv = sys.argv, [scrubbed(masked_override(text)) for text in sys.argv]
        try:
            self._run = wandb.init(
                project=project,
                name=name,
                id=file.read_text(),
                resume="allow",
                dir=event.directory,
                config=dict(event.settings),
                settings=wandb.Settings(silent=True, console="off"),
            )
        finally:
            sys.argv = arguments
        self._run.define_metric("*", step_metric="step")  # wandb's own step cannot go back after a restart

    def write(self, step: int, metrics: Mapping[str, float], when: float) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=int(not is_finished))


_WRITERS: dict[str, Callable[[Event, str, str], _Writer]] = {
    "tensorboard": _TensorBoard,
    "wandb": _Wandb,
    "mlflow": MlflowWriter,
}


class Tracker(Callback):
    """A tracker keeps what its service does not take, and retries after ever longer pauses while training goes on."""

    def __init__(self, name: str) -> None:
        if find_spec(name) is None:
            raise InputError(f"run.trackers: {name} is not installed. Install it, or Windlass's {name} extra.")
        self._name = name
        self._start: Event | None = None
        self._writer: _Writer | None = None
        self._unsent: deque[tuple[int, dict[str, float], float]] = deque(maxlen=_MOST_UNSENT)
        self._pause_s = self._next_try = 0.0

    def on_run_start(self, event: Event) -> None:
        self._start = replace(event, settings=masked(dict(event.settings)))
        self._send_or_pause()

    def on_step_end(self, event: Event) -> None:
        self._unsent.append((event.step, dict(event.metrics), time.time()))
        if time.monotonic() >= self._next_try:
            self._send_or_pause()

    on_validation_end = on_step_end

    def on_run_end(self, event: Event) -> None:
        try:
            if self._unsent:
                self._send()
            if self._writer is not None:
                self._writer.close(event.step >= event.total_steps)
        except Exception as error:
            lacking = f" It lacks the steps from {self._unsent[0][0]} on." if self._unsent else ""
            log.warning("%s did not close.%s %s", self._name, lacking, brief(error))
        self._writer = None
        self._unsent.clear()

    def _send(self) -> None:
        assert self._start is not None
        if self._writer is None:
            run = self._start.settings["run"]
            self._writer = _WRITERS[self._name](self._start, run["project"], run["name"] or self._start.directory.name)
        while self._unsent:
            self._writer.write(*self._unsent[0])
            self._unsent.popleft()
            note_progress()

    def _send_or_pause(self) -> None:
        try:
            self._send()
        except Exception as error:
            self._pause_s = min(2 * self._pause_s or _FIRST_PAUSE_S, _LONGEST_PAUSE_S)
            what = "start" if self._writer is None else f"take step {self._unsent[0][0]}"
            log.warning(
                "%s did not %s. The steps are kept for another try in %g s. %s",
                *(self._name, what, self._pause_s, brief(error)),
            )
        else:
            self._pause_s = 0.0
        self._next_try = time.monotonic() + self._pause_s
