"""`run.trackers`: metrics for TensorBoard, Weights & Biases and MLflow. One that fails never stops training."""

import logging
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Protocol

from framework.errors import InputError, brief
from trainer.callbacks import Callback, Event
from trainer.history import flat_settings

log = logging.getLogger("windlass")

_FAILURES_IN_A_ROW = 3  # after which a tracker is given up


class _Writer(Protocol):
    def write(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def close(self, is_finished: bool) -> None: ...


def _lasting_id(file: Path, new: Callable[[], str]) -> str:
    """So that a resumed run goes on in the same place."""
    if not file.exists():
        file.write_text(new())
    return file.read_text()


def _names(event: Event) -> tuple[str, str]:
    return event.settings["run"]["project"], event.settings["run"]["name"] or event.directory.name


class _TensorBoard:
    def __init__(self, event: Event) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(event.directory / "tensorboard", purge_step=event.step + 1 if event.step else 0)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def close(self, is_finished: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, event: Event) -> None:
        import wandb

        project, name = _names(event)
        self._run = wandb.init(
            project=project,
            name=name,
            id=_lasting_id(event.directory / "wandb_id", lambda: uuid.uuid4().hex),
            resume="allow",
            dir=event.directory,
            config=dict(event.settings),
            settings=wandb.Settings(silent=True, console="off"),
        )
        self._run.define_metric("*", step_metric="step")  # its own step could not go back after a restart

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log({**metrics, "step": step})

    def close(self, is_finished: bool) -> None:
        self._run.finish(exit_code=int(not is_finished))


class _Mlflow:
    def __init__(self, event: Event) -> None:
        # Or a server that is down holds a step for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
        import mlflow

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._client = mlflow.MlflowClient(
            os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{event.directory}/mlflow.db"
        )
        self._id = _lasting_id(event.directory / "mlflow_id", lambda: self._new_run(event))

    def _new_run(self, event: Event) -> str:
        from mlflow.entities import Param

        project, name = _names(event)
        known = self._client.get_experiment_by_name(project)
        experiment = known.experiment_id if known else self._client.create_experiment(project)
        run_id = self._client.create_run(experiment, run_name=name).info.run_id
        settings = flat_settings(dict(event.settings)).items()
        self._client.log_batch(run_id, params=[Param(self._allowed(key), str(value)[:500]) for key, value in settings])
        return run_id

    @staticmethod
    def _allowed(name: str) -> str:
        return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now_ms = int(1000 * time.time())
        self._client.log_batch(
            self._id, [Metric(self._allowed(name), float(v), now_ms, step) for name, v in metrics.items()]
        )

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")


_WRITERS: dict[str, Callable[[Event], _Writer]] = {"tensorboard": _TensorBoard, "wandb": _Wandb, "mlflow": _Mlflow}


class Tracker(Callback):
    def __init__(self, name: str) -> None:
        if find_spec(name) is None:
            raise InputError(f"run.trackers: {name} is not installed. Install it, or Windlass's {name} extra.")
        self._name, self._failures = name, 0
        self._writer: _Writer | None = None

    def on_run_start(self, event: Event) -> None:
        try:
            self._writer, self._failures = _WRITERS[self._name](event), 0
        except Exception as error:
            log.warning("The run goes on without %s, which did not start. %s", self._name, brief(error))

    def on_step_end(self, event: Event) -> None:
        if self._writer is None or self._failures >= _FAILURES_IN_A_ROW:
            return
        try:
            self._writer.write(event.step, event.metrics)
            self._failures = 0
        except Exception as error:
            self._failures += 1
            last = " It gets no more." * (self._failures == _FAILURES_IN_A_ROW)
            log.warning("%s did not take step %d.%s %s", self._name, event.step, last, brief(error))

    on_validation_end = on_step_end

    def on_run_end(self, event: Event) -> None:
        writer, self._writer = self._writer, None
        try:
            if writer is not None:
                writer.close(event.step >= event.total_steps)
        except Exception as error:
            log.warning("%s did not close. %s", self._name, brief(error))
